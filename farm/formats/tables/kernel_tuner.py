"""Kernel Tuner's cache files."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from farm.formats.tables.document import Document
from farm.formats.tables.entries import Entries, EntryError, as_number, checked_time, is_number
from farm.records.errors import FarmError
from farm.records.measurement import Status
from farm.records.table import Table, typed

FAILURES: Mapping[str, Status] = {"CompilationFailedConfig": "compile_error", "RuntimeFailedConfig": "launch_error"}
NEVER_RUN = "InvalidConfig"
_OLD_FAILURE_MS = 1e20  # what early releases record as the time of a failure


def shape_of(problem_size: Any) -> dict[str, int]:
    """Times at different sizes must not be taken for one task's. A size that is an expression is left out."""
    sizes = problem_size if isinstance(problem_size, list) else [problem_size]
    wholes = (re.fullmatch(r"(\d{1,18})(\.0)?", str(size)) for size in sizes)
    return {f"problem_size_{axis}": int(whole[1]) for axis, whole in zip("xyz", wholes, strict=False) if whole}


def read_cache(document: Document, warn: Callable[[str], None]) -> list[Table]:
    entries, held = Entries(document, warn), list[Mapping[str, Any]]()

    def add(entry: Mapping[str, Any]) -> None:
        head = document.head
        names = head.get("tune_params_keys")
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise FarmError(f"{document.path} has no list of tune_params_keys, as a Kernel Tuner cache has")
        if missing := [name for name in names if name not in entry]:
            raise EntryError(f"it lacks the parameter {missing[0]}")
        # With another objective, that is where a failure stands.
        outcomes = [as_number(entry.get(key)) for key in ("__error__", "time", str(head.get("objective")))]
        failure = next((each for each in outcomes if each and isinstance(each, str)), None)
        if failure == NEVER_RUN:
            entries.skipped["that break a restriction"] += 1
            return
        if failure is not None and failure not in FAILURES and failure != entry.get("__error__"):
            raise EntryError(f"its time is {failure[:40]!r}, which is neither a number nor a failure")
        has_failed = failure is not None or (is_number(outcomes[1]) and outcomes[1] >= _OLD_FAILURE_MS)
        entries.add(
            {name: typed(entry[name]) for name in names},
            FAILURES.get(failure or "", "launch_error") if has_failed else "ok",
            None if has_failed else checked_time(entry.get("time")),
            kernel=str(head.get("kernel_name") or ""),
            device=" ".join(str(head.get("device_name") or "").split()),
            shape=shape_of(head.get("problem_size")),
        )

    # Kernel Tuner writes the header first, but a tool that sorts keys puts it after the cache.
    entries.read(add if {"tune_params_keys", "kernel_name"} <= document.head.keys() else held.append)
    try:
        for entry in held:
            add(entry)
    except EntryError as error:
        raise FarmError(f"{document.path}: cannot read a result: {error}") from None
    return entries.tables()
