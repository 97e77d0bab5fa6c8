"""vmap, as one call on a larger input.

The members of a batch must not share statistics. Samples do not share any, except in batch norm,
so the members can usually be laid end to end as more samples. Otherwise they go side by side, as
more channels, which takes a copy.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from normlib.core.call import Call, Names, Tensors, compute_dtype
from normlib.core.operands import GRADIENT, OPERANDS, TANGENT, Kind, Signature
from normlib.core.torch_internals import register_vmap
from normlib.dispatch.derivatives import run
from normlib.dispatch.operators import LEADING, OPERATORS, Operator, library


class Batch:
    """A pass's tensors under vmap. Those that vary have the batch's axis first."""

    def __init__(self, given: Tensors, axes: dict[str, int | None]) -> None:
        self.varying = {name: axis for name in given if (axis := axes[name]) is not None}
        self.given = given | {n: given[n].movedim(a, 0) for n, a in self.varying.items() if a}
        self.size = self.given[next(iter(self.varying))].shape[0]
        self.N, self.C = self.shape("x")[:2]

    def shape(self, name: str) -> torch.Size:
        """That of one member."""
        return self.given[name].shape[name in self.varying :]

    def whole(self, name: str) -> Tensor:
        t = self.given[name]
        return t if name in self.varying else t.expand(self.size, *t.shape)


def batched(operator: Operator, axes: Any, arguments: Any) -> tuple[Any, list[int | None]]:
    signature, (call, given, wanted) = operator.signature, operator.unpack(*arguments)
    named = zip(("x", *operator.optional), (axes[0], *axes[len(LEADING) :]), strict=False)
    batch = Batch(given, dict(named))
    own_parameters = any(OPERANDS[n].kind is Kind.PARAMETER for n in (*batch.varying, *wanted))
    # A parameter for each sample would be as large as the input, if that has no positions.
    flat = own_parameters and len(batch.shape("x")) == 2 and batch.N > 1

    if "mask" not in batch.varying and (call.spec.pooled or flat):
        results = as_channels(signature, call, batch, wanted)
    elif not call.spec.pooled:
        results = as_samples(signature, call, batch, wanted)
    else:  # channels cannot have masks of their own, so each member takes a call
        members = [{name: batch.whole(name)[i] for name in given} for i in range(batch.size)]
        each = [run(signature, call, member, wanted) for member in members]
        results = {name: torch.stack([found[name] for found in each]) for name in wanted}

    # As in jacfwd, if only tangents vary, there is one output with many tangents.
    alike = call.spec.results if batch.size and batch.varying.keys() <= {*TANGENT.values()} else ()
    results = {name: t[0] if name in alike else t for name, t in results.items()}
    return operator.pack(results, wanted), [None if name in alike else 0 for name in wanted]


def as_samples(signature: Signature, call: Call, batch: Batch, wanted: Names) -> Tensors:
    B, N, C, folded = batch.size, batch.N, batch.C, batch.given.copy()
    for name, t in batch.given.items():
        kind = OPERANDS[name].kind
        if kind is Kind.STATISTICS:
            folded[name] = batch.whole(name).transpose(0, 1).flatten(1)
        elif kind is not Kind.PARAMETER or len(batch.shape(name)) == 2:
            folded[name] = batch.whole(name).flatten(0, 1)
        elif name not in batch.varying and GRADIENT.get(name) not in wanted:
            continue
        elif N == 1:  # kernels cannot read an expanded tensor, and the runtime is slow to find out
            folded[name] = batch.whole(name).contiguous()
        else:  # the samples' gradients will be added up: do not round them first
            t = t.to(torch.promote_types(t.dtype, compute_dtype(batch.given["x"])))
            folded[name] = t.unsqueeze(-2).expand(B, N, C).flatten(0, 1)

    results = run(signature, call, folded, wanted)
    for name, t in results.items():
        kind, source = OPERANDS[name].kind, OPERANDS[name].gradient_of or ""
        if kind is Kind.STATISTICS:
            results[name] = t.view(len(t), B, N * (C // call.spec.group_width)).transpose(0, 1)
        elif kind is not Kind.PARAMETER or len(batch.shape(source)) == 2:
            results[name] = t.view(B, N, *t.shape[1:])
        elif N != 1:
            results[name] = t.view(B, N, C).sum(1).to(batch.given[source].dtype)
    return results


def as_channels(signature: Signature, call: Call, batch: Batch, wanted: Names) -> Tensors:
    B, C, folded = batch.size, batch.C, batch.given.copy()
    samples, groups = 1 if call.spec.pooled else batch.N, C // call.spec.group_width
    for name in batch.given:
        kind = OPERANDS[name].kind
        if kind is Kind.STATISTICS:
            folded[name] = (
                batch.whole(name).unflatten(2, (samples, groups)).movedim(0, 2).flatten(1)
            )
        elif len(batch.shape(name)) == 1 and kind is Kind.PARAMETER:
            folded[name] = batch.whole(name).flatten()
        elif kind is not Kind.MASK:
            folded[name] = batch.whole(name).transpose(0, 1).flatten(1, 2)

    results = run(signature, call, folded, wanted)
    for name, t in results.items():
        if OPERANDS[name].kind is Kind.STATISTICS:
            results[name] = t.unflatten(1, (samples, B, groups)).movedim(2, 0).flatten(2)
        elif t.dim() == 1:
            results[name] = t.unflatten(0, (B, C))
        else:
            results[name] = t.unflatten(1, (B, t.shape[1] // max(B, 1))).transpose(0, 1)
    if "y" in results and not call.spec.pooled:  # as torch's is, which a later view may count on
        results["y"] = results["y"].contiguous()
    return results


for _operator in OPERATORS.values():
    register_vmap(_operator.overload, partial(batched, _operator), library)
