"""What the planner knows: one pass's sizes, and the device's."""

import math
from typing import NamedTuple

INPUTS = {"forward": 1, "backward": 2, "double_backward": 3}
SMALL_BYTES = 2**22
FEWEST_FOLDED_ROWS = 64  # each column has sums of its own, which must be small beside it


class Device(NamedTuple):
    sms: int  # streaming multiprocessors
    l2_bytes: int
    early_launch: bool  # whether a kernel can be started while the one before it ends
    warp: int = 32  # threads; the interpreter pretends to more, to run fewer and larger programs


H100 = Device(sms=132, l2_bytes=50 * 2**20, early_launch=True)


class Problem(NamedTuple):
    """One pass over an input seen as (N, C, S)."""

    name: str
    N: int
    C: int
    S: int
    K: int
    pooled: bool
    channels_last: bool
    itemsize: int
    vector: int  # elements that one load can fetch
    widest_vector: int  # the same, if only the rows had a better length
    gated: bool  # whether silu or gelu adds much arithmetic for each element
    mixed: bool  # whether y and dy have another dtype than x
    fold: int = 1  # columns that each channel has in a row of memory
    folded: str | None = None  # what such a row is made of: whole "planes", or shorter "rows"

    @property
    def width(self) -> int:
        """Columns in a row of a channels-last input."""
        return self.C * self.fold

    @property
    def samples(self) -> int:
        """Samples that have statistics of their own."""
        return 1 if self.pooled else self.N

    @property
    def sets(self) -> int:
        return self.samples * (self.C // self.K)

    @property
    def channel_size(self) -> int:
        """Elements that one channel gives its set."""
        return (self.N if self.pooled else 1) * self.S * self.fold

    @property
    def set_bytes(self) -> int:
        return self.K * self.channel_size * self.itemsize

    @property
    def bytes(self) -> int:
        return self.sets * self.set_bytes

    @property
    def is_small(self) -> bool:
        """Whether launching takes longer than moving the data."""
        return self.bytes < SMALL_BYTES

    @property
    def read_bytes(self) -> int:
        """Bytes read for each element of the input."""
        return INPUTS[self.name] * self.itemsize

    @property
    def all_input_bytes(self) -> int:
        """Of every large tensor that the pass reads."""
        return INPUTS[self.name] * self.bytes


def describe(
    name: str,
    shape: tuple[int, ...],
    K: int,
    pooled: bool,
    channels_last: bool,
    itemsize: int,
    aligned: bool = True,
    gated: bool = False,
    mixed: bool = False,
) -> Problem:
    """The simplest (N, C, S) that has the same memory and the same sets as ``shape``."""
    N, C, S = shape[0], shape[1], math.prod(shape[2:])
    channels_last = (channels_last or S == 1) and C > 1
    if pooled and (channels_last or C == 1):
        N, S = 1, N * S
    widest = 16 // itemsize if aligned else 1
    vector = math.gcd(C if channels_last else S, widest)
    problem = Problem(
        name, N, C, S, K, pooled, channels_last, itemsize, vector, widest, gated, mixed
    )
    # Each width is another set of kernels, and S changes with every image size where C does not.
    # So planes get 16-byte loads, 8-byte loads if the input is large enough to gain, or none.
    if not channels_last and vector * itemsize < (16 if problem.is_small else 8):
        return problem._replace(vector=1)
    return problem


def folded(p: Problem) -> Problem:
    """The same memory as longer channels-last rows, if those allow wider loads.

    A channel then has several columns, which are summed apart and merged like any other parts.
    """
    if p.is_small:
        return p
    if p.channels_last:  # several positions side by side
        fold = math.gcd(p.S, p.widest_vector // p.vector)
        if fold > 1 and p.S // fold >= FEWEST_FOLDED_ROWS:
            return p._replace(S=p.S // fold, vector=p.vector * fold, fold=fold, folded="rows")
    elif p.pooled and p.vector == 1 and p.S <= 256 and p.N >= FEWEST_FOLDED_ROWS:
        # Each sample as one row. Longer planes would make too many parts.
        vector = math.gcd(p.C * p.S, p.widest_vector)
        if vector * p.itemsize >= 8 and vector > 1:
            p = p._replace(channels_last=True, vector=vector)
            return p._replace(N=1, S=p.N, fold=p.S, folded="planes")
    return p
