"""A user's code. The stored pickle refers to this module by name."""

import torch
from torch import nn


class Labelled(nn.BatchNorm2d):
    def __init__(self, label):
        super().__init__(6, eps=0.1)
        self.label = label


def network():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.GroupNorm(2, 6),
        nn.SiLU(),
        Labelled("mine"),
        nn.LeakyReLU(0.3),
        nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
        nn.SyncBatchNorm(6).eval(),
    )
    return with_random_state(model)


def row_network():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.LayerNorm((4, 4)),
        nn.GELU("tanh"),
        nn.RMSNorm(4),
        nn.Hardswish(),
        nn.BatchNorm2d(6),
        nn.ReLU6(),
    )
    return with_random_state(model)


def with_random_state(model):
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.copy_(1.5 + torch.rand(value.shape))
    return model


def step(model, x):
    """The output, every gradient and the state after one forward and backward pass."""
    x = x.detach().requires_grad_()
    y = model(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
    return y.detach(), gradients, dict(model.state_dict())
