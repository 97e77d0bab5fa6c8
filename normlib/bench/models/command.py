"""Time whole steps of real models with normlib, torch eager and torch.compile."""

import argparse
import os
import sys
from contextlib import closing
from functools import partial

from normlib.bench import cli, pool, results, show, timing
from normlib.bench.cases import LAYOUTS
from normlib.bench.models import measure, report
from normlib.bench.models.contenders import CONTENDERS
from normlib.bench.models.measure import Entry, Race
from normlib.bench.models.zoo import MODELS

OPTIONAL = [name for name in CONTENDERS if name not in report.ALWAYS]
METHOD = (
    "ms: the wall-clock time of a synchronized step, with random weights, no optimizer and "
    "cudnn.benchmark off. Inference has bfloat16 weights, and training runs under bfloat16 "
    "autocast. A model's eager contenders share a process, and their speedup is over torch in its "
    "faster layout. Its compiled ones share a process for each layout, and theirs is over "
    "compile, with CUDA graphs if they have them. gpu_ms: the time in a step for which the GPU ran "
    "anything, by torch.profiler, after all timing. "
    f"{timing.ROUNDS_METHOD} first_s: the first step's time, with whatever caches there "
    "were and while other jobs compiled. peak_bytes: the most memory held during "
    "a step, and kept_bytes: that held after its forward, both beyond the weights and inputs. "
    "Errors: relative L2, of the output and of all gradients together, against the "
    "unconverted model in float32 without TF32. matches: both are within "
    f"{report.ERROR_FACTOR} times eager's, or within one rounding to the dtype. "
    + " ".join(f"{name}: {contender.meaning}." for name, contender in CONTENDERS.items())
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, seconds = parser.add_argument, cli.positive(float)
    models = "; ".join(f"{name}: {model.summary}" for name, model in MODELS.items())
    add("--model", nargs="+", choices=MODELS, default=MODELS, metavar="NAME", help=models)
    add("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    add("--compile-layout", nargs="+", choices=LAYOUTS, help="for Inductor; default as --layout")
    add("--against", nargs="*", choices=OPTIONAL, default=OPTIONAL, help="default all")
    add("--jobs", type=cli.positive(int), default=1, help="processes that compile at once")
    add("--seconds", type=seconds, default=1.25, help="the most to spend on timing a row")
    add("--timeout", type=seconds, default=600, help="seconds until an eager model is given up")
    add("--compile-timeout", type=seconds, help="the same for torch.compile; default none")
    cli.add_resume(parser)


def plan_races(args: argparse.Namespace) -> list[Race]:
    """A model's eager contenders all share a race. The compiled ones have one for each layout,
    so that the layouts compile side by side, and a slow compilation costs no eager row."""
    eager, compiled = [], []
    for name in dict.fromkeys(args.model):
        model = MODELS[name]
        if not model.is_installed:
            print(f"Skipping {name}: it needs `pip install {model.package}`.", file=sys.stderr)
            continue
        entries = [
            Entry(name, who, layout)
            for who, contender in CONTENDERS.items()
            if who in (*report.ALWAYS, *args.against) and contender.suits(model)
            for layout in dict.fromkeys(contender.compiles and args.compile_layout or args.layout)
        ]
        slow = [entry for entry in entries if CONTENDERS[entry.contender].compiles]
        eager.append(tuple(entry for entry in entries if entry not in slow))
        compiled += [
            tuple(e for e in slow if (e.layout, CONTENDERS[e.contender].rival) == (layout, rival))
            for rival in dict.fromkeys(CONTENDERS[entry.contender].rival for entry in slow)
            for layout in LAYOUTS
        ]
    return [Race(entries, args.seconds) for entries in (*eager, *compiled) if entries]


def job_of(race: Race, timeout: float, compile_timeout: float | None) -> pool.Job:
    first = race.entries[0]
    gigabytes, compiles = MODELS[first.model].gigabytes, CONTENDERS[first.contender].compiles
    return pool.Job(
        report.label(first._asdict()) if compiles else first.model,
        partial(measure.measure, race),
        # Apart, so that the memory for float32 is not claimed all through the compilation.
        [
            (partial(measure.warm_up, race), gigabytes),
            (partial(measure.check, race), 2 * gigabytes),
        ],
        compile_timeout if compiles else timeout,
        partial(measure.profile, race),
    )


def entry_of(row: results.Row) -> Entry:
    return Entry._make(row[field] for field in Entry._fields)


def is_done(race: Race, times: dict[Entry, float | None]) -> bool:
    """Only a whole race can be run again, and it is if nothing came of it."""
    return all(entry in times for entry in race.entries) and any(map(times.get, race.entries))


def run(args: argparse.Namespace) -> None:
    cli.get_ready(args.out)
    if not (races := plan_races(args)):
        raise cli.Failed("No model is left to run.")
    packages = (MODELS[race.entries[0].model].package for race in races)
    environment = results.environment(filter(None, packages))
    found = results.Results("models", environment, args.command, METHOD, [])
    if args.resume:
        found.rows[:] = cli.earlier_rows(args.out, found)
        known = {entry_of(row): row["ms"] for row in found.rows}
        races = [race for race in races if not is_done(race, known)]
    cores = os.cpu_count() or 1
    threads = max(1, min(cores, 16, 3 * cores // args.jobs))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    jobs = [job_of(race, args.timeout, args.compile_timeout) for race in races]
    with closing(pool.run(jobs, args.jobs)) as finished:
        for race, rows in zip(races, finished, strict=True):
            if isinstance(rows, pool.Failure):
                rows = [measure.blank(entry) | {"note": rows.note} for entry in race.entries]
            kept = [row for row in found.rows if entry_of(row) not in race.entries]
            found.rows[:] = report.judged([*kept, *rows])
            found.save(args.out)
    show.present(found)
    print(f"Wrote {args.out / 'models.json'}")
    if wrong := [report.label(row) for row in report.unproven(found.rows)]:
        raise cli.Failed(f"Not shown to match the unconverted model: {'; '.join(wrong)}")


COMMAND = cli.Command("models", __doc__, add_arguments, run)
