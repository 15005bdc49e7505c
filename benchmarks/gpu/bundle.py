"""Packs the checkout, with the wheels that it needs, for a GPU host that has no network."""

import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks import ROOT
from benchmarks.gpu.packages import WHEELS, project

ARCHIVE = ROOT / "build" / "gpu-bundle.tar.gz"
LIMIT_BYTES = 64 << 20
PYTHON = "3.12"
# What such a host has beside torch, as far as the farm or its tests use it.
HOST_PACKAGES = """hypothesis jinja2 ml-dtypes numpy nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-ml-py onnx onnxruntime
    psutil pytest pytest-timeout pytest-xdist scipy threadpoolctl""".split()
_SMALL_BYTES = 1 << 20  # such a wheel goes along anyway, in case the host's own is too old


def _fetch_wheels() -> None:
    shutil.rmtree(ROOT / WHEELS, ignore_errors=True)
    platforms = [f"--platform=manylinux{each}_x86_64" for each in ("2014", "_2_24", "_2_27", "_2_28")]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--python-version={PYTHON}"]
    subprocess.run([*command, *platforms, "--dest", ROOT / WHEELS, *project()[""]], check=True)
    for wheel in (ROOT / WHEELS).iterdir():
        name = re.sub(r"[_.]", "-", wheel.name.partition("-")[0].lower())
        if name in HOST_PACKAGES and wheel.stat().st_size > _SMALL_BYTES:
            wheel.unlink()


def pack() -> Path:
    _fetch_wheels()
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    listed = (*(ROOT / name for name in names), *(ROOT / WHEELS).iterdir())
    paths = [path for path in listed if path.is_file() or path.is_symlink()]
    if (size := sum(path.stat().st_size for path in paths)) > LIMIT_BYTES:
        raise SystemExit(f"the bundle has {size / 2**20:.1f} MiB, and may have {LIMIT_BYTES >> 20}")
    with tarfile.open(ARCHIVE, "w:gz", compresslevel=1) as archive:
        for path in paths:
            archive.add(path, Path("kernelfarm", path.relative_to(ROOT)))
    print(f"{ARCHIVE}: {size / 2**20:.1f} MiB unpacked, for Python {PYTHON}", flush=True)
    return ARCHIVE


if __name__ == "__main__":
    pack()
