"""A call as torch's own norm, which is what ONNX exporters can translate."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from normlib import torch_path
from normlib.core.call import Checked
from normlib.dispatch import running
from normlib.dispatch.checks import Arguments
from normlib.torch_path.passes import activate


def exporting() -> bool:
    # Dynamo would answer no, after a walk over sys.modules that fails if it imports anything.
    if torch.compiler.is_dynamo_compiling():
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()  # it is slow to import


def normalize(a: Arguments, checked: Checked) -> Tensor:
    call, _, gamma, beta, *_ = checked
    if a.mask is not None:  # torch's norms take none
        y, stats = torch_path.forward(checked)
        running.update(checked, stats)
        return y
    x, per_sample = a.input, any(p is not None and p.dim() == 2 for p in (gamma, beta))
    z = in_torch(a._replace(weight=None, bias=None) if per_sample else a)
    if per_sample:  # nor these
        each_channel = (..., *[None] * (x.dim() - 2))
        z = z if gamma is None else z * gamma[each_channel]
        z = z if beta is None else z + beta[each_channel]
    if a.batches is not None:
        a.batches.add_(1)
    y = activate(z if a.residual is None else z + a.residual, call)
    y = y if y.dtype == call.spec.out_dtype else y.to(call.spec.out_dtype)
    return x.copy_(y) if a.inplace else y


def in_torch(a: Arguments) -> Tensor:
    if a.norm == "group_norm":
        return F.group_norm(a.input, a.num_groups, a.weight, a.bias, a.eps)
    if a.norm == "layer_norm":
        return F.layer_norm(a.input, a.normalized_shape, a.weight, a.bias, a.eps)
    if a.norm == "rms_norm":
        return F.rms_norm(a.input, a.normalized_shape, a.weight, a.eps)
    given = a.running_mean, a.running_var, a.weight, a.bias, a.training, a.momentum, a.eps
    return getattr(F, a.norm)(a.input, *given)
