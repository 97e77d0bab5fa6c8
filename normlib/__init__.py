"""Group, instance and batch norm in Triton, to second order, with proved formulas."""

from normlib import functional, nn
from normlib.conversion import convert, revert
from normlib.explanation import explain

__all__ = ["convert", "explain", "functional", "nn", "revert"]
__version__ = "0.2.0"
