"""`python -m normlib.check` reaches the planner's tilings, and tells right from wrong."""

import math
import random
import sys

import pytest
import torch
from oracle import DEVICE

from normlib import functional, planner
from normlib.check import __main__ as command
from normlib.check.tilings import PASSES, Family, cover, kernels_of
from normlib.check.trial import Trial
from normlib.planner import H100
from normlib.runtime import passes

TRIALS = [
    Trial((8, 6, 2), None, False, "float32"),
    Trial((2, 1, 1), None, False, "float16"),
    Trial((3, 6, 5), 2, True, "float64"),
    Trial((5, 4, 1), 2, False, "float16", "silu", order=1),
]
WITH_OPTIONS = [
    Trial((5, 12, 1), 1, False, "float32", option="rms"),
    Trial((3, 6, 9), 2, True, "float32", option="mask"),
    Trial((3, 6, 9), None, False, "float16", "gelu_tanh", option="residual"),
]


def status(trials, deadline=math.inf):
    return command.run(iter(trials), len(trials), deadline, DEVICE.type)


def test_right_calls_pass(capsys):
    assert status(TRIALS + WITH_OPTIONS) == 0
    assert capsys.readouterr().out == "0 of 7 calls were wrong.\n"


def test_it_stops_when_its_time_is_up(capsys):
    assert status(TRIALS, deadline=0) == 0
    assert capsys.readouterr().out == "0 of 1 calls were wrong. --full runs every tiling.\n"


def swapped(gradient):
    return gradient.flip(0)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda y, weight: y * 1.0001, "y is off by 0.0001"),
        (lambda y, weight: y * math.nan, "y is off by nan"),
        (lambda y, weight: (weight.register_hook(swapped), y)[1], "dweight is off by"),
        (lambda y, weight: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_call_is_printed_as_a_command(spoil, fault, monkeypatch, capsys):
    right = functional.batch_norm

    def wrong(x, mean, var, weight, *args, **kwargs):
        return spoil(right(x, mean, var, weight, *args, **kwargs), weight)

    monkeypatch.setattr(functional, "batch_norm", wrong)
    assert status(TRIALS[::2]) == 1
    line, summary = capsys.readouterr().out.strip().splitlines()
    assert f"print({TRIALS[0]}.errors())" in line and f"# {fault}" in line
    assert summary == "1 of 2 calls were wrong."


@pytest.mark.parametrize("wrong", [0, 1])
def test_a_full_gpu_is_neither_a_wrong_call_nor_a_pass(wrong, monkeypatch, capsys):
    def full(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    right = functional.group_norm
    monkeypatch.setattr(functional, "batch_norm", full)
    monkeypatch.setattr(functional, "group_norm", lambda *a, **k: right(*a, **k) + wrong)
    assert status(TRIALS[:3]) == (1 if wrong else 2)
    assert capsys.readouterr().out.splitlines()[-2:] == [
        f"{wrong} of 1 calls were wrong.",
        "2 more ran out of GPU memory, and could not be checked.",
    ]


@pytest.mark.parametrize("trial", TRIALS + WITH_OPTIONS, ids=str)
def test_the_kernels_compiled_ahead_are_those_that_run(trial, monkeypatch):
    ahead, ran, run = kernels_of(trial, passes.device_of(0)), [], passes.Prepared.run
    monkeypatch.setattr(passes.Prepared, "run", lambda p, *a: ran.extend(p.kernels) or run(p, *a))
    trial.errors(DEVICE.type)
    assert ran[: len(ahead)] == ahead  # a curved activation's double backward ends in a backward


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_trials_reach_the_tilings_of_other_shapes(channels_last):
    """For batch norm in half precision, which is where a miscompilation was found."""

    def tilings(shape, names=(*PASSES, "tangent"), gated=False):
        problems = (planner.describe(name, shape, 1, True, channels_last, 2) for name in names)
        plans = (planner.choose(p._replace(gated=gated), H100) for p in problems)
        return set().union(*map(planner.tilings, plans))

    trials, count = cover(Family("float16", channels_last, pooled=True), H100)
    names = {t: ("tangent",) if t.forward_mode else PASSES[: t.order + 1] for t in trials}
    found = (tilings(t.shape, names[t], bool(t.activation)) for t in trials)
    reached = set().union(*found)
    assert len(reached) == count
    rng = random.Random(0)
    sizes = [(2 ** rng.randint(1, 8), rng.randint(1, 64), rng.randint(1, 56)) for _ in range(500)]
    others = [tilings((N, 8 * C, side * side)) for N, C, side in sizes]
    assert tilings((32, 32, 49)) <= reached
    assert sum(own <= reached for own in others) >= 0.95 * len(others)


def test_a_gpu_with_a_small_cache_is_tried_beyond_the_other_thresholds():
    device = H100._replace(l2_bytes=2**20)
    trials, _ = cover(Family("float64", channels_last=True, pooled=True), device)
    assert max(8 * math.prod(trial.shape) for trial in trials) >= device.tuning.pair_bytes


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["check", "--full"])
    with pytest.raises(SystemExit) as stop:
        command.main()
    assert stop.value.code == 2 and "needs a CUDA GPU" in capsys.readouterr().err
