"""KTT's own JSON output, which differs from T4 only in each result's layout."""

from collections.abc import Mapping
from typing import Any

from farm.formats.tables.entries import EntryError

_INVALIDITY = {
    "Ok": "correct",
    "ComputationFailed": "runtime",
    "DeviceLimitsExceeded": "runtime",
    "ValidationFailed": "correctness",
    "CompilationFailed": "compile",
}


def is_result(entry: Mapping[str, Any]) -> bool:
    return isinstance(entry.get("Configuration"), list) and "Status" in entry


def as_t4(entry: Mapping[str, Any]) -> dict[str, Any]:
    if (status := str(entry["Status"])) not in _INVALIDITY:
        raise EntryError(f"its Status is {status[:40]!r}, none of {', '.join(_INVALIDITY)}")
    try:
        config = {str(pair["Name"]): pair["Value"] for pair in entry["Configuration"]}
    except (KeyError, TypeError):
        raise EntryError("its Configuration is not a list of names and values") from None
    times = {"runtimes": entry.get("TotalDuration")}
    return {"configuration": config, "invalidity": _INVALIDITY[status], "times": times}
