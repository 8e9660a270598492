"""Turns down a request that would fail in a batch, where it would stop the engine for everyone."""

from numbers import Integral
from typing import Any

# Scores that are divided by a temperature must stay finite, and `top_k` is stored in 32 bits.
RANGES = {"temperature": (1e-30, 1e30), "top_k": (-(2**31), 2**31 - 1)}


def check_request(request: Any, vocabulary: int) -> None:
    if not request.initial_tokens:
        raise ValueError("the prompt is empty")
    for token in request.initial_tokens:
        if not 0 <= token < vocabulary:
            raise ValueError(f"the prompt has token {token}, but the model has {vocabulary} tokens")
    if not isinstance(request.max_new_tokens, Integral | None):
        raise ValueError(f"max_new_tokens must be an integer, but is {request.max_new_tokens!r}")
    for name, value in request.logit_processor_kwargs.items():
        if name in RANGES and not RANGES[name][0] <= value <= RANGES[name][1]:
            raise ValueError(f"{name} must lie within {RANGES[name]}, but is {value}")
