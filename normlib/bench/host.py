"""What a call costs the CPU: a module's eager call, a first call, the torch path, a rewrite."""

import argparse
import copy
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch
from torch import Tensor

import normlib
from normlib.bench import cli, contenders, pool, reference, results, show, timing, tracing
from normlib.bench.cases import LAYOUTS, OPS, PASSES, Case, shaped, vary, workload
from normlib.bench.results import Row

CHAIN = 20  # calls in a row, so that starting a backward is not what is timed
METHOD = (
    f"eager: the time that the host takes to queue a module's call, in a chain of {CHAIN} modules, "
    "without waiting for the GPU; the forward alone runs under no_grad. torch_relu is torch's norm "
    "and an in-place relu, and speedup is over that. launches and gpu_us: a call's kernels and "
    "their total time, from torch.profiler. first call: wall-clock time of a pass's first call, in "
    "a new process with an empty Triton cache; the first row also pays for starting Triton. "
    "rewrite: the time that a backend takes to rewrite a traced graph, for each of its norms. "
    f"cpu: a module on a CPU input, with 4 threads. {timing.ROUNDS_METHOD}"
)
# On an H100, only the large input has sets that programs share, which takes scratch memory.
SIZES = {"small": "8x64x8x8", "large": "8x64x56x56"}
EAGER = ("normlib", "torch", "torch_relu")
ON_CPU = [shaped(op, "16x64x56x56", 32 if op == "group" else None) for op in OPS]
FIRST_CALLS = [workload("critic"), workload("vae_mid"), workload("resnet_4", layout=LAYOUTS[1])]
FORWARD, BOTH = "forward", "forward and backward"


def row(kind: str, case: Case, name: str, contender: str, seconds: float) -> Row:
    where = {"name": case.name, "op": case.op, "layout": case.layout, "dtype": case.dtype}
    us = round(1e6 * seconds, 1)
    return {"kind": kind, **where, "pass": name, "contender": contender, "us": us}


def module(library: Any, case: Case, t: reference.Tensors) -> torch.nn.Module:
    channels, options = case.shape[1], {"device": t.x.device, "dtype": t.gamma.dtype}
    if case.op == "group":
        return library.GroupNorm(case.groups, channels, **options)
    kind = library.BatchNorm2d if case.op == "batch" else library.InstanceNorm2d
    return kind(channels, affine=True, **options)


def chain(contender: str, case: Case, name: str, device: str, length: int) -> Callable[[], Any]:
    t, relu = reference.make_tensors(case, device), contender == "torch_relu"
    library = normlib.nn if contender == "normlib" else torch.nn
    norms = [module(library, case, t) for _ in range(length)]
    leaves = [t.x.requires_grad_(), *(p for norm in norms for p in norm.parameters())]

    def forward() -> Tensor:
        y = t.x
        for norm in norms:
            y = norm(y).relu_() if relu else norm(y)
        return y

    if name == FORWARD:
        return torch.no_grad()(forward)
    return lambda: torch.autograd.grad(forward(), leaves, t.dy)


def eager_rows(device: str = "cuda") -> list[Row]:
    timed = []
    for size, op, name in product(SIZES, OPS, (FORWARD, BOTH)):
        (case,) = vary([shaped(op, SIZES[size], 8 if op == "group" else None)], LAYOUTS[1:])
        runs = {who: chain(who, case, name, device, CHAIN) for who in EAGER}
        # One chain fits in CUDA's queue, so the host never has to wait for the GPU.
        times = timing.alternate(runs, seconds=0.3, fewest=30, wait=False)
        for who, own in times.items():
            fields = row("eager", case, name, who, median(own) / CHAIN) | {"size": size}
            timed.append((fields | timing.scatter(own, times["torch_relu"]), runs[who]))
    # Last, because launches can stay slower once the profiler has run.
    return [fields | launches(run) for fields, run in timed]


def launches(run: Callable[[], object]) -> Row:
    """Per call. They are None if the profiler cannot see the GPU."""
    kernels = []
    with suppress(RuntimeError):
        kernels = tracing.trace(run) or tracing.trace(run)  # its first trace can be empty
    gpu_us = round(sum(kernel["duration_us"] for kernel in kernels) / CHAIN, 1)
    return {"launches": round(len(kernels) / CHAIN) or None, "gpu_us": gpu_us or None}


def first_call_rows() -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        for case in FIRST_CALLS:
            t, norm = reference.make_tensors(case), contenders.normlib(case)
            for name in PASSES:
                seconds = timing.seconds_of(reference.pass_of(norm, name, t))
                rows.append(row("first call", case, name, "normlib", seconds))
    return rows


def cpu_rows() -> list[Row]:
    torch.set_num_threads(4)
    rows = []
    for case, name in product(vary(ON_CPU, dtypes=("float32",)), (FORWARD, BOTH)):
        runs = {who: chain(who, case, name, "cpu", length=1) for who in ("normlib", "torch")}
        times = timing.alternate(runs, seconds=0)
        rows += [row("cpu", case, name, who, median(own)) for who, own in times.items()]
    return rows


class Block(torch.nn.Module):
    """All that makes the rewrite look far: a shortcut, a write in place, and a change of shape."""

    def __init__(self) -> None:
        super().__init__()
        self.batch, self.instance = torch.nn.BatchNorm2d(4), torch.nn.InstanceNorm2d(4)

    def forward(self, x: Tensor) -> Tensor:
        y = self.instance(self.batch(x).relu_()) + x
        return y.flatten(2).unflatten(2, y.shape[2:])


def rewrite_rows(device: str = "cuda", counts: tuple[int, ...] = (50, 500)) -> list[Row]:
    from normlib.graph.rewriting import rewrite

    def timed(traced: Any, inputs: Any) -> Any:
        copies = [copy.deepcopy(traced) for _ in range(3)]
        seconds.append(min(timing.seconds_of(partial(rewrite, own, True)) for own in copies))
        return traced.forward

    rows, x = [], torch.randn(2, 8, 8, 4, device=device).movedim(-1, 1)
    for count in counts:
        seconds: list[float] = []
        torch.compiler.reset()
        model = torch.nn.Sequential(*(Block() for _ in range(count // 2))).to(device)
        torch.compile(model, backend=timed, fullgraph=True)(x)
        us = round(1e6 * seconds[0] / count, 1)
        rows.append({"kind": "rewrite", "name": f"{count} norms", "contender": "normlib", "us": us})
    return rows


KINDS: dict[str, Callable[[], list[Row]]] = {
    "eager": eager_rows,
    "first call": first_call_rows,
    "cpu": cpu_rows,
    "rewrite": rewrite_rows,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kind", nargs="+", choices=KINDS, default=KINDS, help="default all")


def run(args: argparse.Namespace) -> None:
    cli.get_ready(args.out)
    found, failures = results.Results("host", results.environment(), args.command, METHOD, []), []
    for kind in dict.fromkeys(args.kind):
        (rows,) = pool.run([pool.Job(kind, KINDS[kind])])  # each in a new process
        if isinstance(rows, pool.Failure):
            failures.append(f"No {kind} rows: {rows.note}")
        else:
            found.rows.extend(rows)
            path = found.save(args.out)
    if found.rows:
        show.present(found)
        print(f"Wrote {path}")
    if failures:
        raise cli.Failed("\n".join(failures))


COMMAND = cli.Command("host", __doc__, add_arguments, run)
