"""Runs `triton.autotune` on a kernel's whole list of configs, and keeps each config's time and what it cost.

One process would compile for longer than a job may last. But the autotuner takes configs one by one, so its wall time
is the sum of theirs. So several processes each compile a few, and then take turns to autotune those on the GPU.
"""

import concurrent.futures
import csv
import functools
import importlib.metadata
import json
import math
import multiprocessing
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu.triton_spaces import configs_of
from farm.records.candidate import Config
from farm.records.digest import digest

_CHUNK = 8  # configs. With only one, the autotuner would time nothing
_gpu: Any = None  # a worker's lock


def do_bench_options(is_small: bool) -> dict[str, float]:
    """The stand-in would take minutes over the calls that fill 100 simulated milliseconds."""
    return {"warmup": 0, "rep": 0} if is_small else {}


def _start(lock: Any, cache: Path) -> None:
    global _gpu
    _gpu, os.environ["TRITON_CACHE_DIR"] = lock, str(cache)


@functools.cache
def _prepared(kernel: str, is_small: bool) -> tuple[Any, Any]:
    """What any first launch costs, such as starting Triton's driver, is left out of the wall time."""
    import torch

    from benchmarks.gpu.triton_kernels import case_of

    with _gpu:
        expected = (case := case_of(kernel, is_small)).expected()
        torch.cuda.synchronize()
    if not is_small:
        case.compile(configs_of(kernel, True)[0])
    return case, expected


def _rows(kernel: str, is_small: bool, configs: list[Config], deadline: float) -> list[dict[str, Any]]:
    if time.time() > deadline:
        return []
    import triton.testing

    case, expected = _prepared(kernel, is_small)
    rows: list[dict[str, Any]] = []
    for config in configs:
        rows.append(row := {"config": config, "shape": case.shape, "time_ms": None, "status": None})
        began = time.perf_counter()
        try:
            case.compile(config)
        except Exception:
            row["status"] = "compile_error"
        row["seconds"] = time.perf_counter() - began
    if not (built := [row for row in rows if not row["status"]]):
        return rows
    options = {"do_bench": functools.partial(triton.testing.do_bench, **do_bench_options(is_small))} if is_small else {}
    with _gpu:
        began = time.perf_counter()
        autotuner = case.autotune([row["config"] for row in (built if built[1:] else built * 2)], **options)
        each_s = (time.perf_counter() - began) / len(built)
        for row, config in zip(built, autotuner.configs, strict=False):
            row["seconds"] += each_s
            if math.isinf(time_ms := autotuner.configs_timings[config][0]):
                row["status"] = "launch_error"
            else:
                row |= {
                    "time_ms": time_ms,
                    "status": "ok" if case.is_right(row["config"], expected) else "wrong_result",
                }
    return rows


class Table:
    """The rows so far, which lie beside the results. Those of another GPU, Triton or source are not taken up."""

    def __init__(self, folder: Path, kernel: str, device: str, is_small: bool) -> None:
        self.kernel, self.is_small, self.configs = kernel, is_small, configs_of(kernel, is_small)
        source = Path(__file__).with_name("triton_kernels.py").read_bytes()
        key = digest(device, importlib.metadata.version("triton"), source, self.configs)[:8]
        self._log, self.path = folder / f"triton_{kernel}.{key}.json", folder / f"triton_{kernel}.csv"
        self.rows: list[dict[str, Any]] = json.loads(self._log.read_text()) if self._log.exists() else []

    @property
    def left(self) -> list[Config]:
        done = [row["config"] for row in self.rows]
        return [config for config in self.configs if config not in done]

    def add(self, rows: list[dict[str, Any]]) -> None:
        self.rows += rows
        (partial := self._log.with_suffix(".partial")).write_text(json.dumps(self.rows))
        partial.replace(self._log)
        with self.path.open("w", newline="") as file:
            csv.writer(file).writerow([*self.configs[0], "time_ms", "status"])
            csv.writer(file).writerows(
                [*row["config"].values(), row["time_ms"] if row["status"] == "ok" else "", row["status"]]
                for row in self.rows
            )


def fill(tables: list[Table], cache: Path, seconds: float) -> None:
    """With an empty `cache`. Half of the cores stay idle, so that a compile takes about as long as it would alone."""
    context, deadline = multiprocessing.get_context("spawn"), time.time() + seconds
    workers = 1 if tables[0].is_small else max(1, len(os.sched_getaffinity(0)) // 2)
    with concurrent.futures.ProcessPoolExecutor(workers, context, _start, (context.Lock(), cache)) as pool:
        chunks = {
            pool.submit(_rows, table.kernel, table.is_small, left[at : at + _CHUNK], deadline): table
            for table, left in ((each, each.left) for each in tables)
            for at in range(0, len(left), _CHUNK)
        }
        for chunk in concurrent.futures.as_completed(chunks):
            if rows := chunk.result():
                chunks[chunk].add(rows)
