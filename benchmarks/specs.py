"""Writes specs and sweep files for the benchmarks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

KERNELS = Path(__file__).parent / "kernels"


def write_toml(path: Path, **keys: Any) -> Path:
    path.write_text(tomli_w.dumps(keys))
    return path


def arrays(names: Sequence[str], shape: Sequence[str]) -> list[dict[str, Any]]:
    """The first is the output."""
    return [
        {"name": name, "dtype": "float32", "shape": shape, "role": "in" if at else "out"}
        for at, name in enumerate(names)
    ]
