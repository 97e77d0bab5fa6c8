"""The ways to run a model. A new entry here is a new value of ``--against``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from normlib import convert
from normlib.bench.models.zoo import Model, gradient_penalty

# Those of the zoo
NORMS = nn.GroupNorm, nn.BatchNorm2d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.LayerNorm


class Contender(NamedTuple):
    meaning: str
    adapt: Callable[[nn.Module, Any], Any]  # of the network and its `Model`: what to call instead
    compiles: bool = False  # for long enough to need a process apart from the eager ones
    suits: Callable[[Model], bool] = lambda model: True
    graphs: bool = False  # whether it replays CUDA graphs, so that no step waits for the host

    @property
    def rival(self) -> str:
        """The contender that it takes turns with, and that a user would run without it."""
        return "compile_graphs" if self.graphs else "compile" if self.compiles else "torch"


def compiled(
    backend: str = "inductor", mode: str | None = None, converts: bool = False
) -> Callable[[nn.Module, Any], Any]:
    return lambda network, model: torch.compile(
        convert(network, fuse=True) if converts else network,
        dynamic=False,
        backend=backend,
        mode=mode,
    )


def has_one_order(model: Model) -> bool:
    """Inductor cannot differentiate its own backward."""
    return model.loss is not gradient_penalty


@contextmanager
def never_give_up_compiling() -> Iterator[None]:
    """Contenders share their classes' code, and beyond these limits it would run uncompiled."""
    import torch._dynamo.config as config

    with config.patch(recompile_limit=4096, accumulated_recompile_limit=4096):
        yield


def in_place(network: nn.Module, model: Model) -> nn.Module:
    for module in convert(network, fuse=True).modules():
        if isinstance(module, (*NORMS, nn.LeakyReLU)):
            module.inplace = True  # type: ignore[assignment]
    return network


def without_norms(network: nn.Module, model: Model) -> nn.Module:
    for name, module in list(network.named_modules()):
        if isinstance(module, NORMS):
            # Some of timm's norms hold their activation as a child, and it must go on running.
            network.set_submodule(name, nn.Sequential(*module.children()))
    return network


CONTENDERS = {
    "torch": Contender("eager", lambda network, model: network),
    "compile": Contender("torch.compile", compiled(), compiles=True),
    "normlib": Contender("convert(model, fuse=True)", lambda net, model: convert(net, fuse=True)),
    "normlib_eager": Contender(
        'torch.compile with backend="normlib_eager"', compiled("normlib_eager")
    ),
    "normlib_converted_eager": Contender(
        'convert(model, fuse=True), and then backend="normlib_eager"',
        compiled("normlib_eager", converts=True),
        suits=lambda model: model.transforms,  # torch cannot trace some of its own norms there
    ),
    "normlib_inductor": Contender(
        'torch.compile with backend="normlib"',
        compiled("normlib"),
        compiles=True,
        suits=has_one_order,
    ),
    "normlib_converted": Contender(
        'convert(model, fuse=True), and then backend="normlib"',
        compiled("normlib", converts=True),
        compiles=True,
        suits=lambda model: model.transforms,
    ),
    "compile_graphs": Contender(
        'torch.compile with mode="reduce-overhead"',
        compiled(mode="reduce-overhead"),
        compiles=True,
        suits=has_one_order,
        graphs=True,
    ),
    "normlib_graphs": Contender(
        'torch.compile with backend="normlib" and mode="reduce-overhead"',
        compiled("normlib", "reduce-overhead"),
        compiles=True,
        suits=has_one_order,
        graphs=True,
    ),
    "normlib_inplace": Contender(
        "convert(model, fuse=True), with inplace=True", in_place, suits=lambda model: model.inplace
    ),
    "no_norm": Contender("eager, with every norm removed", without_norms),
}
