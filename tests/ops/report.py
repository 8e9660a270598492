"""Writes the page of operators from what a sweep recorded: report.py FOLDER PAGE."""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

DTYPES = {
    "float32": "f32",
    "bfloat16": "bf16",
    "float16": "f16",
    "float64": "f64",
    "int64": "i64",
    "int32": "i32",
    "uint8": "u8",
    "bool": "bool",
    "complex64": "c64",
}
OP_CHECKS = [
    *DTYPES,
    "gradient",
    "out",
    "in_place",
    "noncontiguous",
    "strides",
    "errors",
    "compiled",
]
GROUPS = {
    **{f"`op_db`, {check.replace('_', ' ')}": [check] for check in OP_CHECKS},
    "`module_db`, train and eval": ["train", "eval"],
    "`module_db`, compiled": ["compiled_module"],
    "`optim_db`, every form": ["default", "loop", "foreach", "fused"],
}
ON_DEVICE = ("passes", "wider", "op by op", "graph break")
CHIPS = ("v6e", "v5e", "v5p", "tpu7x")

INTRODUCTION = """\
# Operators

`make test-ops` writes this page, and `make test-tpu-compile` adds what compiles for a TPU.

The sweep runs the test databases of PyTorch 2.13 on XLA's CPU plugin, with fallbacks forbidden,
and compares with PyTorch's CPU. Nothing here was executed on a TPU.

- **Samples.** float32, errors, modules, optimizers and compiled checks run every sample, but for
  16 of an op and 8 of a module with a graph break. Other dtypes and gradients run up to 16 seeded
  samples of an entry, and the other checks 4.
- **Settings.** Shapes are exact. LLVM's optimizations and XLA's fusion emitters are off, which
  saves most of the time. The slice in `make test` runs with the defaults.
- **Tolerance.** That of `torch.testing`, or the widest that the database gives the entry. An
  element may instead agree with the CPU's result in double precision.
- **Random samples** are compared by shape and dtype. `tests/ops/test_random.py` tests their
  distributions.
- **Exceptions** are listed with their reasons in `tests/ops/exceptions.toml`.

## Totals

"Wider" entries pass with a tolerance from that file. "Op by op" ones are right under
`torch.compile`, but warn that they are not one program, and "graph break" ones are right but not
traced whole by Dynamo. "Not run" means that the CPU answers none of the samples, as with CUDA's
jiterator.
"""
NOT_COMPILED = """\
**libtpu has compiled none of them.** It has compiled the programs of commit a830a9b: all 12,360 for
v6e, and a seeded sample of 100 for each of v5e, v5p and tpu7x."""
OUTCOMES = [*ON_DEVICE, "fallback", "fails", "unsupported", "no samples"]
HEADINGS = ["Pass", "Wider", "Op by op", "Graph break", "Fallback", "Differ", "Refused", "Not run"]


def total_row(label, outcomes):
    counts = Counter("fails" if outcome == "unexpected" else outcome for outcome in outcomes)
    cells = [counts[o] for o in OUTCOMES]
    share = f"{sum(counts[o] for o in ON_DEVICE) / len(outcomes):.1%}"
    return [label, len(outcomes), *cells, share]


def how_it_runs(checks):
    record = checks.get("float32", next(iter(checks.values())))
    if record["outcome"] in ON_DEVICE:
        return "decomposed" if record.get("decomposed") else "native"
    return {"no samples": "not run", "fails": "differs"}.get(record["outcome"], record["outcome"])


def read_errors(path, programs):
    errors = json.loads(path.read_text()) if path.exists() else {}
    return {program: error for program, error in errors.items() if program in programs}


def compiles(folder, errors):
    programs = [path.stem for path in folder.glob("*.mlir")]
    results = [errors[program] for program in programs if program in errors]
    if any(results):
        return "no"
    if len(results) < len(programs):
        return f"{len(results)} of {len(programs)}, the rest not tried"
    return "yes" if programs else ""


def entry_row(entry, checks):
    passed = {check for check, record in checks.items() if record["outcome"] in ON_DEVICE}
    dtypes = " ".join(short for dtype, short in DTYPES.items() if dtype in passed)
    gradient = "" if "gradient" not in checks else "yes" if "gradient" in passed else "no"
    return [f"`{entry}`", how_it_runs(checks), dtypes, gradient]


def line(cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def compile_table(errors):
    return [
        "A complete run gives libtpu all of them for v6e, and a seeded sample for each other chip.",
        "",
        "| Chip | Tried | Compile |",
        "|---|---|---|",
        *(line([chip, len(e), list(e.values()).count(None)]) for chip, e in errors.items()),
    ]


def main(folder, page):
    records = list(map(json.loads, (folder / "outcomes.jsonl").read_text().splitlines()))
    # A check that was run again counts once, by its latest outcome.
    records = {(record["entry"], record["check"]): record for record in records}.values()
    entries = defaultdict(dict)
    for record in records:
        if record["check"] in OP_CHECKS:
            entries[record["entry"]][record["check"]] = record
    programs = {path.stem for path in folder.glob("programs/*/*.mlir")}
    errors = {chip: read_errors(folder / f"{chip}.json", programs) for chip in CHIPS}

    columns = ["Check", "Entries", *HEADINGS, "On device"]
    lines = [INTRODUCTION, line(columns), "|---" * len(columns) + "|"]
    for label, checks in GROUPS.items():
        lines.append(
            line(total_row(label, [r["outcome"] for r in records if r["check"] in checks]))
        )
    lines += ["", "## Compiling for a TPU", ""]
    lines += [f"The eager checks make {len(programs):,} distinct programs."]
    has_compiled = any(errors.values())
    lines += compile_table(errors) if has_compiled else [NOT_COMPILED]

    lines += ["", "## Entries", ""]
    lines += ["A decomposed entry uses one of PyTorch's Python decompositions."]
    columns = ["Entry", "Runs", "Dtypes on the device", "Gradient"]
    if has_compiled:
        lines += ["The last column is empty for an entry that needs no program, such as a view."]
        columns.append("Compiles for v6e")
    lines += ["", line(columns), "|---" * len(columns) + "|"]
    for entry in sorted(entries, key=str.lower):
        row = entry_row(entry, entries[entry])
        if has_compiled:
            row.append(compiles(folder / "programs" / entry, errors["v6e"]))
        lines.append(line(row))
    page.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
