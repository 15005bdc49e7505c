"""How benchmarks run the `farm` command, build C, and time calls."""

import atexit
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from farm.targets.c import toolchain as c_toolchain
from farm.workers.arrays import Array


def new_folder() -> Path:
    """An empty folder that lasts until the benchmark ends."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    return Path(folder)


def run_python(
    folder: Path, *arguments: object, status: Callable[[Any], int] = lambda _: 0, **variables: str
) -> tuple[float, Any]:
    """Runs with its store and cache in `folder`. Returns its seconds and its JSON, for which `status` must be right."""
    environment = {**os.environ, "FARM_CACHE": str(folder), "FARM_DB": "farm.db", **variables}
    command, began = [sys.executable, "-P", *map(str, arguments)], time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if not done.stdout or done.returncode != status(printed := json.loads(done.stdout)):
        raise SystemExit(done.stderr)
    return time.perf_counter() - began, printed


def c_library(source: Path, *flags: str) -> ctypes.CDLL:
    library = new_folder() / "library.so"
    subprocess.run([*c_toolchain.compiler(), *flags, "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def aligned(values: Array) -> Array:
    """A copy in float32, at a multiple of 64 bytes."""
    memory = np.empty(values.size + 16, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][: values.size].reshape(values.shape)
    array[...] = values
    return array


def seconds(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    call()
    return clock() - began


def in_turns(timer: Callable[[Any], float], calls: Mapping[str, Any], rounds: int) -> dict[str, Array]:
    """Each call's time in each round. Every other round runs backwards, so that drift cancels in the ratios."""
    found = [{name: timer(calls[name]) for name in sorted(calls, reverse=turn % 2 == 1)} for turn in range(rounds)]
    return {name: np.array([each[name] for each in found]) for name in calls}
