"""`explain(model, *inputs)` says what the backends would do, and leaves all as it was."""

import copy

import torch
from graphs import SHAPE, compiled
from oracle import DEVICE, randn
from torch import nn

import normlib
from normlib import explain


def network():
    inner = nn.Sequential(nn.GroupNorm(2, 6), nn.Dropout(0.5), nn.LayerNorm(4))
    return nn.Sequential(nn.ReLU(True), nn.BatchNorm2d(6), nn.ReLU6(), inner).to(DEVICE)


def test_each_call_is_listed():
    explanation = explain(network(), randn(SHAPE))
    assert [(c.module, c.norm, c.shape, c.path, c.fused) for c in explanation.calls] == [
        ("1", "batch_norm", SHAPE, "triton", ("relu6",)),
        ("3.0", "group_norm", SHAPE, "triton", ()),
        ("3.2", "layer_norm", SHAPE, "torch", ()),
    ]
    assert explanation.calls[1].reason == "dropout, because it drops values"
    lines = str(explanation).splitlines()
    assert lines[1] == "    Triton kernels; forward: whole, backward: whole"
    assert lines[-1] == "2 of 3 norm calls use normlib. Operations fused: 1"


def test_the_rule_for_inductor_is_stated():
    assert "leaves it to Inductor: with frozen" in str(explain(network().eval(), randn(SHAPE)))


def test_a_converted_model():
    model = normlib.convert(network(), layer_norms=True)
    assert [call.path for call in explain(model, randn(SHAPE)).calls] == ["triton"] * 3


def test_without_the_kernels_it_says_why(torch_path):
    assert explain(network(), randn(SHAPE)).calls[0].reason == "Triton is not installed"


def test_nothing_is_changed():
    model, x = network(), randn(SHAPE)
    generator = torch.cuda if x.is_cuda else torch
    before = copy.deepcopy((x, model.state_dict(), generator.get_rng_state()))
    explain(model, x)
    after = x, model.state_dict(), generator.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)


class Broken(nn.Module):
    """Dynamo gives up a loop with a break in it, and then compiles the functions that it calls."""

    def __init__(self):
        super().__init__()
        self.seen, self.unseen = nn.GroupNorm(2, 6), nn.GroupNorm(3, 6)

    def block(self, x):
        return self.seen(x).relu()

    def forward(self, x, *, times):
        for _ in range(times):
            x = self.unseen(self.block(x))
            torch._dynamo.graph_break()
        return x


def test_a_graph_that_runs_twice_is_listed_twice():
    explanation = explain(Broken().to(DEVICE), randn(SHAPE), times=2)
    assert [(call.module, call.fused) for call in explanation.calls] == [("seen", ("relu",))] * 2


def test_norms_outside_every_graph_are_mentioned():
    assert "has 2 norm modules" in str(explain(Broken().to(DEVICE), randn(SHAPE), times=1))


def test_it_does_not_use_up_dynamos_compilations(in_torch_ops):
    model = nn.Sequential(nn.GroupNorm(2, 6)).to(DEVICE)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert all(explain(model, randn((batch, 6, 4))).calls for batch in (2, 3, 4))
        call, taken = compiled(model)
        call(randn(SHAPE))
        assert taken and explain(model, randn(SHAPE)).calls and explain(model, randn(SHAPE)).calls
        call(randn(SHAPE))
    assert len(taken) == 1
