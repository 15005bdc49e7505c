"""Skips the tests that need a program which is not installed. Under CI, which installs them all, they fail."""

import functools
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import hosts, postgres

WASM = ("clang", "wasm-ld")
NVCC = ("gcc", "g++")  # which it calls


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def has(*programs):
    return all(map(shutil.which, programs))


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        lacking(f"needs {', '.join(missing)}")


@functools.cache
def has_opencl():
    """Asked of the driver itself, in another process: one that has loaded a driver cannot fork."""
    code = (
        "import pyopencl as cl; cl.Program(cl.create_some_context(False), 'kernel void k() {}').build(cache_dir=False)"
    )
    environment = {**os.environ, "POCL_KERNEL_CACHE": "0"}
    return not subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True).returncode


def require_for(target):
    """What running code of that target needs."""
    if target == "wasm":
        require(*WASM)
    elif target == "opencl" and not has_opencl():
        lacking("needs an OpenCL driver that knows this CPU, such as pocl-opencl-icd")


def require_postgres():
    if postgres.programs() is None:
        lacking("Postgres is not installed")


def require_hosts(*programs):
    """Hosts in namespaces of their own, with Postgres and these programs."""
    require_postgres()
    if reason := hosts.lacking(*programs):
        lacking(reason)
