"""T4, the auto-tuning community's results format: reading it, and writing trials in it."""

import dataclasses
import json
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from farm.db.queries import utc
from farm.db.tables import IMPORTED
from farm.formats.tables import ktt
from farm.formats.tables.columns import plain_name
from farm.formats.tables.document import Document
from farm.formats.tables.entries import Entries, EntryError, as_number, checked_time
from farm.formats.tables.kernel_tuner import FAILURES, NEVER_RUN
from farm.records.errors import FarmError
from farm.records.measurement import STATUSES, Status
from farm.records.table import Row, Table, typed
from farm.text.options import check_name
from ptxopt import actions

COLUMNS = ("samples_ms", "created_at", "version")  # that `print_t4` needs beyond the usual
_INVALIDITY: Mapping[Status, str] = {
    "ok": "correct",
    "compile_error": "compile",
    "crash": "runtime",
    "launch_error": "runtime",
    "wrong_result": "correctness",
    "timeout": "timeout",
}
_STATUS = {word: status for status, word in _INVALIDITY.items()}
_UNITS = {
    "(ns|nanos.*)": 1e-6,
    "([u\xb5\u03bc]s|micros.*)": 1e-3,
    "(ms|msecs?|mill?is.*)": 1.0,
    "(s|secs?|seconds?)": 1e3,
}
_TIMES = ("time", "runtime", "timems", "duration", "kerneltime", "executiontime")
_OURS = "kernelfarm"  # the key under which a result has what T4 has no place for


def _plain(key: Any) -> str:
    return plain_name(str(key))


def _keyed(value: Any) -> dict[str, Any]:
    """An object, whatever the case and the underscores of its keys."""
    return {_plain(key): each for key, each in value.items()} if isinstance(value, dict) else {}


def _size_ms(unit: Any) -> float | None:
    return next((size for spelling, size in _UNITS.items() if re.fullmatch(spelling, _plain(unit))), None)


def _milliseconds(unit: Any) -> float:
    if (size := _size_ms(unit)) is None:
        raise EntryError(f"{str(unit)[:40]!r} is not a unit of time")
    return size


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _timed(result: Mapping[str, Any]) -> Mapping[str, Any]:
    """The measurement that is the kernel's time: by its name, or else an objective that is a time. It may be empty."""
    by_name = {_plain(each.get("name")): each for each in map(_keyed, _listed(result.get("measurements")))}
    if named := next((by_name[name] for name in _TIMES if name in by_name), None):
        return named
    objectives = (by_name.get(_plain(name), {}) for name in _listed(result.get("objectives")))
    return next((each for each in objectives if _size_ms(each.get("unit"))), {})


def _outcome(result: Mapping[str, Any]) -> tuple[Status | None, float | None, Any]:
    """The status, or None if it was never run; the time; and its unit, if it names one."""
    timed = _timed(result)
    value, invalidity = (
        timed.get("value", _keyed(result.get("times")).get("runtimes")),
        _plain(result.get("invalidity")),
    )
    if invalidity == "constraints" or value == NEVER_RUN:
        return None, None, None
    if invalidity not in _STATUS:
        raise EntryError(
            f"its invalidity is {result.get('invalidity')!r:.40}, none of {', '.join(_STATUS)}, constraints"
        )
    status = FAILURES.get(value, "ok") if invalidity == "correct" and isinstance(value, str) else _STATUS[invalidity]
    if status != "ok" or typed(as_number(result.get("correctness"))) == 0:
        return "wrong_result" if status == "ok" else status, None, None
    if isinstance(value, list) and value:
        value = statistics.fmean(map(checked_time, value))
    return "ok", checked_time(value), timed.get("unit")


def _ours(result: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `Entries.add` that `print_t4` has left."""
    if (ours := result.get(_OURS)) is None:
        return {}
    try:
        shape = {str(name): size if isinstance(size, str) else int(size) for name, size in ours["shape"].items()}
        names = {key: str(ours[key]) for key in ("kernel", "device")} | {"version": str(ours.get("version", IMPORTED))}
        return {**names, "shape": shape, "transforms": actions.checked(list(map(str, ours["transforms"])))}
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise EntryError(f"its {_OURS!r} is damaged: {error}") from None


def read_results(document: Document, warn: Callable[[str], None]) -> list[Table]:
    entries = Entries(document, warn)

    def add(entry: Mapping[str, Any]) -> None:
        result = ktt.as_t4(entry) if ktt.is_result(entry) else _keyed(entry)
        if not isinstance(config := result.get("configuration"), dict):
            raise EntryError("it has no configuration")
        ours = _keyed(result.get(_OURS))
        if ours.get("evidence") == "estimated":
            entries.skipped["estimates"] += 1
            return
        status, time, unit = _outcome(result)
        if status is None:
            entries.skipped["that break a constraint"] += 1
            return
        # The file's own unit may stand after the results. Until it is known, such a time is kept negative.
        time_ms = time and (time * _milliseconds(unit) if unit else -time)
        is_finer = status == "launch_error" and ours.get("status") in STATUSES[1:]
        config = config if ours else {name: typed(value) for name, value in config.items()}
        names = _ours(result) or {"kernel": str(entry.get("KernelName") or "")}
        entries.add(config, ours["status"] if is_finer else status, time_ms, **names)

    entries.read(add)
    head, tables = _keyed(document.head), entries.tables()
    unit, device = (_keyed(head.get("metadata")).get(key) or head.get(key) for key in ("timeunit", "device"))
    device = " ".join(device.split()) if isinstance(device, str) else ""
    check_name(f"{document.path}: the device's name", device or None)
    if not unit and any((row.time_ms or 0) < 0 for table in tables for row in table.rows):
        where = " before the cut" * document.is_cut
        warn(f"{document.path} names no unit of time{where}, so its times are taken to be milliseconds")
    try:
        size_ms = _milliseconds(unit or "ms")
    except EntryError as error:
        raise FarmError(f"{document.path}: timeunit: {error}") from None

    def settled(row: Row) -> Row:
        return Row(row.candidate, row.status, -row.time_ms * size_ms) if row.time_ms and row.time_ms < 0 else row

    return [
        dataclasses.replace(table, device=table.device or device, rows=tuple(map(settled, table.rows)))
        for table in tables
    ]


def _result(row: Mapping[str, Any]) -> dict[str, Any]:
    is_estimate, is_ok = row["evidence"] == "estimated", row["status"] == "ok"
    name = "estimated_time" if is_estimate else "time"
    ours = "id kernel version shape device transforms purpose status evidence error".split()
    return {
        "timestamp": utc(row["created_at"]).isoformat(sep=" "),
        "configuration": row["config"],
        "times": {"runtimes": row["samples_ms"] if is_ok and not is_estimate else []},
        "invalidity": _INVALIDITY[row["status"]],
        "correctness": int(is_ok),
        "measurements": [{"name": name, "value": row["time_ms"], "unit": "ms"}] * is_ok,
        "objectives": [name],
        _OURS: {key: row[key] for key in ours},
    }


def print_t4(rows: Iterable[Mapping[str, Any]]) -> None:
    """Row by row, since a store may hold millions."""
    sys.stdout.write('{"schema_version": "1.0.0", "metadata": {"timeunit": "milliseconds"}, "results": [')
    for number, row in enumerate(rows):
        sys.stdout.write("," * bool(number) + "\n" + json.dumps(_result(row)))
    print("\n]}")
