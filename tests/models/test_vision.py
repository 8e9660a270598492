"""Convolutional networks, on real images."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from transformers import ResNetForImageClassification


@pytest.mark.slow
def test_pretrained_resnet50_classifies_a_photograph_and_fine_tunes(photograph):
    def run(model):
        pixels = photograph.to(model.device)
        with torch.no_grad():
            logits = model(pixels).logits.cpu()
        optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)
        small, label = pixels[..., ::2, ::2], torch.tensor([1], device=model.device)
        model(small, labels=label).loss.backward()
        optimizer.step()
        return logits, model(small, labels=label).loss.item()

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    logits, loss = run(copy.deepcopy(model).to("tpu"))
    expected_logits, expected_loss = run(model)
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


def test_a_cnn_learns_digits_as_well_as_on_the_cpu():
    accuracy = digits_accuracy("tpu")
    assert accuracy > 0.96 and accuracy == pytest.approx(digits_accuracy("cpu"), abs=0.01)
