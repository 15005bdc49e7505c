"""The file that `cache` names. It is written for tools that read Kernel Tuner's; a run carries on from the store."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from farm.kernel_tuner.errors import ArgumentError
from farm.records.atomic import replace_files

_MARK = {"written_by": "kernelfarm"}


class CacheFile:
    """Making one raises if the file is another's, or has results that these could not be added to."""

    def __init__(self, name: str | os.PathLike[str], header: Mapping[str, Any]) -> None:
        self._path = Path(os.fspath(name).removesuffix(".json") + ".json")
        self._header, self._entries = json.loads(_as_json({**_MARK, **header})), dict[str, Any]()
        if not self._path.parent.is_dir():
            raise ArgumentError(f"cache: the folder {self._path.parent} does not exist")
        if not self._path.exists():
            return
        try:
            stored = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            stored = None
        if not isinstance(stored, dict) or not _MARK.items() <= stored.items():
            raise ArgumentError(
                f"cache: the farm did not write {self._path}, and has not checked its results. Name another file; "
                f"`farm import {self._path}` lets this one guide the search"
            )
        for key in ("device_name", "kernel_name", "problem_size", "tune_params_keys"):
            if stored.get(key) != self._header[key]:
                raise ArgumentError(f"cache: {self._path} has the {key} {stored.get(key)}, not {self._header[key]}")
        self._entries = stored["cache"]

    def write(self, results: Sequence[Mapping[str, Any]]) -> None:
        names = self._header["tune_params_keys"]
        entries = self._entries | {",".join(str(each[name]) for name in names): each for each in results}
        try:
            replace_files({self._path: _as_json({**self._header, "cache": entries}).encode()})
        except OSError as error:
            raise ArgumentError(f"cache: cannot write {self._path}: {error.strerror}") from None


def _as_json(value: Any) -> str:
    return json.dumps(value, indent=1, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))
