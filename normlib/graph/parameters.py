"""The small tensors that a fusion hands to a norm: weights, biases, shifts and slopes."""

from typing import Any

import torch
from torch.fx import Node

from normlib.core.call import compute_dtype
from normlib.graph.effects import Effects
from normlib.graph.nodes import call_before, example, has_one_for_each_plane, has_shape
from normlib.graph.sites import Site


def is_shared(site: Site, value: Node) -> bool:
    """Whether it has the shape of the norm's own weight, but for the axes that broadcast it."""
    shape, a = example(site.node).shape, site.a
    if site.is_rows and not a.over_channels:
        own = tuple(a.normalized_shape)
    else:
        own = (shape[1], *[1] * (len(shape) - 2))
    return any(has_shape(value, (*[1] * more, *own)) for more in range(len(shape) - len(own) + 1))


def is_per_sample(site: Site, value: Node) -> bool:
    if site.is_rows or site.a.norm == "batch_norm":
        return False
    return has_one_for_each_plane(value, example(site.node).shape)


def as_parameter(site: Site, value: Node, anchor: Node, effects: Effects) -> Node:
    """In the shape that the norm takes. The backward will read it, so it is a copy if the graph
    overwrites the original."""
    overwritten = effects.is_written_after(anchor, value)
    if site.is_rows and not site.a.over_channels:
        leading = example(value).dim() - len(site.a.normalized_shape)
        value = call_before(anchor, "flatten", value, 0, leading) if leading else value
    elif example(value).dim() > 1:
        value = call_before(anchor, "flatten", value, 0 if is_shared(site, value) else 1)
    if overwritten or not example(value).is_contiguous():
        return call_before(anchor, "clone", value, memory_format=torch.contiguous_format)
    return value


def combined(site: Site, method: str, earlier: Node | None, value: Any, anchor: Node) -> Node:
    """A parameter that the norm has already, times or plus another, in the arithmetic's type."""
    if earlier is None:
        return value
    if not site.is_rows and example(earlier).dim() > 2:  # a converted norm's can be (N, C, 1, ...)
        earlier = call_before(anchor, "flatten", earlier, 1)
    if example(earlier).dtype != (dtype := compute_dtype(site.input)):
        earlier = call_before(anchor, "to", earlier, dtype)
    return call_before(anchor, method, earlier, value)
