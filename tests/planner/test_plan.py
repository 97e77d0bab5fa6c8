"""What the kernels assume of a plan holds for any problem. Nothing here is launched."""

import math
import random
from dataclasses import replace

import pytest
import torch
import triton.language as tl
from oracle import LAYOUTS, Case
from plans import chooser, main_launch, prepared_for, random_case

from normlib import planner, runtime
from normlib.bench.tuner.candidates import changes
from normlib.core.geometry import COUNTER_STRIDE, ROW_BLOCK, Tiling, ceil_pow2
from normlib.planner import H100, Device
from normlib.planner.tuning import RETIRED, Tuning
from normlib.runtime.compiler import INTERPRETER

DEVICES = [H100, Device(108, 40 * 2**20, 163 * 2**10), Device(20, 2**21, 2**16), INTERPRETER]
RETUNED = [H100._replace(tuning=change.to(Tuning())) for change in changes(Tuning())]


def random_passes(schedule, count=400, devices=DEVICES):
    rng = random.Random(0)
    with runtime.planned_by(chooser(schedule)):
        for _ in range(count):
            case = random_case(rng)
            for prepared in prepared_for(case, rng.choice(devices)).values():
                yield case, prepared


def cdiv(a, b):
    return (a + b - 1) // b


def check_tiles(p, t, num):
    for extent in (t.N, t.C, t.S, t.warps):
        assert extent > 0 and extent & (extent - 1) == 0
    assert t.elements <= 2**20  # Triton's limit
    assert t.warps <= 16  # AMD's warps are 64 wide
    assert num.tiles == cdiv(num.S, t.S) * (cdiv(num.N, t.N) if p.pooled else 1)
    assert (num.parts - 1) * num.job_tiles < num.tiles <= num.parts * num.job_tiles
    assert num.job_tiles == 1 or not t.single
    assert (num.width if p.channels_last else num.S * (num.C if p.window else 1)) % t.vector == 0
    if p.window:  # no plane's window is longer than its tiles
        overhang = max(c * num.S % p.window for c in range(p.window))
        assert overhang + num.S <= cdiv(num.S, t.S) * t.S and t.S % p.window == 0


def check_blocks(num, width, blocks):
    """Blocks of this width cover every column, and no slab is empty."""
    assert (num.slabs - 1) * blocks * width < num.width <= num.slabs * blocks * width


def columns(p, t):
    """Of a tile of whole groups."""
    assert t.C % ceil_pow2(p.K) == 0
    return t.C // ceil_pow2(p.K) * p.K * p.fold


@pytest.mark.parametrize("schedule", [None, *planner.SCHEDULES])
@pytest.mark.parametrize("devices", [DEVICES, RETUNED], ids=["shipped", "retuned"])
def test_programs_cover_the_input(schedule, devices):
    for case, prepared in random_passes(schedule, devices=devices):
        p, scratch = prepared.plan.view, prepared.plan.scratch
        adders = 0
        for kernel, t, programs, num, combine in prepared.plan.launches:
            assert num.N * num.width * num.S == math.prod(case.shape), case
            assert num.width == num.C * num.fold and num.C == case.shape[1], case
            assert programs > 0, case
            if kernel == "clear":
                assert programs * t.S >= scratch["counters"]
            if kernel == "whole":
                check_tiles(p, t, num)
                check_blocks(num, columns(p, t), 1)
                assert num.parts == 1 and programs == cdiv(p.samples, t.N) * num.slabs, case
            if kernel == "row_means":
                assert t.C >= num.width and programs == num.N, case
            if kernel == "rows":
                if t.piece:
                    check_blocks(num, t.C, 1)
                else:
                    assert num.slabs * p.K * p.fold == num.width and t.C >= p.K * p.fold, case
                assert num.rows == num.jobs or not t.one_turn, case
                assert p.K * p.fold % t.vector == 0 and programs == num.rows * num.slabs, case
                assert num.rows <= num.jobs == cdiv(num.N, t.N), case
            if kernel in ("sum", "apply", "finish", "lag", "parked"):
                check_tiles(p, t, num)
                assert p.pooled or t.N == 1, case
                check_blocks(num, t.C, num.slab_blocks)
                assert num.jobs == p.samples * num.slabs * num.slab_blocks * num.parts, case
                assert kernel not in ("sum", "finish", "parked") or programs == num.jobs, case
            if kernel == "finish":  # it combines all of its own channels, in whole groups
                assert combine.C == t.C and columns(p, combine) == combine.C, case
            if kernel in ("combine", "lag"):
                check_blocks(num, columns(p, combine), num.slab_combines)
                assert scratch["partials"] == p.samples * num.parts * p.cost.sums * num.width, case
            if kernel == "combine":
                assert programs == p.samples * num.slabs * num.slab_combines, case
            adders += {"add_rows": programs, "apply": programs - num.jobs}.get(kernel, 0)
        assert adders == (cdiv(p.C, ROW_BLOCK) if "rows" in scratch else 0), case


def test_a_lagged_program_waits_only_for_earlier_tickets():
    plans = [(case, prepared.plan) for case, prepared in random_passes("lag", 1000)]
    lagged = [(case, plan) for case, plan in plans if plan.schedule == "lag"]
    assert len(lagged) > 500
    for case, plan in lagged:
        _, t, programs, num, combine = main_launch(plan)
        slab_jobs = num.slab_blocks * num.parts
        assert t.single, case
        assert num.slab_combines <= slab_jobs, case  # or some combine has no ticket
        assert num.lag >= slab_jobs + num.slab_combines, case
        assert programs == 2 * (num.jobs + num.lag), case
        assert plan.scratch["counters"] > 2 * num.jobs // slab_jobs * COUNTER_STRIDE, case
        if num.slabs > 1:  # the combines of a slab must need no other slab's sums
            assert plan.view.folded != "rows", case
            assert num.slab_combines * columns(plan.view, combine) == num.slab_blocks * t.C, case
    assert {plan.view.folded for _, plan in lagged} == {None, "rows", "planes"}


def test_parked_programs_fit_on_half_the_gpu_and_combine_every_set_that_they_touch():
    rng, plans = random.Random(0), []
    for _ in range(3000):
        K, groups = rng.choice([1, 1, 2, 3, 8, 10, 40, 128]), rng.randint(1, 64)
        shape = rng.choice([1, 2, 8]), K * groups, rng.randint(1000, 30000)
        p = planner.describe("backward", shape, K, K == 1 and rng.random() < 0.5, True, 2)
        plans += [plan for plan in [planner.choose(p, H100)] if plan.schedule == "parked"]
    assert {plan.view.padded for plan in plans} == {False, True}
    for plan in plans:
        p, (_, t, programs, num, combine) = plan.view, plan.launches[0]
        assert programs <= H100.sms and 2 * t.warps * 32 * t.registers <= 65536
        assert t.stages > 1 and 2 * t.stages * t.elements * p.read_bytes < H100.shared_bytes
        for first in range(0, num.width, t.C):
            touched = {column // p.K for column in range(first, min(first + t.C, num.width))}
            start = first // p.K
            assert touched <= set(range(start, start + combine.C // ceil_pow2(p.K))), plan


def test_a_gated_pass_has_a_lag_tile_at_the_smallest_factor():
    device = H100._replace(tuning=Tuning(lag_tile_factor=(1, 1, 1)))
    p = planner.describe("backward", (8, 64, 2**16), 2, False, False, 2)._replace(gated=True)
    assert planner.choose(p, device, "lag").tile.elements >= device.tuning.least_tile


@pytest.mark.parametrize("itemsize, schedule", [(2, "split"), (4, "lag")])
def test_a_channels_last_residual_is_lagged_only_in_float32(itemsize, schedule):
    plain = planner.describe("backward", (128, 1024, 14, 14), 1, True, True, itemsize)
    assert planner.choose(plain, H100).schedule == "lag"
    for fused in (plain._replace(reads_signs=True), plain._replace(extra=(itemsize,))):
        assert planner.choose(fused, H100).schedule == schedule


def test_a_retired_name_is_not_given_to_a_new_constant():
    assert set(RETIRED).isdisjoint(Tuning._fields)


def test_a_lag_plan_that_would_deadlock_is_refused():
    problem = planner.describe("forward", (1, 4, 5), 1, False, False, 4)
    plan = planner.Plan("lag", problem, Tiling(1, 2, 8), combine=Tiling(1, 1, 2))
    with pytest.raises(ValueError, match="deadlock: 2 combines for 1 jobs"):
        planner.lay_out(plan, H100)


def test_the_chosen_plan_fits_its_integers():
    chosen = set()
    for case, prepared in random_passes(None, 1000):
        plan = prepared.plan
        chosen.add(plan.schedule)
        sizes = math.prod(case.shape), *plan.scratch.values()
        for launch, kernel in zip(plan.launches, prepared.kernels, strict=True):
            assert kernel.cfg.index == tl.int64 or max(*sizes, *launch.num) < 2**31, case
    assert chosen == set(planner.EVERY_SCHEDULE)


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_every_grid_fits_its_device(vendor):
    amd = Device(304, 2**22, 2**16, most_warps=(2**32 - 1) // 64)
    huge = Case("instance", (2**20, 2**12, 1024 if vendor == "nvidia" else 8), dtype=torch.half)
    for prepared in prepared_for(huge, amd if vendor == "amd" else H100).values():
        pieces = [launch for launch in prepared.plan.launches if launch.kernel == "whole"]
        assert len(pieces) > 1
        first = 0
        for _, t, programs, num, _ in pieces:
            assert programs * t.warps * 64 < 2**32 if vendor == "amd" else programs < 2**31
            assert num.first == first
            first += programs
        assert first == num.rows * num.slabs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fewer_gradients_cost_no_more_than_all(layout):
    rng = random.Random(2)
    for shape, K in [((65536, 256), 8)] + [(random_case(rng).shape, 1) for _ in range(200)]:
        p = planner.describe("backward", shape, K, False, layout == "channels_last", 2)
        p = p._replace(adds_samples=True)
        full, weight = (planner.choose(p._replace(applies=dx), H100) for dx in (True, False))
        if full.schedule == "parked":  # it gives way to whatever would run without it
            assert weight == planner.choose(p._replace(applies=False), H100._replace(parks=False))
            full = planner.choose(p, H100._replace(parks=False))
        if full.schedule == "pair":  # its second launch gives way to one that only combines
            assert [launch.kernel for launch in weight.launches] == ["sum", "combine"]
            continue
        assert (weight.schedule, weight.tile) == (full.schedule, full.tile)
        assert weight.scratch == full.scratch and len(weight.launches) <= len(full.launches)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["group", "instance", "batch"])
@pytest.mark.parametrize(
    ("N", "C", "groups", "least", "most"),
    [
        (2, 64, 32, 16, 512),
        (8, 320, 32, 8, 128),
        (1, 32, 8, 32, 1024),
        (64, 256, 32, 4, 64),
        (4, 128, 32, 32, 256),
    ],
)
def test_200_image_sizes_need_at_most_40_kernels(N, C, groups, least, most, kind, layout):
    rng, kernels = random.Random(0), set()
    case = Case(kind, (), groups, torch.float16, layout, running=kind == "batch")
    for _ in range(200):
        shape = N, C, rng.randint(least, most), rng.randint(least, most)
        passes = prepared_for(replace(case, shape=shape))
        for name in ("forward", "backward"):
            kernels |= set(passes[name].kernels)
    assert len(kernels) <= 40


def test_values_that_change_in_training_need_no_new_kernel():
    case = Case("batch", (8, 64, 32, 32), activation="leaky_relu")
    first, second = (
        [prepared.kernels for prepared in prepared_for(c).values()]
        for c in (case, replace(case, eps=1e-3, negative_slope=0.3))
    )
    assert first == second


@pytest.mark.parametrize("name", ["forward", "backward", "double_backward"])
@pytest.mark.parametrize(
    ("shape", "shared"),
    [((128, 384, 14, 14), True), ((128, 768, 7, 7), True), ((256, 512, 6, 6), False)],
)
def test_a_wide_group_is_shared_if_its_tile_would_hold_few_positions(name, shape, shared):
    plan = planner.choose(planner.describe(name, shape, shape[1], False, False, 2), H100)
    assert (plan.schedule != "whole") == shared
