"""What the passes' helpers do in Gluon, where a kernel must say which thread holds which element.

A tile is laid out in one of two ways. A tile of the input gives each thread a vector of
neighbouring channels, for wide loads. A tile of sums gives each warp channels of its own.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from normlib.kernels.arguments import Tile

WARP = 32  # threads. This schedule is for NVIDIA's GPUs only


@gluon.constexpr_function
def by_vector(lanes: int, vector: int, warps: int) -> Any:
    """A warp's threads go along the lanes, a vector each. The warps take different positions."""
    threads = lanes // vector
    return gl.BlockedLayout([1, vector, 1], [1, threads, WARP // threads], [1, 1, warps], [1, 2, 0])


@gluon.constexpr_function
def by_channel(lanes: int, warps: int) -> Any:
    """The warps take different lanes, so each can add up its channels without the others."""
    threads = min(lanes // warps, WARP)
    return gl.BlockedLayout([1, 1, 1], [1, threads, WARP // threads], [1, warps, 1], [1, 2, 0])


@gluon.constexpr_function
def layout_of(cfg: Any) -> Any:
    if cfg.combines:
        return by_channel(cfg.combine.C, cfg.tile.warps)
    return by_vector(cfg.tile.C, cfg.tile.vector, cfg.tile.warps)


@gluon.jit
def numbered(AXIS: tl.constexpr, LENGTH: tl.constexpr, LAYOUT: tl.constexpr) -> Tile:
    """0 to LENGTH - 1, along axis 1 or 2 of a tile that has this layout."""
    OTHER: tl.constexpr = 3 - AXIS
    line = gl.arange(0, LENGTH, gl.SliceLayout(0, gl.SliceLayout(OTHER, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(line, 0), OTHER)


@gluon.jit
def along(AXIS: tl.constexpr, LENGTH: tl.constexpr, cfg: tl.constexpr) -> Tile:
    return numbered(AXIS, LENGTH, layout_of(cfg))


@gluon.jit
def filled(SHAPE: tl.constexpr, value: Tile, DTYPE: tl.constexpr, cfg: tl.constexpr) -> Tile:
    return gl.full(SHAPE, value, DTYPE, layout_of(cfg))


@gluon.jit
def laid_out(tile: Tile, cfg: tl.constexpr) -> Tile:
    return gl.convert_layout(tile, layout_of(cfg))


@gluon.jit
def per_channel(tile: Tile, cfg: tl.constexpr) -> Tile:
    """Add within each warp, and then give each channel's subtotals to one warp to add.

    `tl.sum` alone would cross the warps with a vector to a thread. In Triton 3.6 those threads
    then all use the same few banks of shared memory.
    """
    C: tl.constexpr = cfg.tile.C
    WARPS: tl.constexpr = cfg.tile.warps
    IN_A_WARP: tl.constexpr = cfg.tile.S // (cfg.ROUNDS * WARPS)
    ROUNDS: tl.constexpr = tile.shape[2] // (WARPS * IN_A_WARP)
    each_warp = tl.sum(tl.sum(tl.reshape(tile, (1, C, ROUNDS, WARPS, IN_A_WARP)), 2), 3)
    each_warp = gl.convert_layout(each_warp, by_channel(C, WARPS))
    return laid_out(tl.sum(each_warp, 2, keep_dims=True), cfg)


@gluon.jit
def bit_numbers(BITS: tl.constexpr) -> Tile:
    """0 to BITS - 1 along the third of four axes, laid out like whatever they are used with."""
    return gl.arange(0, BITS, gl.AutoLayout())[None, None, :, None]
