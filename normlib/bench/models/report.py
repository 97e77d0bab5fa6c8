"""Judge the rows of the whole-model benchmark, and print them."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

import torch

from normlib.bench.models.contenders import CONTENDERS
from normlib.bench.models.contest import ERRORS
from normlib.bench.models.zoo import MODELS
from normlib.bench.report import columns
from normlib.bench.results import Row

ALWAYS = ("torch", "normlib")  # the contenders that need no asking
OURS = ("normlib", "normlib_eager", "normlib_inductor")  # those that need no change to a model
HEADS = ["ms", "spread", "vs eager", "first call s", "peak MB", "kept MB"]
HEADS += ["output error", "gradient error", "matches"]
ERROR_FACTOR = 2  # how many times eager's error a contender may have
TRACING_ERROR = "TorchRuntimeError"  # what torch.compile raises for an op that it cannot trace


def is_close(row: Row, eager: Sequence[Row], training: bool, least: float = 0) -> bool | None:
    """Whether it is about as close to the reference as eager is, or within ``least`` of it.

    None where there is nothing to compare.
    """
    fields = ERRORS if training else ERRORS[:1]
    eager = [r for r in eager if None not in map(r.get, fields)]
    if "note" in row or not eager:
        return None
    allowed = {f: max(least, *(ERROR_FACTOR * r[f] for r in eager)) for f in fields}
    return all(row[field] is not None and row[field] <= allowed[field] for field in fields)


def judged(rows: Sequence[Row]) -> list[Row]:
    """The rows by model, each with ``matches``."""

    def matches(row: Row) -> bool | None:
        if row["contender"] == "no_norm":
            return None
        eager = [r for r in rows if (r["model"], r["contender"]) == (row["model"], "torch")]
        training = MODELS[row["model"]].loss is not None
        # If the output is a long sum, eager's error can be tiny by luck. So always allow this much.
        one_rounding = torch.finfo(getattr(torch, row["dtype"])).eps / 2
        return is_close(row, eager, training, one_rounding)

    order = [row["model"] for row in rows]
    by_model = sorted(rows, key=lambda row: order.index(row["model"]))
    return [row | {"matches": matches(row)} for row in by_model]


def unproven(rows: Sequence[Row]) -> list[Row]:
    """Eager torch's and normlib's rows that are not known to match.

    One failure is excused. If torch cannot trace a model, a backend never gets a graph, and raises
    the same error as plain torch.compile. Other errors count even if torch.compile has them too:
    when normlib crashes a process, every contender in that process gets the same note.
    """

    def failure(row: Row) -> tuple[str, str]:
        # An error can quote a function's address, which differs from one process to the next.
        return row["model"], re.sub(r"0x\w+", "", row.get("note", ""))

    untraceable = {
        failure(row)
        for row in rows
        if row["contender"] == "compile" and row.get("note", "").startswith(TRACING_ERROR)
    }
    ours = (row for row in rows if row["contender"].startswith(ALWAYS))
    return [row for row in ours if not row["matches"] and failure(row) not in untraceable]


def best(rows: Sequence[Row], clock: str = "ms") -> dict[tuple[str, str], Row]:
    """By model and contender, the row of the faster layout. A right result beats a wrong one.

    ``clock`` is ``"ms"`` or ``"gpu_ms"``. For a step that waits for the host, the two may disagree
    on which layout is faster.
    """

    def rank(row: Row) -> tuple[bool, float]:
        return row["matches"] is False, row[clock]

    found: dict[tuple[str, str], Row] = {}
    for row in rows:
        key = row["model"], row["contender"]
        if row.get(clock) and (key not in found or rank(row) < rank(found[key])):
            found[key] = row
    return found


def lead(row: Row, rival: Row | None) -> tuple[float, str]:
    """Its speed over the rival's, and that in words: with a margin if they took turns."""
    if not rival or not rival["ms"] or not row["ms"]:
        return math.nan, "-"
    # An eager race has both layouts, and a compiled one has one.
    together = rival["contender"] == "torch" or rival["layout"] == row["layout"]
    if row.get("margin") and row.get("over", "torch") == rival["contender"] and together:
        return row["speedup"], f"{row['speedup']:.3f}x ±{row['margin']:.1%}"
    return (speed := ratio("ms", rival, row)), f"{speed:.2f}x"


def cells(row: Row, eager: Row | None) -> list[str]:
    """The columns of `HEADS`."""

    def cell(field: str, form: str, unit: float = 1) -> str:
        return "-" if row.get(field) is None else format(row[field] / unit, form)

    time = cell("ms", ".1f"), cell("spread", ".1%"), lead(row, eager)[1], cell("first_s", ".1f")
    memory = [cell(field, ".0f", 1e6) for field in ("peak_bytes", "kept_bytes")]
    verdict = {True: "yes", False: "NO", None: "-"}[row["matches"]]
    return [*time, *memory, *(cell(field, ".1e") for field in ERRORS), verdict]


def table(rows: Sequence[Row]) -> str:
    fastest, lines = best(rows), [["model", "contender", "layout", *HEADS]]
    for (model, contender), row in fastest.items():
        lines.append([model, contender, row["layout"], *cells(row, fastest.get((model, "torch")))])
    notes = [f"{label(row)}: {row['note']}" for row in rows if "note" in row]
    wrong = [f"{label(row)}: does not match" for row in rows if row["matches"] is False]
    if any(row.get("gpu_ms") for row in rows):  # older results have none
        times = [f"{row['gpu_ms']:.1f}" if row.get("gpu_ms") else "-" for row in fastest.values()]
        lines = [
            [*line[:4], gpu, *line[4:]] for line, gpu in zip(lines, ["GPU ms", *times], strict=True)
        ]
    return "\n".join([columns(lines, left=3), *notes, *wrong, *summary(rows)])


def summary(rows: Sequence[Row]) -> list[str]:
    """Each of normlib's ways against its rival, on the models of others where both are right."""
    rows = [row for row in rows if row["matches"] and MODELS[row["model"]].package]
    right, busy = best(rows), best(rows, "gpu_ms")
    lines = [["contender", "over", "model", "speed", "peak memory", "speed on the GPU"]]
    for who in (*OURS, "normlib_converted_eager", "normlib_converted", "normlib_graphs"):
        over = CONTENDERS[who].rival
        models = [model for model, own in right if own == who and (model, over) in right]
        pairs = [(right[model, who], right[model, over]) for model in models]
        leads = [lead(*pair) for pair in pairs]
        # CUDA graphs take their memory once, so a step's peak says nothing of it.
        peaks = [
            math.nan if CONTENDERS[who].graphs else ratio("peak_bytes", *pair) for pair in pairs
        ]
        on_gpu = [ratio("gpu_ms", busy.get((m, over), {}), busy.get((m, who), {})) for m in models]
        for model, (_, speed), *others in zip(models, leads, peaks, on_gpu, strict=True):
            lines.append([who, over, model, speed, *(times(value, 2) for value in others)])
        if len(speeds := [speed for speed, _ in leads]) > 1:
            means = (times(math.exp(fmean(map(math.log, v))), 3) for v in (speeds, peaks, on_gpu))
            lines.append([who, over, f"geometric mean of {len(models)}", *means])
            worst = min(speeds), max(peaks), min(on_gpu)
            lines.append([who, over, "worst", *(times(value, 3) for value in worst)])
    return ["", columns(lines, left=3)] if lines[1:] else []


def ratio(field: str, above: Row, below: Row) -> float:
    return above[field] / below[field] if above.get(field) and below.get(field) else math.nan


def times(value: float, digits: int) -> str:
    return "-" if math.isnan(value) else f"{value:.{digits}f}x"


def label(row: Row) -> str:
    return "{model} {contender} {layout}".format(**row)
