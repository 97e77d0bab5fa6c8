"""The backward pass: two sums per channel, two means per set, three coefficients per channel."""

import triton
import triton.language as tl

from normlib.core import operands
from normlib.core.geometry import Numbers
from normlib.kernels.activations import below_zero, deactivate, leak_of, times_slope
from normlib.kernels.algebra import formulas
from normlib.kernels.arguments import Pass, Pointers, Tile, Tiles
from normlib.kernels.channels import Channel, add, add_parts, load_per_set, rstd_of
from normlib.kernels.dialect import zeros_like
from normlib.kernels.tiles import (
    LAST_USE,
    NEEDED_AGAIN,
    Inputs,
    Job,
    Lanes,
    per_channel,
    per_set,
    per_thread,
    set_lanes,
    take,
    write,
    zeros,
)


@triton.jit
def gradient_of_y(tile: Inputs, ptr: Pointers, cfg: tl.constexpr) -> Tile:
    dy = tile.dy.to(cfg.dtype)
    return dy if ptr.other_dy is None else dy + tile.other_dy.to(cfg.dtype)


@triton.jit
def recompute(
    tile: Inputs, channel: Channel, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> Tiles:
    """A tile's xhat, the activation's input z, and dy as it is behind the activation."""
    # Convert dy here. Done later, it takes lag's double backward from 167 registers to 254.
    x, dy = tile.x.to(cfg.dtype), gradient_of_y(tile, ptr, cfg)
    mean = channel.mean - channel.shift
    if cfg.spec.inplace:
        z = deactivate(x, num, cfg)
        xhat = formulas.xhat_from_output(z, channel.gamma, channel.beta)
    else:
        z = formulas.scale_and_shift(x, mean, channel.rstd, channel.gamma, channel.beta)
        xhat = formulas.normalize(x, mean, channel.rstd)
    if ptr.residual is not None:
        z += tile.residual.to(cfg.dtype)
    elif ptr.output is not None:  # a ReLU's slope needs only the sign of z, which its output has
        z = tile.output.to(cfg.dtype)
    elif ptr.signs is not None:
        z = tile.signs.to(cfg.dtype)
    return xhat, z, times_slope(dy, z, leak_of(channel, ptr, num), cfg)


@triton.jit
def sum_tiles(
    job: Job, held: Inputs, channel: Channel, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> Tiles:
    """Each channel's sum_dy and sum_dy_xhat over the job's tiles. The gradient of a shift or of a
    learned slope takes one more sum each."""
    lanes, first, last = job
    SUMS: tl.constexpr = cfg.cost.sums
    sums = (per_thread(zeros(cfg), cfg),) * SUMS
    for index in tl.range(first, last, num_stages=cfg.tile.stages):
        tile = take(job, held, index, NEEDED_AGAIN, ptr, num, cfg)
        xhat, z, dy = recompute(tile, channel, ptr, num, cfg)
        terms = formulas.backward_terms(dy, xhat)
        if ptr.dshift is not None:  # frozen, its coefficient is zero: keep x's NaNs out
            terms += (zeros(cfg) if cfg.spec.frozen else tl.where(tile.valid, xhat, 0.0),)
        if ptr.dslope is not None:
            terms += (below_zero(gradient_of_y(tile, ptr, cfg) * z, z),)
        sums = add(sums, [per_thread(term, cfg) for term in terms])
        if cfg.writes_dz_first:
            write(ptr.dz, dy, tile, cfg)
    return [per_channel(value, cfg) for value in sums]


@triton.jit
def set_means(
    shares: Tiles, rstd: Tile, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Tiles:
    """Add the channels' shares. Statistics that do not move with x have means of zero."""
    if cfg.tile.piece:  # it has only some of the shares, and an earlier launch has added them all
        return load_per_set(ptr.means, cfg.cost.means, num, lanes, cfg)
    elif cfg.spec.frozen:
        return [zeros_like(share, cfg) for share in shares]
    elif cfg.spec.floored:  # a variance under its floor does not move
        moves = rstd < rstd_of(zeros_like(rstd, cfg), num, cfg)
        return [tl.where(moves, per_set(share, lanes, cfg), 0.0) for share in shares]
    else:
        return [per_set(share, lanes, cfg) for share in shares]


@triton.jit
def combine(
    sums: Tiles, channel: Channel, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Tiles:
    """Each set's mean_g and mean_g_xhat. The sums themselves are dgamma, dbeta and dslope."""
    sum_dy, sum_dy_xhat = sums[0], sums[1]
    shares = formulas.backward_shares(sum_dy, sum_dy_xhat, channel.gamma, channel.size)
    means = set_means(shares, channel.rstd, ptr, num, lanes, cfg)
    if not cfg.spec.centered:
        means = formulas.uncentered_backward_means(zeros_like(means[0], cfg), *means)
    gradients = sum_dy_xhat, sum_dy
    if ptr.dshift is not None:  # the sum of dx over a channel, and dx is linear in dy and xhat
        of_dy, of_xhat, of_one = formulas.dx_coefficients(channel.rstd, channel.gamma, *means)
        count = channel.size / set_lanes(num, cfg)
        gradients += (formulas.linear(sum_dy, sums[2], of_dy, of_xhat, of_one * count),)
    if ptr.dslope is not None:
        gradients += (sums[len(sums) - 1],)
    return means, gradients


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
    """Write dx, and the residual's gradient, last tile first."""
    lanes, first, last = job
    mean_g, mean_g_xhat = means
    of_dy, of_xhat, of_one = formulas.dx_coefficients(
        channel.rstd, channel.gamma, mean_g, mean_g_xhat
    )
    for step in tl.range(0, last - first, num_stages=cfg.tile.stages):
        tile = take(job, held, last - 1 - step, LAST_USE, ptr, num, cfg)
        xhat, _, dy = recompute(tile, channel, ptr, num, cfg)
        if cfg.spec.frozen:
            xhat = zeros(cfg)  # its coefficient is zero: leave x unread, and its NaNs out
        dx = formulas.linear(dy, xhat, of_dy, of_xhat, of_one)
        write(ptr.dx, dx, tile, cfg)
        write(ptr.dz, dy, tile, cfg)


BACKWARD = Pass(operands.BACKWARD, sum_tiles, add_parts, combine, apply)
