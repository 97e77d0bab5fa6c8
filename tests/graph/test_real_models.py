"""Models that others wrote: outputs, every gradient and every buffer, against float64."""

import copy

import pytest
import torch
from graphs import QUICK_WAYS, compiled, step
from libraries import monai_module
from oracle import DEVICE, ON_GPU, randn
from torch import nn
from torch.testing import assert_close

NORMS = (nn.GroupNorm, nn.modules.batchnorm._NormBase)


def monai(name, *args, **kwargs):
    return getattr(monai_module("networks.nets"), name)(*args, **kwargs)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = pytest.importorskip("diffusers").UNet2DModel(
            block_out_channels=[8],
            down_block_types=["DownBlock2D"],
            up_block_types=["UpBlock2D"],
            layers_per_block=1,
            norm_num_groups=2,
            resnet_time_scale_shift="scale_shift",
        )

    def forward(self, x):
        return self.unet(x, torch.arange(len(x), device=x.device)).sample


def timm(name):
    return pytest.importorskip("timm").create_model(name, drop_path_rate=0.0)


# Each with the side of its input, and some of what must be fused.
MODELS = {
    "dynunet": (
        lambda: monai("DynUNet", 2, 3, 2, [3] * 3, [1, 2, 2], [2, 2], [4] * 3, res_block=True),
        8,
        {"leaky_relu", "residual"},
    ),
    "resnet": (
        lambda: monai("ResNet", "basic", [1] * 4, [4] * 4, spatial_dims=2, num_classes=2),
        32,
        {"relu", "residual"},
    ),
    "denoiser": (Denoiser, 4, {"silu", "scale", "shift"}),
    "efficientnet": (lambda: timm("test_efficientnet"), 64, {"silu"}),
    "mobilenet": (lambda: timm("mobilenetv3_small_050"), 64, {"hardswish", "relu", "residual"}),
}
# The norms before a classifier's pool. ResNet's last block has one more on its shortcut.
ONLY_AVERAGED = {"resnet": 2, "efficientnet": 1, "mobilenet": 1}


@pytest.mark.parametrize("way", [*QUICK_WAYS, pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(name, way, request):
    if way != "eager" and not ON_GPU:
        request.getfixturevalue("in_torch_ops")
    make, side, fused = MODELS[name]
    model = make().to(DEVICE, torch.float64, memory_format=torch.channels_last)
    norms = [module for module in model.modules() if isinstance(module, NORMS)]
    for parameter in nn.ModuleList(norms).parameters():
        parameter.data += torch.randn_like(parameter) / 4
    twin, x = copy.deepcopy(model), randn((2, 3, side, side), torch.float64)
    call, taken = compiled(model, way)
    assert_close(
        step(call, x, model.parameters()), step(twin, x, twin.parameters()), rtol=1e-6, atol=1e-6
    )
    assert_close(model.state_dict(), twin.state_dict())
    gates = [module for module in model.modules() if type(module).__name__ == "SqueezeExcite"]
    left = len(gates) + ONLY_AVERAGED.get(name, 0)
    assert len(taken) == len(norms) - (0 if way == "eager" else left)
    assert fused <= {what for site in taken for what in site.fused}
