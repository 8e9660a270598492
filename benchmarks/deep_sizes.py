"""The sizes of the deep Llama, which PyTorch and JAX share."""

from dataclasses import dataclass

PROMPT_LENGTH, NEW_TOKENS = 16, 32


@dataclass
class Size:
    vocabulary: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    tokens: int = 64
    # The sequences in a training step.
    batch: int = 1


SIZES = {
    # With next to no arithmetic, PyTorch's CPU shows what Python, the dispatcher and autograd cost.
    "empty": Size(8, 8, 8, 4, 2, tokens=2),
    "thin": Size(256, 32, 64, 4, 2),
    # For two ranks, at which neither the arithmetic nor the communication is negligible.
    "small": Size(2048, 256, 768, 4, 2, batch=4),
    # For programs that are only compiled. The layers are those of Llama 3 8B.
    "large": Size(32000, 4096, 14336, 32, 8, tokens=1024, batch=2),
    # For a mesh of eight devices.
    "medium": Size(4096, 512, 1408, 8, 4, batch=8),
    # The widths of SmolLM2-135M.
    "real": Size(49152, 576, 1536, 9, 3),
}


def parse(workload: str) -> tuple[str, int, Size]:
    """Takes a name such as "train-80-thin", and returns the job, its depth and its size."""
    job, layers, size = workload.split("-")
    return job, int(layers), SIZES[size]
