"""A repair for Triton 3.6 and 3.7, which can swap bytes that they move between a warp's threads.

They pack four to a register, and some of those packings are undone in the wrong order. A boolean
travels as a byte, so any mask or comparison is at risk. Nothing in a kernel's source can prevent
it: the compiler chooses what to move, and prefers the narrowest type. So once it has chosen,
every such move is rewritten to carry 16 bits, which it packs correctly.
"""

import re
import tempfile
from typing import Any

import triton
from triton.compiler import ASTSource, make_backend
from triton.compiler.compiler import parse

NEEDED = triton.__version__.startswith(("3.6.", "3.7."))
MOVE_OF_BYTES = re.compile(
    r"%(\S+) = ttg\.convert_layout (\S+) .*?(tensor<\S+xi[18], .*>) -> (tensor<.*>)(.*)"
)


def widen(move: re.Match[str]) -> str:
    result, operand, before, after, location = move.groups()
    wide_before, wide_after = (re.sub("xi[18],", "xi16,", kind) for kind in (before, after))
    steps = (
        f"%wide.{result} = arith.extui {operand} : {before} to {wide_before}",
        f"%moved.{result} = ttg.convert_layout %wide.{result} : {wide_before} -> {wide_after}",
        f"%{result} = arith.trunci %moved.{result} : {wide_after} to {after}",
    )
    return "\n".join(step + location for step in steps)


class WidenedSource(ASTSource):
    """A kernel that takes itself through the compiler's first two stages, and is then repaired."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.ext = "llir"  # the first stage that is left to `triton.compile`

    def hash(self) -> str:
        return f"{super().hash()}-widened"  # the cache on disk may hold an unrepaired one

    def make_ir(self, target: Any, options: Any, functions: Any, modules: Any, context: Any) -> Any:
        module = super().make_ir(target, options, functions, modules, context)
        stages: dict[str, Any] = {}
        make_backend(target).add_stages(stages, options, self.language)
        module = stages["ttgir"](stages["ttir"](module, {}), {})
        text, moves = MOVE_OF_BYTES.subn(widen, str(module))
        if not moves:
            return module
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".ttgir") as file:
            print(text, file=file, flush=True)
            return parse(file.name, "ttgir", context)
