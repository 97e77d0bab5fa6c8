"""Pair: split in two launches. Each program that applies first merges its sets' parts itself."""

from normlib.core.geometry import Tiling, cdiv, ceil_pow2
from normlib.planner.plan import Launch, Plan, Scratch, numbers, shared_scratch
from normlib.planner.problem import Device, Problem, folded
from normlib.planner.tiles import count_tiles, fit, looping, per_warp, snug


def refusal(p: Problem, device: Device) -> str | None:
    tuning = device.tuning
    if not p.channels_last or p.K != ceil_pow2(p.K) or p.K * p.itemsize > tuning.row_bytes:
        return "a tile would not hold whole groups side by side"
    if not (p.sums and p.applies) or p.exchanges or p.adds_samples and p.samples > 1:
        return "it would save no launch"
    if p.bytes >= tuning.pair_bytes or not p.wide_loads and folded(p, device).folded:
        return "larger tiles, or wider loads, gain more than a launch costs"
    return None


def plan(p: Problem, device: Device, warps: int = 4) -> Plan:
    tuning = device.tuning
    warp = min(per_warp(p, device, lean=True), tuning.scalar_elements * device.warp)
    lanes = max(p.K, snug(p.C, tuning.row_bytes // p.itemsize, 32 // p.itemsize))
    vector = min(p.vector, tuning.few_channels)
    t = Tiling(1, lanes, fit(p.S, warps * warp // lanes), warps, 3, vector)
    # Every program reads all the parts of its lanes, so they must be few.
    programs, blocks = tuning.pair_programs_per_sm * device.sms, p.samples * cdiv(p.C, lanes)
    parts = max(1, min(programs // blocks, tuning.pair_sums // lanes))
    if parts * blocks <= device.sms and warps == 4 and not p.small:
        return plan(p, device, 8)  # so few programs need more warps to keep the memory busy
    job_tiles = min(cdiv(count_tiles(p, t), parts), tuning.longest_job)
    room = (8 if p.cost.heavy else 32) * device.warp * warps // lanes
    at_once = fit(16 if parts <= 16 else 64 if parts <= 64 else 256, room)  # for fewer kernels
    return Plan("pair", p, looping(p, device, t, job_tiles), job_tiles, Tiling(1, lanes, at_once))


def launches(plan: Plan) -> tuple[list[Launch], Scratch]:
    t, num = plan.tile, numbers(plan, plan.tile, plan.job_tiles, one_slab=True)
    stages = [Launch("sum", t, num.jobs, num), Launch("finish", t, num.jobs, num, plan.combine)]
    return stages, shared_scratch(plan.view, num)
