"""From a pass's sizes and the device's to a schedule. Pure arithmetic: no GPU needed."""

import math
from collections.abc import Callable
from typing import NamedTuple

from normlib import tiling
from normlib.problem import Device, Problem, folded
from normlib.tiling import Tiling, cdiv, ceil_pow2, count_tiles, fit, per_warp

SCHEDULES = ("whole", "split", "lag")
WIDEST_GROUP = 16384  # channels; one program must hold a sum for each
SHARED_BYTES = 2**16  # for tiles in flight; more would not fit on smaller GPUs
LONGEST_JOB = 512  # tiles; rounding error grows with the length of a running sum


class Plan(NamedTuple):
    schedule: str
    reason: str
    tiling: Tiling
    apply_tiling: Tiling | None = None  # split only
    combine_c: int = 1  # lanes of a combining program
    combine_parts: int = 1  # parts that it loads at once
    combine_warps: int = 4
    margin: int = 0  # lag only: jobs from a slab's combine to its first apply


Chooser = Callable[[Problem, Device, str | None], Plan]


def choose(p: Problem, device: Device, schedule: str | None = None) -> Plan:
    """The plan for a pass, with the best schedule or with the one that is named."""
    reason = "its stages must run apart" if schedule == "split" else "it was asked for"
    if schedule is None:
        schedule, reason = pick_schedule(p, device)
    if schedule == "whole":
        return whole(p, device, reason)
    return {"split": split, "lag": lag}[schedule](folded(p), device, reason)


def pick_schedule(p: Problem, device: Device) -> tuple[str, str]:
    view = folded(p)
    if view.folded != "planes" and (reason := why_whole(p, device)):
        return "whole", reason
    if reason := why_not_lag(view, device):
        return "split", f"programs must share a set, and {reason}"
    return "lag", "programs must share a set, and it stays in the L2 cache between its reads"


def why_whole(p: Problem, device: Device) -> str | None:
    """Why one program should have a set to itself, or None if it should not."""
    if p.channels_last:
        t = tiling.whole_channels_last(p, device)
        programs = p.samples * cdiv(p.C // p.K * ceil_pow2(p.K), t.block_c)
        if p.S * t.block_c * p.itemsize <= (2**15 if p.is_small else 2**13) or p.S <= 16:
            return "a few sets side by side are little work for one program"
        if p.S <= (1024 if p.K == ceil_pow2(p.K) else 256) and 2 * programs >= device.sms:
            return "there are enough short sets to fill the GPU"
        return None

    if p.vector == 1 and p.K > 128 and p.S > 64 and not p.is_small:
        return None  # a tile of so many channels would read only a few elements of each
    if p.set_bytes <= 2**16:
        return "a set is little work for one program"
    if p.vector == 1 or p.bytes < device.l2_bytes and not p.pooled:
        largest = 2**18
    else:
        largest = 3 * 2**15 if p.name == "backward" else 2**17
    if p.set_bytes <= largest and 4 * p.sets >= device.sms:
        return "there are enough sets to fill the GPU, and they stay in the cache"
    return None


def why_not_lag(p: Problem, device: Device) -> str | None:
    """Why a shared set must be read from memory twice, or None."""
    heavy = p.gated or p.name == "double_backward"
    if p.vector * p.itemsize < 8 or p.vector == 1 or p.K > 512 or p.channels_last and heavy:
        return "have too few registers for the large tiles that one read takes"
    slab, total = slab_bytes(p, tiling.lagged(p, device)), p.all_input_bytes
    if slab > 0.36 * device.l2_bytes:
        return "a slab of sets is too large for the L2 cache"
    if p.channels_last and (total < 0.6 * device.l2_bytes or total < 4 * slab):
        return "too little other work would hide its combine"
    return None


def whole(p: Problem, device: Device, reason: str) -> Plan:
    t = (tiling.whole_channels_last if p.channels_last else tiling.whole_contiguous)(p, device)
    tiles = count_tiles(p, t)
    buffers = SHARED_BYTES // (t.elements * p.read_bytes) if tiles > 1 else 0
    return Plan("whole", reason, t._replace(job_tiles=tiles, stages=min(t.stages, 1 + buffers)))


def split(p: Problem, device: Device, reason: str) -> Plan:
    warp = per_warp(p, device, lean=True)
    short = min(warp, 16 * device.warp)
    # Narrow loads cannot be pipelined, so it takes more warps to keep the memory busy.
    warps = 2 if p.vector * p.itemsize >= 8 else 4
    double = p.name == "double_backward"
    t = tiling.shared(p, warps * short, warps, stages=3 if double else 4)
    programs = (4 if double and warps == 2 else 8) * device.sms
    parts = cdiv(programs, p.samples * cdiv(p.width, t.block_c))
    # Scratch matters for a large input: there, a job's sums are under 4% of what it reads.
    large = p.bytes > 2**23
    bytes_per_channel = (100 if large else 50) * (5 if double else 2)
    shortest = max(2, cdiv(bytes_per_channel * t.block_c, t.elements * p.itemsize))
    t = t._replace(job_tiles=min(max(shortest, cdiv(count_tiles(p, t), parts)), LONGEST_JOB))
    most_lanes = device.warp // 4 if p.fold <= 64 else 1
    lanes = ceil_pow2(p.K) * fit(p.C // p.K, most_lanes // ceil_pow2(p.K))
    combining = (4 if double else 16) * device.warp  # parts for each warp
    combine_parts = fit(parts * p.fold, 8 * combining // lanes)
    apply_warps = warps if p.channels_last and not double else 4
    apply_tiling = tiling.shared(p, apply_warps * warp, apply_warps, stages=1)
    if double and p.channels_last:  # each channel has seven coefficients
        apply_tiling = apply_tiling._replace(vector=tiling.FEW_CHANNELS)
    return Plan(
        "split",
        reason,
        t,
        apply_tiling=apply_tiling,
        combine_c=lanes,
        combine_parts=combine_parts,
        combine_warps=8 if lanes * combine_parts > 4 * combining else 4,
    )


def slab_bytes(p: Problem, t: Tiling) -> int:
    """What must be summed before any of it can be applied."""
    columns = p.width if p.folded == "rows" else min(math.lcm(t.block_c, p.K * p.fold), p.width)
    return columns * p.channel_size // p.fold * p.read_bytes


def lag(p: Problem, device: Device, reason: str) -> Plan:
    t = tiling.lagged(p, device)
    lanes, combine_parts = lag_combines(p, t, threads=device.warp * t.warps)
    # An apply starts once its combine has probably ended. Any later, and the input would have left
    # the cache, unless all of it fits.
    margin = max(0.28 * device.l2_bytes - 0.75 * slab_bytes(p, t), 0.04 * device.l2_bytes)
    if p.all_input_bytes <= device.l2_bytes:
        margin *= 1.4
    jobs = int(margin // (t.elements * p.read_bytes))
    return Plan("lag", reason, t, combine_c=lanes, combine_parts=combine_parts, margin=jobs)


def lag_combines(p: Problem, t: Tiling, threads: int) -> tuple[int, int]:
    """A combine's lanes, and the parts that it loads at once.

    The applies are waiting for it, so it is narrow enough to load all its parts in one go. But a
    slab must have no more combines than jobs.
    """
    jobs, room = count_tiles(p, t), 16 * threads // ceil_pow2(p.K)
    parts, in_a_tile = ceil_pow2(jobs * p.fold), cdiv(t.block_c, p.K * p.fold)
    most = ceil_pow2(in_a_tile) * (4 if p.folded == "planes" else 1)
    groups = max(ceil_pow2(cdiv(in_a_tile, jobs)), fit(most, room // parts))
    at_once = max(1, room // groups)
    for _ in range(2):  # in steps of four, which makes for fewer kernels
        at_once //= 4 if at_once >= 4 * parts else 1
    return groups * ceil_pow2(p.K), at_once
