"""The forward, the backward and the double backward.

``needs`` says which of a pass's four results to compute; the others are None. Unlike the kernels,
these functions can themselves be differentiated, and transformed by torch.func.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normlib import formulas
from normlib.activations import ACTIVATIONS
from normlib.core import layout
from normlib.core.call import Call, Checked, Gradients, Needs, Saved
from normlib.core.geometry import EMPTY_VARIANCE
from normlib.core.torch_internals import in_plain_memory, watched
from normlib.torch_path.sets import Sets


def forward(checked: Checked) -> tuple[Tensor, Tensor]:
    """The output and ``stats``. Running statistics are read if frozen, and never written."""
    call, x, gamma, beta, running, residual, mask = checked
    spec, sets = call.spec, Sets(call.spec, x, mask)
    flat, buffer = sets.flat(x), None
    reuse = unrecorded(x, gamma, beta, residual, mask)
    if spec.frozen:
        assert running is not None
        stats = torch.stack([v.flatten().to(sets.dtype) for v in (running.mean, running.var)])
    else:
        pivot = sets.mean(flat.detach()) if spec.centered else 0.0
        d = sets.only_valid(flat - pivot)
        buffer = d if reuse else None
        mean_d = sets.mean(d)
        mean_d_d = sets.mean(torch.mul(d, d, out=buffer))
        mean_d = mean_d if spec.centered else torch.zeros_like(mean_d)
        mean, var = formulas.moments(pivot, mean_d, mean_d_d, 1)
        rows = [mean, var.clamp(min=0)]
        if mask is not None:
            rows[1:] = torch.where(sets.count == 0, EMPTY_VARIANCE, rows[1]), sets.count
        stats = torch.stack([sets.gather(row) for row in rows])
        if call.peers is not None:
            call.peers.merge_moments_(stats)
    mean, rstd = sets.spread(stats[0]), (sets.spread(stats[1]) + call.eps).rsqrt()
    scale, shift = sets.parameter(gamma, 1.0), sets.parameter(beta, 0.0)
    if reuse:
        z = torch.sub(flat, mean, out=buffer).mul_(scale * rstd).add_(shift)
    else:
        z = formulas.scale_and_shift(flat, mean, rstd, scale, shift)
    z = z if residual is None else z + sets.flat(residual)
    y = sets.unflat(activate(z, call), spec.out_dtype)
    # A view made inside an autograd Function could not be changed in place afterwards.
    y = y.detach() if reuse else y
    return x.copy_(y) if spec.inplace else y, stats.detach()


def backward(call: Call, needs: Needs, dy: Tensor, saved: Saved) -> Gradients:
    """dx, dgamma, dbeta and the residual's gradient. After an in-place forward, ``x`` is y."""
    x, gamma, beta, stats = saved[:4]
    spec, sets = call.spec, Sets(call.spec, x, saved.mask)
    reuse = unrecorded(dy, *saved)
    if reuse:
        dy = layout.to_layout(dy, layout.is_channels_last(x))
    flat, scale = sets.flat(x), sets.parameter(gamma, 1.0)
    reuse = reuse and not spec.inplace
    rstd, xhat, z = recompute(call, sets, flat, saved, reuse)
    dy = times_slope(sets.flat(dy), z, call)
    terms = (dy, xhat.mul_(dy)) if reuse else formulas.backward_terms(dy, xhat)
    sum_dy, sum_dy_xhat = map(sets.per_channel, terms)

    dx = None
    if needs[0]:
        means = set_means(call, sets, formulas.backward_shares(sum_dy, sum_dy_xhat, scale, sets.M))
        means = means if spec.centered else formulas.uncentered_backward_means(0.0, *means)
        of = formulas.dx_coefficients(rstd, scale, *means)
        if spec.frozen:
            dx = dy * of[0]  # the other two are zero: keep x's NaNs out
        elif reuse:  # xhat has been overwritten, so start again from x, in the same memory
            d = torch.sub(flat, sets.spread(stats[0]), out=xhat)
            dx = d.mul_(rstd * of[1]).add_(of[2]).addcmul_(dy, of[0])
        else:
            dx = formulas.linear(dy, xhat, *of)
        dx = sets.unflat(dx, x.dtype)
    return (
        dx,
        sets.parameter_gradient(sum_dy_xhat, gamma) if needs[1] and gamma is not None else None,
        sets.parameter_gradient(sum_dy, beta) if needs[2] and beta is not None else None,
        sets.unflat(dy, spec.residual_dtype) if needs[3] and spec.residual_dtype else None,
    )


def double_backward(
    call: Call, needs: Needs, incoming: Gradients, dy: Tensor, saved: Saved
) -> Gradients:
    """ddy, dx2, dgamma2 and dz, from (u, ddgamma, ddbeta, ddz).

    dz is the gradient that a curved activation's slope gets. It has yet to go through `backward`.
    """
    x, gamma = saved[:2]
    spec, sets = call.spec, Sets(call.spec, x, saved.mask)
    scale = sets.parameter(gamma, 1.0)
    rstd, xhat, z = recompute(call, sets, sets.flat(x), saved)
    behind = times_slope(sets.flat(dy), z, call)
    u = torch.zeros_like(xhat) if incoming[0] is None else sets.flat(incoming[0])
    ddgamma, ddbeta = sets.parameter(incoming[1], 0.0), sets.parameter(incoming[2], 0.0)
    terms = formulas.double_backward_terms(behind, u, xhat)
    sum_dy, sum_dy_xhat, sum_u, sum_u_xhat, sum_u_dy = map(sets.per_channel, terms)
    shares = formulas.double_backward_shares(
        sum_dy, sum_dy_xhat, sum_u, sum_u_xhat, sum_u_dy, scale, ddgamma, sets.M
    )
    means = set_means(call, sets, shares)
    means = means if spec.centered else formulas.uncentered_double_backward_means(0.0, *means)

    # With frozen statistics, terms with a coefficient of zero must not bring in an infinity.
    in_ddy = 0.0 if spec.frozen and incoming[1] is None else xhat
    in_dx2: tuple[Any, Any, Any] = (0.0, behind, 0.0) if spec.frozen else (u, behind, xhat)
    in_dgamma2: tuple[Any, Any] = (0.0, 0.0) if spec.frozen else (sum_dy, sum_dy_xhat)

    ddy = dx2 = dgamma2 = dz = None
    if needs[0] or needs[3]:
        of = formulas.ddy_coefficients(rstd, scale, ddgamma, ddbeta, means[4], means[5])
        w = formulas.linear(u, in_ddy, *of)
        w = w if incoming[3] is None else w + sets.flat(incoming[3])
        ddy = sets.unflat(times_slope(w, z, call), dy.dtype) if needs[0] else None
    if needs[1]:
        of = formulas.dx2_coefficients(rstd, scale, ddgamma, *means)
        dx2 = sets.unflat(formulas.dx2(*in_dx2, *of), x.dtype)
    if needs[2] and gamma is not None:
        values = formulas.dgamma2(*in_dgamma2, sum_u_dy, rstd, means[4], means[5])
        dgamma2 = sets.parameter_gradient(values, gamma)
    if needs[3] and spec.activation and (curved := ACTIVATIONS[spec.activation].times_curvature):
        dz = sets.unflat(curved(w * sets.flat(dy), z), sets.dtype)
    return ddy, dx2, dgamma2, dz


def unrecorded(*tensors: Tensor | None) -> bool:
    """Whether nothing records ops on these, so that memory may be reused. On a CPU, that pays."""
    if watched() or not in_plain_memory(*tensors):
        return False
    return not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors))


def recompute(
    call: Call, sets: Sets, x: Tensor, saved: Saved, reuse: bool = False
) -> tuple[Tensor, Tensor, Any]:
    """rstd, xhat, and the activation's input if there is an activation. ``x`` is flat."""
    spec, gamma, beta = call.spec, sets.parameter(saved.gamma, 1.0), sets.parameter(saved.beta, 0.0)
    mean, var = sets.spread(saved.stats[0]), sets.spread(saved.stats[1])
    if not spec.frozen and not spec.inplace and torch.is_grad_enabled():
        # The saved statistics are constants to autograd, but the true ones move with x.
        d = sets.only_valid(x - mean)
        mean_d, mean_d_d = set_means(call, sets, [sets.per_channel(v) / sets.M for v in (d, d * d)])
        mean, moving = formulas.moments(mean, mean_d if spec.centered else 0.0, mean_d_d, 1)
        var = var + (moving - moving.detach()) if spec.masked else moving  # for an empty set
    rstd = (var + call.eps).rsqrt()
    if spec.inplace:
        z = F.leaky_relu(x, 1 / call.negative_slope) if spec.activation else x
        return rstd, formulas.xhat_from_output(z, gamma, beta), z
    xhat = (x - mean).mul_(rstd) if reuse else formulas.normalize(x, mean, rstd)
    if spec.activation is None or saved.output is not None:
        return rstd, xhat, None if saved.output is None else sets.flat(saved.output)
    z = formulas.scale_and_shift(x, mean, rstd, gamma, beta)
    return rstd, xhat, z if saved.residual is None else z + sets.flat(saved.residual)


def set_means(call: Call, sets: Sets, shares: Any) -> Any:
    """Add the channels' shares. Frozen statistics do not move with x, so their means are zero."""
    if call.spec.frozen:
        return [0.0] * len(shares)
    means = [sets.per_set(share) for share in shares]
    if call.peers is None:
        return means
    return [sets.spread(v) for v in call.peers.average(torch.stack([*map(sets.gather, means)]))]


def activate(z: Tensor, call: Call) -> Tensor:
    name = call.spec.activation
    return z if name is None else ACTIVATIONS[name].in_torch(z, call.negative_slope)


def times_slope(v: Tensor, z: Tensor, call: Call) -> Tensor:
    """The chain rule: ``v`` times the activation's derivative at ``z``."""
    name = call.spec.activation
    return v if name is None else ACTIVATIONS[name].times_slope(v, z, call.negative_slope)
