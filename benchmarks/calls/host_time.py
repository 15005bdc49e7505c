"""The host's time for a call of a winner that adds two vectors.

On the CPU, `farm.load` is beside a hand-written ctypes wrapper of the same binary. On a driver that does nothing, it is
beside a warm launch of the same kernel in Triton, and `farm.use` is beside `triton.autotune` with a warm cache.
"""

import ctypes
import importlib.util
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import farm
from benchmarks import KERNELS, ROOT
from benchmarks.calls.timing import microseconds
from benchmarks.measuring import new_folder, run_python
from benchmarks.report import benchmark, targets
from farm.records.export import read_export
from farm.targets.c import toolchain as c_toolchain
from tests.support.project import toml

_CPU_SIZES, _GPU_SIZE = (256, 1 << 18), 256
_EMULATOR = ("--device", "emulator:sm_80")
_PAIRS = {
    "farm.load, out=": "Triton",
    "farm.load, array interface, out=": "Triton",
    "farm.load, allocating": "Triton, allocating",
    "farm.use": "triton.autotune",
    "farm.use, untuned key": "triton.autotune, untuned key",
    "farm.use, one config": "triton.autotune, one config",
}


def _spec(folder: Path, source: str, sizes: tuple[int, ...], **keys: Any) -> Path:
    arrays = [
        {"name": name, "dtype": "float32", "shape": ["N"], "role": "out" if name == "z" else "in"} for name in "zxy"
    ]
    keys |= {"name": "add", "source": str(KERNELS / source), "entry": "add", "shapes": [{"N": n} for n in sizes]}
    (path := folder / "spec.toml").write_text(
        toml(keys | {"args": [*arrays, {"name": "n", "dtype": "int32", "value": "N"}]})
    )
    return path


def _exported(folder: Path, tuned: Callable[[Path], Path], *options: str) -> Path:
    if not (folder / "out").exists():
        folder.mkdir(parents=True, exist_ok=True)
        run_python(folder, "-m", "farm", "tune", tuned(folder), "--trials", 2, "--json", *options)
        run_python(folder, "-m", "farm", "export", "add", "--to", "out", "--json")
    return folder / "out"


def _on_the_cpu(export: Path, number: int) -> None:
    (winner,) = read_export(export / str(number))
    size, kernel = winner.shape["N"], farm.load(export)
    entry = ctypes.CDLL(str(export / f"{number}/kernel.so"))[winner.launches[0].function]
    entry.restype, entry.argtypes = None, [*[ctypes.c_void_p] * 3, ctypes.c_int]

    def for_numpy(x: Any, y: Any) -> Any:
        z = np.empty(size, np.float32)
        entry(z.ctypes.data, x.ctypes.data, y.ctypes.data, size)
        return z

    def for_torch(x: Any, y: Any) -> Any:
        z = torch.empty(size, dtype=torch.float32)
        entry(z.data_ptr(), x.data_ptr(), y.data_ptr(), size)
        return z

    def compare(library: str, wrapper: Callable[[Any, Any], Any], x: Any, y: Any) -> None:
        assert (kernel(x, y) == x + y).all()
        assert (wrapper(x, y) == x + y).all()
        ours, theirs = microseconds({"ours": lambda: kernel(x, y), "theirs": lambda: wrapper(x, y)}).values()
        targets.at_most(f"{library}, N={size}: farm.load {ours:.1f} us over ctypes {theirs:.1f} us", ours / theirs, 2)

    # As malloc leaves most arrays: 16 bytes past the alignment that the kernel was tuned with.
    memory = [np.random.default_rng(seed).random(size + 16, np.float32) for seed in (0, 1)]
    compare("NumPy", for_numpy, *(each[(16 - each.ctypes.data) % 64 // 4 :][:size] for each in memory))
    compare("torch", for_torch, torch.rand(size), torch.rand(size))


def _build_null_driver(folder: Path) -> None:
    """With every function that the farm or Triton names, in each version that a header may map it to."""
    triton = Path(str(importlib.util.find_spec("triton").origin)).parent  # type: ignore[union-attr]
    users = [*(triton / "backends/nvidia").glob("driver.*"), ROOT / "farm/targets/cuda/libcuda.py"]
    names = {name for path in users for name in re.findall(r"\bcu[A-Z][A-Za-z0-9]+", path.read_text())}
    rest = (
        f"__attribute__((weak)) int {name}{end}(void) {{ return 0; }}" for name in names for end in ("", "_v2", "_v3")
    )
    (folder / "rest.c").write_text("\n".join(rest))
    flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", str(folder / "libcuda.so.1")]
    subprocess.run([*c_toolchain.compiler(), *flags, KERNELS / "null_driver.c", folder / "rest.c"], check=True)


def _on_a_null_driver(folder: Path) -> None:
    keys = {"target": "cuda", "launch": {"grid": 1, "block": "N"}, "transforms": False}
    cuda = _exported(folder / "cuda", lambda its: _spec(its, "add.cu", (_GPU_SIZE,), **keys), *_EMULATOR)
    triton = _exported(folder / "triton", lambda _: Path(__file__).with_name("triton_kernels.py"), *_EMULATOR)
    if not (folder / "libcuda.so.1").exists():
        _build_null_driver(folder)
    variables: dict[str, Any] = dict.fromkeys(
        ("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(folder)
    )
    variables |= {"NULL_DRIVER_NAME": read_export(triton)[0].device}
    variables |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])}
    _, found = run_python(folder, "-m", "benchmarks.calls.null_gpu", cuda, triton, **variables)
    for ours, theirs in _PAIRS.items():
        what = f"{ours} {found[ours]:.1f} us over {theirs} {found[theirs]:.1f} us"
        targets.at_most(what, found[ours] / found[theirs], 1)


@benchmark
def main(keep: Path | None = None, cpu: bool = True, gpu: bool = True) -> None:
    """--keep names a folder in which the exports stay for the next run."""
    folder = keep.absolute() if keep else new_folder()
    if cpu:
        export = _exported(folder / "c", lambda its: _spec(its, "add.c", _CPU_SIZES, target="c"))
        for number in range(len(_CPU_SIZES)):
            _on_the_cpu(export, number)
    if gpu:
        _on_a_null_driver(folder)
