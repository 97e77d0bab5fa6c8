"""The three passes on tensors. `normlib.torch_path` has the same interface, and documents it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from normlib import planner
from normlib.activations import is_curved
from normlib.core import layout, memo
from normlib.core.call import Call, Checked, Gradients, Needs, Saved, Spec, count_sets, mask_shapes
from normlib.core.torch_internals import current_device
from normlib.kernels.arguments import LARGE, WIDELY_READ, Pass, Pointers
from normlib.kernels.backward import BACKWARD
from normlib.kernels.double_backward import DOUBLE_BACKWARD
from normlib.kernels.forward import FORWARD
from normlib.kernels.masked import MASKED_FORWARD
from normlib.runtime.compiler import device_of
from normlib.runtime.prepared import Chooser, Prepared

_prepared = memo.Memo[Prepared]()
_choose: Chooser = planner.choose


def forward(checked: Checked) -> tuple[Tensor, Tensor]:
    """Unlike the torch path, this updates the running statistics that it is given."""
    call, x, running = checked.call, checked.x, checked.running
    source = layout.dense(x).resolve_neg() if call.spec.inplace else x
    exchange = call.peers.merge_moments_ if call.peers else None
    inputs, momentum = (source, *checked.tensors[1:]), running.momentum if running else 0.0
    y, stats = run(forward_of(call.spec), call, inputs, (True, True), momentum, exchange)
    if call.spec.inplace:
        y = x if source is x else x.copy_(source)
    return y, stats


def forward_of(spec: Spec) -> Pass:
    return MASKED_FORWARD if spec.masked and not spec.frozen else FORWARD


def backward(call: Call, needs: Needs, dy: Tensor, saved: Saved) -> Gradients:
    exchange = call.peers.average_ if call.peers else None
    return run(BACKWARD, call, (*saved, dy), needs, exchange=exchange)


def double_backward(
    call: Call, needs: Needs, incoming: Gradients, dy: Tensor, saved: Saved
) -> Gradients:
    return run(DOUBLE_BACKWARD, call, (*saved, dy, *incoming), needs)


def run(
    steps: Pass,
    call: Call,
    inputs: tuple[Any, ...],
    needs: Needs,
    momentum: Any = 0.0,
    exchange: Callable[[Tensor], None] | None = None,
) -> Any:
    """``exchange`` may rewrite the sets' means between combining and applying them."""
    x = inputs[0]
    gpu = x.get_device()
    if gpu >= 0 and gpu != current_device():
        with torch.cuda.device(gpu):
            return run(steps, call, inputs, needs, momentum, exchange)

    addresses = [None if t is None else t.data_ptr() for t in inputs]
    misalignments = [address and address % 16 for address in addresses]  # or None, if absent
    key = steps, call.spec, needs, exchange is None, gpu, x.shape, *misalignments
    prepared = _prepared.find(key, inputs)
    if prepared is None:
        given = Pointers(**dict(zip(steps.inputs, inputs, strict=True)))
        tidy = readable(call, given)
        if any(new is not old for new, old in zip(tidy, given, strict=True)):
            inputs = tuple(getattr(tidy, name) for name in steps.inputs)
            return run(steps, call, inputs, needs, momentum, exchange)
        aligned = all(t is None or t.data_ptr() % 16 == 0 for t in given[: len(WIDELY_READ)])
        prepared = Prepared(steps, call, given, needs, aligned, device_of(gpu), _choose)
        _prepared.keep(key, inputs, prepared)
    return prepared.run(inputs, addresses, (call.eps, momentum, call.negative_slope), exchange)


def readable(call: Call, given: Pointers) -> Pointers:
    """The tensors as kernels read them: without gaps or a lazy sign, and the large ones alike.

    A backward can assume nothing of what its forward saved, which a hook may have replaced.
    """
    x, tidy = given.x, dict[str, Tensor]()
    channels_last = layout.is_channels_last(x)
    shapes: Any = {"stats": [(call.spec.statistics, count_sets(call.spec, x))], "batches": [()]}
    shapes["mask"] = mask_shapes(x)
    shapes |= dict.fromkeys(LARGE, [x.shape])
    for name, t in given._asdict().items():
        if t is None:
            continue
        if t.device != x.device or t.shape not in shapes.get(name, [x.shape[1:2], x.shape[:2]]):
            raise RuntimeError(
                f"{name} has shape {list(t.shape)} on {t.device}, which does not go with an input "
                f"of shape {list(x.shape)} on {x.device}. Did a saved-tensor hook change it?"
            )
        t = layout.to_layout(t, channels_last and name in LARGE).resolve_neg()
        tidy[name] = t.detach() if any(t is other for other in tidy.values()) else t  # see `Memo`
    return Pointers(**tidy)


def preview(checked: Checked, device: planner.Device | None = None) -> dict[str, Prepared]:
    """What `run` would prepare for each pass, if every gradient were wanted. Nothing is run."""
    call, spec, x = checked.call, checked.call.spec, checked.x
    channels_last, device = layout.is_channels_last(x), device or device_of(x.get_device())
    large = (x, channels_last), (checked.residual, channels_last), (checked.mask, False)
    aligned = all(  # a copy would be aligned
        t is None or not layout.has_layout(t, last) or t.data_ptr() % 16 == 0 for t, last in large
    )
    x = layout.dense(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))

    def prepare(steps: Pass, inputs: tuple[Any, ...], needs: Needs) -> tuple[Prepared, list[Any]]:
        given = Pointers(**dict(zip(steps.inputs, inputs, strict=True)))
        prepared = Prepared(steps, call, given, needs, aligned, device, _choose)
        return prepared, [how and x.new_empty(how[0], dtype=how[2]) for how in prepared.outputs]

    # What arrives in a later pass is like a result of an earlier one.
    checked = checked._replace(x=x)
    first, (y, stats) = prepare(forward_of(spec), checked.tensors, (True, True))
    y = x if spec.inplace else y
    saved = (*checked.to_save(y, stats), y)
    second, gradients = prepare(BACKWARD, saved, (True, True, True, spec.writes_dz))
    needs = True, True, True, is_curved(spec.activation)
    third, _ = prepare(DOUBLE_BACKWARD, (*saved, *gradients), needs)
    return {"forward": first, "backward": second, "double_backward": third}


@contextlib.contextmanager
def planned_by(replacement: Chooser) -> Iterator[None]:
    """Replace `planner.choose` for a while, in every thread. For tests, tuning and the book."""
    global _choose
    previous, _choose = _choose, replacement
    memo.forget()
    try:
        yield
    finally:
        _choose = previous
        memo.forget()
