"""Reading a spec and the files that it names, as people's editors save them."""

import codecs
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from farm.spec.schema import Spec
from records.errors import FarmError

MAX_SPEC_BYTES = 4 << 20
_SHOWN_ERRORS = 5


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
        raise FarmError(f"{path} is not a text file")
    return content.rstrip(b"\0").removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def locate(folder: Path, written: str) -> Path:
    """A path that a spec gives, which may have been written on Windows."""
    path = folder / (Path(written).expanduser() if written.startswith("~/") else written)
    converted = folder / written.replace("\\", "/")
    try:
        return converted if not path.exists() and converted.exists() else path
    except OSError:  # too long a name
        return folder / written[:100]


def _describe(error: Mapping[str, Any], document: Any) -> str:
    place, node = "", document
    for step in error["loc"]:
        if isinstance(step, int):
            node = node[step] if isinstance(node, list) else None
            name = node.get("name") if isinstance(node, dict) else None
            place += f".{name}" if isinstance(name, str) and name.isidentifier() else f"[{step}]"
        elif step != "[key]":
            node = node.get(step) if isinstance(node, dict) else None
            place += f".{step}"
    if error["type"] == "missing":
        message = "this key is required; add it"
    elif error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    else:
        message = f"{error['msg'].removeprefix('Input ')}, not {str(error['input'])[:80]!r}"
    return f"{place.lstrip('.')}: {message}" if place else message


def read_spec(path: Path) -> Spec:
    content = read_utf8(path, MAX_SPEC_BYTES)
    try:
        text = content.decode()
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    try:
        document = tomllib.loads(text)
        return Spec.model_validate(document)
    except ValidationError as invalid:
        lines = [_describe(error, document) for error in invalid.errors()[:_SHOWN_ERRORS]]
        raise FarmError("\n".join(f"{path}: {line}" for line in lines)) from None
    except ValueError as error:
        raise FarmError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise FarmError(f"{path}: its arrays or tables are nested too deeply") from None
