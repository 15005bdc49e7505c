"""A stand-in for NVIDIA's driver, for tests alone. It keeps the driver's documented rules and runs launches on
the emulator.

STANDIN_GPUS lists the GPUs, as `NAME:sm_86,NAME:sm_80`. A cubin's PTX is looked up in the build cache. Time is
simulated: a launch costs the host HOST_LAUNCH_MS, and the GPU the emulator's estimate.
"""

import ctypes
import itertools
import math
import os
import pickle
import struct
import zlib
from types import SimpleNamespace

import numpy as np

from ptxopt.emulator.architectures import ARCHITECTURES
from ptxopt.emulator.errors import KernelFaultError, LaunchError
from ptxopt.emulator.estimate import estimate_ms
from ptxopt.emulator.memory import Memory
from ptxopt.emulator.program import Program
from ptxopt.occupancy import most_threads
from ptxopt.parser import parse
from workers.cache import default_folder

ERRORS = {
    1: "invalid argument",
    2: "out of memory",
    3: "initialization error",
    100: "no CUDA-capable device is detected",
    101: "invalid device ordinal",
    201: "invalid device context",
    209: "no kernel image is available for execution on the device",
    400: "invalid resource handle",
    500: "named symbol not found",
    600: "device not ready",
    700: "an illegal memory access was encountered",
    701: "too many resources requested for launch",
    716: "misaligned address",
    719: "unspecified launch failure",
    801: "operation not supported",
}
INVALID, NOT_READY = 1, 600
HOST_LAUNCH_MS = 0.008
MEMORY_BYTES, L2_BYTES, USUAL_SHARED_BYTES = 1 << 30, 1 << 16, 48 << 10
_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuGetError", "cuDevice", "cuCtxPush", "cuPointer")

GPUS = [each.split(":") for each in os.environ.get("STANDIN_GPUS", "").split(",") if each]
state = SimpleNamespace(pid=None, contexts=[], fault=0, fault_seen=False, host_ms=0.0, gpu_ms=0.0, capture=None)
state.watts = state.millijoules = 0
memory, handles, owners, numbers, settled = Memory(), {}, {}, itertools.count(0x1000, 16), {}
_texts = {code: ctypes.create_string_buffer(text.encode()) for code, text in ERRORS.items()}


class DriverError(Exception):
    pass


def require(condition, code=INVALID):
    if not condition:
        raise DriverError(code)


def log(*words):
    if path := os.environ.get("STANDIN_LOG"):
        with open(path, "a") as file:
            print(os.getpid(), *words, file=file)


def dispatch(name, arguments):
    try:
        require(name in globals(), 801)
        # A forked child cannot use its parent's driver.
        require(state.pid == os.getpid() or name.startswith(("cuInit", "cuDriver", "cuGetError")), 3)
        if not name.startswith(_NEED_NO_CONTEXT):
            require(state.contexts, 201)
            require(not state.fault_seen or name.startswith("cuCtxPop"), state.fault)  # for the process's life
        function = globals()[name]
        function(*arguments[: function.__code__.co_argcount])
    except DriverError as error:
        return error.args[0]
    return 0


def u32(word):
    return word & 0xFFFFFFFF


def put(pointer, value, kind=ctypes.c_uint64):
    if pointer:
        kind.from_address(pointer).value = value


def put_text(pointer, room, text):
    ctypes.memmove(pointer, text.encode()[: u32(room) - 1] + b"\0", min(u32(room), len(text) + 1))


def new(pointer, **fields):
    handles[number := next(numbers)] = SimpleNamespace(**fields)
    put(pointer, number)


def held(handle):
    require(handle in handles, 400)
    return handles[handle]


def gpu(device):
    require(u32(device) < len(GPUS), 101)
    return GPUS[u32(device)]


def device_bytes(address, nbytes):
    try:
        return memory.view(address, nbytes)
    except KeyError:
        raise DriverError(INVALID) from None


def host_bytes(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def enqueue(work):
    """`work` does something and returns its milliseconds. A fault shows only when the host next waits."""
    state.host_ms += HOST_LAUNCH_MS
    if state.capture is not None:
        state.capture.append(work)
    elif not state.fault:
        state.gpu_ms = max(state.gpu_ms, state.host_ms) + work()


def wait():
    state.host_ms, state.fault_seen = max(state.host_ms, state.gpu_ms), bool(state.fault)
    require(not state.fault, state.fault)


def cuInit(flags):
    require(state.pid in (None, os.getpid()), 3)
    require(GPUS and os.environ.get("CUDA_VISIBLE_DEVICES") != "", 100)
    state.pid = os.getpid()


def cuDriverGetVersion(out):
    put(out, 13000, ctypes.c_int)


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
    put_text(out, room, f"0000:{u32(device) + 1:02x}:00.0")


def cuDeviceComputeCapability(major, minor, device):
    for out, value in zip((major, minor), divmod(int(gpu(device)[1][3:]), 10), strict=True):
        put(out, value, ctypes.c_int)


def cuDeviceTotalMem_v2(out, device):
    put(out, MEMORY_BYTES)


def cuDeviceGetAttribute(out, attribute, device):
    known = ARCHITECTURES[gpu(device)[1]]
    values = {1: 1024, 13: int(known.gigahertz * 1e6), 16: known.multiprocessors, 38: L2_BYTES}
    values |= {97: known.shared_kibibytes << 10}
    values[75], values[76] = divmod(int(gpu(device)[1][3:]), 10)
    require(u32(attribute) in values)
    put(out, values[u32(attribute)], ctypes.c_int)


def cuDevicePrimaryCtxRetain(out, device):
    put(out, gpu(device) and 1 + u32(device))


def cuCtxPushCurrent_v2(context):
    require(0 < context <= len(GPUS), 201)
    state.contexts.append(context)


def cuCtxPopCurrent_v2(out):
    put(out, state.contexts.pop())


def cuCtxGetId(context, out):
    put(out, context or state.contexts[-1])


def cuCtxGetDevice(out):
    put(out, state.contexts[-1] - 1, ctypes.c_int)


def cuCtxSynchronize():
    wait()


def cuMemAlloc_v2(out, nbytes):
    require(nbytes)
    require(nbytes + sum(each.content.size for each in memory.windows.values()) <= MEMORY_BYTES, 2)
    put(out, address := memory.allocate(nbytes, "an allocation").address)
    owners[address >> 40] = state.contexts[-1] - 1


def cuMemFree_v2(address):
    wait()
    device_bytes(address, 1)
    memory.free(address)


def cuMemAllocAsync(out, nbytes, stream):
    cuMemAlloc_v2(out, nbytes)


def cuMemFreeAsync(address, stream):
    cuMemFree_v2(address)


def cuPointerGetAttribute(out, attribute, address):
    require(u32(attribute) == 9 and address >> 40 in owners)
    put(out, owners[address >> 40], ctypes.c_int)


def cuMemcpyHtoD_v2(to, source, nbytes):
    wait()
    device_bytes(to, nbytes)[:] = host_bytes(source, nbytes)


def cuMemcpyHtoDAsync_v2(to, source, nbytes, stream):
    cuMemcpyHtoD_v2(to, source, nbytes)


def cuMemcpyDtoH_v2(to, source, nbytes):
    wait()
    host_bytes(to, nbytes)[:] = device_bytes(source, nbytes)


def cuMemcpyDtoDAsync_v2(to, source, nbytes, stream):
    to, source = device_bytes(to, nbytes), device_bytes(source, nbytes)
    enqueue(lambda: np.copyto(to, source) or 1.0)  # slow, so that counting it in a kernel's time would show


def cuMemsetD8Async(to, value, nbytes, stream):
    log("memset", nbytes)
    to = device_bytes(to, nbytes)
    enqueue(lambda: to.fill(value & 255) or 1.0)


def _source_of(image):
    """The PTX and the resources of the cached build that has this cubin."""
    section_table, program_table = (struct.unpack_from("<Q", ctypes.string_at(image, 64), at)[0] for at in (40, 32))
    start = ctypes.string_at(image, max(section_table, program_table))
    for path in (default_folder() / "builds").glob("[0-9a-f]" * 32):
        build = pickle.loads(path.read_bytes()[32:])
        for files in (build.files, build.support):
            if files.get("kernel.cubin", b"").startswith(start):
                require(f"-arch={GPUS[state.contexts[-1] - 1][1]} " in build.command, 209)
                return files["kernel.ptx"], build.resources
    raise DriverError(209)


def cuModuleLoadData(out, image):
    is_cubin = ctypes.string_at(image, 4) == b"\x7fELF"
    ptx, resources = _source_of(image) if is_cubin else (ctypes.string_at(image), None)
    new(out, program=Program(parse(ptx), memory), resources=resources, functions={}, variables={})


def cuModuleLoadDataEx(out, image, count, options, values):
    cuModuleLoadData(out, image)
    for index in range(u32(count)):  # the sizes of the two logs come back as how much was written
        if ctypes.c_int.from_address(options + 4 * index).value in (4, 6):
            put(values + 8 * index, 0)


def cuModuleUnload(handle):
    module = handles.pop(handle)
    module.program.unload()
    for address in module.variables.values():
        memory.free(address)


def cuModuleGetFunction(out, handle, name):
    module, name = held(handle), ctypes.string_at(name).decode()
    require(name in module.program.module.kernels, 500)
    new(out, module=module, name=name, dynamic_limit=None)


def cuModuleGetGlobal_v2(out, size, handle, name):
    module, name = held(handle), ctypes.string_at(name).decode()
    try:
        content = module.program.variable(name)
    except KeyError:
        raise DriverError(500) from None
    put(out, module.variables.get(name) or module.variables.setdefault(name, memory.adopt(content, name).address))
    put(size, content.size)


def _resources(function):
    """For a module that was loaded as PTX, a driver chooses registers that fit."""
    usual = {"registers": 32, "spill_store_bytes": 0, "spill_load_bytes": 0}
    static = function.module.program.kernel(function.name).static_shared_bytes
    return function.module.resources or usual | {"shared_bytes": static}


def _limits(function):
    resources, declared = _resources(function), function.module.program.module.kernels[function.name]
    bound = declared.directive("maxntid")
    threads = min(most_threads(resources["registers"]), math.prod(bound.numbers) if bound else 1024)
    return threads, resources["shared_bytes"]


def cuFuncGetAttribute(out, attribute, handle):
    require(u32(attribute) < 2)
    put(out, _limits(held(handle))[u32(attribute)], ctypes.c_int)


def cuFuncSetAttribute(handle, attribute, value):
    function, most = held(handle), ARCHITECTURES[GPUS[state.contexts[-1] - 1][1]].shared_kibibytes << 10
    require(u32(attribute) == 8 and u32(value) + _limits(function)[1] <= most)
    function.dynamic_limit = u32(value)


def cuFuncSetBlockShape(handle):
    held(handle)


def _arguments(kernel, declared, pointers, extra):
    if not extra:
        block = bytearray(kernel.parameter_bytes)
        for index, (offset, parameter) in enumerate(zip(kernel.parameter_offsets, declared.parameters, strict=True)):
            pointer = ctypes.c_uint64.from_address(pointers + 8 * index).value
            block[offset : offset + parameter.nbytes] = ctypes.string_at(pointer, parameter.nbytes)
        return bytes(block)
    _, buffer, _, size = struct.unpack("4Q", ctypes.string_at(extra, 32))
    require(ctypes.c_uint64.from_address(size).value == kernel.parameter_bytes, 701)
    return ctypes.string_at(buffer, kernel.parameter_bytes)


def _fingerprint(program):
    contents = [each.content for each in memory.windows.values()]
    return [zlib.crc32(content) for content in contents], id(program)


def cuLaunchKernel(handle, gx, gy, gz, bx, by, bz, shared, stream, pointers, extra):
    function, grid, block, shared = (
        held(handle),
        tuple(map(u32, (gx, gy, gz))),
        tuple(map(u32, (bx, by, bz))),
        u32(shared),
    )
    program, resources = function.module.program, _resources(function)
    if function.name == "kernelfarm_delay":  # it spins on a clock, and ours is simulated
        nanoseconds = ctypes.c_uint64.from_address(struct.unpack("4Q", ctypes.string_at(extra, 32))[1]).value
        return enqueue(lambda: nanoseconds / 1e6)
    kernel, (threads, static) = program.kernel(function.name), _limits(function)
    require(min(*grid, *block) > 0 and max(grid[1:]) <= 65535 and math.prod(block) <= 1024 and block[2] <= 64)
    require(shared <= (USUAL_SHARED_BYTES - static if function.dynamic_limit is None else function.dynamic_limit))
    require(math.prod(block) <= threads, 701)
    arguments = _arguments(kernel, program.module.kernels[function.name], pointers, extra)
    architecture = ARCHITECTURES[GPUS[state.contexts[-1] - 1][1]]
    log("launch", function.name, stream)

    def work():
        # A timing repeats one launch many times. Once it no longer changes memory, it need not be run.
        launch, before = (handle, grid, block, shared, arguments), _fingerprint(program)
        if settled.get("as") != (launch, before):
            try:
                counts = kernel.launch(grid, block, shared, arguments, unwritten=0xFF)
            except (KernelFaultError, LaunchError) as fault:
                state.fault = 716 if "misaligned" in str(fault) else 700 if "out of bounds" in str(fault) else 719
                return 0.0
            settled["ms"] = estimate_ms(architecture, counts, math.prod(block), resources, shared, 0)
            settled["as"] = (launch, before) if _fingerprint(program) == before else None
        state.watts = math.prod(block)
        state.millijoules += state.watts * settled["ms"]
        return settled["ms"]

    return enqueue(work)


def cuStreamCreate(out, flags):
    new(out)


def cuStreamSynchronize(stream):
    log("synchronize", stream)
    wait()


def cuEventCreate(out, flags):
    new(out, at_ms=None)


def cuEventDestroy_v2(event):
    del handles[event]


def cuEventRecord(event, stream):
    state.gpu_ms = held(event).at_ms = max(state.gpu_ms, state.host_ms)


def cuEventQuery(event):
    require(held(event).at_ms <= state.host_ms, NOT_READY)


def cuEventSynchronize(event):
    wait()


def cuEventElapsedTime_v2(out, start, end):
    require(None not in (held(start).at_ms, held(end).at_ms), 400)
    cuEventQuery(end)
    put(out, held(end).at_ms - held(start).at_ms, ctypes.c_float)


def cuStreamBeginCapture_v2(stream, mode):
    require(held(stream) and state.capture is None)  # the default stream cannot be captured
    state.capture = []


def cuStreamEndCapture(stream, out):
    new(out, work=state.capture)
    state.capture = None


def cuGraphInstantiateWithFlags(out, graph, flags):
    new(out, work=held(graph).work)


def cuGraphUpload(graph, stream):
    held(graph)


def cuGraphLaunch(graph, stream):
    log("graph", len(held(graph).work))
    enqueue(lambda: sum(work() for work in held(graph).work if not state.fault))


def cuGraphDestroy(graph):
    del handles[graph]


def cuGraphExecDestroy(graph):
    del handles[graph]
