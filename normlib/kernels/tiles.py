"""Which elements a program works on.

The input is (N, C, S), and a tile is a piece of it, of the sizes in `cfg.tile`. A *job* is a run
of tiles that all cover the same channels. Values that belong to a channel are tiles with one
position, so they broadcast.
"""

from collections import namedtuple
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from normlib.core import geometry
from normlib.core.geometry import Numbers
from normlib.kernels.arguments import LARGE_INPUTS, Pointers, Tile, Tiles, places
from normlib.kernels.dialect import CHANNELS, POSITIONS, along, bit_numbers, filled, laid_out

# Hints for the L2 cache. It should keep what will be read again, and nothing else.
# Prefetching into it gained too little on an H100 to be worth its code.
NEEDED_AGAIN = tl.constexpr("")
LAST_USE = tl.constexpr("evict_first")
BITS = tl.constexpr(geometry.SIGNS_IN_A_BYTE)


@triton.constexpr_function
def last_hint(cfg: Any) -> Any:
    """The hint for a tile's last read, and for writing its result.

    Programs that take one tile of rows were measured to be a few percent faster without LAST_USE.
    """
    return NEEDED_AGAIN if cfg.tile.one_turn else LAST_USE


class Lanes(NamedTuple):
    """The channels that a program holds."""

    row: Tile  # which block of samples; 0 in batch norm, whose tiles span the batch
    block: Tile  # which block of channels
    n: Tile
    c: Tile
    column: Tile  # in a channels-last row. It is c, unless the input is folded
    live: Tile  # false in lanes that only pad the tile
    owns: Tile  # false if another program finds the same statistics, and updates the running ones


class Job(NamedTuple):
    """Tiles `first` to `last - 1` of some channels."""

    lanes: Lanes
    first: Tile
    last: Tile


PLACEMENT = (
    "offsets",
    "exists",  # which elements lie inside the input
    "wide",  # which of those are stored in wide vectors
    "valid",  # which positions count, if the caller gave a mask. It has one channel
)
if TYPE_CHECKING:
    Inputs: TypeAlias = Any
else:
    # One tile of each large input, by its name, and then where the tile lies. The values are as
    # they were stored: half precision takes half the registers.
    Inputs = namedtuple("Inputs", (*LARGE_INPUTS, "signs", *PLACEMENT))
LARGE_PLACES, LARGE_COUNT = tl.constexpr(places(LARGE_INPUTS)), tl.constexpr(len(LARGE_INPUTS))


@triton.jit
def channel_lanes(num: Numbers, row: Tile, block: Tile, cfg: tl.constexpr) -> Lanes:
    """A tile's consecutive columns of one sample. Groups may straddle them."""
    n = filled((1, 1, 1), row, cfg.index, cfg)
    column = block * cfg.tile.C + along(CHANNELS, cfg.tile.C, cfg)
    return Lanes(row, block, n, channel_in(column, num, cfg), column, column < num.width, True)


@triton.jit
def channel_in(column: Tile, num: Numbers, cfg: tl.constexpr) -> Tile:
    if cfg.folded == "planes":
        return column // num.fold
    elif cfg.folded == "rows":
        return column % num.C
    else:
        return column


@triton.jit
def column_of(c: Tile, copy: Tile, num: Numbers, cfg: tl.constexpr) -> Tile:
    """The inverse of `channel_in`: a channel has `num.fold` columns, and `copy` picks one."""
    if cfg.folded == "planes":
        return c * num.fold + copy
    else:
        return copy * num.C + c


@triton.jit
def group_lanes(
    num: Numbers,
    row: Tile,
    block: Tile,
    SAMPLES: tl.constexpr,
    LANES: tl.constexpr,
    cfg: tl.constexpr,
) -> Lanes:
    """Whole groups, each padded to a power of two lanes so that `per_set` can add them."""
    n = row * SAMPLES + tl.arange(0, SAMPLES)[:, None, None]
    lane = tl.arange(0, LANES)[None, :, None]
    if cfg.K == cfg.PADDED_K:
        c = block * LANES + lane
        live = c < num.C
    else:
        group = block * (LANES // cfg.PADDED_K) + lane // cfg.PADDED_K
        c = group * cfg.K + lane % cfg.PADDED_K
        live = (lane % cfg.PADDED_K < cfg.K) & (c < num.C)
    return Lanes(row, block, n, c, c, live & (n < num.N), True)


@triton.jit
def set_lanes(num: Numbers, cfg: tl.constexpr) -> Tile:
    """How many lanes a set has: one for each channel, or in a folded row one for each element."""
    if cfg.tile.rows and cfg.folded == "planes":
        # This changes no value. It tells the compiler that sets start where vectors do.
        return cfg.K * num.fold // cfg.tile.vector * cfg.tile.vector
    else:
        return tl.cast(cfg.K, tl.int32)


@triton.jit
def row_lanes(num: Numbers, row: Tile, group: Tile, ROWS: tl.constexpr, cfg: tl.constexpr) -> Lanes:
    """One group of a few samples, each as a flat run of memory.

    If rows are taken in pieces, there is only one group, and `group` is the number of the piece.
    Avoid ``tl.gather`` for its channels' values: Triton 3.6 crashed on a version that used it.
    """
    n = row * ROWS + tl.arange(0, ROWS)[:, None, None]
    lane = tl.arange(0, cfg.tile.C)[None, :, None]
    if cfg.tile.piece:
        lane, group = group * cfg.tile.C + lane, 0 * group
    column = group * set_lanes(num, cfg) + lane
    live = (lane < set_lanes(num, cfg)) & (n < num.N)
    return Lanes(row, group, n, channel_in(column, num, cfg), column, live, True)


@triton.jit
def overhang(num: Numbers, c: Tile, cfg: tl.constexpr) -> Tile:
    """How far before a channel's planes their windows start. It is the same in every sample."""
    return c * num.S % cfg.window if cfg.window else 0


@triton.jit
def locate(num: Numbers, lanes: Lanes, index: Tile, cfg: tl.constexpr) -> Tiles:
    """The offsets of tile number `index` of these channels, the lanes that exist, and n and s."""
    n, mask = lanes.n, lanes.live
    if cfg.spec.pooled and not cfg.channels_last:
        # A channel has one run of S elements in every sample. Tiles go along a run, then down.
        across = tl.cdiv(num.S, cfg.tile.S)
        n = index // across * cfg.tile.N + tl.arange(0, cfg.tile.N)[:, None, None]
        mask = mask & (n < num.N)
        index = index % across
    s = index * cfg.tile.S + along(POSITIONS, cfg.tile.S, cfg)
    if cfg.channels_last:
        offsets = (n * num.S + s) * num.width + lanes.column
    elif cfg.window:
        offsets = (n * num.C + lanes.c) * num.S // cfg.window * cfg.window + s
    else:
        offsets = (n * num.C + lanes.c) * num.S + s
    return offsets, mask, n, s


@triton.jit
def masks(num: Numbers, lanes: Lanes, live: Tile, s: Tile, cfg: tl.constexpr) -> Tiles:
    """Which elements of a tile are its own, which to load, and which to store in wide vectors.

    A wide access must be aligned, and all or nothing. So a plane that starts anywhere is read
    through the aligned *window* around it, whose first and last vector it shares with other planes.
    """
    if cfg.window:
        begin = overhang(num, lanes.c, cfg)
        end, vector = begin + num.S, s // cfg.window * cfg.window
        inside = (vector >= begin) & (vector + cfg.window <= end)
        return live & (s >= begin) & (s < end), live & (vector < end), live & inside
    else:
        return (live & (s < num.S),) * 3


@triton.jit
def positions_before(num: Numbers, c: Tile, index: Tile, cfg: tl.constexpr) -> Tile:
    """How many positions of a plane lie in its tiles before number `index`."""
    positions = index * cfg.tile.S
    return tl.maximum(positions - overhang(num, c, cfg), 0) if cfg.window else positions


@triton.jit
def elements_before(num: Numbers, c: Tile, index: Tile, cfg: tl.constexpr) -> Tile:
    """How many elements of one channel lie in the tiles before number `index`."""
    if cfg.spec.pooled and not cfg.channels_last:
        across = tl.cdiv(num.S, cfg.tile.S)
        done = tl.minimum(index // across * cfg.tile.N, num.N)
        begun = tl.minimum(num.N - done, cfg.tile.N)
        return done * num.S + begun * positions_before(num, c, index % across, cfg)
    else:
        return tl.minimum(positions_before(num, c, index, cfg), num.S)


@triton.jit
def elements(num: Numbers, c: Tile, first: Tile, last: Tile, cfg: tl.constexpr) -> Tile:
    """How many elements of channel `c` lie in tiles `first` to `last - 1`."""
    count = elements_before(num, c, last, cfg) - elements_before(num, c, first, cfg)
    return count.to(cfg.dtype)


@triton.jit
def channel_size(num: Numbers, cfg: tl.constexpr) -> Tile:
    """How many elements one lane gives its set."""
    if cfg.tile.rows:
        return tl.full((), 1.0, cfg.dtype)
    else:
        size = num.S.to(cfg.dtype) * num.fold.to(cfg.dtype)
        return size * num.N.to(cfg.dtype) if cfg.spec.pooled else size


@triton.jit
def zeros(cfg: tl.constexpr) -> Tile:
    SHAPE: tl.constexpr = cfg.tile.N, cfg.tile.C, cfg.tile.S
    return filled(SHAPE, 0.0, cfg.dtype, cfg)


@triton.jit
def per_thread(tile: Tile, cfg: tl.constexpr) -> Tile:
    """Add up positions that one thread holds, so that a loop's running sums take few registers.

    This needs no communication between threads, unlike `per_channel`. If the compiler spreads the
    tile over the threads in another way than `cfg` expects, the result is slower but no different.
    """
    N: tl.constexpr = cfg.tile.N
    C: tl.constexpr = tile.shape[1]
    if cfg.NEIGHBOURS > 1:
        return tl.sum(tl.reshape(tile, (N, C, cfg.tile.S // cfg.NEIGHBOURS, cfg.NEIGHBOURS)), 3)
    else:
        rounds = tl.reshape(tile, (N, C, cfg.ROUNDS, cfg.tile.S // cfg.ROUNDS))
        return laid_out(tl.sum(rounds, 2), cfg)


@triton.jit
def over_rows(tile: Tile, cfg: tl.constexpr) -> Tile:
    """Likewise, add up the rows that one thread holds."""
    ROUNDS: tl.constexpr = cfg.tile.N // cfg.ABREAST
    return tl.sum(tl.reshape(tile, (ROUNDS, cfg.ABREAST, cfg.tile.C, 1)), 0)


@triton.jit
def per_channel(tile: Tile, cfg: tl.constexpr) -> Tile:
    """Add up each channel's elements."""
    if cfg.gluon is not None:
        return cfg.gluon.per_channel(tile, cfg)
    elif cfg.spec.pooled and cfg.tile.N > 1:
        if cfg.tile.C == 1:  # one sum over everything: each costs a trip through shared memory
            return tl.sum(tile, keep_dims=True)
        else:
            # Not a permute, a reshape and one sum: Triton 3.7.1 adds the wrong threads' values.
            return tl.sum(tl.sum(tile, 0, keep_dims=True), 2, keep_dims=True)
    else:
        return tl.sum(tile, 2, keep_dims=True)


@triton.jit
def per_set(values: Tile, lanes: Lanes, cfg: tl.constexpr) -> Tile:
    """Add up each group's channels, and give the total to all of them. Needs `group_lanes`."""
    if cfg.K > 1:
        GROUPS: tl.constexpr = values.shape[1] // cfg.PADDED_K
        values = tl.where(lanes.live, values, 0.0)
        if cfg.tile.rows:
            values = tl.sum(values, 1, keep_dims=True)
        elif GROUPS <= cfg.tile.S and cfg.gluon is None:
            # The reshape below can make the compiler give every thread all of a tile's
            # positions. So it is kept for tiles that have few, and for Gluon, which does not.
            lane = tl.arange(0, values.shape[1])[None, :, None]
            member = lane // cfg.PADDED_K == tl.arange(0, GROUPS)[None, None, :]
            totals = tl.sum(tl.where(member, values, 0.0), 1, keep_dims=True)
            values = tl.sum(tl.where(member, totals, 0.0), 2, keep_dims=True)
        else:
            groups = tl.reshape(values, (values.shape[0], GROUPS, cfg.PADDED_K))
            totals = tl.broadcast_to(tl.sum(groups, 2, keep_dims=True), groups.shape)
            values = laid_out(tl.reshape(totals, values.shape), cfg)
    return values


@triton.jit
def load(pointer: Tile, offsets: Tile, mask: Tile, HINT: tl.constexpr, cfg: tl.constexpr) -> Tile:
    """A tile, with zeros for what is masked or absent."""
    if pointer is None:
        return zeros(cfg)
    else:
        return tl.load(pointer + offsets, mask, other=0.0, eviction_policy=HINT)


@triton.jit
def only_valid(tiles: Tiles, valid: Tile) -> Tiles:
    """Masked positions become zeros, like those that pad a tile. So a NaN there reaches nothing."""
    kept = ()
    for i in tl.static_range(len(tiles)):
        kept += (tl.where(valid, tiles[i], tl.zeros_like(tiles[i])),)
    return kept


@triton.jit
def locate_signs(num: Numbers, lanes: Lanes, index: Tile, cfg: tl.constexpr) -> Tiles:
    """The offsets of the bytes that hold a channels-last tile's signs, and which of them exist."""
    _, _live, n, s = locate(num, lanes, index, cfg)
    byte = lanes.block * (cfg.tile.C // BITS) + along(CHANNELS, cfg.tile.C // BITS, cfg)
    width = num.width // BITS
    return (n * num.S + s) * width + byte, (n < num.N) & (s < num.S) & (byte < width)


@triton.jit
def read_signs(ptr: Pointers, num: Numbers, lanes: Lanes, index: Tile, cfg: tl.constexpr) -> Tile:
    """1 where z was above zero, and 0 elsewhere."""
    offsets, exists = locate_signs(num, lanes, index, cfg)
    packed = tl.load(ptr.signs + offsets, exists, 0).to(tl.int32)
    bits = packed[:, :, None, :] >> bit_numbers(BITS, cfg) & 1
    return tl.reshape(bits, (cfg.tile.N, cfg.tile.C, cfg.tile.S))


@triton.jit
def write_signs(
    z: Tile, ptr: Pointers, num: Numbers, lanes: Lanes, index: Tile, cfg: tl.constexpr
) -> None:
    if ptr.signs is not None:
        bits = tl.reshape(
            tl.where(z <= 0, 0, 1), (cfg.tile.N, cfg.tile.C // BITS, BITS, cfg.tile.S)
        )
        packed = laid_out(tl.sum(bits << bit_numbers(BITS, cfg), 2), cfg)
        offsets, exists = locate_signs(num, lanes, index, cfg)
        tl.store(ptr.signs + offsets, packed.to(tl.uint8), exists)


@triton.jit
def read(
    ptr: Pointers, num: Numbers, lanes: Lanes, index: Tile, HINT: tl.constexpr, cfg: tl.constexpr
) -> Inputs:
    """Tile number `index` of these channels. The compiler drops a load that nothing uses."""
    offsets, live, n, s = locate(num, lanes, index, cfg)
    exists, loaded, wide = masks(num, lanes, live, s, cfg)
    valid = exists
    if cfg.spec.masked:
        # Read everything and then choose: loads that depended on the mask could not be wide.
        # The mask comes first, since the compiler lays a tile out like the last thing loaded.
        valid = tl.load(ptr.mask + (n * num.S + s), (n < num.N) & (s < num.S), 0) != 0
    signs = zeros(cfg) if ptr.signs is None else read_signs(ptr, num, lanes, index, cfg)
    tiles = ()
    for i in tl.static_range(LARGE_COUNT):
        tiles += (load(ptr[LARGE_PLACES[i]], offsets, loaded, HINT, cfg),)
    if cfg.spec.masked or cfg.window:
        tiles = only_valid(tiles, valid)
    return Inputs(*tiles, signs, offsets, exists, wide, valid)


@triton.jit
def take(
    job: Job,
    held: Inputs,
    index: Tile,
    HINT: tl.constexpr,
    ptr: Pointers,
    num: Numbers,
    cfg: tl.constexpr,
) -> Inputs:
    """Tile number `index` of a job: from memory, unless the schedule holds it.

    `held` is the job's only tile, in registers, or else the parked schedule's ring of tiles.
    The ring fetches ahead, and learns the direction from the hint: a step that sums goes from first
    to last with NEEDED_AGAIN, and one that applies goes from last to first with LAST_USE.
    """
    if held is None:
        return read(ptr, num, job.lanes, index, HINT, cfg)
    elif cfg.gluon is not None:
        return cfg.gluon.take(held, job, index, -1 if HINT == LAST_USE else 1, ptr, num, cfg)
    else:
        return held


@triton.jit
def store(
    pointer: Tile, offsets: Tile, value: Tile, mask: Tile, HINT: tl.constexpr = LAST_USE
) -> None:
    if pointer is not None:
        if pointer.dtype.element_ty != tl.float64:
            value = value.to(tl.float32)  # the interpreter cannot round float64 to bfloat16
        tl.store(pointer + offsets, value, mask, eviction_policy=HINT)


@triton.jit
def write(pointer: Tile, value: Tile, tile: Inputs, cfg: tl.constexpr) -> None:
    """Store a result for the elements of `tile`, if it is wanted."""
    if cfg.spec.masked:
        value = tl.where(tile.valid, value, 0.0)
    store(pointer, tile.offsets, value, tile.wide, last_hint(cfg))
    if cfg.window:  # in every tile: keeping this to a plane's first and last gained too little
        store(pointer, tile.offsets, value, tile.exists & ~tile.wide)
