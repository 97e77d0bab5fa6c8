"""Rows: a set is a run of memory, and each element has its own weight, as in layer and RMS norm.

A tile holds whole rows. A program takes several tiles in turn, and keeps its weights and its
subtotal from one to the next. Most forwards are quicker with a program for each tile, and the
gradients of the widest rows are quicker in pieces.

A row that does not start where a vector does is read with narrow loads. Windows, as for planes,
were slower: storing a window's edges takes more instructions than its wide loads save.
"""

import math
from collections.abc import Hashable

from normlib.core.geometry import Tiling, cdiv, ceil_pow2
from normlib.planner.plan import Launch, Plan, Scratch, add_rows, numbers, tilings_in
from normlib.planner.problem import DOUBLE_BYTES, HALF_BYTES, MOST_READS, Device, Problem
from normlib.planner.tiles import USUAL_WARPS, fit, looping

# The other schedules that could be faster on rows. In the rest, programs would share a row, and
# write more sums than it has elements.
RIVALS = ("whole",)


def refusal(p: Problem, device: Device) -> str | None:
    """Why the sets cannot be treated as rows, or None."""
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
    """Whether whole groups start where vectors do, although their planes do not.

    Only the forward gains. A backward would keep a dgamma for each column, which uses up what
    the wide loads save.
    """
    if p.channels_last or p.small or p.cost.parameter_gradients:
        return False
    odd, view = bool(p.window) or p.vector == 1, flat(p)
    return odd and view.vector > 1 and view.wide_loads and p.K * p.S <= device.tuning.longest_row


def plan(p: Problem, device: Device) -> Plan:
    p = flat(p) if p.S > 1 else p
    if needs_pieces(p, device):
        return in_pieces(p, device)
    if suits_one_turn(p, device):
        return Plan("rows", p, one_turn_tile(p, device))
    t = tile(p, device)
    t = with_rereads(p, device, t._replace(registers=register_limit(p, device, t)))
    turns = count_turns(p, device, t)
    if p.folded:  # measured: flattened groups are slower if they are loaded ahead
        t = t._replace(stages=1)
    return with_turns(Plan("rows", p, t), device, turns)


def needs_pieces(p: Problem, device: Device) -> bool:
    """Whether a row's weights and subtotals would leave its inputs too few registers."""
    crowded = p.cost.heavy or p.wanted_gradients > 1
    return p.adds_samples and crowded and p.K > device.tuning.widest_held_row


MEANS_PER_THREAD = 16  # the elements of a row that one thread takes, if it only sums them


def in_pieces(p: Problem, device: Device) -> Plan:
    """One launch finds each row's means, with the tile `combine`. A second reads the input again,
    and each of its programs needs weights and subtotals only for its own piece of the rows."""
    tuning, lanes = device.tuning, ceil_pow2(p.K)
    t = tile(p._replace(K=min(tuning.row_piece, lanes)), device)._replace(piece=True)
    warps = fit(tuning.most_warps, lanes // (MEANS_PER_THREAD * device.warp))
    whole_row = Tiling(1, lanes, 1, warps, vector=p.vector, rows=True)
    return with_turns(Plan("rows", p, t, combine=whole_row), device, count_turns(p, device, t))


# Measured on an H200. The first two are shares of a tile's lanes that a row fills.
MOSTLY_FULL, NEARLY_FULL = 2 / 3, 0.9
WIDEST_ONE_TURN_LAYER_NORM = 4096


def suits_one_turn(p: Problem, device: Device) -> bool:
    """Whether a forward should have a program for each tile.

    Such programs start wherever there is room, so none is left with a long tail of work. But each
    loads and converts the weights afresh. In layer norm, that is more arithmetic than the wait for
    memory can hide if many lanes are empty, or if a row fills much of a multiprocessor.
    """
    if pressure(p) or p.folded or p.gated:
        return False
    if not p.centered or not p.wide_loads or is_narrow(p, device):
        return True
    t = tile(p, device)
    if t.warps < USUAL_WARPS:
        return p.K >= MOSTLY_FULL * t.C
    return t.C <= WIDEST_ONE_TURN_LAYER_NORM


def one_turn_tile(p: Problem, device: Device) -> Tiling:
    """The usual tile, with twice the rows if it has few warps, so that they share the weights.

    Layer norm loads a wide row's weights and biases only once its sums are done, so that more
    programs fit. RMS norm has room to ask for its weights at the start.
    """
    t = tile(p, device)._replace(stages=1, one_turn=True)
    if is_narrow(p, device):  # measured
        return t._replace(N=cdiv(t.N, 2)) if p.wide_loads else t
    if not p.wide_loads:  # each weight is a load, so at least two rows share it
        warps = max(t.warps, USUAL_WARPS)
        rows = t.N * warps // t.warps * (2 if warps == USUAL_WARPS else 1)
        return t._replace(N=fit(p.N, rows), warps=warps)
    if t.warps < USUAL_WARPS:
        # A second warp would make layer norm's three sums cross warps, which is slow. The wait for
        # memory hides that only if the row nearly fills the tile.
        one_warp = p.centered and t.warps == 1 and p.K < NEARLY_FULL * t.C
        t = t._replace(N=fit(p.N, 2 * t.N), warps=1 if one_warp else 2 * t.warps)
    return t._replace(reloads=p.centered)


def pressure(p: Problem) -> int:
    """The place to look in a triple of `Tuning`. A gated gradient counts as one more tensor."""
    return min(p.reads + (p.gated and p.reads > 1), MOST_READS) - 1


def is_narrow(p: Problem, device: Device) -> bool:
    return ceil_pow2(p.K * p.fold) <= device.tuning.narrow_row


def tile(p: Problem, device: Device) -> Tiling:
    """A lane for each element of a row, and as many rows as the warps can hold."""
    tuning, lanes = device.tuning, ceil_pow2(p.K * p.fold)
    in_a_warp = tuning.row_elements[pressure(p)] * device.warp
    if p.itemsize == DOUBLE_BYTES:
        in_a_warp //= 2
    if p.vector == 1 or not p.wide_loads:  # narrow loads take more registers for their addresses
        in_a_warp //= 2
    if is_narrow(p, device):
        warps, stages = USUAL_WARPS, 1
        if pressure(p):  # measured: a pass that reads several tensors takes half the rows
            in_a_warp //= 2
    else:
        # Sums across warps are slow, so a row gets no more warps than it takes to hold it.
        warps, stages = fit(tuning.most_warps, lanes // in_a_warp), tuning.row_stages
    rows = fit(p.N, warps * in_a_warp // lanes)
    return Tiling(rows, lanes, 1, warps, stages, p.vector, rows=True)


# Measured: narrow loads get this many times the warps. In a wide row, no more would fit at once.
NARROW_ROW_LOAD_FACTOR, WIDE_ROW_LOAD_FACTOR = 3, 2
PIECE_WARPS_PER_SM = 12  # measured
NARROW_ROW_WARPS_PER_SM = 16  # measured: narrow rows get at least this many


def warps_per_sm(p: Problem, device: Device) -> int:
    """The warps that it takes to keep one multiprocessor busy."""
    warps = device.tuning.row_warps_per_sm[pressure(p)]
    if not p.wide_loads:
        warps *= NARROW_ROW_LOAD_FACTOR if is_narrow(p, device) else WIDE_ROW_LOAD_FACTOR
    return max(warps, NARROW_ROW_WARPS_PER_SM) if is_narrow(p, device) else warps


REGISTERS_IN_AN_SM, MOST_REGISTERS = 65536, 255  # NVIDIA's; the second is for one thread


def register_limit(p: Problem, device: Device, t: Tiling) -> int | None:
    """Registers for each thread, in the two cases where the compiler's own choice is slower."""
    light = p.read_bytes == HALF_BYTES  # it reads one tensor, in half precision
    if light and p.wide_loads and t.stages > 1 and not p.gated:
        # The compiler would take too many for all the programs of a light pass to run at once.
        warps = max(warps_per_sm(p, device), t.warps)
    elif t.warps == device.tuning.most_warps:
        # If the largest program must spill, the compiler would use only half of the registers.
        warps = t.warps
    else:
        return None
    return min(REGISTERS_IN_AN_SM // (warps * device.warp), MOST_REGISTERS)


def with_rereads(p: Problem, device: Device, t: Tiling) -> Tiling:
    """A row that fills the largest program's registers is not held, but read again from cache."""
    tuning = device.tuning
    capacity = tuning.most_warps * device.warp * tuning.row_elements[pressure(p)]
    if not pressure(p) or t.C < capacity:
        return t
    if p.cost.heavy and t.C == capacity:  # measured: shorter vectors are faster only at this width
        t = t._replace(vector=min(p.vector, tuning.few_channels))
        if p.adds_samples:  # measured: with them, the double backward can still hold its row
            return t._replace(stages=1)
    return t._replace(rereads=True, reloads=p.cost.heavy)


def count_turns(p: Problem, device: Device, t: Tiling) -> int:
    """Tiles for each program, so that there are just enough programs to fill the GPU.

    More programs would each read the weights again, and write another subtotal. But a program
    takes only one tile if it has no subtotal and cannot load the next tile ahead.
    """
    if not (p.adds_samples or t.stages > 1 and p.wide_loads):
        return 1
    warps = PIECE_WARPS_PER_SM if t.piece else warps_per_sm(p, device)
    programs = device.sms * max(1, warps // t.warps)
    down_the_samples = max(1, programs // abreast(p, t))
    return min(cdiv(cdiv(p.N, t.N), down_the_samples), device.tuning.longest_job)


def abreast(p: Problem, t: Tiling) -> int:
    """The programs that lie side by side in one sample."""
    return cdiv(p.C, t.C) if t.piece else p.groups


def with_turns(plan: Plan, device: Device, turns: int) -> Plan:
    """Give each program so many tiles. A row is still a single tile, so no step loops."""
    t = looping(plan.view, device, plan.tile, turns)._replace(single=True)
    return plan._replace(tile=t, job_tiles=turns)


def launches(plan: Plan) -> tuple[list[Launch], Scratch]:
    p, t = plan.view, plan.tile
    sample_blocks = cdiv(p.N, t.N)
    subtotals = cdiv(sample_blocks, plan.job_tiles)  # one for each program down the samples
    num = numbers(plan, plan.combine or t, 1)
    num = num._replace(slabs=abreast(p, t), jobs=sample_blocks, rows=subtotals)
    adding, scratch = add_rows(p, num)
    found = [Launch("rows", t, subtotals * num.slabs, num), *adding]
    if not plan.combine:
        return found, scratch
    means = Launch("row_means", plan.combine, p.N, num)
    return [means, *found], scratch | {"means": p.cost.means * p.sets}


def adjusted(draft: Plan, plan: Plan, device: Device) -> Plan | None:
    """A row's lanes are fixed. If programs write subtotals, their number is kept too."""
    p, t, turns = draft.view, draft.tile, draft.job_tiles
    if p.adds_samples:
        turns = cdiv(turns * plan.tile.N, t.N)
    if t.C != plan.tile.C or turns > min(device.tuning.longest_job, cdiv(p.N, t.N)):
        return None
    one_turn = t.one_turn and turns == 1
    return with_turns(draft._replace(tile=t._replace(one_turn=one_turn)), device, turns)


def tilings(plan: Plan) -> frozenset[Hashable]:
    return tilings_in(plan, "rows", "row_means", variant=(plan.view.folded, plan.tile.one_turn))


def largest_threshold(device: Device) -> int:
    return device.tuning.small_bytes
