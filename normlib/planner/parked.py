"""Parked: one launch, whose programs keep their tiles in shared memory while they meet.

It serves the forward, the backward and the tangent of channels-last inputs. The programs wait for
each other, so they must all run at once. There is at most one for each multiprocessor, and each
takes only half of one. So they still fit while another stream's kernel, such as a collective,
occupies a part of the GPU and waits for what comes after them.

Plain Triton can meet too, holding its tile in registers or reading it again from L2. That gained
only on inputs of a few megabytes. It does not fold, because merging a folded input's many parts
costs what the wider loads gain. The numbers in this file were measured on an H200.
"""

from collections.abc import Hashable

from normlib.core.geometry import SIGNS_IN_A_BYTE, SIGNS_IN_A_WORD, Tiling, cdiv, ceil_pow2
from normlib.planner.plan import (
    Launch,
    Plan,
    Scratch,
    add_rows,
    numbers,
    shared_scratch,
    tilings_in,
)
from normlib.planner.problem import DOUBLE_BYTES, SECTOR_BYTES, Device, Problem
from normlib.planner.tiles import MANY_WARPS, count_tiles, fit
from normlib.planner.tuning import KIB

REGISTERS = 128  # for each thread, so that two programs fit in a multiprocessor's 65,536
RESERVED_BYTES = 6 * KIB  # of a program's shared memory: CUDA's own, and the sums across warps
NARROW, WIDE = 32, 64  # the lanes that a tile may have
MOST_COMBINE_LANES = 512
MOST_PARTS = 128  # a few more would take another round of loads to merge


def refusal(p: Problem, device: Device) -> str | None:
    """Why the input should not wait in shared memory, or None."""
    return obstacle(p, device) or why_it_would_not_gain(p, device)


def obstacle(p: Problem, device: Device) -> str | None:
    """Why the kernel could not run this pass at all, or None."""
    if not device.parks:
        return "it needs Gluon, and one of NVIDIA's GPUs"
    if not p.channels_last or p.cost.heavy or p.masked or p.itemsize == DOUBLE_BYTES:
        return "it needs channels-last, and takes no double backward, mask or float64"
    if not (p.sums and p.applies) or p.exchanges:
        return "only split's stages can run apart"
    if p.vector == 1 or p.reads_signs and p.C % SIGNS_IN_A_WORD:
        return "a copy into shared memory must move whole words"
    t = tile(p, device)
    if count_blocks(p, t.C) > device.sms or combine_lanes(p, t) > MOST_COMBINE_LANES:
        return "the sets are too many or too wide for one program on each multiprocessor"
    if count_slots(p, device, t) < 2:
        return "shared memory has no room for two tiles"
    return None


LEAST_BUSY = 0.7  # the share of the multiprocessors' lanes that a large input must fill
NARROW_SPEED = 0.85  # of a narrow tile beside a wide one, on an input beyond `MOST_FOR_NARROW`

# The next four are sizes of input, as multiples of `Tuning.small_bytes`.
# The least if all programs share one block, and so each must merge a hundred parts.
LEAST_FOR_ONE_BLOCK = 1 / 4
# The least if the combine has more to do: its groups are padded, or a second launch adds dgamma.
LEAST_WITH_A_DETOUR = 2
# The most at which a narrow tile is as fast as a wide one.
MOST_FOR_NARROW = 3
# The most at which a thread gains from a shorter vector, which leaves it fewer sums to add.
MOST_FOR_FEW_CHANNELS = 1 / 2


def why_it_would_not_gain(p: Problem, device: Device) -> str | None:
    tuning, t = device.tuning, tile(p, device)
    if p.total_read_bytes > tuning.parked_share * device.l2_bytes:
        return "what it could not park would leave the L2 cache"
    if p.cost.reads == 1 and p.extra and p.total_read_bytes > device.sms * device.shared_bytes // 2:
        return "it would read the residual twice, where the others read it once"
    if not p.small and (not p.wide_loads or p.C * p.itemsize % SECTOR_BYTES):
        return "only folding would align its tiles"
    if not p.small and busy_share(p, device, t.C) < LEAST_BUSY:
        return "too much of the GPU would be idle"
    detour = p.padded or p.adds_samples and p.samples > 1
    size, one_block = p.bytes / tuning.small_bytes, count_blocks(p, t.C) == 1
    if detour and size < LEAST_WITH_A_DETOUR or one_block and size < LEAST_FOR_ONE_BLOCK:
        return "the input is too small to repay its combine"
    return None


def plan(p: Problem, device: Device) -> Plan:
    return with_tile(p, device, tile(p, device))


def count_blocks(p: Problem, lanes: int) -> int:
    return p.samples * cdiv(p.C, lanes)


def busy_share(p: Problem, device: Device, lanes: int) -> float:
    """The share of the GPU that works: every block gets equally many programs, which can leave
    some multiprocessors idle, and a sample's last block can have empty lanes."""
    parts = device.sms // count_blocks(p, lanes)
    return p.samples * p.C * parts / (device.sms * lanes)


def choose_lanes(p: Problem, device: Device) -> int:
    """A narrow tile has fewer sums to merge, and a wide one reads whole lines of the cache."""
    is_large = p.bytes > MOST_FOR_NARROW * device.tuning.small_bytes
    narrow = busy_share(p, device, NARROW) * (NARROW_SPEED if is_large and p.C > NARROW else 1)
    return NARROW if narrow >= busy_share(p, device, WIDE) else WIDE


def tile(p: Problem, device: Device) -> Tiling:
    tuning, lanes = device.tuning, choose_lanes(p, device)
    tiny = p.bytes <= MOST_FOR_FEW_CHANNELS * tuning.small_bytes
    # A thread has sums for each channel that it loads, and the tangent has four for each.
    vector = min(p.vector, tuning.few_channels) if tiny or p.cost.means > 2 else p.vector
    tile_bytes = tuning.parked_tile_bytes * (1 if tiny else p.reads)
    one_vector_each = MANY_WARPS * device.warp * vector
    elements = max(fit(tile_bytes, tile_bytes // p.read_bytes), one_vector_each)
    return Tiling(1, lanes, elements // lanes, MANY_WARPS, 1, vector, REGISTERS, single=False)


def count_slots(p: Problem, device: Device, t: Tiling) -> int:
    slot_bytes = t.elements * p.read_bytes + p.reads_signs * t.elements // SIGNS_IN_A_BYTE
    return (device.shared_bytes // 2 - RESERVED_BYTES) // slot_bytes


def with_tile(p: Problem, device: Device, t: Tiling) -> Plan:
    """Fill in what follows from a tile: the slots of its ring, the jobs, and the combine."""
    t = t._replace(stages=count_slots(p, device, t))
    most_parts = min(max(1, device.sms // count_blocks(p, t.C)), MOST_PARTS)
    job_tiles = cdiv(count_tiles(p, t), most_parts)
    parts = cdiv(count_tiles(p, t), job_tiles)
    return Plan("parked", p, t, job_tiles, combine(p, device, t, parts))


def combine_lanes(p: Problem, t: Tiling) -> int:
    """The lanes that hold every group which one tile can touch."""
    if not p.padded:
        return max(t.C, p.K)
    groups = min(p.groups, cdiv(t.C - 1, p.K) + 1)
    return max(NARROW, ceil_pow2(groups) * p.group_lanes)


# The parts' values that a thread loads at once, for each of two sums. More would spill registers.
FEW_PER_THREAD, MOST_PER_THREAD = 4, 16


def combine(p: Problem, device: Device, t: Tiling, parts: int) -> Tiling:
    lanes, threads = combine_lanes(p, t), t.warps * device.warp
    most = MOST_PER_THREAD // cdiv(p.cost.sums, 2)
    per_thread = FEW_PER_THREAD if parts * lanes <= FEW_PER_THREAD * threads else most
    return Tiling(1, lanes, per_thread * threads // lanes)


def launches(plan: Plan) -> tuple[list[Launch], Scratch]:
    num = numbers(plan, plan.tile, plan.job_tiles, one_slab=True)
    adding, subtotals = add_rows(plan.view, num)
    found = [Launch("parked", plan.tile, num.jobs, num, plan.combine), *adding]
    return found, shared_scratch(plan.view, num) | subtotals


def adjusted(draft: Plan, plan: Plan, device: Device) -> Plan | None:
    """Only a tile's lanes and positions can change. Everything else follows from them."""
    p, t = draft.view, draft.tile
    if t._replace(C=plan.tile.C, S=plan.tile.S) != plan.tile or t.C not in (NARROW, WIDE):
        return None
    if t.elements < t.warps * device.warp * t.vector or count_blocks(p, t.C) > device.sms:
        return None
    found = with_tile(p, device, t)
    return found._replace(reason=plan.reason) if found.tile.stages > 1 else None


def tilings(plan: Plan) -> frozenset[Hashable]:
    return tilings_in(plan, "parked", variant=plan.tile.vector)


def largest_threshold(device: Device) -> int:
    return int(device.tuning.parked_share * device.l2_bytes)
