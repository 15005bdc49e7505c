"""Templates for C source, in which users' text stays text."""

import re
from pathlib import Path

import jinja2

DRIVER_HEADER = Path(__file__).parents[1] / "targets/cuda/libcuda.h"  # generated C calls NVIDIA's driver through it


def _string(text: str | bytes) -> str:
    """A C literal in which no character of `text` can mean anything."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    return '"' + "".join(chr(b) if re.match(rb"[\w .,()=:@-]", bytes([b])) else f"\\{b:03o}" for b in content) + '"'


def _bytes(content: bytes) -> str:
    return ",\n".join(",".join(map(str, content[at : at + 32])) for at in range(0, len(content), 32))


def environment_in(*folders: Path) -> jinja2.Environment:
    """With the filters `string` and `bytes`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"string": _string, "bytes": _bytes}
    return environment
