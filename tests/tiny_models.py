"""Language models from transformers, with tiny sizes and random weights."""

from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
# GPT-2 has none of these settings.
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}


def tiny_decoder(kind="llama", **changes):
    """`kind` is a model type of transformers, and `changes` go into its configuration."""
    sizes = SIZES if kind == "gpt2" else SIZES | LLAMA_LIKE
    config = AutoConfig.for_model(kind, **sizes | changes)
    return AutoModelForCausalLM.from_config(config).eval()
