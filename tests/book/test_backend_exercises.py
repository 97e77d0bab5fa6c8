"""Each safeguard in the solutions of "A backend of your own" is one that its grader asks for."""

import operator
from pathlib import Path

import jupytext
import pytest
import torch
import torch.nn.functional as F

import normlib
from normlib._book.exercises import backend
from normlib._book.grading import WrongAnswer

(CHAPTER,) = (Path(__file__).parents[2] / "book" / "measure").glob("*-a-backend.md")
CELLS = [cell.source for cell in jupytext.read(CHAPTER).cells if cell.cell_type == "code"]


def solve(grader, right="", wrong=""):
    """Run the chapter's solution, with one piece of its code replaced."""
    (helpers,) = [cell for cell in CELLS if "def absorb" in cell]
    (solution,) = [cell for cell in CELLS if f"grade.{grader}(" in cell and "..." not in cell]
    code = f"{helpers}\n{solution}"
    assert right in code
    names = {"torch": torch, "F": F, "operator": operator, "normlib": normlib, "grade": backend}
    exec(code.replace(right, wrong), names)


@pytest.mark.parametrize("grader", ["norm_and_silu", "with_residual"])
def test_the_solution_passes(grader, capsys):
    solve(grader)
    assert capsys.readouterr().out == "correct\n"


@pytest.mark.parametrize(
    ("grader", "right", "wrong", "complaint"),
    [
        ("norm_and_silu", "len(norm.users) == 1", "True", "also returns the norm's"),
        ("norm_and_silu", "**norm.kwargs, ", "", "arguments by name"),
        ("norm_and_silu", "absorb(norm, node,", "node.prepend(norm); absorb(norm, node,", "input"),
        ("with_residual", "len(norm.users) == ", "", "also returns the norm's"),
        ("with_residual", "len(add.users) == ", "", "also returns the sum"),
        ("with_residual", "add.prepend(norm)", "pass", "convolution"),
        ("with_residual", "add.prepend(norm)", "node.prepend(norm)", "overwrites its residual"),
        ("with_residual", "calls(node, F.conv2d)", "False", "does not fuse"),
        ("with_residual", "calls(node, F.conv2d)", "True", "overwriting the norm's input"),
        ("with_residual", "calls(node, F.conv2d)", "norm.args[0] not in node.args", "a view"),
        ("with_residual", "not isinstance(value, torch.fx.Node) or ", "", "adds a number"),
        ("with_residual", " or value is norm", "", "to itself"),
        ("with_residual", "return value.meta", "return True or value.meta", "a smaller tensor"),
    ],
)
def test_a_solution_without_one_safeguard_fails(grader, right, wrong, complaint):
    with pytest.raises(WrongAnswer, match=complaint):
        solve(grader, right, wrong)
