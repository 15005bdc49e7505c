"""Checks the default and some random configs of every spec in configs/ on all data sets. None may be rejected.

Each runs at its spec's first shape, with sizes cut down for the stand-ins of a GPU.
"""

import asyncio
import time
from pathlib import Path

from benchmarks import CONFIGS
from benchmarks.report import Names, benchmark, targets
from tests.support.sound_configs import failures


@benchmark
def main(specs: Names = None, configs: int = 12) -> None:
    """--configs counts the random ones of each spec."""
    total, failed = 0, 0
    for spec in map(Path, specs) if specs else sorted(set(CONFIGS.rglob("*.toml")) - {CONFIGS / "nightly.toml"}):
        began, (checked, found) = time.monotonic(), asyncio.run(failures(spec, configs))
        print(f"{spec.name}: {checked} configs in {time.monotonic() - began:.0f} s", *found, sep="\n  ", flush=True)
        total, failed = total + checked, failed + len(found)
    targets.at_most(f"failures of {total} configs", failed, 0)
