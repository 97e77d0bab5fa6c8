"""Time other plans on the corpus, and find the planner's best constants for this GPU."""

import argparse
import json
import os
import random
import shlex
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from normlib.bench import cases, cli, passes, results, show
from normlib.bench.cases import Case
from normlib.bench.tuner import clock
from normlib.bench.tuner.search import Search, Task
from normlib.dispatch import route
from normlib.planner.tuning import Tuning

SECONDS_BETWEEN_SAVES = 10
METHOD = (
    "Each plan is checked against the textbook formula, and then timed as in `passes`, with "
    f"{clock.REPEATS} replays. The plans are the planner's, each other schedule's, those that it "
    "makes with one constant changed, and the neighbours of the best so far. Only the tuning half "
    "has a say in the new constants. tried: each plan's microseconds, or why it did not count."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, cores = parser.add_argument, os.cpu_count() or 1
    add("--seconds", type=cli.positive(float), default=600, help="the budget; default 600")
    suites = partial(add, nargs="*", choices=cases.SUITES, metavar="SUITE")
    suites("--suite", default=["corpus_tune", "widths"], help="to tune on; default %(default)s")
    suites("--report", default=["corpus_report", "rows"], help="to report on; default %(default)s")
    add("--sample", type=cli.positive(int), help="only so many passes, so as to search deeper")
    passes.add_filters(parser)
    jobs = max(1, min(cores - 2, 16))  # this process and the one that times need a core each
    add("--jobs", type=cli.positive(int), default=jobs, help="processes that compile at once")
    cli.add_resume(parser)


def plan_tasks(args: argparse.Namespace) -> list[Task]:
    halves: dict[tuple[Case, str], str] = {}
    for half, names in (("tune", args.suite), ("report", args.report)):
        for suite in map(cases.SUITES.__getitem__, names):
            for case in passes.chosen_cases(suite, args):
                for name in args.passes or suite.passes:
                    halves.setdefault((case, name), half)
    if unknown := set(args.name or ()) - {case.name for case, _ in halves}:
        raise cli.BadInput(f"--name matches no case: {', '.join(sorted(unknown))}")
    if not halves:
        raise cli.BadInput("no case is chosen: see --suite, --report and --op")
    tasks = [Task(*key, half) for key, half in halves.items()]
    random.Random(0).shuffle(tasks)  # so that any first part is a fair sample
    return tasks[: args.sample]


def run(args: argparse.Namespace) -> None:
    tasks = plan_tasks(args)
    cli.get_ready(args.out)
    from normlib.bench.floor import floor_of  # needs Triton

    found = results.Results("tune", results.environment(), args.command, METHOD, [])
    earlier = cli.earlier_rows(args.out, found) if args.resume else []
    # Thousands of kernels that will never run again are kept apart from the user's own.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "normlib-tune"))
    os.environ.setdefault("TRITON_STORE_BINARY_ONLY", "1")
    compiler, gpu = route.kernels().compiler, torch.cuda.current_device()
    try:
        device, target = compiler.device_of(gpu), compiler.target_of(gpu)
    except ValueError as error:  # from NORMLIB_TUNING
        raise cli.BadInput(error) from error
    floors = {(Case.of(row), row["pass"]): row["floor_us"] for row in earlier}

    def save() -> None:
        own = {(Case.of(row), row["pass"]): row for row in search.rows()}
        floors.update({key: floor_of(*key) for key in own.keys() - floors.keys()})
        found.rows[:] = [row | {"floor_us": floors[key]} for key, row in own.items()]
        others = [row for row in earlier if (Case.of(row), row["pass"]) not in own]
        if found.rows:
            replace(found, rows=found.rows + others).save(args.out)

    def progress() -> None:
        if (spent := min(time.monotonic() - start, args.seconds)) > bar.n + SECONDS_BETWEEN_SAVES:
            save()
            plans = sum(map(len, search.times.values()))
            bar.set_postfix_str(f"{plans} plans of {len(found.rows)} passes", refresh=False)
            bar.update(spent - bar.n)

    look, start = "{l_bar}{bar}| {elapsed}{postfix}", time.monotonic()
    timer = clock.GpuClock(device, target, args.jobs)
    with closing(timer), tqdm(desc="tuning", total=args.seconds, bar_format=look) as bar:
        search = Search(tasks, device, clock.describe, timer)
        search.resume(earlier)
        search.progress = progress
        try:
            search.run(args.seconds)
        finally:
            save()
    if not found.rows:
        raise cli.Failed(f"Nothing was timed in {args.seconds:g} s. Give it more --seconds.")
    show.present(found)
    print(f"Wrote {args.out / 'tune.json'}, with {len(found.rows)} of {len(tasks)} passes.")
    write_record(search.record, device.tuning, args.out / "tuning.json")
    if failed := [row for row in found.rows if "note" in row]:
        raise cli.Failed(f"The planner's own plan failed in {len(failed)} passes, listed above.")


def write_record(record: Tuning, present: Tuning, path: Path) -> None:
    lines = [
        f" {json.dumps(name)}: {json.dumps(value)}" for name, value in record._asdict().items()
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if record == present:
        print(f"No constant has moved. {path} has the present ones.")
        return
    for name, old, new in zip(record._fields, present, record, strict=True):
        if old != new:
            print(f"{name}: {old} -> {new}")
    print(f"To use these:\n  export NORMLIB_TUNING={shlex.quote(str(path.resolve()))}")
    print("  python -m normlib.check --full")


COMMAND = cli.Command("tune", __doc__, add_arguments, run)
