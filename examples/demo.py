"""Fine-tunes a language model on ragged batches and generates from it, on "tpu" and on the CPU."""

import argparse
import copy
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import torch_tpu  # noqa: F401
from common.job import at_least
from common.text import read_text

DEVICES = ("tpu", "cpu")
PROMPT_TOKENS = 8
# The first steps include compilation, so they do not count towards the speed.
WARMUP_STEPS = 2
# The allowed relative difference from the CPU's float32 loss. bfloat16 has two or three digits.
TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-3}
NO_LABEL = -100


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    generation_seconds: list[float] = field(default_factory=list)


def draw_batch(ids: torch.Tensor, size: int, longest: int) -> torch.Tensor:
    """Returns random passages of `longest // 2` to `longest` tokens, padded with NO_LABEL."""
    lengths = torch.randint(max(longest // 2, 2), longest + 1, [size]).tolist()
    starts = torch.randint(len(ids) - longest + 1, [size]).tolist()
    rows = [ids[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    return pad_sequence(rows, batch_first=True, padding_value=NO_LABEL)


def fine_tune(model: PreTrainedModel, batches: list[torch.Tensor], dtype: str, run: Run) -> None:
    # Dropout stays off, because each device draws its own random numbers.
    model.eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    progress = tqdm(batches, desc=f"fine-tuning on {model.device.type}", unit="step")
    for batch in progress:
        start = time.perf_counter()
        labels = batch.to(model.device)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(labels.clamp(min=0), attention_mask=labels != NO_LABEL, labels=labels).loss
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


def print_table(runs: list[Run], batches: list[torch.Tensor], dtype: str, new_tokens: int) -> None:
    def row(label: str, cells: list[str]) -> None:
        print(f"{label:<36}" + "".join(f"{cell:>10}" for cell in cells))

    def training_speed(run: Run) -> float:
        seconds = run.step_seconds[WARMUP_STEPS:] or run.step_seconds
        tokens = sum(int((batch != NO_LABEL).sum()) for batch in batches[-len(seconds) :])
        return tokens / sum(seconds)

    row("", list(DEVICES))
    row("fine-tuned in", [dtype, "float32"])
    for step, batch in enumerate(batches):
        row(
            f"loss at step {step + 1}, {batch.shape[1]} tokens long",
            [f"{run.losses[step]:.5f}" for run in runs],
        )
    row("training, tokens/s", [f"{training_speed(run):.0f}" for run in runs])
    for index, label in enumerate(["first generation, tokens/s", "next generation, tokens/s"]):
        row(label, [f"{new_tokens / run.generation_seconds[index]:.1f}" for run in runs])


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    license_file = Path(__file__).parents[1] / "LICENSE"
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=license_file, help="a file to learn from")
    parser.add_argument("--steps", type=at_least(1), default=8, help="of fine-tuning")
    parser.add_argument("--batch-size", type=at_least(1), default=2, help="passages per step")
    parser.add_argument("--length", type=at_least(2), default=64, help="a passage's most tokens")
    parser.add_argument(
        "--dtype", choices=TOLERANCES, default="bfloat16", help="of fine-tuning on tpu"
    )
    parser.add_argument("--new-tokens", type=at_least(1), default=20, help="to generate")
    return parser.parse_args(words)


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(words)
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
    torch.manual_seed(0)
    batches = [
        draw_batch(ids, arguments.batch_size, arguments.length) for _ in range(arguments.steps)
    ]
    prompt = batches[0][0, :PROMPT_TOKENS]

    print(f"{arguments.model} on {torch.tpu.get_device_name()}")
    tpu, cpu = runs = [Run(), Run()]
    learner = copy.deepcopy(model).to("tpu")
    fine_tune(learner, batches, arguments.dtype, tpu)
    # The CPU trains in float32: without bfloat16 instructions, a step would take a minute.
    fine_tune(model, batches, "float32", cpu)
    # Rounding has made the two trained models differ, so both devices generate from the same one.
    for device, run in zip(DEVICES, runs, strict=True):
        generate(learner.to(device), prompt[prompt != NO_LABEL], arguments.new_tokens, run)

    print_table(runs, batches, arguments.dtype, arguments.new_tokens)
    for device, run in zip(DEVICES, runs, strict=True):
        print(f"text on {device}: {tokenizer.decode(run.tokens)!r}")
    metrics = torch.tpu.metrics()
    print(f"peak memory on tpu: {torch.tpu.max_memory_reserved() / 2**30:.2f} GiB")
    print(f"compilations: {metrics['compilations']} in {metrics['compile_seconds']:.0f} s")
    print(f"fallbacks: {metrics['cpu_fallbacks'] or 'none'}")

    pairs = zip(tpu.losses, cpu.losses, strict=True)
    losses_agree = all(math.isclose(a, b, rel_tol=TOLERANCES[arguments.dtype]) for a, b in pairs)
    if not losses_agree or tpu.tokens != cpu.tokens:
        sys.exit("The devices disagree.")
    print("The losses agree and the tokens are equal.")


if __name__ == "__main__":
    main()
