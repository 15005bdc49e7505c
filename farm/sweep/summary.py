"""A sweep's outcome: as a file, for whatever cannot see its exit status, and as text."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.records.atomic import replace_files
from farm.records.candidate import assignments
from farm.records.errors import FarmError
from farm.results.result import Result, result_of
from farm.text.formatting import time_text

if TYPE_CHECKING:
    from farm.db.location import Location

FORMAT_VERSION = 1
REGRESSION, INTERRUPTED = 3, 130  # exit statuses


def result_of_sweep(row: Mapping[str, Any]) -> Result:
    """From a row of `farm.db.sweeps.results`."""
    found = {key: row[key] for key in ("verdict", "previous_time_ms", "ratio", "compared", "changed")}
    return Result(result_of(row), **found)


def open_regression(row: Mapping[str, Any]) -> Result:
    """From a row of `open_regressions`: the last result, compared with the time before the regression."""
    left = row["unresolved"]
    since = {key: left[key] for key in ("previous_time_ms", "ratio", "compared")}
    changed = left.get("changed", row["changed"])
    return Result(result_of(row), verdict="regression", found_by_sweep=left["found"], changed=changed, **since)


def what_changed(result: Mapping[str, Any]) -> str:
    def told(name: str, before: Any, after: Any) -> str:
        if name == "space":
            return f"the space, which no longer has {assignments(before)}"
        return "the source" if name == "source" else f"the {name}, from {before or 'none'} to {after or 'none'}"

    nothing = (
        "only the winning config" if result["compared"] == "side by side" else "not the source, toolchain or driver"
    )
    return "; ".join(told(name, *pair) for name, pair in result["changed"].items()) or nothing


def change_text(result: Mapping[str, Any]) -> str:
    times = f"{time_text(result['previous_time_ms'])} -> {time_text(result['time_ms'])}"
    change = f"{result['ratio'] - 1:+.1%}, compared {result['compared']}"
    return f"{change} ({times}); changed: {what_changed(result)}"


def outcome_in(path: Path) -> object:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return json.loads(path.read_bytes())["outcome"]
    return None


def summary_path(given: Path | None, sweep_file: Path, force: bool, store: "Location") -> Path:
    from farm.files import overwriting  # only here: every command imports this module

    given = (given or Path()).expanduser()
    path = given / f"{sweep_file.stem}.summary.json" if given.is_dir() else given
    is_summary = bool(outcome_in(path)) and b'"format_version"' in path.read_bytes()
    overwriting.require_file(path, "a sweep's summary", lambda _: is_summary, force, store, "--summary")
    return path


def write_summary(path: Path, summary: Mapping[str, Any]) -> None:
    from farm.files import overwriting

    text = json.dumps({"format_version": FORMAT_VERSION, **summary, "seal": overwriting.SEAL}, indent=2) + "\n"
    try:
        replace_files({path: overwriting.sealed(text.encode())})
    except OSError as error:
        raise FarmError(f"cannot write the summary {path}: {error.strerror}; check --summary") from None
