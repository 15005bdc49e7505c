"""How busy a sweep keeps simulated devices, and how many trials a second it can feed. All else is real."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import Targets, print_machine
from tests.support.specs import TEST_KERNELS, arrays, write_toml

_TASKS = 8


def _sweep(devices: int, sleep_s: float, time_s: float, strategy: str) -> tuple[float, float, float]:
    """The busy share of the command's whole time, that time, and the trials a second over its middle half."""
    with tempfile.TemporaryDirectory() as name:
        folder, log = Path(name), Path(name, "sleeps")
        (folder / "reference.py").write_text("def twice(x):\n    return 2 * x\n")
        keys = {
            "target": "c",
            "source": str(TEST_KERNELS / "chaos.c"),
            "entry": "twice",
            "reference": "reference.py:twice",
        }
        shapes, params = [{"N": size + 1} for size in range(_TASKS)], {f"P{at}": list(range(10)) for at in range(8)}
        write_toml(
            folder / "spec.toml", name="simulated", **keys, shapes=shapes, params=params, args=arrays("yx", ["N"])
        )
        write_toml(folder / "sweep.toml", specs=["spec.toml"], time=time_s, strategy=strategy)
        simulated = json.dumps({"devices": devices, "sleep_s": sleep_s, "log": str(log)})
        environment = {"PYTHONPATH": str(Path(__file__).parent / "simulated_node"), "SIMULATED": simulated}
        command, began = [sys.executable, "-m", "farm", "sweep", "sweep.toml", "--db", "farm.db", "--json"], time.time()
        done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
        wall_s = time.time() - began
        if done.returncode or [each["verdict"] for each in json.loads(done.stdout)] != ["new"] * _TASKS:
            raise SystemExit(done.stderr)
        sleeps = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
        middle = sum(0.25 < (ended - began) / wall_s < 0.75 for _, ended in sleeps)
        return sum(seconds for seconds, _ in sleeps) / devices / wall_s, wall_s, middle / (wall_s / 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=float, default=300, help="seconds for each sweep whose candidates sleep")
    parser.add_argument("--devices", type=int, nargs="*", default=[1, 8, 32])
    options, targets = parser.parse_args(), Targets()
    print_machine()
    for devices in options.devices:
        busy, wall_s, rate = _sweep(devices, 2, options.time, "auto")
        print(f"{devices} devices, 2 s a candidate: {busy:.1%} busy over {wall_s:.0f} s; {rate:.1f} trials a second")
        targets.at_least(f"busy share of {devices}", busy, 0.9)
        targets.at_most("wall time over the budget", wall_s / options.time, 1)
    for strategy in ("auto", "random"):
        print(f"32 devices that take no time, {strategy}: {_sweep(32, 0, 60, strategy)[2]:.0f} trials a second")
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
