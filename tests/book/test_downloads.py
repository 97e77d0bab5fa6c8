"""Downloaded notebooks: how they read, and how they run where normlib is not installed."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig

import pytest

pytestmark = pytest.mark.site
pytest.importorskip("playwright")

from site_fixtures import REPOSITORY, SITE, command, notebook_text  # noqa: E402

from book._tools import LINKED, ROOT  # noqa: E402

pytest_plugins = ["site_fixtures"]

PRETEND = """import torch
torch.cuda.is_available = lambda: True
torch.cuda.get_device_capability = lambda device=None: {capability}
torch.cuda.get_device_name = lambda device=None: {name!r}
"""
# The suite's own setting, and the checkout, would each hide what a reader meets.
BARE = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "PYTHONPATH")}


def test_download_is_plain_markdown(sample):
    prose = notebook_text(sample / "_sources/book/chapter.ipynb", "markdown")
    assert 'pip install ".[notebooks]"' in prose.splitlines()[0]
    for expected in [
        "The answer is 42, and an eighth of it is 5.2.",
        "a link to the API.",
        "| forward | $x$ | $y$ |",
        "The squares $n^2$ rise.",
        "> **Note**\n> \n> 1. A list in an admonition.",
        "<details><summary>A hint</summary>\n\nFolded prose.",
        "<details><summary>Another hint</summary>\n\nMore folded prose.",
        "<details><summary>Show the solution</summary>\n\n```python\nprint(",
        "It is 43.\n```\n\n</details>",
        "    return 2 * x\n```",
    ]:
        assert expected in prose
    for unwanted in ["{eval}", ":::", "```{", "left_out", "<script"]:
        assert unwanted not in prose


def test_download_runs_alone(sample, tmp_path):
    result = command("run", sample / "_sources/book/chapter.ipynb", "--save", tmp_path)
    assert result.returncode == 0, result.stderr
    saved = (tmp_path / "chapter.ipynb").read_text()
    assert "a long line a long line" in saved
    assert "answer + 1" not in notebook_text(tmp_path / "chapter.ipynb", "code")


def test_only_a_reader_who_runs_an_exercise_is_told_that_it_is_blank(sample, tmp_path):
    page = (sample / "book/chapter2.html").read_text()
    assert "correct" in page
    assert "not answered yet" not in page
    result = command("run", sample / "_sources/book/chapter2.ipynb", "--save", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "not answered yet" in (tmp_path / "chapter2.ipynb").read_text()


def test_no_cell_of_the_book_needs_a_solution():
    """Solutions are prose in a notebook, so the names that they define are missing there."""
    notebooks = SITE.parent / LINKED
    assert list(notebooks.glob("*/*.ipynb")), "run `make book` first"
    check = ["ruff", "check", "--isolated", "--select=F821", "--no-respect-gitignore", notebooks]
    result = subprocess.run([sys.executable, "-m", *check], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.fixture
def colab(tmp_path):
    """Runs cells where there is torch and a kernel but no normlib. Git finds the published address
    in a local folder, and may look nowhere else."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(tmp_path / "env")})
    with open(f"{packages}/preinstalled.pth", "w") as paths:
        paths.write("\n".join(site.getsitepackages()))

    def run(cells):
        path = tmp_path / "download.ipynb"
        path.write_text(json.dumps(dict(cells=cells, metadata={}, nbformat=4, nbformat_minor=5)))
        git = {
            "GIT_ALLOW_PROTOCOL": "file",
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{(tmp_path / 'repository').as_uri()}.insteadOf",
            "GIT_CONFIG_VALUE_0": REPOSITORY,
        }
        # ipykernel's own kernel is the Python that runs it, unless the user has installed another.
        alone = {"JUPYTER_DATA_DIR": str(tmp_path / "jupyter"), "PYTHONDONTWRITEBYTECODE": "1"}
        execute = [tmp_path / "env/bin/python", "-c", EXECUTE, path]
        return subprocess.run(
            execute, cwd=tmp_path, env=BARE | git | alone, capture_output=True, text=True
        )

    return run


EXECUTE = """import sys, nbclient, nbformat
notebook = nbclient.execute(nbformat.read(sys.argv[1], 4), kernel_name="python3")
print(*(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", [])))
"""


def cells_of(path):
    return json.loads(path.read_text())["cells"]


@pytest.mark.exhaustive
def test_first_cell_installs_from_git_and_a_chapter_ends_on_a_t4(colab, published, tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "normlib", repository / "normlib")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], [*author, "commit", "--message=Test"]):
        subprocess.run(["git", *step], cwd=repository, check=True, capture_output=True)

    first = cells_of(published / "_sources/book/chapter.ipynb")[1]
    assert "jupyter" not in "".join(first["source"])
    t4 = PRETEND.format(capability=(7, 5), name="Tesla T4")
    where = "import normlib\nprint(normlib.__file__)"
    # The first chapter that times a kernel of its own.
    notebooks = sorted((SITE / "_sources/book/build").glob("*.ipynb"))
    chapter = next(path for path in notebooks if "gpu.compare(" in notebook_text(path, "code"))
    extra = [first | {"id": name, "source": code} for name, code in [("t4", t4), ("at", where)]]
    result = colab([first, extra[0], *cells_of(chapter)[2:], extra[1]])
    assert result.returncode == 0, result.stderr
    assert f"{tmp_path / 'env'}/lib" in result.stdout
    assert result.stdout.count("The Tesla T4 is not used: its compute capability is 7.5") == 1
    assert "tested" in result.stdout
    assert "Recorded:" in result.stdout
    assert "Measured just now" not in result.stdout


@pytest.mark.exhaustive
def test_a_failed_install_stops_at_the_first_cell(colab, published):
    result = colab(cells_of(published / "_sources/book/chapter.ipynb"))
    assert result.returncode == 1
    assert "No module named 'normlib'" in result.stderr


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, "cuda"), ({"TRITON_INTERPRET": "1"}, "The A100 is not used: TRITON_INTERPRET is set")],
)
def test_a_supported_gpu_is_used_unless_the_reader_asks_otherwise(environment, expected):
    code = PRETEND.format(capability=(8, 0), name="A100")
    code += "from normlib._book import gpu\nprint(gpu.DEVICE)"
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=BARE | environment,
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith(expected), result.stderr
