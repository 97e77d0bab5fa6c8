"""Which nodes of a graph may read or write the same memory.

A fusion moves a norm down the graph, past other nodes. That is right only if none of them writes
what the norm reads, or touches what it updates. The stand-ins' storages do not tell enough: an
idle dropout returns its input but is traced as a copy, and two inputs may be one tensor's views
only on a later call. So values are taken to share memory unless it is certain that they do not.

One sweep over the graph prepares every answer, so a question costs the same in a graph of any size.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normlib.graph.nodes import SIZES, example, name_of

CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
POOLS = {
    f"{adaptive}{kind}_pool{rank}d"
    for adaptive in ("", "adaptive_")
    for kind in ("avg", "max")
    for rank in (1, 2, 3)
}
NORMS = {"group_norm", "instance_norm", "batch_norm", "layer_norm", "rms_norm", "norm.default"}
ELEMENTWISE = {
    *["add", "sub", "rsub", "mul", "truediv", "div", "neg", "pow", "square", "sqrt", "rsqrt"],
    *["exp", "log", "sin", "cos", "abs", "sigmoid", "tanh", "softplus", "clamp", "where"],
    *["relu", "leaky_relu", "prelu", "relu6", "hardtanh", "hardswish", "hardsigmoid", "silu"],
    *["gelu", "elu", "mish"],
}
ELEMENTWISE_IN_PLACE = {"iadd", "add_", "imul", "mul_", "relu_", "leaky_relu_"}
# These write nothing and return new memory, unless they are asked to work in place.
ALLOCATING = {
    *CONVOLUTIONS,
    *POOLS,
    *NORMS,
    *ELEMENTWISE,
    *["linear", "matmul", "bmm", "softmax", "scaled_dot_product_attention", "cat", "stack"],
    *[
        "mean",
        "sum",
        "clone",
        "repeat",
        "interpolate",
        "normalize",
        "normalize_rows",
        "var",
        "new_empty",
        "new_zeros",
    ],
}
# These write nothing, but may return their input or a view of it.
VIEWING = {
    *["view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem"],
    *["permute", "transpose", "movedim", "expand", "expand_as", "chunk", "split", "unbind"],
    *["contiguous", "to", "type", "type_as", "float", "half", "bfloat16", "double", "detach"],
    *["getattr", "pad"],
}
# Those by which torch.func takes a gradient, and enters and leaves its transforms.
ALLOCATING |= {"grad", "_autograd_grad"}
VIEWING |= {"_wrap_for_grad", "_unwrap_for_grad", "_set_tensor_requires_grad", "requires_grad_"}
VIEWING |= {"_make_dual", "_unpack_dual", "_add_batch_dim", "_remove_batch_dim"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
METADATA = {"size", "dim", "numel", "stride"}

Places = defaultdict[Hashable, list[int]]  # positions in the graph, ascending, by piece of memory
# Two more keys: for writes to any of the graph's inputs, and uses of any but its parameters.
ANY_INPUT, ANY_DATA = "any input", "any input but a parameter"


class Effects:
    def __init__(self, graph: Graph, updated_by: Callable[[Node], Iterable[Node]]) -> None:
        """``updated_by`` gives the running statistics that a node moves, if it is a norm."""
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.leader: dict[Hashable, Hashable] = {}
        self.fresh = {node for node in graph.nodes if allocates(node)}
        for node in graph.nodes:
            shared = (
                [] if node in self.fresh else [n for n in node.all_input_nodes if tensors_of(n)]
            )
            for other in (*storages(node), *(shared if tensors_of(node) else ())):
                self.leader[self.memory(other)] = self.memory(node)

        inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
        inputs = [node for node in inputs if not is_a_python_float(node)]
        data = [node for node in inputs if not isinstance(example(node), torch.nn.Parameter)]
        self.inputs, self.data = {*map(self.memory, inputs)}, {*map(self.memory, data)}
        self.touches, self.writes, self.possible_writes = Places(list), Places(list), Places(list)
        self.mode_switches = [i for node, i in self.position.items() if switches_mode(node)]
        self.end = len(self.position) - 1
        for node, position in self.position.items():
            if name_of(node) not in METADATA:
                self.note(position, node.all_input_nodes, [*written(node), *updated_by(node)])
            if not is_known(node):  # such as F.embedding, which may renormalize its weight
                self.file(self.possible_writes, position, node.all_input_nodes)

    def memory(self, value: Hashable) -> Hashable:
        """The same object for all values that may share memory."""
        path = []
        while (leader := self.leader.get(value, value)) is not value:
            path.append(value)
            value = leader
        self.leader.update(dict.fromkeys(path, value))
        return value

    def note(self, position: int, read: Collection[Node], changed: Collection[Node]) -> None:
        self.file(self.touches, position, read)
        for places in (self.writes, self.possible_writes):
            self.file(places, position, changed)

    def file(self, places: Places, position: int, values: Collection[Node]) -> None:
        pieces = {self.memory(value) for value in values if tensors_of(value)}
        if places is self.touches:
            pieces |= {ANY_DATA} if pieces & self.data else set()
        elif any(self.memory(value) in self.inputs and not is_a_count(value) for value in values):
            pieces.add(ANY_INPUT)
        for piece in pieces:
            insort(places[piece], position)

    def why_not_moved(
        self, node: Node, to: Node, read: Collection[Node], updated: Collection[Node]
    ) -> str | None:
        """Why a node that reads and updates these may not move down to another's place."""
        start, stop = self.position[node], self.position[to]
        reads, updates = {*map(self.memory, read)}, {*map(self.memory, updated)}
        reads |= {ANY_INPUT} if reads & self.inputs else set()
        updates |= {ANY_DATA} if updates & self.inputs else set()
        if any_between(self.mode_switches, start, stop):
            return "a mode may be switched in between"
        clashes = [self.possible_writes[key] for key in reads] + [
            self.touches[key] for key in updates
        ]
        if any(any_between(places, start, stop) for places in clashes):
            return "something in between may write what the norm reads, or read what it updates"
        return None

    def moved(
        self, node: Node, to: Node, read: Collection[Node], updated: Collection[Node]
    ) -> None:
        """The node has taken the other's place, and gives the value that the other gave."""
        self.position[node] = self.position[to]
        self.leader[self.memory(node)] = self.memory(to)
        self.note(self.position[to], read, updated)

    def is_written_after(self, node: Node, value: Node, by_the_caller: bool = True) -> bool:
        places = self.writes[self.memory(value)]
        return any_between(places, self.position[node], self.end + by_the_caller)

    def has_one_use(self, value: Node) -> bool:
        """Whether just one node touches its memory."""
        return len(self.touches[self.memory(value)]) == 1

    def may_be_written(self, value: Node) -> bool:
        return any_between(self.possible_writes[self.memory(value)], -1, self.end)


def any_between(places: list[int], start: int, stop: int) -> bool:
    i = bisect_right(places, start)
    return i < len(places) and places[i] < stop


def tensors_of(value: Any) -> list[Tensor]:
    found = example(value)
    if isinstance(found, (tuple, list)):
        return [tensor for part in found for tensor in tensors_of(part)]
    return [found] if isinstance(found, Tensor) else []


def storages(value: Any) -> list[torch.UntypedStorage]:
    """A view has the storage of its base."""
    unwrapped = map(torch.func.debug_unwrap, tensors_of(value))
    return [t.untyped_storage() for t in unwrapped if t.layout == torch.strided]


def is_a_count(node: Node) -> bool:
    """Such as a batch norm's, which cannot be a view of anything that a norm reads."""
    return all(t.dim() == 0 and not t.is_floating_point() for t in tensors_of(node))


def is_a_python_float(node: Node) -> bool:
    """With dynamic shapes, Dynamo hands a graph each float, such as eps, in a tensor of its own."""
    value = example(node)
    wraps = isinstance(value, Tensor) and (value.dtype, value.dim()) == (torch.float64, 0)
    return wraps and all(name_of(user) == "item" for user in node.users)


def is_torchs(node: Node) -> bool:
    """Whether its name means what the tables above take it to mean."""
    home = getattr(node.target, "__module__", None) or "torch"
    return node.op == "call_method" or home.split(".")[0] in (
        "torch",
        "_operator",
        "builtins",
        "normlib",
    )


def overwritten(node: Node) -> list[Node]:
    """Torch's own operations return the tensor that they write."""
    same = [value for value in node.all_input_nodes if example(value) is example(node)]
    return same if isinstance(example(node), Tensor) and name_of(node) not in VIEWING else []


def allocates(node: Node) -> bool:
    calls = node.op in ("call_function", "call_method") and is_torchs(node)
    return (
        calls and name_of(node) in ALLOCATING and not overwritten(node) and "out" not in node.kwargs
    )


def is_known(node: Node) -> bool:
    """Whether `written` is sure to find all that it writes."""
    name = name_of(node)
    listed = name in ALLOCATING or name in VIEWING or name in DROPOUTS or name in METADATA
    in_place = name.removesuffix("_") in ELEMENTWISE or name.removeprefix("i") in ELEMENTWISE
    return is_torchs(node) and (listed or in_place) and "out" not in node.kwargs


def written(node: Node) -> list[Node]:
    """What a node writes. The graph's last node may write all that it hands to its caller."""
    if isinstance(example(node), SIZES):
        return []
    # An operator or a subgraph follows no rule, and neither does what returns no tensor.
    opaque = type(node.target).__module__.startswith(("torch._ops", "torch._higher_order_ops"))
    if not is_known(node) and (opaque or not isinstance(example(node), Tensor)):
        return node.all_input_nodes
    return overwritten(node)


def switches_mode(node: Node) -> bool:
    """Such as grad mode or autocast. Those nodes have no value that is known."""
    computes = node.op not in ("placeholder", "get_attr")
    return computes and not isinstance(example(node), (Tensor, tuple, list, *SIZES))
