"""timm needs torchvision, which does not install beside every build of torch."""

import copy

import pytest
import torch

timm = pytest.importorskip("timm")


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "test_vit"])
def test_a_training_step_with_a_moving_average_matches_the_cpu(name):
    start = timm.create_model(name, num_classes=5).to(memory_format=torch.channels_last)
    images = torch.randn(4, *start.pretrained_cfg["input_size"])

    def averaged(device):
        model = copy.deepcopy(start).to(device)
        average, optimizer = (
            timm.utils.ModelEmaV3(model, 0.5),
            torch.optim.SGD(model.parameters(), 0.01),
        )
        logits = model(images.to(device, memory_format=torch.channels_last))
        torch.nn.functional.cross_entropy(logits, torch.arange(4, device=device)).backward()
        optimizer.step()
        average.update(model)
        return average.module.state_dict()

    torch.testing.assert_close(
        averaged("tpu"), averaged("cpu"), check_device=False, rtol=1e-4, atol=1e-5
    )
