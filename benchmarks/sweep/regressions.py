"""Whether sweeps of real kernels on this machine report a planted slow-down every time, and nothing else ever."""

import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks import KERNELS
from benchmarks.measuring import new_folder, run_python
from benchmarks.report import benchmark, targets
from tests.support.specs import square_spec, write_toml

_CALM, _PLANTED, _PERCENT = 20, 10, 15
# One is bound by arithmetic, one by the caches, and one by memory.
_CASES = (("tiled_matmul", 256, [128, 256]), ("transposed_sum", 240, [120, 240]), ("transposed_sum", 1440, [120, 240]))


def _is_regression(result: dict[str, Any]) -> bool:
    return bool(result["verdict"] == "regression")


def _sweep(folder: Path, percent: int, edit: int) -> list[dict[str, Any]]:
    for number, (kernel, size, widths) in enumerate(_CASES):
        shutil.copy(KERNELS / f"{kernel}.c", folder)
        source = (KERNELS / "slowed.c").read_text().replace("KERNEL", f'"{kernel}.c"').replace("SLOWDOWN", str(percent))
        (folder / f"{number}.c").write_text(f"{source}/* edit {edit} */\n")
        keys = {"name": f"{kernel}_{size}", "entry": "slowed", "params": {"X": [4, 8], "Y": widths, "Z": [2]}}
        square_spec(folder / f"{number}.toml", folder / f"{number}.c", size, None, **keys)
    write_toml(folder / "sweep.toml", specs=["?.toml"], time="30s", trials=4)
    command = ["-m", "farm", "sweep", "sweep.toml", "--json"]
    _, results = run_python(folder, *command, status=lambda found: 3 * any(map(_is_regression, found)))
    assert len(results) == len(_CASES), results
    told = (f"{each['time_ms']:8.4f} ms {each['ratio'] or 1:.2f} {each['verdict']:10}" for each in results)
    print(f"{percent:2}%", *told, file=sys.stderr)
    return list(results)


@benchmark
def main() -> None:
    _sweep(folder := new_folder(), 0, 0)
    calm = [result for _ in range(_CALM) for result in _sweep(folder, 0, 0)]
    planted, mended = [], []
    for edit in range(1, _PLANTED + 1):
        planted += _sweep(folder, _PERCENT, edit)
        mended += _sweep(folder, 0, edit)
    for title, results in (("nothing changed", calm), (f"{_PERCENT}% slower", planted), ("mended", mended)):
        verdicts, ratios = [each["verdict"] for each in results], [each["ratio"] for each in results if each["ratio"]]
        counts = ", ".join(f"{verdicts.count(word)} {word}" for word in dict.fromkeys(verdicts))
        print(f"{title}: {counts}; ratios from {min(ratios):.2f} to {max(ratios):.2f}")
    targets.at_most("false regressions", sum(map(_is_regression, calm + mended)), 0)
    targets.at_least("planted ones reported", sum(map(_is_regression, planted)), len(planted))
