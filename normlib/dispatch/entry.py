"""The way of a call: check, choose a route, run. A call like an earlier one skips the first two."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normlib import torch_path
from normlib.core.call import Call, Checked, Running, Spec
from normlib.core.memo import Memo
from normlib.core.torch_internals import (
    PLAIN_TYPES,
    is_wrapped,
    never_compiled,
    transforming,
    watched,
)
from normlib.dispatch import compiled, for_onnx, operators, rows
from normlib.dispatch import running as running_statistics
from normlib.dispatch.autograd import forward_pass, record
from normlib.dispatch.checks import LARGEST_FLOAT, Arguments, check
from normlib.dispatch.route import COMPILED, FUNCTIONS, OPERATORS, choose_route, passes_for


class Decision(NamedTuple):
    """All that checking and routing found out about an eager call."""

    spec: Spec
    passes: ModuleType  # the kernels, or the torch path
    updates_apart: bool  # whether running statistics must be updated after the pass
    recorded: bool  # by autograd


_decisions = Memo[Decision]()


def normalize(a: Arguments) -> Tensor:
    x, gamma, beta, mean, var, batches, residual, mask = tensors = a.tensors
    key = None if watched() else key_of(a, tensors)
    if key and (decision := _decisions.find(key, tensors)):
        running = None if mean is None else Running(mean, var, a.momentum, batches)
        call = Call(decision.spec, a.eps, a.negative_slope)
        return run(decision, Checked(call, x, gamma, beta, running, residual, mask))

    if (plain := unwrapped(a)) is not a:
        return normalize(plain)
    checked = check(a)
    if watched() and for_onnx.exporting():
        return for_onnx.normalize(a, checked)
    if checked.call.peers is not None:
        return across_processes(checked)
    route, _ = choose_route(checked.call, *checked.tensors)
    if route == COMPILED:
        return compiled.call(a, checked)
    if route != FUNCTIONS:
        return run_watched(route, checked)
    decision = decide(checked)
    if key and all(new is old for new, old in zip(checked.tensors, tensors, strict=True)):
        _decisions.keep(key, tensors, decision)
    return run(decision, checked)


def normalize_rows(a: Arguments) -> Tensor:
    flat = rows.as_rows(a)
    if watched() and for_onnx.exporting():
        return for_onnx.normalize(a, check(flat))
    y = normalize(flat)
    return a.input if a.inplace else rows.reshaped(y, a.input.shape)


def unwrapped(a: Arguments) -> Arguments:
    """With plain tensors for subclasses that only add to one, such as MONAI's MetaTensor.

    Such a class has been handed the whole call, and gives the result its class and metadata.
    """
    if watched() or a.inplace is not False:
        return a
    fields = a._asdict().items()
    plain = {name: value.as_subclass(Tensor) for name, value in fields if is_wrapped(value)}
    return a._replace(**plain) if plain else a


def key_of(a: Arguments, tensors: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Everything that `check` and `choose_route` read and that a `Memo` does not guard.

    Floats are tested here and left out, so they may change at every call. An unusual argument
    gives None, and its call is checked in full. So is one in place, which depends on x's history.
    """
    eps, momentum, slope = a.eps, a.momentum, a.negative_slope
    if not (
        isinstance(eps, float)
        and isinstance(momentum, float)
        and isinstance(slope, float)
        and 0 < eps <= LARGEST_FLOAT >= abs(slope)
        and type(a.num_groups) is int
        and (a.activation is None or type(a.activation) is str)
        and (a.out_dtype is None or type(a.out_dtype) is torch.dtype)
        and a.inplace is False
        and a.process_group is None
        and type(a.input) in PLAIN_TYPES
        and not a.input.is_nested
    ):
        return None
    settings = a.norm, a.num_groups, not a.training, a.activation, a.out_dtype
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")
    return settings, modes, a.input.shape, *map(type, tensors)


def decide(checked: Checked) -> Decision:
    call, x, gamma, beta, _, residual, _ = checked
    passes = passes_for(call, *checked.tensors)
    updates_apart = running_statistics.updates_apart(checked, in_kernels=passes is not torch_path)
    wanted = any(t is not None and t.requires_grad for t in (x, gamma, beta, residual))
    return Decision(call.spec, passes, updates_apart, wanted and torch.is_grad_enabled())


def run(decision: Decision, checked: Checked) -> Tensor:
    spec, passes, updates_apart, recorded = decision
    if recorded:
        _, x, gamma, beta, _, residual, _ = checked
        return record(x, gamma, beta, residual, (checked, passes, updates_apart))
    if spec.inplace:
        torch.autograd.graph.increment_version(checked.x)
    return forward_pass(checked, passes, updates_apart)[0]


def run_watched(route: str, checked: Checked) -> Tensor:
    call, x = checked.call, checked.x
    if route == OPERATORS:
        y, stats = operators.call_forward(checked)
    elif call.spec.inplace:
        apart = call._replace(spec=call.spec._replace(inplace=False))
        y, stats = torch_path.forward(checked._replace(call=apart, x=x.clone()))
    else:
        y, stats = torch_path.forward(checked)
    running_statistics.update(checked, stats)
    return x.copy_(y) if call.spec.inplace else y  # whoever is watching plans the memory


@never_compiled
def across_processes(checked: Checked) -> Tensor:
    if transforming():
        raise RuntimeError("process_group cannot be used under torch.func or forward-mode AD")
    return run(decide(checked), checked)
