"""GPU time, host time and peak memory of a callable."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeVar

import torch

REPEATS, ATTEMPTS = 15, 4
METHOD = (
    f"Each pass is captured in a CUDA graph and replayed {REPEATS} times between CUDA events; the "
    "median is kept. Before each replay the L2 cache is emptied by reading a buffer five times "
    "its size. If the median is over a tenth and a microsecond above the least time, the replays "
    f"are repeated, up to {ATTEMPTS} times in all, and the least median is kept. The floor is the "
    "best of several streaming kernels that move the same tensors."
)
RESOLUTION = 0.01  # rounds end early once every ratio of times is known this well
ROUNDS_METHOD = (
    "Contenders take turns in shuffled rounds. A time is the median, and spread is the "
    "interquartile range over it. speedup is the median of the rounds' ratios, and margin is half "
    "of its 95% confidence interval, as a fraction of it."
)

Key = TypeVar("Key")


@cache
def stream() -> torch.cuda.Stream:
    """Where timed work runs. A backward runs on its forward's stream, so run the forward here."""
    return torch.cuda.Stream()


@cache
def _flush_buffer() -> torch.Tensor:
    size = 5 * torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.ones(size // 4, device="cuda")


def flush_l2() -> None:
    # A read leaves clean lines. After a write, the timed kernel would pay to write them back.
    _flush_buffer().sum()


def gpu_us(run: Callable[[], object], repeats: int = REPEATS, flush: bool = True) -> float:
    """The median time on the GPU, in microseconds, without Python or launch costs."""
    graph = torch.cuda.CUDAGraph()
    events = [[torch.cuda.Event(enable_timing=True) for _ in "se"] for _ in range(repeats)]

    def replays() -> list[float]:
        for _ in range(repeats * flush):  # a head start, or a busy host's delays would be timed
            flush_l2()
        for start, end in events:
            if flush:
                flush_l2()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in events]

    torch.cuda.synchronize()
    with torch.cuda.stream(stream()):
        run()
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
        graph.replay()
        return undisturbed_median(replays)


def undisturbed_median(measure: Callable[[], list[float]]) -> float:
    """A median far above the least time means that most were disturbed, so measure again."""
    medians = []
    for _ in range(ATTEMPTS):
        times = measure()
        medians.append(statistics.median(times))
        if medians[-1] <= 1.1 * min(times) + 1:  # a short kernel's times scatter by a microsecond
            break
    return min(medians)


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds_of(run: Callable[[], object], wait: bool = True) -> float:
    """The wall-clock time of a call that finds the GPU idle, with or without the wait for it."""
    synchronize()
    start = time.perf_counter()
    run()
    if wait:
        synchronize()
    return time.perf_counter() - start


def alternate(
    runs: Mapping[Key, Callable[[], object]], seconds: float, fewest: int = 9, wait: bool = True
) -> dict[Key, list[float]]:
    """Each run's time in each round. Beyond the fewest rounds, a run gets up to ``seconds``.

    The host's speed drifts by more than the differences that matter, but little within a round.
    """
    for run in runs.values():
        run()
    times: dict[Key, list[float]] = {key: [] for key in runs}
    shuffler, end = random.Random(0), time.perf_counter() + seconds * len(runs)
    while runs:
        for key in shuffler.sample(list(runs), len(runs)):
            times[key].append(seconds_of(runs[key], wait))
        first = next(iter(times.values()))
        if len(first) >= fewest:
            margin = max(scatter(own, first)["margin"] for own in times.values())
            if margin < RESOLUTION or time.perf_counter() > end:
                break
    return times


def scatter(times: Sequence[float], baseline: Sequence[float] | None) -> dict[str, float]:
    """How sure a time is, and its speed-up over a baseline from the same rounds."""

    def spread(values: Sequence[float]) -> float:
        low, middle, high = statistics.quantiles(values)
        return (high - low) / middle

    fields = {"rounds": len(times), "spread": spread(times)}
    if baseline:
        ratios = [theirs / own for theirs, own in zip(baseline, times, strict=True)]
        margin = 1.57 * spread(ratios) / len(ratios) ** 0.5  # as in a notched box plot
        fields |= {"speedup": statistics.median(ratios), "margin": margin}
    return {name: round(value, 4) for name, value in fields.items()}


def peak_bytes(run: Callable[[], object]) -> int:
    """The most memory that a call holds at once, its results included."""
    torch.cuda.synchronize()
    gc.disable()  # older garbage, freed during the call, would hide what the call takes
    try:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        run()
    finally:
        gc.enable()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
