"""Say what a call would do, what the backends would do to a model, or what `convert` did."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from normlib import conversion, functional
from normlib.core import layout
from normlib.core.call import Checked
from normlib.dispatch.checks import ROW_NORMS, Arguments, check
from normlib.dispatch.entry import unwrapped
from normlib.dispatch.route import choose_route, kernels
from normlib.dispatch.rows import as_rows

if TYPE_CHECKING:
    from normlib.graph.sites import Site


@dataclass(frozen=True)
class NormCall:
    """One norm of a model's forward, as normlib's backends for torch.compile see it."""

    #: The name of the module that made the call.
    module: str
    #: The function, such as "group_norm".
    norm: str
    shape: tuple[int, ...]
    #: "triton" if the backends take it, and otherwise "torch".
    path: str
    #: What joins it, in order, such as ("residual", "relu").
    fused: tuple[str, ...] = ()
    #: Why it is left to torch, or else why the next operation does not join it.
    reason: str | None = None


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. Print it; the wording may change between releases."""

    text: str
    #: "triton" or "torch" for a call, and None for a model.
    path: str | None = None
    #: For a call on the Triton path, the schedule of each pass.
    schedules: dict[str, str] = field(default_factory=dict)
    #: For a model, the names of the norms that use normlib.
    converted: tuple[str, ...] = ()
    #: For a model, the names of the other norms, each with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    #: For a model with inputs, its norm calls in the order in which they ran.
    calls: tuple[NormCall, ...] = ()

    def __repr__(self) -> str:
        return self.text


def explain(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Say which path and schedule a call gets, and why. No tensor is changed.

    * ``explain(normlib.functional.group_norm, x, 32)`` explains a call of a function.
    * ``explain(norm, x)`` explains a call of a normlib module.
    * ``explain(model)`` lists a model's norms, and why any of them does not use normlib.
    * ``explain(model, *inputs)`` lists the norm calls of that forward, with what the backends for
      ``torch.compile`` fuse into each, or why not. Only this form runs anything: the forward,
      once, on copies of the inputs and buffers.
    """
    if isinstance(target, torch.nn.Module) and not args and not kwargs:
        return _explain_model(target)
    if isinstance(target, conversion.OURS):
        target = target.forward  # without its hooks
    elif isinstance(target, torch.nn.Module):
        return _explain_forward(target, args, kwargs)
    elif not any(target is function for function in _FUNCTIONS):
        raise TypeError(
            "explain takes a function of normlib.functional or a module, followed by its "
            f"arguments, or a model alone. Got {type(target).__name__}"
        )
    try:
        with _Intercept():
            target(*args, **kwargs)
    except _Intercepted as call:
        return _explain_call(call.args[0])
    raise TypeError(f"{target} does not call normlib")


_FUNCTIONS = [getattr(functional, name) for name in functional.__all__]


class _Intercepted(Exception):
    """Carries a checked call out of a module's forward, before anything is written."""


class _Intercept(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _FUNCTIONS:
            return func(*args, **kwargs or {})
        named = inspect.signature(func).bind(*args, **kwargs).arguments
        a = unwrapped(Arguments.named(func.__name__, named))
        raise _Intercepted(check(as_rows(a) if a.norm in ROW_NORMS else a))


def _explain_call(checked: Checked) -> Explanation:
    call, x = checked.call, checked.x
    _, reason = choose_route(call, *checked.tensors)
    if reason:
        return Explanation(f"torch path: {reason}", path="torch")

    channels_last = layout.is_channels_last(x)
    order = "channels-last" if channels_last else "contiguous"
    copied = "" if layout.has_layout(x, channels_last) else ", after a copy: it has gaps"
    lines = [f"Triton kernels, on a {order} input of shape {tuple(x.shape)}{copied}"]
    schedules = {}
    for name, prepared in kernels().preview(checked).items():
        if name == "double_backward" and call.spec.inplace:
            lines.append(f"{name}: refused, because the input is overwritten")
        elif name == "double_backward" and call.peers is not None:
            lines.append(f"{name}: torch path, because statistics are shared between processes")
        else:
            plan, t = prepared.plan, prepared.plan.tile
            schedules[name] = plan.schedule
            programs = " + ".join(str(launch.programs) for launch in plan.launches)
            lines.append(f"{name}: {plan.schedule}, because {plan.reason}")
            lines.append(f"    tiles of {t.N}×{t.C}×{t.S}; programs: {programs}")
    return Explanation("\n".join(lines), path="triton", schedules=schedules)


def _explain_forward(model: torch.nn.Module, args: Any, kwargs: Any) -> Explanation:
    from normlib.graph.survey import survey  # importing torch's compiler takes seconds

    calls, lines = [], []
    for module, site in survey(model, *args, **kwargs):
        x, reason = site.input, site.left or site.stopped
        path = "triton" if site.runs_kernels else "torch"
        calls.append(NormCall(module, site.a.norm, tuple(x.shape), path, tuple(site.fused), reason))
        lines.append(f"{module or '(model)'}: {site.a.norm} of {tuple(x.shape)}, {x.dtype}")
        lines += [f"    {line}" for line in _describe(site)]
    taken, fused = sum(c.path == "triton" for c in calls), sum(len(c.fused) for c in calls)
    modules = sum(isinstance(module, conversion.NORMS) for module in model.modules())
    if modules > len(calls):
        lines.append(
            f"The model has {modules} norm modules. Those not listed did not run, or ran where "
            "torch.compile makes no graph."
        )
    lines.append(f"{taken} of {len(calls)} norm calls use normlib. Operations fused: {fused}")
    return Explanation("\n".join(lines), calls=tuple(calls))


def _describe(site: "Site") -> list[str]:
    if site.left:
        return [f"left as it is: {site.left}"]
    on_meta = tree_map_only(torch.Tensor, _on_meta, site.checked())
    passes = kernels().preview(on_meta, kernels().compiler.device_of(site.input.get_device()))
    forward, backward = (passes[name].plan.schedule for name in ("forward", "backward"))
    lines = [f"Triton kernels; forward: {forward}, backward: {backward}"]
    lines += [f"fused: {', '.join(site.fused)}"] if site.fused else []
    lines += [f"not fused: {site.stopped}"] if site.stopped else []
    if reason := site.why_inductor_is_faster():
        lines.append(f'backend="normlib" leaves it to Inductor: {reason}')
    return lines


def _on_meta(t: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")


def _explain_model(model: torch.nn.Module) -> Explanation:
    converted, skipped, lines = [], {}, []
    for name, module in model.named_modules():
        label = f"{name or '(model)'}: {type(module).__name__}"
        if isinstance(module, conversion.OURS):
            converted.append(name)
            fused = f", with {module.activation} fused" if module.activation else ""
            lines.append(f"{label} uses normlib{fused}")
        elif isinstance(module, conversion.NORMS):
            usual = "normlib.convert has not been called on it"
            skipped[name] = conversion.obstacle(module) or usual
            lines.append(f"{label} is left alone: {skipped[name]}")
    lines.append(f"{len(converted)} of {len(converted) + len(skipped)} norms use normlib")
    return Explanation("\n".join(lines), converted=tuple(converted), skipped=skipped)
