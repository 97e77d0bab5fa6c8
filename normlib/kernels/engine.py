"""Run one pass: find its recipe, allocate its scratch and launch its kernels.

Small inputs are bound by this Python, so all that depends only on sizes and types is cached.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy
import torch
import triton
from torch import Tensor

from normlib import plan
from normlib.kernels.arguments import LARGE_POINTERS, Pass, Pointers
from normlib.kernels.compiler import compile_together, launcher
from normlib.kernels.launches import Call, Launch, write_recipe
from normlib.problem import Device
from normlib.spec import Spec
from normlib.torch_internals import current_device, current_stream

INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter runs one program at a time and pays for each, so it gets a few large ones.
INTERPRETER = Device(sms=1, l2_bytes=2**26, early_launch=False, warp=1024)

_choose: plan.Chooser = plan.choose


def chooser() -> plan.Chooser:
    return _choose


@contextlib.contextmanager
def planned_by(replacement: plan.Chooser) -> Iterator[None]:
    """Replace `plan.choose` for a while, in every thread. For tests, tuning and the book."""
    global _choose
    previous, _choose = _choose, replacement
    prepare.cache_clear()
    try:
        yield
    finally:
        _choose = previous
        prepare.cache_clear()


def device_of(index: int) -> Device:
    if INTERPRETED:
        return INTERPRETER
    properties = torch.cuda.get_device_properties(index)
    early_launch = torch.version.hip is None and properties.major >= 9
    return Device(properties.multi_processor_count, properties.L2_cache_size, early_launch)


def interpreter(launch: Launch) -> Callable[..., None]:
    kernel = launch.variant.kernel[(launch.programs,)]

    def interpret(pointers: Pointers, stream: None) -> None:
        with numpy.errstate(all="ignore"):  # a GPU does not warn of a NaN in a masked lane
            kernel(pointers, launch.num, launch.variant.cfg)

    return interpret


@lru_cache(maxsize=4096)
def prepare(device: int, *fields: Any) -> tuple[Any, ...]:
    """The scratch to allocate and the functions to call, for the fields of a `Call`."""
    call = Call(*fields)
    recipe = write_recipe(call._replace(dtypes=Pointers(*call.dtypes)), device_of(device), _choose)
    scratch = [
        (Pointers._fields.index(name), dtype, shape)
        for name, (dtype, shape) in recipe.scratch.items()
    ]
    if not INTERPRETED:
        compile_together([launch.variant for launch in recipe.launches], device)
    before, after = (
        [interpreter(launch) if INTERPRETED else launcher(*launch, device) for launch in launches]
        for launches in (recipe.before_exchange, recipe.after_exchange)
    )
    return scratch, before, after


def run(
    steps: Pass,
    spec: Spec,
    ptr: Pointers,
    channels_last: bool,
    momentum: float = 0.0,
    exchange: Callable[[Tensor], None] | None = None,
) -> None:
    """``exchange`` may rewrite the sets' means between combining and applying them."""
    x = ptr.x
    device = x.get_device()
    if device >= 0 and device != current_device():
        with torch.cuda.device(device):
            return run(steps, spec, ptr, channels_last, momentum, exchange)

    addresses = [None if t is None else t.data_ptr() for t in ptr]
    dtypes = tuple([None if t is None else t.dtype for t in ptr])
    aligned = math.gcd(16, *filter(None, addresses[:LARGE_POINTERS])) == 16
    parameter = ptr.beta if ptr.gamma is None else ptr.gamma
    per_sample = parameter is not None and parameter.dim() == 2
    exchanges = exchange is not None
    scratch, before, after = prepare(
        device,
        steps,
        spec,
        x.shape,
        channels_last,
        dtypes,
        aligned,
        per_sample,
        momentum,
        exchanges,
    )

    tensors = list(ptr)
    for slot, dtype, shape in scratch:
        tensors[slot] = buffer = x.new_empty(*shape, dtype=dtype)
        addresses[slot] = buffer.data_ptr()
    arguments = Pointers(*tensors) if INTERPRETED else tuple(addresses)
    stream = None if INTERPRETED else current_stream(device)
    for launch in before:
        launch(arguments, stream)
    if exchange is not None:
        exchange(Pointers(*tensors).means)
    for launch in after:
        launch(arguments, stream)
