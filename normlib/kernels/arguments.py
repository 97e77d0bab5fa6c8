"""The three arguments that every kernel takes: ``ptr``, ``num`` and ``cfg``."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import triton.language as tl

Tile: TypeAlias = tl.tensor  # a scalar, or three axes: samples, channels, positions
Tiles: TypeAlias = tl.tuple


class Pointers(NamedTuple):
    """``ptr``. A tensor that is absent, or not asked for, is None, and its code is not compiled."""

    # As large as the input. They come first: only these are read and written in wide vectors.
    x: Any = None
    y: Any = None
    dy: Any = None
    dx: Any = None
    u: Any = None
    ddy: Any = None
    # One value per channel, or per sample and channel.
    gamma: Any = None
    beta: Any = None
    dgamma: Any = None
    dbeta: Any = None
    ddgamma: Any = None
    ddbeta: Any = None
    running_mean: Any = None
    running_var: Any = None
    # A few values per set.
    stats: Any = None  # (2, sets): the forward's means and variances
    means: Any = None  # (Pass.means, sets): what `combine` hands to `apply`
    # Scratch.
    partials: Any = None  # (samples, parts, Pass.sums, width): from `sum_tiles` to `combine`
    counters: Any = None  # the lag schedule's tickets and signals
    rows: Any = None  # (2, rows, C): dgamma and dbeta of each block of samples, still to be added


LARGE_POINTERS = Pointers._fields.index("gamma")


class Numbers(NamedTuple):
    """``num``: the values that can change without compiling again."""

    N: int
    C: int
    S: int
    fold: int  # columns that each channel has in a row of memory: see `problem.folded`
    width: int  # C * fold
    sets: int
    tiles: int  # tiles that cover one block of channels
    job_tiles: int  # tiles that one job takes
    parts: int  # jobs that cover one block of channels
    slabs: int  # slabs in a sample. A slab is a run of channels that cuts no set and no tile
    slab_blocks: int  # blocks of channels in a slab, when summing and applying
    slab_combines: int  # blocks of channels in a slab, when combining
    jobs: int
    lag: int  # jobs from a job's sum to its apply
    rows: int
    eps: float
    momentum: float
    negative_slope: float


@dataclass(frozen=True, repr=False, eq=False)
class Pass:
    """The steps of one pass, for a schedule to call.

    `sum_tiles` and `apply` take ``held``: the job's only tile if the schedule has read it
    already, and otherwise None.
    """

    name: str
    sums: int  # values per channel that `sum_tiles` returns
    means: int  # values per set that `combine` returns
    sum_tiles: Any
    merge_parts: Any
    combine: Any
    apply: Any

    @cached_property
    def source_hash(self) -> str:
        steps = self.sum_tiles, self.merge_parts, self.combine, self.apply
        sources = "".join(getattr(step, "cache_key", "") for step in steps)
        return hashlib.sha256(sources.encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        # Triton keys its disk cache on this, and cannot see the source behind `cfg.steps`.
        return f"{self.name}_{self.source_hash}"


@dataclass(frozen=True)
class Config:
    """``cfg``: the values that are compiled in."""

    steps: Pass | None  # None for `clear_kernel`, which serves every pass
    dtype: Any  # of all arithmetic
    index: Any  # of all offsets: int64 only where int32 would overflow
    early_launch: bool  # programmatic dependent launch: NVIDIA, from Hopper on
    K: int = 1  # channels in a group
    PADDED_K: int = 1  # the next power of two
    pooled: bool = False
    frozen: bool = False
    channels_last: bool = False
    folded: str | None = None  # what a row of memory is made of: whole "planes", or shorter "rows"
    per_sample: bool = False  # gamma and beta are (N, C)
    activation: str | None = None
    from_output: bool = False  # ptr.x holds y: the forward ran in place
    BLOCK_N: int = 1
    BLOCK_C: int = 1
    BLOCK_S: int = 1
    NEIGHBOURS: int = 1  # adjacent positions of a tile that one thread holds
    ROUNDS: int = 1  # times that the threads together step along a tile's positions
    COMBINE_C: int = 1  # lanes of a combining program
    COMBINE_PARTS: int = 1  # parts that it loads at once
    tiny_sets: bool = False  # a tile holds several samples' groups, or more groups than positions
    one_tile: bool = False  # every job is a single tile, so its loops compile away
    rows_ready: bool = False  # `ptr.rows` was written before the last kernel started
    stages: int = 1  # tiles that a loop has in flight
