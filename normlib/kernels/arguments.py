"""The three arguments that every kernel takes: ``ptr``, ``num`` (`Numbers`) and ``cfg``."""

import hashlib
from collections import namedtuple
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import triton.language as tl

from normlib.core.geometry import Tiling, ceil_pow2
from normlib.core.operands import OPERANDS, PASSES, Cost, Kind, Signature, of_kind

Tile: TypeAlias = tl.tensor  # a scalar, or three axes: samples, channels, positions
Tiles: TypeAlias = tl.tuple

# Memory that lives for one call, in which the steps of a pass hand each other their results.
SCRATCH = (
    "means",  # (Cost.means, sets), from `combine` to `apply`. A forward's are its stats
    "partials",  # (samples, parts, Cost.sums, width), from `sum_tiles` to `combine`
    "counters",  # the lag schedule's tickets and signals
    "rows",  # (gradients, blocks of samples, C): parameters' gradients, still to be added up
)
POINTERS = *OPERANDS, *SCRATCH

if TYPE_CHECKING:
    Pointers: TypeAlias = Any
else:
    # ``ptr``. A tensor that is absent, or not asked for, is None, and its code is not compiled.
    Pointers = namedtuple("Pointers", POINTERS, defaults=[None] * len(POINTERS))

READ = tuple(name for name in OPERANDS if any(name in each.inputs for each in PASSES))
LARGE_INPUTS, PARAMETER_INPUTS = of_kind(Kind.LARGE, READ), of_kind(Kind.PARAMETER, READ)
LARGE = of_kind(Kind.LARGE)
WIDELY_READ = *LARGE, "mask"  # these move in wide vectors


def places(names: tuple[str, ...]) -> tuple[int, ...]:
    """Where these are in ``ptr``. A kernel cannot look a name up, but it can loop over places."""
    return tuple(map(POINTERS.index, names))


def hash_of(*functions: Any) -> str:
    """Triton keys its disk cache on the repr of ``cfg``, and cannot see the source behind it."""
    sources = "".join(getattr(function, "cache_key", "") for function in functions)
    return hashlib.sha256(sources.encode()).hexdigest()[:16]


@dataclass(frozen=True, repr=False, eq=False)
class Pass:
    """A pass's steps, for a schedule to call.

    `sum_tiles` and `apply` take ``held``: what the schedule has read already, or None. They hand
    it to `tiles.take`. `combine` returns the sets' means, and the parameters' gradients.
    """

    signature: Signature
    sum_tiles: Any
    merge_parts: Any
    combine: Any
    apply: Any

    @property
    def name(self) -> str:
        return self.signature.name

    @cached_property
    def source_hash(self) -> str:
        return hash_of(self.sum_tiles, self.merge_parts, self.combine, self.apply)

    def __repr__(self) -> str:
        return f"{self.signature}_{self.source_hash}"


@dataclass(frozen=True, repr=False, eq=False)
class CompiledActivation:
    name: str
    value: Any
    times_slope: Any
    times_curvature: Any

    def __repr__(self) -> str:
        return f"{self.name}_{hash_of(self.value, self.times_slope, self.times_curvature)}"


@dataclass(frozen=True, repr=False, eq=False)
class Dialect:
    """Gluon's versions of the functions of these names, in `dialect` and `tiles`."""

    along: Any
    filled: Any
    laid_out: Any
    bit_numbers: Any
    per_channel: Any
    take: Any

    def __repr__(self) -> str:
        return f"gluon_{hash_of(*vars(self).values())}"


@dataclass(frozen=True)
class Config:
    """``cfg``: the values that are compiled in."""

    tile: Tiling
    dtype: Any  # of all arithmetic
    index: Any  # of all offsets: int64 only where int32 would overflow
    early_launch: bool  # programmatic dependent launch: NVIDIA, from Hopper on
    steps: Any = None  # a Pass. The kernel that clears counters has none
    gradients: tuple[str, ...] = ()  # the parameters' gradients that its `combine` returns
    per_sample: tuple[str, ...] = ()  # the parameters, and their gradients, that are (N, C)
    # The rest are left out for the small kernels that read no tile.
    spec: Any = None  # the call's Spec
    activation: CompiledActivation | None = None
    combine: Tiling | None = None  # a combining program holds C lanes, and loads S parts at once
    channels_last: bool = False
    folded: str | None = None  # what a row of memory is made of: whole "planes", or shorter "rows"
    window: int = 0  # if planes start anywhere, the elements of the aligned vectors that cover them
    wide_parameters: bool = (
        False  # gamma and its like are aligned, and long enough to repay wide vectors
    )
    writes_dz_first: bool = False  # while summing, for the launch that applies to read back
    gluon: Dialect | None = None  # only in the parked schedule
    combines: bool = False  # in Gluon: whether new tiles are laid out for combining

    @property
    def for_combining(self) -> "Config":
        return replace(self, combines=True)

    @property
    def reads_signs(self) -> bool:
        return self.spec.keeps_signs and "signs" in self.steps.signature.inputs

    @property
    def cost(self) -> Cost:
        return self.steps.signature.cost(self.gradients)

    @property
    def gradient_places(self) -> tuple[int, ...]:
        return places(self.gradients)

    @property
    def is_per_sample(self) -> tuple[bool, ...]:
        """By place in ``ptr``."""
        return tuple(name in self.per_sample for name in POINTERS)

    @property
    def K(self) -> int:
        return self.spec.group_width

    @property
    def PADDED_K(self) -> int:
        return ceil_pow2(self.K)

    # Triton lays threads along memory, one vector each, and repeats that until the tile is full.

    @property
    def NEIGHBOURS(self) -> int:
        """Adjacent positions of a tile that one thread holds."""
        return 1 if self.channels_last else min(self.tile.vector, self.tile.S)

    @property
    def ROUNDS(self) -> int:
        """Times that the threads together step along a tile's positions."""
        t = self.tile
        along_memory = t.S * (t.C if self.channels_last else 1)
        return max(1, min(along_memory // (32 * t.warps * t.vector), t.S))

    @property
    def ABREAST(self) -> int:
        """Rows of a tile that different threads hold, where each set is a row."""
        t = self.tile
        return max(1, min(32 * t.warps * t.vector // t.C, t.N))
