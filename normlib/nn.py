"""The norms as modules: subclasses of torch's, with the same parameters, buffers and keys.

Each takes torch's arguments and then, by keyword only, ``activation``, ``negative_slope``,
``out_dtype`` and ``inplace``, as in `normlib.functional.group_norm`. These four are also plain
attributes, which can be set later. So is the ``process_group`` of group and instance norm.
``residual`` and ``mask`` are arguments of the call.
"""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Proxy
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import has_torch_function

from normlib import functional
from normlib.core.call import OPTIONS, Activation, compute_dtype
from normlib.core.torch_internals import BatchNormBase, InstanceNormBase, RecomputationStopped
from normlib.dispatch import Arguments, checks, normalize

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "SyncBatchNorm",
]


class _Norm(torch.nn.Module):
    """What normlib adds to every torch module."""

    # Defaults live on the class, so that a converted module has them without being rebuilt.
    activation: Activation | None = None
    negative_slope: float = 0.01
    out_dtype: torch.dtype | None = None
    inplace: bool = False

    def _extend(self, bias: bool, *options: Any) -> None:
        vars(self).update(zip(OPTIONS, options, strict=True))
        checks.check_options(self)
        if not bias:  # torch 2.11's constructors have no such argument
            self.register_parameter("bias", None)

    def _options(self, **more: Any) -> dict[str, Any]:
        return {
            "activation": self.activation,
            "negative_slope": self.negative_slope,
            "out_dtype": self.out_dtype,
            "inplace": self.inplace,
            **more,
        }

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS and isinstance(value, torch.nn.Module | torch.nn.Parameter):
            # Torch would register it, and the class's default would then hide it.
            raise TypeError(f"{name} is a setting of normlib's norms, and cannot be {value!r}")
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            f"torch.jit.script cannot compile normlib's {type(self).__name__}. Use torch.compile "
            "or torch.export, or call normlib.revert(model) first."
        )

    def reset_parameters(self) -> None:
        # Torch 2.11's version fails without a bias.
        if hasattr(self, "reset_running_stats"):
            self.reset_running_stats()  # type: ignore[operator]
        for parameter, value in ((self.weight, 1.0), (getattr(self, "bias", None), 0.0)):
            if isinstance(parameter, Tensor):
                torch.nn.init.constant_(parameter, value)

    def extra_repr(self) -> str:
        changed = [f"{k}={v!r}" for k, v in self._options().items() if v != getattr(_Norm, k)]
        return ", ".join([super().extra_repr(), *changed])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        input = args[0] if args else kwargs.get("input")
        if isinstance(input, Proxy):
            # torch.fx keeps its own norms as single nodes, so that train() and eval() still work.
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return super().__call__(*args, **kwargs)


class GroupNorm(_Norm, torch.nn.GroupNorm):
    """Replaces ``torch.nn.GroupNorm``."""

    process_group: Any = None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        out_dtype: torch.dtype | None = None,
        inplace: bool = False,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.process_group = process_group
        self._extend(bias, activation, negative_slope, out_dtype, inplace)

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        arguments = input, self.num_groups, self.weight, self.bias, self.eps
        options = self._options(residual=residual, mask=mask, process_group=self.process_group)
        return functional.group_norm(*arguments, **options)


class LayerNorm(_Norm, torch.nn.LayerNorm):
    """Replaces ``torch.nn.LayerNorm``."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        out_dtype: torch.dtype | None = None,
        inplace: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self._extend(True, activation, negative_slope, out_dtype, inplace)

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        arguments = input, self.normalized_shape, self.weight, self.bias, self.eps
        return functional.layer_norm(*arguments, **self._options(residual=residual))


class RMSNorm(_Norm, torch.nn.RMSNorm):
    """Replaces ``torch.nn.RMSNorm``."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        out_dtype: torch.dtype | None = None,
        inplace: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self._extend(True, activation, negative_slope, out_dtype, inplace)

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:  # type: ignore[override]
        arguments = input, self.normalized_shape, self.weight, self.eps
        return functional.rms_norm(*arguments, **self._options(residual=residual))


class _InstanceNorm(_Norm, InstanceNormBase):
    process_group: Any = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        out_dtype: torch.dtype | None = None,
        inplace: bool = False,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)  # type: ignore[arg-type]
        self.process_group = process_group
        self._extend(bias, activation, negative_slope, out_dtype, inplace)

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if residual is None and mask is None:
            return super().forward(input)
        self._check_input_dim(input)
        if input.dim() != self._get_no_batch_dim():
            return self._apply_instance_norm(input, residual, mask)
        batched = [t[None] if isinstance(t, Tensor) else t for t in (input, residual, mask)]
        return self._apply_instance_norm(*batched).squeeze(0)

    def _apply_instance_norm(self, input: Any, residual: Any = None, mask: Any = None) -> Tensor:
        # Torch's forward checks the rank, adds a batch axis if there is none, and calls this.
        tensors = input, self.running_mean, self.running_var, self.weight, self.bias
        use_input = self.training or not self.track_running_stats
        momentum = 0.0 if self.momentum is None else self.momentum
        options = self._options(residual=residual, mask=mask, process_group=self.process_group)
        return functional.instance_norm(*tensors, use_input, momentum, self.eps, **options)


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """Replaces ``torch.nn.InstanceNorm1d``."""


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """Replaces ``torch.nn.InstanceNorm2d``. Takes the arguments of `InstanceNorm1d`."""


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """Replaces ``torch.nn.InstanceNorm3d``. Takes the arguments of `InstanceNorm1d`."""


class _BatchNorm(_Norm, BatchNormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        out_dtype: torch.dtype | None = None,
        inplace: bool = False,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, device=device, dtype=dtype)
        self._extend(bias, activation, negative_slope, out_dtype, inplace)

    def _process_group(self) -> Any:
        return None

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        self._check_input_dim(input)
        mean, var = self.running_mean, self.running_var
        use_batch = self.training or mean is None and var is None
        batches = None
        if self.training and self.track_running_stats:
            batches = self.num_batches_tracked
        elif self.training:
            mean = var = None
        momentum: Any = self.momentum
        if momentum is None:  # a cumulative average. As a tensor, it needs no wait for the GPU
            momentum = 0.0 if batches is None else 1 / (batches + 1).to(compute_dtype(input))
        options = self._options(residual=residual, mask=mask, process_group=self._process_group())
        arguments = input, mean, var, self.weight, self.bias, use_batch, momentum, self.eps
        if mean is not None and not has_torch_function((*arguments, residual, mask)):
            # The kernel that updates the statistics counts the batch too, which saves a launch.
            return normalize(Arguments("batch_norm", *arguments, batches=batches, **options))

        if options["process_group"] is None and input.numel() == 0:
            batches = None
        try:
            output = functional.batch_norm(*arguments, **options)
        except RecomputationStopped:  # the statistics have been updated, as they are in torch
            _count(batches, mask, options["process_group"])
            raise
        _count(batches, mask, options["process_group"])  # last: a refused call is not counted
        return output


def _count(batches: Tensor | None, mask: Tensor | None, process_group: Any) -> None:
    if batches is not None:
        batches.add_(1 if mask is None or process_group is not None else mask.sum() > 1)


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """Replaces ``torch.nn.BatchNorm1d``."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """Replaces ``torch.nn.BatchNorm2d``. Takes the arguments of `BatchNorm1d`."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """Replaces ``torch.nn.BatchNorm3d``. Takes the arguments of `BatchNorm1d`."""


class SyncBatchNorm(_BatchNorm, torch.nn.SyncBatchNorm):
    """Replaces ``torch.nn.SyncBatchNorm``: in training, statistics span a process group.

    Ranks may have batches of different sizes, or empty ones.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        out_dtype: torch.dtype | None = None,
        inplace: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group
        self._extend(bias, activation, negative_slope, out_dtype, inplace)

    def _process_group(self) -> Any:
        if not (self.training and dist.is_available() and dist.is_initialized()):
            return None
        return dist.group.WORLD if self.process_group is None else self.process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: Any, process_group: Any = None) -> Any:
        """Make every batch norm of a model a SyncBatchNorm, in place, and return the model.

        Parameters, buffers, hooks and fused activations stay. A batch norm that is lazy or
        parametrized, or has its own forward, is left as it is, with a warning.
        """
        for name, norm in module.named_modules():
            if not isinstance(norm, BatchNormBase):
                continue
            if _is_plain(norm):
                norm.__class__ = cls
                norm.process_group = process_group
            else:
                message = f"{name or 'the module'} is not a plain batch norm, and is not converted"
                warnings.warn(message, stacklevel=2)
        return module


def _is_plain(norm: torch.nn.Module) -> bool:
    """Whether a batch norm computes the same once it has another batch norm's class."""
    forwards = (BatchNormBase.forward, torch.nn.SyncBatchNorm.forward, _BatchNorm.forward)
    if type(norm).forward not in forwards or "forward" in vars(norm):
        return False
    if isinstance(norm, LazyModuleMixin) or is_parametrized(norm):
        return False
    return isinstance(norm, _Norm) or not any(hasattr(norm, name) for name in OPTIONS)
