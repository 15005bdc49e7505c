"""Writes specs and sweep files for both tests and benchmarks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

TEST_KERNELS = Path(__file__).parents[1] / "kernels"


def write_toml(path: Path, **keys: Any) -> Path:
    path.write_text(tomli_w.dumps(keys))
    return path


def arrays(names: Sequence[str], shape: Sequence[str]) -> list[dict[str, Any]]:
    """The first is the output."""
    return [
        {"name": name, "dtype": "float32", "shape": shape, "role": "in" if at else "out"}
        for at, name in enumerate(names)
    ]


def convolution_spec(shared: Path, folder: Path) -> Path:
    template = TEST_KERNELS / "convolution.toml"
    source = json.dumps(str(shared.absolute() / "kernels" / "convolution_milo.cu"))
    (folder / "convolution.py").write_bytes(template.with_suffix(".py").read_bytes())
    (folder / template.name).write_text(template.read_text().replace('"convolution_milo.cu"', source))
    return folder / template.name


def square_spec(path: Path, source: Path, size: int, formula: str | None, **keys: Any) -> Path:
    """For a C function `work(out, a, b)` of square matrices. `formula` is its reference, in NumPy."""
    if formula:
        path.with_name("reference.py").write_text(f"def expected(a, b):\n    return {formula}\n")
        keys["reference"] = "reference.py:expected"
    usual = {"name": source.stem, "target": "c", "source": str(source), "entry": "work", "shapes": [{"SIZE": size}]}
    return write_toml(path, **usual | keys, args=arrays(["out", "a", "b"], ["SIZE", "SIZE"]))
