"""How often changing shapes compile. `pytest -rP` prints the counts."""

import pytest
import tpu_compiler
import workloads

from forking import fork
from support import suite_variables

# These are the counts of docs/shapes.md: after 32 tokens, after 256, and for 20 more prompts.
GENERATION_LIMITS = {"llama": (8, 12, 11), "qwen3": (8, 12, 11), "gpt2": (12, 16, 14)}
LEFT_PADDED_LIMITS = (14, 18, 20)


def in_new_process(workload, *arguments, **variables):
    """A new process has seen no shapes. A program from the disk cache counts as compiled."""
    return fork(workload, *arguments, **suite_variables() | variables).value


@pytest.mark.parametrize("model", workloads.MODELS)
@pytest.mark.parametrize("style", ["greedy", "sampling", "left-padded"])
def test_generation(model, style):
    short, long, total = in_new_process(workloads.count_generation, model, style)
    counts = short, long, total - long
    print(counts)
    limits = LEFT_PADDED_LIMITS if style == "left-padded" else GENERATION_LIMITS[model]
    assert all(count <= limit for count, limit in zip(counts, limits, strict=True))


@pytest.mark.parametrize("model", workloads.MODELS)
def test_training_with_a_new_length_at_every_step(model):
    count = in_new_process(workloads.count_training, model)
    print(count)
    assert count <= 14


@pytest.mark.parametrize(("how", "limit"), [("dynamic", 4), ("marked", 4), ("automatic", 5)])
def test_fifty_lengths_through_torch_compile(how, limit):
    count = in_new_process(workloads.count_compiled, how)
    print(count)
    assert count <= limit


def test_fixed_shapes_get_the_programs_that_they_would_without_buckets(tmp_path):
    runs = [
        in_new_process(workloads.programs_of_epochs, tmp_path / word, TORCH_TPU_BUCKETS=word)
        for word in ("on", "off")
    ]
    assert runs[0] == runs[1]
    full_batches, last_batch, later_epochs = runs[0]
    assert 0 < len(last_batch) <= len(full_batches) and not later_epochs


@pytest.mark.needs_libtpu
def test_padded_generation_and_training_compile_for_a_tpu(tmp_path):
    programs = in_new_process(workloads.save_padded_programs, str(tmp_path))
    assert len(programs) >= 3
    assert tpu_compiler.compile_for("v6e", programs) == [None] * len(programs)
