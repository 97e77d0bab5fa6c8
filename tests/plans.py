"""Steer the planner, so that small inputs take the paths of large ones, and see what it did."""

import contextlib
import csv
import math
from importlib import resources

import pytest
import torch
from oracle import DTYPES, LAYOUTS, ON_GPU, Case

from normlib import planner, runtime, torch_path
from normlib.dispatch.checks import Arguments, check
from normlib.planner import H100
from normlib.planner.tiles import count_tiles, looping

# A GPU's warp is what it is. So there the inputs grow, where in the interpreter the tiles shrink.
WARP = 32 if ON_GPU else 2


def grown(shape, warp=WARP):
    """A shape meant for two threads a warp. The factor is odd, so alignment stays as it was."""
    factor = 17 if warp == 32 else 1
    return (shape[0] * factor, shape[1]) if len(shape) == 2 else (*shape[:-1], shape[-1] * factor)


def chooser(schedule=None, small=False, warp=WARP):
    """A pass that the schedule cannot run gets another. ``small`` pretends to a tiny device."""

    def choose(p, device):
        if schedule == "parked" and p.cost.heavy:
            return planner.choose(p, device)
        if not small:
            return planner.choose(p, device, schedule)
        device = device._replace(sms=4, l2_bytes=8192 * warp, warp=warp)
        plan = planner.choose(p, device, schedule)
        if plan.schedule == "split":  # three parts or more, so that combining takes two rounds
            tiles = min(plan.job_tiles, max(2, count_tiles(plan.view, plan.tile) // 3))
            plan = plan._replace(job_tiles=tiles, tile=looping(plan.view, device, plan.tile, tiles))
        if plan.schedule == "lag":  # its tiles are large even on this device
            plan = plan._replace(tile=plan.tile._replace(S=max(2, plan.tile.S // 8)))
        if plan.combine and plan.schedule not in ("rows", "parked"):
            plan = plan._replace(combine=plan.combine._replace(S=min(plan.combine.S, 2)))
        return planner.lay_out(plan, device)

    return choose


@contextlib.contextmanager
def forcing(schedule=None, small=False):
    """Plan with `chooser`. Yields a list that collects each pass as it is `Prepared`."""
    prepared, prepare = [], runtime.passes.Prepared

    def record(*args):
        prepared.append(prepare(*args))
        return prepared[-1]

    with pytest.MonkeyPatch.context() as patch, runtime.planned_by(chooser(schedule, small)):
        patch.setattr(runtime.passes, "Prepared", record)
        yield prepared


@contextlib.contextmanager
def running_passes():
    """Yields a list that collects each pass as it runs: its name, with " twin" in torch ops."""
    ran, launch, twin = [], runtime.passes.launch, torch_path.run

    def record_launch(signature, call, given, *others):
        # `launch` calls itself once it has tidied its tensors.
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(runtime.passes, "launch", launch)
            ran.append(signature.name)
            return launch(signature, call, given, *others)

    def record_twin(signature, *others, **named):
        ran.append(f"{signature.name} twin")
        return twin(signature, *others, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime.passes, "launch", record_launch)
        patch.setattr(torch_path, "run", record_twin)
        yield ran


def changed_device(monkeypatch, **fields):
    """Plan for this device, but with some fields changed. Use it before `forcing`."""
    device_of = runtime.passes.device_of
    monkeypatch.setattr(runtime.passes, "device_of", lambda gpu: device_of(gpu)._replace(**fields))


def prepared_for(case, device=H100):
    """The passes of an `oracle.Case` in one of the two dense layouts, with nothing allocated."""
    N, C, *plane = case.shape
    if case.layout == "channels_last":
        x = torch.empty(N, *plane, C, dtype=case.dtype, device="meta").movedim(-1, 1)
    else:
        assert case.layout == "contiguous"
        x = torch.empty(case.shape, dtype=case.dtype, device="meta")
    updated = case.running and case.kind == "batch"
    weight, bias, running = (
        x.new_empty((N, C) if form == "NC" else C, dtype=case.parameter_dtype) if form else None
        for form in (case.weight, case.bias, case.frozen or updated)
    )
    norm = {"frozen": "batch", "frozen_instance": "instance"}.get(case.kind, case.kind) + "_norm"
    given = x, running, running, weight, bias, not case.frozen, 0.1, case.eps, case.groups
    options = case.activation, case.negative_slope, case.out_dtype, case.inplace
    a = Arguments(norm, *given, *options)._replace(
        bias=None if case.kind == "rms" else bias,
        residual=case.residual and torch.empty_like(x, dtype=case.residual),
        mask=case.mask and x.new_empty((N, *plane), dtype=torch.bool),
    )
    return runtime.preview(check(a), device)


def main_launch(plan):
    """The first launch that does more than clear counters."""
    return plan.launches["counters" in plan.scratch]


def workloads():
    """The benchmark's shapes in float16, by name and layout."""
    table = resources.files("normlib").joinpath("bench", "workloads.csv").read_text()
    return {
        f"{row['name']}-{layout}": Case(
            row["op"],
            tuple(map(int, row["shape"].split("x"))),
            int(row["groups"] or 1),
            torch.float16,
            layout,
            running=row["op"] == "batch",
        )
        for row in csv.DictReader(table.splitlines())
        for layout in LAYOUTS
    }


def random_case(rng):
    def size(most):
        if rng.random() < 0.5:
            return round(most ** rng.random())
        return max(1, 2 ** rng.randint(0, most.bit_length() - 1) + rng.randint(-1, 1))

    while True:
        kind = rng.choice(["group", "group", "instance", "batch", "frozen"])
        groups, width = size(512), size(rng.choice([32, 4096])) if kind == "group" else 1
        shape = size(4096), groups * width, size(2**22)
        if math.prod(shape) < 2**34 and (shape[2] > 1 or shape[0] > 1 and kind != "instance"):
            return Case(kind, shape, groups, rng.choice(DTYPES), rng.choice(LAYOUTS))
