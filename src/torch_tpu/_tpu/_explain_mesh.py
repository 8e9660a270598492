"""The sections of `explain`'s report that tell how a mesh splits tensors, and what moves them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

import torch

from torch_tpu import _text
from torch_tpu._journal import Entry

# Entries of these kinds take none of the host's time.
KINDS = ("sharding", "resharding")
# A section lists this many entries, and has one more row for all the others.
RESHARDINGS_LISTED = 10
SHARDINGS_LISTED = 20


def sections(entries: list[Entry]) -> Iterator[str]:
    if reshardings := [entry for entry in entries if entry.kind == "resharding"]:
        yield from ["", "Tensors that moved between chips, costliest first"]
        yield from _resharding_rows(reshardings)
    if shardings := [entry for entry in entries if entry.kind == "sharding"]:
        yield from ["", "How large tensors are split, largest first"]
        yield from _sharding_rows(shardings)


def _tensor_bytes(detail: str) -> int:
    """A detail begins with the tensor's type, such as "float32[8, 512]"."""
    dtype, _, sizes = detail.partition("]")[0].partition("[")
    itemsize: int = getattr(torch, dtype).itemsize
    return itemsize * math.prod(map(int, re.findall(r"\d+", sizes)))


def _total_bytes(entry: Entry) -> int:
    return entry.count * _tensor_bytes(entry.detail)


def _tally(entries: list[Entry]) -> str:
    return f"{_text.size(sum(map(_total_bytes, entries)))}, x{sum(e.count for e in entries)}"


def _resharding_rows(entries: list[Entry]) -> Iterator[str]:
    entries = sorted(entries, key=lambda entry: (-_total_bytes(entry), entry.line, entry.detail))
    for entry in entries[:RESHARDINGS_LISTED]:
        yield f"    {_tally([entry])}: {_text.printable(entry.detail)}"
        yield f"        at {entry.place}"
    if others := entries[RESHARDINGS_LISTED:]:
        yield f"    {_tally(others)}: {len(others)} more, which are in `to_dict()`"


def _sharding_rows(entries: list[Entry]) -> Iterator[str]:
    """Tensors of one type and sharding share a row, which names the first of their lines."""
    alike = defaultdict(list)
    for entry in entries:
        alike[entry.detail].append(entry)
    details = sorted(alike, key=lambda detail: (-_tensor_bytes(detail), detail))
    for detail in details[:SHARDINGS_LISTED]:
        first = min(alike[detail], key=lambda entry: (entry.file, entry.line, entry.inside))
        yield f"    {detail}, at {first.place}"
    if others := details[SHARDINGS_LISTED:]:
        yield f"    {len(others)} more, which are in `to_dict()`"
