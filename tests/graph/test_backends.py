"""Whole models through the two backends, under what else torch does around a model."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from graphs import QUICK_WAYS, SHAPE, compiled, step
from oracle import DEVICE, ON_GPU, randn, with_layout
from plans import forcing
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normlib
from normlib import graph

DOUBLE = torch.float64
each_way = pytest.mark.parametrize("way", QUICK_WAYS)


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        return F.silu(super().forward(x), inplace=True)


class Block(nn.Module):
    def __init__(self, between=torch.clone):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(6, 6, 1), NormAct(6))
        self.norm, self.between = nn.GroupNorm(2, 6), between
        last = nn.InstanceNorm2d(6, affine=True, track_running_stats=True)
        self.last = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), last)
        self.to(DEVICE, DOUBLE)

    def forward(self, x):
        h = self.norm(self.between(self.first(x))) * (1 + x.mean((2, 3), keepdim=True))
        h = self.last(F.leaky_relu(h, 0.2))
        h += x
        return h.relu_()


def agree(call, model, twin, x):
    assert_close(step(call, x, model.parameters()), step(twin, x, twin.parameters()))
    assert_close(model.state_dict(), twin.state_dict())


@each_way
@pytest.mark.parametrize("dynamic", [False, True])
def test_training_and_eval(dynamic, way):
    twin = copy.deepcopy(model := Block())
    call, taken = compiled(model, way, fullgraph=True, dynamic=dynamic)
    for training, batch, side in ((True, 3, 4), (True, 5, 7), (False, 3, 4), (True, 3, 4)):
        model.train(training), twin.train(training)
        agree(call, model, twin, randn((batch, 6, side, side), DOUBLE))
    assert [site.fused for site in taken[:3]] == [
        ["input bias", "silu"],
        ["scale", "leaky_relu"],
        ["input bias", "residual", "relu"],
    ]
    assert taken[0].a.batches is not None
    in_eval = 3 if way == "eager" else 1
    assert len(taken) == in_eval + (3 if dynamic else 6)
    assert [type(m) for m in model.modules()] == [type(m) for m in twin.modules()]


@each_way
@pytest.mark.filterwarnings("ignore:normlib.convert left")
@pytest.mark.parametrize("converted", [False, True])
def test_graph_breaks_and_a_cumulative_average(converted, way):
    twin = copy.deepcopy(model := Block(torch.compiler.disable(lambda x: x + 1)))
    model.norm = nn.BatchNorm2d(6, momentum=None, device=DEVICE, dtype=DOUBLE)
    twin.norm = copy.deepcopy(model.norm)
    call, taken = compiled(normlib.convert(model) if converted else model, way)
    for _ in range(3):
        agree(call, model, twin, randn(SHAPE, DOUBLE))
    assert ["input bias", "residual", "relu"] in [site.fused for site in taken]


@each_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, way, in_torch_ops):
    def function(x):
        return checkpoint(lambda v: F.silu(norm(v) + v), 2 * x, use_reentrant=reentrant)

    norm, x, found = nn.GroupNorm(2, 6, device=DEVICE, dtype=DOUBLE), randn(SHAPE, DOUBLE), []
    call, taken = compiled(function, way, fullgraph=True)
    for run in (function, call):
        norm.zero_grad()
        run(leaf := x.clone().requires_grad_()).sin().sum().backward()
        found.append((leaf.grad, norm.weight.grad))
    assert_close(*found)
    assert taken[0].fused == ["residual", "silu"]


@each_way
def test_a_checkpointed_batch_norm(way, in_torch_ops):
    twin, x = copy.deepcopy(model := Block()), randn(SHAPE, DOUBLE)
    ours, taken = compiled(lambda x: checkpoint(model, x, use_reentrant=False), way)

    def theirs(x):  # a compiled checkpoint updates the statistics once, and a plain one twice
        return checkpoint(twin, x, use_reentrant=False) if way == "eager" else twin(x)

    assert_close(step(ours, x, model.parameters()), step(theirs, x, twin.parameters()))
    assert_close(model.state_dict(), twin.state_dict())
    assert len(taken) == 3


def test_a_checkpoint_recomputes_the_same_dropout():
    x = randn(SHAPE).requires_grad_()
    dropped = torch.compile(
        lambda x: checkpoint(lambda v: F.dropout(v) * v, x, use_reentrant=False),
        backend=graph.eager,
        fullgraph=True,
    )(x)
    assert_close(torch.autograd.grad(dropped.sum(), x)[0], 2 * dropped / x)


@each_way
def test_inference_mode(way, in_torch_ops):
    twin, x = copy.deepcopy(model := Block()), randn(SHAPE, DOUBLE)
    call, taken = compiled(model, way)
    with torch.inference_mode():
        assert_close((call(x), model.state_dict()), (twin(x), twin.state_dict()))
    assert taken[2].fused == ["input bias", "residual", "relu"]


def test_a_gradient_penalty():
    def penalty(call):
        (dx,) = torch.autograd.grad(call(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(model.parameters()))

    model, x = Block(), randn(SHAPE, DOUBLE).requires_grad_()
    assert_close(penalty(torch.compile(model, backend=graph.eager)), penalty(model))


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = (tmp_path / "store").as_uri()
    dist.init_process_group("nccl" if ON_GPU else "gloo", init_method=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@each_way
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel(wrapper, way, one_rank, in_torch_ops, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    twin = copy.deepcopy(model := nn.Sequential(Block(), Block()))
    if wrapper == "ddp":  # with small buckets, Dynamo cuts the graph into pieces
        monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000)
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.002)
    else:
        mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (1,))
        wrapped = [fully_shard(part, mesh=mesh) for part in (*model, model)][-1]
    call, taken = compiled(wrapped, way)
    for _ in range(2):
        x = randn(SHAPE, DOUBLE)
        for run in (call, twin):
            run(x).sin().sum().backward()
    gradients = [p.grad if wrapper == "ddp" else p.grad.full_tensor() for p in model.parameters()]
    assert_close(gradients, [p.grad for p in twin.parameters()])
    assert_close(list(model.buffers()), list(twin.buffers()))
    assert len(taken) >= 3 and any(site.fused for site in taken)


@pytest.mark.parametrize(("layout", "dynamic"), [("contiguous", False), ("channels_last", True)])
def test_inductor(layout, dynamic):
    twin = copy.deepcopy(model := Block())
    options = {"compile_threads": 1, "force_layout_optimization": True}
    call = torch.compile(model, backend=graph.inductor, options=options, dynamic=dynamic)
    for batch in (3, 5 if dynamic else 3):
        agree(call, model, twin, with_layout(randn((batch, 6, 4, 4), DOUBLE), layout))


def test_inductor_leaves_running_statistics_to_the_kernel():
    twin = copy.deepcopy(model := NormAct(6, device=DEVICE, dtype=DOUBLE))
    call = torch.compile(model, backend=graph.inductor, options={"compile_threads": 1})
    _, (forward, *_) = run_and_get_code(agree, call, model, twin, randn(SHAPE, DOUBLE))
    assert forward.count("normlib.updating_forward_pass_2.default.directly(") == 1


def test_inductors_settings_are_checked():
    call = torch.compile(Block(), backend=graph.inductor, mode="fastest")
    with pytest.raises(Exception, match="Unrecognized mode=fastest"):
        call(randn(SHAPE, DOUBLE))


@pytest.mark.gpu
def test_cuda_graphs():
    twin = copy.deepcopy(model := Block())
    call = torch.compile(model, backend=graph.inductor, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        agree(call, model, twin, randn(SHAPE, DOUBLE))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    assert torch._inductor.cudagraph_trees.get_manager(0, False).roots


CACHED = """
import torch, normlib.graph
from torch._dynamo.utils import counters
device = "cuda" if torch.cuda.is_available() else "cpu"
def function(x):
    return torch.nn.functional.group_norm(x, 2, eps=0.5).relu()
call = torch.compile(function, backend=normlib.graph.inductor, options={"compile_threads": 1})
x = torch.randn(2, 6, 5, device=device, requires_grad=True)
torch.testing.assert_close(*[(y, torch.autograd.grad(y, x, x)) for y in (call(x), function(x))])
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_a_new_process_finds_the_graph_in_the_cache_on_disk(tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    command = [sys.executable, "-c", CACHED]
    hits = [
        subprocess.check_output(command, env=environment, text=True).split()[-1] for _ in range(2)
    ]
    assert hits == ["0", "1"]


@pytest.mark.parametrize("way", [*QUICK_WAYS, pytest.param("inductor", marks=pytest.mark.gpu)])
def test_the_loss_curve_is_torchs(way, request):
    if not ON_GPU:
        request.getfixturevalue("in_torch_ops")
    twin = copy.deepcopy(model := Block())
    batches, curves = randn((10, 8, *SHAPE[1:]), DOUBLE, std=1), []
    for run, owner in ((compiled(model, way)[0], model), (twin, twin)):
        optimizer, losses = torch.optim.SGD(owner.parameters(), 0.05, 0.9), []
        for number in range(300):
            x = batches[number % len(batches)]
            optimizer.zero_grad()
            losses.append(F.mse_loss(run(x), 2 * x.relu()))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses))
    assert_close(*curves, rtol=1e-6, atol=0)
    assert curves[0][-10:].mean() < 0.5 * curves[0][:10].mean()


def test_dynamo_does_not_look_at_the_imported_modules(in_torch_ops):
    """It imports more as it traces, and would then fail in the middle of a walk over them."""
    torch.compiler.reset()
    found = torch._dynamo.explain(lambda x: normlib.functional.group_norm(x, 2))(randn(SHAPE))
    names = [guard.name for guard in found.out_guards]
    assert found.graph_count == 1 and names
    assert not [name for name in names if ".sys" in name]


@pytest.mark.parametrize("schedule", ["split", pytest.param("parked", marks=pytest.mark.gpu)])
def test_the_backward_takes_both_gradients_of_a_blocks_output(schedule):
    C = 8 if schedule == "split" else 32  # parked copies the signs in words of 32

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(C, C, 1), nn.BatchNorm2d(C))

        def forward(self, x):
            return (self.body(x) + x).relu()

    model = nn.Sequential(Residual(), Residual()).to(DEVICE, memory_format=torch.channels_last)
    twin, x = copy.deepcopy(model), with_layout(randn((3, C, 5, 5)), "channels_last")
    call = torch.compile(model, backend="normlib", options={"compile_threads": 1})
    with forcing(schedule) as passes, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual, expected = step(call, x, model.parameters()), step(twin, x, twin.parameters())
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    backwards = [p.kernels[0] for p in passes if p.kernels[0].cfg.steps.name == "backward"]
    assert [kernel.dtypes.other_dy for kernel in backwards] == [None, torch.float32]
    assert all(kernel.dtypes.signs for kernel in backwards)
    assert all(k.cfg.writes_dz_first if schedule == "split" else k.cfg.gluon for k in backwards)


RESETS = """
import torch, normlib
def function(x):
    return torch.nn.functional.group_norm(x, 2)
torch.compile(function, backend="normlib_eager")(torch.randn(2, 4, 3))
torch.compiler.reset()
torch.compile(function, backend="normlib")
torch.compiler.reset()
"""


def test_the_backends_are_known_by_name_in_a_checkout_and_can_be_reset():
    subprocess.run([sys.executable, "-c", RESETS], cwd=Path(__file__).parents[2], check=True)
