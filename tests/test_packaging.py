"""The package works as a user installs it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "normlib"
TRAIN = """
import torch, normlib
model = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.BatchNorm1d(4))
x = torch.randn(3, 4, 5, requires_grad=True)
def step():
    y = model(x)
    return y, torch.autograd.grad(y.sin().sum(), x)
expected = step()
normlib.convert(model)
torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-4)
print(normlib.__file__, normlib.explain(model[0], x))
"""


def python(*arguments, cwd, first_on_path=ROOT):
    """Run as on a machine that has no GPU."""
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [str(Path(p).resolve()) for p in others if p and Path(p).resolve() != ROOT.resolve()]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join([str(first_on_path), *others]),
    }
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )


def test_it_runs_without_triton_or_the_books_packages(tmp_path):
    hide = "import sys; sys.modules.update(triton=None, matplotlib=None, numpy=None, IPython=None)"
    result = python("-c", hide + TRAIN, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "torch path: Triton is not installed" in result.stdout


def test_the_benchmark_prints_its_tables_without_matplotlib(tmp_path):
    program = "import runpy, sys; sys.modules['matplotlib'] = None\n"
    program += "runpy.run_module('normlib.bench', run_name='__main__')"
    result = python("-c", program, "show", PACKAGE / "bench/results/fused.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Geometric means" in result.stdout and '".[plot]"' in result.stdout


@pytest.mark.exhaustive  # .ci/newest installs the package too
def test_the_wheel_works_outside_the_checkout(tmp_path):
    pytest.importorskip("build.env")  # a folder named build would pass for the package itself
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(PACKAGE, source / "normlib", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")):
        shutil.copy(path, source)
    wanted = {path.relative_to(source) for path in (source / "normlib").rglob("*.*")}
    built = python("-m", "build", "--wheel", "--no-isolation", str(source), cwd=tmp_path)
    assert built.returncode == 0, built.stdout + built.stderr
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert [path for path in wanted if not (site / path).exists()] == []

    trained = python("-c", TRAIN, cwd=tmp_path, first_on_path=site)
    assert trained.returncode == 0, trained.stderr
    assert str(site) in trained.stdout
    program = "import torch; torch.compile(torch.sin, backend='normlib_eager')(torch.ones(1))\n"
    program += "print(torch._dynamo.lookup_backend('normlib').__module__)"
    found = python("-c", program, cwd=tmp_path, first_on_path=site)
    assert found.stdout.split() == ["normlib.graph"], found.stderr
    bench = python("-m", "normlib.bench", cwd=tmp_path, first_on_path=site)
    assert bench.returncode != 0 and "Traceback" not in bench.stderr
    assert "GPU" in bench.stderr
