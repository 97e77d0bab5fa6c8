"""What stays in the place of a fused activation, so that no tool can lose the activation.

Tools put new norms in the place of old ones: to fold, freeze, quantize or synchronize them. They
know nothing of a fused activation. So the ``nn.Identity`` in its place keeps it, and applies it
again once the norm is gone. And whenever either of the two is put somewhere else, the norm hands
the activation back: unfused, the pair is right wherever its halves end up.
"""

import uuid
import warnings
import weakref
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Identity, Module, Sequential

from normlib import nn
from normlib.core.torch_internals import all_children

OURS = tuple(getattr(nn, name) for name in nn.__all__)
# For each activation, torch's module and the attributes that make it that one.
FUSIBLE: dict[Any, tuple[type, dict[str, Any]]] = {
    "relu": (torch.nn.ReLU, {}),
    "leaky_relu": (torch.nn.LeakyReLU, {}),
    "relu6": (torch.nn.ReLU6, {"min_val": 0, "max_val": 6}),
    "hardswish": (torch.nn.Hardswish, {}),
    "silu": (torch.nn.SiLU, {}),
    "gelu": (torch.nn.GELU, {"approximate": "none"}),
    "gelu_tanh": (torch.nn.GELU, {"approximate": "tanh"}),
}
PAIR, HANDED_BACK = "_pair", "_handed_back"  # attributes of a norm that is, or was, fused


class Kept:
    """The ``forward`` of such an Identity. Being no module, it adds nothing to the model's tree."""

    def __init__(self, parent: Any, name: str, norm: Any, activation: Any, pair: str) -> None:
        # Weak, or a deleted model would keep its memory until the next garbage collection.
        self.parent = weakref.ref(parent) if parent is not None else lambda: None
        self.name, self.norm, self.activation, self.pair = name, norm, activation, pair

    def __reduce__(self) -> tuple[Any, ...]:
        # As state, which is restored last: the parent refers back to this.
        state = self.parent(), self.name, self.norm, self.activation, self.pair
        return Kept, (None, "", None, None, ""), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Kept.__init__(self, *state)

    def __call__(self, input: Tensor) -> Tensor:
        return input if self.partner() is not None else self.current()(input)

    def partner(self) -> Any:
        """The norm that applies the activation, which may be a copy of the first, or None."""
        parent = self.parent()
        children = {self.name: self.norm} if parent is None else parent._modules
        if self.is_paired_with(norm := children.get(self.name)):
            return norm
        return next((child for child in children.values() if self.is_paired_with(child)), None)

    def is_paired_with(self, module: Any) -> bool:
        return isinstance(module, OURS) and pair_of(module) == self.pair

    def current(self) -> Module:
        """The activation as the norm last had it: its attributes may have been changed."""
        own, norm = name_of(self.activation), self.partner() or self.norm
        name = getattr(norm, HANDED_BACK, getattr(norm, "activation", own))
        slope = getattr(self.activation, "negative_slope", None)
        if name == own and slope in (None, getattr(norm, "negative_slope", slope)):
            return self.activation
        return activation_of(norm, name)


def name_of(activation: Module) -> str | None:
    """normlib's name for this module, if it can be fused."""
    for name, (kind, attributes) in FUSIBLE.items():
        if type(activation) is kind and all(
            getattr(activation, key, None) == value for key, value in attributes.items()
        ):
            return name
    return None


def kept_by(module: Module | None) -> Kept | None:
    forward = module.forward if type(module) is Identity else None
    return forward if isinstance(forward, Kept) else None


def pair_of(module: Module | None) -> str | None:
    """What a fused norm and its Identity, and any copies of them, have in common."""
    if isinstance(module, OURS):
        return getattr(module, PAIR, None)
    return kept.pair if (kept := kept_by(module)) else None


def fuse(parent: Module, norm_name: str, name: str) -> None:
    """Move the parent's child ``name``, an activation, into its child ``norm_name``."""
    norm: Any = parent._modules[norm_name]
    activation: Any = parent._modules[name]
    identity: Any = Identity().train(activation.training)
    setattr(parent, name, identity)
    norm.activation = name_of(activation)
    norm.negative_slope = getattr(activation, "negative_slope", norm.negative_slope)
    vars(norm).pop(HANDED_BACK, None)
    vars(norm)[PAIR] = pair = uuid.uuid4().hex
    identity.forward = Kept(parent, norm_name, norm, activation, pair)


def unfuse(norm: Any) -> None:
    if isinstance(norm, OURS) and pair_of(norm):
        setattr(norm, PAIR, None)
        setattr(norm, HANDED_BACK, norm.activation)
        norm.activation = None


def activation_of(norm: Any, name: str | None) -> Module:
    """The torch module for that value of the norm's ``activation``."""
    kind, attributes = FUSIBLE.get(name, (Identity, {}))
    made = torch.nn.LeakyReLU(norm.negative_slope) if kind is torch.nn.LeakyReLU else kind()
    vars(made).update(attributes)
    return made.train(norm.training)


def bare_identity_after(parent: Module, name: str) -> str | None:
    """Its name, if there is one. That is how a model pickled by 0.1.0 marks a fused activation."""
    for (key, _), (following, child) in pairwise(all_children(parent)):
        if key == name and type(child) is Identity and "forward" not in vars(child):
            return following if isinstance(parent, Sequential) else None
    return None


def _on_registration(parent: Module, name: str, new: Module | None) -> None:
    """Torch calls this whenever any module is given a child."""
    old: Any = parent._modules.get(name)
    if new is old or pair_of(old) and pair_of(old) == pair_of(new):
        return  # the same one, or a copy of it, as DataParallel makes
    if isinstance(old, OURS) and new is not None:
        _before_replacing(parent, name, old, new)
    for module in (old, new):
        kept = kept_by(module)
        for norm in (kept.partner(), kept.norm) if kept else (module,):
            unfuse(norm)


def _before_replacing(parent: Module, name: str, old: Any, new: Module) -> None:
    """Speak up if options are about to be lost that no Identity has kept."""
    activation, options = None if pair_of(old) else old.activation, _options(old)
    if any(isinstance(module, OURS) and _options(module) == options for module in new.modules()):
        return
    if activation and (place := bare_identity_after(parent, name)):
        identity: Any = parent._modules[place]
        identity.forward = Kept(None, name, old, activation_of(old, activation), "none")
    elif activation or old.out_dtype:
        message = (
            f"{old} is being replaced by {type(new).__name__}, without its activation or "
            "out_dtype. normlib.nn.SyncBatchNorm.convert_sync_batchnorm keeps both."
        )
        if {*map(id, old.parameters())} & {*map(id, new.parameters())}:
            raise RuntimeError(message)  # it is meant to be the same norm
        warnings.warn(message, stacklevel=4)


def _options(norm: Any) -> tuple[Any, ...]:
    return norm.activation, norm.out_dtype


torch.nn.modules.module.register_module_module_registration_hook(_on_registration)
