"""The libraries' own distributed paths, in bfloat16 on ragged batches, over XLA's collectives.

Each training is compared with the same one in float32, in one process on the CPU. With pytest's
-rP, each test prints what its last step took.
"""

import re
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from strategies import load, whole
from test_between_processes import loader, on_plugins  # noqa: F401
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tiny_models import tiny_decoder

pytestmark = pytest.mark.whole_lane

STEPS, ROWS_PER_STEP, RATE = 8, 4, 0.1
# The lengths differ between steps and between ranks, but every step has as many labels.
LENGTHS = [length for step in range(STEPS) for length in (17 + step, 10, 13, 32 - step)]
LABELS_PER_STEP = sum(LENGTHS[:ROWS_PER_STEP]) - ROWS_PER_STEP
# bfloat16 rounds each op by up to 0.4%. Leaving out one rank's gradients would give about 70%.
TOLERANCE = 0.05
NARROW_PRODUCT = re.compile(
    r'%(\d+) = "stablehlo.dot_general"\((%\w+), (%\w+)\) (.*) : '
    r"\((tensor<[\dx]*)bf16>, (tensor<[\dx]*)bf16>\)(?= -> \(tensor<[\dx]*f32>)"
)


def new_model():
    torch.manual_seed(0)
    return tiny_decoder(use_cache=False).train()


def all_rows():
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(1, 64, [n], generator=generator)} for n in LENGTHS]


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}


def batches(ranks=1, **options):
    return DataLoader(all_rows(), ROWS_PER_STEP // ranks, collate_fn=collate, **options)


def own_batches():
    return batches(dist.get_world_size(), sampler=DistributedSampler(all_rows(), shuffle=False))


def on_device(batch):
    return {name: tensor.to("tpu") for name, tensor in batch.items()}


def loss_of(model, batch, ranks=1):
    """The mean of the ranks' losses is the mean over all of the step's labels."""
    return model(**batch, num_items_in_batch=LABELS_PER_STEP / ranks).loss


def gradients_of(model):
    return whole({name: weight.grad for name, weight in model.named_parameters()})


def trained_alone(momentum=0):
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum)
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def assert_near(found, expected):
    errors = {name: ((found[name] - x).norm() / x.norm()).item() for name, x in expected.items()}
    assert max(errors.values()) < TOLERANCE, errors


def assert_trained_as_alone(model, momentum=0):
    """Compares the changes, because the weights themselves would be near without any training."""
    start = new_model().state_dict()

    def changes(state):
        return {name: state[name] - weight for name, weight in start.items()}

    assert_near(changes(whole(model.state_dict())), changes(trained_alone(momentum)))


def with_accelerate(strategy, _):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    fsdp = None
    if strategy == "fsdp":
        fsdp = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
    accelerator, model = Accelerator(mixed_precision="bf16", fsdp_plugin=fsdp), new_model()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    forward, optimizer, data = accelerator.prepare(model, optimizer, batches(2))
    for batch in data:
        accelerator.backward(loss_of(forward, batch, 2))
        optimizer.step()
        optimizer.zero_grad()
    assert hasattr(model.lm_head.weight, "placements") == (strategy == "fsdp")
    assert_trained_as_alone(model)


def with_trainer(strategy, folder):
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2}} if strategy == "fsdp" else {}
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=ROWS_PER_STEP // 2,
        train_sampling_strategy="sequential",
        bf16=True,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        # The clipping runs, but changes nothing.
        max_grad_norm=1000,
        save_strategy="no",
        **fsdp,
    )
    model = new_model()
    Trainer(model, arguments, collate, all_rows()).train()
    assert hasattr(model.lm_head.weight, "placements") == (strategy == "fsdp")
    assert_trained_as_alone(model)


def with_lightning(strategy, folder):
    import lightning

    class Training(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def training_step(self, batch, _):
            loss = loss_of(self.model, batch, 2)
            self.log("loss", loss, sync_dist=True)
            return loss

        def train_dataloader(self):
            return own_batches()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    training, options = Training(), {"logger": False, "default_root_dir": folder}
    trainer = lightning.Trainer(strategy=strategy, precision="bf16-mixed", max_epochs=1, **options)
    trainer.fit(training)
    assert trainer.strategy.root_device.type == "tpu" and trainer.world_size == 2
    assert_trained_as_alone(training.model)


def with_tensor_parallelism(_, folder):
    """Weights in bfloat16 lose small changes, so this compares gradients and losses."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, tp_plan="auto")
    weight = model.train().model.layers[0].mlp.up_proj.weight
    assert weight.device.type == "tpu" and weight.to_local().numel() == weight.numel() / 2
    reference, losses = new_model(), []
    optimizer = torch.optim.SGD([*model.parameters(), *reference.parameters()], RATE, foreach=False)
    for step, batch in enumerate(batches()):
        loss, expected = loss_of(model, on_device(batch)), loss_of(reference, batch)
        loss.backward()
        expected.backward()
        if step == 0:
            assert_near(gradients_of(model), gradients_of(reference))
        optimizer.step()
        optimizer.zero_grad()
        losses.append((loss.item(), expected.item()))
    torch.testing.assert_close(*zip(*losses, strict=True), rtol=2**-8, atol=0)


def with_a_checkpoint(half, folder):
    dist.init_process_group()
    model = new_model().to("tpu")
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    data = list(own_batches())
    if half == "second":
        load(model, optimizer, folder)
    for batch in data[: STEPS // 2] if half == "first" else data[STEPS // 2 :]:
        loss_of(model, on_device(batch), dist.get_world_size()).backward()
        optimizer.step()
        optimizer.zero_grad()
    if half == "first":
        weights, moments = get_state_dict(model, optimizer)
        checkpoint.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    else:
        assert_trained_as_alone(model, momentum=0.9)


class WideningClient:
    """jaxlib cannot run some products of bfloat16 with a float32 result, so this converts first.

    The device does the same by itself, but only for the platform "cpu".
    """

    def __init__(self, client):
        self.client = client

    def compile_and_load(self, stablehlo, *arguments):
        return self.client.compile_and_load(NARROW_PRODUCT.sub(self.widen, stablehlo), *arguments)

    @staticmethod
    def widen(product):
        name, left, right, attributes, left_shape, right_shape = product.groups()
        lines = [
            f'%{side}{name} = "stablehlo.convert"({value}) : ({shape}bf16>) -> {shape}f32>'
            for side, value, shape in (("left", left, left_shape), ("right", right, right_shape))
        ]
        call = f'%{name} = "stablehlo.dot_general"(%left{name}, %right{name}) {attributes}'
        return "\n".join([*lines, f"{call} : ({left_shape}f32>, {right_shape}f32>)"])


def run(plugin, train, variant, folder):
    """Each library starts the process group itself."""
    plugin.client = WideningClient(plugin.client)
    steps, explaining = [], ExitStack()

    def begin_next_step(optimizer, *_):
        if optimizer.param_groups[0]["params"][0].device.type == "tpu":
            explaining.close()
            steps.append((torch.tpu.metrics(), explaining.enter_context(torch.tpu.explain())))

    with explaining, register_optimizer_step_post_hook(begin_next_step):
        train(variant, folder)
    assert plugin.launches, "no collective has reached XLA"
    dist.destroy_process_group()
    (before, report), (after, _) = steps[-2:]
    names = "executions", "collectives", "host_meetings", "compilations"
    lines = [f"{name}: {after[name] - before[name]}" for name in names]
    entries = [entry for entry in report.entries if entry.kind in ("cut", "unfused")]
    lines += [f"{e.kind} x{e.count} at {e.place}: {e.detail}" for e in entries]
    print(*lines, sep="\n")
    # A run around the checkpoint is too short to warm up, and of four ranks only two pad.
    if train is not with_a_checkpoint:
        assert not any(entry.kind == "unfused" for entry in entries), lines


@pytest.fixture
def on_ranks(on_plugins, tmp_path):  # noqa: F811
    def train_on(count, train, variant):
        print(on_plugins(count, run, train, variant, tmp_path)[0].stdout)

    return train_on


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("library", [with_accelerate, with_trainer])
def test_accelerate_and_trainer_train_as_one_process_does(on_ranks, library, strategy):
    on_ranks(2, library, strategy)


def test_lightning_trains_as_one_process_does(on_ranks):
    on_ranks(2, with_lightning, "ddp")


def test_tensor_parallelism_of_transformers_trains_as_one_process_does(on_ranks, tmp_path):
    new_model().save_pretrained(tmp_path)
    on_ranks(2, with_tensor_parallelism, None)


def test_a_checkpoint_of_two_ranks_resumes_on_four(on_ranks):
    on_ranks(2, with_a_checkpoint, "first")
    on_ranks(4, with_a_checkpoint, "second")
