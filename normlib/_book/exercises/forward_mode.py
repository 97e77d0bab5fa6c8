"""Graders for "Forward mode"."""

from collections.abc import Callable

import sympy as sp
import torch
import torch.nn.functional as F

from normlib._book.grading import grader, same_formula, same_tensor, value
from normlib._book.numeric import sample
from normlib._book.proof import gradient
from normlib._book.sums import mean, rewrite
from normlib._book.symbols import M, eps, r, u, x, xhat


@grader("write x in terms of xhat and the mean. Chapter 4 found what P does to each.")
def louder_input(xhat_dot: sp.Expr) -> None:
    jacobian_times_u = gradient(M * mean(u * xhat), x)  # the Jacobian is symmetric
    same_formula(xhat_dot, rewrite(jacobian_times_u, {u: x}), eps, r, xhat)


@grader("the tangent goes the way the data does: first r P, then the weight, then the slope.")
def norm_then_sigmoid(function: Callable[..., torch.Tensor]) -> None:
    data, direction, weight = sample(7), sample(7), sample(7) / 3
    _, want = torch.autograd.functional.jvp(
        lambda x: F.layer_norm(x, (7,), weight, eps=0.1).sigmoid(), data, direction
    )
    same_tensor(function(data, direction, weight, 0.1), want)


@grader("find the whole set's mean, and move each half's comoment to it.")
def merged_halves(missing: sp.Expr) -> None:
    def comoment(data: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
        return (direction * (data - data.mean())).sum()

    for size in (3, 8):
        (x_a, x_b), (u_a, u_b) = sample(2, size), sample(2, size)
        whole = comoment(torch.cat([x_a, x_b]), torch.cat([u_a, u_b]))
        delta, U_a, U_b = float(x_a.mean() - x_b.mean()), float(u_a.sum()), float(u_b.sum())
        got = value(missing, delta=delta, U_a=U_a, U_b=U_b)
        same_tensor(got, whole - comoment(x_a, u_a) - comoment(x_b, u_b))
