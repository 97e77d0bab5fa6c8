"""Warm jobs up in several processes at once, within the GPU's memory, then time one at a time.

A process can be stopped and replaced, so a job that fails, crashes or hangs costs only its rows.
"""

import math
import multiprocessing
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from normlib.bench.results import Row, note_of

CONTEXT_GIGABYTES = 0.7  # what CUDA takes in each process
WAVE = 8  # jobs that each process warms up before any is timed, so that results come as it goes
PROFILED_WAVE = 2  # the same for jobs that keep a whole model on the GPU until the wave's end


class Job(NamedTuple):
    """Its functions all run in one process, so they can pass work on. They must pickle."""

    label: str
    measure: Callable[[], list[Row]]  # must also work if no warm-up has run
    warm_ups: Sequence[tuple[Callable[[], object], float]] = ()  # each with its gigabytes
    timeout: float | None = None  # seconds, for each function
    # Gives the rows again, with more in them. It runs in the process that measured, once no other
    # job is waiting to be timed there: a profiler slows a process's launches for good.
    profile: Callable[[], list[Row]] | None = None


class Failure(NamedTuple):
    note: str


def lacked_memory(message: str) -> bool:
    return "out of memory" in message or "ALLOC_FAILED" in message  # torch's words, and cuBLAS's


def _serve(connection: Any) -> None:
    with suppress(EOFError):
        while task := connection.recv():
            try:
                connection.send((task(), *_release()))
            except Exception as error:
                traceback.print_exc()
                connection.send((Failure(note_of(error)), 0, False))


def _release() -> tuple[float, bool]:
    """Hand memory back. Returns the gigabytes kept, and whether this process is still fit to time.

    It is not after running out of memory, since cuDNN then settles for slower algorithms for good.
    """
    if not torch.cuda.is_initialized():
        return 0, True
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**30, not torch.cuda.memory_stats().get("num_ooms")


class Worker:
    """A process that starts when it is first needed, and again after it is stopped."""

    process: Any = None
    kept = 0.0  # gigabytes, between calls

    def start(self) -> None:
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,))
            process.start()
            self.process = process
            theirs.close()

    def call(self, task: Callable[[], Any], timeout: float | None) -> Any:
        """The task's result, or a `Failure`."""
        self.start()
        try:
            self.connection.send(task)
            if self.connection.poll(timeout):
                result, self.kept, fit = self.connection.recv()
            else:
                result, fit = Failure(f"stopped after {timeout:g} s"), False
        except (EOFError, OSError):
            result, fit = Failure("its process died"), False
        if not fit:
            self.stop()
        return result

    def stop(self, patience: float = 0) -> None:
        """Give the process so many seconds to end by itself."""
        process, self.process, self.kept = self.process, None, 0
        if process is not None:
            if patience:
                self.connection.close()
                process.join(patience)
            process.kill()
            process.join()


class Memory:
    """Lets warm-ups run together while they fit. One alone always runs."""

    def __init__(self, gigabytes: float, workers: Sequence[Worker]) -> None:
        self.gigabytes, self.workers = gigabytes - CONTEXT_GIGABYTES * len(workers), workers
        self.claims: list[float] = []
        self.changed = threading.Condition()

    def fits(self, gigabytes: float) -> bool:
        taken = sum(self.claims) + sum(worker.kept for worker in self.workers)
        return not self.claims or taken + gigabytes <= self.gigabytes

    @contextmanager
    def claim(self, gigabytes: float) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: self.fits(gigabytes))
            self.claims.append(gigabytes)
        try:
            yield
        finally:
            with self.changed:
                self.claims.remove(gigabytes)
                self.changed.notify_all()


def run(jobs: Sequence[Job], processes: int = 1) -> Generator[list[Row] | Failure, None, None]:
    """Each job's rows, in order. A single process has nothing to gain from warming up."""
    if not jobs:
        return
    workers = [Worker() for _ in range(min(processes, len(jobs)))]
    free = torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else math.inf
    memory, waiting, ended = Memory(free, workers), deque[tuple[int, Job]](), threading.Event()
    owners = [workers[0]] * len(jobs)
    failures: dict[int, Failure] = {}

    def warm_up(worker: Worker, bar: tqdm) -> None:
        with suppress(IndexError):  # no job is left
            while True:
                number, job = waiting.popleft()
                owners[number] = worker
                for task, gigabytes in job.warm_ups:
                    with memory.claim(gigabytes):
                        result = None if ended.is_set() else worker.call(task, job.timeout)
                    # Memory may have run out because of the others: it will be tried again, alone.
                    if isinstance(result, Failure) and not lacked_memory(result.note):
                        failures[number] = result
                        break
                bar.set_postfix_str(job.label, refresh=False)
                bar.update()

    def timed(number: int, job: Job, bar: tqdm) -> list[Row] | Failure:
        bar.set_postfix_str(job.label)
        rows = failures.get(number) or owners[number].call(job.measure, job.timeout)
        bar.update()
        return rows

    def profiled(number: int, job: Job, rows: list[Row] | Failure) -> list[Row] | Failure:
        if job.profile is None or isinstance(rows, Failure):
            return rows
        more = owners[number].call(job.profile, job.timeout)
        return rows if isinstance(more, Failure) else more

    drivers = ThreadPoolExecutor(len(workers))
    try:
        each = PROFILED_WAVE if any(job.profile for job in jobs) else WAVE
        size = each * len(workers) if len(workers) > 1 else 1
        with tqdm(desc="timing", total=len(jobs)) as bar:
            for first in range(0, len(jobs), size):
                wave = dict(enumerate(jobs[first : first + size], first))
                if len(workers) > 1:
                    waiting.extend(wave.items())
                    with tqdm(desc="warming up", total=len(waiting), leave=False) as own:
                        list(drivers.map(warm_up, workers, [own] * len(workers)))
                found = (timed(number, job, bar) for number, job in wave.items())
                if not any(job.profile for job in wave.values()):
                    yield from found
                    continue
                yield from [
                    profiled(*numbered, rows)
                    for numbered, rows in zip(wave.items(), list(found), strict=True)
                ]
                for worker in workers:
                    worker.stop()
        list(drivers.map(lambda worker: worker.stop(patience=3), workers))
    finally:
        ended.set()
        for worker in workers:
            worker.stop()
        drivers.shutdown()
