"""Real times for plans. Many processes compile without the GPU, and one checks and times."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import torch

from normlib import planner
from normlib.bench import contenders, pool, reference, timing
from normlib.bench.cases import EVERY_PASS, Case
from normlib.bench.measure import WrongResult
from normlib.bench.results import note_of
from normlib.bench.tuner.search import Task, Time, Visit
from normlib.core.call import Checked
from normlib.dispatch import route
from normlib.dispatch.checks import Arguments, check
from normlib.planner import Device, Plan, Problem
from normlib.planner.tuning import Tuning

COMPILE_TIMEOUT, TIMING_TIMEOUT = 45, 45  # seconds, with a process's start
REPEATS = 9
SLOW = 2e-3  # seconds; a plan that takes longer is timed only once


def preview(case: Case, device: Device) -> list[Any]:
    """Each pass as the runtime would prepare it for `contenders.normlib`. This needs no GPU."""
    return list(route.kernels().preview(checked(case), device).values())


@cache
def checked(case: Case) -> Checked:
    t = reference.make_tensors(case, "meta")
    running, beta = t.gamma if case.op == "batch" else None, None if case.op == "rms" else t.beta
    x = t.x.requires_grad_()  # what the forward keeps depends on it
    a = Arguments(f"{case.op}_norm", x, running, running, t.gamma, beta, num_groups=case.groups)
    return check(a._replace(activation=case.activation, residual=t.residual, mask=t.mask))


def describe(task: Task, device: Device) -> Problem:
    """What the runtime would ask the planner. Of the constants, only one has a part in that."""
    plain = device._replace(tuning=Tuning(small_bytes=device.tuning.small_bytes))
    return problems_of(task.case, plain)[EVERY_PASS.index(task.name)]


@cache
def problems_of(case: Case, device: Device) -> list[Problem]:
    asked = []

    def listen(p: Problem, device: Device) -> Plan:
        asked.append(p)
        return planner.choose(p, device)

    with route.kernels().planned_by(listen):
        preview(case, device)
    return asked


def using(plan: Plan, problem: Problem, used: list[Plan]) -> AbstractContextManager[None]:
    """Give one pass this plan, and leave the others theirs."""

    def choose(p: Problem, device: Device) -> Plan:
        if p != problem:
            return planner.choose(p, device)
        used.append(plan)
        return plan

    return route.kernels().planned_by(choose)


def kernels_of(task: Task, plan: Plan, device: Device) -> list[Any]:
    """Those of the plan, and of the passes that must run before it."""
    with using(plan, describe(task, device), []):
        passes = preview(task.case, device)[: EVERY_PASS.index(task.name) + 1]
    passes = passes[-1:] if task.name == "tangent" else passes
    return [kernel for prepared in passes for kernel in prepared.kernels]


def compile_kernel(
    task: Task, plan: Plan, number: int, device: Device, target: Any
) -> pool.Failure | None:
    """Into Triton's cache on disk, where the process that has the GPU finds it."""
    try:
        route.kernels().compiler.compile_for(kernels_of(task, plan, device)[number], target)
    except Exception as error:  # raised, it would cost this process its life
        return pool.Failure(note_of(error))
    return None


class Trial:
    """A pass, ready to run with any plan."""

    def __init__(self, task: Task, problem: Problem, where: str = "cuda") -> None:
        tensors = reference.make_tensors(task.case, where)
        self.problem, self.tolerance = problem, reference.tolerance(task.case, task.name)
        self.dy = tensors.dy
        self.want = reference.expected(task.name, tensors)
        self.run = reference.pass_of(contenders.normlib(task.case, where), task.name, tensors)

    def time(self, plan: Plan, verify: bool = True) -> Time:
        used: list[Plan] = []
        try:
            with using(plan, self.problem, used):
                # The allocator hands out the same memory again. Another plan's results must not
                # be found there, in place of those that this one fails to write.
                for result in self.run():
                    if result.data_ptr() != self.dy.data_ptr():  # a residual's gradient can be dy
                        result.detach().fill_(torch.nan)
                del result
                if not used:
                    raise RuntimeError("the pass did not ask for this plan")
                if verify and (error := reference.error(self.run(), self.want)) > self.tolerance:
                    raise WrongResult(f"the relative error is {error:.1e}")
                repeats = 1 if timing.seconds_of(self.run) > SLOW else REPEATS
                return round(timing.gpu_us(self.run, repeats), 2)
        except Exception as error:
            timing.synchronize()  # raises again after an error that CUDA cannot recover from
            return note_of(error)


def time_plans(task: Task, problem: Problem, plans: Sequence[Plan]) -> list[Time]:
    with torch.cuda.stream(timing.stream()):
        trial, times = Trial(task, problem), []
        room = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory // 2
        for plan in plans:
            times.append(trial.time(plan))
            if torch.cuda.memory_reserved() > room:  # each captured graph leaves a pool behind
                torch.cuda.empty_cache()
        # The least of many times is partly luck, so that plan gets a new one.
        if len(timed := [us for us in times if not isinstance(us, str)]) > 1:
            fastest = times.index(min(timed))
            times[fastest] = trial.time(plans[fastest], verify=False)
    return times


class GpuClock:
    """A `search.Clock`. Kernels compile ahead of the visit that is being timed, each only once."""

    def __init__(self, device: Device, target: Any, jobs: int) -> None:
        self.device, self.target, self.ahead = device, target, 4 * jobs
        self.timer, self.compilers = pool.Worker(), [pool.Worker() for _ in range(jobs)]
        self.idle: SimpleQueue[pool.Worker] = SimpleQueue()
        for worker in self.compilers:
            self.idle.put(worker)
        for worker in (self.timer, *self.compilers):
            worker.start()
        self.drivers, self.closed = ThreadPoolExecutor(jobs), False
        self.compiled: dict[Any, Future[Any]] = {}

    def __call__(
        self, visits: Iterable[Visit], deadline: float
    ) -> Generator[tuple[Visit, list[Time]], None, None]:
        waiting: deque[tuple[Visit, list[list[Future[Any]]]]] = deque()
        upcoming = iter(visits)
        try:
            while True:
                while len(waiting) < self.ahead and (visit := next(upcoming, None)):
                    waiting.append((visit, [self.compile(visit[0], plan) for plan in visit[1]]))
                if not waiting or (left := deadline - time.monotonic()) <= 0:
                    return
                visit, builds = waiting.popleft()
                if wait([future for build in builds for future in build], left).not_done:
                    return
                yield visit, self.visit(*visit, builds)
        finally:
            self.compiled = {
                k: future for k, future in self.compiled.items() if not future.cancel()
            }

    def compile(self, task: Task, plan: Plan) -> list[Future[Any]]:
        kernels = kernels_of(task, plan, self.device)
        for number, kernel in enumerate(kernels):
            if kernel not in self.compiled:
                work = partial(compile_kernel, task, plan, number, self.device, self.target)
                self.compiled[kernel] = self.drivers.submit(self.in_a_compiler, work)
        return [self.compiled[kernel] for kernel in kernels]

    def in_a_compiler(self, work: Any) -> pool.Failure | None:
        worker = self.idle.get()
        try:
            return None if self.closed else worker.call(work, COMPILE_TIMEOUT)
        finally:
            self.idle.put(worker)

    def visit(self, task: Task, plans: list[Plan], builds: list[list[Future[Any]]]) -> list[Time]:
        failures = [next(filter(None, map(Future.result, build)), None) for build in builds]
        built = [plan for plan, failure in zip(plans, failures, strict=True) if not failure]
        times = iter(self.time(task, built) if built else ())
        return [failure.note if failure else next(times) for failure in failures]

    def time(self, task: Task, plans: list[Plan]) -> list[Time]:
        """If the process is lost, each plan is tried alone, to find the one that did it."""
        work = partial(time_plans, task, describe(task, self.device), plans)
        if not isinstance(times := self.timer.call(work, TIMING_TIMEOUT), pool.Failure):
            return times
        return [times.note] if len(plans) == 1 else [self.time(task, [p])[0] for p in plans]

    def close(self) -> None:
        self.closed = True
        for worker in (self.timer, *self.compilers):
            worker.stop()
        self.drivers.shutdown(cancel_futures=True)
        for worker in self.compilers:  # a driver may have started one again meanwhile
            worker.stop()
