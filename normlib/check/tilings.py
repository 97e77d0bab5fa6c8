"""The smallest calls that between them reach every tiling that the planner makes."""

import itertools
import random
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from normlib import planner
from normlib.check.trial import Trial
from normlib.dispatch.checks import Arguments, check
from normlib.dispatch.route import kernels
from normlib.planner import WIDEST_GROUP, Device

DTYPES = {"float16": 2, "float32": 4, "float64": 8}  # a plan depends only on the size
PASSES = ("forward", "backward", "double_backward")
# Inputs go up to this many times the planner's largest threshold, so that some lie beyond it.
BEYOND_THRESHOLDS = 1.5


class Family(NamedTuple):
    """Calls that share no kernel with any others."""

    dtype: str
    channels_last: bool
    pooled: bool


FAMILIES = [Family(*f) for f in itertools.product(DTYPES, (False, True), (True, False))]


def powers(most: int) -> list[int]:
    return [2**k for k in range(most.bit_length())]


def shapes(family: Family, most_elements: int) -> list[tuple[tuple[int, int, int], int]]:
    """(N, C, S) and the width of a group, the smallest input first.

    Tiles are powers of two. So these are too, or fall short of one: by a little, which makes loads
    narrow, or by much, which leaves a tile part empty.
    """
    planes = powers(most_elements)
    if not family.channels_last:
        planes += [S for n in powers(2**13)[2:] for S in (n - 1, n - 4 or 2, 5 * n // 8)]
        planes += [n - less for n in powers(2**17)[14:] for less in (1, 4)]
        planes += [n - 9 for n in powers(2**17)[5:]]  # odd, with room in a tile for its window
    elif family.pooled:
        planes += [n - 1 for n in powers(2**16)[2:]]
    widths = [1] if family.pooled else [*powers(WIDEST_GROUP), 3, 6, 15, 30, 63, 126, 255, 1023]
    found = {
        (N * G * K * S, (N, G * K, S), K)
        for K in widths
        for G in [*powers(2**11 // K or 1), *([3, 6, 12, 67, 134, 136] if K == 1 else [])]
        for S in planes
        for N in powers(min(2**12, most_elements // (G * K * S)))
        if (N if family.pooled else K) * S > 1
    }
    return [(shape, K) for _, shape, K in sorted(found)]


def candidates(family: Family, device: Device, share: float) -> dict[frozenset[Hashable], Trial]:
    """The smallest trial for each set of tilings that one call can run, in some of the shapes."""
    itemsize, found = DTYPES[family.dtype], dict[frozenset[Hashable], Trial]()
    largest = int(BEYOND_THRESHOLDS * planner.largest_threshold(device))
    rng = random.Random(0)
    for shape, K in shapes(family, largest // itemsize):
        if rng.random() >= share:
            continue
        sizes = shape, K, family.pooled, family.channels_last, itemsize
        trial = Trial(
            shape, None if family.pooled else shape[1] // K, family.channels_last, family.dtype
        )
        for activation in (None, "silu"):
            tilings = frozenset[Hashable]()
            for order, name in enumerate(PASSES):
                p = planner.describe(name, *sizes, device=device)._replace(gated=bool(activation))
                tilings |= planner.tilings(planner.choose(p, device))
                if tilings not in found:
                    found[tilings] = trial._replace(activation=activation, order=order)
            p = planner.describe("tangent", *sizes, device=device)._replace(gated=bool(activation))
            if (tilings := planner.tilings(planner.choose(p, device))) not in found:
                found[tilings] = trial._replace(activation=activation, order=1, forward_mode=True)
    return found


def cover(family: Family, device: Device, share: float = 1) -> tuple[list[Trial], int]:
    """Trials that reach all of a family's tilings, and how many tilings those are.

    Compiling takes all the time. So those come first that compile the least for each new tiling.
    """
    found = candidates(family, device, share)
    trials: list[Trial] = []
    reached = set[Hashable]()
    # Each tiling is about one kernel, and a very wide group's takes several times as long.
    widths = {key: t.shape[1] // (t.groups or t.shape[1]) for key, t in found.items()}
    costs = {key: len(key) * (1 + widths[key] / 2048) for key in found}
    longest_first = sorted(found, key=len, reverse=True)
    for worth in (0.95, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1, 0.05, 0):
        for tilings in longest_first:
            if len(tilings - reached) > worth * costs[tilings]:
                reached |= tilings
                trials.append(found[tilings])
    if family.dtype == "float16":
        trials[::2] = [trial._replace(dtype="bfloat16") for trial in trials[::2]]
    return trials, len(reached)


def with_options(trials: list[Trial]) -> list[Trial]:
    """The options share the tilings. So each is tried on a sample of the trials."""
    rows = [t for t in trials if t.groups == 1 and t.shape[2] == 1 and t.shape[1] > 1]
    # A set of a few elements could be left with one, whose variance is all eps.
    roomy = [t for t in trials if t.shape[2] >= 8]
    return [
        *(t._replace(option="rms") for t in rows[::2]),
        *(t._replace(option="mask") for t in roomy[::10]),
        *(t._replace(option="residual", activation="gelu_tanh") for t in roomy[5::20]),
    ]


def kernels_of(trial: Trial, device: Device) -> list[Any]:
    """Those that it will run. This needs no GPU."""
    (N, C, S), dtype = trial.shape, getattr(torch, trial.dtype)
    x = torch.empty((N, S, C) if trial.channels_last else (N, C, S), dtype=dtype, device="meta")
    weight = x.new_empty(C, dtype=torch.promote_types(dtype, torch.float32))
    norm = "group_norm" if trial.groups else "batch_norm"
    a = Arguments(norm, x.mT if trial.channels_last else x, weight=weight, bias=weight)
    a = a._replace(num_groups=trial.groups, activation=trial.activation)
    if trial.option == "rms":
        a = a._replace(norm="rms_norm", input=a.input[..., 0], bias=None)
    elif trial.option == "mask":
        a = a._replace(mask=trial.valid(x))
    elif trial.option == "residual":
        a = a._replace(residual=a.input)
    passes = kernels().preview(check(a), device)
    names = ("tangent",) if trial.forward_mode else PASSES[: trial.order + 1]
    if trial.forward_mode and trial.option == "mask":
        names = "forward", "tangent"
    return [kernel for name in names for kernel in passes[name].kernels]


def compile_trial(trial: Trial, device: Device, target: Any) -> None:
    """Into Triton's cache on disk, where the process that has the GPU finds them."""
    for kernel in kernels_of(trial, device):
        kernels().compiler.compile_for(kernel, target)
