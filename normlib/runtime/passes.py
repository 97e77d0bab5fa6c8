"""Run a pass in the kernels. `normlib.torch_path.run` has the same interface."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from normlib import planner
from normlib.activations import is_curved
from normlib.core import layout, memo
from normlib.core.call import (
    Call,
    Checked,
    Names,
    Tensors,
    allocation,
    count_sets,
    kept_for_backward,
    mask_shapes,
    runs_channels_last,
    shape_and_dtype,
    without,
)
from normlib.core.operands import (
    BACKWARD,
    DOUBLE_BACKWARD,
    FORWARD,
    GRADIENT,
    MASKED_FORWARD,
    OPERANDS,
    TANGENT,
    WITH_TANGENT,
    Kind,
    Signature,
)
from normlib.core.torch_internals import current_device
from normlib.kernels.arguments import WIDELY_READ
from normlib.runtime import parking
from normlib.runtime.compiler import STEPS, device_of
from normlib.runtime.prepared import Chooser, Prepared

_prepared = memo.Memo[Prepared]()
_choose: Chooser = planner.choose


def run(signature: Signature, call: Call, given: Tensors, wanted: Names) -> Tensors:
    """Unlike the torch path, the forward updates the running statistics that it is given."""
    spec, exchange = call.spec, None
    if call.peers is not None:
        exchange = call.peers.merge_moments_ if signature is FORWARD else call.peers.average_
    if spec.masked and not spec.frozen:
        if signature is WITH_TANGENT:
            return masked_tangent(call, given)
        signature = MASKED_FORWARD if signature is FORWARD else signature
    if not (spec.inplace and "y" in wanted):
        return launch(signature, call, given, wanted, exchange)

    x = given["x"]
    dense = layout.dense(x).resolve_neg()
    results = launch(signature, call, {**given, "x": dense}, wanted, exchange)
    return {"y": x if dense is x else x.copy_(dense), **results}


def masked_tangent(call: Call, given: Tensors) -> Tensors:
    """In two passes, since the one pass counts on sets of known size. The second is the double
    backward, whose ddy is the tangent."""
    primals = without(given, tuple(TANGENT.values()))
    results = launch(MASKED_FORWARD, call, primals, call.spec.results, None)
    return results | launch(
        DOUBLE_BACKWARD, call, {**given, "stats": results["stats"]}, ("ddy",), None
    )


def launch(
    signature: Signature,
    call: Call,
    given: Tensors,
    wanted: Names,
    exchange: Callable[[Tensor], None] | None,
) -> Tensors:
    """``exchange`` may rewrite the sets' means between combining and applying them."""
    x = given["x"]
    gpu = x.get_device()
    if gpu >= 0 and gpu != current_device():
        with torch.cuda.device(gpu):
            return launch(signature, call, given, wanted, exchange)

    addresses = [*map(Tensor.data_ptr, given.values())]
    # Nearly always every address is aligned, and one call of gcd is quicker than a loop.
    misalignments = () if math.gcd(16, *addresses) == 16 else [a % 16 for a in addresses]
    key = signature, call.spec, wanted, exchange is None, gpu, x.shape, *given, *misalignments
    prepared = _prepared.find(key, given)
    if prepared is None:
        tidy = readable(call, given)
        if any(tidy[name] is not t for name, t in given.items()):
            return launch(signature, call, tidy, wanted, exchange)
        wide = *WIDELY_READ, "signs"  # the parked schedule copies the signs in whole words
        aligned = all(t.data_ptr() % 16 == 0 for name, t in given.items() if name in wide)
        prepared = Prepared(STEPS[signature], call, given, wanted, aligned, device_of(gpu), _choose)
        _prepared.keep(key, given, prepared)
    floats = call.eps, call.momentum, call.negative_slope
    try:
        return prepared.run(given, addresses, floats, exchange)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if not (prepared.plan.schedule == "parked" and prepared.could_park):
            raise
        parking.give_up(error)
    return launch(signature, call, given, wanted, exchange)


def readable(call: Call, given: Tensors) -> Tensors:
    """The tensors as kernels read them: without gaps or a lazy sign, and the large ones alike.

    A backward can assume nothing of what its forward saved, which a hook may have replaced.
    """
    x, tidy = given["x"], Tensors()
    channels_last = runs_channels_last(call.spec, x)
    shapes: dict[Kind, Any] = {
        Kind.LARGE: [x.shape],
        Kind.MASK: mask_shapes(x),
        Kind.SIGNS: [shape_and_dtype(FORWARD, "signs", call.spec, given)[0]],
        Kind.PARAMETER: [x.shape[1:2], x.shape[:2]],
        Kind.COUNTER: [()],
        Kind.STATISTICS: [(call.spec.statistics, count_sets(call.spec, x))],
    }
    for name, t in given.items():
        kind = OPERANDS[name].kind
        if t.device != x.device or t.shape not in shapes[kind]:
            raise RuntimeError(
                f"{name} has shape {list(t.shape)} on {t.device}, which does not go with an input "
                f"of shape {list(x.shape)} on {x.device}. Did a saved-tensor hook change it?"
            )
        t = layout.to_layout(t, channels_last and kind in (Kind.LARGE, Kind.SIGNS)).resolve_neg()
        # A `Memo` cannot remember a call that is given one tensor twice.
        tidy[name] = t.detach() if any(t is other for other in tidy.values()) else t
    return tidy


def preview(checked: Checked, device: planner.Device | None = None) -> dict[str, Prepared]:
    """What `run` would prepare for each pass, if every derivative were wanted. Nothing is run."""
    (call, given), spec = checked, checked.call.spec
    x = given["x"]
    channels_last, device = layout.is_channels_last(x), device or device_of(x.get_device())
    aligned = all(  # a tensor in another layout is copied, and the copy is aligned
        not layout.has_layout(t, channels_last and name != "mask") or t.data_ptr() % 16 == 0
        for name, t in given.items()
        if name in WIDELY_READ
    )
    x = layout.dense(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))
    given = {**given, "x": x}

    def prepare(signature: Signature, call: Call, given: Tensors, wanted: Names) -> Prepared:
        return Prepared(STEPS[signature], call, given, wanted, aligned, device, _choose)

    def like_results(signature: Signature, given: Tensors, names: Names) -> Tensors:
        found = {name: allocation(signature, name, spec, given) for name in names}
        return {name: x.new_empty(shape, dtype=dtype) for name, (shape, _, dtype) in found.items()}

    # What arrives in a later pass is like a result of an earlier one.
    results = like_results(FORWARD, given, spec.results)
    saved = {**kept_for_backward(call, given, results), "dy": results["y"]}
    moving = [name for name in TANGENT if name in given]
    first = tuple(GRADIENT[name] for name in moving if name != "residual" or spec.writes_dz)
    first = tuple(name for name in BACKWARD.outputs if name in first)
    arriving = {TANGENT[name]: given[name] for name in moving if GRADIENT[name] in first}
    second = "ddy", "dx", *["dgamma"] * ("gamma" in given), *["dz"] * is_curved(spec.activation)

    counts = spec.masked and not spec.frozen
    found = {
        "forward": prepare(MASKED_FORWARD if counts else FORWARD, call, given, spec.results),
        "backward": prepare(BACKWARD, call, saved, first),
        "double_backward": prepare(DOUBLE_BACKWARD, call, saved | arriving, second),
    }
    call = call.but(inplace=False)
    duals = given | {TANGENT[name]: given[name] for name in moving}
    if counts:
        duals["stats"] = results["stats"]
        return found | {"tangent": prepare(DOUBLE_BACKWARD, call, duals, ("ddy",))}
    return found | {"tangent": prepare(WITH_TANGENT, call, duals, (*spec.results, "ddy"))}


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
