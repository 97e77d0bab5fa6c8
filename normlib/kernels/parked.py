"""The parked schedule: one launch, in which each program keeps its tiles in shared memory while it
meets the other programs that share its sets.

Plain Triton gives a kernel no way to put a tile there, so this one is in Gluon, Triton's
lower-level dialect. It calls the same steps as every other schedule.

Shared memory is a ring of `cfg.tile.stages` slots. Whenever a step takes a tile, the program asks
for the tile that will next need that slot. Summing goes forwards, and so ends with the job's last
tiles in the ring. Applying goes backwards, and so starts with them. A job that fits in the ring is
read only once, and a longer one finds its other tiles in the L2 cache.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from normlib.core.geometry import SIGNS_IN_A_WORD, Numbers
from normlib.kernels.arguments import Dialect, Pointers, Tile, Tiles
from normlib.kernels.channels import (
    load_channel,
    load_per_set,
    store_gradients,
    store_partials,
    store_per_set,
)
from normlib.kernels.dialect import CHANNELS, POSITIONS
from normlib.kernels.gluon import (
    WARP,
    along,
    bit_numbers,
    by_vector,
    filled,
    laid_out,
    layout_of,
    numbered,
    per_channel,
)
from normlib.kernels.schedules import find_job, name_in_a_profile, start
from normlib.kernels.tiles import LARGE_COUNT, LARGE_PLACES, Inputs, Job, Lanes, locate, zeros

WORD = tl.constexpr(SIGNS_IN_A_WORD)
# Later versions of Triton have renamed it.
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Ring(NamedTuple):
    large: Tiles  # for each large input its slots, or 0 if the pass does not read it
    signs: Tile  # the same for the signs, as 32-bit words


@gluon.jit
def slots(
    DTYPE: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr, cfg: tl.constexpr
) -> Tile:
    in_order: tl.constexpr = gl.SwizzledSharedLayout(VECTOR, 1, 1, [1, 2, 0])
    return gl.allocate_shared_memory(DTYPE, [cfg.tile.stages, 1, LANES, cfg.tile.S], in_order)


@gluon.jit
def make_ring(ptr: Pointers, cfg: tl.constexpr) -> Ring:
    large = ()
    for i in tl.static_range(LARGE_COUNT):
        if ptr[LARGE_PLACES[i]] is None:
            large += (0,)
        else:
            large += (
                slots(ptr[LARGE_PLACES[i]].dtype.element_ty, cfg.tile.C, cfg.tile.vector, cfg),
            )
    return Ring(large, slots(tl.int32, cfg.tile.C // WORD, 1, cfg) if cfg.reads_signs else 0)


@gluon.jit
def slot_of(index: Tile, cfg: tl.constexpr) -> Tile:
    return index.to(tl.int32) % cfg.tile.stages


@gluon.jit
def ask(ring: Ring, job: Job, index: Tile, ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    """Start to copy a tile into its slot, if it belongs to the job. What is masked becomes zero."""
    if (index >= job.first) & (index < job.last):
        slot = slot_of(index, cfg)
        offsets, live, n, s = locate(num, job.lanes, index, cfg)
        for i in tl.static_range(LARGE_COUNT):
            if ptr[LARGE_PLACES[i]] is not None:
                source = ptr[LARGE_PLACES[i]] + offsets
                start_copy(ring.large[i].index(slot), source, live & (s < num.S))
        if cfg.reads_signs:
            ask_for_signs(ring.signs.index(slot), job.lanes, index, ptr, num, cfg)
    # Close a group of copies even if it is empty. `take` waits for all but the latest few groups,
    # so each tile must count as one.
    async_copy.commit_group()


@gluon.constexpr_function
def layout_of_bits(cfg: Any) -> Any:
    """A tile's layout, with its lanes split into two axes: the words, and the bits of a word."""
    t = cfg.tile
    words, in_a_word = t.C // SIGNS_IN_A_WORD, SIGNS_IN_A_WORD // t.vector
    threads = [1, words, in_a_word, WARP // (words * in_a_word)]
    return gl.BlockedLayout([1, 1, t.vector, 1], threads, [1, 1, 1, t.warps], [2, 1, 3, 0])


@gluon.jit
def ask_for_signs(
    slot: Tile, lanes: Lanes, index: Tile, ptr: Pointers, num: Numbers, cfg: tl.constexpr
) -> None:
    WORDS: tl.constexpr = cfg.tile.C // WORD
    LAYOUT: tl.constexpr = by_vector(WORDS, 1, cfg.tile.warps)
    word, width = lanes.block * WORDS + numbered(CHANNELS, WORDS, LAYOUT), num.width // WORD
    s = index * cfg.tile.S + numbered(POSITIONS, cfg.tile.S, LAYOUT)
    source = ptr.signs.to(tl.pointer_type(tl.int32)) + (lanes.row * num.S + s) * width + word
    start_copy(slot, source, (word < width) & (s < num.S))


@gluon.jit
def unpack_signs(slot: Tile, cfg: tl.constexpr) -> Tile:
    tl.debug_barrier()  # other threads copied these words
    words = slot.load(gl.SliceLayout(2, layout_of_bits(cfg)))
    bits = gl.expand_dims(words, 2) >> bit_numbers(WORD) & 1
    tl.debug_barrier()  # and will overwrite them
    return laid_out(tl.reshape(bits, (1, cfg.tile.C, cfg.tile.S)), cfg)


@gluon.jit
def take(
    ring: Ring,
    job: Job,
    index: Tile,
    DIRECTION: tl.constexpr,
    ptr: Pointers,
    num: Numbers,
    cfg: tl.constexpr,
) -> Inputs:
    """A tile from the ring. Each thread loads just the elements that it copied there itself."""
    async_copy.wait_group(cfg.tile.stages - 1)
    slot, tiles = slot_of(index, cfg), ()
    for i in tl.static_range(LARGE_COUNT):
        if ptr[LARGE_PLACES[i]] is None:
            tiles += (zeros(cfg),)
        else:
            tiles += (ring.large[i].index(slot).load(layout_of(cfg)),)
    signs = unpack_signs(ring.signs.index(slot), cfg) if cfg.reads_signs else zeros(cfg)
    ask(ring, job, index + DIRECTION * cfg.tile.stages, ptr, num, cfg)
    offsets, live, _, s = locate(num, job.lanes, index, cfg)
    exists = live & (s < num.S)
    return Inputs(*tiles, signs, offsets, exists, exists, exists)


@gluon.jit
def meet() -> None:
    """Wait until every program of the launch is here, and can see what the others stored.

    This is CUDA's ``this_grid().sync()``. The driver gives a cooperative launch a word of memory,
    whose address it leaves in two special registers. Each program adds 1 to the word, except that
    program 0 adds whatever brings the total to 2**31. So the word's top bit flips when the last
    program arrives, and its other bits are then as they were, ready for the next launch.
    """
    workspace = tl.inline_asm_elementwise(
        "{ .reg .b32 low, high; mov.u32 low, %envreg2; mov.u32 high, %envreg1;"
        " mov.b64 $0, {low, high}; }",
        "=l", [], tl.int64, True, 1,
    )  # fmt: skip
    word = workspace.to(tl.pointer_type(tl.int32)) + 1
    step = tl.where(tl.program_id(0) == 0, (2**31 - 1) - (tl.num_programs(0) - 2), 1)
    tl.debug_barrier()
    before = tl.atomic_add(word, step, sem="release")
    while (tl.atomic_add(word, 0, sem="acquire") ^ before) >= 0:
        pass
    tl.debug_barrier()


@gluon.jit
def sets_of(job: Job, num: Numbers, cfg: tl.constexpr) -> Lanes:
    """The whole groups that a job's tiles touch, each padded to a power of two lanes."""
    row, block, lane = job.lanes.row, job.lanes.block, along(CHANNELS, cfg.combine.C, cfg)
    c = (block * cfg.tile.C // cfg.K + lane // cfg.PADDED_K) * cfg.K + lane % cfg.PADDED_K
    live = (lane % cfg.PADDED_K < cfg.K) & (c < num.C)
    return Lanes(row, block, filled((1, 1, 1), row, cfg.index, cfg), c, c, live, job.first == 0)


@gluon.jit(repr=name_in_a_profile("parked"))
def parked_kernel(ptr: Pointers, num: Numbers, cfg: tl.constexpr) -> None:
    """It cannot deadlock on itself, since a cooperative launch runs all its programs at once. And
    they fit on half of the GPU, so a collective that occupies part of it does not keep them out."""
    job, ring = find_job(num, start(num, cfg), cfg), make_ring(ptr, cfg)
    for ahead in range(cfg.tile.stages):
        ask(ring, job, job.first + ahead, ptr, num, cfg)
    combining: tl.constexpr = cfg.for_combining
    sets = sets_of(job, num, combining)
    channel = load_channel(ptr, num, job.lanes, cfg)
    of_sets = load_channel(ptr, num, sets, combining)

    sums = cfg.steps.sum_tiles(job, ring, channel, ptr, num, cfg)
    store_partials(sums, ptr, num, job.lanes, job.first // num.job_tiles, cfg)
    meet()

    sums = cfg.steps.merge_parts(ptr, num, sets, combining)
    means, gradients = cfg.steps.combine(sums, of_sets, ptr, num, sets, combining)
    if sets.owns:
        store_gradients(gradients, ptr, num, sets, combining)
    if cfg.tile.C % cfg.K == 0:  # the sets' lanes are the tile's own
        if sets.owns:
            store_per_set(ptr.means, means, num, sets, combining)
        means = [laid_out(mean, cfg) for mean in means]
    else:  # as in `finish_kernel`, programs that share a set all write the same bits
        store_per_set(ptr.means, means, num, sets, combining)
        tl.debug_barrier()
        means = load_per_set(ptr.means, cfg.cost.means, num, job.lanes, cfg)
    cfg.steps.apply(means, job, ring, channel, ptr, num, cfg)


GLUON = Dialect(along, filled, laid_out, bit_numbers, per_channel, take)
