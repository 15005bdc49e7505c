"""Gathers the results of a JSON file as tables."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from farm.db.tables import IMPORTED
from farm.formats.tables.document import Document
from farm.formats.tables.sheet import MAX_PARAMETERS
from farm.records.candidate import Candidate, Shape, Value
from farm.records.errors import FarmError
from farm.records.measurement import Status
from farm.records.table import Row, Table
from farm.text.formatting import counted
from farm.text.options import check_name

_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")


class EntryError(ValueError):
    """One result in a JSON file cannot be read."""


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_number(value: Any) -> Any:
    """A number that is written as a string. All else stays as it is."""
    return float(value) if isinstance(value, str) and _NUMBER.fullmatch(value.strip()) else value


def checked_time(value: Any) -> float:
    value = as_number(value)
    if not is_number(value) or not 0 < value < 1e300:
        raise EntryError(f"its time is {str(value)[:40]!r}, not a number above 0")
    return float(value)


def _value(value: Any) -> Value:
    """As in a spec, what is no number or boolean is a string."""
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**63 else value
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    text = value if isinstance(value, str) else json.dumps(value)
    if not text.isprintable():
        raise EntryError(f"the value {text[:40]!r} is not one line of printable text")
    return text


def pairs_of(config: Mapping[str, Any]) -> Iterator[tuple[str, Value]]:
    if len(config) > MAX_PARAMETERS or not all(name.isprintable() for name in config):
        raise EntryError(f"it has more than {MAX_PARAMETERS} parameters, or one whose name is not printable")
    return ((name, _value(value)) for name, value in config.items())


class Entries:
    """Collects a JSON file's results into one table for each kernel, device and shape."""

    def __init__(self, document: Document, warn: Callable[[str], None]) -> None:
        self._document, self._warn = document, warn
        self._rows: dict[tuple[str, str, str, tuple[tuple[str, int | str], ...], tuple[str, ...]], list[Row]] = {}
        self._latest: dict[str, str] = {}  # each kernel's version
        self._pairs: dict[tuple[str, type, Value], tuple[str, Value]] = {}  # a million rows hold few
        self.skipped: Counter[str] = Counter()

    def read(self, each: Callable[[Mapping[str, Any]], None]) -> None:
        for name, entry in self._document.entries():
            try:
                if not isinstance(entry, dict):
                    raise EntryError("it is not an object")
                each(entry)
            except EntryError as error:
                raise FarmError(f"{self._document.path}: cannot read the result {name}: {error}") from None

    def add(
        self,
        config: Mapping[str, Any],
        status: Status,
        time_ms: float | None,
        transforms: tuple[str, ...] = (),
        kernel: str = "",
        device: str = "",
        shape: Shape | None = None,
        version: str = IMPORTED,
    ) -> None:
        values = sorted(pairs_of(config))
        pairs = tuple(self._pairs.setdefault((name, type(value), value), (name, value)) for name, value in values)
        self._latest |= {kernel: version} if version != IMPORTED else {}
        key = kernel, version, device, tuple((shape or {}).items()), tuple(sorted(config))
        self._rows.setdefault(key, []).append(Row(Candidate(pairs, transforms), status, time_ms))

    def tables(self) -> list[Table]:
        for key in [key for key in self._rows if key[1] not in (IMPORTED, self._latest.get(key[0]))]:
            self.skipped["of a kernel's earlier versions"] += len(self._rows.pop(key))
        path, count = self._document.path, sum(map(len, self._rows.values()))
        left_out = ", ".join(f"{number:,} {cause}" for cause, number in self.skipped.items())
        if not count:
            cause = "is cut off before its first result" if self._document.is_cut else "holds no results"
            raise FarmError(f"{path} {cause}" + f" that can be imported; left out: {left_out}" * bool(left_out))
        if self._document.is_cut:
            self._warn(f"{path} is cut off; read the {counted(count, 'result')} before the cut")
        if left_out:
            self._warn(f"{path}: left out: {left_out}")
        for kernel, _, device, _, _ in self._rows:
            check_name(f"{path}: the kernel's name", kernel or None)
            check_name(f"{path}: the device's name", device or None)
        return [
            Table(kernel.strip(), device.strip(), parameters, tuple(rows), dict(shape))
            for (kernel, _, device, shape, parameters), rows in self._rows.items()
        ]
