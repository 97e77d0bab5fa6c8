"""Exercises that grade themselves.

A grader takes the reader's answer, and raises AssertionError if it is wrong. It finds the right
answer by experiment or from a definition, so that reading it gives little away.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple
from unittest import mock

import sympy as sp
import torch

from normlib._book.numeric import error
from normlib._book.proof import is_zero

Grader = Callable[..., None]

UNDER_WAY = ContextVar("UNDER_WAY", default=False)  # whether an answer is being graded


class WrongAnswer(AssertionError):
    """What is wrong with an answer, and a hint."""


def grader(hint: str) -> Callable[[Grader], Grader]:
    """Make a check say its verdict. It skips an answer of ``...``, so a fresh notebook runs."""

    def decorate(check: Grader) -> Grader:
        @functools.wraps(check)
        def grade(*answers: Any, **named: Any) -> None:
            if any(answer is ... for answer in (*answers, *named.values())):
                # The site's build sets this: nobody can fill in a blank on a web page.
                if not os.environ.get("NORMLIB_BUILDING_SITE"):
                    print("not answered yet")
                return
            before = UNDER_WAY.set(True)
            try:
                # Grading must not change what later cells draw.
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(0)
                    check(*answers, **named)
            except AssertionError as fault:
                raise WrongAnswer(f"{fault}. Hint: {hint}") from None
            finally:
                UNDER_WAY.reset(before)
            print("correct")

        return grade

    return decorate


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def same_formula(answer: Any, want: sp.Expr, *allowed: sp.Expr) -> None:
    """Equal for every value. If symbols are ``allowed``, the answer may use no others."""
    require(not torch.is_tensor(answer), "Give a formula for one element, not a tensor")
    answer = sp.nsimplify(answer, rational=True)
    others = sorted(map(str, answer.free_symbols - set(allowed))) if allowed else []
    require(not others, f"Write it without {', '.join(others)}")
    require(is_zero(answer - want), f"{answer} is not equal to the right formula")


def value(answer: Any, **values: float) -> torch.Tensor:
    """A formula's value. Symbols are matched by name, whatever SymPy assumes about them."""
    formula = sp.sympify(answer)
    symbols = {symbol: values.get(symbol.name) for symbol in formula.free_symbols}
    require(None not in symbols.values(), f"Use only {', '.join(values)}")
    number = formula.subs(symbols).evalf()
    require(bool(number.is_real), f"It is not a real number at {values}")
    return torch.tensor(float(number), dtype=torch.float64)


def same_tensor(got: Any, want: torch.Tensor) -> None:
    require(isinstance(got, torch.Tensor), f"Expected a tensor, not {type(got).__name__}")
    require(got.shape == want.shape, f"The shape is {tuple(got.shape)}, not {tuple(want.shape)}")
    off = error(got, want)
    require(off <= 1e-6, f"It is off by {100 * off:{'.0f' if off > 0.1 else '.2g'}}%")


def between(answer: float, least: float, most: float) -> None:
    require(math.isfinite(answer), "Give a finite number")
    require(answer >= least, "That is too small")
    require(answer <= most, "That is too large")


def near(estimate: float, measured: float, factor: float) -> None:
    """An estimate is right if it is within a factor of the measurement."""
    between(estimate, measured / factor, measured * factor)
    print(f"measured {measured:.2g}")


class Launch(NamedTuple):
    grid: Any
    addresses: set[int]  # of its tensors
    constants: list[Any]  # its constexpr arguments


def launches(run: Callable[[], object]) -> list[Launch]:
    """Each ``kernel[grid](...)`` that ``run`` makes, for an exercise that asks how, not what."""
    from triton.language import constexpr
    from triton.runtime.jit import KernelInterface

    seen, with_grid = [], KernelInterface.__getitem__

    def launch(kernel: Any, grid: Any, *args: Any, **named: Any) -> Any:
        parameters = inspect.signature(kernel.fn).parameters
        given = dict(zip(parameters, args, strict=False)) | named
        addresses = {t.data_ptr() for t in given.values() if torch.is_tensor(t)}
        constants = [given.get(p.name) for p in parameters.values() if p.annotation is constexpr]
        seen.append(Launch(grid, addresses, constants))
        return with_grid(kernel, grid)(*args, **named)

    def watched(kernel: Any, grid: Any) -> Callable[..., Any]:
        return functools.partial(launch, kernel, grid)

    with mock.patch.object(KernelInterface, "__getitem__", watched):
        run()
    require(bool(seen), "No Triton kernel is launched")
    return seen
