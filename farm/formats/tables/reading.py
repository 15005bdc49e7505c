"""Opens a file of recorded results, whichever of the formats it is in."""

import dataclasses
import gzip
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from farm.files.reading import decode, reading
from farm.formats.tables import kernel_tuner, kinds, t4
from farm.formats.tables.document import Document
from farm.formats.tables.sheet import read_csv
from farm.records.candidate import Shape
from farm.records.errors import FarmError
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


def _read_json(path: Path, text: str, warn: Callable[[str], None]) -> list[Table]:
    document = Document(path, text)
    for key in document.members():
        if key == "results" and "kernel_family" in document.head:  # CLBlast's are not T4's
            break
        if reader := {"cache": kernel_tuner.read_cache, "results": t4.read_results}.get(key.lower()):
            return reader(document, warn)
    if (kind := kinds.of_keys(document.head)) and not document.is_cut:
        raise FarmError(f"{path} is {kind}")
    cause = "is cut off before its first result" if document.is_cut else 'has neither the key "cache" nor "results"'
    raise FarmError(f"{path} {cause}, so it is not a Kernel Tuner cache or a T4 file that can be read")


def read_tables(
    path: Path,
    kernel: str | None = None,
    device: str | None = None,
    shape: Shape | None = None,
    warn: Callable[[str], None] = lambda _: None,
    parameters: Sequence[str] | None = None,
) -> list[Table]:
    """What is given here goes before what the file says. Failing both, the file is taken to be `KERNEL/DEVICE.csv`."""
    text, is_cut = read_text(path)
    if re.match(r'\s*\{\s*("|\}|$)', text):
        if parameters is not None:
            raise FarmError(f"{path} is JSON, which names its own parameters; --parameters is for CSV")
        tables = _read_json(path, text, warn)
    elif is_cut:
        raise FarmError(f"cannot read {path}: it is cut off, and a table's last row might read as another")
    else:
        tables = [read_csv(path, text, warn, parameters)]
    for option, given, own in (
        ("--kernel", kernel, "kernel"),
        ("--device", device, "device"),
        ("--shape", shape, "shape"),
    ):
        if given and len({str(getattr(table, own)) for table in tables}) > 1:
            raise FarmError(f"{path} holds results of several {own}s, which {option} would mix up")
    folder = path.absolute().parent.resolve().name or "table"
    stem = re.sub(r"(?i)(\.(csv|tsv|txt|json))?(\.gz)?$", "", path.name) or "unknown"
    return [
        dataclasses.replace(
            table,
            kernel=kernel or table.kernel or folder,
            device=device or table.device or stem,
            shape=shape or table.shape,
            file_stem="" if device else stem,
        )
        for table in tables
    ]
