"""Writes `weights.bin`: a header, and then each target's packed weights."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from farm.models.tables import Tables
from farm.records.digest import digest
from farm.runtime.model_manifest import FIXED_FORMAT_VERSION
from kernelgen.graph.memory import ALIGNMENT

_ODD, _WORDS_AT_ONCE = np.uint64(0x9E3779B97F4A7C15), 1 << 16


class WeightsFile(NamedTuple):
    """What the library knows of it."""

    header: bytes
    starts: list[int]  # of each target's part, and then the file's end
    checksum: int


def _checksum(path: Path) -> int:
    """As runtime/checksum.inc has it. Each step maps a word one to one, so any change within one word shows."""
    total = offset = 0
    with path.open("rb") as file:
        while (words := np.frombuffer(file.read(8 * _WORDS_AT_ONCE), "<u8")).size:
            places = np.arange(offset, offset := offset + words.nbytes, 8, dtype=np.uint64)
            words = (words ^ words >> np.uint64(32) ^ places) * _ODD
            total += int(((words ^ words >> np.uint64(29)) * _ODD).sum())
    return total % 2**64


def write_weights(path: Path, every: Sequence[Tables]) -> WeightsFile:
    """The header tells apart any two models, also those that have the same weights, or none."""
    starts = [ALIGNMENT]
    with path.open("wb") as file:
        for tables in every:
            for offset, content in tables.weights.values():
                file.seek(starts[-1] + offset)
                file.write(content.data)
            starts.append(starts[-1] + tables.weights_bytes)
        parts = [(list(its.weights), [code.files for code in its.codes.values()], its.launches) for its in every]
        file.seek(0)
        file.write(
            header := struct.pack("<8sQQ40s", b"FARMWTS\n", FIXED_FORMAT_VERSION, starts[-1], digest(parts).encode())
        )
        file.truncate(starts[-1])
    return WeightsFile(header, starts, _checksum(path))
