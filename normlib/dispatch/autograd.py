"""The passes as autograd Functions: the route of a plain eager call."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from normlib import torch_path
from normlib.activations import is_curved
from normlib.core.call import Call, Checked, Gradients, Needs, Saved
from normlib.core.torch_internals import direct_apply
from normlib.dispatch import bare
from normlib.dispatch import running as running_statistics
from normlib.dispatch.route import FUNCTIONS, choose_route, passes_for

NO_SECOND_DERIVATIVE = (
    "a norm with inplace=True has overwritten its input, so it has no second derivative "
    "(create_graph=True). Use inplace=False."
)


def forward_pass(
    checked: Checked, passes: ModuleType, updates_apart: bool
) -> tuple[Tensor, Tensor]:
    """The forward pass and the update of running statistics, with nothing recorded."""
    if not updates_apart:
        return passes.forward(checked)
    y, stats = passes.forward(checked._replace(running=None))
    running_statistics.update(checked, stats)
    return y, stats


class Normalize(torch.autograd.Function):
    """Without ``setup_context``, which triples the cost of a call. torch.func never comes here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Any, beta: Any, residual: Any, how: Any) -> Tensor:
        checked, ctx.passes, _ = how
        ctx.call, (y, stats) = checked.call, forward_pass(*how)
        if y is x:
            ctx.mark_dirty(x)
        ctx.save_for_backward(*checked.to_save(y, stats))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        call, saved = ctx.call, Saved._make(ctx.saved_tensors)
        to_x, to_gamma, to_beta, to_residual, _ = ctx.needs_input_grad
        needs = to_x, to_gamma, to_beta, to_residual and call.spec.writes_dz
        if not torch.is_grad_enabled():
            passes = bare if ctx.passes is bare else passes_for(call, *saved, dy)
            dx, dgamma, dbeta, dz = passes.backward(call, needs, dy, saved)
        else:
            dx, dgamma, dbeta, dz = differentiable_backward(call, needs, dy, saved)
        return dx, dgamma, dbeta, dy if to_residual and dz is None else dz, None


record = direct_apply(Normalize)


def differentiable_backward(call: Call, needs: Needs, dy: Tensor, saved: Saved) -> Gradients:
    if call.spec.inplace:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    if saved.output is not None:  # only its sign is used
        saved = saved._replace(output=saved.output.detach())
    if choose_route(call, *saved, dy)[0] == FUNCTIONS:
        return Backward.apply(call, needs, dy, *saved)
    return torch_path.backward(call, needs, dy, saved)


class Backward(torch.autograd.Function):
    """The backward pass as a function of dy and what was saved, for ``create_graph=True``."""

    @staticmethod
    def forward(ctx: Any, call: Call, needs: Needs, dy: Tensor, *saved: Any) -> Gradients:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(dy, *saved)
        ctx.call = call
        gradients = passes_for(call, *saved, dy).backward(call, needs, dy, Saved(*saved))
        # The torch path returns views, which autograd would not let anyone change in place.
        return tuple(None if value is None else value.detach() for value in gradients)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Gradients:
        dy, *kept = ctx.saved_tensors
        call, saved = ctx.call, Saved(*kept)
        to_dy, to_x, to_gamma, to_beta, _, to_residual = ctx.needs_input_grad[2:8]
        curved = is_curved(call.spec.activation) and (to_x or to_gamma or to_beta or to_residual)
        needs = to_dy, to_x, to_gamma, curved
        if call.spec.frozen:  # x is then only in dgamma, and gamma only in dx
            u, ddgamma, *_ = incoming
            needs = to_dy, to_x and ddgamma is not None, to_gamma and u is not None, curved
        # Across processes, dgamma needs everyone's means, which the kernels' combine does not have.
        fused = not torch.is_grad_enabled() and call.peers is None
        passes = passes_for(call, *saved, dy, *incoming) if fused else torch_path
        ddy, dx, dgamma, dz = passes.double_backward(call, needs, incoming, dy, saved)
        dbeta = None
        if dz is not None and (to_x or to_gamma or to_beta):  # it goes back through the bare norm
            norm = call._replace(spec=call.spec._replace(activation=None, residual_dtype=None))
            more_dx, more_dgamma, dbeta, _ = passes.backward(
                norm, (to_x, to_gamma, to_beta, False), dz, saved._replace(residual=None)
            )
            dx, dgamma = add(dx, more_dx), add(dgamma, more_dgamma)
        return None, None, ddy, dx, dgamma, dbeta, None, dz if to_residual else None, None, None


def add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b
