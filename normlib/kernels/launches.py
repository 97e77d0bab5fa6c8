"""A plan, turned into kernels, grids and scratch memory."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from normlib.kernels import schedules
from normlib.kernels.arguments import Config, Numbers, Pass, Pointers
from normlib.kernels.compiler import Variant
from normlib.plan import Chooser, Plan, choose
from normlib.problem import Device, Problem, describe, folded
from normlib.spec import PIECEWISE_LINEAR, Spec
from normlib.tiling import Tiling, cdiv, ceil_pow2, count_tiles

# Below 2**31, because the masked lanes of a last tile count on past the end.
MOST_ELEMENTS_FOR_INT32 = 2**31 - 2**26


class Call(NamedTuple):
    """All that a pass's launches depend on. Its tensors' contents and addresses are not here."""

    steps: Pass
    spec: Spec
    shape: tuple[int, ...]
    channels_last: bool
    dtypes: Pointers  # of the tensors that the caller gives
    aligned: bool = True  # whether every large tensor starts at a multiple of 16 bytes
    per_sample: bool = False
    momentum: float = 0.0
    exchanges: bool = False  # whether other GPUs' means are merged in before applying

    @property
    def sums(self) -> bool:
        return not self.spec.frozen or bool(self.dtypes.dgamma or self.dtypes.dbeta)

    @property
    def applies(self) -> bool:
        return bool(self.dtypes.y or self.dtypes.dx or self.dtypes.ddy)


class Launch(NamedTuple):
    variant: Variant
    programs: int
    num: Numbers


class Recipe(NamedTuple):
    """How to run one pass."""

    plan: Plan
    scratch: dict[str, tuple[torch.dtype, tuple[int, ...]]]  # by the pointer's name
    before_exchange: list[Launch]  # up to `combine`
    after_exchange: list[Launch]

    @property
    def launches(self) -> list[Launch]:
        return self.before_exchange + self.after_exchange


def write_recipe(call: Call, device: Device, chooser: Chooser = choose) -> Recipe:
    spec = call.spec
    p = describe(
        call.steps.name,
        call.shape,
        spec.group_width,
        spec.pooled,
        call.channels_last,
        call.dtypes.x.itemsize,
        call.aligned,
        gated=spec.activation not in PIECEWISE_LINEAR,
        mixed=spec.out_dtype != call.dtypes.x,
    )
    # Only split has stages that can be left out, or a gap between them.
    uninterrupted = call.sums and call.applies and not call.exchanges
    plan = chooser(p, device, None if uninterrupted else "split")
    if plan.schedule != "whole":
        p = folded(p)
    num = numbers(call, p, plan, plan.tiling)
    scratch = scratch_for(call, p, plan, num)
    dtypes = call.dtypes._replace(**{name: dtype for name, (dtype, _) in scratch.items()})
    sizes = [math.prod(shape) for _, shape in scratch.values()]
    largest = max(math.prod(call.shape), call.steps.means * num.sets, *sizes)
    base = Config(
        steps=call.steps,
        dtype=tl.float64 if p.itemsize == 8 else tl.float32,
        index=tl.int64 if largest > MOST_ELEMENTS_FOR_INT32 else tl.int32,
        K=p.K,
        PADDED_K=ceil_pow2(p.K),
        pooled=p.pooled,
        frozen=spec.frozen,
        channels_last=p.channels_last,
        folded=p.folded,
        per_sample=call.per_sample,
        activation=spec.activation,
        from_output=spec.inplace,
        early_launch=device.early_launch,
    )
    combining: dict[str, Any] = {"COMBINE_C": plan.combine_c, "COMBINE_PARTS": plan.combine_parts}

    def over_tiles(kernel: object, t: Tiling, cfg: Config = base) -> Variant:
        view = p._replace(vector=min(p.vector, t.vector))
        return Variant(kernel, tiled(cfg, view, t), dtypes, t.warps, view.vector, t.registers)

    before, after = [], []
    t = plan.tiling
    if plan.schedule == "whole":
        tiny = p.K > 1 and (t.block_n > 1 or t.block_c // base.PADDED_K > t.block_s)
        cfg = replace(base, tiny_sets=tiny)
        before.append(Launch(over_tiles(schedules.whole_kernel, t, cfg), num.rows * num.slabs, num))
    elif plan.schedule == "lag":
        variant = over_tiles(schedules.lag_kernel, t, replace(base, **combining))
        before.append(clear(base, scratch["counters"][1][0], num))
        before.append(Launch(variant, 2 * (num.jobs + num.lag), num))
    else:
        if call.sums:
            before.append(Launch(over_tiles(schedules.sum_kernel, t), num.jobs, num))
            cfg = replace(base, BLOCK_N=t.block_n, BLOCK_S=t.block_s, **combining)
            variant = Variant(schedules.combine_kernel, cfg, dtypes, plan.combine_warps)
            before.append(Launch(variant, p.samples * num.slabs * num.slab_combines, num))
        if call.applies:
            t = plan.apply_tiling or t
            own = numbers(call, p, plan, t)
            after.append(Launch(over_tiles(schedules.apply_kernel, t), own.jobs, own))
    if "rows" in scratch:
        ready = plan.schedule == "split" and call.applies  # so it can run beside the apply
        after.append(add_rows(replace(base, rows_ready=ready), dtypes, num))
    return Recipe(plan, scratch, before, after)


def tiled(cfg: Config, p: Problem, t: Tiling) -> Config:
    # Triton lays threads along memory, one vector each, and repeats that until the tile is full.
    along_memory = t.block_s * (t.block_c if p.channels_last else 1)
    rounds = along_memory // (32 * t.warps * p.vector)
    return replace(
        cfg,
        BLOCK_N=t.block_n,
        BLOCK_C=t.block_c,
        BLOCK_S=t.block_s,
        NEIGHBOURS=1 if p.channels_last else min(p.vector, t.block_s),
        ROUNDS=max(1, min(rounds, t.block_s)),
        one_tile=t.job_tiles == 1,
        stages=t.stages,
    )


def clear(cfg: Config, counters: int, num: Numbers) -> Launch:
    cfg = Config(None, None, cfg.index, cfg.early_launch, BLOCK_S=1024)  # one kernel for all calls
    variant = Variant(schedules.clear_kernel, cfg, Pointers(counters=torch.int32), warps=4)
    return Launch(variant, cdiv(counters, cfg.BLOCK_S), num)


def add_rows(cfg: Config, dtypes: Pointers, num: Numbers) -> Launch:
    block_n, warps = (64, 4) if num.rows <= 128 else (1024, 16)
    cfg = replace(
        cfg, BLOCK_N=block_n, BLOCK_C=8, K=1, PADDED_K=1, channels_last=False, folded=None
    )
    return Launch(Variant(schedules.add_rows_kernel, cfg, dtypes, warps), cdiv(num.C, 8), num)


def scratch_for(
    call: Call, p: Problem, plan: Plan, num: Numbers
) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    real = torch.float64 if p.itemsize == 8 else torch.float32
    scratch: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
    if plan.schedule != "whole" and call.sums:
        scratch["partials"] = real, (p.samples, num.parts, call.steps.sums, p.width)
        if call.dtypes.means is None:
            scratch["means"] = real, (call.steps.means, num.sets)
    if plan.schedule == "lag":
        counters = 1 + 2 * p.samples * num.slabs
        scratch["counters"] = torch.int32, (counters * schedules.COUNTER_STRIDE.value,)
    if num.rows > 1 and not call.per_sample and (call.dtypes.dgamma or call.dtypes.dbeta):
        scratch["rows"] = real, (2, num.rows, p.C)
    return scratch


def numbers(call: Call, p: Problem, plan: Plan, tiling: Tiling) -> Numbers:
    tiles = count_tiles(p, tiling)
    parts = cdiv(tiles, tiling.job_tiles)
    if plan.schedule == "whole":
        block_width = combine_width = tiling.block_c // ceil_pow2(p.K) * p.K
    else:
        block_width, combine_width = tiling.block_c, plan.combine_c // ceil_pow2(p.K) * p.K
    combine_width *= p.fold
    slab_width = min(math.lcm(block_width, combine_width), p.width)
    if p.folded == "rows" or plan.schedule == "split" and p.channels_last:
        slab_width = p.width  # a channel is all over the row, or nothing waits for a slab
    slabs = cdiv(p.width, slab_width)
    slab_blocks, slab_combines = cdiv(slab_width, block_width), cdiv(slab_width, combine_width)
    jobs = p.samples * slabs * slab_blocks * parts
    return Numbers(
        N=p.N,
        C=p.C,
        S=p.S,
        fold=p.fold,
        width=p.width,
        sets=p.sets,
        tiles=tiles,
        job_tiles=tiling.job_tiles,
        parts=parts,
        slabs=slabs,
        slab_blocks=slab_blocks,
        slab_combines=slab_combines,
        jobs=jobs,
        lag=slab_blocks * parts + slab_combines + min(plan.margin, jobs),
        rows=cdiv(p.samples, tiling.block_n),
        eps=call.spec.eps,
        momentum=call.momentum,
        negative_slope=call.spec.negative_slope,
    )
