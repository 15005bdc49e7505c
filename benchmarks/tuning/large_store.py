"""Whether `farm import` and `farm report` grow no faster than the trials, from 100,000 to a million made-up ones."""

import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.report import benchmark, targets
from benchmarks.tuning.scaling import FARM, run_measured

_NAMES = [f"P{digit}" for digit in range(6)]
_TASKS = 500


def _results(count: int) -> Iterator[tuple[int, dict[str, int], float | None]]:
    generator = random.Random(0)
    for number in range(count):
        config = dict(zip(_NAMES, map(int, f"{number * 7919 % 10**6:06}"), strict=True))
        time_ms = 1 + sum((value - 4) ** 2 / (9 + at) for at, value in enumerate(config.values())) + generator.random()
        yield number, config, None if number % 19 == 3 else time_ms


def _cache(count: int) -> Iterator[str]:
    """Of one task."""
    yield json.dumps({"device_name": "GPU", "kernel_name": "made_up", "tune_params_keys": _NAMES})[:-1] + ', "cache": {'
    for number, config, time_ms in _results(count):
        yield f'{"," * bool(number)}"{number}": {json.dumps(config | {"time": time_ms or "RuntimeFailedConfig"})}\n'
    yield "}}"


def _t4(count: int) -> Iterator[str]:
    """Of many."""
    yield '{"results": ['
    for number, config, time_ms in _results(count):
        result: dict[str, Any] = {"configuration": config, "invalidity": "correct" if time_ms else "compile"}
        result["times"] = {"runtimes": [time_ms] * bool(time_ms)}
        result["kernelfarm"] = {"kernel": "made_up", "device": "GPU", "shape": {"N": number % _TASKS}, "transforms": []}
        yield "," * bool(number) + json.dumps(result) + "\n"
    yield "]}"


@benchmark
def main() -> None:
    for title, write in (("a cache of one task", _cache), (f"T4 of {_TASKS} tasks", _t4)):
        figures = []
        for count in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as folder:
                file, db, page = (Path(folder, name) for name in ("results.json", "farm.db", "report.html"))
                with file.open("w") as stream:
                    stream.writelines(write(count))
                figures.append(its := [*run_measured([*FARM, "import", file, "--db", db])])
                its += run_measured([*FARM, "report", "--to", page, "--db", db])
                size_mb = page.stat().st_size / 1e6
            line = "{}, {:,}: import {:.1f} s, {:.0f} MiB; report {:.1f} s, {:.0f} MiB, {:.1f} MB"
            print(line.format(title, count, *its, size_mb))
        for what, small, large in zip(
            ("import's time", "its memory", "report's time", "its memory"), *figures, strict=True
        ):
            targets.at_most(f"{what}, for ten times the trials", large / small, 10)
        targets.at_most("the report's MB", size_mb, 10)
