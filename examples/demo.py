"""Fine-tunes a pretrained language model and generates from it, on "tpu" and on the CPU."""

import argparse
import copy
import math
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import torch_tpu  # noqa: F401
from common.job import at_least
from common.text import read_text

DEVICES = ("tpu", "cpu")
PROMPT_TOKENS = 8
# The first steps compile, so speeds leave them out.
WARMUP_STEPS = 2


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    generation_seconds: list[float] = field(default_factory=list)


def fine_tune(model: PreTrainedModel, batches: torch.Tensor, run: Run) -> None:
    # Dropout stays off, because each device draws its own random numbers.
    model.eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    progress = tqdm(batches, desc=f"fine-tuning on {model.device.type}", unit="step")
    for batch in progress:
        start = time.perf_counter()
        ids = batch.to(model.device)
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        run.losses.append(loss.item())
        run.step_seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=run.losses[-1])


def generate(model: PreTrainedModel, prompt: torch.Tensor, count: int, run: Run) -> None:
    ids = prompt[None].to(model.device)
    # The second round shows the speed once everything is compiled.
    for _ in tqdm(range(2), desc=f"generating on {model.device.type}", unit="round"):
        start = time.perf_counter()
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
        )
        run.tokens = output[0].tolist()
        run.generation_seconds.append(time.perf_counter() - start)


def print_table(runs: list[Run], tokens_per_step: int, new_tokens: int) -> None:
    def row(label: str, cells: list[str]) -> None:
        print(f"{label:<32}" + "".join(f"{cell:>10}" for cell in cells))

    def training_speed(run: Run) -> float:
        seconds = run.step_seconds[WARMUP_STEPS:] or run.step_seconds
        return tokens_per_step * len(seconds) / sum(seconds)

    row("", list(DEVICES))
    for step in range(len(runs[0].losses)):
        row(f"loss at step {step + 1}", [f"{run.losses[step]:.5f}" for run in runs])
    row("training, tokens/s", [f"{training_speed(run):.0f}" for run in runs])
    for index, label in enumerate(["first generation, tokens/s", "next generation, tokens/s"]):
        row(label, [f"{new_tokens / run.generation_seconds[index]:.1f}" for run in runs])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    license_file = Path(__file__).parents[1] / "LICENSE"
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=license_file, help="a file to learn from")
    parser.add_argument("--steps", type=at_least(1), default=8, help="of fine-tuning")
    parser.add_argument("--batch-size", type=at_least(1), default=2, help="passages per step")
    parser.add_argument("--length", type=at_least(1), default=64, help="tokens per passage")
    parser.add_argument("--new-tokens", type=at_least(1), default=20, help="to generate")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    text = " ".join(read_text(arguments.text).split())
    transformers.logging.set_verbosity_error()
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load --model {arguments.model}: {error}")

    ids = torch.tensor(tokenizer(text).input_ids)
    if len(ids) < arguments.length:
        sys.exit(f"--text has {len(ids)} tokens, fewer than --length {arguments.length}")
    passages = ids.unfold(0, arguments.length, 1)
    torch.manual_seed(0)
    batches = passages[torch.randint(len(passages), (arguments.steps, arguments.batch_size))]

    print(f"{arguments.model} on {torch.tpu.get_device_name()}")
    tpu, cpu = runs = [Run(), Run()]
    for device, run in zip(DEVICES, runs, strict=True):
        learner = copy.deepcopy(model).to(device)
        fine_tune(learner, batches, run)
        generate(learner, batches[0, 0, :PROMPT_TOKENS], arguments.new_tokens, run)

    print_table(runs, batches[0].numel(), arguments.new_tokens)
    for device, run in zip(DEVICES, runs, strict=True):
        print(f"text on {device}: {tokenizer.decode(run.tokens)!r}")
    metrics = torch.tpu.metrics()
    print(f"peak memory on tpu: {torch.tpu.max_memory_reserved() / 2**30:.2f} GiB")
    print(f"compilations: {metrics['compilations']} in {metrics['compile_seconds']:.0f} s")
    print(f"fallbacks: {metrics['cpu_fallbacks'] or 'none'}")

    pairs = zip(tpu.losses, cpu.losses, strict=True)
    if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in pairs) or tpu.tokens != cpu.tokens:
        sys.exit("The devices disagree.")
    print("The losses agree and the tokens are equal.")


if __name__ == "__main__":
    main()
