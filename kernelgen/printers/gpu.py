"""What the languages for GPUs print alike: a kernel for each root stage, its axes, shared memory and wide copies."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelgen.compute.operator import size_arguments
from kernelgen.errors import ScheduleError
from kernelgen.expr.nodes import TRUE, ZERO, Buffer, Expr, Lane, Load, Op, Size, const
from kernelgen.expr.simplify import substitute
from kernelgen.ir.statements import (
    BLOCK_AXES,
    GPU_AXES,
    THREAD_AXES,
    Allocate,
    Attr,
    Call,
    For,
    Program,
    Stmt,
    allocations_of,
    parts_of,
)
from kernelgen.ir.walk import buffers_of, statements
from kernelgen.machine import Gpu
from kernelgen.printers.names import Names
from kernelgen.printers.prelude import Prelude, scalar_type
from kernelgen.printers.source import Launch
from kernelgen.printers.writer import Writer

MAX_LOCAL_BYTES = 256 << 10


@dataclass(frozen=True)
class GpuKernel:
    """One GPU function of a program: its IR, parameters and launch sizes."""

    gpu: Gpu
    body: Stmt
    buffers: tuple[Buffer, ...]  # its parameters
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    reuses_shared: bool  # whether some shared buffers have the same place
    is_large: bool  # whether its indices need 64 bits
    sizes: Mapping[str, Size]  # its last parameters, by the names of the arguments
    actual_grid: tuple[Expr, ...]  # `grid` is that of the largest sizes

    def launch(self, function: str, dynamic_bytes: int = 0) -> Launch:
        return Launch(
            function, (*(its.name for its in self.buffers), *self.sizes), self.grid, self.block, dynamic_bytes
        )


def _extent(body: Stmt, axes: Sequence[str]) -> tuple[int, int, int]:
    found = {each.kind: each.var.extent for each in statements(body) if isinstance(each, For)}
    x, y, z = (found.get(axis, 1) for axis in axes)
    return x, y, z


def _kernel(gpu: Gpu, body: Stmt, passed: Sequence[Buffer], is_large: bool, sizes: Mapping[str, Size]) -> GpuKernel:
    buffers = [each.buffer for each in statements(body) if isinstance(each, Allocate)]
    places = [each.value for each in statements(body) if isinstance(each, Attr) and each.key == "bytes"]
    total: int = max((place.stop for place in places), default=0)
    if total > gpu.shared_bytes:
        raise ScheduleError(f"a block needs {total} bytes of shared memory; the limit is {gpu.shared_bytes}")
    if large := [buffer for buffer in buffers if buffer.scope == "local" and buffer.nbytes > MAX_LOCAL_BYTES]:
        raise ScheduleError(
            f"each thread needs {large[0].nbytes} bytes for {large[0].name}; the limit is {MAX_LOCAL_BYTES}"
        )
    grid, block = _extent(body, BLOCK_AXES), _extent(body, THREAD_AXES)
    stops = {each.kind: each.stop for each in statements(body) if isinstance(each, For)}
    actual, reuses_shared = tuple(stops.get(axis, const(1)) for axis in BLOCK_AXES), sum(map(len, places)) > total
    return GpuKernel(gpu, body, tuple(passed), grid, block, total, reuses_shared, is_large, sizes, actual)


def kernels_of(program: Program) -> tuple[list[GpuKernel], list[Buffer]]:
    """In the order of their launches, and the scratch buffers. A lone kernel takes every argument, used or not."""
    assert isinstance(program.machine, Gpu)
    scratch, body = allocations_of(program.body)
    parts, every = parts_of(body), (*program.arguments, *scratch)
    is_large, kernels = max(buffer.size for buffer in every) > 2**30, []
    sizes = size_arguments(program.sizes)
    for part in parts:
        used = buffers_of(part)
        passed = [buffer for buffer in every if buffer in used or (buffer in program.arguments and not parts[1:])]
        kernels.append(_kernel(program.machine, part, passed, is_large, sizes))
    return kernels, scratch


class GpuWriter(Writer):
    """The base of the printers for GPUs, which prints one kernel."""

    wide_index: str
    barrier: str
    reserved: Sequence[str] = ()

    def __init__(self, prelude: Prelude, kernel: GpuKernel, function: str) -> None:
        super().__init__(prelude, Names(function, *self.reserved))
        self.kernel, self.index_type = kernel, self.wide_index if kernel.is_large else "int"
        self.is_pooled = kernel.reuses_shared  # whether shared buffers are parts of the bytes `kg_shared`
        self.function, self._offset = function, 0

    def pragma(self, loop: For) -> str | None:
        return "unroll" if loop.kind == "unrolled" else f"unroll {loop.unroll}"

    def loop(self, loop: For) -> None:
        if loop.kind not in GPU_AXES:
            super().loop(loop)
            return
        name = self.names.of(loop.var, loop.kind.replace("Idx.", "_"))
        self.line(f"const {self.index_type} {name} = {self.position(loop.kind)};")
        self.statement(loop.body)

    def attribute(self, attribute: Attr) -> None:
        self._offset = attribute.value.start if attribute.key == "bytes" else self._offset
        super().attribute(attribute)

    def allocate(self, statement: Allocate) -> None:
        buffer = statement.buffer
        name = self.declared(buffer)
        if buffer.scope == "shared" and self.is_pooled:
            pointer = self.pointer(buffer, scalar_type(buffer.dtype))
            self.line(f"{pointer}const {name} = ({pointer})(kg_shared + {self._offset});")
        else:
            self.line(f"{self.array(buffer, name)};")
        self.statement(statement.body)

    def pointer(self, buffer: Buffer, kind: str) -> str:
        """The type of a pointer to values of this kind within the buffer."""
        return f"{kind} *"

    def address(self, element: Load) -> str:
        """Of its first lane."""
        index = element.indices[0]
        if element.lanes > 1 and isinstance(index, Op) and index.name == "checked":
            self.value(substitute(index, {Lane("lane", element.lanes): ZERO + (element.lanes - 1)}))
        return f"&{self.buffer(element.buffer)}[{self.value(substitute(index, {Lane('lane', element.lanes): ZERO}))}]"

    def store(self, target: Load, value: Expr) -> None:
        if target.lanes == 1:
            super().store(target, value)
            return
        assert isinstance(value, Load)
        kind, zero = self.wide_type(target)
        text = f"*(const {self.pointer(value.buffer, kind)}){self.address(value)}"
        text = text if value.mask is TRUE else f"{self.operand(value.mask)} ? {text} : {zero}"
        self.line(f"*({self.pointer(target.buffer, kind)}){self.address(target)} = {text};")

    def call(self, call: Call) -> None:
        """A device with no asynchronous copies makes each at once, so there is nothing to wait for."""
        match call:
            case Call("barrier"):
                self.line(self.barrier)
            case Call("copy_asynchronously", (Load() as source,), (target,)):
                self.store(target, source)
            case _ if call.name not in ("commit", "wait"):
                raise NotImplementedError(call.name)

    @abstractmethod
    def position(self, axis: str) -> str:
        """The running thread's, along one of `GPU_AXES`."""

    @abstractmethod
    def array(self, buffer: Buffer, name: str) -> str:
        """Its declaration, aligned to 16 bytes."""

    @abstractmethod
    def wide_type(self, element: Load) -> tuple[str, str]:
        """A type that holds all of its lanes, and the zero of that."""
