"""A small training run in each library. As a script, this file is what each rank of a job runs."""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_tpu  # noqa: F401

ROWS, RATE = 16, 0.1


def problem():
    torch.manual_seed(0)
    return nn.Linear(4, 1), TensorDataset(torch.randn(ROWS, 4), torch.randn(ROWS, 1))


def by_hand():
    """Takes two steps on all rows, as each training below does."""
    model, data = problem()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(data.tensors[0]), data.tensors[1]).backward()
        optimizer.step()
    return model


def with_accelerate(ranks=1, **options):
    from accelerate import Accelerator

    accelerator, (model, data) = Accelerator(**options), problem()
    optimizer, loader = torch.optim.SGD(model.parameters(), RATE), DataLoader(data, ROWS // ranks)
    forward, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert accelerator.device.type == "tpu" and accelerator.num_processes == ranks
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.mse_loss(forward(x), y))
            optimizer.step()
    assert len(accelerator.gather(x)) == ROWS
    return model


def with_trainer(ranks=1):
    from transformers import Trainer, TrainingArguments

    class Regression(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.linear = linear

        def forward(self, x, labels):
            assert x.is_tpu and len(x) == ROWS // ranks
            return {"loss": nn.functional.mse_loss(self.linear(x), labels)}

    model, data = problem()
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "optim": "sgd",
            "learning_rate": RATE,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,
        }
        arguments = TrainingArguments(
            folder,
            max_steps=2,
            per_device_train_batch_size=ROWS // ranks,
            save_strategy="no",
            **options,
        )
        Trainer(
            Regression(model), arguments, train_dataset=[{"x": x, "labels": y} for x, y in data]
        ).train()
    return model


def with_lightning(ranks=1, dtype=torch.float32, **options):
    import lightning

    model, data = problem()

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = model

        def training_step(self, batch, _):
            predicted = self.linear(batch[0])
            assert predicted.is_tpu and predicted.dtype == dtype
            loss = nn.functional.mse_loss(predicted.float(), batch[1])
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(max_epochs=2, logger=False, default_root_dir=folder, **options)
        trainer.fit(Regression(), DataLoader(data, ROWS // ranks))
    assert trainer.world_size == ranks and trainer.global_step == 2
    return model


def with_fabric(ranks=1, dtype=torch.float32, **options):
    from lightning import Fabric

    fabric, (model, data) = Fabric(**options), problem()
    fabric.launch()
    seen = []
    model.register_forward_hook(lambda _, __, out: seen.append((out.device.type, out.dtype)))
    forward, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), RATE))
    loader = fabric.setup_dataloaders(DataLoader(data, ROWS // ranks))
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            fabric.backward(nn.functional.mse_loss(forward(x), y))
            optimizer.step()
    assert fabric.world_size == ranks and seen == [("tpu", dtype)] * 2
    return model


def assert_trained(model, **tolerances):
    torch.testing.assert_close(
        model.state_dict(), by_hand().state_dict(), check_device=False, **tolerances
    )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        trained = globals()[name](ranks=2)
        assert_trained(trained)
        weights = [None, None]
        dist.all_gather_object(weights, trained.weight.tolist())
        assert weights[0] == weights[1]
