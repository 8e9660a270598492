"""Convolutional networks, on real images."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification

from support import on_both_devices, train_with_sgd


def test_a_resnet_classifies_a_photograph_and_fine_tunes(photograph):
    def run(model, device):
        pixels = photograph.to(device)
        with torch.no_grad():
            logits = model(pixels).logits
        small, label = pixels[..., ::2, ::2], torch.tensor([1], device=device)
        train_with_sgd(model.train(), lambda: model(small, labels=label).loss, steps=1, lr=0.01)
        return logits, model(small, labels=label).loss.item()

    # These are ResNet-50's stem and bottleneck blocks, but fewer and narrower.
    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=100)
    model = ResNetForImageClassification(config).eval()
    (logits, loss), (expected_logits, expected_loss) = on_both_devices(run, model)
    torch.testing.assert_close(logits, expected_logits, rtol=1e-4, atol=1e-4)
    assert torch.equal(logits.topk(5).indices, expected_logits.topk(5).indices)
    assert loss == pytest.approx(expected_loss, rel=1e-3)


def digits_accuracy(device):
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = (torch.tensor(digits.images).float()[order, None] / 16).to(device)
    labels = torch.tensor(digits.target)[order].to(device)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(6):
        for rows in torch.randperm(1400).split(50):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return (model.eval()(images[1400:]).argmax(1) == labels[1400:]).float().mean().item()


@pytest.mark.optimized
def test_a_cnn_learns_digits_as_well_as_on_the_cpu():
    accuracy = digits_accuracy("tpu")
    assert accuracy > 0.96 and accuracy == pytest.approx(digits_accuracy("cpu"), abs=0.01)
