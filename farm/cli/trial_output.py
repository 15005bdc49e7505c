"""What `farm trials` prints. Each form is written row by row, since a store may hold millions."""

import csv
import itertools
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farm.cli.output import title_of
from farm.results.trials import usage
from farm.text.configs import config_text
from farm.text.formatting import gist, plain, table, time_text

_BLOCK_ROWS = 1000


def print_json(rows: Iterable[Mapping[str, Any]]) -> None:
    opening = "[\n"
    for row in rows:
        sys.stdout.write(opening + json.dumps(row))
        opening = ",\n"
    print("[]" if opening == "[\n" else "\n]")


def _cell(value: Any) -> Any:
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row.values()) for row in rows)


def _title(row: Mapping[str, Any]) -> str:
    version = f", version {row['version']}" * (row["evidence"] != "imported")
    return f"{title_of(row)} ({row['evidence']}){version}"


def usage_cells(used: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "registers": used["registers"],
        "spills": None if used["spill_bytes"] is None else f"{used['spill_bytes']} B",
    }


def print_rows(rows: Sequence[Mapping[str, Any]]) -> None:
    """Without the columns that are None in every row. No line is folded, so that a config can be copied from it."""
    header = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    print(table(header, [["-" if row[name] is None else str(row[name]) for name in header] for row in rows]))


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **{key: row[key] for key in ("id", "run", "purpose", "status")},
        "time": time_text(row["time_ms"]),
        **usage_cells(usage(row["resources"])),
        "config": config_text(row["config"], row["transforms"]),
        "": gist(row["error"] or ""),
    }


def print_blocks(rows: Iterable[Mapping[str, Any]]) -> None:
    """Tables, each under the kernel, shape, device and version that its trials share."""
    for title, shared in itertools.groupby(rows, _title):
        lines = map(_cells, shared)
        while block := list(itertools.islice(lines, _BLOCK_ROWS)):
            print(plain(title))
            print_rows(block)
            print()
