"""The whole-model benchmark, on the tiny version of each model."""

import argparse
import sys

import pytest
import torch

import normlib
from normlib.bench import cli, pool, results
from normlib.bench.cases import LAYOUTS
from normlib.bench.models import command, measure, report
from normlib.bench.models.contenders import CONTENDERS, NORMS, Contender
from normlib.bench.models.measure import Entry, step_of
from normlib.bench.models.zoo import MODELS

pytestmark = pytest.mark.usefixtures("torch_path")
WITH_GRAPHS = "compile_graphs", "normlib_graphs"


def tiny(model, contender, layout="contiguous"):
    if package := MODELS[model].package:
        pytest.importorskip(package)
    return step_of(Entry(model, contender, layout, "float64"), "cpu", tiny=True)


def norms(step):
    return [module for module in step.network.modules() if isinstance(module, NORMS)]


def parsed(flags):
    command.add_arguments(parser := argparse.ArgumentParser())
    return parser.parse_args(flags.split())


@pytest.mark.parametrize("model", MODELS)
def test_every_entry_of_a_model_computes_the_same(model):
    original, converted = tiny(model, "torch"), tiny(model, "normlib", "channels_last")
    converted()
    assert converted.work.inputs[0].stride(1) == 1 and norms(converted)
    torch.testing.assert_close(converted.outcome(), original.outcome())


@pytest.mark.parametrize(
    ("model", "contender"), [("critic", "normlib"), ("stack", "normlib_inplace")]
)
def test_fusion_changes_no_output_or_gradient(model, contender):
    original, fused = tiny(model, "torch"), tiny(model, contender, "channels_last")
    assert str(normlib.explain(fused.network)).count("with leaky_relu fused") == len(norms(fused))
    assert list(fused.network.state_dict()) == list(original.network.state_dict())
    torch.testing.assert_close(fused.outcome(), original.outcome())


@pytest.mark.parametrize("model", ["critic", "stack"])
def test_the_limit_has_no_norms(model):
    step = tiny(model, "no_norm")
    step()
    assert not norms(step)


def test_the_limit_keeps_an_activation_that_a_norm_holds():
    network = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.GroupNorm(2, 4))
    network[1].act = torch.nn.ReLU()
    x = torch.randn(2, 4, 8)
    assert torch.equal(CONTENDERS["no_norm"].adapt(network, None)(x), x.relu())


def test_a_wrong_or_failing_contender_costs_only_its_row(monkeypatch):
    def wrong_slope(network, model):
        network[2].negative_slope = 0.5
        return network

    monkeypatch.setitem(CONTENDERS, "wrong", Contender("", wrong_slope))
    monkeypatch.setitem(CONTENDERS, "broken", Contender("", lambda network, model: network[99]))
    who = "torch", "broken", "normlib_eager", "wrong", "no_norm"
    entries = tuple(Entry("critic", contender, "contiguous") for contender in who)
    rows = report.judged(measure.measure(measure.Race(entries, 0, "cpu", tiny=True)))
    assert [row["matches"] for row in rows] == [True, None, True, False, None]
    assert [row.get("rounds") for row in rows] == [9, None, 9, 9, 9]
    assert rows[1]["note"].startswith("IndexError") and rows[1]["ms"] is None


def test_the_table_shows_the_faster_right_layout_and_every_note():
    def row(contender, layout, ms, error=0.01, **more):
        memory = {"peak_bytes": 2e6, "kept_bytes": 1e6}
        errors = {"output_error": error, "gradient_error": None}
        return Entry("vae", contender, layout)._asdict() | {"ms": ms} | memory | errors | more

    rows = [
        row("torch", "contiguous", 90),
        row("torch", "channels_last", 100),
        row("compile", "contiguous", None, note="refused"),
        row("normlib", "contiguous", 60, spread=0.05, speedup=1.49, margin=0.012),
        row("normlib", "channels_last", 45, error=None),
    ]
    lines = report.table(report.judged(rows)).splitlines()[1:]
    assert [" ".join(line.split()) for line in lines] == [
        "vae torch contiguous 90.0 - 1.00x - 2 1 1.0e-02 - yes",
        "vae normlib contiguous 60.0 5.0% 1.490x ±1.2% - 2 1 1.0e-02 - yes",
        "vae compile contiguous: refused",
        "vae normlib channels_last: does not match",
        "",
        "contender over model speed peak memory speed on the GPU",
        "normlib torch vae 1.490x ±1.2% 1.00x -",
    ]


def test_each_backend_is_set_against_its_rival_where_both_are_right():
    def row(model, contender, ms, peak=4e6, layout="contiguous", **more):
        measured = {"ms": ms, "gpu_ms": ms if ms == 40 else 10, "peak_bytes": peak, "matches": True}
        return Entry(model, contender, layout)._asdict() | measured | more

    paired = {"over": "compile", "speedup": 2.0, "margin": 0.01}
    rows = [
        *(row(model, "compile", 40) for model in ("vae", "bit", "dynunet", "stack")),
        row("vae", "normlib_inductor", 21, peak=1e6, **paired),
        row("bit", "normlib_inductor", 80, layout="channels_last", **paired),  # not in its rounds
        row("dynunet", "normlib_inductor", 1, matches=False),
        row("stack", "normlib_inductor", 1),
    ]
    lines = report.summary(rows)[1].splitlines()[1:]
    assert [" ".join(line.split()[2:]) for line in lines] == [
        "vae 2.000x ±1.0% 0.25x 4.00x",
        "bit 0.50x 1.00x 4.00x",
        "geometric mean of 2 1.000x 0.500x 4.000x",
        "worst 0.500x 1.000x 4.000x",
    ]


def test_an_error_within_one_rounding_matches_however_small_eagers_is():
    errors = {"torch": 0.0004, "compile": 0.003, "normlib": 0.005}
    rows = [
        Entry("vae", who, "contiguous")._asdict() | {"output_error": error}
        for who, error in errors.items()
    ]
    assert [row["matches"] for row in report.judged(rows)] == [True, True, False]


def test_a_backend_is_not_blamed_for_a_model_that_torch_cannot_trace():
    notes = {
        ("meanflow", "compile"): "TorchRuntimeError: <function group_norm at 0x7f1d>",
        ("meanflow", "normlib_eager"): "TorchRuntimeError: <function group_norm at 0x7fc3>",
        ("meanflow", "normlib_converted"): "a fault of its own",
        ("vae", "normlib_eager"): "TorchRuntimeError: <function group_norm at 0x7f1d>",
    }
    rows = [
        Entry(*key, "contiguous")._asdict() | {"note": note, "matches": None}
        for key, note in notes.items()
    ]
    assert report.unproven(rows) == rows[2:]
    assert report.unproven(results.recorded("models").rows) == []


@pytest.mark.parametrize("note", ["its process died", "stopped after 9 s", "ImportError: timm"])
def test_any_other_failure_counts_although_torch_compile_shares_it(note):
    rows = [
        Entry("vae", who, "contiguous")._asdict() | {"note": note, "matches": None}
        for who in ("compile", "torch", "normlib_inductor")
    ]
    assert report.unproven(rows) == rows[1:]


def test_gpu_times_are_compared_in_the_layouts_that_have_the_least():
    times = [(30, 8), (31, 6), (41, 2), (40, 5)]
    entries = [Entry("vae", who, layout) for who in report.ALWAYS for layout in LAYOUTS]
    rows = [
        entry._asdict() | {"ms": ms, "gpu_ms": gpu_ms, "matches": True}
        for entry, (ms, gpu_ms) in zip(entries, times, strict=True)
    ]
    assert report.summary(rows)[1].split()[-3:] == ["0.75x", "-", "3.00x"]


def test_eager_contenders_share_a_race_and_compiled_ones_do_not():
    flags = "--model stack --against compile normlib_eager normlib_inductor"
    races = command.plan_races(parsed(flags))
    assert [[entry[1:3] for entry in race.entries] for race in races] == [
        [(who, way) for who in ("torch", "normlib", "normlib_eager") for way in LAYOUTS],
        *([("compile", way), ("normlib_inductor", way)] for way in LAYOUTS),
    ]


@pytest.mark.parametrize(
    "flags, others",
    [
        ("", {"compile", "no_norm", "normlib_eager", "normlib_inductor", *WITH_GRAPHS}),
        ("--against", set()),
        ("--against normlib_eager", {"normlib_eager"}),
    ],
)
def test_who_runs(flags, others, monkeypatch):
    monkeypatch.setattr(type(MODELS["vae"]), "is_installed", True)
    races = command.plan_races(parsed(f"--model vae {flags}"))
    assert {e.contender for race in races for e in race.entries} == {"torch", "normlib", *others}


def test_inductor_can_be_spared_a_layout():
    eager, *compiled = command.plan_races(parsed("--model stack --compile-layout channels_last"))
    assert {entry.layout for entry in eager.entries} == {"contiguous", "channels_last"}
    assert {entry.layout for race in compiled for entry in race.entries} == {"channels_last"}


def test_a_missing_library_is_skipped_with_advice(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "monai", None)
    (race,) = command.plan_races(parsed("--model dynunet critic --against"))
    assert race.entries[0].model == "critic" and "pip install monai" in capsys.readouterr().err


def test_results_are_written_as_they_come_and_only_a_failed_model_is_resumed(monkeypatch, tmp_path):
    recorded = results.recorded("models")

    def finish(jobs, processes):
        yield [r for r in recorded.where(model="stack") if r["contender"] in report.ALWAYS]
        assert len(results.load(tmp_path / "models.json").rows) == 4
        yield pool.Failure("its process died")

    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr(cli, "get_ready", lambda out: None)
    monkeypatch.setattr(results, "environment", lambda packages: recorded.environment)
    monkeypatch.setattr(pool, "run", finish)
    args = parsed("--model stack critic --against")
    args.out, args.command = tmp_path, ""
    with pytest.raises(cli.Failed, match="model: critic torch contiguous"):
        command.run(args)
    found = results.load(tmp_path / "models.json")
    assert [row["matches"] for row in found.rows] == [True] * 4 + [None] * 4
    assert {row["note"] for row in found.where(model="critic")} == {"its process died"}

    def resume(jobs, processes):
        assert [job.label for job in jobs] == ["critic"]
        yield [r for r in recorded.where(model="critic") if r["contender"] in report.ALWAYS]

    monkeypatch.setattr(pool, "run", resume)
    args.resume = True
    command.run(args)
    assert [row["matches"] for row in results.load(tmp_path / "models.json").rows] == [True] * 8
    monkeypatch.setattr(results, "environment", lambda _: recorded.environment | {"gpu": "another"})
    with pytest.raises(cli.BadInput, match="would mix results.*another"):
        command.run(args)
