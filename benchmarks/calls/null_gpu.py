"""Times launches in a process whose libcuda.so.1 does nothing. It takes two exports, and prints JSON.

The tensors are the CPU's, and only say that they lie on a GPU. So both sides pay for torch's real attributes and
allocations, and neither for a query of the current stream or device, which a CPU build lacks.
"""

import ctypes
import json
import sys
from collections.abc import Callable
from types import SimpleNamespace

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

import farm
from benchmarks.calls.timing import microseconds
from benchmarks.calls.triton_kernels import SIZE, add, autotuned


class _OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    is_cpu, device = False, torch.device("cuda", 0)


def main(cuda_export: str, triton_export: str) -> dict[str, float]:
    torch._C._cuda_getCurrentRawStream = int  # type: ignore[assignment]
    torch.cuda.current_device, torch.cuda.get_device_capability = int, lambda device=None: (8, 0)
    triton.runtime.driver.set_active(CudaDriver())
    z, x, y = (torch.empty(SIZE).as_subclass(_OnGpu) for _ in "zxy")
    interfaces = ({"shape": (SIZE,), "typestr": "<f4", "data": (each.data_ptr(), False)} for each in (z, x, y))
    c, a, b = (SimpleNamespace(__cuda_array_interface__=each) for each in interfaces)
    kernel, grid = farm.load(cuda_export), (1,)

    class Unchanged(triton.runtime.Autotuner):  # type: ignore[misc]
        run = triton.runtime.Autotuner.run

    farm.use(triton_export)
    used, plain, used_alone, plain_alone = autotuned(), autotuned(), autotuned((256,)), autotuned((256,))
    plain.__class__ = plain_alone.__class__ = Unchanged
    used[grid](z, x, y, SIZE)
    assert not hasattr(used, "bench_time"), "the exported winner was not used"
    calls: dict[str, Callable[[], object]] = {
        "Triton": lambda: add[grid](z, x, y, SIZE, block=SIZE),
        "Triton, allocating": lambda: add[grid](torch.empty_like(x), x, y, SIZE, block=SIZE),
        "farm.load, out=": lambda: kernel(x, y, out=z),
        "farm.load, allocating": lambda: kernel(x, y),
        "farm.load, array interface, out=": lambda: kernel(a, b, out=c),
        "triton.autotune": lambda: plain[grid](z, x, y, SIZE),
        "farm.use": lambda: used[grid](z, x, y, SIZE),
        "triton.autotune, untuned key": lambda: plain[grid](z, x, y, SIZE // 2),
        "farm.use, untuned key": lambda: used[grid](z, x, y, SIZE // 2),
        "triton.autotune, one config": lambda: plain_alone[grid](z, x, y, SIZE),
        "farm.use, one config": lambda: used_alone[grid](z, x, y, SIZE),
    }
    launches = ctypes.c_longlong.in_dll(ctypes.CDLL("libcuda.so.1"), "launches")
    for name, call in calls.items():
        before = launches.value
        call()
        assert launches.value == before + 1, f"{name} did not launch once"
    return microseconds(calls)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
