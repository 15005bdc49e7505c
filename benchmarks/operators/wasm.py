"""Tunes a generated matmul for WebAssembly from an empty store, with SIMD128 and without, and compares the two."""

import math
import os
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

import farm
from benchmarks.measuring import in_turns, new_folder, seconds
from benchmarks.report import benchmark, targets
from farm.export.exporting import export
from farm.records.candidate import Shape, assignments
from farm.results.answers import Question
from farm.targets.wasm import toolchain as wasm_toolchain
from farm.targets.wasm.instance import Instance
from farm.text.options import parse_shape
from tests.support.specs import write_toml

SCALAR = "-mno-simd128"
ROUNDS = 30


def _tuned(folder: Path, name: str, shape: Shape, flags: list[str], duration: str) -> tuple[Path, str]:
    """The export's folder and its entry."""
    keys = {"name": name, "target": "wasm", "op": "matmul", "dtype": "float32", "shapes": [shape], "flags": flags}
    (result,) = farm.tune(write_toml(folder / f"{name}.toml", **keys), time=duration, db=folder / "farm.db")
    print(f"{name} on {result.device}: {assignments(result.config)}; {result.speedup:.2f}x the default")
    return folder / name, export(folder / "farm.db", Question(name, shape), folder / name, True, print)["entry"]


def _caller(binary: Path, entry: str, shape: Shape) -> Callable[[], object]:
    """Its product is checked first."""
    module, generator = Instance(binary.read_bytes()), np.random.default_rng(0)
    a, b, c = (generator.random([int(shape[size]) for size in sizes], np.float32) for sizes in ("MK", "KN", "MN"))
    addresses = [module.allocate(each.nbytes) for each in (a, b, c)]
    for address, each in zip(addresses, (a, b, c), strict=True):
        module.view(address, each.nbytes).view(np.float32)[:] = each.ravel()
    module.call(entry, *addresses)
    np.testing.assert_allclose(module.view(addresses[2], c.nbytes).view(np.float32), (a @ b).ravel(), 1e-4)
    return lambda: module.call(entry, *addresses)


@benchmark
def main(time: str = "60s", shape: str = "M=512,N=512,K=512") -> None:
    """--time is for tuning each of the two."""
    sizes = parse_shape(shape) or {}
    print(wasm_toolchain.identify())
    os.environ["FARM_CACHE"] = str(folder := new_folder())
    simd, entry = _tuned(folder, "simd", sizes, [], time)
    scalar, scalar_entry = _tuned(folder, "scalar", sizes, [SCALAR], time)
    wasm_toolchain.build_module(simd, [wasm_toolchain.SOURCE], [entry], ["-O2", SCALAR], "scalar.wasm")
    callers = {
        "tuned with SIMD128": _caller(simd / wasm_toolchain.BINARY, entry, sizes),
        "its scalar build": _caller(simd / "scalar.wasm", entry, sizes),
        "tuned as scalar code": _caller(scalar / wasm_toolchain.BINARY, scalar_entry, sizes),
    }
    medians = {name: statistics.median(its) for name, its in in_turns(seconds, callers, ROUNDS).items()}
    tuned, *others = medians.values()
    for name, each in medians.items():
        print(f"  {name}: {each * 1e3:.2f} ms, {2 * math.prod(map(int, sizes.values())) / each / 1e9:.1f} GFLOP/s")
    targets.at_least("ratio to the faster scalar build", min(others) / tuned, 2.5)
