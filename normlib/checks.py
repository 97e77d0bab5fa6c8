"""Check a call's arguments and turn them into a `Request`. Nothing is written until this passes."""

import operator
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normlib.spec import ACTIVATIONS, Request, Running, Spec
from normlib.torch_internals import autograd_forbids_overwriting, transforming

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DENSE = torch.strided
LARGEST_FLOAT = sys.float_info.max
Options = tuple[str | None, float, torch.dtype | None, bool]  # the four keyword-only arguments


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    options: Options,
) -> Request:
    shape = check_input(x)
    if not isinstance(num_groups, (int, torch.SymInt)):
        if not hasattr(num_groups, "__index__"):
            raise TypeError(f"num_groups must be an integer, but is {num_groups!r}")
        num_groups = operator.index(num_groups)
    if num_groups <= 0:
        raise RuntimeError(f"Expected num_groups to be greater than 0, got {num_groups}")
    if shape[1] % num_groups != 0:
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, but got input "
            f"of shape {list(shape)} and num_groups={num_groups}"
        )
    if x.numel() == num_groups and shape[0] == 1:
        raise one_value("value per channel", shape)
    gamma, beta = parameters(x, weight, bias, per_sample_allowed=True)
    # As in torch, autocast runs this norm, and not the other two, in float32.
    promoted = x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype != torch.float64
    spec = make_spec(x, shape[1] // num_groups or 1, False, False, eps, options, promoted)
    return make_request(spec, x, gamma, beta, None, None)


def instance_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    options: Options,
) -> Request:
    shape = check_input(x)
    if use_input_stats and all(size == 1 for size in shape[2:]):
        raise one_value("spatial element", shape)
    gamma, beta = parameters(x, weight, bias, per_sample_allowed=True)
    frozen = not use_input_stats
    running = statistics(x, running_mean, running_var, momentum, frozen)
    per_sample = any(p is not None and p.dim() == 2 for p in (gamma, beta))
    if frozen and per_sample and running is not None:
        mean, var = (value.expand(shape[:2]).contiguous() for value in running[:2])  # type: ignore[union-attr]
        running = Running(mean, var, 0.0)
    # With frozen statistics and one weight per channel, this is batch norm.
    spec = make_spec(x, 1, frozen and not per_sample, frozen, eps, options)
    return make_request(spec, x, gamma, beta, running, None)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
    process_group: Any,
    options: Options,
) -> Request:
    shape = check_input(x)
    if process_group is not None and (not training or group_size(process_group) == 1):
        process_group = None
    if training and process_group is None and x.numel() == shape[1] and shape[1] > 0:
        raise one_value("value per channel", shape)
    gamma, beta = parameters(x, weight, bias, per_sample_allowed=False)
    running = statistics(x, running_mean, running_var, momentum, not training)
    if training and number("eps", eps) <= 0:
        raise ValueError(f"batch_norm eps must be positive during training, but got {eps}")
    spec = make_spec(x, 1, True, not training, eps, options)
    return make_request(spec, x, gamma, beta, running, process_group)


def make_request(
    spec: Spec,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    running: Running | None,
    process_group: Any,
) -> Request:
    if spec.inplace:
        check_inplace(spec, x, gamma, beta)
    return Request(spec, x, gamma, beta, running, process_group)


def one_value(unit: str, shape: torch.Size) -> ValueError:
    return ValueError(f"Expected more than 1 {unit} when training, got input size {shape}")


def group_size(process_group: Any) -> int:
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a ProcessGroup, but is {process_group!r}")
    return dist.get_world_size(process_group)


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, but is a {type(value).__name__}")
    if value.dtype not in DTYPES:
        # Torch's class for this, and a kind of RuntimeError.
        raise NotImplementedError(f"{name} has dtype {value.dtype}; expected one of {DTYPES}")
    if value.layout != DENSE or value.is_nested:
        raise NotImplementedError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_input(x: Tensor) -> torch.Size:
    check_tensor("input", x)
    shape = x.shape
    if len(shape) < 2:
        raise RuntimeError(
            "Expected at least 2 dimensions for input tensor but received "
            f"{len(shape)}: input has shape {list(shape)}"
        )
    return shape


def all_ordinary(x: Tensor, *values: Any) -> bool:
    """Whether each is None, or a contiguous (C,) tensor that `check_per_channel` would pass.

    Nearly every call is like that, and a small input takes less time than these checks.
    """
    device, shape = x.device, (x.shape[1],)
    for value in values:
        if value is not None and not (
            isinstance(value, Tensor)
            and value.layout == DENSE
            and not value.is_nested
            and value.dtype in DTYPES
            and value.shape == shape
            and value.device == device
            and value.is_contiguous()
        ):
            return False
    return True


def check_per_channel(name: str, value: Tensor, x: Tensor, per_sample_allowed: bool) -> None:
    check_tensor(name, value)
    shape, sizes = value.shape, x.shape
    if not (len(shape) == 1 and shape[0] == sizes[1] or per_sample_allowed and shape == sizes[:2]):
        allowed = f"[{sizes[1]}]" + (f" or {list(sizes[:2])}" if per_sample_allowed else "")
        raise RuntimeError(
            f"{name} has shape {list(shape)}, but input of shape {list(sizes)} needs {allowed}"
        )
    if value.device != x.device:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but "
            f"{name} is on {value.device} and input is on {x.device}"
        )


def parameters(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, per_sample_allowed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Weight and bias, contiguous and of one shape."""
    if all_ordinary(x, weight, bias):
        return weight, bias
    if weight is not None:
        check_per_channel("weight", weight, x, per_sample_allowed)
        weight = weight.contiguous()
    if bias is not None:
        check_per_channel("bias", bias, x, per_sample_allowed)
        bias = bias.contiguous()
        if weight is not None and weight.dim() != bias.dim():
            return weight.expand(x.shape[:2]).contiguous(), bias.expand(x.shape[:2]).contiguous()
    return weight, bias


def statistics(
    x: Tensor, mean: Tensor | None, var: Tensor | None, momentum: Any, frozen: bool
) -> Running | None:
    if frozen and (mean is None or var is None):
        missing = "running_mean" if mean is None else "running_var"
        raise RuntimeError(f"{missing} must be defined in evaluation mode")
    if mean is None and var is None:
        return None
    if mean is None or var is None:
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if not all_ordinary(x, mean, var) or mean.requires_grad or var.requires_grad:
        check_running("running_mean", mean, x, frozen)
        check_running("running_var", var, x, frozen)
    if frozen:
        return Running(mean.contiguous(), var.contiguous(), 0.0)
    if type(momentum) is float:
        return Running(mean, var, momentum)
    if not isinstance(momentum, Tensor):
        return Running(mean, var, number("momentum", momentum))
    if momentum.dim() != 0:
        raise TypeError(f"momentum must be a number, but has shape {list(momentum.shape)}")
    if not momentum.is_cpu and momentum.device != x.device:
        raise RuntimeError(f"momentum is on {momentum.device}, but input is on {x.device}")
    return Running(mean, var, momentum.detach())


def check_running(name: str, value: Tensor, x: Tensor, frozen: bool) -> None:
    check_per_channel(name, value, x, per_sample_allowed=False)
    if value.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{name} requires grad, but a norm has no derivative for it")
    if not frozen and overlaps(value):
        raise RuntimeError(f"{name} cannot be updated: it is expanded from a single value")


def number(name: str, value: Any) -> float:
    if isinstance(value, (float, int)):
        return float(value)
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    if isinstance(value, Tensor) and (value.numel() != 1 or value.requires_grad):
        raise TypeError(f"{name} must be a number, not a tensor with a gradient or many values")
    return float(value)


def make_spec(
    x: Tensor,
    group_width: int,
    pooled: bool,
    frozen: bool,
    eps: float,
    options: Options,
    promoted: bool = False,
) -> Spec:
    activation, negative_slope, out_dtype, inplace = options
    if activation is not None or out_dtype is not None or inplace is not False:
        check_options(options)
    if type(eps) is not float:
        eps = number("eps", eps)
    if not 0 <= eps <= LARGEST_FLOAT:
        raise ValueError(f"eps must be non-negative and finite, but got {eps}")
    if out_dtype is None:
        out_dtype = torch.float32 if promoted and not inplace else x.dtype
    slope = float(negative_slope) if activation == "leaky_relu" else 0.0
    return Spec(group_width, pooled, frozen, eps, activation, slope, out_dtype, bool(inplace))


def check_options(options: Options) -> None:
    activation, negative_slope, out_dtype, inplace = options
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be None or one of {ACTIVATIONS}, but is {activation!r}")
    if activation == "leaky_relu":
        slope = number("negative_slope", negative_slope)
        if not -LARGEST_FLOAT <= slope <= LARGEST_FLOAT:
            raise ValueError(f"negative_slope must be finite, but is {slope}")
    if inplace not in (False, True):
        raise TypeError(f"inplace must be True or False, but is {inplace!r}")
    if out_dtype is not None and out_dtype not in DTYPES:
        raise ValueError(f"out_dtype must be None or one of {DTYPES}, but is {out_dtype!r}")
    if inplace and activation and not (activation == "leaky_relu" and negative_slope > 0):
        raise ValueError(
            "inplace=True needs an activation that can be undone: None, or 'leaky_relu' with a "
            f"positive slope. Got activation={activation!r}, negative_slope={negative_slope}"
        )


def overlaps(tensor: Tensor) -> bool:
    """Whether it is expanded, so that several of its elements are one place in memory."""
    if tensor.is_contiguous():
        return False
    return any(step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True))


def check_inplace(spec: Spec, x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> None:
    if spec.out_dtype != x.dtype:
        raise ValueError(f"inplace=True cannot change {x.dtype} to out_dtype={spec.out_dtype}")
    if torch.compiler.is_compiling() or transforming():
        return  # the output is then copied in by torch, which makes its own checks
    if overlaps(x):
        raise RuntimeError(f"inplace=True cannot overwrite an expanded input: strides {x.stride()}")
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("inplace=True cannot overwrite an inference tensor outside that mode")
    recorded = any(t is not None and t.requires_grad for t in (x, gamma, beta))
    if recorded and torch.is_grad_enabled() and autograd_forbids_overwriting(x):
        raise RuntimeError(
            "inplace=True cannot overwrite this input: it is a leaf that requires grad, or a view "
            "that autograd does not allow to change. Clone it, or use inplace=False."
        )
