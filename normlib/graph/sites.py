"""The norms in Dynamo's graph, however the model wrote them, and the rules that leave one there."""

import inspect
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from normlib.core import layout
from normlib.core.call import Checked, compute_dtype
from normlib.core.operands import RUNNING
from normlib.dispatch import normalize, normalize_rows, whole_call
from normlib.dispatch.checks import DTYPES, ROW_NORMS, Arguments, check
from normlib.dispatch.route import why_no_kernels
from normlib.dispatch.rows import as_rows
from normlib.graph import by_hand
from normlib.graph.effects import ELEMENTWISE, ELEMENTWISE_IN_PLACE, Effects
from normlib.graph.layouts import is_uncertain, whose_layout_matters
from normlib.graph.nodes import (
    MULTIPLIES,
    PLAIN_EXAMPLE,
    example,
    has_one_for_each_plane,
    has_shape,
    is_plain,
    name_of,
)

# torch.nn.functional has normlib's arguments. The functions beneath it order them differently.
FUNCTIONS = (F.group_norm, F.instance_norm, F.batch_norm, F.layer_norm, F.rms_norm)
_RUNNING = "input weight bias running_mean running_var training momentum eps"
SIGNATURES = {function: inspect.signature(function) for function in FUNCTIONS}
BENEATH: dict[Any, str] = {
    torch.group_norm: "input num_groups weight bias eps",
    torch.instance_norm: _RUNNING,
    torch.batch_norm: _RUNNING,
    torch.layer_norm: "input normalized_shape weight bias eps",
    torch.rms_norm: "input normalized_shape weight eps",
}
OVERWRITTEN = "what its backward would read may be overwritten first"
VIEWS = ("view", "reshape", "flatten", "unsqueeze")
AVERAGES = {"mean", *(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3))}
NEW_SHAPE_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"}
NEW_SHAPE_IN_PLACE |= {"resize_", "resize_as_", "as_strided_", "set_"}


@dataclass
class Site:
    """One norm. ``a`` is the call that will take its place, with nodes for tensors."""

    node: Node
    a: Arguments
    converted: bool = False  # whether the model itself calls normlib here
    fused: list[str] = field(default_factory=list)
    steps: list[Node] = field(default_factory=list)  # its other nodes, if it was written by hand
    gain: float = 1.0  # a constant factor that has yet to go into the weight
    stopped: str | None = None  # why the next operation is not fused too, if it is of a kind to be
    left: str | None = None  # why the node stays as it is

    @property
    def input(self) -> Tensor:
        return example(self.a.input)

    @property
    def is_rows(self) -> bool:
        return self.a.norm in ROW_NORMS

    def writes_like(self, tensor: Tensor) -> bool:
        """Whether a norm over rows gives its output that tensor's layout."""
        return layout.has_layout(tensor, self.a.over_channels)

    @property
    def operands(self) -> list[Node]:
        return [value for value in self.a if isinstance(value, Node)]

    @property
    def running(self) -> list[Node]:
        return [value for name, value in self.a.tensors.items() if name in RUNNING]

    @property
    def updated(self) -> list[Node]:
        return self.running if self.a.training else []

    @property
    def runs_kernels(self) -> bool:
        if self.converted and self.left:
            return not why_no_kernels(self.checked().call.spec, self.input, fake=True)
        return not self.left

    def change(self, what: str | None, **arguments: Any) -> None:
        self.fused += [what] if what else []
        self.a = self.a._replace(**arguments)
        self.node.args, self.node.kwargs = (self.a,), {}  # so that the graph knows what it reads

    def checked(self) -> Checked:
        # Asking for the value of a symbolic float would fix it in the graph.
        floats: Any = {"eps": 1e-5, "momentum": 0.1, "negative_slope": 0.01}
        a = self.a._replace(
            **{k: v for k, v in floats.items() if isinstance(getattr(self.a, k), Node)}
        )
        a = Arguments._make(map(example, a._replace(inplace=False)))
        return check(as_rows(a) if self.is_rows else a)

    def install(self, as_operator: bool, in_kernel: bool = False) -> None:
        self.node.op, self.node.target = (
            "call_function",
            normalize_rows if self.is_rows else normalize,
        )
        self.node.args, self.node.kwargs = (self.a,), {}
        if as_operator:
            momentum_is_tensor = isinstance(example(self.a.momentum), Tensor)
            self.node.target = whole_call.NORM
            self.node.args = whole_call.to_operands(self.a, momentum_is_tensor, in_kernel)


class Surroundings:
    """What must be known of a whole graph to judge one norm. Each part is found once, if needed."""

    def __init__(self, graph: Graph, in_forward_mode: bool) -> None:
        self.graph, self.in_forward_mode = graph, in_forward_mode
        self.reshapes_in_place = any(name_of(node) in NEW_SHAPE_IN_PLACE for node in graph.nodes)

    def is_transformed(self, node: Node) -> bool:
        return self.in_forward_mode or PLAIN_EXAMPLE in node.meta

    @cached_property
    def effects(self) -> Effects:
        return Effects(self.graph, updated_by)

    @cached_property
    def layout_matters(self) -> set[Node]:
        return whose_layout_matters(self.graph, Effects(self.graph, updated_by))

    @cached_property
    def gated(self) -> set[Node]:
        """The values that a learned scale multiplies, as in squeeze-excitation, at once or after
        an activation."""
        found: set[Node] = set()
        for node in reversed(self.graph.nodes):
            shape = getattr(example(node), "shape", ())
            for reader in (user for user in node.users if has_shape(user, shape)):
                others = [value for value in reader.all_input_nodes if value is not node]
                gates = [example(value) for value in others if not has_shape(value, shape)]
                learned = any(getattr(gate, "requires_grad", False) for gate in gates)
                if reader.target in MULTIPLIES and learned or not others and reader in found:
                    found.add(node)
        return found

    @cached_property
    def averaged(self) -> set[Node]:
        """The values that are only ever averaged over each plane, as in a classifier's last block.
        Elementwise operations may come in between."""
        found: set[Node] = set()

        def only_averages(reader: Node, shape: Any) -> bool:
            if name_of(reader) in AVERAGES:
                return has_shape(reader, shape[:2]) or has_one_for_each_plane(reader, shape)
            elementwise = name_of(reader) in ELEMENTWISE | ELEMENTWISE_IN_PLACE
            return reader in found and elementwise and has_shape(reader, shape)

        for node in reversed(self.graph.nodes):
            shape = getattr(example(node), "shape", ())
            if node.users and all(only_averages(reader, shape) for reader in node.users):
                found.add(node)
        return found


def updated_by(node: Node) -> list[Node]:
    return site.updated if (site := find_call(node)) else []


def find_site(node: Node) -> Site | None:
    if written := by_hand.find(node):
        return Site(node, written.a, steps=written.steps, gain=written.gain)
    if (site := find_call(node)) and site.is_rows:  # the sizes may have been given as nodes
        sizes = example(site.a.normalized_shape)
        rank = len(sizes) if isinstance(sizes, (tuple, list)) else 1
        site.a = site.a._replace(normalized_shape=tuple(site.input.shape[-rank:]))
    return site


def find_call(node: Node) -> Site | None:
    target: Any = node.target if node.op == "call_function" else None
    if target is whole_call.NORM:
        return Site(node, whole_call.from_operands(*node.args, **node.kwargs), converted=True)
    if target in (normalize, normalize_rows):
        return Site(node, node.args[0], converted=True)  # type: ignore[arg-type]
    if target in FUNCTIONS:
        bound = SIGNATURES[target].bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return Site(node, Arguments.named(name_of(node), bound.arguments))
    if target in BENEATH:
        named = dict(zip(BENEATH[target].split(), node.args, strict=False)) | dict(node.kwargs)
        named = {name: value for name, value in named.items() if not name.startswith("cudnn")}
        return Site(node, Arguments.named(name_of(node), named))
    return None


def why_left(site: Site, around: Surroundings, for_inductor: bool) -> str | None:
    """Why this node stays as it is, or None."""
    a, tensors = site.a, [example(value) for value in site.a.tensors.values()]
    if site.converted and a.inplace:
        return "it is normlib's already, and overwrites its input"
    if site.is_rows and for_inductor and not (site.converted or around.is_transformed(site.node)):
        return "Inductor joins layer and RMS norm to their neighbours, which gains about as much"
    if not all(map(is_plain, tensors)):
        return "a tensor subclass must see torch's own operator"
    if has_free_unbacked_symbols(tensors[0]):
        return "its size depends on the values of a tensor"
    if around.reshapes_in_place:
        return "the graph changes a tensor's shape in place, so its shapes cannot be trusted"
    try:
        call, given = site.checked()
    except (TypeError, ValueError, RuntimeError) as refusal:
        return f"only torch takes these arguments: {refusal}"
    if reason := why_no_kernels(call.spec, given["x"], fake=True):
        return reason
    if site.converted:
        return None
    if is_a_weight(a.input):
        return "it standardizes a weight, which is too small to repay a call"
    if site.is_rows:
        return why_rows_are_left(site, around)
    if is_uncertain(a.input, site.node) and site.node in around.layout_matters:
        return "the graph does not tell which layout torch gives the output of such an input"
    return why_inductor_is_faster(site, around) if for_inductor else None


def why_rows_are_left(site: Site, around: Surroundings) -> str | None:
    x, y = site.input, example(site.node)
    if site.a.over_channels and not layout.has_layout(x, channels_last=True):
        return "it is over the channels of a tensor that is not channels-last"
    if not site.writes_like(y) and site.node in around.layout_matters:
        return "torch would give its output another layout"
    if y.dtype not in DTYPES or compute_dtype(y).itemsize > compute_dtype(x).itemsize:
        return "it computes in a wider type than the kernels would"
    if site.steps:
        first, effects = site.steps[-1], around.effects
        reason = effects.why_not_moved(first, site.node, [site.a.input, *site.steps], [])
        return reason or (OVERWRITTEN if effects.is_written_after(first, site.a.input) else None)
    return None


def why_inductor_is_faster(site: Site, around: Surroundings) -> str | None:
    if not site.a.training:
        return "with frozen statistics it is elementwise, and Inductor joins it to its neighbours"
    if site.a.norm == "batch_norm" and site.node in around.gated:
        return "a gate's backward needs its output, which Inductor recomputes and need not keep"
    if site.a.norm == "batch_norm" and site.node in around.averaged:
        return "its output is only averaged, so Inductor writes neither that nor its gradient"
    return None


def is_a_weight(node: Any) -> bool:
    while name_of(node) in VIEWS and node.op != "placeholder":
        node = node.all_input_nodes[0]
    return isinstance(example(node), torch.nn.Parameter)
