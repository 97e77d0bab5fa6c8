"""The forward under a mask: a set's count is no constant, but a third sum beside its moments.

The other passes need no steps of their own. They find the count among the saved statistics, and
`read` gives them zeros at masked positions.
"""

import triton
import triton.language as tl

from normlib.core import geometry, operands
from normlib.core.geometry import Numbers
from normlib.kernels.algebra import formulas
from normlib.kernels.arguments import Pass, Pointers, Tile, Tiles
from normlib.kernels.channels import Channel, add, load_partials
from normlib.kernels.forward import apply, set_moments, shifted, update_running
from normlib.kernels.tiles import (
    NEEDED_AGAIN,
    Inputs,
    Job,
    Lanes,
    per_channel,
    per_thread,
    take,
    zeros,
)

EMPTY_VARIANCE = tl.constexpr(geometry.EMPTY_VARIANCE)


@triton.jit
def at_least_one(count: Tile) -> Tile:
    """A divisor. The sums over no element are zero, and so are their means."""
    return tl.maximum(count, 1.0)


@triton.jit
def sum_tiles(
    job: Job, held: Inputs, channel: Channel, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> Tiles:
    """Each channel's mean, m2 and count over the valid positions of the job's tiles."""
    lanes, first, last = job
    pivot = tl.full(lanes.live.shape, 0.0, cfg.dtype)
    seen = tl.full(lanes.n.shape, 0.0, cfg.dtype)  # the elements that the pivot is the mean of
    count = per_thread(tl.full((cfg.tile.N, 1, cfg.tile.S), 0.0, cfg.dtype), cfg)
    sum_d = per_thread(zeros(cfg), cfg)
    sum_d_d = sum_d
    waiting = tl.full((), 1, tl.int1)
    for index in tl.range(first, last, num_stages=cfg.tile.stages):
        tile = take(job, held, index, NEEDED_AGAIN, ptr, num, cfg)
        x = tile.x.to(cfg.dtype)
        counted = per_thread(tile.valid.to(cfg.dtype), cfg)
        count += counted
        if waiting:
            # The pivot is the mean of the first tile that has a valid position.
            here = per_channel(counted, cfg)
            pivot = tl.where(seen > 0, pivot, per_channel(x, cfg) / at_least_one(here))
            seen += here
            waiting = tl.min(seen) == 0
        d = tl.where(tile.valid, x - pivot, 0.0)
        sum_d += per_thread(d, cfg)
        sum_d_d += per_thread(d * d, cfg)
    total = seen if cfg.tile.single else per_channel(count, cfg)  # spares a sum across warps
    mean, m2 = formulas.moments(
        pivot, per_channel(sum_d, cfg), per_channel(sum_d_d, cfg), at_least_one(total)
    )
    return mean, m2, total


@triton.jit
def merge_parts(ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr) -> Tiles:
    """The first parts may all be empty, so it takes a round of its own to find a pivot."""
    sums = (tl.full((1, cfg.combine.C, cfg.combine.S), 0.0, cfg.dtype),) * 2
    totals = sums
    for first in range(0, num.parts, cfg.combine.S):
        mean, _m2, count = load_partials(ptr, num, lanes, first, cfg)
        totals = add(totals, (count * mean, count))
    sum_x, total = [tl.sum(value, 2, keep_dims=True) for value in totals]
    pivot = sum_x / at_least_one(total)
    for first in range(0, num.parts, cfg.combine.S):
        mean, m2, count = load_partials(ptr, num, lanes, first, cfg)
        sums = add(sums, formulas.sums_about(pivot, mean, m2, count))
    sum_d, sum_d_d = [tl.sum(value, 2, keep_dims=True) for value in sums]
    mean, m2 = formulas.moments(pivot, sum_d, sum_d_d, at_least_one(total))
    return mean, m2, total


@triton.jit
def combine(
    sums: Tiles, channel: Channel, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Tiles:
    """Each set's mean, variance and count."""
    mean, m2, count = sums
    mean, var = set_moments(shifted(mean, channel, ptr), m2, at_least_one(count), num, lanes, cfg)
    M = cfg.K * count
    if ptr.running_mean is not None:
        if tl.max(M) > 1:  # fewer have no variance. In batch norm all channels have one count
            update_running((mean, var, M), channel, ptr, num, lanes)
    return (mean, tl.where(M == 0, EMPTY_VARIANCE, var), M), ()


MASKED_FORWARD = Pass(operands.MASKED_FORWARD, sum_tiles, merge_parts, combine, apply)
