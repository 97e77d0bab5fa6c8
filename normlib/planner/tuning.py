"""The measured constants that are worth measuring again on another GPU. These are an H100's.

``python -m normlib.bench tune`` tries each a step up and a step down, and users store the result
by these names. So a name keeps its meaning, and a name that is removed goes into `RETIRED`.
Hardware facts and fixed thresholds are constants in the file of the rule that they serve.

A triple has a value each for a pass that reads one, two and three large tensors.
"""

from typing import NamedTuple

KIB, MIB = 2**10, 2**20


class Tuning(NamedTuple):
    # EVERY SCHEDULE
    # An input under this size is *small*: launching its kernels takes longer than moving it.
    small_bytes: int = 4 * MIB
    # One thread holds this much of each tensor's tile. More would spill registers.
    thread_bytes: int = 64
    # One thread holds at most this many elements if each needs its own offset and mask.
    scalar_elements: int = 16
    # The most warps in a program. It may have 1,024 threads, and AMD's warps have 64 each.
    most_warps: int = 16
    # The shared memory for tiles that a loop loads ahead. More gains nothing.
    pipeline_bytes: int = 64 * KIB
    # The channels in a shortened channels-last vector. A thread has sums for each channel that it
    # loads, so it then has half as many to add with other threads' as with a vector of eight.
    few_channels: int = 4
    # In a plane of up to this many positions, adding sums across threads costs more than loading.
    short_plane: int = 256
    # Batch norm reads an unaligned plane through windows only if it has more positions than this.
    short_batch_plane: int = 128
    # A folded input keeps at least this many positions. Each column writes sums of its own, and
    # those must be small beside the elements that they sum.
    fewest_folded_rows: int = 64
    # The elements of the smallest tile. A smaller one is no faster, and is one more to compile.
    least_tile: int = 1024

    # WHOLE, CONTIGUOUS
    # One program finishes a set of this size before several could have merged their sums.
    little_set_bytes: int = 64 * KIB
    # Sets of up to this size stay in L2 between their two reads, with all programs running.
    cached_set_bytes: tuple[int, ...] = (128 * KIB, 96 * KIB, 128 * KIB)
    # The limit on a set instead, if the whole input fits in L2 or lag would refuse it.
    largest_set_bytes: int = 256 * KIB
    # Whole keeps the GPU busy enough if it has a set for every so many multiprocessors.
    sms_per_set: int = 3
    # A group of more channels leaves a tile too few positions to fill a sector with narrow loads.
    widest_scalar_group: int = 128
    # Programs share such a group if one program would take more tiles than this. With fewer tiles,
    # sharing made the forward slower.
    most_sliver_tiles: int = 8
    # A set of up to this size gets four warps. More would only wait for each other's sums.
    four_warp_set_bytes: int = 16 * KIB
    # A light kernel's limit for each thread, so that 32 warps share a multiprocessor's 65,536.
    light_registers: int = 64

    # WHOLE, CHANNELS-LAST
    # A tile reads this much at each position: two sectors. Other schedules start from it too.
    row_bytes: int = 64
    # One program finishes a block of this size before several could have merged their sums.
    little_block_bytes: int = 8 * KIB
    # One program takes a larger block only if its planes have at most this many positions.
    longest_plane: int = 1024
    # And only if there is a block for every so many multiprocessors.
    sms_per_block: int = 2
    # With so few positions, a set's statistics and parameters take as long to move as its elements.
    tiny_plane: int = 4

    # ROWS
    # The elements of a row that one thread holds, beside their weights and their subtotals.
    row_elements: tuple[int, ...] = (32, 32, 16)
    # The warps that a multiprocessor has registers for.
    row_warps_per_sm: tuple[int, ...] = (16, 8, 8)
    # A tile holds many rows of up to this many elements, and the next tile is not loaded ahead.
    narrow_row: int = 256
    # The tiles of wider rows that a program has in flight.
    row_stages: int = 3
    # The most elements in a contiguous group that is treated as a row.
    longest_row: int = 8192
    # The widest row for which one program has room for the weights and for two subtotals.
    widest_held_row: int = 8192
    # A wider row is cut into pieces of this many elements.
    row_piece: int = 512

    # PARKED
    # The most that a pass reads, as a share of L2. What is not parked must stay there.
    parked_share: float = 1.0
    # A tile's size in each tensor that it reads, or in all together if the input is tiny.
    parked_tile_bytes: int = 8 * KIB

    # PAIR
    # From this size of input on, split's larger tiles repay its third launch.
    pair_bytes: int = 8 * MIB
    # Fewer programs than split has, since each of them merges all the parts of its sets.
    pair_programs_per_sm: int = 2
    # The most that one program merges, as lanes times parts.
    pair_sums: int = 4096
    # The tiles that a program has in flight.
    pair_stages: int = 3

    # LAG
    # Its tile is this many times that of a kernel which loops over tiles.
    lag_tile_factor: tuple[int, ...] = (4, 2, 2)
    # The forward's limit for each thread, so that 12 warps share a multiprocessor.
    lag_registers: int = 168
    # The limit with a mask, which lets 16 warps share one: the mask is one more load to wait for.
    masked_registers: int = 128
    # The most channels in a group. A program needs registers for its combine as well as its tile.
    widest_lag_group: int = 512
    # The largest slab, as a share of L2, that is still cached when it is applied.
    slab_share: float = 0.36
    # The data read between a slab's combine and its applies, as a share of L2.
    margin_share: float = 0.28
    # That distance is this many times longer if all the inputs fit in L2, and so cannot leave it.
    cached_margin_factor: float = 1.4
    # Inputs under this share of L2 stay cached between split's launches, so lag would save no read.
    least_lag_share: float = 0.6
    # A channels-last input needs this many slabs, so that work on the others hides one's combine.
    fewest_lag_slabs: int = 4

    # SPLIT
    # The programs that sum: enough to keep the memory busy, yet leaving few parts to merge.
    programs_per_sm: int = 8
    # The tiles that each of them has in flight.
    split_stages: tuple[int, ...] = (4, 3, 3)
    # A channels-last tile reads this much at each position of a large input.
    split_row_bytes: tuple[int, ...] = (128, 256, 128)
    # The parts' sums take at most this share of a large input's size.
    partials_share: float = 0.04
    # The most tiles in a job. Rounding error grows with the length of a running sum.
    longest_job: int = 512


# The hardware and the accuracy set these. The tuner must not trade them for speed.
LIMITS = ("most_warps", "longest_job")

# Names that an earlier release had. A stored file may hold them, and they are ignored.
RETIRED: tuple[str, ...] = ()


def counts_registers(name: str) -> bool:
    return name.endswith("registers")


def counts_stages(name: str) -> bool:
    return name.endswith("stages")


def needs_power_of_two(name: str, shipped: float) -> bool:
    """Tiles are made from the constants that are shipped as powers of two, so those stay such."""
    is_a_size = not (counts_registers(name) or counts_stages(name))
    return is_a_size and isinstance(shipped, int) and shipped.bit_count() == 1
