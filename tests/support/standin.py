"""The environment in which a process finds the real pycuda, on the stand-in driver."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.project import ROOT

BUILT = Path(sys.prefix) / "standin"


def environment(gpus="Stand-in 3090:sm_86", **more):
    if not (BUILT / "libcuda.so.1").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the stand-in driver is not built; run `make install`")
    paths = {"LD_LIBRARY_PATH": str(BUILT), "PYTHONPATH": f"{BUILT}:{ROOT / 'tests' / 'standin'}"}
    return {**paths, "STANDIN_GPUS": gpus, **more}
