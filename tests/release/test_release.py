"""What users stored with a release still opens, and what they wrote against it still runs."""

import copy
import json
import pickle
import re
import runpy
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import interface
import oracle
import pytest
import torch
from user_model import Labelled, step

import normlib
from normlib import formulas
from normlib.bench import results
from normlib.planner.tuning import RETIRED
from normlib.runtime.tuned import chosen_tuning

HERE = Path(__file__).parent
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, check_device=False)
needs_its_torch = pytest.mark.skipif(torch.__version__ < "2.13", reason="saved by torch 2.13")
OPERATORS_IN = {
    "0.1.0": 4 * ["forward"],
    "0.2.0": 4 * ["forward"],
    "0.2.0/rows": 2 * ["forward"],  # that release exported RMS norm as torch ops
    "0.3.0": 4 * ["norm"],
    "0.3.0/rows": 3 * ["norm"],
}


def each_stored(pattern):
    """Run a test on every release's files of that name."""
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths, pattern
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


def check_step(model, path, device="cpu"):
    values = torch.load(path.with_name("values.pt"))
    close(step(model, values["x"].to(device)), values["step"])


@each_stored("model.pt")
def test_a_pickled_model(path, backend, device):
    model = torch.load(path, weights_only=False).to(device)
    assert isinstance(model[2], Labelled) and model[2].label == "mine"
    assert normlib.explain(model).converted == ("0", "2", "4", "5")
    assert fused_in(model) == ["silu", "leaky_relu"]
    check_step(copy.deepcopy(model), path, device)
    assert b"normlib" not in pickle.dumps(normlib.revert(model))
    assert (type(model[1]), model[3].negative_slope) == (torch.nn.SiLU, 0.3)
    check_step(model.cpu(), path)


def fused_in(model):
    return re.findall(r"with (\w+) fused", str(normlib.explain(model)))


def test_the_stand_ins_of_0_2_0_become_activations_again():
    model = torch.load(HERE / "0.2.0/model.pt", weights_only=False)
    assert [type(model[i]) for i in (1, 3)] == [torch.nn.SiLU, torch.nn.LeakyReLU]
    assert model[0](torch.randn(2, 6, 4, 4)).min() < -1  # SiLU gives nothing under -0.28


@each_stored("rows/model.pt")
def test_a_pickled_model_of_rows(path, backend, device):
    model = torch.load(path, weights_only=False).to(device)
    assert fused_in(model) == ["gelu_tanh", "hardswish", "relu6"]
    check_step(model, path, device)


@needs_its_torch
@each_stored("**/program.pt2")
def test_an_exported_program(path, backend):
    program = torch.export.load(path)
    operators = re.findall(r"target=torch\.ops\.normlib\.(\w+)", str(program.graph))
    assert operators == OPERATORS_IN[str(path.parent.relative_to(HERE))]
    check_step(program.module(), path)


def test_the_operators_schema():
    assert str(torch.ops.normlib.forward.default._schema) == (
        "normlib::forward(Tensor x, Tensor? gamma, Tensor? beta, Tensor? mean, Tensor? var, "
        "SymInt group_width, bool pooled, float eps, str? activation, float negative_slope, "
        "ScalarType out_dtype, bool from_output) -> (Tensor, Tensor)"
    )


@each_stored("results/*.json")
def test_a_benchmark_result(path):
    assert asdict(results.load(path)) | {"format": 1} == json.loads(path.read_text())


@each_stored("tuning.json")
def test_a_record_of_constants(path, monkeypatch):
    monkeypatch.setenv("NORMLIB_TUNING", str(path))
    opened = json.loads(json.dumps(chosen_tuning()._asdict()))
    stored = json.loads(path.read_text())
    assert all(name in RETIRED or opened[name] == value for name, value in stored.items())


@each_stored("signatures.json")
def test_every_parameter_keeps_its_name_place_and_default(path):
    today = interface.signatures()
    for name, stored in json.loads(path.read_text()).items():
        if name == "explain":  # still taken by name (see below), but a model may have one too
            assert today[name][0][0] == "target" and today[name][1:] == stored[1:]
            continue
        positional = [p for p in stored if p[1].startswith("POSITIONAL")]
        assert today[name][: len(positional)] == positional, name
        assert all(p in today[name] for p in stored), name
        added = [p for p in today[name] if p not in stored]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), name


@each_stored("commands.json")
def test_every_flag_and_choice_remains(path):
    today = interface.command_words()
    for name, words in json.loads(path.read_text()).items():
        assert words and set(words) <= set(today[name]), name


@each_stored("formulas.json")
def test_the_formulas(path):
    for name, (arguments, expected) in json.loads(path.read_text()).items():
        function = getattr(formulas, name)
        assert function(**arguments) == function(*arguments.values()) == pytest.approx(expected)


OPTIONS = {"activation": "leaky_relu", "negative_slope": 0.2}
MEMORY = {"out_dtype": torch.float32, "inplace": True}
PLACE = {"device": oracle.DEVICE, "dtype": torch.float32}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("group_norm", {"num_groups": 2}),
        ("instance_norm", {"use_input_stats": True, "momentum": 0.3}),
        ("batch_norm", {"training": True, "momentum": 0.3}),
    ],
)
def test_the_functions(name, settings):
    x = oracle.randn((2, 6, 4, 4))
    names = ["weight", "bias"] + ["running_mean", "running_var"] * (name != "group_norm")
    given = {key: oracle.weights((6,)).abs() for key in names} | settings | {"eps": 0.1} | OPTIONS
    expected = getattr(oracle, name)(x, **given)
    given |= MEMORY | ({"process_group": None} if name == "batch_norm" else {})
    function = getattr(normlib.functional, name)
    assert normlib.explain(function, input=x, **given).path == "triton"
    oracle.assert_close(function(input=x, **given), expected)


@pytest.mark.parametrize(
    "name",
    ["GroupNorm", "SyncBatchNorm"]
    + [f"{kind}Norm{rank}d" for kind in ("Instance", "Batch") for rank in (1, 2, 3)],
)
def test_the_modules(name):
    settings = {"num_features": 6, "momentum": 0.3, "track_running_stats": True}
    if name == "GroupNorm":
        settings = {"num_groups": 2, "num_channels": 6}
    settings |= {"eps": 0.1, "affine": True} | PLACE
    if name == "SyncBatchNorm":
        settings["process_group"] = None
    norm = getattr(normlib.nn, name)(**settings, bias=False, **OPTIONS, **MEMORY)
    assert {key: getattr(norm, key) for key in OPTIONS | MEMORY} == OPTIONS | MEMORY
    x = oracle.randn({"1d": (2, 6, 16), "3d": (2, 6, 2, 2, 4)}.get(name[-2:], (2, 6, 4, 4)))
    expected = torch.nn.functional.leaky_relu(getattr(torch.nn, name)(**settings)(x), 0.2)
    close(norm(input=x), expected)


def test_convert_and_explain(device):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.GELU()).to(device)
    assert list(normlib.explain(target=model).skipped) == ["0"]
    assert normlib.convert(model=model, fuse=True) is model
    normlib.nn.SyncBatchNorm.convert_sync_batchnorm(module=model, process_group=None)
    found = normlib.explain(model[0], oracle.randn((4, 6)))
    assert isinstance(found, normlib.explanation.Explanation) and found.text == str(found)
    assert (found.path, list(found.schedules)[:2]) == ("triton", ["forward", "backward"])
    assert normlib.explain(model).converted == ("0",) and fused_in(model) == ["gelu"]


def run(command, out, monkeypatch):
    module, *flags = command.split()
    monkeypatch.setattr(sys, "argv", [module, *flags, "--out", str(out)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(module, run_name="__main__")
    return stop.value.code


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    "command",
    [
        "normlib.bench",
        "normlib.bench --suite all",
        "normlib.bench --suite workloads flaggems sweep awkward fused --jobs 2 --no-plots",
        "normlib.bench --name vae_mid unet_top --op group --against torch compile",
        "normlib.bench --shape 8x320x64x64 --groups 32 --activation silu --against",
        "normlib.bench --shape 8x4x4 --op instance --layout contiguous channels_last",
        "normlib.bench --dtype float16 bfloat16 float32 float64 --pass forward backward double",
    ],
)
def test_a_command_gets_as_far_as_looking_for_a_gpu(command, tmp_path, monkeypatch, capsys):
    assert run(command, tmp_path, monkeypatch) == 1
    assert "needs a CUDA GPU" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@each_stored("results/workloads.json")
def test_show(path, tmp_path, monkeypatch, capsys):
    assert not run(f"normlib.bench --show {path}", tmp_path, monkeypatch)
    assert "unet_cfg" in capsys.readouterr().out and (tmp_path / "workloads.png").exists()


def test_the_make_targets():
    targets = "test lint sanitize record book page check-site proofs notebooks lab"
    settings = "PYTHON=python PAGE=book/index.md OUT=out SHOTS= SAVE=saved JOBS=2"
    command = ["make", "--dry-run", *targets.split(), *settings.split()]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
