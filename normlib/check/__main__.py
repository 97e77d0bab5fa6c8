"""Try normlib's kernels on this GPU, with this torch and Triton, against float64."""

import argparse
import itertools
import math
import multiprocessing
import os
import platform
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from functools import partial

import torch
from tqdm import tqdm

import normlib
from normlib.check.tilings import FAMILIES, compile_trial, cover, with_options
from normlib.check.trial import Trial
from normlib.dispatch import route

SECONDS = 120
# Planning every shape takes minutes of a core, and finds far more calls than a short check can run.
SHORT_SHARE = 0.1


def why_not_here() -> str | None:
    if missing := route.missing_for_a_gpu_run():
        return f"The check needs {missing}."
    return route.why_triton_fails(torch.cuda.current_device())


def versions() -> str:
    import triton

    return (
        f"normlib {normlib.__version__}, torch {torch.__version__}, Triton {triton.__version__}, "
        f"Python {platform.python_version()}, {torch.cuda.get_device_name()}"
    )


def prepare(
    pool: Executor, share: float, part: int, parts: int
) -> tuple[Iterator[Trial], int, int]:
    """Trials, each as soon as its kernels are compiled; their number, and that of the tilings."""
    compiler, gpu = route.kernels().compiler, torch.cuda.current_device()
    device, target = compiler.device_of(gpu), compiler.target_of(gpu)
    families, tilings = zip(
        *pool.map(partial(cover, device=device, share=share), FAMILIES), strict=True
    )
    # Some of every kind come first, so that a short check is spread over all of them.
    families = tuple(trials + with_options(trials) for trials in families)
    shuffled = [random.Random(0).sample(trials, len(trials)) for trials in families]
    trials = list(filter(None, itertools.chain(*itertools.zip_longest(*shuffled))))
    trials = trials[part - 1 :: parts]
    # If a compilation fails here, it fails again in its trial, and is reported there.
    futures = {pool.submit(compile_trial, trial, device, target): trial for trial in trials}
    return (futures[future] for future in as_completed(futures)), len(trials), sum(tilings)


def fault_of(trial: Trial, device: str) -> str | None:
    errors = trial.errors(device)
    return ", ".join(f"{name} is off by {error:.2g}" for name, error in errors.items()) or None


def run(trials: Iterator[Trial], count: int, deadline: float, device: str = "cuda") -> int:
    """Print a line for each wrong call, and return the exit status."""
    done = wrong = too_large = 0
    start = time.monotonic()
    with tqdm(total=100, bar_format="{l_bar}{bar}| {elapsed}{postfix}", mininterval=1) as bar:
        for done, trial in enumerate(trials, 1):
            try:
                fault = fault_of(trial, device)
            except torch.OutOfMemoryError:  # that says nothing of the kernels
                fault, too_large = None, too_large + 1
            except Exception as error:
                fault = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
            if fault:
                wrong += 1
                code = f"from normlib.check.trial import Trial; print({trial}.errors())"
                bar.write(f'python -c "{code}"  # {fault}')
            now = time.monotonic()
            if now >= deadline:
                break
            share = max(done / count, (now - start) / (deadline - start))
            bar.set_postfix_str(f"{done} calls, {wrong} wrong", refresh=False)
            bar.update(100 * share - bar.n)
        bar.update(100 - bar.n)
    rest = "" if done == count else " --full runs every tiling."
    print(f"{wrong} of {done - too_large} calls were wrong.{rest}")
    if too_large:
        print(f"{too_large} more ran out of GPU memory, and could not be checked.")
    return 1 if wrong else 2 if too_large else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m normlib.check", description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--full", action="store_true", help="run a call for every tiling")
    length.add_argument("--seconds", type=float, default=SECONDS, help="default %(default)s")
    parser.add_argument(
        "--part", type=int, nargs=2, default=(1, 1), metavar=("K", "N"), help="only the Kth of N"
    )
    cores = min(os.cpu_count() or 1, 16)
    parser.add_argument("--jobs", type=int, default=cores, help="processes that compile at once")
    args = parser.parse_args()
    if args.jobs < 1 or not args.seconds > 0:
        parser.error("--jobs and --seconds must be positive")
    if not 1 <= args.part[0] <= args.part[1]:
        parser.error("--part K N needs K from 1 to N")
    deadline = math.inf if args.full else time.monotonic() + args.seconds
    if reason := why_not_here():
        parser.exit(2, f"{reason} Nothing was checked.\n")

    # Thousands of kernels that will never run again do not belong in the user's own cache.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("TRITON_CACHE_DIR", cache)
        os.environ.setdefault("TRITON_STORE_BINARY_ONLY", "1")
        print(versions(), flush=True)
        pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"))
        try:
            trials, count, tilings = prepare(pool, 1 if args.full else SHORT_SHARE, *args.part)
            among = "here" if args.full else "for a sample of the shapes"
            print(f"The planner makes {tilings} tilings {among}. This run has {count} calls.")
            return run(trials, count, deadline)
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    sys.exit(main())
