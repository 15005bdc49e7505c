"""Gets what a GPU host lacks, into a folder of the checkout. The host's own packages stay as they are."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from benchmarks import ROOT
from farm.records.errors import FarmError
from farm.targets.cuda import toolkit
from farm.targets.cuda.libcuda import supported_cuda

WHEELS = Path("build", "gpu-wheels")  # with it, nothing is fetched
_FOR_THE_TESTS = "hypothesis nvidia-ml-py onnx onnxruntime psutil pytest pytest-timeout pytest-xdist".split()


def project() -> dict[str, list[str]]:
    """The requirements of each extra, and under "" those of all."""
    table = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return {"": table["dependencies"], **table["optional-dependencies"]}


def _compilers() -> list[str]:
    try:
        toolkit.nvrtc()
    except FarmError:
        return project()["cuda12" if supported_cuda() // 1000 == 12 else "cuda"]
    return []


def provide() -> dict[str, str]:
    """Returns the environment in which the farm and its tests then run."""
    folder = ROOT / "build" / f"gpu-packages-{sys.implementation.cache_tag}"
    paths = filter(None, [str(ROOT), str(folder), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    install += ["--no-index", "--find-links", str(ROOT / WHEELS)] * (ROOT / WHEELS).is_dir()

    def pip(*arguments: str) -> str:
        done = subprocess.run([*install, *arguments], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"cannot install what this machine lacks:\n{done.stderr}")
        return done.stdout

    plan = json.loads(pip("--dry-run", "--report", "-", *project()[""], *_FOR_THE_TESTS, *_compilers()))
    if lacking := ["{name}=={version}".format(**each["metadata"]) for each in plan["install"]]:
        print(f"installing into {folder}: {' '.join(lacking)}", flush=True)
        pip("--no-deps", "--upgrade", "--target", str(folder), *lacking)
    return environment
