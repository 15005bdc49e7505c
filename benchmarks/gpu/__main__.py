"""Runs the tests and the benchmarks that need a GPU, the most valuable first. It needs only Python and a driver.

Each part ends within eight minutes. Results go to summary.json and trials.csv as they come, and a part that is run
again replaces its own. Only triton_tables goes on where it stopped.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import ROOT
from benchmarks.gpu import packages
from benchmarks.gpu.summary import Summary

PARTS = (
    "tests",
    "float16",
    "bfloat16",
    "gelu",
    "sgemm",
    "do_bench",
    "gemms",
    "transforms",
    "int6",
    "triton_tables",
    "triton_race",
    "ray",
)
_LIMIT_S = 470


def _run(command: list[str], environment: dict[str, str]) -> str:
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        return "failed" if process.wait(_LIMIT_S) else "done"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--to", type=Path, default=ROOT / "build" / "gpu-results", metavar="DIR")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the command itself")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    folder, environment, outcomes = options.to.absolute(), packages.provide(), []
    for part in options.parts or PARTS:
        summary, began = Summary(folder, part), time.monotonic()
        summary.begin()
        command = [sys.executable, "-m", "benchmarks.gpu.parts", part, str(folder), *["--small"] * options.small]
        outcomes.append(_run(command, environment))
        summary.note("outcome", {"status": outcomes[-1], "seconds": round(time.monotonic() - began)})
    return int(set(outcomes) != {"done"})


if __name__ == "__main__":
    sys.exit(main())
