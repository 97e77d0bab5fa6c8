"""The tuner. Its plans really run, and its search is given made-up times."""

import json
import math
from contextlib import closing
from dataclasses import replace

import pytest

from normlib import planner
from normlib.bench import cases, pool, timing
from normlib.bench.tuner import candidates, clock, command, report
from normlib.bench.tuner.search import Search, Task
from normlib.planner import H100
from normlib.planner.tuning import Tuning

compiler = pytest.importorskip("normlib.runtime.compiler")
tuned = pytest.importorskip("normlib.runtime.tuned")


def trial_of(case, name, device, monkeypatch):
    monkeypatch.setattr(timing, "gpu_us", lambda run, repeats: 1.0)
    hardware = compiler.device_of(0)
    problem = clock.describe(task := Task(case, name, "tune"), hardware)
    return clock.Trial(task, problem, device.type), problem, hardware


@pytest.mark.parametrize(
    "case, name",
    [
        (cases.shaped("group", "1x3x136", 1), "forward"),
        (replace(cases.shaped("batch", "2x6x20"), layout="channels_last"), "backward"),
        (replace(cases.shaped("instance", "2x1x8"), extra="mask"), "forward"),
        (replace(cases.shaped("layer", "9x40"), extra="residual"), "backward"),
        (cases.shaped("rms", "9x40"), "double"),
    ],
    ids=str,
)
def test_candidates_run_and_are_right(case, name, device, monkeypatch):
    trial, problem, hardware = trial_of(case, name, device, monkeypatch)
    first = [planner.choose(problem, hardware), *candidates.other_schedules(problem, hardware)]
    # Those with other sizes. The interpreter would run the rest just as it ran the first.
    near = [new for plan in first for new in candidates.neighbours(plan, hardware)]
    plans = {(p.schedule, p.tile[:3], p.job_tiles): p for p in near + first}
    assert len(plans) > len(first) and {trial.time(plan) for plan in plans.values()} == {1.0}


@pytest.mark.parametrize("schedule", planner.EVERY_SCHEDULE)
def test_every_schedule_has_neighbours(schedule):
    shape = (4096, 512) if schedule == "rows" else (2, 512, 4096)
    K = 512 if schedule == "rows" else 16
    plan = planner.choose(planner.describe("forward", shape, K, False, True, 2), H100, schedule)
    assert planner.adjusted(plan, plan, H100) == plan
    near = list(candidates.neighbours(plan, H100))
    assert {new.schedule for new in near} == {schedule}
    assert len({new.tile for new in near}) > 3


def test_a_plan_that_writes_nothing_gets_no_time(device, monkeypatch):
    trial, problem, hardware = trial_of(
        cases.shaped("batch", "4x4"), "forward", device, monkeypatch
    )
    plan = planner.choose(problem, hardware)
    assert trial.time(plan) == 1.0
    assert trial.time(plan._replace(launches=())).startswith("WrongResult")


def searched(us, halves=("tune",), seconds=10**6, earlier=()):
    """A visit takes one second."""
    now, timed = [0], []

    def fake(visits, deadline):
        for task, plans in visits:
            now[0] += 1
            timed.extend((task, candidates.key_of(plan)) for plan in plans)
            yield (task, plans), [us(task, plan) for plan in plans]

    widths = {"tune": (1024, 2048, 4096), "report": (2560, 3072, 3584)}
    tasks = [
        Task(cases.shaped("rms", f"16384x{width}"), "forward", half)
        for half in halves
        for width in widths[half]
    ]
    search = Search(tasks, H100, clock.describe, fake, lambda: now[0])
    search.resume(earlier)
    search.run(seconds)
    return search, timed


def liking(elements):
    """Times that are least with so many elements in a thread."""

    def us(task, plan):
        off = abs(math.log2(plan.tile.elements / (32 * plan.tile.warps) / elements))
        return 10 + off if plan.schedule == "rows" else 99.0

    return us


def test_the_search_finds_the_constant_and_the_gap():
    least = Tuning().row_elements[0] // 4
    search, timed = searched(liking(least), ("tune", "report"))
    assert search.record == Tuning(row_elements=(least, *Tuning().row_elements[1:]))
    assert len(timed) == len(set(timed))
    text = report.table([row | {"floor_us": 6.0} for row in search.rows()])
    lines = [line.split() for line in text.splitlines()]
    assert lines[-1][:2] + lines[-1][3:] == ["report", "3", "1.200x", "1.000x"]
    assert ["forward", "rows", "6", "1.20x", "1.20x", "0.50", "0.60", "0.60"] in lines


def test_the_reporting_half_can_only_refuse_a_record_that_fails():
    usual = Tuning().row_elements[0]
    better, same = liking(usual // 2), liking(usual)

    def report_gains(task, plan):
        return (better if task.half == "report" else same)(task, plan)

    def report_fails(task, plan):
        fails = task.half == "report" and same(task, plan) > 10
        return "WrongResult: off" if fails else better(task, plan)

    for us in (report_gains, report_fails):
        assert searched(us, ("tune", "report"))[0].record == Tuning()


def test_a_resumed_search_times_nothing_twice_and_ends_the_same():
    us = liking(Tuning().row_elements[0] // 2)
    (whole, _), (first, before) = searched(us), searched(us, seconds=2)
    second, after = searched(us, earlier=json.loads(json.dumps(first.rows())))
    assert before and after and set(before).isdisjoint(after)
    assert first.record == Tuning() != second.record == whole.record


def test_a_plan_that_kills_its_process_costs_only_itself(monkeypatch):
    task = Task(cases.shaped("batch", "8x64x32x32"), "forward", "tune")
    plans = candidates.other_schedules(clock.describe(task, H100), H100)

    def call(worker, work, timeout):
        if work.func is clock.compile_kernel:
            return pool.Failure("refused") if work.args[1].schedule == "whole" else None
        deadly = any(plan.schedule == "lag" for plan in work.args[2])
        return pool.Failure("died") if deadly else [1.0] * len(work.args[2])

    monkeypatch.setattr(pool.Worker, "start", lambda worker: None)
    monkeypatch.setattr(pool.Worker, "call", call)
    with closing(clock.GpuClock(H100, None, jobs=2)) as timer:
        ((_, times),) = timer([(task, plans)], deadline=clock.time.monotonic() + 600)
    assert times == ["refused", "died", 1.0]


def test_a_written_record_reaches_the_planner(tmp_path, monkeypatch, capsys):
    record = Tuning(thread_bytes=32, slab_share=0.27, light_registers=80, lag_tile_factor=(2, 2, 2))
    command.write_record(record, Tuning(), path := tmp_path / "tuning.json")
    assert f"NORMLIB_TUNING={path}" in capsys.readouterr().out
    monkeypatch.setenv("NORMLIB_TUNING", str(path))
    assert compiler.device_of.__wrapped__(0).tuning == record


def test_a_retired_constant_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMLIB_TUNING", str(path := tmp_path / "old.json"))
    path.write_text('{"bygone_bytes": [1, 2], "thread_bytes": 32}')
    monkeypatch.setattr(tuned, "RETIRED", ("bygone_bytes",))
    assert tuned.chosen_tuning() == Tuning(thread_bytes=32)


def test_every_step_of_the_search_can_be_loaded():
    for name, value in candidates.changes(Tuning()):
        assert tuned.checked(name, json.loads(json.dumps(value))) == value


@pytest.mark.parametrize(
    "text, cause",
    [
        (None, "No such file"),
        ("{", "Expecting"),
        ("[]", "an object of constants"),
        ('{"speed": 11}', "no constant speed"),
        ('{"thread_byte": 64}', "no constant thread_byte; did you mean thread_bytes"),
        ('{"thread_bytes": 64.0}', "thread_bytes must be positive and like 64"),
        ('{"slab_share": NaN}', "slab_share must be positive"),
        ('{"lag_tile_factor": [2, 2]}', "lag_tile_factor must be"),
        ('{"thread_bytes": 48}', "powers of two"),
    ],
)
def test_a_bad_record_is_named(tmp_path, monkeypatch, text, cause):
    monkeypatch.setenv("NORMLIB_TUNING", str(path := tmp_path / "mine.json"))
    if text:
        path.write_text(text)
    with pytest.raises(ValueError, match=f"NORMLIB_TUNING=.*mine.json.*{cause}"):
        tuned.chosen_tuning()
