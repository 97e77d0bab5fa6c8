"""Graders for "The backward pass"."""

from collections.abc import Callable

import sympy as sp
import torch
import torch.nn.functional as F

from normlib._book.grading import grader, require, same_formula, same_tensor
from normlib._book.numeric import sample
from normlib._book.proof import elements, gradient, is_zero, spell_out
from normlib._book.sums import mean, rewrite
from normlib._book.symbols import M, dy, eps, gamma, r, x, xhat


@grader("with no shift there is no db, and the variance's place is taken by mean(x**2).")
def rms_norm(dx: sp.Expr) -> None:
    xs, dys, gammas = (elements(symbol, 3) for symbol in (x, dy, gamma))
    square = sum(x_i**2 for x_i in xs) / 3
    loss = sum(map(sp.Mul, dys, gammas, xs)) / sp.sqrt(square + eps)
    want = sp.diff(loss, xs[0]).subs(eps, 1 / r**2 - square)
    got = spell_out(rewrite(dx, {xhat: r * x}), 3)
    require(is_zero(got - want), "On a set of three, that is not the derivative")


@grader("g is 1 everywhere, and the mean of xhat is known.")
def gradient_of_sum(dx: sp.Expr) -> None:
    same_formula(dx, gradient(M * mean(xhat), x), r, M, xhat)


@grader("z is xhat, and its variance divides by M. Multiply dy by the slope first.")
def norm_then_silu(function: Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]) -> None:
    data, given = sample(7).requires_grad_(), sample(7)
    (want,) = torch.autograd.grad(F.silu(F.layer_norm(data, (7,), eps=0.1)), data, given)
    same_tensor(function(data.detach(), given, 0.1), want)
