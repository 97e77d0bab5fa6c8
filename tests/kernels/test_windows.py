"""Planes that start anywhere, read through the aligned windows around them."""

import pytest
import torch
from oracle import DTYPES, ON_GPU, Case, check
from plans import forcing

from normlib import functional as F

HALF, BRAIN, FLOAT, DOUBLE = DTYPES
LONG = 4501 if ON_GPU else 261  # positions: several tiles, the last with room for the overhang

CASES = [
    ("whole", Case("group", (3, 16, 5, 5), 2, HALF)),
    ("whole", Case("instance", (2, 8, LONG), dtype=BRAIN, activation="silu", running=True)),
    ("whole", Case("batch", (2, 4, LONG), residual=FLOAT, activation="relu", running=True)),
    ("whole", Case("group", (2, 6, LONG), 2, DOUBLE, inplace=True)),
    ("split", Case("group", (2, 8, LONG), 2, HALF, out_dtype=FLOAT)),
    ("split", Case("frozen", (2, 8, LONG), dtype=HALF)),
    ("split", Case("batch", (2, 8, LONG), dtype=HALF, running=True)),
    ("split", Case("instance", (1, 4, LONG), inplace=True, activation="leaky_relu")),
]


@pytest.mark.parametrize(("schedule", "case"), CASES, ids=str)
def test_every_schedule_that_takes_them(schedule, case):
    with forcing(schedule, small=case.shape[2] > 5) as passes:
        check(case)
    assert all(prepared.plan.view.window for prepared in passes)


@pytest.mark.parametrize("name", ["x", "dy", "ddx"])
def test_a_nan_does_not_reach_the_planes_that_share_its_vector(name):
    case = Case("instance", (2, 8, 5, 5), dtype=HALF)
    t = case.tensors()
    t[name][0, 3] = torch.nan
    with forcing() as passes:
        dx2 = case.passes(F, t)["dx2"]
    assert all(prepared.plan.view.window for prepared in passes)
    assert dx2.isnan().flatten(2).any(2).nonzero().tolist() == [[0, 3]]
