"""How often changing shapes compile. Each count starts in a new process with an empty cache."""

import json
from pathlib import Path

import pytest
import tpu_compiler
from workloads import CONFIGS

from support import QUICK_COMPILES, run_python


def slow_but_for(quick, names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != quick)) for name in names]


def in_new_process(call, **variables):
    code = f"""
        import json, sys
        sys.path += {[str(Path(__file__).parent), str(Path(__file__).parents[1])]}
        import workloads
        print(json.dumps(workloads.{call}))
    """
    variables |= {"XLA_FLAGS": QUICK_COMPILES, "TORCH_TPU_FALLBACK": "error"}
    return json.loads(run_python(code, **variables).stdout)


@pytest.mark.parametrize("style", slow_but_for("greedy", ["greedy", "sampling", "left-padded"]))
@pytest.mark.parametrize("model", slow_but_for("llama", CONFIGS))
def test_generation(model, style):
    short, long, more = counts = in_new_process(f"count_generation({model!r}, {style!r})")
    print(counts)
    allowance = 1 if style == "greedy" else 2
    assert short <= 25 * allowance and long <= 45 * allowance and more - long <= 25 * allowance


@pytest.mark.slow
@pytest.mark.parametrize("model", CONFIGS)
def test_training_with_a_new_length_at_every_step(model):
    count = in_new_process(f"count_training({model!r})")
    print(count)
    assert count <= 40


@pytest.mark.parametrize("how", slow_but_for("automatic", ["dynamic", "marked", "automatic"]))
def test_fifty_lengths_through_torch_compile(how):
    count = in_new_process(f"count_compiled({how!r})")
    print(count)
    assert count <= 12


@pytest.mark.slow
def test_fixed_shapes_get_the_programs_that_they_would_without_buckets(tmp_path):
    runs = [
        in_new_process(f"programs_of_epochs({str(tmp_path / word)!r})", TORCH_TPU_BUCKETS=word)
        for word in ("on", "off")
    ]
    assert runs[0] == runs[1]
    full_batches, last_batch, later_epochs = runs[0]
    assert 0 < len(last_batch) <= len(full_batches) and not later_epochs


@pytest.mark.needs_libtpu
def test_padded_generation_and_training_compile_for_a_tpu(tmp_path):
    programs = in_new_process(f"save_padded_programs({str(tmp_path)!r})")
    assert len(programs) >= 3
    assert tpu_compiler.compile_for("v6e", programs) == [None] * len(programs)
