"""Masked positions count in nothing. In these cases they hold NaN, in every large tensor."""

import copy

import oracle
import pytest
import torch
from oracle import KINDS, LAYOUTS, MASKS, Case, assert_close, check
from plans import forcing, grown

from normlib import functional as F
from normlib import nn
from normlib.check.trial import Trial

CL = "channels_last"
HALF, BRAIN, FLOAT, DOUBLE = oracle.DTYPES


def tiled(kind, mask, **options):
    return Case(kind, grown((3, 6, 28)), 2, mask=mask, running=True, **options)


CASES = [
    ("whole", tiled("group", "late", activation="silu")),
    ("whole", tiled("instance", "ragged", dtype=HALF, layout=CL)),
    ("whole", tiled("batch", "scattered", residual=FLOAT, activation="relu")),
    ("lag", tiled("group", "ragged", layout=CL, weight="NC", bias="NC")),
    ("lag", tiled("batch", "late", dtype=DOUBLE)),
    ("split", tiled("batch", "late", dtype=BRAIN, layout=CL, residual=BRAIN)),
    ("split", tiled("instance", "scattered", activation="leaky_relu", inplace=True)),
    ("split", tiled("frozen", "ragged", activation="gelu")),
]


@pytest.mark.parametrize(("schedule", "case"), CASES, ids=str)
def test_over_many_tiles(schedule, case, backend):
    with forcing(schedule, small=True):
        check(case, cancels=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_mask(kind, mask, layout, backend):
    case = Case(kind, (4, 6, 5, 7), 2, DOUBLE, layout, mask=mask, running=True)
    t = case.tensors()
    results = check(case, t)
    for name in ("y", "dx", "ddy", "dx2"):
        assert not results[name].masked_select(~t["mask"]).any(), name


@pytest.mark.parametrize(
    ("kind", "shape", "groups"),
    [("batch", (9, 6), 1), ("group", (9, 6), 1), ("group", (9, 12), 3), ("instance", (9, 1, 4), 1)],
)
def test_tiny_planes(kind, shape, groups, backend):
    check(Case(kind, shape, groups, mask="scattered", running=True), cancels=True)


@pytest.mark.parametrize(("shape", "groups"), [((256, 2, 8), None), ((256, 1, 8), 1)])
def test_a_mask_that_passes_between_threads(shape, groups):
    """But for `runtime.widening`, Triton 3.6 compiles the first wrongly, and 3.7.1 the second."""
    assert not Trial(shape, groups, False, "float32", option="mask").errors(oracle.DEVICE.type)


@pytest.mark.parametrize("schedule", ["whole", "lag", "split"])
def test_a_large_mean_behind_empty_tiles_costs_no_more_digits(schedule, backend):
    case = tiled("instance", "late")
    t = case.tensors()
    t["x"] += 3000
    with forcing(schedule, small=True):
        check(case, t, order=0, cancels=True)


def test_a_padded_batch_equals_its_unpadded_samples(backend):
    x, lengths = oracle.randn((3, 6, 20)), [20, 7, 12]
    mask = (torch.arange(20) < torch.tensor(lengths)[:, None]).to(x.device)
    samples = [x[n : n + 1, :, :length] for n, length in enumerate(lengths)]
    y = nn.GroupNorm(2, 6, device=x.device)(x, mask=mask)
    for n, sample in enumerate(samples):
        assert_close(y[n : n + 1, :, : lengths[n]], torch.nn.functional.group_norm(sample, 2))

    ours, theirs = (library.BatchNorm1d(6, device=x.device) for library in (nn, torch.nn))
    assert_close(ours(x, mask=mask).mT[mask].T[None], theirs(torch.cat(samples, 2)))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("valid", [0, 1])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_without_a_variance_the_running_statistics_stay(kind, momentum, valid, backend):
    norm = kind(6, momentum=momentum, track_running_stats=True, device=oracle.DEVICE)
    x, before = oracle.randn((2, 6, 8)), copy.deepcopy(norm.state_dict())
    y = norm(x, mask=torch.arange(16, device=x.device).reshape(2, 8) < valid)
    assert not y.any()
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["sliced", "offset", "expanded", "reversed"])
def test_a_mask_of_any_layout(layout, backend):
    x, mask = oracle.randn((3, 6, 4, 8)), oracle.make_mask("scattered", (3, 6, 4, 8))
    mask = oracle.with_layout(mask, layout)
    assert_close(F.group_norm(x, 2, mask=mask), oracle.group_norm(x, 2, mask=mask))


def test_an_unbatched_instance_norm(backend):
    x, mask = oracle.randn((1, 6, 9)), oracle.make_mask("scattered", (1, 6, 9))
    y = nn.InstanceNorm1d(6)(x[0], mask=mask[0, 0], residual=x[0])
    assert_close(y, oracle.instance_norm(x, mask=mask, residual=x)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["group", "instance", "batch"])
def test_the_host_never_waits(kind):
    case = Case(kind, (4, 6, 5, 7), 2, DOUBLE, mask="ragged", running=True)
    expected = case.passes(F, t := case.tensors())
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = case.passes(F, t)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(oracle.same_bits(again[name], expected[name]) for name in expected)
