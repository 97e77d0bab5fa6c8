"""The double backward: five sums per channel, seven means per set, then dx2 and ddy.

``u`` is the gradient that arrives for dx. Any of those that arrive is zero if it is absent.
"""

import triton
import triton.language as tl

from normlib.core import operands
from normlib.core.geometry import Numbers
from normlib.kernels.activations import below_zero
from normlib.kernels.algebra import formulas
from normlib.kernels.arguments import Pass, Pointers, Tile, Tiles
from normlib.kernels.backward import recompute, set_means
from normlib.kernels.channels import Channel, add, add_parts
from normlib.kernels.tangent import tangent_of_input, tangent_of_y
from normlib.kernels.tiles import (
    LAST_USE,
    NEEDED_AGAIN,
    Inputs,
    Job,
    Lanes,
    per_channel,
    per_thread,
    take,
    write,
    zeros,
)


@triton.jit
def sum_tiles(
    job: Job, held: Inputs, channel: Channel, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> Tiles:
    """Each channel's sums of dy, dy xhat, u, u xhat and u dy over the job's tiles."""
    lanes, first, last = job
    sums = (per_thread(zeros(cfg), cfg),) * 5
    for index in tl.range(first, last, num_stages=cfg.tile.stages):
        tile = take(job, held, index, NEEDED_AGAIN, ptr, num, cfg)
        xhat, _, dy = recompute(tile, channel, ptr, num, cfg)
        terms = formulas.double_backward_terms(dy, tangent_of_input(tile, channel, ptr, cfg), xhat)
        sums = add(sums, [per_thread(term, cfg) for term in terms])
    return [per_channel(value, cfg) for value in sums]


@triton.jit
def combine(
    sums: Tiles, channel: Channel, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Tiles:
    """Each set's means of g, g xhat, h, h xhat, u, u xhat and u g; and gamma's gradient."""
    sum_dy, sum_dy_xhat, sum_u, sum_u_xhat, sum_u_dy = sums
    M = channel.size
    shares = formulas.double_backward_shares(
        sum_dy, sum_dy_xhat, sum_u, sum_u_xhat, sum_u_dy, channel.gamma, channel.ddgamma, M
    )
    means = set_means(shares, channel.rstd, ptr, num, lanes, cfg)
    if not cfg.spec.centered:
        means = formulas.uncentered_double_backward_means(tl.zeros_like(means[0]), *means)
    mean_u, mean_u_xhat = means[4], means[5]
    if cfg.spec.frozen:  # their coefficients are zero: keep their infinities out
        sum_dy, sum_dy_xhat = (tl.zeros_like(sum_dy),) * 2
    dgamma2 = formulas.dgamma2(sum_dy, sum_dy_xhat, sum_u_dy, channel.rstd, mean_u, mean_u_xhat)
    return means, (dgamma2,)


@triton.jit
def write_second_order(
    ddz: Tile, z: Tile, tile: Inputs, channel: Channel, ptr: Pointers, cfg: tl.constexpr
) -> None:
    """The gradients that arise because the activation's slope itself moves: with z if it is curved,
    and with its parameter if it has one. A backward pass takes dz on through the norm."""
    dy = tile.dy.to(cfg.dtype)
    if ptr.dz is not None:
        if ptr.slope is None:
            write(ptr.dz, cfg.activation.times_curvature(ddz * dy, z), tile, cfg)
        else:
            write(ptr.dz, below_zero(channel.ddslope * dy, z), tile, cfg)
    write(ptr.dslope_terms, below_zero(ddz * dy, z), tile, cfg)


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
    """Write dx2 and ddy, last tile first."""
    lanes, first, last = job
    rstd, gamma, ddgamma, ddbeta = channel.rstd, channel.gamma, channel.ddgamma, channel.ddbeta
    mean_u, mean_u_xhat = means[4], means[5]
    for_dx2 = formulas.dx2_coefficients(rstd, gamma, ddgamma, *means)
    for_ddy = formulas.ddy_coefficients(rstd, gamma, ddgamma, ddbeta, mean_u, mean_u_xhat)

    for step in tl.range(0, last - first, num_stages=cfg.tile.stages):
        tile = take(job, held, last - 1 - step, LAST_USE, ptr, num, cfg)
        u = tangent_of_input(tile, channel, ptr, cfg)
        xhat, z, dy = recompute(tile, channel, ptr, num, cfg)
        if cfg.spec.frozen:  # terms with a coefficient of zero must not bring in an infinity
            dx2 = formulas.dx2(0.0, dy, 0.0, *for_dx2)
            xhat = zeros(cfg) if ptr.ddgamma is None else xhat
        else:
            dx2 = formulas.dx2(u, dy, xhat, *for_dx2)
        write(ptr.dx, dx2, tile, cfg)
        ddz = formulas.linear(u, xhat, *for_ddy)  # the gradient for dz
        if ptr.ddz is not None:
            ddz += tile.ddz.to(cfg.dtype)
        write(ptr.ddy, tangent_of_y(ddz, z, channel, ptr, num, cfg), tile, cfg)
        write_second_order(ddz, z, tile, channel, ptr, cfg)


DOUBLE_BACKWARD = Pass(operands.DOUBLE_BACKWARD, sum_tiles, add_parts, combine, apply)
