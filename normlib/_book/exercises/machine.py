"""Graders for "The machine"."""

import math
from collections.abc import Callable

import torch

from normlib._book.grading import grader, require


@grader("the time is the launch plus the bytes over the bandwidth.")
def large_enough(function: Callable[[float, float, float], float]) -> None:
    for launch, bandwidth, f in ((2e-6, 3e12, 0.9), (5e-6, 1e12, 0.25)):
        moved = function(launch, bandwidth, f)
        require(moved > 0, "Give a positive number of bytes")
        reached = moved / (launch + moved / bandwidth) / bandwidth
        require(math.isclose(reached, f, rel_tol=1e-6), f"That reaches {reached:.1%}, not {f:.0%}")


@grader("a sector holds 16 of these elements, and starts at a multiple of 16.")
def sectors(aligned: int, shifted: int, one_channel: int) -> None:
    x = torch.arange(320)
    loads = {
        "x[:32]": (aligned, x[:32]),
        "x[1:33]": (shifted, x[1:33]),
        "one channel": (one_channel, x.view(32, 10)[:, 0]),
    }
    for name, (answer, offsets) in loads.items():
        require(answer == len((2 * offsets // 32).unique()), f"Think again about {name}")


@grader("a copy writes as many bytes as it reads, and waits only for the reads.")
def warps_needed(warps: float) -> None:
    read_each_turn = 125 * warps * 32 * 16
    speed = 2 * read_each_turn / 400e-9
    require(math.isclose(speed, 8e12, rel_tol=0.01), f"The law gives {speed / 1e12:.3g} TB/s")
