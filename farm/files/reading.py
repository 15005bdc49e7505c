"""Reading text files as people's editors save them."""

import codecs
from pathlib import Path

from farm.records.errors import FarmError


def read_utf8(path: Path, limit_bytes: int) -> bytes:
    """A text file without its byte order mark, in UTF-8 if it was in UTF-16, and with Unix line ends."""
    try:
        if not path.is_file():  # reading a pipe or a device might never end
            raise FarmError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
        if path.stat().st_size > limit_bytes:
            raise FarmError(f"{path} is larger than the limit of {limit_bytes >> 20} MiB")
        content = path.read_bytes()
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
    except (OSError, UnicodeError) as error:
        raise FarmError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if b"\0" in content.rstrip(b"\0"):
        raise FarmError(f"{path} is binary, not a text file")
    return content.rstrip(b"\0").removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def locate(folder: Path, written: str) -> Path:
    """A path that a spec gives, which may have been written on Windows."""
    path = folder / (Path(written).expanduser() if written.startswith("~/") else written)
    converted = folder / written.replace("\\", "/")
    try:
        return converted if not path.exists() and converted.exists() else path
    except OSError:  # too long a name
        return folder / written[:100]
