"""The constants that were measured, on an H100. A triple is for 1, 2 and 3 tensors read."""

from typing import NamedTuple

KIB, MIB = 2**10, 2**20


class Tuning(NamedTuple):
    # Every schedule
    small_bytes: int = 4 * MIB  # an input that takes longer to launch than to move
    thread_bytes: int = 64  # of one tensor's tile, in one thread; more would spill registers
    scalar_elements: int = 16  # the same, if each element needs an offset and a mask of its own
    most_warps: int = 16  # AMD's warps are 64 threads, and a program may have 1,024
    pipeline_bytes: int = 64 * KIB  # of shared memory for tiles in flight; more gains nothing
    few_channels: int = 4  # in a channels-last load: half of eight's sums to share between threads
    short_plane: int = 256  # positions; up to here, sums that cross threads cost more than loads
    fewest_folded_rows: int = 64  # each column has sums of its own, which must be small beside it
    least_tile: int = 1024  # elements; a smaller tile is no faster, and is one more to compile

    # Whole, contiguous
    little_set_bytes: int = 64 * KIB  # one program is done before several could meet
    cached_set_bytes: tuple[int, ...] = (128 * KIB, 96 * KIB, 128 * KIB)  # all in L2 at once
    largest_set_bytes: int = 256 * KIB  # if the input fits in L2, or lag could not take it
    widest_scalar_group: int = 128  # more channels leave a tile too few positions to fill a sector
    four_warp_set_bytes: int = 16 * KIB  # more warps only wait for each other's sums
    light_registers: int = 64  # so that 32 warps share a multiprocessor's 65,536

    # Whole, channels-last
    row_bytes: int = 64  # read at each position: two sectors
    little_block_bytes: int = 8 * KIB  # as `little_set_bytes`; four times this in a small input
    longest_plane: int = 1024  # positions; a quarter of this if groups are padded
    tiny_plane: int = 4  # positions; a set's own values then take as long to move as its elements

    # Rows
    row_elements: tuple[int, ...] = (32, 32, 16)  # in a thread, beside its weights and their sums
    row_warps_per_sm: tuple[int, ...] = (16, 8, 8)  # as many as have registers
    narrow_row: int = 256  # elements; up to here a tile has many rows, and is not read ahead
    longest_row: int = 8192  # elements of a contiguous group that is taken as one

    # Pair
    pair_bytes: int = 8 * MIB  # of input; from here on, split's larger tiles repay its launch
    pair_programs_per_sm: int = 2  # fewer than split's, since each merges all the parts of its sets
    pair_sums: int = 4096  # lanes times parts, which every program merges

    # Lag
    lag_tile_factor: tuple[int, ...] = (4, 2, 2)  # over a looping kernel's tile
    lag_registers: int = 168  # so that 12 warps share a multiprocessor
    masked_registers: int = 128  # 16 warps, since a mask is one more load to wait for
    widest_lag_group: int = 512  # channels; the combine must fit beside the tile
    slab_share: float = 0.36  # of L2: the largest slab that survives until it is applied
    margin_share: float = 0.28  # of L2: the distance from a combine to its applies
    least_lag_share: float = 0.6  # of L2: a smaller input is read once by split too

    # Split
    programs_per_sm: int = 8  # summing: enough to keep the memory busy, and few parts to combine
    split_row_bytes: tuple[int, ...] = (128, 256, 128)  # read at each channels-last position
    partials_share: float = 0.04  # of a large input: the most that its parts' sums may take
    longest_job: int = 512  # tiles; rounding error grows with the length of a running sum
