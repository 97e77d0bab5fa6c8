"""The pair schedule, in which every program that shares a set combines it for itself."""

import pytest
import torch
from oracle import DEVICE, DTYPES, KINDS, Case, check
from plans import forcing, grown, prepared_for

import normlib
from normlib.planner import H100

HALF, BRAIN, FLOAT, DOUBLE = DTYPES
CL = "channels_last"


def shared(kind, dtype=FLOAT, **options):
    """Several programs to a set. Pair adds up no samples' dgamma, so those norms get one sample."""
    samples = 3 if kind in ("batch", "frozen") else 1
    return Case(kind, grown((samples, 12, 5, 11)), 3, dtype, CL, running=True, **options)


CASES = [shared(kind, DTYPES[(i + j) % 4]) for i, kind in enumerate(KINDS) for j in (0, 2)] + [
    shared("batch", HALF, activation="relu", residual=HALF),
    shared("batch", mask="late"),
    shared("group", mask="ragged", activation="silu"),
    shared("batch", inplace=True, activation="leaky_relu"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_programs_that_share_a_set(case):
    with forcing("pair", small=True) as passes:
        check(case)
    plan = passes[1].plan
    assert [launch.kernel for launch in plan.launches] == ["sum", "finish"]
    assert plan.launches[0].num.parts > 1


def test_a_batch_is_counted_once():
    case = shared("batch")
    norm = torch.nn.BatchNorm2d(case.shape[1], device=DEVICE)
    with forcing("pair", small=True) as passes:
        normlib.convert(norm)(case.tensors()["x"])
    assert passes[0].kernels[1].dtypes.batches is not None
    assert norm.num_batches_tracked == 1


def test_it_is_chosen_where_a_launch_costs_more_than_it_loses():
    def schedules(kind, shape):
        passes = prepared_for(Case(kind, shape, 32, HALF, CL), H100._replace(parks=False))
        return passes["forward"].plan.schedule, passes["backward"].plan.schedule

    assert schedules("batch", (16, 256, 14, 14)) == ("pair", "pair")
    assert schedules("group", (2, 128, 64, 64)) == ("pair", "split")  # which adds two dgammas
    assert "pair" not in schedules("batch", (128, 256, 28, 28))
    cut = prepared_for(Case("group", (1, 256, 100, 152), 32, HALF))  # a tile has one channel
    assert cut["forward"].plan.schedule == "split"
