"""A stand-in for NVIDIA's driver, for tests alone. It keeps the driver's documented rules and runs launches on
the emulator.

STANDIN_GPUS lists the GPUs, as `NAME:sm_86,NAME:sm_80`; those with " MIG " in their names are slices of one card.
STANDIN_CUDA is the driver's version, STANDIN_MEMORY a GPU's bytes, STANDIN_LOG a file for a line on each event, and
STANDIN_FAULTS a file of errors to give. With STANDIN_GEMM, NumPy does each launch as a product of square float32
matrices of that size. A cubin's PTX is looked up in the build cache and in Triton's. Time is simulated: a launch costs
the host a few microseconds, and the GPU the emulator's estimate, or half that if the PTX matches STANDIN_FAVOURS.
In the folder STANDIN_HOLDERS, a process with a context holds a shared lock on a file of that GPU's number.
"""

import ctypes
import fcntl
import os

import standin_memory
import standin_modules
import standin_streams
import standin_tensor_maps
from standin_state import GPUS, DriverError, gpu, injected, put, put_text, require, state, u32, uuid_of

from ptxopt.emulator.architectures import ARCHITECTURES

ERRORS = {
    1: "invalid argument",
    2: "out of memory",
    3: "initialization error",
    100: "no CUDA-capable device is detected",
    101: "invalid device ordinal",
    201: "invalid device context",
    209: "no kernel image is available for execution on the device",
    214: "uncorrectable ECC error encountered",
    220: "uncorrectable NVLink error detected during the execution",
    400: "invalid resource handle",
    401: "the operation cannot be performed in the present state",
    500: "named symbol not found",
    600: "device not ready",
    700: "an illegal memory access was encountered",
    701: "too many resources requested for launch",
    710: "device-side assert triggered",
    716: "misaligned address",
    719: "unspecified launch failure",
    720: "too many blocks in cooperative launch",
    801: "operation not supported",
    900: "operation not permitted when stream is capturing",
    901: "operation failed due to a previous error during capture",
    905: "dependency created on uncaptured work in another stream",
    906: "operation would make the legacy stream depend on a capturing blocking stream",
    907: "operation not permitted on an event last recorded in a capturing stream",
    912: "a kernel launch error has occurred due to cluster misconfiguration",
    999: "unknown error",
}
L2_BYTES = 1 << 16
_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuGetError", "cuDevice", "cuCtxPush", "cuPointer", "cuThread")
_NEED_NO_CONTEXT += ("cuCtxGetCurrent", "cuCtxSetCurrent")
_PARTS = (globals(), *map(vars, (standin_memory, standin_modules, standin_streams, standin_tensor_maps)))
_texts = {code: ctypes.create_string_buffer(text.encode()) for code, text in ERRORS.items()}


def dispatch(name, arguments):
    try:
        require(function := next((part[name] for part in _PARTS if name in part), None), 801)
        # A forked child cannot use its parent's driver.
        require(state.pid == os.getpid() or name.startswith(("cuInit", "cuDriver", "cuGetError")), 3)
        if not name.startswith(_NEED_NO_CONTEXT):
            require(state.contexts, 201)
            require(not state.fault_seen or name.startswith("cuCtxPop"), state.fault)  # for the process's life
        require(not (error := injected(name)), error)
        function(*arguments[: function.__code__.co_argcount])
    except DriverError as error:
        return error.args[0]
    return 0


def cuInit(flags):
    require(state.pid in (None, os.getpid()), 3)
    require(GPUS and os.environ.get("CUDA_VISIBLE_DEVICES") != "", 100)
    state.pid = os.getpid()


def cuDriverGetVersion(out):
    put(out, int(os.environ.get("STANDIN_CUDA", 13000)), ctypes.c_int)


def cuGetErrorString(code, out):
    require(u32(code) in _texts)
    put(out, ctypes.addressof(_texts[u32(code)]))


def cuDeviceGetCount(out):
    put(out, len(GPUS), ctypes.c_int)


def cuDeviceGet(out, ordinal):
    put(out, gpu(ordinal) and u32(ordinal), ctypes.c_int)


def cuDeviceGetName(out, room, device):
    put_text(out, room, gpu(device)[0])


def cuDeviceGetPCIBusId(out, room, device):
    put_text(out, room, f"0000:{1 if ' MIG ' in gpu(device)[0] else u32(device) + 1:02x}:00.0")


def cuDeviceGetUuid_v2(out, device):
    ctypes.memmove(out, gpu(device) and uuid_of(u32(device)).bytes, 16)


def cuDeviceComputeCapability(major, minor, device):
    for out, value in zip((major, minor), divmod(int(gpu(device)[1][3:]), 10), strict=True):
        put(out, value, ctypes.c_int)


def cuDeviceGetAttribute(out, attribute, device):
    known = ARCHITECTURES[gpu(device)[1]]
    values = {1: 1024, 13: int(known.gigahertz * 1e6), 16: known.multiprocessors, 38: L2_BYTES}
    values |= {10: 32, 12: 65536, 36: int(known.gigabytes_per_s * 1e6 / 1024), 37: 4096}
    values |= {81: (known.shared_kibibytes + 1) << 10, 97: known.shared_kibibytes << 10}
    values[75], values[76] = divmod(int(gpu(device)[1][3:]), 10)
    require(u32(attribute) in values)
    put(out, values[u32(attribute)], ctypes.c_int)


def cuDevicePrimaryCtxRetain(out, device):
    put(out, gpu(device) and 1 + u32(device))
    if folder := os.environ.get("STANDIN_HOLDERS"):
        descriptor = os.open(f"{folder}/{u32(device)}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)  # open until it ends
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            os.write(descriptor, b"both\n")
        os.write(descriptor, b"context\n")


def cuCtxPushCurrent_v2(context):
    require(0 < context <= len(GPUS), 201)
    state.contexts.append(context)


def cuCtxGetCurrent(out):
    put(out, state.contexts[-1] if state.contexts else 0)


def cuCtxSetCurrent(context):
    require(context <= len(GPUS), 201)
    state.contexts[-1:] = [context] if context else []


def cuCtxGetLimit(out, limit):
    put(out, state.limits.get(u32(limit), 0))


def cuCtxSetLimit(limit, value):
    state.limits[u32(limit)] = value


def cuCtxPopCurrent_v2(out):
    put(out, state.contexts.pop())


def cuCtxGetId(context, out):
    put(out, context or state.contexts[-1])


def cuCtxGetDevice(out):
    put(out, state.contexts[-1] - 1, ctypes.c_int)
