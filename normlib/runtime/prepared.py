"""One pass for one kind of call: planned once, and from then on only allocated and launched."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from normlib.activations import is_curved
from normlib.core import layout
from normlib.core.call import Call, Needs, Spec, compute_dtype, count_sets
from normlib.core.geometry import Numbers, cdiv
from normlib.core.torch_internals import current_stream, empty_on_cpu, empty_on_current_gpu
from normlib.kernels.activations import COMPILED, QUICK
from normlib.kernels.arguments import LARGE, PARAMETERS, Config, Pass, Pointers
from normlib.planner import Device, Plan, Problem
from normlib.planner.problem import describe
from normlib.runtime.compiler import INTERPRETED, Kernel, load

# Below 2**31, because the masked lanes of a last tile count on past the end.
MOST_ELEMENTS_FOR_INT32 = 2**31 - 2**26
SCRATCH_ALIGNMENT = 64  # elements, so that no two parts of the scratch share a cache line
FLOATS = len(("eps", "momentum", "negative_slope"))  # the last fields of `Numbers`
VIEW = ("channels_last", "folded", "window")  # what kernels must know of a `Problem`
EXTRA = ("residual", "output", "ddz")

Chooser = Callable[[Problem, Device], Plan]
Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides, dtype


def results(steps: Pass, spec: Spec, given: Pointers) -> dict[str, Allocation]:
    """What a pass can write from these inputs."""
    x, sets = given.x, count_sets(spec, given.x)
    large = {"y": spec.out_dtype, "dx": x.dtype, "ddy": (x if given.dy is None else given.dy).dtype}
    large["dz"] = spec.residual_dtype or x.dtype
    if "ddy" in steps.outputs:  # it goes on to x's gradient too
        large["dz"] = torch.promote_types(large["dz"], x.dtype)
    strides = layout.result_strides(x)
    found = {name: (tuple(x.shape), strides, dtype) for name, dtype in large.items()}
    for name, like in (("dgamma", given.gamma), ("dbeta", given.beta)):
        if like is not None:
            found[name] = tuple(like.shape), like.stride(), like.dtype
    return found | {"means": ((spec.statistics, sets), (sets, 1), compute_dtype(x))}


class Prepared:
    """It keeps no tensor and no state of a call, so any thread, stream or graph may use it."""

    def __init__(
        self,
        steps: Pass,
        call: Call,
        given: Pointers,
        needs: Needs,
        aligned: bool,
        device: Device,
        choose: Chooser,
    ) -> None:
        spec, x = call.spec, given.x
        self.gpu, self.real = x.get_device(), compute_dtype(x)
        possible = results(steps, spec, given)
        wanted = zip(steps.outputs, needs, strict=True)
        outputs = {name: possible[name] for name, need in wanted if need and name in possible}
        dtypes = {name: t.dtype for name, t in given._asdict().items() if t is not None}
        dtypes |= {name: dtype for name, (_, _, dtype) in outputs.items()}

        per_sample = any(t is not None and t.dim() == 2 for t in (given.gamma, given.beta))
        to_parameters = "dgamma" in outputs or "dbeta" in outputs
        applies = any(name in LARGE for name in outputs)
        half = all(dtypes[name].itemsize == 2 for name in LARGE if name in dtypes)
        quick = device.tanh and half and not steps.cost.heavy and is_curved(spec.activation)
        sizes = x.shape, spec.group_width, spec.pooled, layout.is_channels_last(x), x.itemsize
        problem = describe(steps.name, *sizes, aligned, device)._replace(
            out_itemsize=dtypes.get("dy", spec.out_dtype).itemsize,
            gated=is_curved(spec.activation) and not (quick and spec.activation == "silu"),
            extra=tuple(dtypes[name].itemsize for name in EXTRA if name in dtypes),
            masked=spec.masked,
            per_sample=per_sample,
            sums=to_parameters or not spec.frozen,
            applies=applies,
            adds_samples=to_parameters and not per_sample,
            exchanges=call.peers is not None and applies,
        )
        self.plan = plan = choose(problem, device)

        # All scratch is one allocation. The forward's means are not scratch: they are its stats.
        self.parts, size = {}, 0
        for name, count in plan.scratch.items():
            if name not in outputs:
                dtypes[name] = torch.int32 if name == "counters" else self.real
                self.parts[name] = slice(size, size + count)
                size += cdiv(count, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        self.scratch: Allocation | None = ((size,), (1,), self.real) if size else None
        self.offsets = [part.start * self.real.itemsize for part in self.parts.values()]
        if spec.inplace:
            outputs.pop("y", None)
        self.outputs = [outputs.get(name) for name in steps.outputs]

        # A call lists its inputs, outputs and scratch, and then None. This puts them in order.
        listed = [*steps.inputs, *steps.outputs, *self.parts]
        source = {name: listed.index(name) for name in listed}
        source |= {"y": source["x"]} if spec.inplace and "y" in source else {}
        self.arrange = itemgetter(*(source.get(name, -1) for name in Pointers._fields))

        largest = max(problem.elements, steps.cost.means * problem.sets, *plan.scratch.values(), 0)
        index = tl.int64 if largest > MOST_ELEMENTS_FOR_INT32 else tl.int32
        real = tl.float64 if self.real == torch.float64 else tl.float32
        parameters = [getattr(given, name) for name in PARAMETERS]
        wide = plan.tile.rows and all(t is None or t.data_ptr() % 16 == 0 for t in parameters)
        self.kernels = []
        for launch in plan.launches:
            cfg, used = Config(launch.tile, real, index, device.early_launch), dtypes
            if launch.kernel == "clear":
                cfg, used = replace(cfg, dtype=None), {"counters": torch.int32}
            elif launch.kernel != "add_rows":
                view = {name: getattr(plan.view, name) for name in VIEW}
                cfg = replace(cfg, steps=steps, spec=spec, per_sample=per_sample, **view)
                activation = (QUICK if quick else COMPILED).get(spec.activation or "")
                cfg = replace(
                    cfg, combine=launch.combine, activation=activation, wide_parameters=wide
                )
            self.kernels.append(Kernel(launch.kernel, cfg, Pointers(**used)))
        # Other processes' means are merged in before the first launch that applies them.
        names = [launch.kernel for launch in plan.launches]
        self.exchange_at = names.index("apply") if problem.exchanges else None

    @cached_property
    def launchers(self) -> list[Callable[[Any, tuple[float, ...], Any], None]]:
        """Compiled at the first run, so that a plan can be read without a GPU."""
        binaries = self.kernels if INTERPRETED else load(self.kernels, self.gpu)
        make = interpreter if INTERPRETED else launcher
        launches = zip(binaries, self.plan.launches, strict=True)
        return [make(binary, launch.programs, launch.num[:-FLOATS]) for binary, launch in launches]

    def run(
        self,
        inputs: Sequence[Tensor | None],
        addresses: list[Any],
        floats: tuple[float, ...],
        exchange: Callable[[Tensor], None] | None,
    ) -> list[Any]:
        launchers = self.launchers
        empty = empty_on_cpu if self.gpu < 0 else empty_on_current_gpu
        outputs = [how and empty(*how) for how in self.outputs]
        addresses += [None if t is None else t.data_ptr() for t in outputs]
        if scratch_needed := self.scratch:
            scratch = empty(*scratch_needed)
            start = scratch.data_ptr()
            addresses += [start + offset for offset in self.offsets]
        addresses.append(None)

        if INTERPRETED or exchange:  # these two need tensors
            parts = [scratch[part] for part in self.parts.values()]
            tensors = Pointers(*self.arrange([*inputs, *outputs, *parts, None]))
        ptr = tensors if INTERPRETED else self.arrange(addresses)
        stream = None if INTERPRETED else current_stream(self.gpu)
        for number, launch in enumerate(launchers):
            if exchange and number == self.exchange_at:
                exchange(tensors.means.view(-1, self.plan.view.sets))
            launch(ptr, floats, stream)
        return outputs


def launcher(binary: Any, programs: int, integers: tuple[Any, ...]) -> Callable[..., None]:
    run, metadata = binary.run, binary.packed_metadata

    def launch(ptr: tuple[Any, ...], floats: tuple[float, ...], stream: int) -> None:
        num = integers + floats  # the Nones: launch hooks, which cost microseconds, and `cfg`
        run(programs, 1, 1, stream, binary.function, metadata, None, None, None, ptr, num, None)

    return launch


def interpreter(kernel: Kernel, programs: int, integers: tuple[Any, ...]) -> Callable[..., None]:
    import numpy  # the interpreter needs it; nothing else does

    def launch(ptr: Pointers, floats: tuple[float, ...], stream: None) -> None:
        if ptr.counters is not None:
            ptr = ptr._replace(counters=ptr.counters.view(torch.int32))
        with numpy.errstate(all="ignore"):  # a GPU does not warn of a NaN in a masked lane
            kernel.function[(programs,)](ptr, Numbers(*integers, *floats), kernel.cfg)

    return launch
