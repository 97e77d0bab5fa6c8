"""The forward as an operator that autograd knows: the route under torch.export and other tracers.

Stored programs hold it, so its schema never changes. It changes none of its inputs: running
statistics are updated outside it.
"""

from typing import Any

import torch
from torch import Tensor

from normlib import torch_path
from normlib.core.call import Call, Checked, Saved, Spec
from normlib.core.torch_internals import in_forward_mode, is_batched, transforming
from normlib.dispatch import bare
from normlib.dispatch.autograd import NO_SECOND_DERIVATIVE


@torch.library.custom_op("normlib::forward", mutates_args=())
def forward(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    group_width: int,
    pooled: bool,
    eps: float,
    activation: str | None,
    negative_slope: float,
    out_dtype: torch.dtype,
    from_output: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the statistics. ``mean`` and ``var`` are frozen statistics, or None.

    With ``from_output``, the backward needs the output and not ``x``, which may be overwritten.
    """
    if in_forward_mode():  # only a recorded graph comes here then, and its tangents would be zero
        raise RuntimeError(
            "forward-mode AD cannot differentiate a graph that holds normlib::forward. Apply it "
            "to the model itself, not to the exported or traced one."
        )
    spec = bare.encode(Spec(group_width, pooled, mean is not None, activation, out_dtype))
    return bare.run_forward(x, gamma, beta, mean, var, None, None, spec, eps, negative_slope)


def _call(inputs: tuple[Any, ...]) -> Call:
    *_, mean, _, width, pooled, eps, activation, slope, out_dtype, from_output = inputs
    return Call(
        Spec(width, pooled, mean is not None, activation, out_dtype, from_output), eps, slope
    )


@forward.register_fake
def _shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return bare.results_like(x, _call(arguments).spec)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.call, (x, gamma, beta, *_), (y, stats) = _call(inputs), inputs, output
    ctx.save_for_backward(y if ctx.call.spec.inplace else x, gamma, beta, stats)
    ctx.mark_non_differentiable(stats)


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    call, needs, saved = ctx.call, (*ctx.needs_input_grad[:3], False), Saved(*ctx.saved_tensors)
    if call.spec.inplace and torch.is_grad_enabled():
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    seen = torch.is_grad_enabled() or transforming() or is_batched(dy)
    return *(torch_path if seen else bare).backward(call, needs, dy, saved)[:3], *[None] * 9


forward.register_autograd(_differentiate, setup_context=_save)


def call_forward(checked: Checked) -> tuple[Tensor, Tensor]:
    """The operator, with the interface of `torch_path.forward`."""
    call, x, gamma, beta, running, *_ = checked
    spec, (mean, var) = call.spec, running[:2] if running and call.spec.frozen else (None, None)
    options = spec.activation, call.negative_slope, spec.out_dtype, spec.inplace
    return forward(x, gamma, beta, mean, var, spec.group_width, spec.pooled, call.eps, *options)
