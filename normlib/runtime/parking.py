"""The parked schedule's kernel, and doing without it.

Gluon is experimental, so a Triton may lack it or have changed it. And a GPU that is shared out may
refuse a cooperative launch. Either only costs speed: the planner then takes another schedule.
"""

import importlib
import sys
import warnings
from functools import cache
from typing import Any

from normlib.core import memo

_has_failed = False


@cache
def module() -> Any:
    """`kernels.parked`, or None if this Triton cannot import it."""
    try:
        return importlib.import_module("normlib.kernels.parked")
    except (ImportError, AttributeError, TypeError):
        return None


def is_possible() -> bool:
    return not _has_failed and module() is not None


def source(*arguments: Any) -> Any:
    from triton.experimental.gluon import language
    from triton.experimental.gluon._runtime import GluonASTSource

    # Triton 3.9 never frees the class BlockedLayout. So at exit it prints a page of warnings about
    # "leaked" objects, which that class reaches through its module. Python clears every module
    # that is still alive at exit, so keeping Gluon's modules alive lets those objects be freed.
    modules = [module for name, module in sys.modules.copy().items() if "gluon" in name]
    language.BlockedLayout.modules_to_empty_at_exit = modules
    return GluonASTSource(*arguments)


def give_up(error: Exception) -> None:
    """Stop planning this schedule, whose kernel could not be compiled or launched. It is a pass's
    first kernel, so the pass has changed nothing yet, and can be planned and run again."""
    global _has_failed
    _has_failed = True
    memo.forget()
    reason = f"{type(error).__name__}: {error}"
    warnings.warn(f"normlib does without its parked schedule here. {reason}", stacklevel=1)
