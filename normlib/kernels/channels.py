"""Loads and stores of the small tensors: values that belong to a channel or to a set."""

from collections import namedtuple
from typing import TYPE_CHECKING, Any, TypeAlias

import triton
import triton.language as tl

from normlib.core.geometry import Numbers
from normlib.core.operands import OPERANDS
from normlib.kernels.arguments import PARAMETER_INPUTS, Pointers, Tile, Tiles, places
from normlib.kernels.dialect import CHANNELS, POSITIONS, along, filled
from normlib.kernels.tiles import Lanes, channel_size, column_of, set_lanes, store

if TYPE_CHECKING:
    Channel: TypeAlias = Any
else:
    # What is known about each lane before any tile is read: the mean and rstd that the forward
    # saved, the number of elements in the lane's set, and each parameter by its name.
    Channel = namedtuple("Channel", ("mean", "rstd", "size", *PARAMETER_INPUTS))
PARAMETER_PLACES = tl.constexpr(places(PARAMETER_INPUTS))
PARAMETER_COUNT = tl.constexpr(len(PARAMETER_INPUTS))
IF_ABSENT = tl.constexpr(tuple(OPERANDS[name].absent for name in PARAMETER_INPUTS))


@triton.jit
def load_parameter(
    WHICH: tl.constexpr, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Tile:
    PLACE: tl.constexpr = PARAMETER_PLACES[WHICH]
    ABSENT: tl.constexpr = IF_ABSENT[WHICH]
    if ptr[PLACE] is None:
        return filled((1, 1, 1), ABSENT, cfg.dtype, cfg)
    elif cfg.is_per_sample[PLACE]:
        return tl.load(ptr[PLACE] + lanes.n * num.C + lanes.c, lanes.live, ABSENT).to(cfg.dtype)
    else:
        return tl.load(ptr[PLACE] + lanes.c, lanes.c < num.C, ABSENT).to(cfg.dtype)


@triton.jit
def find_sets(num: Numbers, lanes: Lanes, cfg: tl.constexpr) -> Tiles:
    """The number of each lane's set, and whether it exists.

    Where sets are tiny, that would be an address for every element. So there it is one a set.
    """
    groups = num.C // cfg.K
    if cfg.tile.rows:
        return lanes.n * groups + lanes.block, lanes.n < num.N
    elif cfg.tile.tiny_sets:
        GROUPS: tl.constexpr = cfg.tile.C // cfg.PADDED_K
        group = lanes.block * GROUPS + tl.arange(0, GROUPS)[None, :, None]
        return lanes.n * groups + group, (group < groups) & (lanes.n < num.N)
    else:
        return lanes.n * groups + lanes.c // cfg.K, lanes.live


@triton.jit
def load_per_set(
    pointer: Tile, ROWS: tl.constexpr, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> Tiles:
    """Each lane's column of a (ROWS, sets) tensor."""
    sets, live = find_sets(num, lanes, cfg)
    values = ()
    for row in tl.static_range(ROWS):
        value = tl.load(pointer + row * num.sets + sets, live, 1.0)
        if cfg.tile.tiny_sets:
            value = tl.broadcast_to(value, (value.shape[0], value.shape[1], cfg.PADDED_K))
            value = tl.reshape(value, lanes.live.shape)
        values += (value,)
    return values


@triton.jit
def store_per_set(
    pointer: Tile, values: Tiles, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> None:
    """The first channel of each set writes the set's column."""
    sets, live = find_sets(num, lanes, cfg)
    leads = lanes.live & (lanes.c % cfg.K == 0)
    for row in tl.static_range(len(values)):
        value = values[row]
        if cfg.tile.rows:
            tl.store(pointer + row * num.sets + sets, value, live)
        elif cfg.tile.tiny_sets:
            value = tl.where(leads, value, 0.0)
            value = tl.reshape(value, (sets.shape[0], sets.shape[1], cfg.PADDED_K))
            tl.store(pointer + row * num.sets + sets, tl.sum(value, 2, keep_dims=True), live)
        else:
            tl.store(pointer + row * num.sets + sets, value, leads)


@triton.jit
def rstd_of(var: Tile, num: Numbers, cfg: tl.constexpr) -> Tile:
    if cfg.spec.floored:
        return tl.rsqrt(tl.where(var < num.eps, num.eps, var))
    else:
        return tl.rsqrt(var + num.eps)


@triton.jit
def load_statistics(ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr) -> Tiles:
    """The first three fields of a `Channel`."""
    size = set_lanes(num, cfg) * channel_size(num, cfg)
    if ptr.stats is None:
        mean, var = (filled((1, 1, 1), 0.0, cfg.dtype, cfg),) * 2
    elif cfg.spec.statistics == 3:
        mean, var, size = load_per_set(ptr.stats, 3, num, lanes, cfg)
        size = tl.maximum(size, 1.0)  # an empty set's sums are zero, and so are its means
    else:
        mean, var = load_per_set(ptr.stats, 2, num, lanes, cfg)
    return mean, rstd_of(var, num, cfg), size


@triton.jit
def load_channel(ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr) -> Channel:
    """All at once, so that a program waits for memory once. What nothing uses is not loaded."""
    values = load_statistics(ptr, num, lanes, cfg)
    for i in tl.static_range(PARAMETER_COUNT):
        values += (load_parameter(i, ptr, num, lanes, cfg),)
    return Channel(*values)


@triton.jit
def store_parameter_gradient(
    WHICH: tl.constexpr, value: Tile, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> None:
    """Write these samples' part of the pass's gradient number WHICH, if it is wanted."""
    PLACE: tl.constexpr = cfg.gradient_places[WHICH]
    if ptr[PLACE] is not None:
        if cfg.is_per_sample[PLACE]:
            store(ptr[PLACE], lanes.n * num.C + lanes.c, value, lanes.live)
        else:
            total = tl.sum(tl.where(lanes.live, value, 0.0), 0, keep_dims=True)
            lane = along(CHANNELS, total.shape[1], cfg)
            live = (lane % cfg.PADDED_K < cfg.K) & (lanes.c < num.C)
            if ptr.rows is None:
                store(ptr[PLACE], lanes.c, total, live)
            else:
                # Other programs hold other samples. An atomic add would round in a different
                # order on every run, so each writes a row, and `add_rows` adds them.
                store(ptr.rows, (WHICH * num.rows + lanes.row) * num.C + lanes.c, total, live)


@triton.jit
def store_gradients(
    gradients: Tiles, ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr
) -> None:
    """The parameters' gradients, as the pass's `combine` returned them."""
    for i in tl.static_range(len(gradients)):
        store_parameter_gradient(i, gradients[i], ptr, num, lanes, cfg)


@triton.jit
def partial_pointers(
    ptr: Pointers, num: Numbers, row: Tile, part: Tile, column: Tile, cfg: tl.constexpr
) -> Tile:
    """Where the first of a part's sums lies. The others follow, a row's width apart."""
    return ptr.partials + ((row * num.parts + part) * cfg.cost.sums * num.width + column)


@triton.jit
def store_partials(
    sums: Tiles, ptr: Pointers, num: Numbers, lanes: Lanes, part: Tile, cfg: tl.constexpr
) -> None:
    pointers = partial_pointers(ptr, num, lanes.row, part, lanes.column, cfg)
    for i in tl.static_range(len(sums)):
        tl.store(pointers + i * num.width, sums[i], lanes.live)


@triton.jit
def find_parts(num: Numbers, lanes: Lanes, first: Tile, cfg: tl.constexpr) -> Tiles:
    """One load of parts, from number `first` on, along axis 2, and the columns that hold them.

    In a folded input, each of a channel's columns counts as a part of its own.
    """
    part = first + along(POSITIONS, cfg.combine.S, cfg)
    if cfg.folded is None:
        return part, lanes.c
    else:
        return part // num.fold, column_of(lanes.c, part % num.fold, num, cfg)


@triton.jit
def load_partials(
    ptr: Pointers, num: Numbers, lanes: Lanes, first: Tile, cfg: tl.constexpr
) -> Tiles:
    """The sums of the parts that `find_parts` gives."""
    part, column = find_parts(num, lanes, first, cfg)
    pointers = partial_pointers(ptr, num, lanes.row, part, column, cfg)
    SUMS: tl.constexpr = cfg.cost.sums
    sums = ()
    for i in tl.static_range(SUMS):
        sums += (tl.load(pointers + i * num.width, lanes.live & (part < num.parts), 0.0),)
    return sums


@triton.jit
def add_parts(ptr: Pointers, num: Numbers, lanes: Lanes, cfg: tl.constexpr) -> Tiles:
    """Each channel's sums, added over all its parts in a fixed order."""
    sums = load_partials(ptr, num, lanes, 0, cfg)
    for first in range(cfg.combine.S, num.parts * num.fold, cfg.combine.S):
        sums = add(sums, load_partials(ptr, num, lanes, first, cfg))
    return [tl.sum(value, 2, keep_dims=True) for value in sums]


@triton.jit
def add(left: Tiles, right: Tiles) -> Tiles:
    totals = ()
    for i in tl.static_range(len(left)):
        totals += (left[i] + right[i],)
    return totals
