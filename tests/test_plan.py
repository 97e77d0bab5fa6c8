"""What the kernels assume of a plan holds for any problem. Nothing here is launched."""

import importlib
import math
import pkgutil
import random
from dataclasses import replace

import pytest
import torch
import triton.language as tl
from oracle import DTYPES, LAYOUTS, Case
from plans import chooser, main_launch, recipes_for

import normlib.kernels
from normlib import plan, problem, tiling
from normlib.kernels import engine, schedules
from normlib.problem import H100, Device

DEVICES = [H100, Device(108, 40 * 2**20, False), Device(20, 2**21, False), engine.INTERPRETER]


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


def random_recipes(schedule, count=400):
    rng = random.Random(0)
    with engine.planned_by(chooser(schedule)):
        for _ in range(count):
            case = random_case(rng)
            for recipe in recipes_for(case, rng.choice(DEVICES)).values():
                yield case, recipe


def cdiv(a, b):
    return (a + b - 1) // b


def check_tiles(launch):
    cfg, num = launch.variant.cfg, launch.num
    for extent in (cfg.BLOCK_N, cfg.BLOCK_C, cfg.BLOCK_S, launch.variant.warps):
        assert extent > 0 and extent & (extent - 1) == 0
    assert cfg.BLOCK_N * cfg.BLOCK_C * cfg.BLOCK_S <= 2**20  # Triton's limit
    assert launch.variant.warps <= 16  # AMD's warps are 64 wide
    assert num.tiles == cdiv(num.S, cfg.BLOCK_S) * (cdiv(num.N, cfg.BLOCK_N) if cfg.pooled else 1)
    assert (num.parts - 1) * num.job_tiles < num.tiles <= num.parts * num.job_tiles
    assert num.job_tiles == 1 or not cfg.one_tile
    assert (num.width if cfg.channels_last else num.S) % launch.variant.vector == 0


def check_blocks(num, width, blocks):
    """Blocks of this width cover every column, and no slab is empty."""
    assert (num.slabs - 1) * blocks * width < num.width <= num.slabs * blocks * width


def combine_width(cfg, num):
    return cfg.COMBINE_C // cfg.PADDED_K * cfg.K * num.fold


@pytest.mark.parametrize("schedule", [None, *plan.SCHEDULES])
def test_programs_cover_the_input(schedule):
    for case, recipe in random_recipes(schedule):
        for launch in recipe.launches:
            kernel, cfg, num = launch.variant.kernel, launch.variant.cfg, launch.num
            samples = 1 if cfg.pooled else num.N
            if kernel is schedules.clear_kernel:
                assert launch.programs * cfg.BLOCK_S >= recipe.scratch["counters"][1][0]
                continue
            assert num.N * num.width * num.S == math.prod(case.shape), case
            assert num.width == num.C * num.fold and num.C == case.shape[1], case
            assert launch.programs > 0, case
            if kernel is schedules.whole_kernel:
                check_tiles(launch)
                assert num.parts == 1 and cfg.BLOCK_C % cfg.PADDED_K == 0, case
                check_blocks(num, cfg.BLOCK_C // cfg.PADDED_K * cfg.K, 1)
                assert launch.programs == cdiv(samples, cfg.BLOCK_N) * num.slabs, case
            if kernel in (schedules.sum_kernel, schedules.apply_kernel, schedules.lag_kernel):
                check_tiles(launch)
                assert cfg.pooled or cfg.BLOCK_N == 1, case
                check_blocks(num, cfg.BLOCK_C, num.slab_blocks)
                assert num.jobs == samples * num.slabs * num.slab_blocks * num.parts, case
                assert kernel is schedules.lag_kernel or launch.programs == num.jobs, case
            if kernel in (schedules.combine_kernel, schedules.lag_kernel):
                assert cfg.COMBINE_C % cfg.PADDED_K == 0 and cfg.COMBINE_PARTS >= 1, case
                check_blocks(num, combine_width(cfg, num), num.slab_combines)
                partials = samples, num.parts, cfg.steps.sums, num.width
                assert recipe.scratch["partials"][1] == partials, case
            if kernel is schedules.combine_kernel:
                assert launch.programs == samples * num.slabs * num.slab_combines, case
            if kernel is schedules.add_rows_kernel:
                assert launch.programs * cfg.BLOCK_C >= num.C, case


def test_a_lagged_program_waits_only_for_earlier_tickets():
    lagged = [(case, r) for case, r in random_recipes("lag", 2000) if r.plan.schedule == "lag"]
    assert len(lagged) > 500
    for case, recipe in lagged:
        variant, programs, num = main_launch(recipe)
        cfg, slab_jobs = variant.cfg, num.slab_blocks * num.parts
        assert cfg.one_tile, case
        assert num.slab_combines <= slab_jobs, case  # or some combine has no ticket
        assert num.lag >= slab_jobs + num.slab_combines, case
        assert programs == 2 * (num.jobs + num.lag), case
        last_counter = 2 * num.jobs // slab_jobs * schedules.COUNTER_STRIDE.value
        assert recipe.scratch["counters"][1][0] > last_counter, case
        if num.slabs > 1:  # the combines of a slab must need no other slab's sums
            assert cfg.folded != "rows", case
            combined = num.slab_combines * combine_width(cfg, num)
            assert combined == num.slab_blocks * cfg.BLOCK_C, case
    assert {main_launch(r).variant.cfg.folded for _, r in lagged} == {None, "rows", "planes"}


def test_the_chosen_plan_fits_its_integers_and_its_grid():
    chosen = set()
    for case, recipe in random_recipes(None, 1000):
        chosen.add(recipe.plan.schedule)
        sizes = [math.prod(case.shape)] + [math.prod(shape) for _, shape in recipe.scratch.values()]
        for variant, programs, num in recipe.launches:
            assert programs < 2**31, case
            assert variant.cfg.index == tl.int64 or max(*sizes, *num) < 2**31, case
    assert chosen == set(plan.SCHEDULES)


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
    rng, variants = random.Random(0), set()
    case = Case(kind, (), groups, torch.float16, layout, running=kind == "batch")
    for _ in range(200):
        shape = N, C, rng.randint(least, most), rng.randint(least, most)
        recipes = recipes_for(replace(case, shape=shape))
        for name in ("forward", "backward"):
            variants |= {launch.variant for launch in recipes[name].launches}
    assert len(variants) <= 40


def test_values_that_change_in_training_need_no_new_kernel():
    case = Case("batch", (8, 64, 32, 32), activation="leaky_relu")
    first, second = (
        [launch.variant for recipe in recipes_for(c).values() for launch in recipe.launches]
        for c in (case, replace(case, eps=1e-3, negative_slope=0.3))
    )
    assert first == second


def test_caches_are_bounded():
    found = pkgutil.iter_modules(normlib.kernels.__path__, "normlib.kernels.")
    modules = [plan, problem, tiling, *(importlib.import_module(module.name) for module in found)]
    caches = [v for m in modules for v in vars(m).values() if hasattr(type(v), "cache_info")]
    assert engine.prepare in caches
    assert [cache for cache in caches if cache.cache_info().maxsize is None] == []
