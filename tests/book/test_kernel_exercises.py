"""Graders that are written in a chapter's cells accept its solutions, and refuse spoiled ones."""

import ast
import os
import re
from pathlib import Path
from unittest import mock

import jupytext
import pytest
import torch

from normlib._book.grading import WrongAnswer

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="they grade in the interpreter")

BUILD = Path(__file__).parents[2] / "book" / "build"

# Batch norm's right results, with no kernel.
TORCH_FORWARD = "lambda t: torch.nn.functional.batch_norm(t.x, None, None, t.gamma, t.beta, True)"
TORCH_BACKWARD = "lambda t: gpu.reference.expected('backward', t)"

# For each grader: a piece of its solution, and a likely mistake to put in its place.
MISTAKES = {
    "first-kernel": {
        "grade_time": [("us = 3 *", "us = 2 *"), ("128 * 2)", "128 * 4)")],
        "grade_excess": [("(T - M) / M", "(T - M) / T"), ("mean**2", "mean")],
        "grade_strides": [
            ("c * stride_c + s * stride_s", "c * S + s"),
            ("tl.where(mask, x - tl.sum(x) / (K * S), 0.0)", "x - tl.sum(x) / (K * S)"),
            ("    return y", "    return y * torch.nan"),
            ("grade_strides(strided)", "grade_strides(torch_ops)"),
        ],
    },
    "layer-norm": {
        "grade_bytes": [("2 * J", "4 * J"), ("2 * J", "J")],
        "grade_residual": [
            ("h_ptr + offsets, h,", "h_ptr + offsets, 0 * h,"),
            ("/ C + eps", "/ BLOCK + eps"),
            ("/ C + eps", "/ C"),
            ("(x, update, h,", "(x + update, 0 * x, h,"),
            ("return h, y", "return h, F.rms_norm(h, [C], gamma, eps)"),
        ],
        "grade_narrow": [
            ("tl.sum(x * x, 1, keep_dims=True)", "tl.sum(x * x)"),
            ("ROWS=8", "ROWS=1"),
            ("triton.cdiv(N, ROWS)", "N // ROWS"),
        ],
    },
    "large-groups": {
        "grade_occupancy": [("9 * 4 / 64", "9 / 64"), ("1 * 32 / 64", "1170 / 2048")],
        "grade_hits": [("0, 6", "6, 6"), ("0, 6", "0, 7")],
        "grade_flat": [
            ("tl.sum(first) / tl.minimum(M, BLOCK)", "0.0"),
            ("K + i // S", "K + i % K"),
            ("- pivot, 0.0)", "- pivot, -pivot)"),
            ("grade_flat(flat)", "grade_flat(loop)"),
        ],
    },
    "filling-the-gpu": {
        "grade_speed": [("2 / (3 - h)", "(2 + h) / 3"), ("3 - h", "2 + h")],
        "grade_parts": [("8", "9"), ("8", "7")],
        "grade_batch_norm": [
            ("(n < N) & (tile < tiles)", "(n < 1) & (tile < tiles)"),
            ("(n < N) & (tile < tiles)", "(n < N) & (tile < 1)"),
            ("(n < N) & (tile < tiles)", "(n < N) & (rows * tiles + tile < N * C * tiles)"),
            ("grade_batch_norm(batch_norm)", f"grade_batch_norm({TORCH_FORWARD})"),
        ],
    },
    "ladder-to-engine": {
        "grade_magnitude": [
            ("tl.abs(tiles[0])", "tiles[0]"),
            ("tl.sum(", "tl.max("),
            ("M /", "1 /"),
        ],
        "grade_peak": [("4 + 8 + 10", "10"), ("4 + 8 + 10", "4 + 8 + 12")],
        "grade_pair": [
            ("add_parts(partials, row, parts)", "get(partials, row * parts + part)"),
            ("grade_pair(pair)", "grade_pair(split)"),
            ("grade_pair(pair)", "grade_pair(whole)"),
        ],
    },
    "backward-kernel": {
        "grade_mixed": [("8 / 14", "6 / 10"), ("100 * ", "")],
        "grade_batch": [
            ("sums.mean(0)", "sums.sum(0)"),
            ("rstd, average,", "rstd, sums,"),
            ("grade_batch(batch_backward)", f"grade_batch({TORCH_BACKWARD})"),
            ("t.x, t.dy, t.gamma,", "t.x, 1 * t.dy, t.gamma,"),
        ],
        "grade_relu": [
            ("tl.sum(dz, 1)", "tl.sum(dy, 1)"),
            (" + beta[:, None]", ""),
            ("(t.x, t.dy, t.gamma,", "(t.x, 1 * t.dy, t.gamma,"),
        ],
    },
    "channels-last": {
        "grade_channels": [("512", "256"), ("512", "1024")],
        "grade_partials": [("4 / R", "2 / R")],
        "grade_batch": [
            ("x=x, dy=dy", "x=x.clone(), dy=dy"),
            ("dx.movedim(1, -1).view(N, H, W, C).movedim(-1, 1)", "dx"),
        ],
    },
    "shared-memory": {
        "grade_cycles": [("16, 1, 8", "32, 1, 8"), ("16, 1, 8", "16, 2, 8"), ("1, 8", "1, 16")],
        "grade_layout": [
            (" + c // 8", ""),
            ("4 * c + w + c // 8", "64 * w + c"),
            ("4 * c + w", "4 * c"),
            ("c // 8", "33 * (c // 8)"),
        ],
        "grade_rows": [("256", "128"), ("256", "141"), ("256", "512")],
        "grade_ring": [
            ("max(tiles - slots, 0)", "tiles - slots"),
            ("tiles + max", "max"),
            ("22", "19"),
            ("22", "32"),
        ],
    },
    "double-backward-kernel": {
        "grade_no_u": [("ddgamma * r", "gamma * r")],
        "grade_split": [
            ("triton.cdiv(S, length)", "S // length"),
            ("grade_split(split)", "grade_split(lambda t, length: five_sums(t))"),
            ("grade_split(split)", "grade_split(five_sums)"),
        ],
        "grade_curved": [("6 + 3 + 3", "6 + 3"), ("6 + 3 + 3", "6 + 6 + 3")],
    },
    "tangent-kernel": {
        "grade_residual": [("6 / 8", "6 / 10"), ("6 / 8", "5 / 7")],
        "grade_silu": [
            ("z_dot * q * (1 + z * (1 - q))", "z_dot * q"),
            ("grade_silu(with_silu)", "grade_silu(one_tile)"),
            ("grade_silu(with_silu)", "grade_silu(lambda t: tuple(1 * v for v in with_silu(t)))"),
        ],
        "grade_directions": [("2 + 2 * k", "1 + 3 * k"), ("2 + 2 * k", "4 * k")],
    },
    "into-pytorch": {
        "grade_loud": [("torch.is_grad_enabled()", "dy.requires_grad")],
        "grade_every_order": [
            ("statistics(x)", "ctx.saved_tensors[1:]"),
            ("Early.apply", "textbook"),
            ("Early.apply", "two_functions(recomputing)"),
        ],
        "grade_detector": [("gradgradcheck(gradient", "gradgradcheck(norm")],
    },
}


class Chapter:
    """A chapter's definitions, without its figures and demonstrations."""

    def __init__(self, name, folder):
        (path,) = BUILD.glob(f"??-{name}.md")
        self.folder, self.names, self.solutions = folder, {"__name__": name}, {}
        for cell in jupytext.read(path).cells:
            if cell.cell_type != "code" or re.search(r"\.(show|table)\(", cell.source):
                continue
            if "hide-cell" in cell.metadata.get("tags", []):
                call = re.search(r"(grade_\w+)\(.*", cell.source)  # a timing may follow it
                self.solutions[call[1]] = cell.source[: call.end()]
                continue
            tree = ast.parse(cell.source)
            kept = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef | ast.Assign
            tree.body = [statement for statement in tree.body if isinstance(statement, kept)]
            self.run(ast.unparse(tree), self.names)

    def run(self, source, names):
        path = self.folder / f"cell{len(os.listdir(self.folder))}.py"  # Triton reads the source
        path.write_text(source, encoding="utf-8")
        exec(compile(source, path, "exec"), names)

    def answer(self, source):
        self.run(source, dict(self.names))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # by torch's forward mode
@pytest.mark.parametrize("name", MISTAKES)
def test_each_grader_refuses_mistakes(name, tmp_path, capsys):
    with mock.patch.dict(os.environ):  # chapters add to it
        chapter = Chapter(name, tmp_path)
        graders = [key for key in chapter.names if key.startswith("grade_")]
        assert graders == list(chapter.solutions) == list(MISTAKES[name])
        for grader, solution in chapter.solutions.items():
            chapter.answer(solution)
            assert capsys.readouterr().out.endswith("correct\n")
            for right, wrong in MISTAKES[name][grader]:
                assert solution.count(right) == 1
                with pytest.raises(WrongAnswer, match="Hint"):
                    chapter.answer(solution.replace(right, wrong))
