"""What a checked call asks for. Every layer passes this down unchanged."""

from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

from normlib.core.peers import Peers

Activation: TypeAlias = Literal[
    "relu", "leaky_relu", "relu6", "hardswish", "silu", "gelu", "gelu_tanh"
]
ACTIVATIONS = get_args(Activation)
OPTIONS = ("activation", "negative_slope", "out_dtype", "inplace")  # what normlib adds to torch

Needs: TypeAlias = tuple[bool, ...]  # which of a pass's results are wanted
Gradients: TypeAlias = tuple[Tensor | None, ...]


class Spec(NamedTuple):
    """What decides the code that runs. The norms differ in ``group_width``, ``pooled`` and
    ``centered``. Layer norm is group norm on (rows, D), with one group."""

    group_width: int  # K, the channels that share statistics: 1 in instance and batch norm
    pooled: bool  # whether the samples of a batch share statistics
    frozen: bool  # whether the statistics are given, and not taken from the input
    activation: str | None
    out_dtype: torch.dtype
    inplace: bool = False  # if so, the backward is given the output in place of x
    centered: bool = True  # false in RMS norm, which takes the mean to be zero
    masked: bool = False
    residual_dtype: torch.dtype | None = None  # None if there is no residual

    @property
    def statistics(self) -> int:
        """Values saved for each set: its mean and variance, and its count if a mask decides it."""
        return 3 if self.masked and not self.frozen else 2

    @property
    def writes_dz(self) -> bool:
        """Whether there is a residual whose gradient is not simply dy."""
        return self.residual_dtype is not None and (self.activation is not None or self.masked)


class Call(NamedTuple):
    """All that the passes need beside tensors. Only ``spec`` is ever cached or compiled in."""

    spec: Spec
    eps: float
    negative_slope: float
    peers: Peers | None = None  # the other processes that share the statistics


class Running(NamedTuple):
    """Running statistics: read by a frozen call, updated by any other."""

    mean: Tensor
    var: Tensor
    momentum: float | Tensor = 0.0
    batches: Tensor | None = None  # a module's count of the updates


class Checked(NamedTuple):
    """The arguments of a forward pass."""

    call: Call
    x: Tensor
    gamma: Tensor | None  # (C,), or (N, C) if beta is too
    beta: Tensor | None
    running: Running | None
    residual: Tensor | None = None
    mask: Tensor | None = None

    @property
    def tensors(self) -> tuple[Any, ...]:
        mean, var, _, batches = self.running or (None,) * 4
        return self.x, self.gamma, self.beta, mean, var, batches, self.residual, self.mask

    def to_save(self, y: Tensor, stats: Tensor) -> "Saved":
        """Where the output will do, it is kept in the residual's place: the next layer keeps it."""
        (spec, _, slope, _), x, gamma, beta, _, residual, mask = self
        output = None
        if residual is None or spec.activation is None:
            residual = None
        elif spec.activation == "relu" or spec.activation == "leaky_relu" and slope >= 0:
            residual, output = None, y
        return Saved(y if spec.inplace else x, gamma, beta, stats, residual, output, mask)


class Saved(NamedTuple):
    """What a forward keeps for its backward."""

    x: Tensor
    gamma: Tensor | None
    beta: Tensor | None
    stats: Tensor  # (Spec.statistics, sets)
    # To find an activation's slope behind a residual takes one of these two.
    residual: Tensor | None = None
    output: Tensor | None = None
    mask: Tensor | None = None


def mask_shapes(x: Tensor) -> list[tuple[int, ...]]:
    N, _, *plane = x.shape
    return [(N, 1, *plane), (N, *plane)]


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type of all arithmetic, and of the saved statistics."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def count_sets(spec: Spec, x: Tensor) -> int:
    """How many means a call has."""
    return x.shape[1] if spec.pooled else x.shape[0] * (x.shape[1] // spec.group_width)
