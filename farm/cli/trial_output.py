"""What `farm trials` prints. Each form is written row by row, since a store may hold millions."""

import csv
import itertools
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farm.records.candidate import assignments
from farm.results.trials import usage
from farm.text.configs import config_text
from farm.text.formatting import gist, plain, print_table, time_text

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
    return f"{row['kernel']} {assignments(row['shape'])} on {row['device']} ({row['evidence']}){version}"


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    used = usage(row["resources"])
    return {
        **{key: row[key] for key in ("id", "run", "purpose", "status")},
        "time": time_text(row["time_ms"]),
        "registers": used["registers"],
        "spills": None if used["spill_bytes"] is None else f"{used['spill_bytes']} B",
        "config": config_text(row["config"], row["transforms"]),
        "": gist(row["error"] or ""),
    }


def print_blocks(rows: Iterable[Mapping[str, Any]]) -> None:
    """Tables, each under what its trials share, and without the columns that none of them has."""
    for title, shared in itertools.groupby(rows, _title):
        while block := [_cells(row) for row in itertools.islice(shared, _BLOCK_ROWS)]:
            header = [name for name in block[0] if any(cells[name] is not None for cells in block)]
            print(plain(title))
            print_table(header, [["-" if row[name] is None else str(row[name]) for name in header] for row in block])
            print()
