"""Plans that the planner did not make, and constants that it does not have. Pure arithmetic."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from normlib import planner
from normlib.core.geometry import Tiling, cdiv, ceil_pow2
from normlib.planner import Device, Plan, Problem, lag, rows
from normlib.planner.tiles import count_tiles, looping
from normlib.planner.tuning import Tuning

LIMITS = ("most_warps", "longest_job")  # of the hardware and of accuracy: speed must not move them
REGISTERS = (64, 80, 96, 128, 168, 255)  # each lets fewer warps share a multiprocessor
MOST_THREAD_BYTES = 256  # of one tile; a larger one only spills, and takes long to compile
# Factors for a tile's sizes. Those that most often gain come first.
RESIZINGS: list[dict[str, float]] = [
    {name: factor ** power for name, power in powers.items()}
    for powers in (
        {"warps": 1}, {"S": 1}, {"S": 1, "warps": 1}, {"C": 1, "S": -1}, {"C": 1},
        {"C": 1, "warps": 1}, {"N": 1}, {"N": 1, "S": -1}, {"vector": 1},
    )
    for factor in (2, 0.5)
]  # fmt: skip


class Change(NamedTuple):
    """A new value for one constant."""

    name: str
    value: Any

    def to(self, tuning: Tuning) -> Tuning:
        return tuning._replace(**{self.name: self.value})


def changes(tuning: Tuning) -> list[Change]:
    """A step up and a step down for each constant, and for each part of a triple."""
    found = []
    for name, value in tuning._asdict().items():
        if isinstance(value, tuple):
            found += [
                Change(name, (*value[:i], new, *value[i + 1 :]))
                for i, old in enumerate(value)
                for new in _steps(name, old)
            ]
        elif name not in LIMITS:
            found += [Change(name, new) for new in _steps(name, value)]
    return found


def _steps(name: str, value: Any) -> list[Any]:
    if name.endswith("registers"):
        return [n for n in REGISTERS if n < value][-1:] + [n for n in REGISTERS if n > value][:1]
    if isinstance(value, float):
        return [float(f"{value * factor:.2g}") for factor in (0.75, 1.33)]
    return [new for new in (value // 2, value * 2) if new not in (0, value)]


def other_schedules(p: Problem, device: Device) -> list[Plan]:
    # Programs that shared a row would write more partial sums than it has elements.
    names = planner.SCHEDULES if rows.refusal(p, device) else ["whole"]
    plans = [planner.choose(p, device, name) for name in names]
    return [plan for plan in plans if _can_run(plan, device)]


def neighbours(plan: Plan, device: Device) -> Iterator[Plan]:
    """Plans of the same schedule that differ in one respect. Some may be the plan itself."""
    drafts = [
        plan._replace(**{field: value})  # type: ignore[arg-type]
        for field in ("job_tiles", "margin")  # these need no new kernel
        for value in (getattr(plan, field) * 2, getattr(plan, field) // 2)
        if value
    ]
    for factors in RESIZINGS:
        drafts.append(plan._replace(tile=_resized(plan.tile, factors)))
        if plan.apply:
            drafts.append(plan._replace(apply=_resized(plan.apply, factors)))
    drafts += [plan._replace(tile=plan.tile._replace(stages=n)) for n in (1, 3, 5)]
    drafts += [plan._replace(tile=plan.tile._replace(registers=n)) for n in (None, 64, 128)]
    for draft in drafts:
        tiles = [(draft.tile, plan.tile), (draft.apply, plan.apply)]
        if all(new == old or _is_sensible(new, old, plan.view, device) for new, old in tiles):
            settled = SETTLE[plan.schedule](draft, plan, device)
            if settled and _can_run(settled, device) and planner.covers(settled):
                yield planner.lay_out(settled, device)


def _resized(t: Tiling, factors: dict[str, float]) -> Tiling:
    sizes: Any = {name: int(getattr(t, name) * factor) for name, factor in factors.items()}
    return t._replace(**sizes)


def _is_sensible(new: Any, old: Any, p: Problem, device: Device) -> bool:
    """Whether the kernels take such a tile, and it has not grown beyond the input."""
    lanes = max(ceil_pow2(p.width), ceil_pow2(p.C // p.K) * ceil_pow2(p.K))
    extents = {"N": ceil_pow2(p.N), "C": lanes, "S": ceil_pow2(p.S), "vector": p.vector}
    extents["warps"] = device.tuning.most_warps
    return all(1 <= getattr(new, k) <= max(n, getattr(old, k)) for k, n in extents.items())


def _can_run(plan: Plan, device: Device) -> bool:
    return all(
        t.elements * plan.view.itemsize <= MOST_THREAD_BYTES * device.warp * t.warps
        for t in filter(None, (plan.tile, plan.apply))
    )


# What follows from a changed tile, in each schedule. None if the schedule cannot take it.


def _whole(draft: Plan, plan: Plan, device: Device) -> Plan | None:
    p, t = draft.view, draft.tile
    if t.C < ceil_pow2(p.K):
        return None
    t = t._replace(tiny_sets=p.K > 1 and (t.N > 1 or t.C // ceil_pow2(p.K) > t.S))
    tiles = count_tiles(p, t)
    return draft._replace(tile=looping(p, device, t, tiles), job_tiles=tiles)


def _split(draft: Plan, plan: Plan, device: Device) -> Plan | None:
    p, t, jobs = draft.view, draft.tile, draft.job_tiles
    several_samples = t.N > 1 or draft.apply is not None and draft.apply.N > 1
    if several_samples and not p.pooled or jobs > device.tuning.longest_job:
        return None
    return draft._replace(tile=looping(p, device, t, jobs))


def _pair(draft: Plan, plan: Plan, device: Device) -> Plan | None:
    assert plan.combine
    if draft.tile.C < draft.view.K:
        return None
    return _split(draft._replace(combine=plan.combine._replace(C=draft.tile.C)), plan, device)


def _lag(draft: Plan, plan: Plan, device: Device) -> Plan | None:
    p, t = draft.view, draft.tile
    if t.N > 1 and not p.pooled or draft.job_tiles > 1 or t.stages != plan.tile.stages:
        return None
    margin = draft.margin * plan.tile.elements // t.elements  # the same distance, in bytes
    return draft._replace(combine=lag.combine(p, t, device), margin=margin)


def _rows(draft: Plan, plan: Plan, device: Device) -> Plan | None:
    p, t, turns = draft.view, draft.tile, draft.job_tiles
    if p.adds_samples:  # as many programs as before
        turns = cdiv(turns * plan.tile.N, t.N)
    if t.C != plan.tile.C or turns > min(device.tuning.longest_job, cdiv(p.N, t.N)):
        return None
    return draft._replace(tile=looping(p, device, t, turns)._replace(single=True), job_tiles=turns)


SETTLE: dict[str, Callable[[Plan, Plan, Device], Plan | None]] = {
    "rows": _rows,
    "whole": _whole,
    "split": _split,
    "pair": _pair,
    "lag": _lag,
}


def key_of(plan: Plan) -> str:
    """The plan in words, and a hash of its launches: a time is never taken for another plan's."""

    def tile(t: Tiling) -> str:
        registers = f" r{t.registers}" if t.registers else ""
        return f"{t.N}x{t.C}x{t.S} w{t.warps} s{t.stages} v{t.vector}{registers}"

    parts = [
        f"{plan.schedule} {tile(plan.tile)}",
        plan.view.folded and f"folded {plan.view.folded}",
        plan.job_tiles > 1 and f"{plan.job_tiles} tiles a job",
        plan.margin and f"margin {plan.margin}",
        plan.apply and f"apply {tile(plan.apply)}",
    ]
    digest = hashlib.sha256(repr((plan.view.channels_last, plan.launches)).encode()).hexdigest()
    return ", ".join(str(part) for part in parts if part) + f" #{digest[:8]}"
