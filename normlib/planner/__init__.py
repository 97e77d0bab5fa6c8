"""From a pass's sizes and the device's to its launches. Pure arithmetic: no GPU needed.

problem             what is known: the sizes, as the simplest (N, C, S), and the device
whole, lag, split   one schedule each: when it refuses, its tiles, and its launches
pair                the same for split in two launches, which serves smaller channels-last inputs
rows                the same for sets that are runs of memory, as in layer norm
tiles, plan         what they share: how large a tile may be, and the result
tuning              the constants that were measured
"""

import math

from normlib.planner import lag, pair, rows, split, whole
from normlib.planner.plan import Launch, Plan
from normlib.planner.problem import H100, Device, Problem, describe, folded, windowed

__all__ = ["H100", "Device", "Plan", "Problem", "choose", "describe", "folded"]

SCHEDULES = {"whole": whole, "lag": lag, "split": split}  # each can run any problem, if forced
EVERY_SCHEDULE = {"rows": rows, "pair": pair, **SCHEDULES}
WIDEST_GROUP = 16384  # channels; one program must hold a sum for each


def choose(p: Problem, device: Device, schedule: str | None = None) -> Plan:
    """The plan for a pass, with the best schedule or with the one that is named."""
    plan = first_fit(p if schedule == "lag" else windowed(p, device), device, schedule)
    return lay_out(plan if covers(plan) else first_fit(p, device, schedule), device)


def covers(plan: Plan) -> bool:
    """Whether the tiles of a plane have room for its window, which starts up to a vector sooner."""
    p, tiles = plan.view, filter(None, (plan.tile, plan.apply))
    overhang = p.window - math.gcd(p.S, p.window)
    return not p.window or all(t.S >= p.window and -p.S % t.S >= overhang for t in tiles)


def first_fit(p: Problem, device: Device, schedule: str | None) -> Plan:
    reason: str | None = "it was asked for"
    if p.exchanges or not p.sums:
        schedule, reason = "split", "only its stages can run apart"
    elif schedule is None:
        if not rows.refusal(p, device):
            schedule, reason = "rows", "each set is a row, with a weight for each element"
        elif not (shared := whole.refusal(p, device)):
            schedule, reason = "whole", "one program can take a whole set"
        elif not pair.refusal(p, device):
            schedule, reason = "pair", f"{shared}, and their parts are few"
        elif not (twice := lag.refusal(p, device)):
            schedule, reason = "lag", f"{shared}, and a set stays in the L2 cache between its reads"
        else:
            schedule, reason = "split", f"{shared}, and {twice}"
    return EVERY_SCHEDULE[schedule].plan(p, device)._replace(reason=reason)


def lay_out(plan: Plan, device: Device) -> Plan:
    """A plan of tiles, with its launches and its scratch memory filled in."""
    launches, scratch = EVERY_SCHEDULE[plan.schedule].launches(plan)
    pieces = [piece for launch in launches for piece in within_the_grid(launch, device)]
    return plan._replace(launches=tuple(pieces), scratch=scratch)


def within_the_grid(launch: Launch, device: Device) -> list[Launch]:
    """A launch as one or more that the device can start. Nothing waits for a later program."""
    most, programs = min(2**31 - 1, device.most_warps // launch.tile.warps), launch.programs
    return [
        launch._replace(programs=min(most, programs - first), num=launch.num._replace(first=first))
        for first in range(0, programs, most)
    ]
