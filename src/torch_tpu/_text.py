"""Formats the sizes, times and tables in reports."""

from collections.abc import Mapping, Sequence


def size(count: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(count) >= 1 << shift:
            return f"{count / (1 << shift):,.2f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    # Three digits would round anything above these limits up to 1e+03.
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def mesh_shape(axes: Mapping[str, int]) -> str:
    """Returns the form that TORCH_TPU_MESH takes."""
    return ",".join(f"{name}={count}" for name, count in axes.items())


def printable(text: str) -> str:
    """Escapes control characters, so that a file's name cannot break a line or a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    """Returns the lines of a table, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        indent + "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip()
        for first, *others in rows
    ]
