"""NVIDIA's driver through ctypes. Streams and addresses are integers; other handles are opaque."""

import contextlib
import ctypes
import functools
import itertools
import math
import struct
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from farm.records.errors import FarmError
from farm.records.kernel import Geometry, Launch

if TYPE_CHECKING:
    from farm.workers.arrays import Array

_Handle, _Size, _Unsigned = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint
_NOT_READY = 600
_THREAD_LOCAL_CAPTURE, _RELAXED_CAPTURE = 1, 2
_DEVICE_ORDINAL = 9  # of a pointer
_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4  # a launch's attributes
_MOVE = _NO_DESTRUCTOR_SYNC = 1


class DeviceAttribute(IntEnum):
    """The values of `CUdevice_attribute` that the farm asks for."""

    MAX_THREADS_PER_BLOCK = 1
    CLOCK_RATE = 13
    MULTIPROCESSOR_COUNT = 16
    L2_CACHE_SIZE = 38
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


class FunctionAttribute(IntEnum):
    """The values of `CUfunction_attribute` that the farm uses."""

    MAX_THREADS_PER_BLOCK = 0
    SHARED_SIZE_BYTES = 1
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    CLUSTER_SIZE_MUST_BE_SET = 10
    REQUIRED_CLUSTER_WIDTH = 11
    REQUIRED_CLUSTER_HEIGHT = 12
    REQUIRED_CLUSTER_DEPTH = 13


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", _Unsigned * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", _Unsigned * 3),
        ("block", _Unsigned * 3),
        ("shared_bytes", _Unsigned),
        ("stream", _Handle),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("count", _Unsigned),
    )


def _launch_config(geometry: Geometry) -> Any:
    """A pointer to a `CUlaunchConfig`."""
    wanted = {_CLUSTER_DIMENSION: geometry.cluster, _COOPERATIVE: (1,) * geometry.cooperative}
    given = [_LaunchAttribute(key, 0, value) for key, value in wanted.items() if value]
    attributes = (_LaunchAttribute * len(given))(*given)
    return ctypes.pointer(
        _LaunchConfig(geometry.grid, geometry.block, geometry.shared_bytes, None, attributes, len(given))
    )


def has_attributes(geometry: Geometry) -> bool:
    """Whether launching it takes `cuLaunchKernelEx`."""
    return geometry.cluster is not None or geometry.cooperative


class DriverError(FarmError):
    """An error code from NVIDIA's driver."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code  # a CUresult


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise FarmError("no GPU: NVIDIA's driver (libcuda.so.1) is not installed") from None


def supported_cuda() -> int:
    """The newest CUDA that the driver supports, as 12040 for 12.4, or 0 if there is none. It starts nothing."""
    version = ctypes.c_int()
    with contextlib.suppress(FarmError):
        _library().cuDriverGetVersion(ctypes.byref(version))
    return version.value


def error_text(code: int) -> str | None:
    _library().cuGetErrorString(code, ctypes.byref(text := ctypes.c_char_p()))
    return text.value.decode() if text.value else None


def _failure(name: str, code: int) -> DriverError:
    return DriverError(f"{name} failed: {error_text(code) or code}", code)


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), name)(*arguments):
        raise _failure(name, code)


def _get(name: str, *arguments: Any, kind: Any = _Handle) -> int:
    """Call a function whose first argument receives the result."""
    _call(name, ctypes.byref(result := kind()), *arguments)
    return int(result.value or 0)


def _launcher(function: Any, geometry: Geometry, pointers: Any) -> Callable[[int], None]:
    """What launches it on a stream, with the values that `pointers` then point to. It serves one thread."""
    stream = _Handle()
    if has_attributes(geometry):
        config = _launch_config(geometry)
        stream = _Handle.from_buffer(config.contents, _LaunchConfig.stream.offset)
        name, arguments = "cuLaunchKernelEx", [config, function, pointers, None]
    else:
        sizes = (*geometry.grid, *geometry.block, geometry.shared_bytes)
        name, arguments = "cuLaunchKernel", [function, *sizes, stream, pointers, None]
    call = functools.partial(getattr(_library(), name), *arguments)

    def launch(on: int) -> None:
        stream.value = on
        if code := call():
            raise _failure(name, code)

    return launch


class ParameterBlock(threading.local):
    """Memory for the arguments of a launch that is made again and again. Each thread has its own.

    `formats` has each argument's for `struct`. `pack` takes the values of all, and `launch` a stream.
    """

    def __init__(self, function: Any, geometry: Geometry, formats: Sequence[str]) -> None:
        *offsets, size = itertools.accumulate((struct.calcsize("=" + each) for each in formats), initial=0)
        memory = ctypes.create_string_buffer(size + 1)
        pointers = (_Handle * len(offsets))(*(ctypes.addressof(memory) + offset for offset in offsets))
        self.pack = functools.partial(struct.Struct("=" + "".join(formats)).pack_into, memory, 0)
        self.launch = _launcher(function, geometry, pointers)


class Driver:
    """A process that has made one must not fork. Calls about memory, modules and streams are for the current GPU."""

    name = "ctypes"

    def __init__(self) -> None:
        _call("cuInit", 0)
        self._contexts: dict[int, Any] = {}

    def device_count(self) -> int:
        return _get("cuDeviceGetCount", kind=ctypes.c_int)

    def device_name(self, device: int) -> str:
        _call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
        return name.value.decode()

    def device_attribute(self, device: int, attribute: DeviceAttribute) -> int:
        return _get("cuDeviceGetAttribute", attribute, device, kind=ctypes.c_int)

    def capability(self, device: int) -> int:
        major = self.device_attribute(device, DeviceAttribute.COMPUTE_CAPABILITY_MAJOR)
        return 10 * major + self.device_attribute(device, DeviceAttribute.COMPUTE_CAPABILITY_MINOR)

    def total_memory(self, device: int) -> int:
        return _get("cuDeviceTotalMem_v2", device, kind=_Size)

    def uuid(self, device: int) -> str:
        """Each MIG slice has its own."""
        _call("cuDeviceGetUuid_v2", content := ctypes.create_string_buffer(16), device)
        return str(uuid.UUID(bytes=content.raw))

    def device_of(self, address: int) -> int:
        return _get("cuPointerGetAttribute", _DEVICE_ORDINAL, _Handle(address), kind=ctypes.c_int)

    def use_device(self, device: int) -> None:
        """Make its primary context current, which is the one that torch, CuPy and the CUDA runtime use."""
        _call("cuCtxPushCurrent_v2", self._primary_context(device))

    def _primary_context(self, device: int) -> Any:
        if device not in self._contexts:
            self._contexts[device] = _Handle(_get("cuDevicePrimaryCtxRetain", device))
        return self._contexts[device]

    def switches(self, device: int) -> tuple[Callable[[], None], Callable[[], int]]:
        """What makes the device current, and what undoes that: a quick `visiting`, for calls that only enqueue."""
        push_current, context = _library().cuCtxPushCurrent_v2, self._primary_context(device)

        def push() -> None:
            if code := push_current(context):
                raise _failure("cuCtxPushCurrent_v2", code)

        return push, functools.partial(_library().cuCtxPopCurrent_v2, ctypes.byref(_Handle()))

    @contextlib.contextmanager
    def visiting(self, device: int) -> Iterator[None]:
        """Use the device for a while, within a program that may be capturing a graph.

        A capture refuses calls that it cannot record, such as loading a module, unless the thread says it means them.
        """
        Driver.use_device(self, device)
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        try:
            yield
        finally:
            _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
            _get("cuCtxPopCurrent_v2")

    def free_memory(self) -> int:
        return _get("cuMemGetInfo_v2", ctypes.byref(_Size()), kind=_Size)

    def allocate(self, nbytes: int) -> int:
        return _get("cuMemAlloc_v2", _Size(nbytes))

    def free(self, address: int) -> None:
        _call("cuMemFree_v2", _Handle(address))

    @contextlib.contextmanager
    def borrowed(self, nbytes: int, stream: int) -> Iterator[int]:
        """Memory for the work that is put on the stream meanwhile."""
        address = _get("cuMemAllocAsync", _Size(nbytes), _Handle(stream))
        try:
            yield address
        finally:
            _call("cuMemFreeAsync", _Handle(address), _Handle(stream))

    def upload(self, address: int, array: "Array") -> None:
        """Of a contiguous array. This and `download` come after all earlier work on the streams of `create_stream`."""
        _call("cuMemcpyHtoD_v2", _Handle(address), _Handle(array.ctypes.data), _Size(array.nbytes))

    def download(self, array: "Array", address: int) -> None:
        _call("cuMemcpyDtoH_v2", _Handle(array.ctypes.data), _Handle(address), _Size(array.nbytes))

    def capturing(self, stream: int) -> Any:
        """The graph that the stream is being captured into, or None."""
        graph, status = _Handle(), ctypes.c_int()
        _call("cuStreamGetCaptureInfo_v2", _Handle(stream), ctypes.byref(status), None, ctypes.byref(graph), None, None)
        return graph if status.value and graph else None

    def upload_on(self, address: int, array: "Array", stream: int) -> None:
        """The array may go as soon as this returns. A graph reads the host at each launch, so it gets its own copy."""
        source = _Handle(array.ctypes.data)
        if graph := self.capturing(stream):
            libc = ctypes.CDLL(None)
            libc.malloc.restype = _Handle
            if not (copy := _Handle(libc.malloc(_Size(array.nbytes)))):
                raise MemoryError
            ctypes.memmove(copy, source, array.nbytes)
            owner = _get("cuUserObjectCreate", source := copy, libc.free, 1, _NO_DESTRUCTOR_SYNC)
            _call("cuGraphRetainUserObject", graph, _Handle(owner), 1, _MOVE)
        _call("cuMemcpyHtoDAsync_v2", _Handle(address), source, _Size(array.nbytes), _Handle(stream))

    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        _call("cuMemcpyDtoDAsync_v2", _Handle(to), _Handle(source), _Size(nbytes), _Handle(stream))

    def fill(self, address: int, element: bytes, count: int, stream: int) -> None:
        """With `count` of an element of 1, 2, 4, 8 or 16 bytes."""
        if len(set(element)) == 1:
            element, count = element[:1], count * len(element)
        words = [_Unsigned(int.from_bytes(element[at : at + 4], "little")) for at in range(0, len(element), 4)]
        if len(words) == 1:
            _call(f"cuMemsetD{8 * len(element)}Async", _Handle(address), words[0], _Size(count), _Handle(stream))
            return
        for at, word in enumerate(words):  # each is a column of a matrix that has a row for each element
            column = (_Handle(address + 4 * at), _Size(len(element)), word, _Size(1), _Size(count))
            _call("cuMemsetD2D32Async", *column, _Handle(stream))

    def for_launches(self, launches: Iterable[Launch]) -> "Driver":
        """The binding with which to load a module that has these launches. All share memory, streams and events."""
        return self

    def load_module(self, image: bytes) -> Any:
        """A cubin, or PTX."""
        return _Handle(_get("cuModuleLoadData", image))

    def unload_module(self, module: Any) -> None:
        _call("cuModuleUnload", module)

    def variable(self, module: Any, name: str) -> tuple[int, int]:
        """Its address and its size."""
        return _get("cuModuleGetGlobal_v2", ctypes.byref(size := _Size()), module, name.encode()), size.value

    def function(self, module: Any, name: str) -> Any:
        return _Handle(_get("cuModuleGetFunction", module, name.encode()))

    def function_attribute(self, function: Any, attribute: FunctionAttribute) -> int:
        return _get("cuFuncGetAttribute", attribute, function, kind=ctypes.c_int)

    def allow_shared_bytes(self, function: Any, nbytes: int) -> None:
        _call("cuFuncSetAttribute", function, FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)

    def largest_cluster(self, function: Any, geometry: Geometry) -> int:
        """In blocks."""
        return _get("cuOccupancyMaxPotentialClusterSize", function, _launch_config(geometry), kind=ctypes.c_int)

    def resident_clusters(self, function: Any, geometry: Geometry) -> int:
        """On the whole GPU."""
        return _get("cuOccupancyMaxActiveClusters", function, _launch_config(geometry), kind=ctypes.c_int)

    def resident_blocks(self, function: Any, geometry: Geometry) -> int:
        """On one multiprocessor."""
        sizes = math.prod(geometry.block), _Size(geometry.shared_bytes)
        return _get("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, *sizes, kind=ctypes.c_int)

    def launcher(self, function: Any, geometry: Geometry, stream: int, values: "Sequence[Array]") -> Callable[[], None]:
        """What launches it with these scalars and addresses."""
        pointers = (ctypes.c_char_p * len(values))(*(value.tobytes() for value in values))
        return functools.partial(_launcher(function, geometry, pointers), stream)

    def create_stream(self) -> int:
        return _get("cuStreamCreate", 0)

    def synchronize(self, stream: int) -> None:
        _call("cuStreamSynchronize", _Handle(stream))

    def create_event(self) -> Any:
        return _Handle(_get("cuEventCreate", 0))

    def record(self, event: Any, stream: int) -> None:
        _call("cuEventRecord", event, _Handle(stream))

    def has_happened(self, event: Any) -> bool:
        try:
            _call("cuEventQuery", event)
        except DriverError as error:
            if error.code != _NOT_READY:
                raise
            return False
        return True

    def elapsed_ms(self, start: Any, end: Any) -> float:
        """Waits for `end`."""
        _call("cuEventSynchronize", end)
        _call("cuEventElapsedTime", ctypes.byref(elapsed := ctypes.c_float()), start, end)
        return elapsed.value

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Any:
        """A graph of what `enqueue` puts on the stream."""
        _call("cuStreamBeginCapture_v2", _Handle(stream), _THREAD_LOCAL_CAPTURE)
        try:
            enqueue()
        finally:
            _call("cuStreamEndCapture", _Handle(stream), ctypes.byref(recorded := _Handle()))
        graph = _Handle(_get("cuGraphInstantiateWithFlags", recorded, ctypes.c_ulonglong(0)))
        _call("cuGraphDestroy", recorded)
        _call("cuGraphUpload", graph, _Handle(stream))  # or the first launch would include the upload
        return graph

    def launch_graph(self, graph: Any, stream: int) -> None:
        _call("cuGraphLaunch", graph, _Handle(stream))

    def destroy_graph(self, graph: Any) -> None:
        _call("cuGraphExecDestroy", graph)


@functools.cache
def driver() -> Driver:
    return Driver()
