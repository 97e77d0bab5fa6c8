"""Compile one kernel, for this GPU or for a named one.

Calling a kernel as ``kernel[grid](...)`` makes Triton inspect every argument on every call, and
compile again whenever an integer becomes 1 or a multiple of 16. Here the signature is stated
once, so calls are cheaper and a new image size rarely needs a new kernel.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from normlib.core.geometry import Numbers
from normlib.core.operands import RUNNING
from normlib.kernels import schedules
from normlib.kernels.activations import COMPILED, QUICK
from normlib.kernels.arguments import PARAMETER_INPUTS, WIDELY_READ, Config, Pointers, hash_of
from normlib.kernels.backward import BACKWARD
from normlib.kernels.double_backward import DOUBLE_BACKWARD
from normlib.kernels.forward import FORWARD
from normlib.kernels.masked import MASKED_FORWARD
from normlib.kernels.tangent import WITH_TANGENT
from normlib.planner.lag import CLEAR
from normlib.planner.problem import Device
from normlib.runtime import parking, widening
from normlib.runtime.tuned import chosen_tuning

INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter runs one program at a time and pays for each, so it gets a few large ones.
INTERPRETER = Device(sms=1, l2_bytes=2**26, shared_bytes=2**17, warp=1024)
STEPS = {
    steps.signature: steps
    for steps in (FORWARD, MASKED_FORWARD, BACKWARD, DOUBLE_BACKWARD, WITH_TANGENT)
}
# In layer norm each of these is as long as a set, and repays wide loads.
LONG_PARAMETERS = tuple(name for name in PARAMETER_INPUTS if name not in RUNNING)
TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Kernel(NamedTuple):
    """Everything that decides a kernel's machine code."""

    name: str
    cfg: Config
    dtypes: Pointers

    @property
    def function(self) -> Any:
        return getattr(parking.module() if self.cfg.gluon else schedules, f"{self.name}_kernel")


@cache
def settle_hashes() -> None:
    """Triton 3.6's hash of a function depends on which others it has hashed before.

    Without a fixed order, a process would miss kernels that another left in the cache on disk.
    """
    kernels = [function for name, function in vars(schedules).items() if name.endswith("_kernel")]
    hash_of(*kernels)
    repr((STEPS, COMPILED, QUICK))


def source(kernel: Kernel) -> ASTSource:
    settle_hashes()
    cfg, dtypes = kernel.cfg, kernel.dtypes
    integer = "i64" if cfg.index == tl.int64 else "i32"
    real = "fp64" if cfg.dtype == tl.float64 else "fp32"
    numbers: Any = [real if kind is float else integer for kind in Numbers.__annotations__.values()]
    signature = {
        "ptr": Pointers(*(f"*{TYPE_NAMES[t]}" if t else "constexpr" for t in dtypes)),
        "num": Numbers(*numbers),
        "cfg": "constexpr",
    }
    constants: dict[tuple[int, ...], Any] = {(2,): cfg}
    constants |= {(0, i): None for i, dtype in enumerate(dtypes) if dtype is None}

    lengths = ["width"] if cfg.channels_last else [] if cfg.window else ["S"]
    if cfg.channels_last and not cfg.folded:
        lengths.append("C")  # the same number
    multiples = {(1, Numbers._fields.index(name)): cfg.tile.vector for name in lengths}
    wide = (*WIDELY_READ, *LONG_PARAMETERS, "rows") if cfg.wide_parameters else WIDELY_READ
    for i, (name, dtype) in enumerate(dtypes._asdict().items()):
        if name in wide and dtype is not None:
            multiples[0, i] = min(16, cfg.tile.vector * dtype.itemsize)
    attributes = {path: [["tt.divisibility", n]] for path, n in multiples.items()}
    if cfg.gluon:
        # Not in `settle_hashes`: a change to Gluon can make this raise, and must not stop the rest.
        hash_of(kernel.function, *vars(cfg.gluon).values())
        return parking.source(kernel.function, signature, constants, attributes)
    kind = widening.WidenedSource if widening.NEEDED else ASTSource
    return kind(kernel.function, signature, constants, attributes)


def compile_for(kernel: Kernel, target: Any) -> Any:
    """Machine code for a ``GPUTarget``, which need not be in this machine."""
    options: dict[str, Any] = {"num_warps": kernel.cfg.tile.warps, "enable_fp_fusion": True}
    if target.backend == "cuda":
        options["maxnreg"] = kernel.cfg.tile.registers
    if kernel.cfg.early_launch:
        options["launch_pdl"] = True
    if kernel.cfg.gluon:
        options["launch_cooperative_grid"] = True
    return triton.compile(source(kernel), target=target, options=options)


@lru_cache(maxsize=64)
def target_of(gpu: int) -> Any:
    with torch.cuda.device(gpu):
        return triton.runtime.driver.active.get_current_target()


@cache
def compiled(kernel: Kernel, gpu: int) -> Any:
    """The kernel for that GPU. Loading binds it to one, so each has its own.

    None is ever dropped. Triton would unload it, and a CUDA graph may still replay it.
    """
    return compile_for(kernel, target_of(gpu))


def load(kernels: Sequence[Kernel], gpu: int) -> list[Any]:
    """Ready to run. Most of a compilation is outside Python's lock, so they compile together."""
    target_of(gpu)  # here, so that the threads never touch the GPU
    if len(kernels) > 1:
        # Any failure, even to start a thread, is met again or got round below.
        with suppress(RuntimeError), ThreadPoolExecutor(len(kernels)) as pool:
            for kernel in kernels:
                pool.submit(compiled, kernel, gpu)
    binaries = [compiled(kernel, gpu) for kernel in kernels]
    with torch.cuda.device(gpu):
        return [(binary, binary.run)[0] for binary in binaries]  # asking for `run` loads it


@lru_cache(maxsize=64)
def device_of(gpu: int) -> Device:
    return hardware_of(gpu)._replace(tuning=chosen_tuning())


def hardware_of(gpu: int) -> Device:
    if INTERPRETED:
        return INTERPRETER
    facts, amd = torch.cuda.get_device_properties(gpu), torch.version.hip is not None
    shared = triton.runtime.driver.active.utils.get_device_properties(gpu)["max_shared_mem"]
    device = Device(facts.multi_processor_count, facts.L2_cache_size, shared)
    if amd:  # it counts a launch's threads in 32 bits
        return device._replace(most_warps=(2**32 - 1) // facts.warp_size)
    return device._replace(early_launch=facts.major >= 9, tanh=True, parks=True)


def try_out(gpu: int) -> None:
    """Raise unless Triton can build and load the smallest of the kernels for this GPU."""
    capability = torch.cuda.get_device_capability(gpu)
    if torch.version.hip is None and capability < (8, 0):
        raise RuntimeError("this GPU has compute capability {}.{}".format(*capability))
    cfg = Config(CLEAR, None, tl.int32, hardware_of(gpu).early_launch)
    load([Kernel("clear", cfg, Pointers(counters=torch.int32))], gpu)
