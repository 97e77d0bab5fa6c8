"""What the planner and the kernels must agree on: a tile, and a launch's sizes."""

from typing import NamedTuple

COUNTER_STRIDE = 8  # each of the lag schedule's counters has a 32-byte sector of memory to itself
ROW_BLOCK = 8  # channels whose partial gradients one program of `add_rows` adds up
SIGNS_IN_A_BYTE, SIGNS_IN_A_WORD = 8, 32
EMPTY_VARIANCE = 1.0  # of a set with no valid element: any value that keeps rstd finite would do


class Tiling(NamedTuple):
    """A tile of N samples, C channels and S positions, and how a program holds it."""

    N: int
    C: int
    S: int
    warps: int = 4
    stages: int = 1  # tiles that a loop has in flight
    vector: int = 1  # elements in one load: large tensors and their rows start at its multiples
    registers: int | None = None  # the most for one thread
    single: bool = True  # every job is one tile, so its loops compile away
    tiny_sets: bool = False  # it holds several samples' groups, or more groups than positions
    rows: bool = False  # each set is a run of memory, and has a lane for each of its elements
    rereads: bool = False  # such a row would not fit in registers, so it is read again from cache
    reloads: bool = False  # a row's weights are loaded where they are used, and not held
    one_turn: bool = False  # a program takes one tile of rows, so the loop over turns compiles away
    piece: bool = False  # the tile is only a piece of each row, whose means are known already

    @property
    def elements(self) -> int:
        return self.N * self.C * self.S


class Numbers(NamedTuple):
    """A kernel's ``num``: the values that can change without compiling again."""

    N: int
    C: int
    S: int
    fold: int  # columns that each channel has in a row of memory: see `views.folded`
    width: int  # C * fold
    sets: int
    tiles: int  # tiles that cover one block of channels
    job_tiles: int  # tiles that one job takes
    parts: int  # jobs that cover one block of channels
    slabs: int  # slabs in a sample. A slab is a run of channels that cuts no set and no tile
    slab_blocks: int  # blocks of channels in a slab, when summing and applying
    slab_combines: int  # blocks of channels in a slab, when combining
    jobs: int
    rows: int  # blocks of samples, each with a row of dgamma and dbeta
    lag: int = 0  # jobs from a job's sum to its apply
    first: int = 0  # the first program's number: a grid too large for the device takes two launches
    # Each call brings its own, so no plan depends on them.
    eps: float = 0.0
    momentum: float = 0.0
    negative_slope: float = 0.0


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << (n - 1).bit_length()
