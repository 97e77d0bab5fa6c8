"""The kernels. Every pass sums, combines and applies; a schedule says who does which, and when.

whole   One program does all three for a few whole sets.
rows    Whole, for sets that are runs of memory: a program takes many in turn, and keeps their
        weights and dgamma between them. If a row is too wide for that, one launch finds its
        means, and a second takes it in pieces. In most forwards, a program takes only one tile.
split   Three launches, so that many programs can share a set.
pair    Split in two launches: every program that applies has first combined its own sets, so its
        tile must hold whole groups.
lag     The three stages of split in one launch, close enough behind each other that the second
        read of the input comes from the L2 cache.

A sixth, which keeps its tiles in shared memory, is in `parked`.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from normlib.core import geometry
from normlib.core.geometry import Numbers
from normlib.kernels.arguments import Pointers, Tile, Tiles
from normlib.kernels.channels import (
    Channel,
    add,
    load_channel,
    load_per_set,
    load_statistics,
    store_gradients,
    store_partials,
    store_per_set,
)
from normlib.kernels.tiles import (
    LAST_USE,
    Inputs,
    Job,
    Lanes,
    channel_lanes,
    group_lanes,
    last_hint,
    over_rows,
    read,
    row_lanes,
    store,
    zeros,
)

SUMMED, COMBINED = tl.constexpr(1), tl.constexpr(2)
COUNTER_STRIDE, ROW_BLOCK = tl.constexpr(geometry.COUNTER_STRIDE), tl.constexpr(geometry.ROW_BLOCK)


def name_in_a_profile(kernel: str) -> Callable[[Any], str]:
    """A name that tells a profile's reader the pass too."""

    def name(specialization: Any) -> str:
        steps = specialization.constants["cfg"].steps
        return "_".join(filter(None, ("normlib", steps and steps.name, kernel)))

    return name


def kernel(function: Any) -> Any:
    return triton.jit(function, repr=name_in_a_profile(function.__name__.removesuffix("_kernel")))


@triton.jit
def start(num: Numbers, cfg: tl.constexpr, LETS_NEXT_START: tl.constexpr = True) -> Tile:
    """This program's number.

    The GPU may have started this kernel before the last one ended, so wait for that one's results.
    Then let the next kernel start early in the same way. But giving that permission halves the
    rate at which this kernel's own programs start. So kernels with many small programs do not.
    """
    if cfg.early_launch:
        tl.extra.cuda.gdc_wait()
        if LETS_NEXT_START:
            tl.extra.cuda.gdc_launch_dependents()
    return num.first + tl.program_id(0).to(cfg.index)


@triton.jit
def job_of(num: Numbers, lanes: Lanes, part: Tile, cfg: tl.constexpr) -> Job:
    if cfg.tile.single:
        return Job(lanes, part, part + 1)
    else:
        return Job(lanes, part * num.job_tiles, tl.minimum((part + 1) * num.job_tiles, num.tiles))


@kernel
def whole_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    program = start(num, cfg, LETS_NEXT_START=False)
    row, block = program // num.slabs, program % num.slabs
    lanes = group_lanes(num, row, block, 1 if cfg.spec.pooled else cfg.tile.N, cfg.tile.C, cfg)
    job = job_of(num, lanes, tl.full((), 0, cfg.index), cfg)
    channel = load_channel(ptr, num, lanes, cfg)
    # A single tile is read once, and held in registers. Longer jobs read their tiles twice.
    held = read(ptr, num, lanes, job.first, LAST_USE, cfg) if cfg.tile.single else None

    sums = cfg.steps.sum_tiles(job, held, channel, ptr, num, cfg)
    means, gradients = cfg.steps.combine(sums, channel, ptr, num, lanes, cfg)
    store_gradients(gradients, ptr, num, lanes, cfg)
    cfg.steps.apply(means, job, held, channel, ptr, num, cfg)
    if ptr.means is not None:
        store_per_set(ptr.means, means, num, lanes, cfg)


@triton.jit
def row_channel(
    parameters: Tiles, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Channel:
    """A row's statistics, with the parameters that the program holds, if it has room for them."""
    if cfg.tile.reloads:
        tl.debug_barrier()  # or the compiler would load them once, and hold them after all
        return load_channel(ptr, num, lanes, cfg)
    else:
        return Channel(*load_statistics(ptr, num, lanes, cfg), *parameters)


@kernel
def rows_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    """In `whole_kernel` each program writes its dgamma, and here that is as large as its sets."""
    program = start(num, cfg, LETS_NEXT_START=not cfg.tile.one_turn)
    groups = num.slabs if cfg.folded == "planes" or cfg.tile.piece else 1
    first, group = program // groups, program % groups
    own = row_lanes(num, first, group, cfg.ABREAST, cfg)
    parameters = load_channel(ptr, num, own, cfg)[3:]
    GRADIENTS: tl.constexpr = cfg.cost.parameter_gradients
    totals = (over_rows(zeros(cfg), cfg),) * GRADIENTS
    last, step = (first + 1, 1) if cfg.tile.one_turn else (num.jobs, num.rows)
    for row in tl.range(first, last, step, num_stages=cfg.tile.stages):
        lanes = row_lanes(num, row, group, cfg.tile.N, cfg)
        job = job_of(num, lanes, tl.full((), 0, cfg.index), cfg)
        channel = row_channel(parameters, ptr, num, lanes, cfg)
        held = None if cfg.tile.rereads else read(ptr, num, lanes, job.first, last_hint(cfg), cfg)

        sums = cfg.steps.sum_tiles(job, held, channel, ptr, num, cfg)
        means, gradients = cfg.steps.combine(sums, channel, ptr, num, lanes, cfg)
        totals = add(totals, [over_rows(value, cfg) for value in gradients])
        channel = row_channel(parameters, ptr, num, lanes, cfg)
        cfg.steps.apply(means, job, held, channel, ptr, num, cfg)
        if ptr.means is not None and not cfg.tile.piece:
            store_per_set(ptr.means, means, num, lanes, cfg)
    store_gradients(totals, ptr, num, own, cfg)


@kernel
def row_means_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    """Only the means of a row that `rows_kernel` will take in pieces.

    Last row first, so that the rows which that kernel starts with are still in the cache.
    """
    first = tl.full((), 0, cfg.index)
    lanes = row_lanes(num, num.N - 1 - start(num, cfg), first, 1, cfg)
    channel = load_channel(ptr, num, lanes, cfg)
    sums = cfg.steps.sum_tiles(job_of(num, lanes, first, cfg), None, channel, ptr, num, cfg)
    means, _ = cfg.steps.combine(sums, channel, ptr, num, lanes, cfg)
    store_per_set(ptr.means, means, num, lanes, cfg)


@triton.jit
def find_job(num: Numbers, number: Tile, cfg: tl.constexpr) -> Job:
    """Jobs go through a slab in memory order, then on to the next slab."""
    block, rest = number % num.slab_blocks, number // num.slab_blocks
    part, slab = rest % num.parts, rest // num.parts
    block += slab % num.slabs * num.slab_blocks
    return job_of(num, channel_lanes(num, slab // num.slabs, block, cfg), part, cfg)


@triton.jit
def sum_job(job: Job, ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    channel = load_channel(ptr, num, job.lanes, cfg)
    sums = cfg.steps.sum_tiles(job, None, channel, ptr, num, cfg)
    part = job.first if cfg.tile.single else job.first // num.job_tiles
    store_partials(sums, ptr, num, job.lanes, part, cfg)


@triton.jit
def find_combine(num: Numbers, slab: Tile, block: Tile, cfg: tl.constexpr) -> Lanes:
    block += slab % num.slabs * num.slab_combines
    return group_lanes(num, slab // num.slabs, block, 1, cfg.combine.C, cfg)


@triton.jit
def combine_job(lanes: Lanes, ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    channel = load_channel(ptr, num, lanes, cfg)
    sums = cfg.steps.merge_parts(ptr, num, lanes, cfg)
    means, gradients = cfg.steps.combine(sums, channel, ptr, num, lanes, cfg)
    store_gradients(gradients, ptr, num, lanes, cfg)
    store_per_set(ptr.means, means, num, lanes, cfg)


@triton.jit
def apply_job(
    job: Job, held: Inputs, channel: Channel, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> None:
    if cfg.spec.frozen:
        MEANS: tl.constexpr = cfg.cost.means
        means = (tl.full((1, 1, 1), 0.0, cfg.dtype),) * MEANS
    else:
        means = load_per_set(ptr.means, cfg.cost.means, num, job.lanes, cfg)
    cfg.steps.apply(means, job, held, channel, ptr, num, cfg)


@triton.jit
def add_rows(
    block: Tile, ROWS: tl.constexpr, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> None:
    """Add the rows that `store_parameter_gradient` wrote, in a fixed order."""
    c = block * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[None, :]
    GRADIENTS: tl.constexpr = cfg.cost.parameter_gradients
    totals = (tl.full((ROWS, ROW_BLOCK), 0.0, cfg.dtype),) * GRADIENTS
    for first in range(0, num.rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        mask = (row < num.rows) & (c < num.C)
        parts = ()
        for i in tl.static_range(GRADIENTS):  # the compiler drops those that are not wanted
            parts += (tl.load(ptr.rows + (i * num.rows + row) * num.C + c, mask, 0.0),)
        totals = add(totals, parts)
    for i in tl.static_range(GRADIENTS):
        total = tl.sum(totals[i], 0, keep_dims=True)
        if not cfg.is_per_sample[cfg.gradient_places[i]]:
            store(ptr[cfg.gradient_places[i]], c, total, c < num.C)


@kernel
def sum_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    sum_job(find_job(num, start(num, cfg), cfg), ptr, num, cfg)


@kernel
def combine_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    program = start(num, cfg)
    slab, block = program // num.slab_combines, program % num.slab_combines
    combine_job(find_combine(num, slab, block, cfg), ptr, num, cfg)


@kernel
def apply_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    program = start(num, cfg)
    if ptr.rows is not None:  # the first few programs add them, which saves a launch
        adders = tl.cdiv(num.C, ROW_BLOCK)
        if program < adders:
            add_rows(program, 64, ptr, num, cfg)
            return
        program -= adders
    # Last job first: what `sum_kernel` read last is still in the cache.
    job = find_job(num, num.jobs - 1 - program, cfg)
    apply_job(job, None, load_channel(ptr, num, job.lanes, cfg), ptr, num, cfg)


@kernel
def finish_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    """Combine and apply. Programs that share a set all write its means, and all the same bits.

    Kept in registers, the means would make the compiler lay the tile out like the parts' sums.
    """
    job = find_job(num, num.jobs - 1 - start(num, cfg), cfg)
    channel = load_channel(ptr, num, job.lanes, cfg)
    held = read(ptr, num, job.lanes, job.first, LAST_USE, cfg) if cfg.tile.single else None
    row, block, n, c, column, live, _ = job.lanes
    combine_job(Lanes(row, block, n, c, column, live, job.first == 0), ptr, num, cfg)
    tl.debug_barrier()
    apply_job(job, held, channel, ptr, num, cfg)


@triton.jit
def counter(ptr: Pointers, slab: Tile, WHICH: tl.constexpr) -> Tile:
    """A slab's count of jobs SUMMED or blocks COMBINED. The count of tickets comes first."""
    return ptr.counters + (2 * slab + WHICH) * COUNTER_STRIDE


@triton.jit
def signal(counter: Tile) -> None:
    """Count one job as done, once every thread's stores can be seen."""
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def wait_for(counter: Tile, jobs: Tile) -> None:
    """Polling the sums themselves, in place of a counter, gained too little on an H100."""
    while tl.atomic_add(counter, 0, sem="acquire") < jobs:
        pass
    # One thread has seen the count. On AMD's GPUs, the others could otherwise read stale memory.
    tl.debug_barrier()


@kernel
def lag_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    """In turn t, one program sums job t and another applies job t - lag.

    The first few that sum a slab go on to combine the slab before it.

    A single program could both sum and apply in each turn. That was 3% faster in a forward with
    very large slabs, but up to 7% slower on other inputs.

    It cannot deadlock. A program takes its ticket once it is running, so every earlier ticket
    belongs to a program that is running or done, whatever else the GPU is doing. A combine waits
    for the sums of earlier turns, and the plan makes `lag` at least a slab's jobs plus its
    combines, so an apply waits for earlier turns too. The earliest unfinished ticket therefore
    waits for nothing.
    """
    start(num, cfg)
    ticket = tl.atomic_add(ptr.counters, 1, sem="relaxed").to(cfg.index)
    turn, slab_jobs = ticket // 2, num.slab_blocks * num.parts

    if ticket % 2 == 0:
        if turn < num.jobs:
            sum_job(find_job(num, turn, cfg), ptr, num, cfg)
            signal(counter(ptr, turn // slab_jobs, SUMMED))
        slab, block = turn // slab_jobs - 1, turn % slab_jobs
        if slab >= 0 and turn < num.jobs + slab_jobs and block < num.slab_combines:
            wait_for(counter(ptr, slab, SUMMED), slab_jobs)
            combine_job(find_combine(num, slab, block, cfg), ptr, num, cfg)
            signal(counter(ptr, slab, COMBINED))

    elif turn >= num.lag:
        job = find_job(num, turn - num.lag, cfg)
        # Ask for the tile now, so that it arrives during the wait.
        channel = load_channel(ptr, num, job.lanes, cfg)
        held = read(ptr, num, job.lanes, job.first, LAST_USE, cfg)
        wait_for(counter(ptr, (turn - num.lag) // slab_jobs, COMBINED), num.slab_combines)
        apply_job(job, held, channel, ptr, num, cfg)


@kernel
def clear_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    """Zero the counters. Unlike torch's `zeros`, this lets the next kernel start early."""
    index = start(num, cfg) * cfg.tile.S + tl.arange(0, cfg.tile.S)
    slabs = num.jobs // (num.slab_blocks * num.parts)
    tl.store(ptr.counters + index, 0, index < (1 + 2 * slabs) * COUNTER_STRIDE)


@kernel
def add_rows_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    add_rows(start(num, cfg), cfg.tile.N, ptr, num, cfg)
