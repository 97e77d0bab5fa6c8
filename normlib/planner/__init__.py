"""From the sizes of a pass and of the device to the launches that run it. No GPU is needed.

problem    what is known: the input's sizes and the device's
views      other ways to see the same memory, which allow wider loads
tuning     the measured constants that are worth measuring again on another GPU
tiles      how large a tile may be, in any schedule
plan       the result, and what every schedule provides to make it
rows, whole, parked, pair, lag, split
           one schedule each, in the order in which they are tried. Whole has a file of tiles for
           each layout

The times behind these rules were taken on an H100, unless a file says otherwise. "Measured" marks a
number that was kept because it was fastest there, with no cause established.

Each of these words has one meaning in the planner:

set        the elements that share a mean: a group of K channels, or in batch norm one channel
plane      the S positions of one channel in one sample
column     one of the values that a channels-last input holds side by side at each position
row        a set that is one run of memory and has a weight for each element, as in layer norm
vector     the elements that a thread fetches in one load
tile       the elements that a program holds at once: samples by lanes by positions
lane       a tile's place for one channel, or for one column
block      the channels that one tile covers; a *sample block* is the samples that it covers
job        the tiles of one block that one program sums or applies
part       what one job sums, to be merged with the other parts of its set
slab       a run of channels that cuts no set and no block
subtotal   one program's dgamma and dbeta, where other programs have the other samples

Some names that the kernels or stored files fix say "row" for something else. `Numbers.rows`,
`add_rows` and the scratch "rows" are about subtotals. `Tuning.row_bytes`, `split_row_bytes`,
`fewest_folded_rows` and ``folded == "rows"`` are about the columns of a position.
"""

from collections.abc import Hashable, Iterable

from normlib.planner import lag, pair, parked, rows, split, whole
from normlib.planner.plan import Launch, Plan, Schedule
from normlib.planner.problem import H100, Device, Problem, describe
from normlib.planner.tiles import covers_window, stays_in_bounds
from normlib.planner.views import folded, windowed

__all__ = ["H100", "Device", "Plan", "Problem", "choose", "describe", "folded"]

# Each of these can run any problem, if it is forced to.
SCHEDULES: dict[str, Schedule] = {"whole": whole, "lag": lag, "split": split}
EVERY_SCHEDULE: dict[str, Schedule] = {"rows": rows, "parked": parked, "pair": pair, **SCHEDULES}

WIDEST_GROUP = 16384  # channels: one program must hold a sum for each
MOST_PROGRAMS = 2**31 - 1  # CUDA's limit for one launch


def choose(p: Problem, device: Device, schedule: str | None = None) -> Plan:
    """The plan for a pass, with the best schedule or with the one that is named."""
    plan = first_fit(p if schedule == "lag" else windowed(p, device), device, schedule)
    return lay_out(plan if covers(plan) else first_fit(p, device, schedule), device)


def covers(plan: Plan) -> bool:
    """Whether the plan's tiles reach every element, if it reads planes through windows."""
    return all(covers_window(plan.view, t) for t in (plan.tile, plan.apply) if t)


def first_fit(p: Problem, device: Device, schedule: str | None) -> Plan:
    """The tiles of the first schedule that does not refuse, and the reason that `explain` gives."""
    reason: str | None = "it was asked for"
    if p.exchanges or not p.sums:
        schedule, reason = "split", "only its stages can run apart"
    elif schedule is None:
        if not rows.refusal(p, device):
            schedule, reason = "rows", "each set is a row, with a weight for each element"
        elif not (shared := whole.refusal(p, device)):
            schedule, reason = "whole", "one program can take a whole set"
        elif not parked.refusal(p, device):
            schedule, reason = "parked", f"{shared}, and they can wait in shared memory"
        elif not pair.refusal(p, device):
            schedule, reason = "pair", f"{shared}, and their parts are few"
        elif not (twice := lag.refusal(p, device)):
            schedule, reason = "lag", f"{shared}, and a set stays in the L2 cache between its reads"
        else:
            schedule, reason = "split", f"{shared}, and {twice}"
    return EVERY_SCHEDULE[schedule].plan(p, device)._replace(reason=reason)


def lay_out(plan: Plan, device: Device) -> Plan:
    """Fill in the launches and the scratch memory of a plan that has only its tiles."""
    launches, scratch = EVERY_SCHEDULE[plan.schedule].launches(plan)
    pieces = [piece for launch in launches for piece in within_the_grid(launch, device)]
    return plan._replace(launches=tuple(pieces), scratch=scratch)


def within_the_grid(launch: Launch, device: Device) -> list[Launch]:
    """Cut a launch into as many as the device needs, to be run one after the other.

    That is safe because no program waits for a later one.
    """
    most, programs = min(MOST_PROGRAMS, device.most_warps // launch.tile.warps), launch.programs
    return [
        launch._replace(programs=min(most, programs - first), num=launch.num._replace(first=first))
        for first in range(0, programs, most)
    ]


# What the tuner and the check ask.


def rivals(p: Problem, device: Device) -> Iterable[str]:
    """The schedules that are worth timing against the planner's choice."""
    return SCHEDULES if rows.refusal(p, device) else rows.RIVALS


def adjusted(draft: Plan, plan: Plan, device: Device) -> Plan | None:
    """`Schedule.adjusted` with its launches, or None if the kernels cannot run such a plan."""
    for new, old in ((draft.tile, plan.tile), (draft.apply, plan.apply)):
        if new and old and not stays_in_bounds(new, old, plan.view, device):
            return None
    found = EVERY_SCHEDULE[plan.schedule].adjusted(draft, plan, device)
    return lay_out(found, device) if found and covers(found) else None


def tilings(plan: Plan) -> frozenset[Hashable]:
    """`Schedule.tilings`, of the plan's own schedule."""
    return EVERY_SCHEDULE[plan.schedule].tilings(plan)


def largest_threshold(device: Device) -> int:
    """The largest size in bytes with which any schedule compares a whole input."""
    return max(schedule.largest_threshold(device) for schedule in EVERY_SCHEDULE.values())
