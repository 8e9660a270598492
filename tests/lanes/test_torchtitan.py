"""torchtitan's own trainer on its debug models. `make test-attention` installs the package.

The trainer keeps its defaults, which include FSDP2, bfloat16 and selective checkpointing. Its
batches are smaller. Each run is compared with the same weights in float32, under dense attention
on the CPU. With pytest's -rP, each test prints both series of losses.
"""

import json
import random
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from strategies import whole
from tokenizers import Tokenizer, models, pre_tokenizers

from forking import fork_ranks
from support import new_programs

pytestmark = pytest.mark.whole_lane

STEPS, ROWS, LENGTH = 5, 1, 320
WORDS = [f"w{number}" for number in range(100)]
# One rounding to bfloat16 is off by up to this much.
ROUNDING = 2**-8


def write_assets(folder):
    """Writes a tokenizer, and documents of many lengths in which a word follows from the last."""
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))

    generator = random.Random(0)
    (folder / "text").mkdir()
    with (folder / "text" / "train.jsonl").open("w") as file:
        for _ in range(200):
            start, length = generator.randrange(100), generator.randint(3, 200)
            words = (WORDS[(start + 7 * i) % len(WORDS)] for i in range(length))
            print(json.dumps({"text": " ".join(words)}), file=file)


def new_config(family, backend, folder):
    package = import_module(f"torchtitan.models.{family}")
    recipes = import_module(f"torchtitan.models.{family}.config_registry")
    config = getattr(recipes, f"{family}_debugmodel")()
    if backend != "default":
        config.model_spec = package.model_registry("debugmodel", attn_backend=backend)
    config.hf_assets_path = str(folder)
    config.dump_folder = str(folder / "outputs")
    config.dataloader.dataset_path = str(folder / "text")
    config.training.steps = STEPS
    config.training.local_batch_size = ROWS
    config.training.seq_len = LENGTH
    config.debug.seed = 0
    # The default, "spmd_types", needs the FSDP2 of a later PyTorch.
    config.parallelism.spmd_backend = "partial_dtensor"
    return config


class DenseAttention(torch.nn.Module):
    def forward(self, *operands, attention_masks, **options):
        operands = [x.transpose(1, 2) for x in operands]
        out = F.scaled_dot_product_attention(*operands, attention_masks, **options)
        return out.transpose(1, 2)


def dense_mask(positions):
    documents = (positions == 0).cumsum(1)
    return (documents[:, None, :, None] == documents[:, None, None, :]).tril()


def batches_of_all_ranks(trainer, ranks):
    options = {"tokenizer": trainer.tokenizer, "seq_len": LENGTH, "local_batch_size": ROWS}
    build = trainer.config.dataloader.build
    loaders = [build(dp_world_size=ranks, dp_rank=rank, **options) for rank in range(ranks)]
    for _, *parts in zip(range(STEPS), *loaders, strict=False):
        rows = [(inputs["input"], inputs["positions"], labels) for inputs, labels in parts]
        yield map(torch.cat, zip(*rows, strict=True))


def train_densely(trainer, config, weights, ranks):
    """Returns each step's loss and norm of the gradients."""
    config.model_spec.model.update_from_config(config=config)
    model = config.model_spec.model.build()
    model.init_weights(buffer_device=torch.device("cpu"))
    model.load_state_dict(weights)
    for layer in model.layers.values():
        layer.attention.inner_attention = DenseAttention()
    optimizers = config.optimizer.build(model_parts=[model])
    schedulers = config.lr_scheduler.build(optimizers=optimizers, training_steps=STEPS)

    history = []
    for tokens, positions, labels in batches_of_all_ranks(trainer, ranks):
        optimizers.zero_grad()
        logits = model(tokens, positions, dense_mask(positions))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.training.max_norm)
        optimizers.step()
        schedulers.step()
        history.append((loss.item(), norm.item()))
    return history


def train(family, backend, folder):
    # torchtitan knows this function by its name in later releases of PyTorch.
    dist.set_timeout = dist.distributed_c10d._set_pg_timeout
    trainer = new_config(family, backend, folder).build()
    (model,), ranks = trainer.model_parts, dist.get_world_size()
    for weight in model.parameters():
        assert weight.device.type == "tpu"
        assert weight.to_local().numel() * ranks == weight.numel()
    weights = whole(model.state_dict())

    history, programs = [], []

    def log(step, loss, greatest_loss, norm, **_):
        history.append((loss, norm))
        programs.append(new_programs())

    trainer.metrics_processor.log = log
    trainer.train()
    trainer.close()
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if is_first:
        expected = train_densely(trainer, new_config(family, backend, folder), weights, ranks)
        return history, expected, programs
    return None


@pytest.mark.parametrize(
    ("family", "backend", "ranks"),
    [
        ("qwen3", "default", 1),
        ("qwen3", "default", 2),
        ("llama3", "default", 1),
        ("llama3", "default", 2),
        ("qwen3", "varlen", 1),
        ("llama3", "varlen", 2),
    ],
)
def test_it_trains_as_under_dense_attention(family, backend, ranks, tmp_path):
    write_assets(tmp_path)
    # These steps compute enough to gain from the optimizations that the suite turns off.
    variables = {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "hub", "XLA_FLAGS": ""}
    first, *_ = fork_ranks(ranks, train, family, backend, tmp_path, **variables)
    history, expected, programs = first.value
    for step in zip(history, expected, programs, strict=True):
        print("loss and norm: {}, on the CPU: {}, programs: {}".format(*step))

    losses, norms = torch.tensor(history).T
    expected_losses, expected_norms = torch.tensor(expected).T
    torch.testing.assert_close(losses, expected_losses, rtol=ROUNDING, atol=0)
    torch.testing.assert_close(norms, expected_norms, rtol=4 * ROUNDING, atol=0)
    assert losses[-1] < 0.9 * losses[0]
    # A block mask has one shape, whereas the number of offsets may enter a new bucket.
    if backend == "default":
        assert programs[-1] == programs[1]
