"""Fine-tunes a Qwen with LoRA, and chats with it. `--steps 0` only chats.

The small size has RANDOM weights, so its answers are nonsense. `--size real` is pretrained.
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from common import language
from common.decoder import Decoder
from common.job import Job, new_parser
from common.pretrained import load_weights, open_model

# The pretrained model without and with --experts.
MODELS = {False: "Qwen/Qwen3-0.6B", True: "Qwen/Qwen3-30B-A3B"}
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
SMALL_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SMALL_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Lora(nn.Module):
    """A frozen linear layer, plus a correction of low rank that starts at zero."""

    def __init__(self, base: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def add_lora(model: Decoder, device: torch.device) -> None:
    model.requires_grad_(False)
    for layer in model.layers:
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(layer.self_attn, name, Lora(getattr(layer.self_attn, name)).to(device))


def write_random_model(folder: str, has_experts: bool) -> str:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SMALL_TOKENIZER)
    kind, sizes = ("qwen3_moe", SMALL | SMALL_EXPERTS) if has_experts else ("qwen3", SMALL)
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), initializer_range=0.1, **sizes)
    for part in (AutoModelForCausalLM.from_config(config), tokenizer):
        part.save_pretrained(folder)
    return folder


def questions(job: Job) -> Iterator[str]:
    if not job.options.interactive:
        for question in job.options.prompt or ["What is a tensor?", "Say that in fewer words."]:
            job.print(f"> {question}")
            yield question
    elif job.ranks > 1:
        sys.exit("--interactive needs a single process")
    else:
        yield from filter(None, map(str.strip, sys.stdin))


def chat(job: Job, model: Decoder, tokenizer: Any) -> list[str]:
    if not tokenizer.chat_template:
        sys.exit("this model has no chat template. llama.py continues plain prompts")
    turns = []
    for question in questions(job):
        turns.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, enable_thinking=False, return_dict=False
        )
        (answer,) = language.generate(job, model, tokenizer, [prompt])
        turns.append({"role": "assistant", "content": answer})
    return [turn["content"] for turn in turns[1::2]]


def main(arguments: Sequence[str] | None = None) -> tuple[Job, list[str]]:
    parser = new_parser(__doc__, steps=20, batch_size=2)
    language.add_arguments(parser)
    parser.add_argument(
        "--experts", action="store_true", help="the variant whose ranks divide its experts"
    )
    parser.add_argument(
        "--interactive", action="store_true", help="read questions from standard input"
    )
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as scratch:
        name = options.model or MODELS[options.experts]
        if not options.model and options.size == "small":
            # Once `Job` has made the process group, transformers would save on rank 0 only.
            name = write_random_model(scratch, options.experts)
        job = Job(parser, arguments)
        if name == scratch:
            job.print("This model's weights are random.")
        model, tokenizer, folder = open_model(name)
        load_weights(model.to(job.dtype), folder, job.device)

    if options.steps > 0 or options.checkpoint:
        add_lora(model, job.device)
        # DDP must not broadcast rank 0's weights, because each rank has its own experts. The LoRA
        # weights are equal already, since the ranks share a seed.
        language.fine_tune(job, model, job.prepare(model, init_sync=False), tokenizer, 1e-3)
    else:
        job.prepare(model, replicate=False)
    answers = chat(job, model, tokenizer)
    job.finish()
    return job, answers


if __name__ == "__main__":
    main()
