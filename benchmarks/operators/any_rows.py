"""One export of a generated matmul for M from 1 to 2,048, beside tuning each M for itself, and beside OpenBLAS."""

from benchmarks.operators import openblas  # isort: skip. It sets OpenBLAS up before NumPy loads that

import ctypes
import functools
import json
import statistics
import tomllib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import threadpoolctl

from benchmarks.measuring import aligned, in_turns, new_folder, run_python
from benchmarks.report import benchmark, targets

SPEC = Path(__file__).parents[2] / "configs/generated/matmul_any_rows.toml"
_ROUNDS = 7


def _untuned(count: int, ends: Sequence[int], tuned: Collection[int]) -> list[int]:
    """Evenly spaced in their logarithm. One that was tuned, or is taken, gives way to the nearest that is free."""
    low, high = ends
    free = [rows for rows in range(low, high + 1) if rows not in tuned]
    found = []
    for wanted in np.geomspace(low, high, count):
        found.append(nearest := min(free, key=lambda rows: abs(np.log(rows / wanted))))
        free.remove(nearest)
    return sorted(found)


def _tuned(folder: Path, spec: Path, name: str, time: str) -> tuple[float, Callable[..., int]]:
    """Its seconds, and the C dispatcher of its export."""
    seconds = 0.0
    if not (folder / name).exists():
        seconds, _ = run_python(folder, "-m", "farm", "tune", spec, "--time", time, "--db", f"{name}.db", "--json")
        run_python(folder, "-m", "farm", "export", name, "--to", name, "--db", f"{name}.db", "--json")
    return seconds, ctypes.CDLL(str(folder / name / "kernel.so"))[f"{name}_dispatch"]


@benchmark
def main(time: str = "3m", each: str = "8s", points: int = 30, folder: Path | None = None) -> None:
    """--time is for the range, and --each for each of so many --points. A --folder keeps the exports for reuse."""
    (folder := (folder or new_folder()).absolute()).mkdir(exist_ok=True)
    spec = tomllib.loads(SPEC.read_text())
    (fixed,), name = spec["shapes"], spec["name"]
    seconds, dynamic = _tuned(folder, SPEC, name, time)
    (tree,) = json.loads((folder / name / "kernel.json").read_text())["trees"]
    _, results = run_python(folder, "-m", "farm", "best", name, "--db", f"{name}.db", "--json")
    tuned = sorted(result["shape"]["M"] for result in results)
    print(f"tuned for {time}, {seconds:.0f} s in all, at M = {', '.join(map(str, tuned))}")
    print(f"{len(tree['winners'])} binaries, with an expected loss of {tree['expected_loss']:.1%}", flush=True)

    rows, (n, k) = _untuned(points, spec["dynamic"]["M"], tuned), (fixed["N"], fixed["K"])
    shapes = ", ".join(f"{{ M = {m}, N = {n}, K = {k} }}" for m in rows)
    (own_spec := folder / "each.toml").write_text(f'name = "each"\ntarget = "c"\nop = "matmul"\nshapes = [{shapes}]\n')
    _, static = _tuned(folder, own_spec, "each", each)

    generator, losses, speedups = np.random.default_rng(0), [], []
    b = aligned(generator.uniform(-1, 1, (k, n)))
    print(f"{'M':>5} {'GFLOP/s':>8} {'time over its own winner':>25} {'speed over OpenBLAS':>20}")
    for m in rows:
        a, ours, own, theirs = (aligned(generator.uniform(-1, 1, (m, size))) for size in (k, n, n, n))
        passed = [*map(ctypes.c_int64, (m, n, k)), *(ctypes.c_void_p(its.ctypes.data) for its in (a, b))]
        calls = {
            "range": functools.partial(dynamic, *passed, ctypes.c_void_p(ours.ctypes.data)),
            "own": functools.partial(static, *passed, ctypes.c_void_p(own.ctypes.data)),
            "openblas": functools.partial(np.matmul, a, b, out=theirs),
        }
        with threadpoolctl.threadpool_limits(1, user_api="blas"):
            times = in_turns(openblas.turn_s, calls, _ROUNDS)
        for found in ours, own:
            np.testing.assert_allclose(found, theirs, rtol=1e-4, atol=1e-4 * k**0.5)
        losses.append(float(np.median(times["range"] / times["own"])))
        speedups.append(float(np.median(times["openblas"] / times["range"])))
        print(f"{m:5} {2e-9 * m * n * k / np.median(times['range']):8.1f} {losses[-1]:25.3f} {speedups[-1]:20.2f}")
    print(f"against {openblas.peer()}; the greatest loss against tuning one M is {max(losses) - 1:.1%}")
    targets.at_most("loss against tuning each M, in the geometric mean", statistics.geometric_mean(losses) - 1, 0.05)
    targets.at_least("speed over OpenBLAS, in the geometric mean", statistics.geometric_mean(speedups), 1.3)
    targets.at_least("least speed over OpenBLAS", min(speedups), 0.9)
