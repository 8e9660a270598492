"""Compiles training steps for a v6e, ours and JAX's, and compares the compiler's own estimates."""

import argparse
import sys
import tempfile
from pathlib import Path

import jax
import jax_workloads
import report
import torch
import torch_backends
from workloads import WORKLOADS, Training

from torch_tpu import _C

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tpu_compiler

# Maps PyTorch's names of precisions to JAX's. "highest" takes several times as long to compile.
PRECISIONS = {"highest": "highest", "medium": "default"}


def costs_in(folder: Path, held_bytes: int) -> list[float]:
    """Returns the FLOPs, the bytes accessed and the peak memory of the programs in a folder.

    `held_bytes` is the memory that stays in use even if a program does not read it.
    """
    programs = tpu_compiler.analyze_for("v6e", sorted(folder.iterdir()))
    if errors := [program for program in programs if isinstance(program, str)]:
        sys.exit(errors[0])
    peaks = (
        max(p["argument bytes"], held_bytes)
        + p["output bytes"]
        - p["aliased bytes"]
        + p["temporary bytes"]
        for p in programs
    )
    return [*(sum(p[name] for p in programs) for name in ("flops", "bytes accessed")), max(peaks)]


def our_costs(training: Training, folder: Path) -> list[float]:
    step = torch_backends.Ours("eager").train(training)
    # The first step also makes the optimizer's state.
    step(0)
    _C.forget_executables()
    _C.save_programs_in(str(folder))
    step(1)
    _C.save_programs_in(None)
    # The gradients are gone when the next step starts.
    model, _ = training.draw()
    gradient_bytes = sum(weight.nbytes for weight in model.parameters())
    return costs_in(folder, torch.tpu.memory_allocated() - gradient_bytes)


def jax_costs(name: str, training: Training, folder: Path) -> list[float]:
    model, batches = training.draw()
    weights = jax_workloads.weights_of(model)
    state = jax_workloads.TRAININGS[name][2].init(weights)
    batch = map(jax_workloads.to_jax, batches[0])
    traced = jax_workloads.training_step(name).trace(weights, state, *batch)
    (folder / "step.mlir").write_text(traced.lower(lowering_platforms=("tpu",)).as_text())
    return costs_in(folder, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["gpt", "resnet"])
    parser.add_argument("--precision", choices=PRECISIONS, default="medium")
    options = parser.parse_args()
    torch.set_float32_matmul_precision(options.precision)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", PRECISIONS[options.precision])

    rows = []
    for name in options.workloads:
        training = WORKLOADS[name]
        assert isinstance(training, Training), f"{name} is no training step"
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            pairs = zip(
                our_costs(training, Path(ours)),
                jax_costs(name, training, Path(theirs)),
                strict=True,
            )
        cells = (f"{a / 1e6:,.0f} / {b / 1e6:,.0f} = {a / b:.2f}" for a, b in pairs)
        rows.append([f"`{name}`", *cells])
    print(report.table(["Ours / JAX", "MFLOP", "MB accessed", "Peak MB"], rows))


if __name__ == "__main__":
    main()
