"""Layer and RMS norm, whose sets are rows. tests/test_functional.py runs torch's own samples."""

import oracle
import pytest
import torch
from oracle import ON_GPU, Case, assert_close, check
from plans import WARP, changed_device, forcing

import normlib
from normlib import functional as F
from normlib.planner import WIDEST_GROUP
from normlib.planner.tuning import Tuning

HALF, BRAIN, FLOAT, DOUBLE = oracle.DTYPES
MANY = 1203 if ON_GPU else 43  # rows, so that a program takes several turns and the last is short
SAMPLES = MANY if ON_GPU else 7  # the same, where each has several long rows
each_kind = pytest.mark.parametrize("kind", ["layer", "rms"])


@each_kind
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (96, {"dtype": HALF}),
        (64, {"dtype": DOUBLE, "activation": "gelu"}),
        (75, {"dtype": BRAIN, "parameter_dtype": FLOAT, "out_dtype": FLOAT}),
        (48, {"residual": FLOAT, "activation": "relu"}),
        (48, {"activation": "leaky_relu", "inplace": True}),
    ],
    ids=str,
)
def test_programs_that_take_many_rows(kind, width, options, backend):
    with forcing(small=True) as passes:
        check(Case(kind, (MANY, width), **options))
    if backend == "kernels":
        assert {prepared.plan.schedule for prepared in passes} == {"rows"}
        assert passes[1].plan.job_tiles > 1


@pytest.mark.parametrize(("kind", "residual"), [("layer", None), ("layer", HALF), ("rms", HALF)])
def test_rows_too_wide_for_registers_are_read_again(kind, residual, monkeypatch):
    changed_device(monkeypatch, tuning=Tuning(widest_held_row=WIDEST_GROUP))
    with forcing(small=True) as passes:
        check(Case(kind, (11, 500 * WARP), dtype=HALF, residual=residual))
    assert [prepared.plan.tile.rereads for prepared in passes] == [bool(residual), True, True]
    assert passes[1].plan.job_tiles > 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("layer", {"dtype": HALF}),
        ("layer", {"residual": FLOAT, "activation": "silu"}),
        ("rms", {"dtype": BRAIN, "parameter_dtype": FLOAT}),
    ],
    ids=str,
)
def test_the_gradients_of_the_widest_rows_are_found_in_pieces(kind, options, monkeypatch):
    changed_device(monkeypatch, tuning=Tuning(widest_held_row=256 * WARP, row_piece=16 * WARP))
    with forcing(small=True) as passes:
        check(Case(kind, (11, 300 * WARP + 8), **options))
    forward, backward, double_backward = (prepared.plan for prepared in passes[:3])
    assert not forward.tile.piece and backward.tile.piece == (kind == "layer")
    assert [launch.kernel for launch in double_backward.launches][:2] == ["row_means", "rows"]
    assert double_backward.job_tiles > 1


@each_kind
@pytest.mark.parametrize("width", [96, 32 * WARP, 48 * WARP - 1, 128 * WARP])
def test_a_forward_with_a_program_for_each_tile(kind, width):
    with forcing(small=True) as passes:
        check(Case(kind, (11, width), dtype=HALF), order=0)
    assert passes[0].plan.tile.one_turn


@pytest.mark.parametrize(
    "case",
    [
        Case("group", (SAMPLES, 24, 7, 7), 3, HALF, activation="silu"),
        Case("group", (SAMPLES, 8, 75), 2, residual=FLOAT, activation="relu"),
        Case("group", (5, 20, 5, 6), 2, BRAIN, weight=None, out_dtype=FLOAT),
        Case("group", (3, 6, 11), 3, DOUBLE, inplace=True),
    ],
    ids=str,
)
def test_a_group_of_odd_planes_is_a_row_in_the_forward(case, monkeypatch):
    changed_device(monkeypatch, tuning=Tuning(small_bytes=1))
    with forcing(small=True) as passes:
        check(case)
    forward, backward = (prepared.plan for prepared in passes[:2])
    assert (forward.schedule, forward.view.folded) == ("rows", "planes")
    assert forward.job_tiles > 1 or case.shape[0] < SAMPLES
    assert backward.schedule != "rows"


@each_kind
@pytest.mark.parametrize("width", [1, 2, 7, 768, 1152, WIDEST_GROUP, WIDEST_GROUP + 8])
def test_widths(kind, width):
    check(Case(kind, (3, width), eps=1e-3), cancels=True)


@each_kind
@pytest.mark.parametrize("schedule", ["whole", "lag", "split"])
def test_the_other_schedules_can_run_them(kind, schedule):
    with forcing(schedule):
        check(Case(kind, (5, 24)))


@each_kind
@pytest.mark.parametrize("layout", oracle.ODD_LAYOUTS)
def test_any_layout(kind, layout, backend):
    check(Case(kind, (5, 24), layout=layout, weight=None, bias=None))


@each_kind
@pytest.mark.parametrize("wanted", [["x"], ["weight"], ["x", "dy"]], ids=str)
def test_some_gradients_alone(kind, wanted, backend):
    check(Case(kind, (5, 24)), wanted=wanted)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_misaligned_parameter_is_not_read_in_vectors(name):
    case = Case("layer", (5, 768), dtype=HALF)
    t = case.tensors()
    with forcing() as passes:
        check(case, t)
        t[name] = torch.cat([t[name][:1], t[name]])[1:]  # as in a flat buffer of parameters
        check(case, t)
    first = [p.kernels[0].cfg for p in passes if p.kernels[0].cfg.steps.name == "forward"]
    assert [cfg.wide_parameters for cfg in first] == [True, False]


def test_a_large_mean_costs_no_more_digits(backend):
    case = Case("layer", (5, 768))
    t = case.tensors()
    t["x"] += 3000
    check(case, t, cancels=True)


@each_kind
def test_a_nan_stays_in_its_row(kind, backend):
    case = Case(kind, (5, 24))
    t = case.tensors()
    t["x"][2, 3] = torch.nan
    results = case.passes(F, t)
    for name in ("y", "dx", "dx2"):
        assert results[name].isnan().any(1).tolist() == [False, False, True, False, False]


@each_kind
def test_a_zero_eps_leaves_the_rows_that_pad_a_tile_out(kind, backend):
    check(Case(kind, (5, 24), eps=0.0))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_rms_norms_default_eps_is_torchs(dtype, backend):
    x = oracle.randn((4, 24), dtype, mean=0, std=1e-8 if dtype == DOUBLE else 3e-4)
    assert_close(F.rms_norm(x, (24,)), torch.nn.functional.rms_norm(x, (24,)), 1e-2)


def test_in_place_over_several_dimensions(backend):
    leaf, weight = oracle.randn((2, 3, 4, 6)).requires_grad_(), oracle.weights((4, 6))
    F.layer_norm(x := leaf.clone(), (4, 6), weight, inplace=True)
    right = torch.nn.functional.layer_norm(leaf.double(), (4, 6), weight.double())
    assert_close(x, right)
    assert_close(*(torch.autograd.grad(y.sin().sum(), leaf)[0] for y in (x, right)), 1e-5)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_convert_takes_them_only_when_asked(name):
    theirs = getattr(torch.nn, name)((3, 8), device=oracle.DEVICE)
    model, x = torch.nn.Sequential(theirs, torch.nn.GELU("tanh")), oracle.randn((2, 5, 3, 8))
    before, keys = model(x), list(model.state_dict())
    assert type(normlib.convert(model, fuse=True)[0]) is getattr(torch.nn, name)
    normlib.convert(model, fuse=True, layer_norms=True)
    assert type(model[0]) is getattr(normlib.nn, name)
    with forcing() as passes:
        model(x)
    assert [prepared.kernels[0].cfg.spec.activation for prepared in passes] == ["gelu_tanh"]
    assert set(normlib.explain(model[0], x).schedules.values()) == {"rows"}
    assert_close(model(x), before)
    assert list(model.state_dict()) == keys
    assert torch.equal(normlib.revert(model)(x), before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_autocast_gives_torchs_dtype(name):
    x, weight = oracle.randn((5, 24), HALF), oracle.weights((24,), HALF)
    with torch.autocast("cuda"):
        ours, theirs = (getattr(f, name)(x, (24,), weight) for f in (F, torch.nn.functional))
    assert ours.dtype == theirs.dtype
    assert_close(ours, theirs)
