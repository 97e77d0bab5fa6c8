"""The parked schedule. Gluon has no interpreter, so its values can be tested only on a GPU."""

import pytest
import test_shift_and_slope
import torch
import triton
from oracle import DEVICE, DTYPES, Case, assert_close, check, check_tangent, randn, weights
from plans import changed_device, forcing, prepared_for

import normlib
from normlib import functional as F
from normlib.planner import H100
from normlib.runtime import compiler, parking

HALF, BRAIN, FLOAT, DOUBLE = DTYPES
CL = "channels_last"


def case_of(kind, shape, groups=1, dtype=HALF, **options):
    return Case(kind, shape, groups, dtype, CL, running=kind == "batch", **options)


CASES = [
    case_of("batch", (9, 192, 31, 29)),
    case_of("batch", (9, 72, 31, 29), dtype=FLOAT, activation="gelu"),  # a block is part empty
    case_of("batch", (9, 18, 31, 29), dtype=BRAIN),  # in vectors of two
    case_of("batch", (64, 58, 32, 32)),  # too large to park whole
    case_of("batch", (9, 64, 61, 59), activation="relu", residual=HALF),
    case_of("batch", (9, 96, 31, 29), dtype=FLOAT, activation="leaky_relu", residual=HALF),
    case_of("batch", (9, 64, 31, 29), activation="leaky_relu", inplace=True),
    case_of("batch", (9, 64, 31, 29), out_dtype=FLOAT, parameter_dtype=FLOAT, bias=None),
    case_of("instance", (3, 32, 71, 69), weight="NC", bias="NC"),
    case_of("group", (2, 128, 61, 59), 32, activation="silu", residual=HALF),
    case_of("group", (3, 64, 61, 59), 8, activation="relu", residual=HALF),
    case_of("group", (2, 320, 41, 39), 32, BRAIN, activation="silu"),  # groups straddle blocks
    case_of("group", (1, 256, 4099)),  # a group spans blocks, and its merge loops
    case_of("group", (2, 24, 256, 256), 8),  # one block holds all the padded groups
]


def parked_passes(passes):
    return [p.kernels[0].cfg.steps.name for p in passes if p.plan.schedule == "parked"]


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [None, 16], ids=["all_parked", "around_the_ring"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, sms, monkeypatch):
    if sms:
        changed_device(monkeypatch, sms=sms, shared_bytes=99 * 2**10)
    with forcing("parked") as passes:
        check(case, order=1)
    assert parked_passes(passes) == ["forward", "backward"]
    plan = passes[1].plan
    assert plan.job_tiles > plan.tile.stages or not sms


@pytest.mark.gpu
@pytest.mark.parametrize("case", [CASES[0], CASES[4], CASES[11]], ids=str)
def test_the_tangent(case):
    with forcing("parked") as passes:
        check_tangent(case)
    assert parked_passes(passes) == ["tangent"]


@pytest.mark.gpu
def test_the_backward_of_frozen_statistics():
    with forcing("parked") as passes:
        check(case_of("frozen", (9, 64, 31, 29), activation="relu"), order=1)
    assert parked_passes(passes) == ["backward"]


@pytest.mark.gpu
def test_a_large_mean_costs_no_digits():
    case = case_of("batch", (9, 64, 61, 59), dtype=FLOAT)
    t = case.tensors()
    t["x"] += 3000
    with forcing("parked") as passes:
        check(case, t, order=1, cancels=True)
    assert parked_passes(passes) == ["forward", "backward"]


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "form"), [("batch", (64,)), ("group", (3, 64))])
def test_a_shift_and_a_learned_slope(kind, form):
    case = case_of(kind, (3, 64, 61, 59), 8, FLOAT)
    t = case.tensors()
    inputs = [v.requires_grad_() for v in (t["x"], t["weight"], randn(form), weights((64,)) / 4)]

    def results():
        y, running = test_shift_and_slope.with_options(case, F, t, *inputs)
        return y, *running, *torch.autograd.grad(y.sin().sum(), inputs)

    with forcing("split"):
        expected = results()
    with forcing("parked") as passes:
        found = results()
    assert parked_passes(passes) == ["forward", "backward"]
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-3, floor=100)  # batch norm's dshift cancels to zero


@pytest.mark.gpu
def test_a_batch_is_counted_once():
    norm = normlib.nn.BatchNorm2d(58, device=DEVICE)
    with forcing("parked") as passes:
        norm(CASES[3].tensors()["x"])
    assert parked_passes(passes) == ["forward"] and norm.num_batches_tracked == 1


@pytest.mark.gpu
def test_it_runs_beside_a_kernel_that_holds_part_of_the_gpu_and_waits_for_it():
    """As a receive does, whose sender waits for this GPU's result."""
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @gluon.jit
    def wait(flag, saw, KIB: gl.constexpr):
        room = gl.allocate_shared_memory(
            gl.int32, [KIB, 256], gl.SwizzledSharedLayout(1, 1, 1, [0])
        )
        room.index(0).store(gl.full([256], 0, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
        tries = 0  # so that a failure does not hang
        while (gl.atomic_add(flag, 0, sem="acquire") == 0) & (tries < 5_000_000):
            tries += 1
        gl.atomic_add(saw, gl.atomic_add(flag, 0))

    device, case = compiler.device_of(0), CASES[0]
    t, held, kib = case.tensors(), device.sms // 4, device.shared_bytes // 1024 * 3 // 4
    flag, saw = torch.ones(1, dtype=torch.int32).cuda(), torch.zeros(1, dtype=torch.int32).cuda()
    with forcing("parked") as passes:
        for is_warm in (False, True):  # loading a kernel would wait for the one that is running
            flag.fill_(not is_warm), saw.zero_()
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                binary = wait[(held,)](flag, saw, kib)
            torch.cuda._sleep(2_000_000)
            case.passes(F, t, 1)
            flag.fill_(1)
            torch.cuda.synchronize()
    assert parked_passes(passes) == ["forward", "backward"]
    assert binary.metadata.shared >= kib * 1024 and saw.item() == held


def test_it_is_chosen_for_channels_last_inputs_that_the_cache_can_hold():
    def schedules(case, device=H100):
        return [prepared.plan.schedule for prepared in prepared_for(case, device).values()]

    medium = case_of("batch", (128, 256, 14, 14))
    assert schedules(medium)[:2] == ["parked", "parked"] and schedules(medium)[2] != "parked"
    assert "parked" not in schedules(case_of("batch", (128, 256, 56, 56)))
    assert "parked" not in schedules(Case("batch", medium.shape, dtype=HALF))
    assert "parked" not in schedules(medium, H100._replace(parks=False))


@pytest.fixture
def planner_would_park(monkeypatch):
    changed_device(monkeypatch, parks=True, sms=8, warp=32)
    monkeypatch.setattr(parking, "_has_failed", False)
    case = case_of("batch", (2, 64, 23, 25))
    assert prepared_for(case)["forward"].plan.schedule == "parked"
    return case


def test_a_triton_without_gluon_gets_another_schedule(planner_would_park, monkeypatch):
    monkeypatch.setattr(parking, "module", lambda: None)
    with forcing() as passes:
        check(planner_would_park, order=1)
    assert len(passes) == 2 and not parked_passes(passes)


def test_a_kernel_that_does_not_compile_costs_only_speed(planner_would_park, monkeypatch):
    class Changed:
        def __getattr__(self, name):
            raise triton.TritonError("Gluon has changed")

        __getitem__ = __getattr__

    monkeypatch.setattr(parking.module(), "parked_kernel", Changed())
    monkeypatch.setattr(compiler, "compiled", compiler.compiled.__wrapped__)
    with forcing() as passes, pytest.warns(UserWarning, match="without its parked schedule"):
        check(planner_would_park, order=1)
    assert parked_passes(passes) == ["forward"] and len(passes) == 3
