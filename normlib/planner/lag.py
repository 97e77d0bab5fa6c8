"""Lag: one launch, in which a set is applied so soon after its sums that it is still in L2.

A program could instead keep its tile in registers while it waits for the other parts of its set.
That gained too little over reading the tile again from L2.
"""

import math
from collections.abc import Hashable

from normlib.core.geometry import COUNTER_STRIDE, Tiling, cdiv, ceil_pow2
from normlib.planner.plan import (
    Launch,
    Plan,
    Scratch,
    add_rows,
    numbers,
    shared_scratch,
    tilings_in,
)
from normlib.planner.problem import HALF_BYTES, Device, Problem
from normlib.planner.tiles import USUAL_WARPS, count_tiles, fit, mixes_samples, per_warp, snug
from normlib.planner.views import folded


def refusal(p: Problem, device: Device) -> str | None:
    """Why a shared set must be read from memory twice, or None."""
    p, tuning = folded(p, device), device.tuning
    # With a residual in half precision, split was a fifth faster on an H200. A float32 tile has
    # half the elements, and so should have room for one, but that has not been timed.
    residual = bool(p.extra or p.reads_signs) and p.itemsize == HALF_BYTES
    busy = p.channels_last and (p.gated or p.cost.heavy or residual)
    narrow = not p.wide_loads or p.vector == 1 or p.window
    if narrow or p.K > tuning.widest_lag_group or busy:
        return "there are too few registers for the large tiles that one read takes"
    slab, total = slab_bytes(p, tile(p, device)), p.total_read_bytes
    if slab > tuning.slab_share * device.l2_bytes:
        return "a slab of sets is too large for the L2 cache"
    few_slabs = p.channels_last and total < tuning.fewest_lag_slabs * slab
    if total < tuning.least_lag_share * device.l2_bytes or few_slabs:
        return "too little other work would hide a combine"
    return None


def plan(p: Problem, device: Device) -> Plan:
    p = folded(p, device)
    t = tile(p, device)
    return Plan("lag", p, t, combine=combine(p, t, device), margin=margin(p, t, device))


SLAB_IN_MARGIN = 0.75  # measured: this share of the slab itself counts towards the margin
MOST_MARGIN_SHORTENING = 7  # measured: a large slab divides the margin by at most this


def margin(p: Problem, t: Tiling, device: Device) -> int:
    """Jobs between a slab's combine and its first apply.

    With too few, the applies wait for the combine. With too many, the slab has left the cache.
    """
    full = device.tuning.margin_share * device.l2_bytes
    distance = max(full - SLAB_IN_MARGIN * slab_bytes(p, t), full / MOST_MARGIN_SHORTENING)
    if p.total_read_bytes <= device.l2_bytes:
        distance *= device.tuning.cached_margin_factor
    return int(distance // (t.elements * p.read_bytes))


def slab_bytes(p: Problem, t: Tiling) -> int:
    """The bytes that must be summed before any of them can be applied."""
    columns = p.width if p.folds_positions else min(math.lcm(t.C, p.K * p.fold), p.width)
    return columns * p.N // p.samples * p.S * p.read_bytes


def tile(p: Problem, device: Device) -> Tiling:
    """One large tile for each program, which spreads its fixed costs over many elements.

    A smaller tile for the forward gained too little to be worth a rule.
    """
    tuning, elements = device.tuning, USUAL_WARPS * per_warp(p, device, lean=p.channels_last)
    if p.wide_loads:
        elements *= tuning.lag_tile_factor[p.reads - 1]
        if p.gated or costly_mask(p):  # the activation or the mask needs some of the registers
            elements //= 2
    samples, lanes = samples_and_lanes(p, device, elements)
    if p.cost.heavy and lanes > 1:  # each lane's sums and coefficients need registers too
        elements //= 2
    positions = fit(p.S, elements // (samples * lanes))
    vector = min(p.vector, tuning.few_channels) if p.channels_last else p.vector
    limit = tuning.masked_registers if costly_mask(p) else tuning.lag_registers
    registers = limit if p.reads == 1 and not p.gated else None
    return Tiling(samples, lanes, positions, vector=vector, registers=registers)


def costly_mask(p: Problem) -> bool:
    """Whether a mask adds much to the loads: in half precision, one byte to every two."""
    return p.masked and p.reads == 1 and not p.channels_last


# Measured: a batch norm's tile reads a short run from each sample, or a long one if there are too
# few samples to fill such tiles. A run has so many elements for each thread of one warp.
SHORT_RUN_PER_THREAD, LONG_RUN_PER_THREAD = 8, 32
MOST_PLANE_PADDING = 1 / 8  # measured: a tile of one lane may pad a plane by this share
SEVERAL_LANES = 4  # measured: the fewest lanes in a tile, where one lane will not do


def samples_and_lanes(p: Problem, device: Device, elements: int) -> tuple[int, int]:
    """The shape of a tile of so many elements, chosen so that little of it is empty."""
    if p.channels_last:
        usual = device.tuning.row_bytes  # measured: twice that, if there are columns to fill it
        return 1, snug(p.width, 2 * usual // p.itemsize, usual // p.itemsize)
    if p.pooled:
        per_thread = elements // device.warp
        samples = snug(p.N, per_thread // SHORT_RUN_PER_THREAD, per_thread // LONG_RUN_PER_THREAD)
        return samples, fit(p.C, elements // (samples * ceil_pow2(p.S)))
    padding = -p.S % elements
    if costly_mask(p) or padding > MOST_PLANE_PADDING * p.S:
        # Several lanes share one load of the mask, and their shorter tile pads a plane less.
        return 1, fit(p.C, max(SEVERAL_LANES, elements // ceil_pow2(p.S)))
    return 1, 1


COMBINE_PER_THREAD = 16  # measured: the parts' values that a thread loads at once, for each sum
FOLDED_COMBINE_BLOCKS = 4  # measured: a combine of folded planes may span so many blocks
# The parts loaded at once shrink towards their real number only by this factor, and only so many
# times, so that inputs of many sizes share a kernel.
SHRINK_FACTOR, MOST_SHRINKS = 4, 2


def combine(p: Problem, t: Tiling, device: Device) -> Tiling:
    """The applies wait for a combine, so it takes only the groups whose parts it can load at once.

    But it takes enough that a slab has no more combines than jobs, or `lag_kernel` would deadlock.
    """
    jobs, block_groups = count_tiles(p, t), cdiv(t.C, p.K * p.fold)
    parts = ceil_pow2(jobs * p.fold)
    room = COMBINE_PER_THREAD * device.warp * t.warps // p.group_lanes  # groups times parts
    fewest = ceil_pow2(cdiv(block_groups, jobs))
    most = ceil_pow2(block_groups) * (FOLDED_COMBINE_BLOCKS if p.folds_planes else 1)
    groups = max(fewest, fit(most, room // parts))
    at_once = max(1, room // groups)
    for _ in range(MOST_SHRINKS):
        if at_once >= SHRINK_FACTOR * parts:
            at_once //= SHRINK_FACTOR
    return Tiling(1, groups * p.group_lanes, at_once)


CLEAR = Tiling(1, 1, 1024)  # the counters that one program sets to zero


def launches(plan: Plan) -> tuple[list[Launch], Scratch]:
    p, num = plan.view, numbers(plan, plan.tile, 1)
    if num.slab_combines > (jobs := num.slab_blocks * num.parts):
        raise ValueError(f"lag would deadlock: {num.slab_combines} combines for {jobs} jobs")
    # The lag is no less than a slab's jobs and combines, or `lag_kernel` could deadlock.
    lag = jobs + num.slab_combines + min(plan.margin, num.jobs)
    programs = 2 * (num.jobs + lag)  # in each turn, one sums and one applies
    # One counter gives out tickets, and each slab has two: for its sums and for its combines.
    counters = (1 + 2 * p.samples * num.slabs) * COUNTER_STRIDE
    adding, subtotals = add_rows(p, num)
    return [
        Launch("clear", CLEAR, cdiv(counters, CLEAR.S), num),
        Launch("lag", plan.tile, programs, num._replace(lag=lag), plan.combine),
        *adding,
    ], shared_scratch(p, num) | subtotals | {"counters": counters}


def adjusted(draft: Plan, plan: Plan, device: Device) -> Plan | None:
    """A job is always one tile, so there is no loop to give stages to."""
    p, t = draft.view, draft.tile
    if mixes_samples(p, t) or draft.job_tiles > 1 or t.stages != plan.tile.stages:
        return None
    jobs = draft.margin * plan.tile.elements // t.elements  # the same distance in bytes
    return draft._replace(combine=combine(p, t, device), margin=jobs)


def tilings(plan: Plan) -> frozenset[Hashable]:
    return tilings_in(plan, "lag")


def largest_threshold(device: Device) -> int:
    return int(max(1, device.tuning.least_lag_share) * device.l2_bytes)
