"""Models from timm, which the Makefile installs in build/timm."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from forking import fork
from support import on_both_devices, suite_variables, train_with_sgd

PACKAGES = Path(__file__).parents[2] / "build" / "timm"


def import_timm():
    sys.path.append(str(PACKAGES))
    import suites.torchvision_import  # noqa: F401
    import timm

    return timm


def check_a_training_step(name):
    timm = import_timm()
    torch.manual_seed(0)
    start = timm.create_model(name, num_classes=5).to(memory_format=torch.channels_last)
    images = torch.randn(4, *start.pretrained_cfg["input_size"])

    def averaged(model, device):
        average = timm.utils.ModelEmaV3(model, 0.5)
        batch = images.to(device, memory_format=torch.channels_last)
        labels = torch.arange(4, device=device)
        train_with_sgd(model, lambda: F.cross_entropy(model(batch), labels), steps=1, lr=0.01)
        average.update(model)
        return average.module.state_dict()

    torch.testing.assert_close(*on_both_devices(averaged, start), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "test_vit"])
def test_a_training_step_with_a_moving_average_matches_the_cpu(name):
    # Other libraries would find this torchvision and use it, so only a new process gets it.
    fork(check_a_training_step, name, **suite_variables())
