"""What a worker process does with a race of the zoo: warm it up, check it, and time it."""

import gc
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normlib.bench.models.contenders import CONTENDERS, NORMS, never_give_up_compiling
from normlib.bench.models.contest import BLANK, Contest
from normlib.bench.models.step import Step, Work, without_tf32
from normlib.bench.models.zoo import MODELS
from normlib.bench.results import Row

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


class Entry(NamedTuple):
    model: str
    contender: str
    layout: str
    dtype: str = "bfloat16"


class Race(NamedTuple):
    """Entries of one model that are timed side by side."""

    entries: tuple[Entry, ...]
    seconds: float
    device: str = "cuda"
    tiny: bool = False


_contests: dict[Race, Contest[Entry]] = defaultdict(partial(Contest, retried=True))
_checked: set[Race] = set()


def blank(entry: Entry) -> Row:
    return entry._asdict() | BLANK


@torch.no_grad()
def _settle_weights(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, NORMS):  # ones and zeros would hide a value that is ignored
            for value in filter(torch.is_floating_point, module.state_dict().values()):
                value.add_(0.1 * module.weight.mean() * torch.randn_like(value))
    for value in filter(torch.is_floating_point, network.state_dict().values()):
        value.copy_(value.bfloat16())  # the same values in every dtype


def step_of(entry: Entry, device: str = "cuda", tiny: bool = False) -> Step:
    """Every entry of a model gets the same weights and inputs."""
    model, dtype = MODELS[entry.model], getattr(torch, entry.dtype)
    torch.manual_seed(0)
    with torch.device(device):
        network, given, labels = model.build(tiny)
    _settle_weights(network)

    training = model.loss is not None
    autocast = dtype if training and dtype == torch.bfloat16 else None
    if not autocast:
        nn.Module.to(network, dtype)  # diffusers' own `to` prints advice
    inputs = [t.detach().bfloat16().to(dtype) if t.is_floating_point() else t for t in given]
    for tensor in (x := inputs[0], *network.parameters()):
        if entry.layout == "channels_last" and tensor.dim() in CHANNELS_LAST:
            tensor.data = tensor.data.to(memory_format=CHANNELS_LAST[tensor.dim()])
    x.requires_grad_(given[0].requires_grad)

    def loss(output: Any) -> Tensor:
        assert model.loss
        return model.loss(x, getattr(output, "sample", output), labels)  # diffusers wraps it

    call = CONTENDERS[entry.contender].adapt(network.train(training), model)
    work = Work(inputs, {}, training, loss if training else None, autocast, device)
    return Step(network, call, work)


@never_give_up_compiling()
def warm_up(race: Race) -> None:
    """Compile all that `measure` will run."""
    for entry in race.entries:
        if entry not in _contests[race].rows:
            _contests[race].start(entry, partial(step_of, entry, race.device, race.tiny))
            torch.cuda.empty_cache()  # other races can use the memory while the next one compiles


@never_give_up_compiling()
def check(race: Race) -> None:
    """Compare each entry with the unconverted model in float32."""
    warm_up(race)
    if race in _checked:
        return
    exact = Entry(race.entries[0].model, "torch", "contiguous", "float32")
    with without_tf32():
        want = step_of(exact, race.device, race.tiny).outcome()
    for entry in list(_contests[race].steps):
        if entry.contender != "no_norm":
            _contests[race].check(entry, want)
    _checked.add(race)
    gc.collect()  # some networks refer to themselves


@never_give_up_compiling()
def measure(race: Race) -> list[Row]:
    check(race)
    over = CONTENDERS[race.entries[0].contender].rival
    _contests[race].time(race.seconds, lambda entry: entry.contender == over)
    return _rows(race, _contests[race])


@never_give_up_compiling()
def profile(race: Race) -> list[Row]:
    """The rows of `measure`, with each step's time on the GPU. This ends the race."""
    _checked.remove(race)
    contest = _contests.pop(race)
    contest.profile()
    contest.steps.clear()
    gc.collect()
    return _rows(race, contest)


def _rows(race: Race, contest: Contest[Entry]) -> list[Row]:
    over = CONTENDERS[race.entries[0].contender].rival
    return [entry._asdict() | contest.rows[entry] | {"over": over} for entry in race.entries]
