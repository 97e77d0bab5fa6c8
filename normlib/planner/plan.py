"""A plan, what a schedule provides to make one, and how tiles become jobs and scratch memory."""

import math
from collections.abc import Hashable
from typing import NamedTuple, Protocol, TypeAlias

from normlib.core.geometry import ROW_BLOCK, Numbers, Tiling, cdiv
from normlib.planner.problem import Device, Problem
from normlib.planner.tiles import count_tiles

Scratch: TypeAlias = dict[str, int]  # elements, by the pointer's name

FEW_SUBTOTALS = 128  # measured: up to this many are added up in the small tile
# Measured: the subtotals that one program loads at once, by the channels that it adds them for.
SMALL_ADDER, LARGE_ADDER = Tiling(64, ROW_BLOCK, 1), Tiling(1024, ROW_BLOCK, 1, warps=16)


class Launch(NamedTuple):
    kernel: str  # its name in `kernels.schedules`, less "_kernel"
    tile: Tiling
    programs: int
    num: Numbers
    combine: Tiling | None = None


class Plan(NamedTuple):
    schedule: str
    view: Problem  # the input as the tiles see it
    tile: Tiling
    job_tiles: int = 1  # tiles that one program takes in turn
    # A combining program holds C lanes, and loads S parts at once. For rows that are taken in
    # pieces, this is the tile of the launch that finds their means.
    combine: Tiling | None = None
    apply: Tiling | None = None  # split only: the tile that applies, where `tile` only sums
    margin: int = 0  # lag only: jobs from a slab's combine to its first apply
    reason: str | None = None  # why this schedule was chosen
    launches: tuple[Launch, ...] = ()
    scratch: Scratch = {}


class Schedule(Protocol):
    """What each schedule's file provides. All but split also have a `refusal` for `first_fit`."""

    def plan(self, p: Problem, device: Device) -> Plan:
        """Choose the tiles and the length of a job."""

    def launches(self, plan: Plan) -> tuple[list[Launch], Scratch]:
        """The launches that run a plan's tiles, in order, and the scratch memory that they use."""

    def adjusted(self, draft: Plan, plan: Plan, device: Device) -> Plan | None:
        """For the tuner: ``draft`` is ``plan`` with another tile, length of job or margin.

        Returns it with whatever must change along with that, or None if the kernels cannot run it.
        """

    def tilings(self, plan: Plan) -> frozenset[Hashable]:
        """For the check: a key for each of the plan's tiles that a compiler might get wrong."""

    def largest_threshold(self, device: Device) -> int:
        """For the check: the largest size in bytes with which its rules compare a whole input."""


def numbers(plan: Plan, t: Tiling, job_tiles: int, one_slab: bool = False) -> Numbers:
    """How the input divides into slabs, blocks and jobs of such tiles."""
    p, tiles = plan.view, count_tiles(plan.view, t)
    # These widths count columns of the input, and so leave out the lanes that only pad a group.
    combine_width = (plan.combine or t).C // p.group_lanes * p.K * p.fold
    block_width = t.C if plan.combine else combine_width
    slab_width = min(math.lcm(block_width, combine_width), p.width)
    if one_slab or p.folds_positions:  # any narrower slab would lack some of a channel's columns
        slab_width = p.width
    slabs, blocks = cdiv(p.width, slab_width), cdiv(slab_width, block_width)
    parts = cdiv(tiles, job_tiles)
    return Numbers(
        *(p.N, p.C, p.S, p.fold, p.width, p.sets, tiles, job_tiles, parts, slabs, blocks),
        slab_combines=cdiv(slab_width, combine_width),
        jobs=p.samples * slabs * blocks * parts,
        rows=cdiv(p.samples, t.N),
    )


def shared_scratch(p: Problem, num: Numbers) -> Scratch:
    """Where programs that share a set leave the sums of its parts, and then its means."""
    partials = p.samples * num.parts * p.cost.sums * p.width
    return {"partials": partials, "means": p.cost.means * p.sets}


def add_rows(p: Problem, num: Numbers) -> tuple[list[Launch], Scratch]:
    """The launch and the scratch that add up dgamma and dbeta, if there are several subtotals."""
    if not p.adds_samples or num.rows == 1:
        return [], {}
    t = SMALL_ADDER if num.rows <= FEW_SUBTOTALS else LARGE_ADDER
    subtotals = p.cost.parameter_gradients * num.rows * p.C
    return [Launch("add_rows", t, cdiv(p.C, ROW_BLOCK), num)], {"rows": subtotals}


def tilings_in(plan: Plan, *kernels: str, variant: Hashable = None) -> frozenset[Hashable]:
    """The sizes and warps of those kernels' tiles and of every combine, each with its use.

    ``variant`` is anything else for which the schedule's kernels lay a tile out differently.
    """
    p, found = plan.view, set[Hashable]()
    use = p.cost, p.channels_last, bool(p.window), variant
    for kernel, tile, _, _, combine in plan.launches:
        if kernel in kernels:
            found.add((kernel, *use, tile.N, tile.C, tile.S, tile.warps))
        if combine:
            found.add((kernel, *use, "combine", combine.C, combine.S, combine.warps))
    return frozenset(found)
