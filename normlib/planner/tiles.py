"""How large a tile may be, in any schedule."""

from normlib.core.geometry import Tiling, cdiv, ceil_pow2
from normlib.planner.problem import Device, Problem


def fit(extent: int, room: int) -> int:
    """A power of two that covers ``extent``, or as much of it as there is room for."""
    return min(ceil_pow2(extent), 1 << max(room, 1).bit_length() - 1)


def snug(extent: int, long: int, short: int) -> int:
    """The long block, unless the blocks would then be more than a quarter empty."""
    block = fit(extent, long)
    return block if 3 * cdiv(extent, block) * block <= 4 * extent else fit(extent, short)


def count_tiles(p: Problem, t: Tiling) -> int:
    """Tiles that cover one block of channels."""
    return (cdiv(p.N, t.N) if p.pooled else 1) * cdiv(p.S, t.S)


def per_warp(p: Problem, device: Device, lean: bool = False) -> int:
    """Elements of a tile that a warp can hold, with their offsets, and not spill registers.

    ``lean`` is for kernels that also keep sums or coefficients for many channels in each thread.
    """
    per_thread = device.tuning.thread_bytes // p.itemsize
    if p.vector == 1:
        per_thread = min(per_thread, device.tuning.scalar_elements)
    if p.cost.heavy and (lean or p.vector == 1 or p.extra):
        per_thread //= 2
    return per_thread * device.warp


def exchange_bytes(p: Problem, t: Tiling) -> int:
    """The most shared memory for threads to exchange values: a tile, in the arithmetic's type."""
    return t.elements * max(p.itemsize, 4) + 1024  # and the warps' sums


def looping(p: Problem, device: Device, t: Tiling, job_tiles: int) -> Tiling:
    """A tile for jobs of that length, with no more tiles in flight than shared memory holds."""
    room = min(device.tuning.pipeline_bytes, max(device.shared_bytes - exchange_bytes(p, t), 0))
    buffers = room // (t.elements * p.read_bytes) if p.wide_loads and job_tiles > 1 else 0
    return t._replace(stages=min(t.stages, 1 + buffers), single=job_tiles == 1)
