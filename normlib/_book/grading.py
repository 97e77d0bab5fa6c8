"""Exercises that grade themselves.

A grader takes the reader's answer, and raises AssertionError if it is wrong. It finds the right
answer by experiment or from a definition, so that reading it gives little away.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy as sp
import torch

from normlib._book.numeric import error
from normlib._book.proof import is_zero

Grader = Callable[..., None]


class WrongAnswer(AssertionError):
    """What is wrong with an answer, and a hint."""


def grader(hint: str) -> Callable[[Grader], Grader]:
    """Make a check say its verdict. It skips an answer of ``...``, so a fresh notebook runs."""

    def decorate(check: Grader) -> Grader:
        @functools.wraps(check)
        def grade(*answers: Any, **named: Any) -> None:
            if any(answer is ... for answer in (*answers, *named.values())):
                print("not answered yet")
                return
            try:
                # Grading must not change what later cells draw.
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(0)
                    check(*answers, **named)
            except AssertionError as fault:
                raise WrongAnswer(f"{fault}. Hint: {hint}") from None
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


def near(estimate: float, measured: float, factor: float) -> None:
    """An estimate is right if it is within a factor of the measurement."""
    require(math.isfinite(estimate), "Give a finite number")
    require(estimate >= measured / factor, "That is too small")
    require(estimate <= measured * factor, "That is too large")
    print(f"measured {measured:.2g}")
