"""The parts that compare the farm with `triton.autotune` on lists of over a thousand configs."""

import collections
import importlib.util
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu.peers import judged
from benchmarks.gpu.triton_spaces import KERNELS
from benchmarks.gpu.triton_tables import Table, do_bench_options, fill
from benchmarks.gpu.tuning import Tuning
from farm.records.candidate import Config, assignments
from farm.targets.cuda.runner import CudaRunner

_FILLING_S = 380  # the chunks that are under way then have until the part's limit
_TURNS = 9


def _tables(tuning: Tuning) -> list[Table]:
    if not all(map(importlib.util.find_spec, ("torch", "triton"))):
        tuning.summary.note("kernels", "skipped: needs torch and Triton")
        return []
    device = CudaRunner.devices(None)[0].name
    return [Table(tuning.summary.folder, kernel, device, tuning.is_small) for kernel in KERNELS]


def _their_winner(table: Table) -> dict[str, Any]:
    """The autotuner checks nothing, so it may be a wrong one."""
    timed = [row for row in table.rows if row["time_ms"] is not None]
    return min(timed, key=lambda row: float(row["time_ms"]))


def triton_tables(tuning: Tuning) -> None:
    if not (tables := _tables(tuning)):
        return
    with tempfile.TemporaryDirectory() as name:
        fill(tables, Path(name), _FILLING_S)
        for table in tables:
            if left := len(table.left):
                tuning.summary.note(table.kernel, f"unfinished: run this part again for the last {left} configs")
                continue
            shape, device = assignments(table.rows[0]["shape"]), CudaRunner.devices(None)[0].name
            importing = ["import", table.path, "--kernel", table.kernel, "--shape", shape, "--device", device]
            tuning.farm(Path(name, table.path.name), *importing)
            statuses = collections.Counter(row["status"] for row in table.rows)
            figures = {"table": table.path.name, "shape": shape, "device": device, "statuses": statuses}
            tuning.summary.note(table.kernel, figures | {"winner": _their_winner(table)})
            tuning.has_failed |= "wrong_result" in statuses


def _side_by_side(table: Table, *configs: Config) -> list[float]:
    """In turns, by the autotuner's own measure."""
    import triton.testing

    from benchmarks.gpu.triton_kernels import case_of

    case, options = case_of(table.kernel, table.is_small), do_bench_options(table.is_small)
    if not case.is_right(configs[0], case.expected()):
        raise AssertionError(f"the farm's winner {assignments(configs[0])} disagrees with torch")

    def time_ms(config: Config) -> float:
        return float(triton.testing.do_bench(lambda: case.launch(config), return_mode="median", **options))

    turns = [list(map(time_ms, configs)) for _ in range(1 if table.is_small else _TURNS)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def triton_race(tuning: Tuning) -> None:
    """The farm has its default budget, and its wall time is that of the whole command, start-up included."""
    for table in _tables(tuning)[-1 if tuning.is_small else 0 :]:
        if table.left:
            tuning.summary.note(table.kernel, "skipped: needs the whole table of the part triton_tables")
            continue
        with tempfile.TemporaryDirectory() as name:
            # The stand-in's emulator is in the farm's cache too, and is slow to build again.
            cold = {"FARM_CACHE": f"{name}/farm", "TRITON_CACHE_DIR": f"{name}/triton"}
            caches = {} if tuning.is_small else cold
            os.environ.update(caches)
            tuning.environment |= caches
            script, place = Path(__file__).with_name("triton_kernels.py"), Path(name, table.kernel)
            began, arguments = time.perf_counter(), [table.kernel, *["--small"] * tuning.is_small]
            (winner,) = tuning.farm(place, "tune", script, "--seed", 0, "--", *arguments)
            ours_s, theirs_s = time.perf_counter() - began, sum(row["seconds"] for row in table.rows)
            tuning.summary.add_trials(trials := tuning.farm(place, "trials"))
            ours, theirs = {key: winner["config"][key] for key in table.configs[0]}, _their_winner(table)["config"]
            ours_ms, theirs_ms = _side_by_side(table, ours, theirs)
        searched = sum(each["purpose"] == "search" for each in trials)
        gap, share = ours_ms / theirs_ms, ours_s / theirs_s
        figures = {
            "farm": {"configs": searched, "wall_s": ours_s, "winner": ours, "side_by_side_ms": ours_ms},
            "autotune": {
                "configs": len(table.rows),
                "wall_s": theirs_s,
                "winner": theirs,
                "side_by_side_ms": theirs_ms,
            },
            **judged("the winner's time over the autotuner's", gap, gap <= 1.02, 1.02),
            **judged("wall time over the autotuner's", share, share <= 0.1, 0.1),
        }
        tuning.summary.note(table.kernel, figures)
