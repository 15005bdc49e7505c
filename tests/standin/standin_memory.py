"""The stand-in driver's memory. It logs the bytes that pass between host and device."""

import ctypes
import os

import numpy as np
from standin_state import (
    CAPTURE_IMPLICIT,
    device_bytes,
    enqueue,
    host_bytes,
    is_captured,
    log,
    memory,
    put,
    refuse_if,
    require,
    state,
    u32,
    unsafe,
    wait,
)

MEMORY_BYTES = int(os.environ.get("STANDIN_MEMORY", 1 << 30))
SLOW_MS = 1.0  # for a copy or a fill, so that counting it in a kernel's time would show
DEVICE_POINTER = 3
owners = {}
map_host = None  # gives the device's address of memory on the host, if kernels may use that


def _free_bytes():
    return MEMORY_BYTES - sum(each.content.size for each in memory.windows.values())


def _allocate(out, nbytes):
    require(nbytes)
    require(nbytes <= _free_bytes(), 2)
    put(out, address := memory.allocate(nbytes, "an allocation").address)
    owners[address >> 40] = state.contexts[-1] - 1


def cuMemGetInfo_v2(free, total):
    put(free, _free_bytes())
    put(total, MEMORY_BYTES)


def cuDeviceTotalMem_v2(out, device):
    put(out, MEMORY_BYTES)


def cuMemAlloc_v2(out, nbytes):
    unsafe()
    _allocate(out, nbytes)


def cuMemFree_v2(address):
    unsafe()
    wait()
    device_bytes(address, 1)
    memory.free(address)


def cuMemAllocAsync(out, nbytes, stream):
    _allocate(out, nbytes)


def cuMemFreeAsync(address, stream):
    device_bytes(address, 1)
    if not is_captured(stream):  # or else the graph owns it
        memory.free(address)


def device_address(address):
    return (map_host and map_host(address)) or address


def cuPointerGetAttribute(out, attribute, address):
    if u32(attribute) == DEVICE_POINTER:
        device_bytes(address := device_address(address), 1)
        put(out, address)
        return
    require(u32(attribute) == 9 and address >> 40 in owners)
    put(out, owners[address >> 40], ctypes.c_int)


def cuMemcpyHtoD_v2(to, source, nbytes):
    refuse_if(True, CAPTURE_IMPLICIT)
    log("moved", nbytes)
    wait()
    device_bytes(to, nbytes)[:] = host_bytes(source, nbytes)


def cuMemcpyDtoH_v2(to, source, nbytes):
    refuse_if(True, CAPTURE_IMPLICIT)
    log("moved", nbytes)
    wait()
    host_bytes(to, nbytes)[:] = device_bytes(source, nbytes)


def cuMemcpyHtoDAsync_v2(to, source, nbytes, stream):
    """A graph keeps the host's address, and reads there at each launch."""
    log("moved", nbytes)
    device_bytes(to, nbytes)
    enqueue(lambda: np.copyto(device_bytes(to, nbytes), host_bytes(source, nbytes)) or SLOW_MS, stream)


def cuMemcpyDtoDAsync_v2(to, source, nbytes, stream):
    device_bytes(to, nbytes), device_bytes(source, nbytes)
    enqueue(lambda: np.copyto(device_bytes(to, nbytes), device_bytes(source, nbytes)) or SLOW_MS, stream)


def _fill(to, kind, value, count, stream, step=1):
    size = np.dtype(kind).itemsize
    require(to % size == 0)
    device_bytes(to, nbytes := size * ((count - 1) * step + 1))
    log("memset", count * size)
    enqueue(lambda: device_bytes(to, nbytes).view(kind)[::step].fill(value % 256**size) or SLOW_MS, stream)


def cuMemsetD8Async(to, value, count, stream):
    _fill(to, np.uint8, value, count, stream)


def cuMemsetD16Async(to, value, count, stream):
    _fill(to, np.uint16, value, count, stream)


def cuMemsetD32Async(to, value, count, stream):
    _fill(to, np.uint32, value, count, stream)


def cuMemsetD2D32Async(to, pitch, value, width, height, stream):
    require(pitch % 4 == 0 and width == 1)
    _fill(to, np.uint32, value, height, stream, pitch // 4)
