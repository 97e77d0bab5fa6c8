"""normlib keeps channels-last where torch may not, and a later view may count on torch's layout."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normlib.core import layout
from normlib.graph.effects import (
    CONVOLUTIONS,
    DROPOUTS,
    ELEMENTWISE,
    ELEMENTWISE_IN_PLACE,
    POOLS,
    Effects,
)
from normlib.graph.nodes import call_before, example, name_of, take_example

# These take any layout, and may hand it on.
PASS_IT_ON = {
    *CONVOLUTIONS,
    *POOLS,
    *DROPOUTS,
    *ELEMENTWISE,
    *ELEMENTWISE_IN_PLACE,
    *["to", "type", "float"],
    *["cat", "pad", "interpolate", "mean", "sum", "permute", "transpose"],
    *["group_norm", "instance_norm", "batch_norm", "norm.default", "normalize"],
}
END_IT = {
    "linear",
    "layer_norm",
    "normalize_rows",
    "size",
    "dim",
}  # their results are the same for any layout
MAY_ALIAS = {"reshape", "flatten", "contiguous"}  # a view in one layout, and a copy in another
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_standard(tensor: Tensor) -> bool:
    """Whether it is in a layout that torch has a name for."""
    last = CHANNELS_LAST.get(tensor.dim())
    return tensor.is_contiguous() or last is not None and tensor.is_contiguous(memory_format=last)


def whose_layout_matters(graph: Graph, effects: Effects) -> set[Node]:
    """The values for which something could tell if they, and those made from them, had other
    strides. Going backwards, the answer for each reader is known before it is needed."""
    found: set[Node] = set()

    def can_tell(reader: Node, value: Node) -> bool:
        name = name_of(reader)
        if name in MAY_ALIAS:
            if any(
                effects.is_written_after(reader, v, by_the_caller=False) for v in (value, reader)
            ):
                return True
        elif reader.op == "output" or name not in PASS_IT_ON and name not in END_IT:
            return True
        # A channels-last weight decides the layout of a convolution's result.
        settled = name in CONVOLUTIONS and is_last(reader.all_input_nodes[1], reader)
        return reader in found and not (settled or name in END_IT or name == "contiguous")

    for node in reversed(graph.nodes):
        if any(can_tell(reader, node) for reader in node.users):
            found.add(node)
    return found


def is_last(weight: Node, result: Node) -> bool:
    kernel = example(weight)
    return (
        isinstance(kernel, Tensor) and kernel.stride(1) == 1 and not example(result).is_contiguous()
    )


def is_uncertain(x: Node, norm: Node) -> bool:
    """For other inputs than the usual ones, torch's real strides may not be those in the graph."""
    y = example(norm)
    return not (y.is_contiguous() or is_standard(example(x)) and is_standard(y))


def keep_layout(x: Node, norm: Node) -> None:
    """Copy the output to the layout that the graph was traced with, if it has another."""
    y = example(norm)
    if layout.has_layout(y, layout.is_channels_last(example(x))):
        return
    readers, anchor = {*norm.users}, norm.next
    if y.is_contiguous():
        copy = call_before(anchor, "contiguous", norm)
    else:  # vmap knows no memory_format but the contiguous one
        copy = call_before(anchor, "contiguous", call_before(anchor, "movedim", norm, 1, -1))
        copy = call_before(anchor, "movedim", copy, -1, 1)
    take_example(copy, norm)  # to the rest of the graph, it is the norm
    norm.replace_all_uses_with(copy, lambda user: user in readers)
