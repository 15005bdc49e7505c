"""Runs other people's tensor-core code on the emulator, so that it cannot share a wrong layout with our generator."""

import ctypes
import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import KERNELS, ROOT
from benchmarks.measuring import new_folder
from benchmarks.report import benchmark, targets
from farm.targets.cuda import toolkit
from farm.workers.arrays import Array, dtype_of
from kernelgen.sparse.format import VALID_PLACES
from tests import corpus
from tests.support.ptx import launcher

_TRITON_TYPES = {"float16": "*fp16", "bfloat16": "*bf16", "float32": "*fp32", "int8": "*i8", "int32": "*i32"}
_CUTLASS_TYPES = {4: ("cutlass::int4b_t", "int32_t"), 8: ("int8_t", "int32_t"), 16: ("cutlass::half_t", "float")}


@dataclass(frozen=True)
class TritonProduct:
    capability: int
    dtypes: tuple[str, str]  # of the operands, and of the result
    shape: tuple[int, int, int]
    tile: tuple[int, int, int]
    warps: int
    stages: int
    is_turned: bool = False  # whether B is stored by columns

    def request(self) -> dict[str, Any]:
        names = ("M", "N", "K", "ROWS", "COLUMNS", "DEPTH", "TURNED")
        return {
            "capability": self.capability,
            "types": [_TRITON_TYPES[each] for each in (self.dtypes[0], *self.dtypes)],
            "sizes": dict(zip(names, (*self.shape, *self.tile, self.is_turned), strict=True)),
            "options": {"num_warps": self.warps, "num_stages": self.stages},
        }


def compile_with_triton(python: Path, products: Sequence[TritonProduct]) -> list[dict[str, Any]]:
    """Each one's `ptx`, `cubin`, `shared` bytes and Triton's `version`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(python), "-P", str(ROOT / "tests/corpus/triton_products.py"), folder]
        subprocess.run(command, input=json.dumps([each.request() for each in products]), text=True, check=True)
        return [
            json.loads(Path(folder, f"{at}.json").read_text())
            | {kind: Path(folder, f"{at}.{kind}").read_bytes() for kind in ("ptx", "cubin")}
            for at in range(len(products))
        ]


def _triton_agrees(product: TritonProduct, built: Mapping[str, Any]) -> bool:
    """Small whole numbers, which every type multiplies and sums exactly."""
    (m, n, k), generator = product.shape, np.random.default_rng(0)
    a, b = (generator.integers(-3, 4, shape) for shape in ((m, k), (k, n)))
    given = [np.ascontiguousarray(each, dtype_of(product.dtypes[0])) for each in (a, b.T if product.is_turned else b)]
    c, blocks = np.zeros((m, n), dtype_of(product.dtypes[1])), m // product.tile[0] * n // product.tile[1]
    launch = launcher(built["ptx"], None, *given, c, np.uint64(0), np.uint64(0))
    counts = launch(blocks, 32 * product.warps, shared=built["shared"], unwritten=0xFF).totals
    return counts.get("tensor_work", 0) > 0 and np.array_equal(c, a @ b)


def _cutlass_agrees(headers: Path, bits: int) -> bool:
    element, total = _CUTLASS_TYPES[bits]
    flags = ["-std=c++17", "-w", f"-DELEMENT={element}", f"-DSUM={total}", f"-DBITS={bits}"]
    flags += [f"-I{each}" for each in (headers / "include", headers / "tools/util/include", *toolkit.include_folders())]
    source, library = KERNELS / "cutlass_sparse.cu", new_folder() / "host.so"
    subprocess.run(["g++", *flags, "-fpermissive", "-shared", "-fPIC", "-x", "c++", source, "-o", library], check=True)
    text, prepare = (
        corpus.nvcc(source, *flags, "--expt-relaxed-constexpr", arch="sm_80"),
        ctypes.CDLL(str(library)).prepare,
    )

    def stored(values: Array) -> Array:
        if bits == 4:
            return np.asarray((values[:, ::2] & 15) | (values[:, 1::2] & 15) << 4, np.uint8)
        return values.astype(np.int8 if bits == 8 else np.float16)

    k, generator = 4096 // bits, np.random.default_rng(bits)
    kept, b = (generator.integers(-8, 8, shape) for shape in ((64, k // 2), (64, k)))
    plain = generator.choice(np.array(VALID_PLACES, np.uint8), (64, k // (16 if bits == 4 else 8)))
    dense, reordered, values = stored(np.zeros((64, k), int)), np.zeros_like(plain), stored(kept)
    prepare(values.ctypes, plain.ctypes, k, dense.ctypes, reordered.ctypes)
    a = dense if bits > 4 else ((dense[..., None] >> np.array([0, 4]) & 15 ^ 8) - 8).reshape(64, k)
    c = np.zeros((64, 64), np.float32 if bits == 16 else np.int32)
    launcher(text, None, values, stored(b), c, reordered, np.int32(k))(1, 128, shared=96 << 10, unwritten=0xFF)
    return bool(c.any()) and np.array_equal(c, a.astype(int) @ b.T)


@benchmark
def main(python: Path) -> None:
    """PYTHON has triton and nvidia-cutlass."""
    wrong = 0
    types = [("float16", "float16"), ("bfloat16", "float32"), ("float32", "float32"), ("int8", "int32")]
    products = [
        TritonProduct(capability, dtypes, (64, 128, 256), (32, 64, 64), 4, stages, is_turned)
        for dtypes in types
        for capability, stages, is_turned in ((80, 3, False), (86, 2, True), (120, 1, False))
    ]
    for product, built in zip(products, compile_with_triton(python, products), strict=True):
        wrong += not (agrees := _triton_agrees(product, built))
        print(f"Triton {built['version']}, {product}: {'agrees' if agrees else 'DIFFERS'}", flush=True)
    finder = "import importlib.util; print(importlib.util.find_spec('cutlass_library').submodule_search_locations[0])"
    headers = Path(subprocess.check_output([python, "-c", finder], text=True).strip(), "source")
    for bits in _CUTLASS_TYPES:
        wrong += not (agrees := _cutlass_agrees(headers, bits))
        print(f"CUTLASS's sparse GEMM of {bits} bits: {'agrees' if agrees else 'DIFFERS'}", flush=True)
    targets.at_most(f"of {len(products) + len(_CUTLASS_TYPES)} kernels, those that differ from NumPy", wrong, 0)
