"""Compile one kernel, for this GPU or for a named one.

Calling a kernel as ``kernel[grid](...)`` makes Triton inspect every argument on every call, and
compile again whenever an integer becomes 1 or a multiple of 16. Here the signature is stated
once, so calls are cheaper and a new image size rarely needs a new kernel.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from normlib.kernels.arguments import LARGE_POINTERS, Config, Numbers, Pointers

TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
}


@dataclass(frozen=True)
class Variant:
    """Everything that decides a kernel's machine code."""

    kernel: Any
    cfg: Config
    dtypes: Pointers
    warps: int
    vector: int = 1  # elements per load: large tensors and their rows start at multiples of this
    registers: int | None = None  # the most that a thread may use


def source(variant: Variant) -> ASTSource:
    cfg = variant.cfg
    integer = "i64" if cfg.index == tl.int64 else "i32"
    real = "fp64" if cfg.dtype == tl.float64 else "fp32"
    numbers: list[Any] = [
        real if kind is float else integer for kind in Numbers.__annotations__.values()
    ]
    signature = {
        "ptr": Pointers(*(f"*{TYPE_NAMES[t]}" if t else "constexpr" for t in variant.dtypes)),
        "num": Numbers(*numbers),
        "cfg": "constexpr",
    }
    constants: dict[tuple[int, ...], Any] = {(2,): cfg}
    constants |= {(0, i): None for i, dtype in enumerate(variant.dtypes) if dtype is None}

    lengths = ["width" if cfg.channels_last else "S"]
    if cfg.channels_last and not cfg.folded:
        lengths.append("C")  # the same number
    multiples = {(1, Numbers._fields.index(name)): variant.vector for name in lengths}
    for i, dtype in enumerate(variant.dtypes[:LARGE_POINTERS]):
        if dtype is not None:
            multiples[0, i] = min(16, variant.vector * dtype.itemsize)
    attributes = {path: [["tt.divisibility", n]] for path, n in multiples.items()}
    return ASTSource(variant.kernel, signature, constants, attributes)


def compile_for(variant: Variant, target: Any) -> Any:
    """Machine code for a ``GPUTarget``, which need not be in this machine."""
    options: dict[str, Any] = {"num_warps": variant.warps, "enable_fp_fusion": True}
    if target.backend == "cuda":
        options["maxnreg"] = variant.registers
    if variant.cfg.early_launch:
        options["launch_pdl"] = True
    return triton.compile(source(variant), target=target, options=options)


@lru_cache(maxsize=64)
def target_of(device: int) -> Any:
    with torch.cuda.device(device):
        return triton.runtime.driver.active.get_current_target()


@lru_cache(maxsize=2048)
def compiled(variant: Variant, device: int) -> Any:
    """The kernel for that device. Loading binds it to one, so each device has its own."""
    return compile_for(variant, target_of(device))


def compile_together(variants: Sequence[Variant], device: int) -> None:
    """Shorten a first call: most of a compilation runs outside Python's lock."""
    target_of(device)  # here, so that the threads never touch the GPU
    if len(variants) > 1:
        # Any failure, even to start a thread, is met again or got round by `launcher`.
        with suppress(RuntimeError), ThreadPoolExecutor(len(variants)) as pool:
            for variant in variants:
                pool.submit(compiled, variant, device)


def launcher(variant: Variant, programs: int, num: Numbers, device: int) -> Callable[..., None]:
    """A function that makes one launch, and keeps its kernel loaded."""
    kernel, cfg = compiled(variant, device), variant.cfg
    run = kernel.run  # this loads it
    fixed = kernel.packed_metadata, None, None, None  # no launch hooks: they cost microseconds

    def launch(addresses: tuple[int | None, ...], stream: int) -> None:
        run(programs, 1, 1, stream, kernel.function, *fixed, addresses, num, cfg)

    return launch
