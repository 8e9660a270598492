"""Builds a static site from the docs, the executed notebooks and the docstrings."""

import base64
import inspect
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torch_tpu import pallas, xla_compat

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "build" / "site-pages"
PUBLIC = {"torch.tpu": torch.tpu, "torch_tpu.pallas": pallas, "torch_tpu.xla_compat": xla_compat}


def run_module(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def outputs_of(cell: dict[str, Any], picture: Path) -> Iterator[str]:
    printed = "".join(
        "".join(out["text"]) for out in cell["outputs"] if out.get("name") == "stdout"
    )
    if printed:
        yield f'```text title="Output"\n{printed.rstrip()}\n```'
    for output in cell["outputs"]:
        if image := output.get("data", {}).get("image/png"):
            picture.write_bytes(base64.b64decode(image.rpartition(",")[2]))
            yield f"![A plot]({picture.name})"


def write_notebook(source: Path) -> None:
    """marimo's own HTML would need a network to show."""
    page = PAGES / "notebooks" / f"{source.stem}.md"
    executed = page.with_suffix(".ipynb")
    run_module(
        "marimo", "export", "ipynb", "--include-outputs", "--sort=top-down", source, "-o", executed
    )
    blocks = []
    for number, cell in enumerate(json.loads(executed.read_text())["cells"]):
        text = "".join(cell["source"]).replace("  # noqa: F401", "")
        if cell["cell_type"] == "markdown":
            blocks.append(text)
        elif text != "import marimo as mo":
            blocks += [
                f"```python\n{text}\n```",
                *outputs_of(cell, page.with_name(f"{page.stem}_{number}.png")),
            ]
    page.write_text("\n\n".join(blocks).replace(f"{ROOT}/", "") + "\n")
    executed.unlink()


def api_reference() -> Iterator[str]:
    yield "# API"
    for module_name, module in PUBLIC.items():
        yield f"## {module_name}"
        for name in module.__all__:
            member = getattr(module, name)
            # Private modules are no part of a type's public name.
            signature = re.sub(
                r"(torch_tpu|collections|contextlib)[\w.]*\.", "", str(inspect.signature(member))
            )
            yield f"### {name}\n\n```python\n{module_name}.{name}{signature}\n```"
            yield inspect.getdoc(member) or ""


def main() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    for pattern in ("*.md", "docs/*.md", "docs/*.png", "docs/*.css", "examples/*.py"):
        for path in ROOT.glob(pattern):
            (copy := PAGES / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    (PAGES / "api.md").write_text("\n\n".join(api_reference()) + "\n")
    (PAGES / "notebooks").mkdir()
    for notebook in sorted(ROOT.glob("notebooks/*.py")):
        write_notebook(notebook)
    run_module("mkdocs", "build", "--strict", "--config-file", ROOT / "docs" / "mkdocs.yml")


if __name__ == "__main__":
    main()
