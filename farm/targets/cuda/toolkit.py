"""Finds NVIDIA's compilers, in wheels and in toolkits, and picks those that suit each other and the driver."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from farm.records.device import Device
from farm.records.errors import FarmError
from farm.records.extras import install_line
from farm.records.measurement import WorkerError
from farm.targets.cuda.libcuda import supported_cuda

REMEDY = f"install the CUDA compilers with the `cuda` extra: {install_line('cuda')}"

Version = tuple[int, ...]

# CUDA 13's wheels share one folder. CUDA 12's have one each, and Triton brings a ptxas of its own.
_CUDA_12_HEADERS = ("cuda_runtime", "cuda_nvcc", "cuda_cccl")
_WHEELS = ("nvidia/cu13", "nvidia/cuda_nvcc", "nvidia/cuda_nvrtc")
_TRITON = "triton/backends/nvidia"
_LIBRARIES = (
    "torch/include",
    "torch/include/torch/csrc/api/include",
    "cutlass_library/source/include",
    "cutlass_library/source/tools/util/include",
)
# The first CUDA that compiles for each of the newer architectures.
_FIRST_CUDA = {100: (12, 8), 101: (12, 8), 103: (12, 9), 110: (13, 0), 120: (12, 8), 121: (12, 9)}


@dataclass(frozen=True)
class Part:
    """ptxas, nvcc, or NVRTC's library."""

    path: Path
    version: Version
    root: Path  # of the wheel or the toolkit that has it


@dataclass(frozen=True)
class Toolkit:
    """The NVRTC and the ptxas that were chosen."""

    ptxas: Part
    nvrtc: Part | None  # None if there is none whose PTX this ptxas reads


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _numbers(text: str) -> Version:
    return tuple(map(int, text.split(".")))


def _roots() -> list[Path]:
    roots = [Path(folder, wheel) for wheel in _WHEELS for folder in sys.path]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    roots += [Path(on_path).resolve().parents[1] for on_path in [shutil.which("ptxas")] if on_path]
    roots += [Path("/usr/local/cuda"), *(Path(folder, _TRITON) for folder in sys.path)]
    return list(dict.fromkeys(root.resolve() for root in roots if root.is_dir()))


def _programs(name: str, roots: list[Path]) -> Iterator[Part]:
    for root in roots:
        if os.access(path := root / "bin" / name, os.X_OK):
            banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            if version := re.search(r"V(\d+(\.\d+)+)", banner):
                yield Part(path, _numbers(version[1]), root)


def _compilers() -> Iterator[Part]:
    """NVRTC's own file names only its major version. That of its builtins, beside it, has the minor one too."""
    for root in _roots():
        for folder in (root / "lib", root / "lib64", *root.glob("lib/*-linux-gnu")):
            for builtins in sorted(folder.glob("libnvrtc-builtins.so.*.*"), reverse=True):
                version = _numbers(builtins.name.partition(".so.")[2])[:2]
                if (library := folder / f"libnvrtc.so.{version[0]}").is_file():
                    yield Part(library, version, root)


@functools.cache
def toolkit() -> Toolkit:
    """Of equally good ones, the first that is found."""
    assemblers, compilers = list(_programs("ptxas", _roots())), list(_compilers())
    if not assemblers:
        raise FarmError(f"ptxas was not found; {REMEDY}")
    pairs = [
        Toolkit(ptxas, nvrtc)
        for nvrtc in (*compilers, None)
        for ptxas in assemblers
        if nvrtc is None or nvrtc.version <= ptxas.version[:2]
    ]
    has_choice = len({ptxas.version[0] for ptxas in assemblers}) > 1
    loadable = supported_cuda() // 1000 if has_choice else 0
    return min(pairs, key=lambda pair: (pair.nvrtc is None, 0 < loadable < pair.ptxas.version[0]))


def nvrtc() -> Part:
    if found := toolkit().nvrtc:
        return found
    if newer := next(_compilers(), None):
        assembler = dotted(toolkit().ptxas.version)
        raise FarmError(f"NVRTC {dotted(newer.version)} is newer than ptxas {assembler}; {REMEDY}")
    raise FarmError(f"NVRTC was not found; {REMEDY}")


@functools.cache
def nvcc() -> Part:
    """One whose PTX the chosen ptxas reads. Another node may have one, so its lack is a `WorkerError`."""
    ptxas = toolkit().ptxas
    on_path = [Path(found).resolve().parents[1] for found in [shutil.which("nvcc")] if found]
    for part in _programs("nvcc", [ptxas.root, *_roots(), *on_path]):
        if part.version[:2] <= ptxas.version[:2]:
            return part
    remedy = REMEDY
    if ptxas.version[0] == 12:
        remedy = f"CUDA 12's wheels have none, so set CUDA_HOME to a CUDA toolkit up to {dotted(ptxas.version[:2])}"
    raise WorkerError(f"this source needs nvcc, which was not found; {remedy}")


@functools.cache
def library_folders() -> list[Path]:
    """Where nvcc looks last for a header: in the installed libraries that go with it, and Python's, for torch."""
    major, sites = nvcc().version[0], [Path(each) for each in sys.path if os.path.isabs(each)]
    folders = [each for site in sites for each in sorted(site.glob("nvidia/*/include"))]
    folders = [each for each in folders if not re.fullmatch(rf"cu(?!{major})\d+", each.parent.name)]
    folders += [part.root / "include" for part in _programs("nvcc", _roots()) if part.version[0] == major]
    folders += [*(site / name for site in sites for name in _LIBRARIES), Path(sysconfig.get_path("include"))]
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


@functools.cache
def tool(name: str) -> Path:
    for root in (toolkit().ptxas.root, *_roots()):
        if (path := root / "bin" / name).is_file():
            return path
    raise FarmError(f"{name} was not found; {REMEDY}")


def include_folders() -> list[Path]:
    """CUDA's own headers, with CUB, Thrust and libcu++. torch's wheels have only some, and a toolkit the rest."""
    chosen = toolkit()
    parts = [part for part in (chosen.nvrtc, chosen.ptxas) if part]
    folders: list[Path] = []
    for root in (part.root for part in parts if part.version[0] == parts[0].version[0]):
        homes = [root.parent / name for name in _CUDA_12_HEADERS] if root.name.startswith("cuda_nv") else [root]
        for home in (*homes, *root.glob("targets/*")):
            folders += [home / "include", home / "include" / "cccl"]
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


def objection(toolchain: str, device: Device) -> str | None:
    """Why the toolchain of this name cannot build what the device loads, with the remedy."""
    versions = [_numbers(text) for text in re.findall(r"(?:NVRTC|ptxas) (\d+\.\d+)", toolchain)]
    if not versions:
        return None
    driver = (device.cuda_version // 1000, device.cuda_version % 1000 // 10)
    # A cubin loads on any driver of its major version, or of a later one.
    if device.cuda_version and driver[0] < max(versions)[0]:
        wheels = f"install the `cuda12` extra: {install_line('cuda12')}, or " * (driver[0] == 12)
        return (
            f"the driver of {device.name} supports CUDA {dotted(driver)}, and cannot load what {toolchain} builds; "
            f"{wheels}update the driver"
        )
    if min(versions) < (first := _FIRST_CUDA.get(device.limits.get("capability", 0), ())):
        return f"{device.name} needs CUDA {dotted(first)} or newer, and the compilers are {toolchain}; {REMEDY}"
    return None
