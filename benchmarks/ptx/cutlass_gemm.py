"""CUTLASS 3's warp-specialised GEMM, with TMA and multicast in clusters of 2 by 2, ready to run on the emulator."""

import ctypes
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import KERNELS
from farm.targets.cuda import toolkit
from farm.workers.arrays import as_bytes
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.program import Program
from ptxopt.parser import parse
from ptxopt.tensor_maps import BYTES, Tiling

_CLUSTER = (2, 2, 1)
_SHAPE = (496, 232, 424)  # ragged tiles, four of them for each block, and more steps than stages
_MULTIPROCESSORS = 4
_NUMBER, _ADDRESS, _SIZES = ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64)


def _write_map(to: int, kind: int, rank: int, address: int, sizes: Any, strides: Any, box: Any, swizzle: int) -> None:
    tiling = Tiling(address, kind, sizes[:rank], strides[: rank - 1], box[:rank], swizzle=swizzle)
    ctypes.memmove(to, tiling.emulated(), BYTES)


_encode = ctypes.CFUNCTYPE(
    None, _ADDRESS, _NUMBER, _NUMBER, _ADDRESS, _SIZES, _SIZES, ctypes.POINTER(ctypes.c_uint32), _NUMBER
)(_write_map)


class CutlassGemm:
    """It takes over a minute to compile, so what `folder` already holds is used again."""

    def __init__(self, headers: Path, folder: Path) -> None:
        library, nvcc = folder / "host.so", Path(toolkit.tool("nvcc"))
        flags = ["-DROWS=128", "-DCOLUMNS=64", f"-DCLUSTER_ROWS={_CLUSTER[0]}", f"-DCLUSTER_COLUMNS={_CLUSTER[1]}"]
        flags += ["-DSCHEDULE=KernelTmaWarpSpecializedCooperative", "-DEPILOGUE=TmaWarpSpecializedCooperative"]
        flags += ["-std=c++17", "-w", "-DNDEBUG", "--expt-relaxed-constexpr", f"-I{headers.resolve()}", "--keep"]
        flags += [
            "-gencode=arch=compute_90a,code=compute_90a",
            "-shared",
            "-Xcompiler=-fPIC",
            f"-L{nvcc.parents[1]}/lib",
        ]
        if not library.exists():
            folder.mkdir(parents=True, exist_ok=True)
            subprocess.run([nvcc, *flags, KERNELS / "cutlass_hopper.cu", "-o", library.name], cwd=folder, check=True)
        self.ptx, self._prepare = (
            (folder / "cutlass_hopper.ptx").read_text(),
            ctypes.CDLL(str(library.resolve())).prepare,
        )

    def agrees(self, ptx: str) -> bool:
        (m, n, k), generator, memory = _SHAPE, np.random.default_rng(0), Memory()
        a, b, c, d = (generator.integers(-2, 3, shape).astype(np.float16) for shape in ((m, k), (k, n), (m, n), (m, n)))
        arrays = zip((a, b, c, d), "ABCD", strict=True)
        addresses = (ctypes.c_uint64 * 4)(*(memory.adopt(as_bytes(each), name).address for each, name in arrays))
        parameters, sizes = ctypes.create_string_buffer(4096), (ctypes.c_uint32 * 5)()
        self._prepare(_encode, addresses, m, n, k, _MULTIPROCESSORS, parameters, sizes)
        x, y, z, threads, shared_bytes = sizes
        kernel = Program(module := parse(ptx), memory).kernel(next(iter(module.kernels)))
        kernel.launch((x, y, z), (threads, 1, 1), shared_bytes, parameters.raw, cluster=_CLUSTER)
        return bool(np.array_equal(d, a.astype(np.float32) @ b.astype(np.float32) + 2 * c))
