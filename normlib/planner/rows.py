"""Rows: a set is a run of memory, and each element has its own weight, as in layer and RMS norm."""

import math

from normlib.core.geometry import Tiling, cdiv, ceil_pow2
from normlib.planner.plan import Launch, Plan, Scratch, add_rows, numbers
from normlib.planner.problem import Device, Problem
from normlib.planner.tiles import fit, looping

REGISTERS_IN_AN_SM, MOST_REGISTERS = 65536, 255


def refusal(p: Problem, device: Device) -> str | None:
    if p.K == 1 or not (p.S == 1 and p.K == p.C or gains_by_flattening(p, device)):
        return "a set is not a whole row of memory"
    if p.per_sample or p.masked:
        return "the rows do not all have the same weights and count"
    return None


def flat(p: Problem) -> Problem:
    """Each contiguous group as one row, in which a channel has a column for every position."""
    vector = math.gcd(p.K * p.S, p.widest_vector)
    return p._replace(channels_last=True, S=1, fold=p.S, folded="planes", vector=vector, window=0)


def gains_by_flattening(p: Problem, device: Device) -> bool:
    """Whether planes start anywhere, but groups do not.

    Only in the forward: a dgamma for each column would cost more than the wide loads gain.
    """
    if p.channels_last or p.small or p.cost.parameter_gradients:
        return False
    odd, view = bool(p.window) or p.vector == 1, flat(p)
    return odd and view.vector > 1 and view.wide_loads and p.K * p.S <= device.tuning.longest_row


def plan(p: Problem, device: Device) -> Plan:
    p = flat(p) if p.S > 1 else p
    tuning, lanes = device.tuning, ceil_pow2(p.K * p.fold)
    load = min(p.reads + (p.gated and p.reads > 1), 3) - 1
    in_a_warp = tuning.row_elements[load] * device.warp // (2 if p.itemsize == 8 else 1)
    if p.vector == 1 or not p.wide_loads:  # more registers then go to addresses
        in_a_warp //= 2
    # Sums across warps are slow, so a row gets no more warps than it takes to hold it.
    warps, stages = fit(tuning.most_warps, lanes // in_a_warp), 3
    per_sm = tuning.row_warps_per_sm[load] * (1 if p.wide_loads else 3)
    if lanes <= tuning.narrow_row:
        warps, stages, per_sm = 4, 1, max(per_sm, 16)
        in_a_warp //= 2 if load else 1
    t = Tiling(fit(p.N, warps * in_a_warp // lanes), lanes, 1, warps, stages, p.vector, rows=True)
    # Unasked, the compiler takes more registers than let a light pass's programs all run at once.
    # And where 16 warps must spill, it stops at half of those that they could have.
    light = p.read_bytes == 2 and p.wide_loads and stages > 1 and not p.gated
    if light or warps == tuning.most_warps:
        threads = (max(per_sm, warps) if light else warps) * device.warp
        t = t._replace(registers=min(REGISTERS_IN_AN_SM // threads, MOST_REGISTERS))
    if load and lanes >= (most := tuning.most_warps * device.warp * tuning.row_elements[load]):
        t = t._replace(rereads=True)
        if p.cost.heavy and lanes == most:  # measured: narrower loads are faster, up to here
            t = t._replace(vector=min(p.vector, tuning.few_channels))
    # As few programs as fill the GPU: each reads the weights, and writes a row of dgamma.
    for_a_group = max(1, device.sms * max(1, per_sm // warps) // (p.C // p.K))
    turns = min(cdiv(cdiv(p.N, t.N), for_a_group), tuning.longest_job)
    turns = turns if p.adds_samples or t.stages > 1 and p.wide_loads else 1
    if p.folded:  # measured: these are slower if they are read ahead
        t = t._replace(stages=1)
    return Plan("rows", p, looping(p, device, t, turns)._replace(single=True), turns)


def launches(plan: Plan) -> tuple[list[Launch], Scratch]:
    num, groups = numbers(plan, plan.tile, 1), plan.view.C // plan.view.K
    num = num._replace(slabs=groups, jobs=num.rows, rows=cdiv(num.rows, plan.job_tiles))
    adding, scratch = add_rows(plan.view, num)
    return [Launch("rows", plan.tile, num.rows * groups, num), *adding], scratch
