"""Reads vLLM's and SGLang's tables of configs: `{"1": {config}, "2": ...}`, under a name that has the rest."""

import math
import re
from collections.abc import Mapping
from typing import Any

from farm.formats.tables.document import Document
from farm.formats.tables.entries import EntryError, pairs_of
from farm.records.candidate import Config
from farm.records.errors import FarmError
from farm.records.starting_points import ConfigTable
from farm.records.table import typed
from farm.text.options import check_name, parse_assignments

_SIZE = re.compile(r"\s*[0-9]{1,18}\s*")
_NOTES = ("triton_version",)


def is_table(head: Mapping[str, Any]) -> bool:
    return any(_SIZE.fullmatch(key) for key in head)


def _config(entry: Any) -> Config:
    if not isinstance(entry, dict) or not entry:
        raise EntryError("it is not an object of parameters")
    for name, value in entry.items():
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            raise EntryError(f"{name[:40]!r} has no value")
    return {name: typed(value) for name, value in pairs_of(entry)}


def _said_by(stem: str) -> dict[str, int | str]:
    """A name such as `E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8`. Any other says nothing."""
    try:
        given = parse_assignments(stem, "")
    except FarmError:
        return {}
    return {name: int(text) if _SIZE.fullmatch(text) else text for name, text in given.items()}


def read_table(document: Document, stem: str) -> ConfigTable:
    """Its kernel is not named, and its device only if `stem`, the file's name, does so."""
    path, configs = document.path, dict[int, Config]()
    if document.is_cut:
        raise FarmError(f"{path} is a table of configs, but is cut off")
    for key, entry in document.head.items():
        if key.lower() in _NOTES:
            continue
        try:
            if not _SIZE.fullmatch(key):
                raise EntryError("its key is not a size")
            if int(key) in configs or key in document.repeated:
                raise EntryError("the table has that size twice")
            configs[int(key)] = _config(entry)
        except EntryError as error:
            raise FarmError(f"{path}: cannot read the config {key[:40]!r}: {error}") from None
    numeric = {name for config in configs.values() for name, value in config.items() if not isinstance(value, str)}
    for size, config in configs.items():
        if name := next((name for name in config if name in numeric and isinstance(config[name], str)), None):
            raise FarmError(f"{path}: cannot read the config '{size}': {name} is a number at other sizes, but not here")
    shape = _said_by(stem)
    device = str(shape.pop("device_name", "")).replace("_", " ")
    return ConfigTable("", check_name(f"{path}: the device's name", device or None) or "", configs, None, shape)
