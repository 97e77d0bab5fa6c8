"""Whole: one program sums, combines and applies a few whole sets."""

from normlib.core.geometry import Tiling, cdiv, ceil_pow2
from normlib.planner.plan import Launch, Plan, Scratch, add_rows, numbers
from normlib.planner.problem import Device, Problem, folded
from normlib.planner.tiles import count_tiles, exchange_bytes, fit, looping, per_warp


def refusal(p: Problem, device: Device) -> str | None:
    """Why programs must share a set, or None if one should have it to itself."""
    tuning, too_large = device.tuning, "sets are too large or too few for one program each"
    if folded(p, device).folded == "planes":
        return "only folding gives these planes wide loads"
    if p.channels_last:
        lanes = channels_last(p, device).C
        programs = p.samples * cdiv(p.C // p.K * ceil_pow2(p.K), lanes)
        little = p.S * lanes * p.itemsize <= tuning.little_block_bytes * (4 if p.small else 1)
        short = p.S <= tuning.longest_plane // (1 if p.K == ceil_pow2(p.K) else 4)
        return None if little or p.S <= 16 or short and 2 * programs >= device.sms else too_large

    if reads_slivers(p, device):
        return "a tile of a whole group would read only a few elements of each channel"
    set_bytes, largest = p.bytes // p.sets, tuning.cached_set_bytes[p.reads - 1]
    cached = p.bytes < device.l2_bytes
    if p.pooled and p.reads > 1:  # batch norm's backward gains only if all programs run at once
        one_wave = p.reads == 2 and p.sets <= device.sms
        cached = one_wave and p.elements * p.read_bytes <= device.l2_bytes
    if p.vector == 1 or p.window or cached:
        largest = tuning.largest_set_bytes
    fills_the_gpu = set_bytes <= largest and 3 * p.sets >= device.sms
    return None if set_bytes <= tuning.little_set_bytes or fills_the_gpu else too_large


def reads_slivers(p: Problem, device: Device) -> bool:
    """Whether a wide group leaves a tile so few positions that a second read would be quicker."""
    tuning = device.tuning
    narrow = p.vector == 1 or p.vector * p.itemsize < 16 and p.S <= tuning.short_plane
    if p.small or not narrow or p.K <= tuning.widest_scalar_group or p.S <= 16:
        return False
    return count_tiles(p, contiguous(p, device)) > 8  # with fewer, the forward loses by it


def plan(p: Problem, device: Device) -> Plan:
    t = (channels_last if p.channels_last else contiguous)(p, device)
    least = min(device.tuning.least_tile, 32 * device.warp)
    if (padded := one_tile(p)).elements <= least:
        t = padded._replace(S=least // (padded.N * padded.C))
    t = t._replace(tiny_sets=p.K > 1 and (t.N > 1 or t.C // ceil_pow2(p.K) > t.S))
    tiles = count_tiles(p, t)
    return Plan("whole", p, looping(p, device, t, tiles), tiles)


def launches(plan: Plan) -> tuple[list[Launch], Scratch]:
    num = numbers(plan, plan.tile, plan.job_tiles)
    adding, scratch = add_rows(plan.view, num)
    return [Launch("whole", plan.tile, num.rows * num.slabs, num), *adding], scratch


def one_tile(p: Problem) -> Tiling:
    """The whole input. Stretched to one size, a few such tiles serve all the tiniest inputs."""
    return Tiling(ceil_pow2(p.N), ceil_pow2(p.C // p.K) * ceil_pow2(p.K), ceil_pow2(p.S))


def contiguous(p: Problem, device: Device) -> Tiling:
    """Whole sets: in one tile if they fit, and otherwise in a loop."""
    tuning, warp, lean = device.tuning, per_warp(p, device), per_warp(p, device, lean=True)
    plane, small_tile = ceil_pow2(p.S), 32 * device.warp
    lanes = fit(p.C, 64 // plane) if p.pooled else ceil_pow2(p.K)  # runs of at least 64 elements
    rows = ceil_pow2(p.N) if p.pooled else 1

    piece = min(max(plane // 4, 4), 32) if p.vector == 1 else 64
    narrow = p.vector * p.itemsize < 16 and not (p.pooled or p.small)
    if narrow and 2 * piece <= plane <= tuning.short_plane:
        # In one tile a thread would hold a little of many channels, and every sum would cross
        # threads. In a loop over pieces of the plane, most sums stay within a thread.
        t = Tiling(1, lanes, fit(piece, 4 * warp // lanes), vector=p.vector)
        return pack_sets(p, t, small_tile * (1 if p.vector == 1 else 2))
    # One tile may have more warps if no channels must meet, and most if little of it is masked.
    full = p.K == 1 and not p.pooled and p.vector == p.widest_vector > 1 and 4 * p.S > 3 * plane
    padded = rows * lanes * plane
    most = 4 if p.window or p.K > 1 else tuning.most_warps if full else 8
    if padded <= most * lean:
        fewest = 2 if p.pooled and p.sets >= 4 * device.sms else 4  # many programs fill the GPU
        t = Tiling(rows, lanes, plane, max(fewest, padded // lean), vector=p.vector)
        if p.pooled:
            return t
        t = pack_sets(p, t, small_tile)
        # Where more sums must cross the warps, those are fewer.
        more_sums = p.masked or p.K > 1 and p.cost.heavy and plane > 16
        return t._replace(warps=max(1, t.elements // lean)) if more_sums else t
    return looping_tile(p, device, rows, lanes)


def looping_tile(p: Problem, device: Device, rows: int, lanes: int) -> Tiling:
    """For sets that take several tiles. Each has so many lanes, and up to so many rows."""
    tuning, warp, plane = device.tuning, per_warp(p, device), ceil_pow2(p.S)
    # Light kernels fit in few registers, and the compiler does not aim for that by itself.
    mixed = p.out_itemsize != p.itemsize
    plain = p.vector > 1 and not (p.gated or mixed or p.cost.heavy or p.extra or p.masked)
    light = plain and not p.pooled
    warps, stages = loop_over_sets(p, device, light)
    if light:  # or a wide group would leave a tile only a few positions
        warps = max(warps, fit(tuning.most_warps, lanes * min(plane, 4 * device.warp) // warp))
    # Half a tile is faster where registers run short: a window takes them for its masks, 8-byte
    # loads for their addresses, and a group with no empty lanes for its channels' sums.
    awkward = bool(p.window) or p.vector * p.itemsize < 16
    filled = p.K == lanes and stages == 1 and not p.cost.heavy
    if not p.pooled and (p.window if p.K == 1 else warps > 4 and (awkward or filled)):
        warp = min(warp, tuning.scalar_elements * device.warp)
    if plain and p.pooled and warps == tuning.most_warps and lanes == 1 and not p.window:
        # Such a program has a multiprocessor to itself, and so registers for twice the tile.
        doubled = Tiling(1, 1, 2 * warps * warp)
        warp *= 2 if exchange_bytes(p, doubled) <= device.shared_bytes else 1
    positions = fit(p.S, warps * warp // lanes)
    # In batch norm, one load for each thread along a plane, and the rest down the batch.
    along = 2 if p.window else p.vector  # a window's tiles are shorter, so that there are few kinds
    positions = min(positions, max(warps * device.warp * along, warps * warp // rows))
    rows = fit(rows, warps * warp // (lanes * positions))
    registers = tuning.light_registers if light and warps > 4 and lanes <= 64 else None
    if light and warps == 4 and p.reads > 1 and lanes <= 16:
        registers = 2 * tuning.light_registers  # measured: faster than with no limit
    return Tiling(rows, lanes, positions, warps, stages, p.vector, registers)


def loop_over_sets(p: Problem, device: Device, light: bool) -> tuple[int, int]:
    """Warps and stages. Larger programs are fewer at once, so more of each set stays cached."""
    tuning, set_bytes, many = device.tuning, p.bytes // p.sets, p.sets >= device.sms
    if set_bytes <= tuning.four_warp_set_bytes * (2 if many else 1):
        return 4, 1
    if p.pooled:
        return 8 if p.sets > device.sms else tuning.most_warps, 1
    if p.masked and many:
        return 8, 1
    if p.reads == 1 and many and not light:
        return 8, 5  # one tensor's loads alone leave the memory idle
    if p.reads == 1 and many and set_bytes <= tuning.little_set_bytes:
        return 8, 1
    return tuning.most_warps, 1


def channels_last(p: Problem, device: Device) -> Tiling:
    """Whole groups, enough of them side by side to read whole sectors at each position."""
    tuning = device.tuning
    lanes = ceil_pow2(p.K) * fit(p.C // p.K, ceil_pow2(cdiv(tuning.row_bytes, p.K * p.itemsize)))
    tiny = p.S <= tuning.tiny_plane
    if tiny and p.cost.parameter_gradients and not p.small:
        return many_samples(p, device, lanes)
    ragged = p.K > 2 and p.K % tuning.few_channels != 0
    if ragged and not (tiny or p.small) and p.S <= (128 if p.itemsize == 2 else 16):
        # Groups start anywhere, so loads are narrow. A wide, short tile keeps sums within threads.
        warps, positions = (1, 4) if p.S <= 64 else (4, 8)
        t = Tiling(1, lanes, positions, max(warps, fit(8, lanes // 256)), vector=p.vector)
        return pack_sets(p, t, 4 * device.warp * positions)._replace(N=1)

    divisible = lanes * p.itemsize == tuning.row_bytes and p.K == ceil_pow2(p.K) < lanes
    if divisible and p.small and p.samples * cdiv(p.C, lanes) < device.sms and p.S > 128:
        # A small input gains more from twice the programs than from the second sector.
        t = down_the_plane(p, device, lanes // 2, few=True)[0]
        vector = min(t.vector, 2) if p.itemsize == 2 else t.vector
        return t._replace(warps=fit(8, max(4, t.elements // (32 * device.warp))), vector=vector)
    return pack_sets(p, *down_the_plane(p, device, lanes))


def many_samples(p: Problem, device: Device, lanes: int) -> Tiling:
    """Each program writes a row of dgamma. With many samples in a tile, the rows are few."""
    plane = ceil_pow2(p.S)
    t = Tiling(1, lanes, plane, fit(8, lanes * plane // 128), vector=p.vector)
    t = t._replace(N=fit(p.samples, t.warps * per_warp(p, device, lean=True) // t.elements))
    # Many padded groups side by side would leave one warp short of registers.
    return t._replace(warps=2) if t.warps == 1 and 4 * p.K < lanes and lanes % p.K else t


def down_the_plane(p: Problem, device: Device, lanes: int, few: bool = False) -> tuple[Tiling, int]:
    """A channels-last tile of so many lanes, and the elements that its warps have room for."""
    tuning, warp = device.tuning, per_warp(p, device, lean=True)
    vector, short = p.vector, min(warp, tuning.scalar_elements * device.warp)
    if p.S <= tuning.tiny_plane:
        warps, stages, warp = 4, 1, short
    elif p.S > 16 and p.vector >= tuning.few_channels:
        # Sums across warps are slow, so a tile gets no more warps than it takes to hold it.
        longest = 512 if lanes <= 64 else 256
        warps = 1 if p.S <= 32 else 2 if p.S <= 64 else 4 if p.S <= longest else 8
        warps, stages, vector = 8 if few else warps, 1, tuning.few_channels
        warp = per_warp(p, device, lean=lanes * p.itemsize > tuning.row_bytes)
    elif p.S <= tuning.short_plane:
        warps, stages = 1, 3
    else:
        warps, stages, warp = 4, 5, short
    warps = max(warps, min(lanes * fit(p.S, 8 if p.K > 1 else 1) // warp, 8))
    return Tiling(1, lanes, fit(p.S, warps * warp // lanes), warps, stages, vector), warps * warp


def pack_sets(p: Problem, t: Tiling, elements: int) -> Tiling:
    """Fill a tile with more sets: those next to it in memory, and then other samples'."""
    room = elements // t.elements
    # With the whole batch in one tile, dgamma needs no second launch.
    samples = ceil_pow2(p.samples) if p.small and p.samples <= room else 1
    across = fit(cdiv(p.C // p.K * ceil_pow2(p.K), t.C), room // samples)
    return t._replace(N=fit(p.samples, room // across), C=t.C * across)
