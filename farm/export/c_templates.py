"""Templates for C source, in which users' text stays text."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from farm.records.kernel import DTYPE_BYTES
from farm.workers.arrays import dtype_of

DRIVER_HEADER = Path(__file__).parents[1] / "targets/cuda/libcuda.h"  # generated C calls NVIDIA's driver through it


def _string(text: str | bytes) -> str:
    """A C literal in which no character of `text` can mean anything."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    return '"' + "".join(chr(b) if re.match(rb"[\w .,()=:@-]", bytes([b])) else f"\\{b:03o}" for b in content) + '"'


def _bytes(content: bytes) -> str:
    return ",\n".join(",".join(map(str, content[at : at + 32])) for at in range(0, len(content), 32))


def _element(arg: Mapping[str, Any]) -> bytes:
    """A scalar's value, or an array's `fill`."""
    return np.array(arg.get("value", arg.get("fill")), dtype_of(arg["dtype"])).tobytes()


def _nbytes(arg: Mapping[str, Any]) -> str:
    return " * ".join([f"(size_t){DTYPE_BYTES[arg['dtype']]}", *map(str, arg.get("shape", ()))])


def identifier(name: str) -> str:
    return re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII)


def environment_in(*folders: Path) -> jinja2.Environment:
    """With the filters `string` and `bytes`, and for a manifest's args `nbytes` and `element`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"string": _string, "bytes": _bytes, "nbytes": _nbytes, "element": _element}
    return environment
