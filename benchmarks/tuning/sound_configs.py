"""Checks the default and some random configs of every spec in configs/ on all data sets. None may be rejected.

Each runs at its spec's first shape, with sizes cut down for the stand-ins of a GPU.
"""

import argparse
import asyncio
import sys
import time
from pathlib import Path

from benchmarks import CONFIGS
from benchmarks.report import Targets, print_machine
from tests.support.sound_configs import failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", type=Path)
    parser.add_argument("--configs", type=int, default=12, help="random ones of each spec")
    options, total, failed = parser.parse_args(), 0, 0
    print_machine()
    for spec in options.specs or sorted(path for path in CONFIGS.rglob("*.toml") if path.name != "nightly.toml"):
        began, (checked, found) = time.monotonic(), asyncio.run(failures(spec, options.configs))
        print(f"{spec.name}: {checked} configs in {time.monotonic() - began:.0f} s", *found, sep="\n  ", flush=True)
        total, failed = total + checked, failed + len(found)
    (targets := Targets()).at_most(f"failures of {total} configs", failed, 0)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
