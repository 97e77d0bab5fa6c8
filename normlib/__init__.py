"""Group, instance, batch, layer and RMS norm in Triton, with their derivatives, all proved."""

import importlib
from types import ModuleType

from normlib import functional, graph, nn  # noqa: F401  (graph registers the two backends)
from normlib.conversion import convert, revert
from normlib.explanation import explain

__all__ = ["convert", "explain", "functional", "nn", "revert"]
__version__ = "0.3.0"


def __getattr__(name: str) -> ModuleType:
    if name == "bench":  # imported when it is first used, since most programs never do
        return importlib.import_module("normlib.bench")
    raise AttributeError(f"module 'normlib' has no attribute {name!r}")
