"""Execute notebooks, each in a fresh kernel. Needs only nbclient, ipykernel and jupytext."""

import argparse
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient

from .kernel import SocketFileManager, own_kernel

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def is_notebook(path: Path) -> bool:
    """In a page with no kernel, jupytext would take the examples for cells."""
    notebook = jupytext.read(path)
    return "kernelspec" in notebook.metadata and any(c.cell_type == "code" for c in notebook.cells)


def execute(path: Path, save: Path | None, timeout: int) -> tuple[float, str | None]:
    """Return the seconds taken and the error, if any. A failed notebook is saved too."""
    notebook = jupytext.read(path)
    client = NotebookClient(
        notebook, kernel_name="python3", kernel_manager_class=SocketFileManager, timeout=timeout
    )
    error = None
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        try:
            client.execute(cwd=folder)
        except Exception as exception:
            error = COLOUR.sub("", f"{type(exception).__name__}: {exception}")
    seconds = time.perf_counter() - start
    if save:
        save.mkdir(parents=True, exist_ok=True)
        notebook.metadata.pop("jupytext", None)
        nbformat.write(notebook, save / f"{path.stem}.ipynb")
    return seconds, error


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m book._tools.run", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="pages without code are skipped")
    parser.add_argument("--jobs", type=int, default=1, help="notebooks at once; 0 is one per core")
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep the executed .ipynb here")
    parser.add_argument("--timeout", type=int, default=600, help="seconds allowed per cell")
    args = parser.parse_args()
    if missing := [str(path) for path in args.files if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    paths = [path for path in args.files if is_notebook(path)]
    if not paths:
        parser.error("none of these files has a code cell")

    jobs = min(args.jobs or os.cpu_count() or 1, len(paths))
    if jobs > 1:
        # Otherwise every kernel's torch takes every core.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    failed = 0
    start = time.perf_counter()
    with own_kernel(), ProcessPoolExecutor(jobs) as pool:
        runs = {pool.submit(execute, path, args.save, args.timeout): path for path in paths}
        for run in as_completed(runs):
            seconds, error = run.result()
            print(f"{'FAILED' if error else 'ok':6} {seconds:6.1f} s  {runs[run]}", flush=True)
            if error:
                failed += 1
                print(error, file=sys.stderr, flush=True)
    print(f"{len(paths) - failed} of {len(paths)} passed in {time.perf_counter() - start:.1f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
