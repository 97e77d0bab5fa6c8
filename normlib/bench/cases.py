"""The inputs that the benchmark times, gathered into suites."""

import csv
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import resources
from itertools import product

import torch

OPS = ("group", "instance", "batch")
LAYOUTS = ("contiguous", "channels_last")
DTYPES = ("float16", "bfloat16", "float32", "float64")
PASSES = ("forward", "backward", "double")


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    shape: tuple[int, ...]
    groups: int | None = None  # group norm only
    layout: str = "contiguous"
    dtype: str = "float16"
    activation: str | None = None

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize

    def __str__(self) -> str:
        return " ".join(filter(None, (self.name, self.layout, self.dtype, self.activation)))


@dataclass(frozen=True)
class Suite:
    summary: str
    cases: Callable[[], list[Case]]
    passes: tuple[str, ...]
    peers: tuple[str, ...]


def parse_shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split("x"))


def vary(
    cases: list[Case], layouts: tuple[str, ...] = LAYOUTS, dtypes: tuple[str, ...] = ("float16",)
) -> list[Case]:
    """Every case in every layout and dtype. A 2-D input is in both layouts at once."""
    return [
        replace(case, layout=layout, dtype=dtype)
        for dtype, case, layout in product(dtypes, cases, layouts)
        if len(case.shape) > 2 or layout == layouts[0]
    ]


def workloads() -> list[Case]:
    """Shapes from real models, contiguous and in float16."""
    lines = resources.files(__package__).joinpath("workloads.csv").read_text().splitlines()
    return [
        Case(row["name"], row["op"], parse_shape(row["shape"]), int(row["groups"] or 0) or None)
        for row in csv.DictReader(lines)
    ]


def workload(name: str, **changes: str) -> Case:
    """One of `workloads`, for example ``workload("vae_mid", layout="channels_last")``."""
    by_name = {case.name: case for case in workloads()}
    if name not in by_name:
        raise ValueError(f"no workload is named {name!r}; there are {', '.join(by_name)}")
    return replace(by_name[name], **changes)  # type: ignore[arg-type]


def shaped(op: str, shape: str, groups: int | None = None) -> Case:
    """A case that is named after its shape."""
    return Case(f"{op} {shape}" + (f"/{groups}" if groups else ""), op, parse_shape(shape), groups)


def flaggems() -> list[Case]:
    """The shapes of FlagGems' own group-norm benchmark, with two channels a group and with one."""
    shapes = [
        "4x16x64x4",
        "16x16x8x48",
        "16x16x8x88",
        "16x16x128",
        "20x6x65536",
        "16x16x64",
        "16x16x1024",
        "16x16x4098",
        "1x8x4x4",
        "16x8x128x128",
    ]
    cases = [shaped("group", s, parse_shape(s)[1] // width) for s in shapes for width in (2, 1)]
    return vary(cases, LAYOUTS[:1], DTYPES[:3])


def sweep() -> list[Case]:
    sides = (8, 16, 32, 64, 128, 256, 384)
    groups = {"group": 32}
    return vary([shaped(op, f"8x128x{n}x{n}", groups.get(op)) for op in OPS for n in sides])


def awkward() -> list[Case]:
    odd = [
        shaped("group", "256x1024x7x7", 32),
        shaped("group", "8x128x125x125", 32),
        shaped("group", "32x75x64x64", 15),
        shaped("group", "16x256x64x64", 1),
        shaped("group", "16x256x64x64", 256),
        shaped("group", "65536x256", 32),
        shaped("group", "32768x320", 32),
        shaped("group", "4096x256x3x3", 32),
        shaped("group", "256x75x27x27", 15),
        shaped("group", "64x512x15x15", 1),
        shaped("instance", "256x1024x7x7"),
        shaped("instance", "16x64x15999"),
        shaped("instance", "32x3x512x512"),
        shaped("batch", "16x64x125x125"),
        shaped("batch", "32x75x64x64"),
        shaped("batch", "16384x1001"),
    ]
    single = [workload(name) for name in ("unet_top", "vae_mid", "style", "resnet_2", "resnet_5")]
    return vary(odd) + vary(single, dtypes=("float32",))


def fused() -> list[Case]:
    names = ("unet_top", "vae_mid", "critic", "resnet_2")
    plain = vary([workload(name) for name in names])
    activations = (None, "relu", "leaky_relu", "silu", "gelu")
    return [replace(case, activation=name) for case in plain for name in activations]


SUITES = {
    "workloads": Suite(
        "shapes from real models",
        lambda: vary(workloads(), dtypes=DTYPES[:2]),
        PASSES,
        ("torch", "compile", "liger", "flaggems"),
    ),
    "flaggems": Suite("FlagGems' own 20 cases", flaggems, PASSES[:1], ("torch",)),
    "sweep": Suite("one family of shapes, small to large", sweep, PASSES, ("torch", "compile")),
    "awkward": Suite("odd sizes, extreme groups, float32", awkward, PASSES[:2], ("torch",)),
    "fused": Suite("each activation", fused, PASSES[:2], ("torch",)),
}
