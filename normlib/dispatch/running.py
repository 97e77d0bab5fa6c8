"""Running statistics, updated in torch ops wherever the forward kernel cannot do it."""

import torch
from torch import Tensor

from normlib import formulas
from normlib.core.call import Call, Checked, Running
from normlib.core.torch_internals import transforming
from normlib.torch_path.passes import unrecorded
from normlib.torch_path.sets import Sets


def updates_apart(checked: Checked, in_kernels: bool) -> bool:
    """Whether `update` must follow the forward pass."""
    call, running = checked.call, checked.running
    if running is None or call.spec.frozen:
        return False
    return not (in_kernels and kernel_can_update(call, running))


def kernel_can_update(call: Call, running: Running) -> bool:
    """One program must know a channel's final statistics, and find the buffers as they are."""
    if not call.spec.pooled or call.peers:
        return False
    mean, var, momentum, batches = running
    counts = batches is None or (
        (batches.dtype, batches.device, batches.dim()) == (torch.int64, mean.device, 0)
    )
    in_memory = all(t.is_contiguous() and not t.is_neg() for t in (mean, var))
    return counts and in_memory and mean is not var and not isinstance(momentum, Tensor)


def update(checked: Checked, stats: Tensor) -> None:
    (spec, _, _, peers), x, running = checked.call, checked.x, checked.running
    empty = x.numel() == 0 and (peers is None or stats.numel() == 0)
    if running is None or spec.frozen or empty:
        return
    sets = Sets(spec, x)
    mean, var = stats[:2].reshape(2, sets.samples, sets.C)
    # Instance norm keeps the average of its samples' statistics.
    if peers is None and not spec.masked:
        mean, var, moves = mean.mean(0), formulas.unbiased(var.mean(0), sets.M), None
    else:  # only the device knows which sets have the two elements that a variance takes
        count = (stats[2] if peers is None else peers.total).reshape(mean.shape)
        usable = (count > 1).sum(0)
        both = torch.stack([mean, formulas.unbiased(var, count)])
        (mean, var), moves = torch.where(count > 1, both, 0.0).sum(1) / usable, usable > 0
    for buffer, value in ((running.mean, mean), (running.var, var)):
        old = buffer.detach().to(torch.promote_types(buffer.dtype, value.dtype))
        new = formulas.running_average(old, value, running.momentum)
        new = new if moves is None else torch.where(moves, new, old)
        # Torch's batch norm hides its write from autograd, so a graph that saved a buffer runs on.
        _overwrite(buffer.data if spec.pooled and unrecorded(buffer) else buffer, new)
    if running.batches is not None:
        running.batches.add_(moves.any() if moves is not None and peers is None else 1)


def _overwrite(buffer: Tensor, value: Tensor) -> None:
    try:
        buffer.copy_(value)
    except RuntimeError as error:
        if not transforming():
            raise
        raise RuntimeError(
            "running_mean and running_var cannot be updated under this torch.func transform. "
            "Use eval mode or track_running_stats=False, or pass the buffers to the transformed "
            "function as arguments."
        ) from error
