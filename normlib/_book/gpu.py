"""Checks and measurements for the book's kernels: live on a GPU, and recorded without one.

Import this before Triton. Without a GPU that Triton supports, it turns on Triton's interpreter, so
that the same kernels run, slowly, on the CPU.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from normlib import planner
from normlib._book import grading
from normlib.bench import contenders, reference, results, timing
from normlib.bench.cases import Case
from normlib.bench.measure import observe
from normlib.bench.reference import Tensors
from normlib.bench.results import Results, Row
from normlib.dispatch import route


def _why_idle() -> str | None:
    """Why the GPU that torch sees cannot run the book's kernels, if it cannot."""
    if route.INTERPRETING:
        return "TRITON_INTERPRET is set"
    major, minor = torch.cuda.get_device_capability()
    if major < 8 and not torch.version.hip:
        return f"its compute capability is {major}.{minor}, and Triton supports 8.0 and up"
    return None


def _mend_loops() -> None:
    """Triton 3.6's interpreter takes int() of an array for a loop's bound. NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


LIVE = torch.cuda.is_available()
if LIVE and (_reason := _why_idle()):
    LIVE = False
    print(
        f"The {torch.cuda.get_device_name()} is not used: {_reason}.\n"
        "Kernels run on the CPU instead, in Triton's interpreter, and timings are recorded ones."
    )
DEVICE = "cuda" if LIVE else "cpu"

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # or Triton 3.9 warns that it is unset
if not LIVE and not route.INTERPRETING:
    if "triton" in sys.modules:
        raise ImportError("Triton is already imported: restart, and import this module first")
    os.environ["TRITON_INTERPRET"] = "1"
    route.INTERPRETING = True
if not LIVE and any(d.version.startswith("3.6.") for d in metadata.distributions(name="triton")):
    _mend_loops()

# A version of one pass: a function of the inputs, or the name of a contender of the benchmark.
# "normlib:split" is normlib with that schedule forced.
Rung = Callable[[Tensors], Any] | str


def tensors(case: Case) -> Tensors:
    return reference.make_tensors(case, DEVICE)


def plan(case: Case, name: str) -> planner.Plan:
    """How normlib would run that pass of a group, instance or batch norm on an H100."""
    problem = planner.describe(
        name,
        case.shape,
        K=case.shape[1] // case.group_count,
        pooled=case.op == "batch",
        channels_last=case.layout == "channels_last",
        itemsize=getattr(torch, case.dtype).itemsize,
    )
    return planner.choose(problem, planner.H100)


def check(rung: Rung, name: str, *cases: Case) -> None:
    """Raise unless the rung computes that pass on every case. Print the largest error.

    An answer to an exercise must also launch a Triton kernel, or torch's own norm would pass.
    """
    errors = []
    for case in cases:
        t = tensors(case)
        with _schedule(rung):
            run = _runner(rung, name, t)
            errors.append(_checked(run, name, t, reference.expected(name, t)))
            if callable(rung) and grading.UNDER_WAY.get():
                grading.launches(run)
    print(f"tested  {name} on {len(cases)} input{'s' * (len(cases) > 1)}: error {max(errors):.0e}")


def compare(key: str, name: str, rungs: Mapping[str, Rung], cases: Sequence[Case]) -> Results:
    """Check and time each rung on each case. Rows are the benchmark's, with the rung's label as
    ``contender``. If Triton cannot compile a rung, its ``us`` is None and ``note`` says why."""
    return measured(key, lambda: [row for case in cases for row in _race(name, rungs, case)])


def measured(key: str, measure: Callable[[], list[Row]], method: str = timing.METHOD) -> Results:
    """The rows that ``measure`` returns, or without a GPU those it returned when recorded."""
    if not LIVE:
        return recorded(key)
    found = Results(key, results.environment(), "make record", method, measure())
    if folder := os.environ.get("NORMLIB_RECORD"):
        found.save(Path(folder))
    _say_once(f"Measured just now: {found.machine}.")
    return found


def recorded(suite: str) -> Results:
    """Results that take too long to measure in a notebook, or that need a GPU."""
    found = results.recorded(suite)
    _say_once(f"Recorded: {found.machine}.")
    return found


@cache
def _say_once(text: str) -> None:
    print(text)


def _race(name: str, rungs: Mapping[str, Rung], case: Case) -> list[Row]:
    from triton.errors import TritonError

    from normlib.bench.floor import floor_us

    rows = []
    floor = round(floor_us(name, case.bytes), 2)
    with torch.cuda.stream(timing.stream()):
        t = tensors(case)
        want = reference.expected(name, t)
        for label, rung in rungs.items():
            row: Row = asdict(case) | {"pass": name, "contender": label, "floor_us": floor}
            try:
                with _schedule(rung):
                    run = _runner(rung, name, t)
                    peer = isinstance(rung, str) and not rung.startswith("normlib")
                    row |= observe(run, _checked(run, name, t, want, strict=not peer))
            except TritonError as refusal:
                row |= {"us": None, "note": str(refusal).strip().splitlines()[-1]}
            rows.append(row)
    torch.cuda.empty_cache()
    return rows


def _runner(rung: Rung, name: str, t: Tensors) -> Callable[[], Any]:
    if not isinstance(rung, str):
        return lambda: rung(t)
    on_device = {"normlib": contenders.normlib, "torch": contenders.eager}.get(rung.split(":")[0])
    norm = on_device(t.case, DEVICE) if on_device else contenders.CONTENDERS[rung](t.case)
    return reference.pass_of(norm, name, t)


def _schedule(rung: Rung) -> Any:
    from normlib.runtime import planned_by

    forced = rung.partition(":")[2] if isinstance(rung, str) else ""
    return planned_by(lambda p, device: planner.choose(p, device, forced or None))


def _checked(
    run: Callable[[], Any], name: str, t: Tensors, want: list[torch.Tensor], strict: bool = True
) -> float:
    got = run()
    error = reference.error([got] if isinstance(got, torch.Tensor) else got, want)
    if strict and error > reference.tolerance(t.case, name):
        raise AssertionError(f"{name} on {t.case}: the relative error is {error:.1e}")
    return error
