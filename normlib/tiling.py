"""The shape of a tile for each kind of kernel. The constants were measured on an H100."""

from typing import NamedTuple

from normlib.problem import Device, Problem

MOST_WARPS = 16
# The most registers for a thread, if that many warps are to share a multiprocessor's 65,536.
REGISTERS_FOR_32_WARPS, REGISTERS_FOR_12_WARPS = 64, 168
# In one load of a channels-last row. With four channels and not eight, a thread has half as many
# sums to share with the others.
FEW_CHANNELS = 4


class Tiling(NamedTuple):
    """A tile's shape, and how a program works through its tiles."""

    block_n: int
    block_c: int
    block_s: int
    job_tiles: int  # tiles in a job
    warps: int
    stages: int  # tiles in flight
    vector: int = 8  # the most elements in one load
    registers: int | None = None  # the most for one thread

    @property
    def elements(self) -> int:
        return self.block_n * self.block_c * self.block_s


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def fit(extent: int, room: int) -> int:
    """A power of two that covers ``extent``, or as much of it as there is room for."""
    return min(ceil_pow2(extent), 1 << max(room, 1).bit_length() - 1)


def count_tiles(p: Problem, t: Tiling) -> int:
    """Tiles that cover one block of channels."""
    return (cdiv(p.N, t.block_n) if p.pooled else 1) * cdiv(p.S, t.block_s)


def per_warp(p: Problem, device: Device, lean: bool = False) -> int:
    """Elements of a tile that a warp can hold, with their offsets, and not spill registers.

    ``lean`` is for kernels that also keep sums or coefficients for many channels in each thread.
    """
    per_thread = 64 // p.itemsize
    if p.vector == 1:  # every element then has an offset and a mask of its own
        per_thread = min(per_thread, 16)
    if p.name == "double_backward" and (lean or p.vector == 1):
        per_thread //= 2
    return per_thread * device.warp


def in_flight(p: Problem, stages: int) -> int:
    """Only loads of 8 bytes or more gain from being started a few tiles ahead."""
    return stages if p.vector * p.itemsize >= 8 else 1


def whole_contiguous(p: Problem, device: Device) -> Tiling:
    """Whole sets: in one tile if they fit, and otherwise in a loop."""
    warp, lean = per_warp(p, device), per_warp(p, device, lean=True)
    small_tile = 32 * device.warp
    plane = ceil_pow2(p.S)
    block_c = fit(p.C, 128 // plane) if p.pooled else ceil_pow2(p.K)
    rows = ceil_pow2(p.N) if p.pooled else 1
    padded = rows * block_c * plane

    piece = min(max(plane // 4, 4), 32) if p.vector == 1 else 64
    if p.vector * p.itemsize < 16 and 2 * piece <= plane <= 256 and not (p.pooled or p.is_small):
        # In one tile a thread would hold a little of many channels, and every sum would cross
        # threads. In a loop over pieces of the plane, most sums stay within a thread.
        t = Tiling(1, block_c, fit(piece, 4 * warp // block_c), 1, 4, 1)
        return pack_sets(p, t, small_tile * (1 if p.vector == 1 else 2))
    full = p.K == 1 and not p.pooled and p.vector == p.widest_vector > 1 and 4 * p.S > 3 * plane
    if padded <= (MOST_WARPS if full else 8 if p.K == 1 else 4) * lean:
        t = Tiling(rows, block_c, plane, 1, max(4, padded // lean), 1)
        return t if p.pooled else pack_sets(p, t, small_tile)

    # Light kernels fit in 64 registers a thread, and the compiler does not aim for that by itself.
    light = p.vector > 1 and not (p.pooled or p.gated or p.mixed or p.name == "double_backward")
    warps, stages = loop_over_sets(p, device, light)
    if light:  # or a wide group would leave a tile only a few positions
        warps = max(warps, fit(MOST_WARPS, block_c * min(plane, 4 * device.warp) // warp))
    block_s = fit(p.S, warps * warp // block_c)
    if p.pooled:  # one load for each thread along a plane, and the rest down the batch
        block_s = min(block_s, max(warps * device.warp * p.vector, warps * warp // rows))
    block_n = fit(rows, warps * warp // (block_c * block_s))
    registers = REGISTERS_FOR_32_WARPS if light and warps > 4 and block_c <= 64 else None
    return Tiling(block_n, block_c, block_s, 1, warps, in_flight(p, stages), registers=registers)


def loop_over_sets(p: Problem, device: Device, light: bool) -> tuple[int, int]:
    """Warps and stages. Larger programs are fewer at once, so more of each set stays cached."""
    many = p.sets >= device.sms
    if p.set_bytes <= 2**14 or p.set_bytes <= 2**15 and many:
        return 4, 1
    if p.pooled:
        return 8, 1
    if p.name == "forward" and many and not light:
        return 8, 5
    if p.name == "forward" and many and p.set_bytes <= 2**16:
        return 8, 1
    return MOST_WARPS, 1


def whole_channels_last(p: Problem, device: Device) -> Tiling:
    """Whole groups, enough of them side by side to read 64 bytes of each position."""
    block_c = ceil_pow2(p.K) * fit(p.C // p.K, ceil_pow2(cdiv(64, p.K * p.itemsize)))
    warp = per_warp(p, device, lean=True)
    if p.S <= 4 and p.name != "forward" and not p.is_small:
        # Each program writes a row of dgamma. With many samples in a tile, the rows are few.
        t = Tiling(1, block_c, ceil_pow2(p.S), 1, fit(8, block_c * ceil_pow2(p.S) // 128), 1)
        return t._replace(block_n=fit(p.samples, t.warps * warp // t.elements))
    ragged = p.K > 2 and p.K % FEW_CHANNELS != 0
    if ragged and 4 < p.S <= (128 if p.itemsize == 2 else 16) and not p.is_small:
        # Groups start anywhere, so loads are narrow. A wide, short tile keeps sums within threads.
        warps, block_s = (1, 4) if p.S <= 64 else (4, 8)
        t = Tiling(1, block_c, block_s, 1, max(warps, fit(8, block_c // 256)), 1)
        return pack_sets(p, t, 4 * device.warp * block_s)._replace(block_n=1)

    vector = 8
    if p.S <= 4:
        warps, stages, warp = 4, 1, min(warp, 16 * device.warp)
    elif p.S > 16 and p.vector >= FEW_CHANNELS:
        # Sums across warps are slow, so a tile gets no more warps than it takes to hold it.
        warps = 1 if p.S <= 32 else 2 if p.S <= 64 else 4 if p.S <= 256 else 8
        stages, vector, warp = 1, FEW_CHANNELS, per_warp(p, device, lean=block_c * p.itemsize > 64)
    elif p.S <= 256:
        warps, stages = 1, 3
    else:
        warps, stages, warp = 4, 5, min(warp, 16 * device.warp)
    warps = max(warps, min(block_c * fit(p.S, 32 if p.K > 1 else 1) // warp, 8))
    block_s = fit(p.S, warps * warp // block_c)
    t = Tiling(1, block_c, block_s, 1, warps, in_flight(p, stages), vector)
    return pack_sets(p, t, warps * warp)


def pack_sets(p: Problem, t: Tiling, elements: int) -> Tiling:
    """Fill a tile with more sets: those next to it in memory, and then other samples'."""
    room = elements // t.elements
    # With the whole batch in one tile, dgamma needs no second launch.
    block_n = ceil_pow2(p.samples) if p.is_small and p.samples <= room else 1
    across = fit(cdiv(p.C // p.K * ceil_pow2(p.K), t.block_c), room // block_n)
    return t._replace(block_n=fit(p.samples, room // across), block_c=t.block_c * across)


def shared(p: Problem, elements: int, warps: int, stages: int) -> Tiling:
    """A tile for programs that share a set. It need not hold whole groups."""
    stages = in_flight(p, stages)
    if p.channels_last:
        wide = p.name == "backward" and p.width * p.itemsize % 256 == 0 and p.bytes > 2**24
        block_c = snug(p.width, (256 if wide else 128) // p.itemsize, 64 // p.itemsize)
        return Tiling(1, block_c, fit(p.S, elements // block_c), 1, warps, stages)
    short_only = p.vector == 1 and p.S < 4 * elements  # which makes for fewer kernels
    block_s = snug(p.S, elements // 4 if short_only else elements, elements // 4)
    if p.vector == 1 and p.S <= 256 and not p.pooled:  # as in `whole_contiguous`
        block_s = min(block_s, 32)
    room = elements // block_s
    block_n = fit(p.N, room // fit(p.C, 64 // block_s)) if p.pooled else 1
    return Tiling(block_n, fit(p.C, room // block_n), block_s, 1, warps, stages)


def lagged(p: Problem, device: Device) -> Tiling:
    """One large tile for four warps: it spreads a program's fixed costs over many elements."""
    elements = 4 * per_warp(p, device, lean=p.channels_last)
    if p.vector * p.itemsize >= 8:
        elements *= (4 if p.name == "forward" else 2) // (2 if p.gated else 1)
    block_n, block_c = 1, 1
    if p.channels_last:
        block_c = snug(p.width, 128 // p.itemsize, 64 // p.itemsize)
    elif p.pooled:  # short runs from many samples, so that few lanes are masked
        block_n = snug(p.N, elements // (8 * device.warp), elements // (32 * device.warp))
        block_c = fit(p.C, elements // (block_n * ceil_pow2(p.S)))
    elif 8 * (-p.S % elements) > p.S:  # a plane would leave much of its last tile empty
        block_c = fit(p.C, max(4, elements // ceil_pow2(p.S)))
    if p.name == "double_backward" and block_c > 1 and not p.channels_last:
        elements //= 2  # each channel's sums and coefficients need registers too
    block_s = fit(p.S, elements // (block_n * block_c))
    vector = FEW_CHANNELS if p.channels_last else 8
    registers = REGISTERS_FOR_12_WARPS if p.name == "forward" and not p.gated else None
    return Tiling(block_n, block_c, block_s, 1, 4, 1, vector, registers)


def snug(extent: int, long: int, short: int) -> int:
    """The long block, unless too much of the last one would be empty."""
    block = fit(extent, long)
    return block if 3 * cdiv(extent, block) * block <= 4 * extent else fit(extent, short)
