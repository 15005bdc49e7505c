"""Importing this makes a CPU build of torch show the stand-in's first GPU, so that Triton's own launcher runs there.

Tensors stay on the host, as under the emulator. Triton asks the driver for each pointer's address on the device, and
the stand-in then maps that tensor's storage.
"""

import ctypes
import weakref

import standin_memory
import torch
from standin_state import host_bytes, memory, state
from triton.backends.nvidia.driver import CudaDriver

from farm.targets.cuda import gpus
from farm.triton import torch_cuda

_mapped = weakref.WeakKeyDictionary()


class Gpu(torch_cuda.Gpu):
    """Its events read the stand-in's clock."""

    clock_ms = property(lambda self: state.gpu_ms, lambda self, value: None)


def map_storage(address):
    for storage in torch_cuda.exposed_storages():
        if 0 <= (offset := address - storage.data_ptr()) < storage.nbytes():
            if storage not in _mapped:
                _mapped[storage] = memory.adopt(host_bytes(storage.data_ptr(), storage.nbytes()), "a tensor").address
                weakref.finalize(storage, memory.free, _mapped[storage])
            return _mapped[storage] + offset
    return None


def synchronize(device=None):
    if error := ctypes.CDLL("libcuda.so.1").cuCtxSynchronize():
        raise RuntimeError(f"CUDA error {error}")


torch_cuda.install(Gpu(gpus.describe_all()[0]))
ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(ctypes.c_void_p(1))
torch.cuda.synchronize, standin_memory.map_host = synchronize, map_storage
CudaDriver.get_empty_cache_for_benchmark = lambda self: torch.empty(1)  # the stand-in has no cache to flush
