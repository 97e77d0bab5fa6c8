"""What normlib asks of torch that has no public name, or only a slow one."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from normlib.core.private import private

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
if TYPE_CHECKING:
    BatchNormBase = torch.nn.BatchNorm1d
    InstanceNormBase = torch.nn.InstanceNorm1d
else:
    BatchNormBase = torch.nn.BatchNorm1d.__base__
    InstanceNormBase = torch.nn.InstanceNorm1d.__base__


# Launching. The public forms of these cost microseconds, at every call.


def _public_stream(gpu: int) -> int:
    return torch.cuda.current_stream(gpu).cuda_stream


def _public_empty(device: str) -> Callable[..., Tensor]:
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


current_device = private("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream = private("torch._C:_cuda_getCurrentRawStream", _public_stream)
empty_on_current_gpu = private("torch._C:_dynamo.guards._empty_strided_cuda", _public_empty("cuda"))
empty_on_cpu = private("torch._C:_dynamo.guards._empty_strided_cpu", _public_empty("cpu"))
_TensorGuards = private("torch._C:_dynamo.guards.TensorGuards")


def guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """A test of whether other tensors are just like these, which takes a fraction of a microsecond.

    It compares class, dtype, device, sizes, strides, requires_grad, and whether a tensor is
    sparse, negated or wrapped.
    """
    if _TensorGuards is not None:
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    wanted = [*map(_outline, tensors)]
    return lambda *others: in_plain_memory(*others) and [*map(_outline, others)] == wanted


def _outline(t: Tensor) -> tuple[Any, ...]:
    return type(t), t.dtype, t.device, t.shape, t.stride(), t.requires_grad, t.is_neg()


# What is going on around a call


class _Probe(torch.autograd.Function):
    """Torch refuses a Function without ``setup_context`` if, and only if, torch.func is at work."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _refuses(action: Callable[[], Any]) -> bool:
    try:
        action()
    except RuntimeError:
        return True
    return False


def _probe_forward_mode() -> bool:
    return not _refuses(lambda: forward_ad.make_dual(torch.zeros(()), torch.zeros(())))


in_torch_func = private("torch._C:_are_functorch_transforms_active", lambda: _refuses(_Probe.apply))
in_forward_mode = (
    _probe_forward_mode
    if private("torch.autograd.forward_ad:_current_level") is None
    else lambda: forward_ad._current_level >= 0
)
_is_tracing = private("torch._C:_is_tracing", torch.jit.is_tracing)
_dispatch_modes = private("torch._C:_len_torch_dispatch_stack", lambda: 1)


def transforming() -> bool:
    """Whether this is inside a transform of torch.func, or a dual level of forward-mode AD."""
    return in_torch_func() or in_forward_mode()


def in_a_dispatch_mode() -> bool:
    """Any of these may be a tracer's."""
    return _dispatch_modes() > 0


def watched() -> bool:
    """Whether a compiler, a tracer, a transform or a dispatch mode is looking at operations."""
    return (
        torch.compiler.is_compiling()
        or _is_tracing()
        or _dispatch_modes() > 0
        or in_torch_func()
        or in_forward_mode()
    )


# Unlike the public one, this does not import the compiler, which takes seconds, until it is called.
never_compiled = private("torch:_disable_dynamo") or torch.compiler.disable

# A context in which autograd does not notice that a tensor is overwritten.
unnoticed_by_autograd = private("torch.autograd:_unsafe_preserve_version_counter", nullcontext)

# How checkpointing abandons a recomputation, once it has the last tensor that it needs.
RecomputationStopped = private("torch.utils.checkpoint:_StopRecomputationError", ())

_has_kernel = private("torch._C:_dispatch_has_kernel_for_dispatch_key", lambda name, key: True)


def autocast_promotes(name: str) -> bool:
    """Whether CUDA's autocast has a rule for this norm of torch's, which is then to use float32."""
    return _has_kernel(f"aten::{name}", "AutocastCUDA")


# An operator's own rule for autograd. Without these three, tracers and transforms get torch ops.

below_autograd = private("torch._C:_AutoDispatchBelowAutograd")
_single_level = private("torch._functorch.utils:enable_single_level_autograd_function")
_SingleLevelFunction = private("torch.autograd.function:_SingleLevelFunction")


def operators_can_record() -> bool:
    return not (below_autograd is None or _single_level is None or _SingleLevelFunction is None)


def at_this_level_only() -> Any:
    """Let a Function run inside torch.func, for the innermost transform alone."""
    return _single_level() if in_torch_func() else nullcontext()


_current_level = private("torch._C._functorch:current_level")
_unwrap_batched = private("torch._C._functorch:_unwrap_batched")
_add_batch_dim = private("torch._C._functorch:_add_batch_dim")
_excluding = private("torch._C:_ExcludeDispatchKeyGuard")
_key_set, _batched_key = (
    private("torch._C:DispatchKeySet"),
    private("torch._C:DispatchKey.FuncTorchBatched"),
)


def register_vmap(operator: Any, rule: Callable[..., Any], library: Any) -> None:
    """``rule(axes, arguments)`` gives an operator's results and their batch axes. An argument's
    axis is None if it is the same for the whole batch.

    The public way walks over every argument several times, which takes a third of a call's time.
    """
    needed = _current_level, _unwrap_batched, _add_batch_dim, _excluding, _key_set, _batched_key
    if any(name is None for name in needed):
        torch.library.register_vmap(operator, lambda _, axes, *args: rule(axes, args), lib=library)
        return
    batching = _key_set(_batched_key)

    def kernel(*args: Any) -> Any:
        level = _current_level()
        pairs = [_unwrap_batched(a, level) if isinstance(a, Tensor) else (a, None) for a in args]
        values, axes = zip(*pairs, strict=True)
        with _excluding(batching):
            if axes.count(None) == len(axes):
                return operator(*values)
            results = zip(*rule(axes, values), strict=True)
        return [t if axis is None else _add_batch_dim(t, axis, level) for t, axis in results]

    library.impl(operator, kernel, "FuncTorchBatched")


def function_from(name: str, *methods: Callable[..., Any]) -> Callable[..., Any]:
    """The ``apply`` of a Function with these methods, which is never handed over to torch.func."""
    members = {method.__name__: staticmethod(method) for method in methods}
    if key := private("torch.autograd:Function._compiled_autograd_key"):
        members[key.__name__] = staticmethod(key)
    function: Any = type(name, (_SingleLevelFunction or torch.autograd.Function,), members)
    return function.apply


# Kinds of tensor


def in_plain_memory(*tensors: Tensor) -> bool:
    """False for a subclass, and for the symbolic zero that the backward of ``sgn`` gives."""
    try:
        for t in tensors:
            if type(t) not in PLAIN_TYPES or not t.data_ptr() and t.numel():
                return False
    except RuntimeError:  # it has no address: it is sparse, or belongs to a transform
        return False
    return True


def _tangent_finder() -> Callable[..., Any]:
    """Torch calls ``jvp`` only if some input has a tangent, and so tells which ones do."""

    def forward(ctx: Any, found: list[bool], *tensors: Tensor) -> tuple[()]:
        ctx.found = found
        ctx.set_materialize_grads(False)
        return ()

    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[()]:
        ctx.found += [tangent is not None for tangent in tangents]
        return ()

    return function_from("Tangents", forward, jvp)


_look_for_tangents = _tangent_finder()


def split_duals(given: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors without their tangents, and the tangents of those that have one.

    `in_forward_mode` cannot be asked first: a compiled graph enters a level without telling
    Python. Nor can every tensor be unpacked, since a tracer would record a view of each.
    """
    found: list[bool] = []
    with at_this_level_only():
        _look_for_tangents(found, *given.values())
    if not found:
        return given, {}
    primals, tangents = given.copy(), {}
    for name in itertools.compress(given, found):
        primals[name], tangents[name] = forward_ad.unpack_dual(given[name], level=0)
    return primals, tangents


def _unwraps(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


# Whether a transform of torch.func has wrapped a tensor.
is_transformed = private("torch._C._functorch:is_functorch_wrapped_tensor", _unwraps)


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for a batch of tensors, in any vmap that is running."""
    return torch.func.debug_unwrap(tensor).dim() != tensor.dim()


def is_fake(tensor: Tensor) -> bool:
    """Whether it is of a class by which torch's tracers stand in for an ordinary tensor."""
    return type(tensor).__module__.startswith("torch._subclasses.")


def is_annotated(value: Any) -> bool:
    """Whether this is a subclass of Tensor that leaves its memory and its operators to torch."""
    if not isinstance(value, Tensor) or type(value) in PLAIN_TYPES:
        return False
    return type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def has_its_own_operators(value: Any) -> bool:
    """Such as a DTensor or a nested tensor. It knows torch's operators, and none of normlib's."""
    if not isinstance(value, Tensor):
        return False
    if type(value) in PLAIN_TYPES or is_fake(value):
        return value.is_nested or value.is_mkldnn
    return not is_annotated(value)


def operators_can_take(tensor: Tensor) -> bool:
    """False also for the batches that ``is_grads_batched=True`` makes, which have no memory."""
    if type(tensor) in PLAIN_TYPES:
        return is_transformed(tensor) or in_plain_memory(tensor)
    return not has_its_own_operators(tensor)


_base_of = private("torch:Tensor._base")
_creation_meta = private("torch._C:_autograd._get_creation_meta")


def autograd_forbids_overwriting(tensor: Tensor) -> bool:
    """Autograd would say so itself, but only after the kernel had run."""
    if _base_of is None or _creation_meta is None or tensor._base is None:
        return tensor.requires_grad and tensor.is_leaf
    made_in_a_special_way = _creation_meta(tensor).name != "DEFAULT"
    return made_in_a_special_way or tensor.requires_grad and tensor._base.is_leaf


# Modules

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [private(f"torch.nn.modules.module:_global{name}") for name in _HOOKS]
_HOOKS_ARE_KNOWN = None not in _GLOBAL_HOOKS and all(hasattr(torch.nn.Module(), n) for n in _HOOKS)


def may_have_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those that are called for every module."""
    if not _HOOKS_ARE_KNOWN:
        return True
    own = module._forward_hooks or module._forward_pre_hooks
    own = own or module._backward_hooks or module._backward_pre_hooks
    return bool(own) or any(_GLOBAL_HOOKS)
