"""The environment in which a process finds the stand-in driver, and perhaps the real pycuda."""

import os
import sys
import sysconfig
from pathlib import Path

from ptxopt.emulator import native
from tests.support import tools
from tests.support.project import ROOT

BUILT = Path(sys.prefix) / "standin"


def require_tritons_launcher():
    """Triton compiles it on first use."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        tools.lacking("Triton's launcher needs Python's headers")


def environment(gpus="Stand-in 3090:sm_86", binding="ctypes", **more):
    if not (BUILT / "libcuda.so.1").exists():
        tools.lacking("the stand-in driver is not built; run `make install`")
    native.runtime()  # else the stand-in builds it in the first launch, within that candidate's deadline
    folders = [ROOT / "tests" / "standin", ROOT]  # an installation has neither `tests` nor `benchmarks`
    if binding == "pycuda":
        folders.append(BUILT / "with_pycuda")
        if not folders[-1].exists():
            tools.lacking("needs pycuda, which `make install` builds where it finds g++ and Python's headers")
    folders += filter(None, [os.environ.get("PYTHONPATH")])
    paths = {"LD_LIBRARY_PATH": str(BUILT), "PYTHONPATH": ":".join(map(str, folders))}
    return {**paths, "STANDIN_GPUS": gpus, **{name: str(value) for name, value in more.items()}}
