"""Reading text files as people's editors save them."""

import codecs
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from farm.records.errors import FarmError

# In order of preference. Latin-1 takes the five bytes that Windows-1252 leaves undefined, so one always fits.
_ENCODINGS = ["utf_16", "utf_8", "cp1252", "latin_1"]


def decode(content: bytes | bytearray) -> tuple[str, str]:
    """The text without its byte order mark, and the name of its encoding."""
    from charset_normalizer import from_bytes

    # Code and tables do not look like prose, so how plausible the text looks neither rules out nor ranks an encoding.
    fits = from_bytes(content, 1, 8, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    match = min(fits, key=lambda each: _ENCODINGS.index(each.encoding))
    return str(match), match.encoding


@contextlib.contextmanager
def reading(path: Path, errors: tuple[type[Exception], ...] = (OSError,)) -> Iterator[None]:
    """Requires a regular file, and reports any of `errors` as a FarmError."""
    try:
        if not path.is_file():  # reading a pipe or a device might never end
            raise FarmError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
        yield
    except errors as error:
        raise FarmError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_utf8(path: Path, limit_bytes: int) -> bytes:
    """A text file without its byte order mark, in UTF-8 if it was in UTF-16, and with Unix line ends.

    An 8-bit encoding is left as it is, since a compiler copies the bytes of a string literal.
    """
    with reading(path):
        if path.stat().st_size > limit_bytes:
            raise FarmError(f"{path} is larger than the limit of {limit_bytes >> 20} MiB")
        content = path.read_bytes()
        text, encoding = ("", "ascii") if content.isascii() and b"\0" not in content else decode(content)
    content = (text.encode() if encoding == "utf_16" else content).rstrip(b"\0")
    if b"\0" in content:
        raise FarmError(f"{path} is binary, not a text file")
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def read_text(path: Path, limit_bytes: int) -> str:
    return decode(read_utf8(path, limit_bytes))[0]


def locate(folder: Path, written: str) -> Path:
    """A path that a spec gives, which may have been written on Windows."""
    path = folder / (Path(written).expanduser() if written.startswith("~/") else written)
    converted = folder / written.replace("\\", "/")
    try:
        return converted if not path.exists() and converted.exists() else path
    except OSError:  # too long a name
        return folder / written[:100]
