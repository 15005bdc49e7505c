"""CUTLASS 3's warp-specialised GEMM, with TMA and multicast in clusters of 2 by 2, ready to run on the emulator."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from benchmarks import KERNELS
from farm.targets.cuda import toolkit
from farm.workers.arrays import as_bytes
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.program import Program
from ptxopt.parser import parse
from ptxopt.tensor_maps import BYTES, Tiling

_CLUSTER = (2, 2, 1)
_SHAPE = (496, 232, 424)  # ragged tiles, two of them for each block, and more steps than stages
_MULTIPROCESSORS = 8
_Sizes, _Box = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
_Number, _Address = ctypes.c_int, ctypes.c_void_p


@ctypes.CFUNCTYPE(None, _Address, _Number, _Number, _Address, _Sizes, _Sizes, _Box, _Number)
def _encode(
    to: int, kind: int, rank: int, address: int, sizes: _Sizes, strides: _Sizes, box: _Box, swizzle: int
) -> None:  # type: ignore[valid-type]
    tiling = Tiling(address, kind, sizes[:rank], strides[: rank - 1], box[:rank], swizzle=swizzle)  # type: ignore[index]
    ctypes.memmove(to, tiling.emulated(), BYTES)


class CutlassGemm:
    """It takes over a minute to compile, so what `folder` already holds is used again."""

    def __init__(self, headers: Path, folder: Path, schedule: str = "Cooperative") -> None:
        library, nvcc = folder / "host.so", Path(toolkit.tool("nvcc"))
        macros = {"ROWS": 128 if schedule == "Cooperative" else 64, "COLUMNS": 64}
        macros |= {"CLUSTER_ROWS": _CLUSTER[0], "CLUSTER_COLUMNS": _CLUSTER[1]}
        flags = [f"-D{name}={value}" for name, value in macros.items()]
        flags += [f"-DSCHEDULE=KernelTmaWarpSpecialized{schedule}"]
        flags += [f"-DEPILOGUE=TmaWarpSpecialized{schedule * (schedule == 'Cooperative')}"]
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
