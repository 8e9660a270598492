"""A small training step is one program, from its forward pass through its optimizer."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import counted, hidden, new_programs, on_both_devices

pytestmark = [pytest.mark.alone, pytest.mark.usefixtures("exact_shapes")]


def test_the_gradients_of_a_small_step_never_leave_its_program():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)), nn.Softsign()).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    peaks = []
    for _ in range(3):
        torch.tpu.reset_metrics()
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.memory_reserved()
        loss = model(torch.ones(2, 256).to("tpu")).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        peaks.append(torch.tpu.max_memory_reserved() - before)
    assert counted("executions") == 1 and new_programs() == 0
    assert peaks[2] < peaks[0]


@pytest.mark.parametrize("seed", range(3))
def test_steps_that_change_their_habits_match_the_cpu(seed):
    # Each seed has another activation, so that the device meets a new kind of step.
    activation = [nn.Hardtanh, nn.ReLU6, nn.LeakyReLU][seed]()
    start = nn.Sequential(nn.Embedding(6, 8), activation, nn.Linear(8, 6), nn.Softshrink(0.01))

    def train(model, device):
        rng, seen = random.Random(seed), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        for step in range(24):
            habit = rng.randrange(8) if step > 2 else None
            values = [rng.randrange(6) for _ in range(3 if habit == 0 else 4)]
            ids = (
                hidden([9, *values[1:]], device) if habit == 1 else torch.tensor(values).to(device)
            )
            try:
                for _ in range(2 if habit == 2 and step > 18 else 1):
                    loss = F.cross_entropy(model(ids), ids)
                    loss.backward()
            except IndexError:
                seen.append(torch.tensor(-1.0))
                optimizer.zero_grad()
                continue
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if habit == 3:
                seen.append(norm.cpu())
            optimizer.step()
            if habit == 4:
                seen.append(model[2].bias.grad.cpu())
            optimizer.zero_grad()
            if habit == 5:
                optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
            seen.append(loss.detach())
        return seen, model.state_dict()

    torch.testing.assert_close(*on_both_devices(train, start))
