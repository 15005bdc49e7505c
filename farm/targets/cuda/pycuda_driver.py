"""The driver through pycuda. What that lacks, such as graphs, is inherited."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import pycuda
import pycuda.driver as cuda

from farm.records.kernel import Geometry, Launch, Struct, TensorMap
from farm.targets.cuda import libcuda
from farm.targets.cuda.libcuda import Driver, DriverError, FunctionAttribute, error_text
from farm.workers.arrays import Array, packed

P = ParamSpec("P")
T = TypeVar("T")

# pycuda passes the arguments as one block. ptxas aligns each within the constant bank, not within that block, and
# on sm_90 the block starts at byte 0x210 of the bank. So only the driver knows where a more strictly aligned one goes.
_BLOCK_ALIGNMENT = 16


def _is_beyond_pycuda(launch: Launch) -> bool:
    alignments = (each.align for each in launch.arguments if isinstance(each, Struct | TensorMap))
    has_attributes = launch.geometry is not None and libcuda.has_attributes(launch.geometry)
    return has_attributes or max(alignments, default=1) > _BLOCK_ALIGNMENT


def _code_of(message: str) -> int:
    """pycuda's errors have the driver's text, and not its number."""
    texts = {code: text for code in range(1, 1000) if (text := error_text(code)) and text in message}
    return max(texts, key=lambda code: len(texts[code]), default=0)


def _translated(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        try:
            return function(*arguments, **named)
        except cuda.Error as error:
            raise DriverError(str(error), _code_of(str(error))) from None

    return call


class PycudaDriver(Driver):
    """NVIDIA's driver through pycuda."""

    name = f"pycuda {pycuda.VERSION_TEXT}"

    @_translated
    def __init__(self) -> None:
        super().__init__()
        cuda.init()
        self._allocations: dict[int, Any] = {}
        self._streams: dict[int, Any] = {}

    @_translated
    def use_device(self, device: int) -> None:
        cuda.Device(device).retain_primary_context().push()

    @_translated
    def allocate(self, nbytes: int) -> int:
        allocation = cuda.mem_alloc(nbytes)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    @_translated
    def free(self, address: int) -> None:
        self._allocations.pop(address).free()

    @_translated
    def upload(self, address: int, array: Array) -> None:
        cuda.memcpy_htod(address, array)

    @_translated
    def download(self, array: Array, address: int) -> None:
        cuda.memcpy_dtoh(array, address)

    @_translated
    def copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        cuda.memcpy_dtod_async(to, source, nbytes, self._streams[stream])

    def for_launches(self, launches: Iterable[Launch]) -> Driver:
        """pycuda has no `cuLaunchKernelEx`, and does not give out the handles of its modules and functions."""
        return libcuda.driver() if any(map(_is_beyond_pycuda, launches)) else self

    @_translated
    def load_module(self, image: bytes) -> Any:
        return cuda.module_from_buffer(image)

    def unload_module(self, module: Any) -> None:
        """pycuda does so when the last reference goes."""

    @_translated
    def variable(self, module: Any, name: str) -> tuple[int, int]:
        address, size = module.get_global(name)
        return int(address), size

    @_translated
    def function(self, module: Any, name: str) -> Any:
        return module.get_function(name)

    @_translated
    def function_attribute(self, function: Any, attribute: FunctionAttribute) -> int:
        return int(function.get_attribute(cuda.function_attribute(int(attribute))))  # it names only the older ones

    @_translated
    def allow_shared_bytes(self, function: Any, nbytes: int) -> None:
        function.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)

    def launcher(self, function: Any, geometry: Geometry, stream: int, values: Sequence[Array]) -> Callable[[], None]:
        block = packed(values)
        launch = _translated(function.prepare([f"{len(block)}s"]).prepared_async_call)
        return functools.partial(
            launch, geometry.grid, geometry.block, self._streams[stream], block, shared_size=geometry.shared_bytes
        )

    @_translated
    def create_stream(self) -> int:
        stream = cuda.Stream()
        self._streams[stream.handle] = stream
        return int(stream.handle)

    @_translated
    def create_event(self) -> Any:
        return cuda.Event()

    @_translated
    def record(self, event: Any, stream: int) -> None:
        event.record(self._streams[stream])

    @_translated
    def has_happened(self, event: Any) -> bool:
        return bool(event.query())

    @_translated
    def elapsed_ms(self, start: Any, end: Any) -> float:
        return float(start.time_till(end.synchronize()))
