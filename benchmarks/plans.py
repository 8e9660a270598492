"""Plans a training step of Llama and Qwen models for each chip, and prints a table."""

import argparse

import torch
from report import table
from transformers import AutoModelForCausalLM, LlamaConfig, PretrainedConfig, Qwen2Config

import torch_tpu  # noqa: F401

CHIPS = ("v5e", "v6e", "v5p", "tpu7x")
TOKENS = 2048
FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
MODELS = {
    "Llama 3.2 1B": (LlamaConfig, 128256, 2048, 8192, 16, 32, 8, True),
    "Llama 3.2 3B": (LlamaConfig, 128256, 3072, 8192, 28, 24, 8, True),
    "Llama 3.1 8B": (LlamaConfig, 128256, 4096, 14336, 32, 32, 8, False),
    "Qwen2.5 0.5B": (Qwen2Config, 151936, 896, 4864, 24, 14, 2, True),
    "Qwen2.5 1.5B": (Qwen2Config, 151936, 1536, 8960, 28, 12, 2, True),
    "Qwen2.5 7B": (Qwen2Config, 152064, 3584, 18944, 28, 28, 4, False),
}


def train_step(config: PretrainedConfig) -> int:
    """Returns the number of parameters."""
    with torch.device("tpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(config.vocab_size, (1, TOKENS)).to("tpu")
    model(ids, attention_mask=torch.ones_like(ids), labels=ids).loss.backward()
    optimizer.step()
    return model.num_parameters()


def row(name: str, chips: list[str]) -> list[str]:
    kind, *sizes = MODELS[name]
    cells = []
    for chip in chips:
        with torch.tpu.plan(chip) as plan:
            parameters = train_step(kind(**dict(zip(FIELDS, sizes, strict=True))))
        assert not plan.made_up_reads and not plan.fallbacks, plan
        outcome = f"{plan.min_seconds * 1e3:.0f} ms" if plan.fits else "does not fit"
        cells.append(f"{plan.peak_bytes / 2**30:.1f} GiB, {outcome}")
    return [
        name,
        f"{parameters / 1e9:.2f}",
        f"{plan.flops / (6 * parameters * TOKENS):.2f}",
        *cells,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    options = parser.parse_args()
    headings = [
        "Model",
        "Parameters, billions",
        "FLOPs / (6 x parameters x tokens)",
        *options.chips,
    ]
    print(table(headings, [row(name, options.chips) for name in options.models]))


if __name__ == "__main__":
    main()
