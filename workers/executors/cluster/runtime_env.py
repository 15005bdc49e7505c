"""The runtime environment that brings the farm to nodes that have only Ray: its code, and the packages it needs."""

import contextlib
import functools
import shutil
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from farm.workers.sandbox.lifeline import PACKAGES, ROOT
from farm.workers.target import Target


def with_code(folder: Path) -> dict[str, str]:
    """Copies this very code to `folder`, so that the nodes cannot differ from the coordinator."""
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return {"working_dir": str(folder)}


def _installed(name: str) -> str | None:
    """Without a local part such as `+cpu`, which an index does not have, and a GPU node does not want."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return Version(metadata.version(name)).public
    return None


@functools.cache
def _requirements(extra: str) -> list[Requirement]:
    """Those of the extra alone, or for "" those of every installation."""
    listed = map(Requirement, metadata.requires("kernelfarm") or ())
    return [each for each in listed if (each.marker.evaluate({"extra": extra}) if each.marker else not extra)]


@functools.cache
def _distributions(module: str) -> list[str]:
    return list(metadata.packages_distributions().get(module, ()))


def packages(target: Target) -> list[str]:
    """What a worker of the target needs. What this machine has, a node gets in the same version."""
    extra = target.extra
    if extra == "cuda" and _installed("nvidia-cuda-nvrtc-cu12") and not _installed("nvidia-cuda-nvrtc"):
        extra = "cuda12"
    listed = (*_requirements(""), *_requirements(extra or ""))
    needed = [each for each in listed if each.name != "torch"]  # Triton builds without it
    needed += [Requirement(name) for module in target.libraries for name in _distributions(module)]
    versions = {each: _installed(each.name) for each in needed}
    return sorted({each.name + (f"=={its}" if its else str(each.specifier)) for each, its in versions.items()})


def failure_in(log: str) -> str:
    """pip's own last complaint, from Ray's long account of a failed installation."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    return next((line for line in reversed(lines) if "ERROR:" in line), lines[-1] if lines else "no cause was given")
