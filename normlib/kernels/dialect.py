"""The few operations that Triton and Gluon spell differently, so that a pass can run in either.

Triton decides for itself which thread holds which element of a new tile. Gluon must be told.
"""

import triton
import triton.language as tl

from normlib.kernels.arguments import Tile

CHANNELS, POSITIONS = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def along(AXIS: tl.constexpr, LENGTH: tl.constexpr, cfg: tl.constexpr) -> Tile:
    """0 to LENGTH - 1, along a tile's CHANNELS or its POSITIONS."""
    if cfg.gluon is not None:
        return cfg.gluon.along(AXIS, LENGTH, cfg)
    elif AXIS == CHANNELS:
        return tl.arange(0, LENGTH)[None, :, None]
    else:
        return tl.arange(0, LENGTH)[None, None, :]


@triton.jit
def filled(SHAPE: tl.constexpr, value: Tile, DTYPE: tl.constexpr, cfg: tl.constexpr) -> Tile:
    if cfg.gluon is not None:
        return cfg.gluon.filled(SHAPE, value, DTYPE, cfg)
    else:
        return tl.full(SHAPE, value, DTYPE)


@triton.jit
def zeros_like(tile: Tile, cfg: tl.constexpr) -> Tile:
    return filled(tile.shape, 0, tile.dtype, cfg)


@triton.jit
def laid_out(tile: Tile, cfg: tl.constexpr) -> Tile:
    """A tile that has been reshaped, held by the threads like any other again."""
    return tile if cfg.gluon is None else cfg.gluon.laid_out(tile, cfg)


@triton.jit
def bit_numbers(BITS: tl.constexpr, cfg: tl.constexpr) -> Tile:
    """0 to BITS - 1 along the third of four axes: samples, bytes, bits and positions."""
    if cfg.gluon is not None:
        return cfg.gluon.bit_numbers(BITS)
    else:
        return tl.arange(0, BITS)[None, None, :, None]
