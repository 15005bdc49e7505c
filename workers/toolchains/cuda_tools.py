"""Finds NVIDIA's compilers: in their wheels, or else in an installed toolkit."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

from records.errors import FarmError

REMEDY = "install the CUDA compilers with the `cuda` extra: pip install '.[cuda]' in a clone of kernelfarm"


def _roots() -> list[Path]:
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    on_path = shutil.which("ptxas")
    return [*roots, *([Path(on_path).resolve().parents[1]] if on_path else []), Path("/usr/local/cuda")]


@functools.cache
def tool(name: str) -> Path:
    for root in _roots():
        if (path := root / "bin" / name).is_file():
            return path
    raise FarmError(f"{name} was not found; {REMEDY}")


def include_folders() -> list[Path]:
    """CUDA's own headers, with CUB, Thrust and libcu++."""
    root = tool("ptxas").parents[1]
    return [folder for folder in (root / "include", root / "include" / "cccl") if folder.is_dir()]


@functools.cache
def ptxas_version() -> str:
    banner = subprocess.run([tool("ptxas"), "--version"], capture_output=True, text=True).stdout
    if not (version := re.search(r"V(\d[\d.]*)", banner)):
        raise FarmError(f"{tool('ptxas')} does not run; {REMEDY}")
    return version[1]
