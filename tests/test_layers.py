"""The folders of csrc include one another in the order that the architecture page gives."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_folder_includes_only_the_folders_above_it():
    page = (ROOT / "docs" / "architecture.md").read_text()
    order = re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)
    assert sorted(order) == sorted(folder.name for folder in (ROOT / "csrc").iterdir())

    upward = [
        (str(path.relative_to(ROOT)), included)
        for rank, folder in enumerate(order)
        for path in (ROOT / "csrc" / folder).rglob("*.*")
        for included in re.findall(r'#include "(\w+)/', path.read_text())
        if included not in order[: rank + 1]
    ]
    assert upward == []
