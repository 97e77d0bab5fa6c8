"""The output and its tangent in one pass: the forward's two sums, and two more for ``u``.

``u`` is the tangent of x. The output's tangent needs the mean of ``u * xhat``, but xhat is not
known until the sums are done. So the pass sums the *comoment*, ``u * (x - pivot)``, and moves it
to each better estimate of the mean, as the forward does with m2. An absent tangent is zero.
"""

import triton
import triton.language as tl

from normlib.core import operands
from normlib.core.geometry import Numbers
from normlib.kernels.activations import activate, below_zero, leak_of, times_slope
from normlib.kernels.algebra import formulas
from normlib.kernels.arguments import Pass, Pointers, Tile, Tiles
from normlib.kernels.backward import set_means
from normlib.kernels.channels import Channel, add, load_partials, rstd_of
from normlib.kernels.dialect import filled, zeros_like
from normlib.kernels.forward import part_sizes, set_moments, shifted, statistics, update_running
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
    take,
    write,
    write_signs,
    zeros,
)


@triton.jit
def tangent_of_input(tile: Inputs, channel: Channel, ptr: Pointers, cfg: tl.constexpr) -> Tile:
    """That of x, and of the shift that is added to it."""
    u = tile.u.to(cfg.dtype)
    return u if ptr.ddshift is None else tl.where(tile.valid, u + channel.ddshift, 0.0)


@triton.jit
def tangent_of_y(
    ddz: Tile, z: Tile, channel: Channel, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> Tile:
    """From `ddz`, the tangent of the activation's input."""
    moved = times_slope(ddz, z, leak_of(channel, ptr, num), cfg)
    return moved if ptr.ddslope is None else moved + below_zero(channel.ddslope * z, z)


@triton.jit
def about_the_mean(pivot: Tile, sums: Tiles, count: Tile) -> Tiles:
    """The mean, m2, sum_u and comoment, from sums that were taken about a pivot."""
    sum_d, sum_d_d, sum_u, sum_u_d = sums
    mean, m2 = formulas.moments(pivot, sum_d, sum_d_d, count)
    # Move by the distance itself. A large mean is rounded, and sum_u would multiply its error.
    return mean, m2, sum_u, formulas.move_comoment(sum_u_d, sum_u, 0.0, sum_d / count)


@triton.jit
def about_a_pivot(pivot: Tile, part: Tiles, count: Tile) -> Tiles:
    """The inverse of `about_the_mean`. Parts that share a pivot merge by adding these."""
    mean, m2, sum_u, comoment = part
    sum_d, sum_d_d = formulas.sums_about(pivot, mean, m2, count)
    return sum_d, sum_d_d, sum_u, formulas.move_comoment(comoment, sum_u, mean, pivot)


@triton.jit
def sum_tiles(
    job: Job, held: Inputs, channel: Channel, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> Tiles:
    """Each channel's mean, m2, sum_u and comoment over the job's tiles."""
    lanes, first, last = job
    if cfg.tile.rows:  # a channel of one element is its own mean
        row = take(job, held, first, NEEDED_AGAIN, ptr, num, cfg)
        return row.x.to(cfg.dtype), zeros(cfg), tangent_of_input(row, channel, ptr, cfg), zeros(cfg)
    pivot = filled(lanes.live.shape, 0.0, cfg.dtype, cfg)
    sums = (per_thread(zeros(cfg), cfg),) * 4
    for index in tl.range(first, last, num_stages=cfg.tile.stages):
        tile = take(job, held, index, NEEDED_AGAIN, ptr, num, cfg)
        x, u = tile.x.to(cfg.dtype), tangent_of_input(tile, channel, ptr, cfg)
        if index == first:
            pivot = per_channel(x, cfg) / elements(num, lanes.c, first, first + 1, cfg)
        d = tl.where(tile.exists, x - pivot, 0.0)
        terms = d, d * d, u, u * d
        sums = add(sums, [per_thread(term, cfg) for term in terms])
    totals = [per_channel(value, cfg) for value in sums]
    return about_the_mean(pivot, totals, elements(num, lanes.c, first, last, cfg))


@triton.jit
def merge_parts(ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr) -> Tiles:
    """The same four values for each whole channel, from those of its parts."""
    parts, count = load_partials(ptr, num, lanes, 0, cfg), part_sizes(num, lanes, 0, cfg)
    pivot = tl.sum(count * parts[0], 2, keep_dims=True) / tl.sum(count, 2, keep_dims=True)
    sums = about_a_pivot(pivot, parts, count)
    for first in range(cfg.combine.S, num.parts * num.fold, cfg.combine.S):
        more = load_partials(ptr, num, lanes, first, cfg)
        sums = add(sums, about_a_pivot(pivot, more, part_sizes(num, lanes, first, cfg)))
    totals = [tl.sum(value, 2, keep_dims=True) for value in sums]
    return about_the_mean(pivot, totals, channel_size(num, cfg))


@triton.jit
def combine(
    sums: Tiles, channel: Channel, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Tiles:
    """Each set's mean, variance, mean_u and mean_u_xhat."""
    own_mean, m2, sum_u, comoment = sums
    own_mean = shifted(own_mean, channel, ptr)
    mean, var = set_moments(own_mean, m2, channel_size(num, cfg), num, lanes, cfg)
    update_running((mean, var, channel.size), channel, ptr, num, lanes)
    if cfg.K > 1 or not cfg.spec.centered:
        distance = own_mean - mean
        rounding = per_set(distance, lanes, cfg) / set_lanes(num, cfg) if cfg.spec.centered else 0.0
        comoment = formulas.move_comoment(comoment, sum_u, distance, rounding)
    rstd = rstd_of(var, num, cfg)
    shares = formulas.tangent_shares(sum_u, comoment, rstd, channel.size)
    mean_u, mean_u_xhat = set_means(shares, rstd, ptr, num, lanes, cfg)
    if not cfg.spec.centered:
        zero = zeros_like(mean_u, cfg)
        mean_u, mean_u_xhat = formulas.uncentered_backward_means(zero, mean_u, mean_u_xhat)
    return (mean, var, mean_u, mean_u_xhat), ()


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
    """Write y and its tangent, last tile first."""
    lanes, first, last = job
    mean, rstd = statistics(means, job, channel, ptr, num, cfg)
    gamma, beta = channel.gamma, channel.beta
    of = formulas.ddy_coefficients(rstd, gamma, channel.ddgamma, channel.ddbeta, means[2], means[3])

    for step in tl.range(0, last - first, num_stages=cfg.tile.stages):
        tile = take(job, held, last - 1 - step, LAST_USE, ptr, num, cfg)
        x = tile.x.to(cfg.dtype)
        z = formulas.scale_and_shift(x, mean, rstd, gamma, beta)
        xhat = formulas.normalize(x, mean, rstd)
        if cfg.spec.frozen and ptr.ddgamma is None:
            xhat = zeros(cfg)  # its coefficient is zero: keep x's infinities out
        ddz = formulas.linear(tangent_of_input(tile, channel, ptr, cfg), xhat, *of)
        if ptr.residual is not None:
            z += tile.residual.to(cfg.dtype)
        if ptr.ddz is not None:
            ddz += tile.ddz.to(cfg.dtype)
        write(ptr.y, activate(z, leak_of(channel, ptr, num), cfg), tile, cfg)
        write(ptr.ddy, tangent_of_y(ddz, z, channel, ptr, num, cfg), tile, cfg)
        write_signs(z, ptr, num, lanes, last - 1 - step, cfg)


WITH_TANGENT = Pass(operands.WITH_TANGENT, sum_tiles, merge_parts, combine, apply)
