"""Runs `make gpu` from the bundle at small sizes, on the stand-in driver, with only what a bare GPU host has.

That is NVRTC as a wheel, a toolkit on the PATH, and no network. It needs Python 3.12, or micromamba to get that.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import ROOT
from benchmarks.gpu import bundle
from benchmarks.gpu.__main__ import PARTS
from benchmarks.gpu.packages import project
from benchmarks.gpu.summary import Summary

HOST = ROOT / "build" / "gpu-host"


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def _python() -> Path:
    found = shutil.which(f"python{bundle.PYTHON}")
    if found and subprocess.run([found, "-c", "import ensurepip"], capture_output=True).returncode == 0:
        return Path(found)
    if not shutil.which("micromamba"):
        raise SystemExit(f"the rehearsal needs python{bundle.PYTHON}, or micromamba to install it")
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run("micromamba", "create", "--quiet", "--yes", "--prefix", HOST / "conda", *channel, f"python={bundle.PYTHON}")
    return HOST / "conda" / "bin" / "python"


def _set_up_host() -> None:
    """It is kept for the next rehearsal."""
    wanted = json.dumps([bundle.HOST_PACKAGES, project()["cuda"], (ROOT / "constraints.txt").read_text()])
    if (stamp := HOST / "installed").exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(HOST, ignore_errors=True)
    _run(_python(), "-m", "venv", HOST / "python")
    install = [HOST / "python/bin/python", "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
    _run(*install, *bundle.HOST_PACKAGES)
    _run(*install, "--target", HOST / "toolkit", *(each for each in project()["cuda"] if "nvrtc" not in each))
    stamp.write_text(wanted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", metavar="SEED", help="run the tests and only two of the other parts")
    seed = parser.parse_args().share
    parts = [PARTS[0], *random.Random(seed).sample(PARTS[1:], 2)] if seed else PARTS
    archive, results = bundle.pack(), ROOT / "build" / "gpu-rehearsal"
    _set_up_host()
    shutil.rmtree(results, ignore_errors=True)
    with tempfile.TemporaryDirectory() as name:
        _run("tar", "-xf", archive, "-C", name)
        checkout, driver = Path(name, "kernelfarm"), Path(name, "driver")
        _run(sys.executable, checkout / "tests/standin/build.py", driver, "--no-pycuda")
        environment = {
            "PATH": f"{HOST}/python/bin:{HOST}/toolkit/nvidia/cu13/bin:{os.environ['PATH']}",
            "HOME": name,
            "PIP_NO_INDEX": "1",
            "LD_LIBRARY_PATH": str(driver),
            "PYTHONPATH": str(checkout / "tests/standin"),
            "STANDIN_GPUS": "Stand-in H100:sm_90",
        }
        command = ["make", "gpu", f"GPU_OPTIONS=--small --to '{results}' {' '.join(parts)}"]
        status = subprocess.run(command, cwd=checkout, env=environment).returncode
        # That Python lacks torch and Triton, which are slow to install. This one has them after `make install`.
        environment |= {"PATH": os.environ["PATH"], "PYTHONPATH": f"{checkout}:{environment['PYTHONPATH']}"}
        for part in (each for each in parts if each.startswith("triton")):
            Summary(results, part).begin()
            command = [sys.executable, "-m", "benchmarks.gpu.parts", part, str(results), "--small"]
            status |= subprocess.run(command, cwd=checkout, env=environment).returncode
        return status


if __name__ == "__main__":
    sys.exit(main())
