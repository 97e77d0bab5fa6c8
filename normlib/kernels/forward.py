"""The forward pass: moments of each part, moments of each set, then scale and shift."""

import triton
import triton.language as tl

from normlib.core import operands
from normlib.core.geometry import Numbers
from normlib.kernels.activations import activate, leak_of
from normlib.kernels.algebra import formulas
from normlib.kernels.arguments import Pass, Pointers, Tile, Tiles
from normlib.kernels.channels import Channel, add, find_parts, load_partials, rstd_of, store_per_set
from normlib.kernels.dialect import filled, zeros_like
from normlib.kernels.tiles import (
    LAST_USE,
    NEEDED_AGAIN,
    Inputs,
    Job,
    Lanes,
    channel_size,
    elements,
    per_channel,
    per_set,
    per_thread,
    set_lanes,
    store,
    take,
    write,
    write_signs,
    zeros,
)


@triton.jit
def sum_tiles(
    job: Job, held: Inputs, channel: Channel, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> Tiles:
    """Each channel's mean and m2 over the job's tiles."""
    lanes, first, last = job
    if cfg.tile.rows:  # a channel of one element is its own mean
        row = take(job, held, first, NEEDED_AGAIN, ptr, num, cfg)
        return row.x.to(cfg.dtype), zeros(cfg)
    pivot = filled(lanes.live.shape, 0.0, cfg.dtype, cfg)
    sum_d = per_thread(zeros(cfg), cfg)
    sum_d_d = sum_d
    for index in tl.range(first, last, num_stages=cfg.tile.stages):
        tile = take(job, held, index, NEEDED_AGAIN, ptr, num, cfg)
        x = tile.x.to(cfg.dtype)
        if index == first:
            # Square about the first tile's mean. About zero, a large mean would swamp the rest.
            pivot = per_channel(x, cfg) / elements(num, lanes.c, first, first + 1, cfg)
        d = tl.where(tile.exists, x - pivot, 0.0)
        sum_d += per_thread(d, cfg)
        sum_d_d += per_thread(d * d, cfg)
    count = elements(num, lanes.c, first, last, cfg)
    return formulas.moments(pivot, per_channel(sum_d, cfg), per_channel(sum_d_d, cfg), count)


@triton.jit
def part_sizes(num: Numbers, lanes: Lanes, first: Tile, cfg: tl.constexpr) -> Tile:
    """The elements in each part that `load_partials` gives: none in a part past the last."""
    part, _ = find_parts(num, lanes, first, cfg)
    start = tl.minimum(part, num.parts) * num.job_tiles
    return elements(num, lanes.c, start, start + num.job_tiles, cfg)


@triton.jit
def merge_parts(ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr) -> Tiles:
    """Each channel's mean and m2, from those of its parts."""
    mean, m2 = load_partials(ptr, num, lanes, 0, cfg)
    count = part_sizes(num, lanes, 0, cfg)
    pivot = tl.sum(count * mean, 2, keep_dims=True) / tl.sum(count, 2, keep_dims=True)
    sums = formulas.sums_about(pivot, mean, m2, count)
    for first in range(cfg.combine.S, num.parts * num.fold, cfg.combine.S):
        mean, m2 = load_partials(ptr, num, lanes, first, cfg)
        count = part_sizes(num, lanes, first, cfg)
        sums = add(sums, formulas.sums_about(pivot, mean, m2, count))
    sum_d, sum_d_d = [tl.sum(value, 2, keep_dims=True) for value in sums]
    return formulas.moments(pivot, sum_d, sum_d_d, channel_size(num, cfg))


@triton.jit
def shifted(mean: Tile, channel: Channel, ptr: Pointers) -> Tile:
    """A shift moves a channel as a whole: its mean rises, and its m2 stays as it was."""
    return mean if ptr.shift is None else mean + channel.shift


@triton.jit
def set_moments(
    mean: Tile, m2: Tile, count: Tile, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Tiles:
    """Each set's mean and variance, from the moments of its channels of `count` elements."""
    K = set_lanes(num, cfg)
    if not cfg.spec.centered:  # RMS norm: the squares are taken about zero
        m2 = per_set(formulas.sums_about(0.0, mean, m2, count)[1], lanes, cfg)
        mean = zeros_like(m2, cfg)
    elif cfg.K > 1:
        pivot = per_set(mean, lanes, cfg) / K
        sum_d, sum_d_d = formulas.sums_about(pivot, mean, m2, count)
        sum_d, sum_d_d = per_set(sum_d, lanes, cfg), per_set(sum_d_d, lanes, cfg)
        mean, m2 = formulas.moments(pivot, sum_d, sum_d_d, K * count)
    # Rounding can leave a constant set just below zero. And 0 * m2 turns an overflow into a NaN:
    # an infinite variance would make the output just the bias, which looks right.
    return mean, tl.where(m2 < 0, 0.0, m2 / (K * count)) + 0 * m2


@triton.jit
def update_running(
    moments: Tiles, channel: Channel, ptr: Pointers, num: Numbers, lanes: Lanes
) -> None:
    """Move the running statistics toward a set's mean and variance, over M elements."""
    mean, var, M = moments
    if ptr.running_mean is not None:
        new_mean = formulas.running_average(channel.running_mean, mean, num.momentum)
        new_var = formulas.running_average(
            channel.running_var, formulas.unbiased(var, M), num.momentum
        )
        tl.debug_barrier()  # several threads read each old value, and one overwrites it
        if lanes.owns:
            store(ptr.running_mean, lanes.c, new_mean, lanes.live)
            store(ptr.running_var, lanes.c, new_var, lanes.live)
    if ptr.batches is not None:
        if (lanes.block == 0) & lanes.owns:
            tl.atomic_add(ptr.batches, 1, sem="relaxed")


@triton.jit
def combine(
    sums: Tiles, channel: Channel, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Tiles:
    """Each set's mean and variance. The forward has no gradients."""
    mean, var = set_moments(
        shifted(sums[0], channel, ptr), sums[1], channel_size(num, cfg), num, lanes, cfg
    )
    update_running((mean, var, channel.size), channel, ptr, num, lanes)
    return (mean, var), ()


@triton.jit
def statistics(
    means: Tiles, job: Job, channel: Channel, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> Tiles:
    """The mean and rstd to apply: those that `combine` found, unless they are frozen.

    Taking the shift off the mean is the same as adding it to every element.
    """
    if cfg.spec.frozen:
        mean, var = channel.running_mean, channel.running_var
        if job.first == 0:  # the backward must see these values, whatever happens to the buffers
            store_per_set(ptr.means, (mean, var), num, job.lanes, cfg)
    else:
        mean, var = means[0], means[1]
    return mean - channel.shift, rstd_of(var, num, cfg)


@triton.jit
def apply(
    means: Tiles,
    job: Job,
    held: Inputs,
    channel: Channel,
    ptr: Pointers,
    num: Numbers,
    cfg: tl.constexpr,
) -> None:
    """Write y, last tile first: the tiles that were summed last are still in the cache."""
    lanes, first, last = job
    mean, rstd = statistics(means, job, channel, ptr, num, cfg)
    gamma, beta = channel.gamma, channel.beta
    for step in tl.range(0, last - first, num_stages=cfg.tile.stages):
        tile = take(job, held, last - 1 - step, LAST_USE, ptr, num, cfg)
        z = formulas.scale_and_shift(tile.x.to(cfg.dtype), mean, rstd, gamma, beta)
        if ptr.residual is not None:
            z += tile.residual.to(cfg.dtype)
        write(ptr.y, activate(z, leak_of(channel, ptr, num), cfg), tile, cfg)
        write_signs(z, ptr, num, lanes, last - 1 - step, cfg)


FORWARD = Pass(operands.FORWARD, sum_tiles, merge_parts, combine, apply)
