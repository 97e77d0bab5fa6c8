"""What Dynamo's graph tells of its values. It still has views, in-place writes and modes."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normlib.core.torch_internals import is_fake, is_transformed

SIZES = (int, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")
MULTIPLIES = (operator.mul, operator.imul, torch.mul, "mul", "mul_")
PLAIN_EXAMPLE = "normlib_example"  # a key of a node's ``meta``: see `unwrap_examples`


def example(value: Any) -> Any:
    """A stand-in for a node's value, with its sizes, strides, dtype, device and storage."""
    if not isinstance(value, Node):
        return value
    return value.meta.get(PLAIN_EXAMPLE, value.meta.get("example_value"))


def unwrap_examples(graph: Graph) -> None:
    """Inside a transform of torch.func, Dynamo's stand-ins are wrapped, and are of no use once the
    transform has ended. Give those nodes plain ones, which share storage as the others did."""
    made: dict[int, Tensor] = {}
    for node in graph.nodes:
        wrapped = node.meta.get("example_value")
        if isinstance(wrapped, Tensor) and is_transformed(wrapped):
            if id(wrapped) not in made:
                inner = torch.func.debug_unwrap(wrapped).detach()
                plain = inner.as_strided(wrapped.shape, wrapped.stride(), inner.storage_offset())
                # Whether it needs a gradient depends on transforms that cannot be asked any more.
                made[id(wrapped)] = plain.requires_grad_(plain.is_floating_point())
            node.meta[PLAIN_EXAMPLE] = made[id(wrapped)]


def drop_unused(graph: Graph) -> None:
    """A converted norm's checks leave nodes behind, which would count as readers of its input."""
    harmless = {"getattr", "getitem", "size", "Size", "reshape", "flatten", "expand", "contiguous"}
    harmless |= {"eq", "not_", "movedim", "to"}
    for node in reversed(graph.nodes):
        if not node.users and node.op.startswith("call") and name_of(node) in harmless:
            graph.erase_node(node)


def take_example(node: Node, source: Node) -> None:
    for key in ("example_value", PLAIN_EXAMPLE):
        node.meta.pop(key, None)
        if key in source.meta:
            node.meta[key] = source.meta[key]


def is_plain(tensor: Any) -> bool:
    """Whether Dynamo made this to stand for an ordinary tensor."""
    return is_fake(tensor) and tensor.layout == torch.strided


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def has_shape(value: Any, shape: Iterable[Any]) -> bool:
    """For every size that the graph may be run with."""
    tensor, shape = example(value), tuple(shape)
    if not isinstance(tensor, Tensor) or tensor.dim() != len(shape):
        return False
    return all(statically_known_true(a == b) for a, b in zip(tensor.shape, shape, strict=True))


def has_one_for_each_plane(value: Any, shape: Iterable[Any]) -> bool:
    """Whether it is (N, C, 1, ...), beside a tensor of this shape."""
    return has_shape(value, (size if axis < 2 else 1 for axis, size in enumerate(shape)))


def settings_of(node: Node, **defaults: Any) -> dict[str, Any]:
    """A node's arguments after the first, by name."""
    return defaults | dict(zip(defaults, node.args[1:], strict=False)) | dict(node.kwargs)


def first_argument(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def call_before(anchor: Node, method: str, *arguments: Any, **options: Any) -> Node:
    """Add a call of a tensor's method. Torch's cache on disk refuses graphs with ours in them."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_method(method, arguments, options)
    tensor, *others = map(example, arguments)
    node.meta["example_value"] = getattr(tensor, method)(*others, **options)
    return node
