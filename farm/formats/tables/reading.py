"""Opens a file of recorded results, whichever of the formats it is in."""

import dataclasses
import gzip
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from farm.files.reading import decode, reading
from farm.formats.tables import kernel_tuner, kinds, serving, t4
from farm.formats.tables.document import Document
from farm.formats.tables.shapes import by_shape
from farm.formats.tables.sheet import read_csv
from farm.records.candidate import Shape
from farm.records.errors import FarmError
from farm.records.starting_points import ConfigTable
from farm.records.table import Table

MAX_BYTES = 2 << 30  # once unpacked
_CHUNK_BYTES = 1 << 20
_NOT_ASCII = bytes([0, *range(128, 256)])


def _unpacked(path: Path) -> tuple[bytearray, bool]:
    """The file's bytes, and whether its gzip stream ends too early."""
    content = bytearray()
    with reading(path, (OSError, zlib.error)), path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            while chunk := stream.read1(_CHUNK_BYTES):
                content += chunk
                if len(content) > MAX_BYTES:
                    raise FarmError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB")
        except EOFError:
            return content, True
    return content, False


def read_text(path: Path) -> tuple[str, bool]:
    """The text, gzipped or not, in any of the usual encodings; and whether its gzip stream is cut off."""
    content, is_cut = _unpacked(path)
    if kind := kinds.of_bytes(content):
        raise FarmError(f"{path} is {kind}")
    if re.match(rb'\W{0,80}?\{\s*"', content) and content[-1] in _NOT_ASCII:
        content, is_cut = content.rstrip(_NOT_ASCII), True  # JSON that is cut off, perhaps within a character
    text, _ = decode(content)
    if text.endswith("\0"):  # what a file system leaves of a file that was being written when the power went
        text, is_cut = text.rstrip("\0"), True
    if "\0" in text:
        raise FarmError(f"{path} is binary; save it as CSV or JSON")
    return text, is_cut


def _read_json(path: Path, text: str, stem: str, warn: Callable[[str], None]) -> list[Table] | ConfigTable:
    document = Document(path, text)
    for key in document.members():
        if key == "results" and "kernel_family" in document.head:  # CLBlast's are not T4's
            break
        if reader := {"cache": kernel_tuner.read_cache, "results": t4.read_results}.get(key.lower()):
            return reader(document, warn)
    if serving.is_table(document.head):
        return serving.read_table(document, stem)
    if (kind := kinds.of_keys(document.head)) and not document.is_cut:
        raise FarmError(f"{path} is {kind}")
    cause = "is cut off before its first result" if document.is_cut else 'has neither the key "cache" nor "results"'
    raise FarmError(f"{path} {cause}, so it is not a Kernel Tuner cache or a T4 file that can be read")


def read_file(
    path: Path,
    kernel: str | None = None,
    device: str | None = None,
    shape: Shape | None = None,
    warn: Callable[[str], None] = lambda _: None,
    parameters: Sequence[str] | None = None,
    shape_columns: Sequence[str] = (),
) -> list[Table] | ConfigTable:
    """What is given here goes before what the file says. Failing both, the file is taken to be `KERNEL/DEVICE.csv`."""
    if twice := [name for name in shape_columns if name in (shape or {}) or name in (parameters or ())]:
        raise FarmError(f"--shape-columns names {twice[0]}, and so does --shape or --parameters")
    text, is_cut = read_text(path)
    folder = path.absolute().parent.resolve().name or "table"
    stem = re.sub(r"(?i)(\.(csv|tsv|txt|json))?(\.gz)?$", "", path.name) or "unknown"
    if re.match(r'\s*\{\s*("|\}|$)', text):
        if parameters is not None:
            raise FarmError(f"{path} is JSON, which names its own parameters; --parameters is for CSV")
        read = _read_json(path, text, stem, warn)
        if isinstance(read, ConfigTable):
            if shape_columns[1:]:
                raise FarmError(f"{path} is keyed by one shape variable, so --shape-columns must name only that")
            names = kernel or folder, device or read.device or stem
            return ConfigTable(*names, read.configs, next(iter(shape_columns), None), {**read.shape, **(shape or {})})
        tables = [part for table in read for part, _ in by_shape(path, table, shape_columns)]
    elif is_cut:
        raise FarmError(f"cannot read {path}: it is cut off, and a table's last row might read as another")
    else:
        tables = read_csv(path, text, warn, parameters, shape_columns)
    for option, given, own in (
        ("--kernel", kernel, "kernel"),
        ("--device", device, "device"),
        ("--shape", not shape_columns and shape, "shape"),
    ):
        if given and len({str(getattr(table, own)) for table in tables}) > 1:
            raise FarmError(f"{path} holds results of several {own}s, which {option} would mix up")
    return [
        dataclasses.replace(
            table,
            kernel=kernel or table.kernel or folder,
            device=device or table.device or stem,
            shape={**table.shape, **(shape or {})} if shape_columns else shape or table.shape,
            file_stem="" if device else stem,
        )
        for table in tables
    ]


def with_times(path: Path, read: list[Table] | ConfigTable) -> list[Table]:
    if isinstance(read, ConfigTable):
        raise FarmError(f"{path} is a table of configs, which has no times; `farm import` takes it as starting points")
    return read


def read_tables(path: Path, *arguments: Any, **keywords: Any) -> list[Table]:
    """As `read_file`, for a caller that needs times."""
    return with_times(path, read_file(path, *arguments, **keywords))
