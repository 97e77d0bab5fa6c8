"""Compile the kernels for GPUs that need not be here: the interpreter accepts code that the
compiler refuses. Triton does one or the other in a process, so this file also runs as a script."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from marks import exhaustive
from oracle import DTYPES, Case
from plans import chooser, prepared_for, random_case, workloads
from triton.backends.compiler import GPUTarget

from normlib import runtime
from normlib.activations import ACTIVATIONS, is_curved
from normlib.dispatch.checks import Arguments, check, with_learned_slope
from normlib.planner import H100, SCHEDULES, Device
from normlib.planner.tiles import exchange_bytes
from normlib.runtime import widening
from normlib.runtime.compiler import compile_for, source

pytestmark = pytest.mark.skipif(
    os.environ.get("NORMLIB_SKIP_OFFLINE") == "1", reason="NORMLIB_SKIP_OFFLINE is set"
)

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
GREEDIEST = int(os.environ.get("NORMLIB_GREEDIEST", 2))
PASSES = ("forward", "backward", "double_backward", "tangent")
KERNELS = {"whole", "rows", "sum", "combine", "apply", "finish", "lag", "clear", "add_rows"}

CL = "channels_last"
# Each target compiles three cases: on whole, on split and on lag.
CASES = {
    "sm_80": [
        Case("group", (40, 96, 700), 32, torch.bfloat16, CL, activation="gelu"),
        Case("batch", (512, 24, 49), dtype=torch.float64, running=True, activation="relu"),
        Case("instance", (4, 8, 40000), dtype=torch.float16, weight="NC", bias="NC"),
    ],
    "sm_90": [
        Case("batch", (40, 24, 729), dtype=torch.float64, running=True, activation="gelu"),
        Case("group", (2, 128, 16128, 1200), 32, torch.bfloat16, CL, activation="silu"),
        Case("frozen", (40, 24, 49), layout=CL, activation="leaky_relu", inplace=True),
    ],
    "sm_100": [
        Case("group", (40, 48), 8, dtype=torch.float16, weight=None, bias=None),
        Case("batch", (40, 24, 784), layout=CL, parameter_dtype=torch.bfloat16, running=True),
        Case("group", (2, 320, 4096), 32, torch.float16, out_dtype=torch.float32),
    ],
    "gfx942": [
        Case("group", (40, 96, 729), 32, torch.float16, activation="silu"),
        Case("instance", (40, 25, 4000), dtype=torch.bfloat16, layout=CL, activation="relu"),
        Case("batch", (70, 32, 100, 100, 100), running=True),
    ],
}
# And each compiles the options, on the schedule that the planner chooses.
OPTIONS = {
    "sm_80": [
        Case("layer", (9000, 75), dtype=torch.bfloat16, activation="relu6"),
        Case("batch", (64, 64, 3136), layout=CL, running=True, mask="ragged"),
    ],
    "sm_90": [
        Case("rms", (9000, 4096), dtype=torch.float16, residual=torch.float16),
        Case("group", (256, 512, 49), 32, torch.float16),
        Case("group", (32, 64, 40000), 32, torch.float16, activation="hardswish", mask="ragged"),
    ],
    "sm_100": [
        Case("layer", (9000, 1152), dtype=torch.float64, activation="gelu_tanh"),
        Case(
            "batch",
            (8, 64, 49),
            running=True,
            mask="ragged",
            residual=torch.float32,
            activation="relu",
        ),
    ],
    "gfx942": [
        Case("rms", (9000, 8192), dtype=torch.bfloat16),
        Case(
            "instance",
            (8, 64, 400),
            layout=CL,
            mask="ragged",
            residual=torch.float32,
            activation="silu",
        ),
    ],
}
MANY_ROWS = Case("group", (40, 48, 64), 8)
PAIRED = Case("batch", (4, 8, 96, 96), dtype=torch.float16, layout=CL, running=True)


def kernels(case, device, names=PASSES):
    for name, prepared in prepared_for(case, device).items():
        if name in names and not (case.inplace and name == "double_backward"):
            yield from prepared.kernels


def device_for(target):
    return H100._replace(
        early_launch=target in ("sm_90", "sm_100"), tanh=target != "gfx942", parks=False
    )


def compile_everything(argument):
    """The size of each kernel's machine code, for a target and some passes."""
    target, *passes = argument.split()
    device = device_for(target)
    found = [kernel for kernel in kernels(MANY_ROWS, device) if kernel.name == "add_rows"]
    for case in (PAIRED, *OPTIONS[target]):
        found += kernels(case, device, passes)
    for schedule, case in zip(sorted(SCHEDULES, reverse=True), CASES[target], strict=True):
        # A case in place has no double backward, so it gets that of a plain one.
        plain = Case(case.kind, case.shape, case.groups, case.dtype, case.layout)
        with runtime.planned_by(chooser(schedule)):
            found += kernels(case, device, passes)
            found += kernels(plain, device, {"double_backward"} & {*passes}) if case.inplace else []
    return [
        (k.name, getattr(k.cfg.steps, "name", None), len(compile_for(k, TARGETS[target]).kernel))
        for k in found
    ]


def compile_a_whole_block(target):
    """A convolution's bias before the norm, and after it a residual with a ReLU, or a PReLU."""
    x = torch.empty(64, 28, 28, 256, dtype=torch.bfloat16, device="meta").movedim(-1, 1)
    small = x.new_empty(256, dtype=torch.float32).requires_grad_()
    plain = Arguments("batch_norm", x, weight=small, bias=small, training=True, shift=small)
    learned = plain._replace(activation="leaky_relu", negative_slope=small)
    found = []
    for arguments in (plain._replace(activation="relu", residual=x), with_learned_slope(learned)):
        passes = runtime.preview(check(arguments), device_for(target))
        found += [kernel for name in PASSES[:2] for kernel in passes[name].kernels]
    for kernel in found:
        compile_for(kernel, TARGETS[target])
    return sorted({name for k in found for name, dtype in k.dtypes._asdict().items() if dtype})


def compile_parked(argument):
    """For each GPU, the share of a multiprocessor's shared memory that the kernel takes.

    All get the backward of a residual block. The H100 also gets its forward, and padded groups.
    """
    x = torch.empty(8, 56, 56, 64, dtype=torch.half, device="meta").movedim(-1, 1)
    weight = x.new_empty(64).requires_grad_()
    block = Arguments("batch_norm", x, weight=weight, training=True, activation="relu", residual=x)
    padded = Case("group", (4, 320, 4096), 32, torch.float16, CL, activation="silu")
    shares = []
    for sm in map(int, argument.split()):
        device = gpu(sm)._replace(parks=True)
        with runtime.planned_by(chooser("parked")):
            passes = runtime.preview(check(block), device)
            found = [passes["backward"].kernels[0]]
            if sm == 90:
                found += [passes["forward"].kernels[0], *kernels(padded, device, ["tangent"])]
        assert found[0].cfg.reads_signs and all(kernel.cfg.gluon for kernel in found)
        taken = max(compile_for(k, GPUTarget("cuda", sm, 32)).metadata.shared for k in found)
        shares.append((taken + 1024) / (device.shared_bytes + 1024))  # CUDA keeps 1 KiB of each
    return shares


def compile_with_gluon_changed(name):
    """The size of a plain kernel's machine code, if one of Gluon's builtins is now a function."""
    from triton.experimental.gluon.language.nvidia.ampere import async_copy

    setattr(async_copy, name, lambda *arguments: None)
    (kernel, *_) = kernels(MANY_ROWS, H100, ["forward"])
    return len(compile_for(kernel, TARGETS["sm_90"]).kernel)


def ttgir(binary):
    """A widened kernel has it as its source. Any other's source has its constants unfolded."""
    return binary.asm["ttgir" if "ttgir" in binary.asm else "source"]


def float64_constants(activation):
    case = Case("group", (2, 4, 8), 2, torch.float64, activation=activation)
    found = kernels(case, H100, ["forward", "double_backward"])  # the value, slope and curvature
    code = "".join(ttgir(compile_for(kernel, TARGETS["sm_90"])) for kernel in found)
    return [float(text) for text in re.findall(r"constant (?:dense<)?([^\s>]+)>? : \S*f64", code)]


def disk_keys(order):
    """Those of a call's kernels, asked for forwards (1) or backwards (-1)."""
    step = int(order)
    found = list(kernels(replace(PAIRED, activation="silu"), H100))
    found += kernels(CASES["sm_100"][2], H100)
    return [source(kernel).hash() for kernel in found[::step]][::step]


def with_and_without_widening(mask):
    """What the compiler makes of a backward whose mask must pass between threads."""
    (kernel,) = kernels(Case("batch", (256, 2, 8), mask=mask or None), H100, ["backward"])
    ours = compile_for(kernel, TARGETS["sm_90"])
    with mock.patch.object(widening, "NEEDED", False):
        plain = compile_for(kernel, TARGETS["sm_90"])
    moves = [
        re.findall(r"convert_layout .*?tensor<[\dx]+(\w+),", ttgir(binary))
        for binary in (ours, plain)
    ]
    facts = [binary.metadata._asdict() for binary in (ours, plain)]
    changed = [name for name, value in facts[1].items() if facts[0].get(name, []) != value]
    return *moves, ours.kernel == plain.kernel, changed


def resource_usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compile_for(kernel, TARGETS["sm_90"]).kernel)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.check_output(command, text=True)
    return [int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK")]


def measure_workloads(argument):
    """Each distinct kernel's description, registers, and bytes spilled to the stack."""
    (name, limit), users = argument.split(), {}
    for label, case in workloads().items():
        for kernel in kernels(case, H100, [name]):
            if has_few_registers(kernel.cfg.tile) == (limit == "tight"):
                users.setdefault(kernel, []).append(label)
    return [(f"{describe(v)} for {', '.join(users[v])}", *resource_usage(v)) for v in users]


def has_few_registers(tile):
    """Sixteen warps leave each thread 128."""
    return tile.registers is not None or tile.warps >= 16


def describe(kernel):
    return f"{kernel.name} of {kernel.cfg.tile}"


# Multiprocessors, MiB of L2 and the most KiB of shared memory for one program, of an A100, an
# RTX 3090, an RTX 4090, an H100, a B200 and an RTX 5090.
GPUS = {
    80: (108, 40, 163),
    86: (82, 6, 99),
    89: (128, 72, 99),
    90: (132, 50, 227),
    100: (148, 126, 227),
    120: (170, 96, 99),
}
MIXED = Case("group", (8, 1024, 4, 4), 1, torch.float16, CL, out_dtype=torch.float32)


def gpu(sm):
    sms, l2, shared = GPUS[sm]
    return Device(sms, l2 * 2**20, shared * 2**10, early_launch=sm >= 90, tanh=True)


def planned_shared_bytes(p, launch):
    """The planner's bound: the tiles in flight, and room for the threads to exchange one."""
    in_flight = (launch.tile.stages - 1) * launch.tile.elements * p.read_bytes
    return in_flight + exchange_bytes(p, launch.tile)


def by_shared_memory(sm):
    """The distinct kernels of many calls, each with its bound, the greediest first."""
    rng, found = random.Random(sm), {}
    for _ in range(1000):
        case = replace(random_case(rng), out_dtype=rng.choice([None, *DTYPES]))
        for prepared in prepared_for(case, gpu(sm)).values():
            for launch, kernel in zip(prepared.plan.launches, prepared.kernels, strict=True):
                found[kernel] = planned_shared_bytes(prepared.plan.view, launch)
    return sorted(found.items(), key=lambda item: -item[1])


def measure_shared_memory(sm):
    """What the compiler takes and what the planner allowed, for the greediest plans."""
    sm = int(sm)
    mixed = prepared_for(MIXED, gpu(sm))["backward"]
    greedy = [(mixed.kernels[0], planned_shared_bytes(mixed.plan.view, mixed.plan.launches[0]))]
    greedy += by_shared_memory(sm)[:GREEDIEST]
    target = GPUTarget("cuda", sm, 32)
    return [(describe(k), compile_for(k, target).metadata.shared, bound) for k, bound in greedy]


def with_the_compiler(function, argument):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    paths = [*map(str, Path(__file__).parents[1:3]), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, __file__, function.__name__, argument]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "leaked" not in done.stderr, done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])


HALVES = "forward double_backward", "backward tangent"


@pytest.mark.parametrize(
    ("target", "passes"),
    [
        *[("sm_90", half) for half in HALVES],
        *[("sm_80", HALVES[0]), exhaustive("sm_80", HALVES[1])],
        *[exhaustive("sm_100", half) for half in HALVES],
        *[("gfx942", HALVES[1]), exhaustive("gfx942", HALVES[0])],
    ],
)
def test_every_kernel_compiles(target, passes):
    sizes = with_the_compiler(compile_everything, f"{target} {passes}")
    assert {kernel for kernel, _, _ in sizes} == KERNELS
    compiled = {(kernel, name) for kernel, name, size in sizes if size > 0}
    for kernel in KERNELS - {"add_rows", "clear", "lag"}:
        assert {(kernel, name) for name in passes.split()} <= compiled
    with_sums = {*PASSES[1:3]} & {*passes.split()}  # a frozen forward has none
    assert {("lag", name) for name in with_sums} <= compiled


@pytest.mark.parametrize("target", ["sm_90", exhaustive("gfx942")])
def test_a_whole_block_compiles(target):
    assert {"shift", "slope", "signs"} <= set(with_the_compiler(compile_a_whole_block, target))


@pytest.mark.parametrize("sms", ["90", "80 86 89 100 120"], ids=["sm_90", "the_others"])
def test_the_parked_kernel_compiles_and_leaves_room_for_another(sms):
    shares = with_the_compiler(compile_parked, sms)
    assert len(shares) == len(sms.split()) and max(shares) <= 0.5


@pytest.mark.parametrize(
    "activation", [a if a == "gelu_tanh" else exhaustive(a) for a in filter(is_curved, ACTIVATIONS)]
)
def test_no_float64_constant_is_rounded_to_float32(activation):
    """The compiler does that to a number that is given a name, and the interpreter does not."""
    long = [value for value in with_the_compiler(float64_constants, activation) if value % 0.125]
    assert long and not [value for value in long if value == torch.tensor(value).item()]


def test_a_change_to_gluon_leaves_the_other_kernels_alone():
    assert with_the_compiler(compile_with_gluon_changed, "wait_group") > 0


def test_a_kernel_is_found_on_disk_whatever_was_compiled_before_it():
    assert with_the_compiler(disk_keys, "1") == with_the_compiler(disk_keys, "-1")


@pytest.mark.skipif(not widening.NEEDED, reason="a fault of Triton 3.6 and 3.7")
def test_widening_leaves_no_move_of_booleans():
    ours, plain, same_code, _ = with_the_compiler(with_and_without_widening, "ragged")
    assert "i1" in plain and not same_code
    assert ours == ["i16" if kind == "i1" else kind for kind in plain]


@pytest.mark.skipif(not widening.NEEDED, reason="a fault of Triton 3.6 and 3.7")
def test_widening_changes_no_other_kernel():
    _, _, same_code, changed = with_the_compiler(with_and_without_widening, "")
    assert same_code and changed == ["hash"]


@pytest.mark.parametrize("limit", ["tight", exhaustive("loose")])
@pytest.mark.parametrize("name", PASSES)
def test_the_usual_kernels_spill_two_registers_at_most(name, limit):
    """Triton 3.6 spills two in one kernel, which is no faster with a limit that prevents it."""
    usage = with_the_compiler(measure_workloads, f"{name} {limit}")
    assert usage and all(registers > 0 for _, registers, _ in usage)
    spills = [f"{label}: {stack} bytes" for label, _, stack in usage if stack > 8]
    assert not spills, "\n".join(spills)


@pytest.mark.parametrize("sm", [sm if sm in (86, 90) else exhaustive(sm) for sm in GPUS])
def test_every_plan_fits_the_shared_memory_of_its_device(sm):
    assert by_shared_memory(sm)[0][1] <= gpu(sm).shared_bytes
    for label, taken, bound in with_the_compiler(measure_shared_memory, str(sm)):
        assert taken <= bound <= gpu(sm).shared_bytes, label


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
