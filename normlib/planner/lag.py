"""Lag: one launch, in which a set is applied so soon after its sums that it is still in L2."""

import math

from normlib.core.geometry import COUNTER_STRIDE, Tiling, cdiv, ceil_pow2
from normlib.planner.plan import Launch, Plan, Scratch, add_rows, numbers, shared_scratch
from normlib.planner.problem import Device, Problem, folded
from normlib.planner.tiles import count_tiles, fit, per_warp, snug

CLEAR = Tiling(1, 1, 1024)


def refusal(p: Problem, device: Device) -> str | None:
    """Why a shared set must be read from memory twice, or None."""
    p, tuning = folded(p, device), device.tuning
    busy = p.channels_last and (p.gated or p.cost.heavy)
    narrow = not p.wide_loads or p.vector == 1 or p.window
    if narrow or p.K > tuning.widest_lag_group or busy:
        return "there are too few registers for the large tiles that one read takes"
    slab, total = slab_bytes(p, tile(p, device)), p.elements * p.read_bytes
    if slab > tuning.slab_share * device.l2_bytes:
        return "a slab of sets is too large for the L2 cache"
    if total < tuning.least_lag_share * device.l2_bytes or p.channels_last and total < 4 * slab:
        return "too little other work would hide a combine"
    return None


def plan(p: Problem, device: Device) -> Plan:
    p = folded(p, device)
    t, reach = tile(p, device), device.tuning.margin_share * device.l2_bytes
    # An apply starts once its combine has probably ended. Any later, and the input would have left
    # the cache, unless all of it fits. The slab itself takes up part of that distance.
    margin = max(reach - 0.75 * slab_bytes(p, t), reach / 7)
    if p.elements * p.read_bytes <= device.l2_bytes:
        margin *= 1.4
    jobs = int(margin // (t.elements * p.read_bytes))
    return Plan("lag", p, t, combine=combine(p, t, device), margin=jobs)


def launches(plan: Plan) -> tuple[list[Launch], Scratch]:
    p, num = plan.view, numbers(plan, plan.tile, 1)
    if num.slab_combines > (jobs := num.slab_blocks * num.parts):
        raise ValueError(f"lag would deadlock: {num.slab_combines} combines for {jobs} jobs")
    # No less than a slab's jobs and combines, or `lag_kernel` could deadlock.
    lag = jobs + num.slab_combines + min(plan.margin, num.jobs)
    counters = (1 + 2 * p.samples * num.slabs) * COUNTER_STRIDE
    adding, rows = add_rows(p, num)
    return [
        Launch("clear", CLEAR, cdiv(counters, CLEAR.S), num),
        Launch("lag", plan.tile, 2 * (num.jobs + lag), num._replace(lag=lag), plan.combine),
        *adding,
    ], shared_scratch(p, num) | rows | {"counters": counters}


def tile(p: Problem, device: Device) -> Tiling:
    """One large tile for four warps: it spreads a program's fixed costs over many elements."""
    tuning, elements = device.tuning, 4 * per_warp(p, device, lean=p.channels_last)
    masked = p.masked and p.reads == 1 and not p.channels_last  # one byte more for every two
    if p.wide_loads:
        elements *= tuning.lag_tile_factor[p.reads - 1] // (2 if p.gated or masked else 1)
    samples, lanes, vector = 1, 1, p.vector
    if p.channels_last:
        lanes = snug(p.width, 2 * tuning.row_bytes // p.itemsize, tuning.row_bytes // p.itemsize)
        vector = min(vector, tuning.few_channels)
    elif p.pooled:  # short runs from many samples, so that little is masked
        samples = snug(p.N, elements // (8 * device.warp), elements // (32 * device.warp))
        lanes = fit(p.C, elements // (samples * ceil_pow2(p.S)))
    elif masked or 8 * (-p.S % elements) > p.S:
        # Channels then share a mask, or a plane would leave much of its last tile empty.
        lanes = fit(p.C, max(4, elements // ceil_pow2(p.S)))
    if p.cost.heavy and lanes > 1:
        elements //= 2
    most = tuning.masked_registers if masked else tuning.lag_registers
    registers = most if p.reads == 1 and not p.gated else None
    positions = fit(p.S, elements // (samples * lanes))
    return Tiling(samples, lanes, positions, vector=vector, registers=registers)


def slab_bytes(p: Problem, t: Tiling) -> int:
    """What must be summed before any of it can be applied."""
    columns = p.width if p.folded == "rows" else min(math.lcm(t.C, p.K * p.fold), p.width)
    return columns * p.N // p.samples * p.S * p.read_bytes


def combine(p: Problem, t: Tiling, device: Device) -> Tiling:
    """The applies are waiting for it, so it is narrow enough to load all its parts in one go.

    But a slab must have no more combines than jobs.
    """
    jobs, room = count_tiles(p, t), 16 * device.warp * t.warps // ceil_pow2(p.K)
    parts, in_a_tile = ceil_pow2(jobs * p.fold), cdiv(t.C, p.K * p.fold)
    most = ceil_pow2(in_a_tile) * (4 if p.folded == "planes" else 1)
    groups = max(ceil_pow2(cdiv(in_a_tile, jobs)), fit(most, room // parts))
    at_once = max(1, room // groups)
    for _ in range(2):  # in steps of four, which makes for fewer kernels
        at_once //= 4 if at_once >= 4 * parts else 1
    return Tiling(1, groups * ceil_pow2(p.K), at_once)
