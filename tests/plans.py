"""Steer the planner, so that small inputs take the paths of large ones, and see what it did."""

import contextlib
import csv
from importlib import resources

import pytest
import torch
from oracle import LAYOUTS, ON_GPU, Case

from normlib import checks, plan, problem
from normlib.kernels import engine, preview
from normlib.problem import H100
from normlib.tiling import count_tiles

# A GPU's warp is what it is. So there the inputs grow, where in the interpreter the tiles shrink.
WARP = 32 if ON_GPU else 2


def grown(shape, warp=WARP):
    """A shape meant for two threads a warp. The factor is odd, so alignment stays as it was."""
    factor = 17 if warp == 32 else 1
    return (shape[0] * factor, shape[1]) if len(shape) == 2 else (*shape[:-1], shape[-1] * factor)


def chooser(schedule=None, small=False, warp=WARP):
    """Passes that only split can run still get split. ``small`` pretends to a tiny device."""

    def choose(p, device, forced):
        if not small:
            return plan.choose(p, device, forced or schedule)
        device = device._replace(sms=4, l2_bytes=8192 * warp, warp=warp)
        chosen = plan.choose(p, device, forced or schedule)
        if chosen.schedule == "split":  # three parts or more, so that combining takes two rounds
            view = problem.folded(p)
            steps = min(chosen.tiling.job_tiles, max(2, count_tiles(view, chosen.tiling) // 3))
            chosen = chosen._replace(tiling=chosen.tiling._replace(job_tiles=steps))
        if chosen.schedule == "lag":  # its tiles are large even on this device
            shorter = max(1, chosen.tiling.block_s // 8)
            chosen = chosen._replace(tiling=chosen.tiling._replace(block_s=shorter))
        return chosen._replace(combine_parts=min(chosen.combine_parts, 2))

    return choose


@contextlib.contextmanager
def forcing(schedule=None, small=False):
    """Plan with `chooser`. Yields a list that collects the recipes of the passes that run."""
    recipes, write_recipe = [], engine.write_recipe

    def record(*args):
        recipes.append(write_recipe(*args))
        return recipes[-1]

    with pytest.MonkeyPatch.context() as patch, engine.planned_by(chooser(schedule, small)):
        patch.setattr(engine, "write_recipe", record)
        yield recipes


def recipes_for(case, device=H100):
    """The recipes of an `oracle.Case` in one of the two dense layouts, with nothing allocated."""
    N, C, *plane = case.shape
    if case.layout == "channels_last":
        x = torch.empty(N, *plane, C, dtype=case.dtype, device="meta").movedim(-1, 1)
    else:
        assert case.layout == "contiguous"
        x = torch.empty(case.shape, dtype=case.dtype, device="meta")
    weight, bias, running = (
        x.new_empty((N, C) if form == "NC" else C, dtype=case.parameter_dtype) if form else None
        for form in (case.weight, case.bias, case.frozen or case.running)
    )
    options = case.activation, case.negative_slope, case.out_dtype, case.inplace
    given = x, running, running, weight, bias, not case.frozen, 0.1, case.eps
    if case.kind == "group":
        request = checks.group_norm(x, case.groups, weight, bias, case.eps, options)
    elif case.kind.endswith("instance"):
        request = checks.instance_norm(*given, options)
    else:
        request = checks.batch_norm(*given, None, options)
    return preview.recipes(request, device)


def main_launch(recipe):
    """The first launch that does more than clear counters."""
    return recipe.launches["counters" in recipe.scratch]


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
