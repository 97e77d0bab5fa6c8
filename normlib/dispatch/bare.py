"""The forward and backward as operators with no autograd, and with the interface of the passes.

These are what Inductor calls, so each does little more than launch. They take any strides, and give
every large result the layout of ``x``. Only ``bare_update`` changes an input: running statistics.
"""

import ast
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from normlib import torch_path
from normlib.core import layout
from normlib.core.call import (
    Call,
    Checked,
    Gradients,
    Needs,
    Running,
    Saved,
    Spec,
    compute_dtype,
    count_sets,
)
from normlib.core.inductor_internals import call_directly, follow_first_layout
from normlib.dispatch import running as running_statistics
from normlib.dispatch.route import kernels, why_no_kernels

library = torch.library.Library("normlib", "FRAGMENT")
_SETTINGS = "str spec, float eps, float negative_slope"
library.define(
    "bare_forward(Tensor x, Tensor? gamma, Tensor? beta, Tensor? mean, Tensor? var, "
    f"Tensor? residual, Tensor? mask, {_SETTINGS}) -> (Tensor, Tensor)"
)
library.define(
    "bare_update(Tensor x, Tensor? gamma, Tensor? beta, Tensor(a!) mean, Tensor(b!) var, "
    "float momentum, Tensor(c!)? batches, Tensor? residual, Tensor? mask, "
    f"{_SETTINGS}) -> (Tensor, Tensor)"
)
library.define(
    "bare_backward(Tensor x, Tensor? gamma, Tensor? beta, Tensor stats, Tensor? residual, "
    f"Tensor? output, Tensor? mask, Tensor dy, bool[] needs, {_SETTINGS}) -> Tensor[]"
)
_FORWARD = torch.ops.normlib.bare_forward.default
_UPDATE = torch.ops.normlib.bare_update.default
_BACKWARD = torch.ops.normlib.bare_backward.default


def forward(checked: Checked) -> tuple[Tensor, Tensor]:
    """The output is new even if the call is in place: whoever compiles plans the memory."""
    call, x, gamma, beta, running, residual, mask = checked
    settings = encode(call.spec._replace(inplace=False)), call.eps, call.negative_slope
    if running and not call.spec.frozen:
        return _UPDATE(x, gamma, beta, *running, residual, mask, *settings)
    mean, var = running[:2] if running else (None, None)
    return _FORWARD(x, gamma, beta, mean, var, residual, mask, *settings)


def backward(call: Call, needs: Needs, dy: Tensor, saved: Saved) -> Gradients:
    settings = encode(call.spec), call.eps, call.negative_slope
    gradients = iter(_BACKWARD(*saved, dy, list(needs), *settings))
    return tuple(next(gradients) if needed else None for needed in needs)


def encode(spec: Spec) -> str:
    """As one argument: each would cost time at every call."""
    plain = spec._replace(group_width=int(spec.group_width))
    return repr(tuple(str(value) if isinstance(value, torch.dtype) else value for value in plain))


@lru_cache(maxsize=4096)
def decode(text: str) -> Spec:
    dtypes = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return Spec._make(dtypes.get(value, value) for value in ast.literal_eval(text))


def run_forward(x: Tensor, gamma: Any, beta: Any, *others: Any) -> tuple[Tensor, Tensor]:
    *buffers, residual, mask, spec, eps, slope = others
    call = Call(decode(spec), eps, slope)
    running = None if buffers[0] is None else Running(*buffers)
    checked = Checked(call, x, gamma, beta, running, residual, mask)
    if not why_no_kernels(call.spec, x):
        return kernels().forward(checked)
    with torch.no_grad():
        y, stats = torch_path.forward(checked)
        running_statistics.update(checked, stats)
    return like(x, y), stats


def run_backward(*arguments: Any) -> list[Tensor]:
    *tensors, dy, needs, spec, eps, slope = arguments
    call, saved = Call(decode(spec), eps, slope), Saved._make(tensors)
    if not why_no_kernels(call.spec, saved.x):
        gradients = kernels().backward(call, tuple(needs), dy, saved)
    else:
        with torch.no_grad():
            dx, dgamma, dbeta, dz = torch_path.backward(call, needs, dy, saved)
        gradients = like(saved.x, dx), dgamma, dbeta, like(saved.x, dz)
    return [gradient for gradient in gradients if gradient is not None]


def like(x: Tensor, result: Any) -> Any:
    return None if result is None else layout.to_layout(result, layout.is_channels_last(x))


def forward_shapes(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return results_like(x, decode(others[-3]))


def empty_like(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.new_empty_strided(x.shape, layout.result_strides(layout.dense(x)), dtype=dtype)


def results_like(x: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    y = empty_like(x, spec.out_dtype)
    return y, x.new_empty((spec.statistics, count_sets(spec, x)), dtype=compute_dtype(x))


def backward_shapes(x: Tensor, gamma: Any, beta: Any, *others: Any) -> list[Tensor]:
    needs, spec = others[-4], decode(others[-3])
    dx, dz = empty_like(x, x.dtype), empty_like(x, spec.residual_dtype)
    small = [None if p is None else p.new_empty(p.shape) for p in (gamma, beta)]
    gradients: Any = zip((dx, *small, dz), needs, strict=True)
    return [gradient for gradient, needed in gradients if needed]


for _operator, _run, _shapes in (
    (_FORWARD, run_forward, forward_shapes),
    (_UPDATE, run_forward, forward_shapes),
    (_BACKWARD, run_backward, backward_shapes),
):
    library.impl(_operator, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _shapes, lib=library)
    follow_first_layout(_operator, ("residual", "output", "dy"))
    call_directly(_operator, _run)
