"""Whether sweeps of real kernels on this machine report a planted slow-down every time, and nothing else ever."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import KERNELS
from benchmarks.report import Targets, print_machine
from tests.support.specs import arrays, write_toml

_CALM, _PLANTED, _PERCENT = 20, 10, 15
# One is bound by arithmetic, one by the caches, and one by memory.
_CASES = (("tiled_matmul", 256, [128, 256]), ("transposed_sum", 240, [120, 240]), ("transposed_sum", 1440, [120, 240]))


def _sweep(folder: Path, percent: int, edit: int) -> list[dict[str, Any]]:
    for number, (kernel, size, widths) in enumerate(_CASES):
        shutil.copy(KERNELS / f"{kernel}.c", folder)
        source = (KERNELS / "slowed.c").read_text().replace("KERNEL", f'"{kernel}.c"').replace("SLOWDOWN", str(percent))
        (folder / f"{number}.c").write_text(f"{source}/* edit {edit} */\n")
        keys = {"name": f"{kernel}_{size}", "target": "c", "source": f"{number}.c", "entry": "slowed"}
        params, args = {"X": [4, 8], "Y": widths, "Z": [2]}, arrays(["out", "a", "b"], ["SIZE", "SIZE"])
        write_toml(folder / f"{number}.toml", **keys, shapes=[{"SIZE": size}], params=params, args=args)
    write_toml(folder / "sweep.toml", specs=["?.toml"], time="30s", trials=4)
    command = [sys.executable, "-m", "farm", "sweep", "sweep.toml", "--db", "farm.db", "--json"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"FARM_CACHE": str(folder)}, capture_output=True, text=True
    )
    results: list[dict[str, Any]] = json.loads(done.stdout or "[]")
    if len(results) != len(_CASES) or done.returncode != 3 * any(each["verdict"] == "regression" for each in results):
        raise SystemExit(done.stderr)
    told = (f"{each['time_ms']:8.4f} ms {each['ratio'] or 1:.2f} {each['verdict']:10}" for each in results)
    print(f"{percent:2}%", *told, file=sys.stderr)
    return results


def main() -> int:
    print_machine()
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _sweep(folder, 0, 0)
        calm = [result for _ in range(_CALM) for result in _sweep(folder, 0, 0)]
        planted, mended = [], []
        for edit in range(1, _PLANTED + 1):
            planted += _sweep(folder, _PERCENT, edit)
            mended += _sweep(folder, 0, edit)
    for title, results in (("nothing changed", calm), (f"{_PERCENT}% slower", planted), ("mended", mended)):
        verdicts, ratios = [each["verdict"] for each in results], [each["ratio"] for each in results if each["ratio"]]
        counts = ", ".join(f"{verdicts.count(word)} {word}" for word in dict.fromkeys(verdicts))
        print(f"{title}: {counts}; ratios from {min(ratios):.2f} to {max(ratios):.2f}")
    targets.at_most("false regressions", sum(each["verdict"] == "regression" for each in calm + mended), 0)
    targets.at_least("planted ones reported", sum(each["verdict"] == "regression" for each in planted), len(planted))
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
