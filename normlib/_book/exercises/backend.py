"""Graders for "A backend of your own".

A backend must leave every model's results as they were, and must fuse the models where that is
plainly safe. Each model's docstring is how a complaint describes it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normlib._book.grading import grader, require
from normlib._book.numeric import error

Backend = Callable[..., Any]
Model = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]


def plain(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a norm and its SiLU"""
    return (F.silu(F.group_norm(x, 2, weight)),)


def twice(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """two norms, one with arguments by name and one with a SiLU in place"""
    y = F.silu(F.group_norm(x, 2, weight=weight, eps=0.5))
    return (F.silu(F.group_norm(y, 1), inplace=True),)


def other_calls(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a norm with no SiLU, and a SiLU with no norm"""
    return F.relu(F.group_norm(x, 2, weight)), F.silu(skip)


def second_reader(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that also returns the norm's own output"""
    y = F.group_norm(x, 2, weight)
    return F.silu(y), y


def output_written(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that doubles the norm's output in place before the SiLU"""
    y = F.group_norm(x, 2, weight)
    y.mul_(2)
    return (F.silu(y),)


def input_written(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that overwrites the norm's input before the SiLU"""
    y = F.group_norm(x, 2, weight)
    x.relu_()
    return F.silu(y), x


def added(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a norm, an addition and a SiLU"""
    return (F.silu(F.group_norm(x, 2, weight) + skip),)


def late_skip(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model whose residual comes from a convolution after the norm"""
    mixing = torch.outer(weight, weight)[..., None, None]
    y = F.group_norm(x, 2, weight)
    return (F.silu(y + F.conv2d(skip, mixing)),)


def added_too_late(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that adds after the SiLU"""
    return (F.silu(F.group_norm(x, 2, weight)) + skip,)


def number_added(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that adds a number, which is not a node"""
    return (F.silu(F.group_norm(x, 2) + 1),)


def row_added(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that adds a smaller tensor, which cannot be a residual"""
    row = weight[:3]
    return (F.silu(F.group_norm(x, 2) + row),)


def itself_added(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that adds the norm's output to itself"""
    y = F.group_norm(x, 2)
    return (F.silu(y + y),)


def norm_read_again(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that also returns the norm's own output"""
    y = F.group_norm(x, 2, weight)
    return F.silu(y + skip), y


def sum_read_again(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that also returns the sum, from before the SiLU"""
    total = F.group_norm(x, 2, weight) + skip
    return F.silu(total), total


def skip_in_place(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that makes its residual by overwriting the norm's input"""
    return (F.silu(F.group_norm(x, 2, weight) + F.relu(x, inplace=True)),)


def view_written(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that overwrites a view of the norm's input before the addition"""
    first = x[0]
    y = F.group_norm(x, 2, weight)
    first.zero_()
    return (F.silu(y + skip),)


def skip_written(x: Tensor, weight: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    """a model that overwrites its residual between the addition and the SiLU"""
    total = F.group_norm(x, 2, weight) + skip
    skip.zero_()
    return (F.silu(total),)


def steps_behind(output: Tensor) -> set[str]:
    """The names of the operations that autograd recorded for it."""
    names, waiting = set(), [output.grad_fn]
    while waiting:
        if (step := waiting.pop()) is not None:
            names.add(step.name())
            waiting += [earlier for earlier, _ in step.next_functions]
    return names


def compare(backend: Backend, model: Model, trains: bool) -> Tensor:
    """Require the results that torch gives without a backend. Returns the first."""
    given = [torch.randn(shape).double() for shape in ((2, 4, 3, 3), (4,), (2, 4, 3, 3))]

    def results(run: Model) -> list[Tensor]:
        inputs = [tensor.clone().requires_grad_(trains) for tensor in given]
        outputs = run(*inputs)
        gradients = torch.autograd.grad(outputs[0].square().sum(), inputs[:2]) if trains else ()
        return [*outputs, *gradients]

    wanted = results(model)
    try:
        got = results(torch.compile(model, backend=backend, fullgraph=True, dynamic=False))
    except Exception as fault:
        cause = getattr(fault, "inner_exception", fault)
        raise AssertionError(f"On {model.__doc__}, it raises {cause!r}") from fault
    same = all(error(a, b) <= 1e-9 for a, b in zip(got, wanted, strict=True))
    require(same, f"It changes the results of {model.__doc__}")
    return got[0]


def check(backend: Backend, to_fuse: Sequence[Model], traps: Sequence[Model]) -> None:
    torch.compiler.reset()  # torch compiles one function only so many times
    for model in to_fuse:
        steps = steps_behind(compare(backend, model, trains=True))
        left = any(name.startswith(("NativeGroupNorm", "Silu", "AddBackward")) for name in steps)
        require(not left, f"It does not fuse {model.__doc__}")
    for model in traps:
        compare(backend, model, trains=False)  # autograd would refuse some of their writes


@grader("a node's readers are node.users. Does the fused call run where the norm ran?")
def norm_and_silu(backend: Backend) -> None:
    check(backend, [plain, twice], [other_calls, second_reader, output_written, input_written])


@grader("what can be a residual? Who else reads each value? What may the norm move down past?")
def with_residual(backend: Backend) -> None:
    no_residual = [other_calls, added_too_late, number_added, row_added, itself_added]
    second_readers = [norm_read_again, sum_read_again]
    writes = [skip_in_place, view_written, skip_written]
    check(backend, [added, late_skip], [*no_residual, *second_readers, *writes])
