"""Split: a launch each to sum, combine and apply. It refuses nothing, and reads the input twice."""

from normlib.core.geometry import Tiling, cdiv, ceil_pow2
from normlib.planner.plan import Launch, Plan, Scratch, add_rows, numbers, shared_scratch
from normlib.planner.problem import Device, Problem, folded
from normlib.planner.tiles import count_tiles, fit, looping, per_warp, snug


def plan(p: Problem, device: Device) -> Plan:
    # Longer rows make every tile full and aligned. Whole sectors, a power of two of them, do too.
    even = p.C == ceil_pow2(p.C) and p.C * p.itemsize >= 32
    p = folded(p, device, 16 if even else 2 * device.tuning.row_bytes)
    tuning, heavy, warp = device.tuning, p.cost.heavy, per_warp(p, device, lean=True)
    # Narrow loads cannot be pipelined, so it takes more warps to keep the memory busy.
    warps = 2 if p.wide_loads else 4
    t = tile(p, device, warps, min(warp, tuning.scalar_elements * device.warp))
    if p.channels_last and p.wide_loads and p.reads == 1:  # its sums then never leave a warp
        t = tile(p, device, 1, warp)
    programs = tuning.programs_per_sm * device.sms // (2 if heavy and p.wide_loads else 1)
    parts = cdiv(programs, p.samples * cdiv(p.width, t.C))
    # Each job writes four bytes for each sum. That matters less in a smaller input.
    share = tuning.partials_share * (1 if p.bytes > 2 * tuning.small_bytes else 2)
    shortest = max(2, cdiv(round(4 / share) * p.cost.sums * t.C, t.elements * p.itemsize))
    job_tiles = min(max(shortest, cdiv(count_tiles(p, t), parts)), tuning.longest_job)
    t = looping(p, device, t._replace(stages=4 if p.reads == 1 else 3), job_tiles)

    apply = tile(p, device, warps if p.channels_last and not heavy else 4, warp)
    if heavy and p.channels_last:  # a thread holds the coefficients of every channel that it loads
        apply = apply._replace(vector=min(p.vector, tuning.few_channels))
    return Plan("split", p, t, job_tiles, combine(p, device, parts), apply)


def launches(plan: Plan) -> tuple[list[Launch], Scratch]:
    p, t = plan.view, plan.tile
    num = numbers(plan, t, plan.job_tiles, one_slab=p.channels_last)  # nothing waits for a slab
    stages, (adding, scratch) = [], add_rows(p, num)
    if p.sums:
        scratch |= shared_scratch(p, num)
        assert plan.combine
        counted = Tiling(t.N, 1, t.S, plan.combine.warps)  # only to count each part's elements
        combines = p.samples * num.slabs * num.slab_combines
        stages += [Launch("sum", t, num.jobs, num)]
        stages += [Launch("combine", counted, combines, num, plan.combine)]
    if p.applies:
        assert plan.apply
        own = numbers(plan, plan.apply, 1, one_slab=p.channels_last)
        # The rows are written by now, so a few more programs add them, and save a launch.
        adders = adding.pop().programs if adding else 0
        stages += [Launch("apply", plan.apply, adders + own.jobs, own)]
    return stages + adding, scratch


def tile(p: Problem, device: Device, warps: int, per_warp: int) -> Tiling:
    """A tile for programs that share a set. It need not hold whole groups."""
    tuning, elements = device.tuning, warps * per_warp
    if p.channels_last:
        row = tuning.split_row_bytes[p.reads - 1]
        if p.width * p.itemsize % row or p.bytes <= 4 * tuning.small_bytes:
            row = 2 * tuning.row_bytes  # a longer one pays only if it is full, in a large input
        lanes = snug(p.width, row // p.itemsize, tuning.row_bytes // p.itemsize)
        return Tiling(1, lanes, fit(p.S, elements // lanes), warps, vector=p.vector)
    short_only = (p.vector == 1 or p.window) and p.S < 4 * elements  # for fewer kernels
    positions = snug(p.S, elements // 4 if short_only else elements, elements // 4)
    if p.vector == 1 and p.S <= tuning.short_plane and not p.pooled:  # as in `whole.contiguous`
        positions = min(positions, 32)
    room = elements // positions
    samples = fit(p.N, room // fit(p.C, 64 // positions)) if p.pooled else 1
    return Tiling(samples, fit(p.C, room // samples), positions, warps, vector=p.vector)


def combine(p: Problem, device: Device, parts: int) -> Tiling:
    """A sector's worth of channels, or one if folding gave it many parts, in up to eight warps."""
    most_lanes = device.warp // 4 if p.fold <= 64 else 1
    lanes = ceil_pow2(p.K) * fit(p.C // p.K, most_lanes // ceil_pow2(p.K))
    in_a_warp = (4 if p.cost.heavy else 16) * device.warp
    at_once = fit(max(parts * p.fold, 16), 8 * in_a_warp // lanes)  # fewer make only more kernels
    return Tiling(1, lanes, at_once, warps=8 if lanes * at_once > 4 * in_a_warp else 4)
