"""One pass for one kind of call: planned once, and from then on only allocated and launched."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from normlib.activations import is_curved
from normlib.core import layout
from normlib.core.call import Allocation, Call, Names, Tensors, allocation, compute_dtype
from normlib.core.geometry import SIGNS_IN_A_BYTE, Numbers, cdiv
from normlib.core.operands import BACKWARD, ONLY_WITH_A_RESIDUAL, OPERANDS, Kind, of_kind
from normlib.core.torch_internals import current_stream, empty_on_cpu, empty_on_current_gpu
from normlib.kernels.activations import COMPILED, QUICK
from normlib.kernels.arguments import LARGE, POINTERS, Config, Pass, Pointers
from normlib.planner import Device, Plan, Problem
from normlib.planner.problem import HALF_BYTES, describe
from normlib.planner.tuning import Tuning
from normlib.runtime import parking
from normlib.runtime.compiler import INTERPRETED, LONG_PARAMETERS, Kernel, load

# Below 2**31, because the masked lanes of a last tile count on past the end.
MOST_ELEMENTS_FOR_INT32 = 2**31 - 2**26
SCRATCH_ALIGNMENT = 64  # elements, so that no two parts of the scratch share a cache line
FLOATS = len(("eps", "momentum", "negative_slope"))  # the last fields of `Numbers`
VIEW = ("channels_last", "folded", "window")  # what kernels must know of a `Problem`

Chooser = Callable[[Problem, Device], Plan]


def problem_of(
    steps: Pass,
    call: Call,
    given: Tensors,
    wanted: Names,
    dtypes: dict[str, torch.dtype],
    aligned: bool,
    device: Device,
) -> Problem:
    """What the planner must know of a pass."""
    spec, x, gradients = call.spec, given["x"], of_kind(Kind.PARAMETER, wanted)
    applies, per_sample = bool(of_kind(Kind.LARGE, wanted)), per_sample_among(given, wanted)
    sizes = x.shape, spec.group_width, spec.pooled, layout.is_channels_last(x), x.itemsize
    return describe(steps.name, *sizes, aligned, device)._replace(
        cost=steps.signature.cost(wanted),
        out_itemsize=dtypes.get("dy", spec.out_dtype).itemsize,
        gated=is_curved(spec.activation)
        and not (spec.activation == "silu" and is_quick(steps, dtypes, device)),
        extra=tuple(dtypes[name].itemsize for name in ONLY_WITH_A_RESIDUAL if name in dtypes),
        masked=spec.masked,
        reads_signs="signs" in given,
        per_sample=bool(per_sample),
        sums=bool(gradients) or not spec.frozen,
        applies=applies,
        adds_samples=any(name not in per_sample for name in gradients),
        wanted_gradients=len(gradients),
        centered=spec.centered,
        exchanges=call.peers is not None and applies,
    )


def per_sample_among(given: Tensors, wanted: Names) -> Names:
    """The parameters that are (N, C), and those of their gradients that are wanted."""
    found = [name for name in of_kind(Kind.PARAMETER) if name in given and given[name].dim() == 2]
    return *found, *(name for name in wanted if OPERANDS[name].gradient_of in found)


def is_quick(steps: Pass, dtypes: dict[str, torch.dtype], device: Device) -> bool:
    """Whether the GPU's approximate tanh has digits enough for a curved activation."""
    half = all(dtypes[name].itemsize == HALF_BYTES for name in LARGE if name in dtypes)
    return device.tanh and half and not steps.signature.cost().heavy


def reads_dz_back(plan: Plan, dtypes: dict[str, torch.dtype]) -> bool:
    """Whether a backward should write dz as it sums, and then apply from x and dz alone.

    Split reads its inputs from memory twice, and dz stands for all of them but x. It must be as
    precise as dy, and be wanted anyway.
    """
    stands_for_more = any(name in dtypes for name in ("other_dy", "output", "signs"))
    if not ("dz" in dtypes and "dx" in dtypes and "dy" in dtypes and stands_for_more):
        return False
    return plan.schedule == "split" and plan.view.sums and dtypes["dz"] == dtypes["dy"]


class Prepared:
    """It keeps no tensor and no state of a call, so any thread, stream or graph may use it."""

    def __init__(
        self,
        steps: Pass,
        call: Call,
        given: Tensors,
        wanted: Names,
        aligned: bool,
        device: Device,
        choose: Chooser,
    ) -> None:
        spec, x, signature = call.spec, given["x"], steps.signature
        self.gpu, self.real = x.get_device(), compute_dtype(x)
        outputs = {name: allocation(signature, name, spec, given) for name in wanted}
        # A forward's stats are the first of the means that its `combine` hands to its `apply`.
        pointer_of = {name: "means" if name == "stats" else name for name in outputs}
        self.statistics = None
        if "stats" in outputs and signature.means > spec.statistics:
            (self.statistics, sets), strides, dtype = outputs["stats"]
            outputs["stats"] = (signature.means, sets), strides, dtype
        dtypes = {name: t.dtype for name, t in given.items()}
        dtypes |= {pointer_of[name]: dtype for name, (_, _, dtype) in outputs.items()}

        if device.parks and not parking.is_possible():
            device = device._replace(parks=False)
        self.could_park = device.parks  # if not, planning again would change nothing
        problem = problem_of(steps, call, given, wanted, dtypes, aligned, device)
        plan = choose(problem, device)
        if spec.keeps_signs and min(t.C for t in (plan.tile, plan.apply) if t) < SIGNS_IN_A_BYTE:
            plan = choose(problem, device._replace(tuning=Tuning()))  # its tiles hold whole bytes
        self.plan = plan

        # All scratch is one allocation, cut into parts.
        self.parts, size = {}, 0
        for name, count in plan.scratch.items():
            if name not in dtypes:
                dtypes[name] = torch.int32 if name == "counters" else self.real
                self.parts[name] = slice(size, size + count)
                size += cdiv(count, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        self.scratch: Allocation | None = ((size,), (1,), self.real) if size else None
        self.offsets = [part.start * self.real.itemsize for part in self.parts.values()]
        overwrites = spec.inplace and "y" in outputs
        if overwrites:
            del outputs["y"]
        self.outputs = outputs

        # `run` lists a call's inputs, outputs and scratch, and then None. Each launch sorts that
        # list into the order of the kernels' pointers.
        listed = [*given, *(pointer_of[name] for name in outputs), *self.parts]
        place = {name: i for i, name in enumerate(listed)}
        place |= {"y": place["x"]} if overwrites else {}

        largest = max(problem.elements, signature.means * problem.sets, *plan.scratch.values(), 0)
        common = Config(
            plan.tile,
            tl.float64 if self.real == torch.float64 else tl.float32,
            tl.int64 if largest > MOST_ELEMENTS_FOR_INT32 else tl.int32,
            device.early_launch,
            steps,
            signature.parameter_gradients(wanted),
            per_sample_among(given, wanted),
        )
        parameters = [given[name] for name in LONG_PARAMETERS if name in given]
        for_tiles: dict[str, Any] = {name: getattr(plan.view, name) for name in VIEW} | {
            "spec": spec,
            "activation": (QUICK if is_quick(steps, dtypes, device) else COMPILED).get(
                spec.activation or ""
            ),
            "wide_parameters": plan.tile.rows and all(t.data_ptr() % 16 == 0 for t in parameters),
            "writes_dz_first": signature is BACKWARD and reads_dz_back(plan, dtypes),
        }
        self.kernels, self.arrangements = [], []
        for launch in plan.launches:
            cfg, used, found = replace(common, tile=launch.tile), dtypes, place
            if launch.kernel == "clear":
                cfg = Config(launch.tile, None, cfg.index, cfg.early_launch)
                used = {"counters": torch.int32}
            elif launch.kernel != "add_rows":
                cfg = replace(cfg, combine=launch.combine, **for_tiles)
            if launch.kernel == "parked":
                cfg = replace(cfg, gluon=parking.module().GLUON)
            if launch.kernel == "apply" and cfg.writes_dz_first:  # as if there were no activation
                cfg = replace(cfg, activation=None)
                used = {
                    n: t
                    for n, t in dtypes.items()
                    if n not in (*ONLY_WITH_A_RESIDUAL, "signs", "dz")
                }
                found = place | {"dy": place["dz"]}
            self.kernels.append(Kernel(launch.kernel, cfg, Pointers(**used)))
            self.arrangements.append(itemgetter(*(found[n] if n in used else -1 for n in POINTERS)))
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
        given: Tensors,
        addresses: list[Any],
        floats: tuple[Any, ...],
        exchange: Callable[[Tensor], None] | None,
    ) -> Tensors:
        launchers = self.launchers
        empty = empty_on_cpu if self.gpu < 0 else empty_on_current_gpu
        results = {}
        for name, how in self.outputs.items():
            results[name] = result = empty(*how)
            addresses.append(result.data_ptr())
        if scratch_needed := self.scratch:
            scratch = empty(*scratch_needed)
            start = scratch.data_ptr()
            addresses += [start + offset for offset in self.offsets]
        addresses.append(None)

        if INTERPRETED or exchange:  # these two need tensors
            parts = [scratch[part] for part in self.parts.values()]
            tensors = [*given.values(), *results.values(), *parts, None]
        listed = tensors if INTERPRETED else addresses
        stream = None if INTERPRETED else current_stream(self.gpu)
        for number, launch in enumerate(launchers):
            arrange = self.arrangements[number]
            if exchange and number == self.exchange_at:
                exchange(Pointers(*arrange(tensors)).means.view(-1, self.plan.view.sets))
            launch(arrange(listed), floats, stream)
        if self.statistics:
            results["stats"] = results["stats"][: self.statistics]
        return results


def launcher(binary: Any, programs: int, integers: tuple[Any, ...]) -> Callable[..., None]:
    run, metadata = binary.run, binary.packed_metadata

    def launch(ptr: tuple[Any, ...], floats: tuple[float, ...], stream: int) -> None:
        num = integers + floats  # the Nones: launch hooks, which cost microseconds, and `cfg`
        run(programs, 1, 1, stream, binary.function, metadata, None, None, None, ptr, num, None)

    return launch


def interpreter(kernel: Kernel, programs: int, integers: tuple[Any, ...]) -> Callable[..., None]:
    import numpy  # the interpreter needs it; nothing else does

    def launch(tensors: tuple[Any, ...], floats: tuple[float, ...], stream: None) -> None:
        ptr = Pointers(*tensors)
        if ptr.counters is not None:
            ptr = ptr._replace(counters=ptr.counters.view(torch.int32))
        with numpy.errstate(all="ignore"):  # a GPU does not warn of a NaN in a masked lane
            kernel.function[(programs,)](ptr, Numbers(*integers, *floats), kernel.cfg)

    return launch
