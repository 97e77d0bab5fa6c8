"""What the planner knows: the sizes of one pass, and those of the device."""

import math
from typing import NamedTuple

from normlib.core.geometry import ceil_pow2
from normlib.core.operands import COSTS, Cost
from normlib.planner.tuning import KIB, MIB, Tuning

VECTOR_BYTES = 16  # the widest load that a thread can make
WIDE_LOAD_BYTES = 8  # only loads of at least this size gain from being started a few tiles ahead
SECTOR_BYTES = 32  # the least that the GPU fetches from memory
HALF_BYTES = 2  # the itemsize of float16 and bfloat16
DOUBLE_BYTES = 8  # the itemsize of float64, whose arithmetic takes two registers for each value
MOST_READS = 3  # the measured constants treat a pass that reads more tensors like one with three
# Batch norm's longer planes get 8-byte loads in an input this many times smaller than other norms
# need. Without those loads it would read them through windows, which is slower.
BATCH_NORM_HEAD_START = 8


class Device(NamedTuple):
    sms: int  # streaming multiprocessors
    l2_bytes: int
    shared_bytes: int  # the most shared memory for one program
    early_launch: bool = False  # whether a kernel can be started while the one before it ends
    tanh: bool = False  # whether it has an instruction for tanh
    parks: bool = False  # whether it can run the parked schedule: NVIDIA's GPUs, with Gluon
    most_warps: int = 2**36  # in one launch; the default is more than any launch has
    warp: int = 32  # threads in a warp. The interpreter claims more, to run fewer, larger programs
    tuning: Tuning = Tuning()


H100 = Device(132, 50 * MIB, 227 * KIB, early_launch=True, tanh=True, parks=True)


class Problem(NamedTuple):
    """One pass over an input seen as N samples, C channels and S positions."""

    cost: Cost
    N: int
    C: int
    S: int
    K: int  # channels in a group
    pooled: bool  # whether a set spans the batch, as in batch norm
    channels_last: bool
    itemsize: int  # of x
    out_itemsize: int  # of y and dy
    small: bool  # whether launching takes longer than moving the data
    vector: int  # elements that one load can fetch
    widest_vector: int  # elements that one load could fetch if the sizes allowed it
    gated: bool = False  # whether a curved activation adds much arithmetic for each element
    extra: tuple[int, ...] = ()  # the itemsizes of the tensors that a residual adds to those read
    masked: bool = False
    reads_signs: bool = False  # whether it reads a bit for each element too
    per_sample: bool = False  # whether gamma and beta are (N, C)
    sums: bool = True  # false if statistics are frozen, and no parameter's gradient is wanted
    applies: bool = True  # false if only parameters' gradients are wanted
    adds_samples: bool = False  # whether the samples' dgamma or dbeta must be added up
    wanted_gradients: int = 2  # of the parameters
    centered: bool = True  # false in RMS norm, which has about half the arithmetic
    exchanges: bool = False  # whether other GPUs' means are merged in before applying
    fold: int = 1  # columns that each channel has: see `views.folded`
    folded: str | None = None  # what lies side by side: whole "planes", or positions ("rows")
    window: int = 0  # if planes are read through aligned windows, the elements of a vector

    @property
    def width(self) -> int:
        """Columns at each position of a channels-last input."""
        return self.C * self.fold

    @property
    def folds_planes(self) -> bool:
        """Whether a channel's columns are the positions of its plane, and so are neighbours."""
        return self.folded == "planes"

    @property
    def folds_positions(self) -> bool:
        """Whether several positions count as one, so that a channel's columns lie C apart."""
        return self.folded == "rows"

    @property
    def groups(self) -> int:
        return self.C // self.K

    @property
    def group_lanes(self) -> int:
        """Lanes that a group takes in a tile of whole groups, which pads it to a power of two."""
        return ceil_pow2(self.K)

    @property
    def padded(self) -> bool:
        """Whether some of a group's lanes are empty."""
        return self.K != self.group_lanes

    @property
    def samples(self) -> int:
        """Samples that have statistics of their own."""
        return 1 if self.pooled else self.N

    @property
    def sets(self) -> int:
        return self.samples * self.groups

    @property
    def elements(self) -> int:
        return self.N * self.width * self.S

    @property
    def bytes(self) -> int:
        return self.elements * self.itemsize

    @property
    def set_bytes(self) -> int:
        return self.bytes // self.sets

    @property
    def reads(self) -> int:
        """Large tensors that the pass reads. It picks a value from a triple in `Tuning`."""
        return min(self.cost.reads + len(self.extra), MOST_READS)

    @property
    def read_bytes(self) -> int:
        """Bytes read for each element of x, from all tensors. Only dy may differ in type from x."""
        reads = self.cost.reads
        own = self.itemsize if reads == 1 else (reads - 1) * self.itemsize + self.out_itemsize
        return own + sum(self.extra)

    @property
    def wide_loads(self) -> bool:
        return self.vector * self.itemsize >= WIDE_LOAD_BYTES

    @property
    def widest_loads(self) -> bool:
        return self.vector * self.itemsize >= VECTOR_BYTES

    @property
    def total_read_bytes(self) -> int:
        return self.elements * self.read_bytes


def describe(
    name: str,
    shape: tuple[int, ...],
    K: int,
    pooled: bool,
    channels_last: bool,
    itemsize: int,
    aligned: bool = True,
    device: Device = H100,
) -> Problem:
    """The simplest (N, C, S) that has the same memory and the same sets as ``shape``."""
    N, C, S = shape[0], shape[1], math.prod(shape[2:])
    channels_last = (channels_last or S == 1) and C > 1
    if pooled and (channels_last or C == 1):
        N, S = 1, N * S
    size = N * C * S * itemsize
    small = size < device.tuning.small_bytes
    widest = VECTOR_BYTES // itemsize if aligned else 1
    vector = math.gcd(C if channels_last else S, widest)
    if not channels_last and vector * itemsize < narrowest_plane_load(size, S, pooled, device):
        vector = 1
    sizes = N, C, S, K, pooled, channels_last, itemsize, itemsize
    return Problem(COSTS[name], *sizes, small=small, vector=vector, widest_vector=widest)


def narrowest_plane_load(size: int, S: int, pooled: bool, device: Device) -> int:
    """The fewest bytes in a vector along a contiguous plane. Below that, elements load singly.

    Each width of vector is another kernel to compile, and S changes with every size of image. So
    8-byte vectors are only for an input that is large enough to gain by them.
    """
    large_enough = device.tuning.small_bytes
    if pooled and S > device.tuning.short_batch_plane:
        large_enough //= BATCH_NORM_HEAD_START
    return WIDE_LOAD_BYTES if size >= large_enough else VECTOR_BYTES
