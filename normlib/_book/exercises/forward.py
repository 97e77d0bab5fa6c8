"""Graders for "The forward pass"."""

import sympy as sp
import torch
import torch.nn.functional as F

from normlib._book.grading import grader, same_formula, same_tensor, value
from normlib._book.numeric import sample
from normlib._book.sums import mean
from normlib._book.symbols import beta_c, eps, gamma_c, r, xhat


@grader("each element is delta / 2 from the mean.")
def set_of_two(first: sp.Expr) -> None:
    for pair in ([0.5, 3.0], [2.0, 1.25]):
        want = F.layer_norm(torch.tensor(pair).double(), (2,), eps=0.3)[0]
        same_tensor(value(first, delta=pair[0] - pair[1], eps=0.3), want)


@grader("eps is added to the variance. What happens to the variance?")
def rescaled_eps(new_eps: sp.Expr) -> None:
    x = sample(9) / 8  # a variance small enough for eps to matter
    for a, c in ((3.0, 5.0), (0.25, -2.0)):
        got = F.layer_norm(a * x + c, (9,), eps=float(value(new_eps, a=a, c=c, eps=0.3)))
        same_tensor(got, F.layer_norm(x, (9,), eps=0.3))


@grader("the variance of xhat is not quite 1.")
def output_variance(variance: sp.Expr) -> None:
    y = gamma_c * xhat + beta_c
    same_formula(variance, mean((y - mean(y)) ** 2), gamma_c, eps, r)
