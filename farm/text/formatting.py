"""Numbers and tables for people to read."""

import sys
from collections.abc import Sequence


def plain(text: str) -> str:
    """Text that cannot steer a terminal: it may come from a compiler, a candidate or another's store."""
    return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_few(names: Sequence[str], most: int = 8, separator: str = "; ") -> str:
    distinct = list(dict.fromkeys(names))
    return separator.join(distinct[:most] + ["..."] * (len(distinct) > most))


def size_text(nbytes: int) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 10 * 1024:
            return f"{nbytes} {unit}"
        nbytes //= 1024
    return f"{nbytes} PiB"


def time_text(time_ms: float | None) -> str:
    if time_ms is None:
        return "-"
    for unit, size_ms in (("s", 1e3), ("ms", 1.0), ("us", 1e-3)):
        if time_ms >= size_ms:
            return f"{time_ms / size_ms:.4g} {unit}"
    return f"{time_ms * 1e6:.4g} ns"


def duration_text(seconds: float) -> str:
    for unit, size_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size_s:
            return f"{seconds / size_s:,.{int(size_s > 60)}f} {unit}"
    return f"{seconds:.0f} s"


def loss_text(loss: float | None, held_out: int) -> str:
    """Of a tree that serves a range."""
    if loss is None:
        return "too few shapes were measured to tell the loss against tuning each shape"
    return f"expected loss against tuning each shape {loss:.1%}, from {counted(held_out, 'held-out shape')}"


def gist(error: str) -> str:
    """The one line of a failure's message that says most."""
    lines = error.strip().splitlines() or [""]
    return next((line for line in lines if "error" in line or "undefined" in line), lines[0]).strip()[:500]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Fitted to a terminal by Rich. A pipe or a file gets one whole line for each row."""
    if not sys.stdout.isatty():
        print(table(header, rows))
        return
    from rich.console import Console
    from rich.table import Column, Table

    fitted = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        fitted.add_row(*map(plain, row))
    Console(markup=False, emoji=False, highlight=False).print(fitted)
