"""The rewrites take a graph's norms with what follows them, and change no result."""

import random

import pytest
import torch
import torch.nn.functional as F
from graphs import QUICK_WAYS, SHAPE, compiled, same_as_uncompiled, step
from marks import seeds
from oracle import DEVICE, LAYOUTS, randn, weights, with_layout
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from normlib import functional

each_way = pytest.mark.parametrize("way", QUICK_WAYS)


def norm(x):
    return F.group_norm(x, 2)


def affine(x):
    return F.group_norm(x, 2, x[0, :, 0, 0].cos(), x[1, :, 0, 0].sin())


def batch(x):
    return F.batch_norm(x, None, None, training=True)


def planes(x):
    return x.mean((2, 3), keepdim=True)


def convolved(x):
    return F.conv2d(x, x[0, :, :1, :1].expand(6, 6, 1, 1).sin(), x[1, :, 0, 0].cos())


def shift_seen(x):
    view = (h := x.sin()).view(2, -1)
    return norm(h.add_(planes(x))) * view.sum()


def shifted_input_overwritten(x):
    y = norm((h := 2 * x) + planes(x))
    return y.sin() + h.mul_(3)


def viewed_first(x):
    view = (y := norm(x)).view(2, -1)
    return view.sum() * y.relu_()


def read_before(x):
    doubled = 2 * (y := norm(x))
    return doubled + y.relu_()


def read_after(x):
    F.silu(y := norm(x), inplace=True)
    return 2 * y


def without_grad(x):
    y = norm(x)
    with torch.no_grad():
        y = y.relu()
    return y * x


def two_branches(x):
    y = batch(x)
    y += batch(x.sin())
    return y.relu_()


def input_overwritten(x):
    with torch.no_grad():
        y = norm(own := x.clone())
        own.view(-1).add_(x.flatten().sin())
        y = y + own
    return y * x


def residual_overwritten(x):
    y = F.silu(norm(x) + (skip := 2 * x))
    return y + skip.mul_(3)


def output_overwritten(x):
    return F.leaky_relu(norm(x) + x).mul_(3)


def scale_overwritten(x):
    y = norm(x) + (shift := planes(x) + 1)
    return y * shift.mul_(3).sum()


def added_to_the_other(x):
    view = (total := 2 * x).view(2, -1)
    total += norm(x)
    return view


PATTERNS = {
    "function": (lambda x: F.relu(norm(x)), "relu"),
    "method in place": (lambda x: norm(x).relu_(), "relu"),
    "slope": (lambda x: F.leaky_relu(norm(x), 0.3, True), "leaky_relu"),
    "by keyword": (lambda x: F.silu(input=norm(x)), "silu"),
    "silu spelled out": (lambda x: (y := norm(x)) * torch.sigmoid(y), "silu"),
    "gelu": (lambda x: F.gelu(norm(x)), "gelu"),
    "tanh gelu": (lambda x: F.gelu(norm(x), approximate="tanh"), "gelu_tanh"),
    "relu6 as its module has it": (lambda x: F.hardtanh(affine(x), 0.0, 6.0, True), "relu6"),
    "hardswish": (lambda x: F.hardswish(norm(x), True), "hardswish"),
    "idle dropout": (lambda x: F.silu(F.dropout(norm(x), 0.5, False)), "silu"),
    "idle cast": (lambda x: norm(x).type(x.dtype).relu(), "relu"),
    "read after a write in place": (read_after, "silu"),
    "torch's own function": (lambda x: torch.group_norm(x, 3, None, None, 0.5).relu(), "relu"),
    "checkpoint": (lambda x: checkpoint(lambda v: norm(v).relu(), x, use_reentrant=False), "relu"),
    "residual": (lambda x: x.sin() + batch(x), "residual"),
    "residual made later": (lambda x: F.gelu(torch.add(norm(x), x.cos())), "residual gelu"),
    "residual of a narrower type": (lambda x: norm(x) + x.detach().float(), "residual"),
    "two branches": (two_branches, "residual relu", ""),
    "scale and shift": (
        lambda x: F.silu(affine(x) * (1 + planes(x)) + planes(x.sin())),
        "scale shift silu",
    ),
    "scale alone": (lambda x: planes(x) * F.instance_norm(x), "scale"),
    "shift alone": (lambda x: affine(x).add_(planes(x)), "shift"),
    "shift overwritten later": (scale_overwritten, "shift"),
    "prelu": (lambda x: F.prelu(norm(x), x[0, 0, 0, :1].cos()), "prelu"),
    "prelu for each channel": (lambda x: F.prelu(batch(x) + x, x[0, :, 0, 0]), "residual prelu"),
    "a convolution's bias": (lambda x: batch(convolved(x)), "input bias"),
    "a time embedding": (lambda x: norm(convolved(x) + planes(x)), "input bias input shift"),
    "an embedding added in place": (lambda x: norm(x.sin().add_(planes(x))), "input shift"),
    "a shift for each channel": (lambda x: batch(x[0, :, :1, :1] + x.sin()), "input shift"),
    "an embedding before batch norm": (lambda x: batch(x.sin() + planes(x)), ""),
    "a bias with a second reader": (lambda x: norm(h := convolved(x)).relu() * h, "relu"),
    "a shift in place that is seen": (shift_seen, ""),
    "a shifted input that is overwritten": (shifted_input_overwritten, ""),
    "another hardtanh": (lambda x: F.hardtanh(norm(x)), ""),
    "a second activation": (lambda x: F.silu(norm(x).relu()), "relu"),
    "second reader": (lambda x: (y := norm(x)).relu() + y, ""),
    "its own residual": (lambda x: (y := norm(x)) + y, ""),
    "a gate with a second reader": (lambda x: (y := norm(x)) * (g := y.sigmoid()) + g, ""),
    "view": (viewed_first, ""),
    "read before a write in place": (read_before, ""),
    "write in between": (lambda x: norm(x).add_(1).relu(), ""),
    "another grad mode": (without_grad, ""),
    "add after the activation": (lambda x: norm(x).relu() + x, "relu"),
    "add with a factor": (lambda x: torch.add(norm(x), x, alpha=2), ""),
    "broadcast add": (lambda x: norm(x) + x[:1], ""),
    "add that broadcasts the output": (lambda x: norm(x[:1]) + x, ""),
    "add of integers": (lambda x: norm(x) + x.long(), ""),
    "add to the other operand": (added_to_the_other, ""),
    "a scale for batch norm": (lambda x: batch(x) * planes(x).detach(), ""),
    "a gate for each element": (lambda x: norm(x) * x, ""),
    "input overwritten in between": (input_overwritten, ""),
    "residual overwritten later": (residual_overwritten, "residual"),
    "output overwritten later": (output_overwritten, "residual"),
}


@each_way
@pytest.mark.parametrize("name", PATTERNS)
def test_what_is_fused(name, way, in_torch_ops):
    function, *fused = PATTERNS[name]
    assert same_as_uncompiled(function, way) == fused


@pytest.mark.parametrize("name", [name for name in PATTERNS if name != "checkpoint"][::3])
def test_what_is_fused_holds_to_second_order_and_in_forward_mode(name, in_torch_ops):
    def derivatives(function):
        def penalty(x):
            return torch.func.grad(lambda x: function(x).sin().sum())(x).square().sum()

        return lambda x: (torch.func.jvp(function, (x,), (x.cos(),)), torch.func.grad(penalty)(x))

    function, x = PATTERNS[name][0], randn(SHAPE, torch.float64)
    call, taken = compiled(derivatives(function), fullgraph=True)
    assert_close(call(x), derivatives(function)(x))
    assert taken


@each_way
def test_a_promoting_add_is_not_fused(way, in_torch_ops):
    x = randn(SHAPE)
    call, taken = compiled(function := lambda x: norm(x) + x.double(), way)
    assert_close(step(call, x), step(function, x), rtol=1e-5, atol=1e-5)
    assert "promotes" in taken[0].stopped


@each_way
def test_normlibs_own_calls_take_what_follows_them(way):
    mask = randn((2, 4, 4)) > 0

    def function(x):
        y = functional.group_norm(x, 2, planes(x)) * planes(x.cos()) + x
        y = functional.instance_norm(y.relu(), mask=mask) + x
        y = functional.batch_norm(y.clone(), None, None, training=True, inplace=True)
        return F.gelu(functional.layer_norm(y.view(2, -1), (96,)))

    assert same_as_uncompiled(function, way) == ["scale residual relu", "", "gelu"]


@each_way
def test_one_module_twice_updates_its_statistics_in_order(way, in_torch_ops):
    def function(x, mean, var):
        first = F.batch_norm(x, mean, var, training=True)
        return first + F.batch_norm(x.sin(), mean, var, training=True) + mean[:, None, None]

    x, found = randn(SHAPE, torch.float64), []
    for call in (function, compiled(function, way)[0]):
        mean, var = x.new_zeros(6), x.new_ones(6)
        found.append((call(x, mean, var), mean, var))
    assert_close(*found)


def by_hand(x):
    return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt()


NORMS = [norm, affine, F.instance_norm, batch, lambda x: norm(convolved(x)), by_hand]
PURE = [F.relu, F.silu, F.gelu, F.hardswish, F.leaky_relu, torch.sin, torch.clone]
PURE.append(lambda x: F.prelu(x, x.new_full((1,), -0.3)))
VIEWS = [
    lambda x: x[:],
    lambda x: x.mT,
    lambda x: x.flatten(1).view(SHAPE),
    torch.Tensor.contiguous,
]
WRITES = [torch.relu_, lambda x: F.leaky_relu(x, 0.2, True), lambda x: x.mul_(2)]
PAIRS = [torch.add, torch.Tensor.add_, lambda x, y: x * planes(y), lambda x, y: x + planes(y)]


def random_program(rng):
    """Steps that each read one or two earlier values, most often the newest."""
    steps = []
    for _ in range(3):
        for kinds in (NORMS, *rng.choices([PURE, VIEWS, WRITES, PAIRS, PAIRS], k=3)):
            first = len(steps) if rng.random() < 0.75 else rng.randint(0, len(steps))
            second = [rng.randint(0, len(steps))] if kinds is PAIRS else []
            steps.append((rng.choice(kinds), [first, *second]))
    kept = [i for i in range(len(steps)) if rng.random() < 0.2] + [len(steps)]

    def program(x):
        values = [x.clone()]
        for function, sources in steps:
            values.append(function(*[values[i] for i in sources]))
        return sum(values[i] * (1 + i) for i in kept)

    return program


@each_way
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", seeds(12, quick=5))
def test_random_graphs_of_norms_views_writes_and_adds(seed, layout, way, in_torch_ops):
    """Odd seeds run without gradients, where autograd forbids no write."""
    rng, x = random.Random(seed), with_layout(randn(SHAPE, torch.float64), layout)
    run = torch.no_grad()(lambda call, x: call(x)) if seed % 2 else step
    while True:
        try:
            expected = run(program := random_program(rng), x)
            break
        except RuntimeError:  # torch itself refuses this one
            continue
    call, taken = compiled(program, way, fullgraph=True)
    assert_close(run(call, x), expected)
    assert taken or way != "eager"


@each_way
def test_the_cast_before_a_convolution(way, in_torch_ops):
    model = nn.Sequential(nn.GroupNorm(2, 6), nn.SiLU(), nn.Dropout(0.0), nn.Conv2d(6, 6, 1))
    model.append(nn.GroupNorm(3, 6)).to(DEVICE)
    (call, taken), x = compiled(model, way), randn(SHAPE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_close(step(call, x), step(model, x), rtol=5e-2, atol=5e-2)
    assert [site.fused for site in taken] == [["silu", "cast to torch.bfloat16"], ["input bias"]]


@each_way
def test_a_cast_that_the_model_makes(way, in_torch_ops):
    x = randn(SHAPE, torch.float16)
    call, taken = compiled(function := lambda x: F.silu(norm(x.float()).type(x.dtype)).float(), way)
    assert_close(step(call, x), step(function, x), rtol=5e-3, atol=5e-3)
    assert taken[0].fused == ["cast from torch.float16", "cast to torch.float16", "silu"]


@each_way
@pytest.mark.parametrize(
    "then", [lambda y: y.view(2, -1), lambda y: (y.sin() + 1).view(2, -1), torch.relu]
)
def test_a_view_or_the_caller_gets_the_layout_that_torch_gives(then, way, in_torch_ops):
    x = with_layout(randn(SHAPE, torch.float64), "channels_last")
    call, taken = compiled(function := lambda x: then(F.instance_norm(x).relu()), way)
    assert_close(call(x), function(x), check_stride=True)
    assert taken


def test_no_copy_is_made_for_those_that_take_any_layout(in_torch_ops):
    x = with_layout(randn(SHAPE), "channels_last")  # in float64, cuDNN would not keep the layout
    weight = with_layout(weights((6, 12, 3, 3)), "channels_last")
    call, taken = compiled(lambda x: F.conv2d(torch.cat([F.instance_norm(x), x], 1), weight))
    call(x)
    assert [user.target for user in taken[0].node.users] == [torch.cat]


@each_way
def test_tokens_that_are_transposed_for_the_norm(way, in_torch_ops):
    weight, x = weights((6, 6), torch.float64), randn((2, 5, 6), torch.float64)
    assert same_as_uncompiled(lambda x: F.linear(norm(x.mT).transpose(1, 2), weight), way, x)


def test_a_patch_of_torchs_forward_is_followed(in_torch_ops, monkeypatch):
    monkeypatch.setattr(
        nn.GroupNorm, "forward", lambda self, x: F.group_norm(x, 2, -self.weight, self.bias)
    )
    assert same_as_uncompiled(nn.GroupNorm(2, 6).to(DEVICE, torch.float64))


def test_a_norm_over_a_weight_is_left_to_torch(in_torch_ops):
    weight = nn.Parameter(randn((6, 6), torch.float64))

    def function(x):
        standardized = F.batch_norm(weight.reshape(1, 6, -1), None, None, training=True)
        return F.conv2d(x, standardized.reshape(6, 6, 1, 1))

    assert not same_as_uncompiled(function, parameters=[weight])


def test_a_shape_that_changes_in_place_is_left_to_torch(in_torch_ops):
    assert not same_as_uncompiled(lambda x: (norm(x) + x).transpose_(0, 1))


@each_way
def test_frozen_statistics_are_left_to_inductor(way, in_torch_ops):
    model = nn.BatchNorm2d(6).to(DEVICE, torch.float64).eval()
    assert len(same_as_uncompiled(model, way)) == (way == "eager")


@each_way
@pytest.mark.parametrize("learned", [False, True])
def test_a_gated_batch_norm_is_left_to_inductor(learned, way, in_torch_ops):
    def gated(x):
        y = F.silu(F.batch_norm(x, None, None, training=True), inplace=True)
        gate = y.mean((2, 3), keepdim=True).sigmoid()
        return y * (gate if learned else gate.detach())

    assert same_as_uncompiled(gated, way) == ([] if learned and way != "eager" else ["silu"])


@each_way
@pytest.mark.parametrize(
    "end, left",
    [
        (lambda y: F.adaptive_avg_pool2d(y, 1), True),
        (lambda y: y.mean((2, 3)), True),
        (lambda y: F.adaptive_avg_pool2d(y, 2), False),
        (lambda y: y - y.mean((2, 3), keepdim=True), False),
    ],
)
def test_a_batch_norm_that_is_only_averaged_is_left_to_inductor(end, left, way, in_torch_ops):
    def block(x):
        y = F.batch_norm(x, None, None, training=True)
        y += x
        return end(y.relu_())

    assert bool(same_as_uncompiled(block, way)) == (way == "eager" or not left)


def test_without_the_kernels_the_graph_is_left_alone(torch_path):
    assert not same_as_uncompiled(lambda x: norm(x).relu())
