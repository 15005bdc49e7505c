"""CUDA C++: a kernel for each root stage, and a host function that launches them."""

import math
from collections.abc import Sequence

from kernelgen.errors import ScheduleError
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import TRUE, ZERO, Buffer, Const, Expr, Lane, Load, Op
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
from kernelgen.ir.walk import buffers_of, statements, writes_of
from kernelgen.machine import Gpu
from kernelgen.printers.names import Names, entry_name
from kernelgen.printers.prelude import Prelude, scalar_type
from kernelgen.printers.source import Launch, Source
from kernelgen.printers.writer import Writer

STATIC_SHARED_BYTES = 48 << 10  # any more must be dynamic
MAX_LOCAL_BYTES = 256 << 10
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}


class _CudaWriter(Writer):
    infinity = "__int_as_float(0x7f800000)"

    def __init__(self, prelude: Prelude, names: Names, index_type: str, gpu: Gpu, is_dynamic: bool) -> None:
        super().__init__(prelude, names)
        self.index_type, self._gpu, self._is_dynamic, self._offset = index_type, gpu, is_dynamic, 0

    def library(self, function: str) -> str:
        return function

    def pragma(self, loop: For) -> str | None:
        return "unroll" if loop.kind == "unrolled" else f"unroll {loop.unroll}"

    def loop(self, loop: For) -> None:
        if loop.kind not in GPU_AXES:
            super().loop(loop)
            return
        name = self.names.of(loop.var, loop.kind.replace("Idx.", "_"))
        self.line(f"const {self.index_type} {name} = {loop.kind};")
        self.statement(loop.body)

    def attribute(self, attribute: Attr) -> None:
        self._offset = attribute.value.start if attribute.key == "bytes" else self._offset
        super().attribute(attribute)

    def allocate(self, statement: Allocate) -> None:
        buffer = statement.buffer
        name, kind = self.declared(buffer), scalar_type(buffer.dtype)
        if buffer.scope == "shared" and self._is_dynamic:
            self.line(f"{kind} *const {name} = ({kind} *)(kg_shared + {self._offset});")
        else:
            self.line(f"{'__shared__ ' * (buffer.scope == 'shared')}__align__(16) {kind} {name}[{buffer.size}];")
        self.statement(statement.body)

    def _address(self, element: Load) -> str:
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
        kind = self.prelude.kind(target.dtype, target.lanes)
        text = f"*(const {kind} *){self._address(value)}"
        text = text if value.mask is TRUE else f"{self.operand(value.mask)} ? {text} : {kind}{{}}"
        self.line(f"*({kind} *){self._address(target)} = {text};")

    def operation(self, node: Op) -> str:
        if node.name != "shuffle_xor":
            return super().operation(node)
        value, gap, members = map(self.value, node.args)
        carrier = scalar_type(node.dtype) if size_of(node.dtype) >= 4 else "int"
        return f"({scalar_type(node.dtype)})__shfl_xor_sync({members}, ({carrier}){value}, {gap})"

    def call(self, call: Call) -> None:
        is_native = self._gpu.capability >= 80  # earlier GPUs copy at once, so there is nothing to wait for
        match call:
            case Call("barrier"):
                self.line("__syncthreads();")
            case Call("copy_asynchronously", (Load() as source,), (target,)) if not is_native:
                self.store(target, source)
            case Call("copy_asynchronously", (Load() as source,), (target,)):
                nbytes, is_masked = target.lanes * size_of(target.dtype), source.mask is not TRUE
                given = [
                    self._address(target),
                    self._address(source),
                    *([self.value(source.mask)] if is_masked else []),
                ]
                helper = self.prelude.need("copy", f"kg_copy_{nbytes}{'_or_zero' * is_masked}", nbytes, is_masked)
                self.line(f"{helper}({', '.join(given)});")
            case Call("load_matrices", (Op("address", (Load() as row,)), Const(count), Const(turned)), (target,)):
                helper = self.prelude.need(
                    call.name, f"kg_load_{count}_matrices{'_transposed' * turned}", count, turned
                )
                self.line(f"{helper}({self._address(target)}, {self._address(row)});")
            case Call(name, (Op("address", (Load() as a,)), Op("address", (Load() as b,)), *_)) if name.startswith(
                "mma"
            ):
                types = [_PTX_TYPES[dtype] for dtype in name.split()[1:]]
                helper = self.prelude.need("mma", "_".join(["kg_mma", *types]), *types, is_native)
                self.line(
                    f"{helper}({', '.join([*map(self.element, call.writes), self._address(a), self._address(b)])});"
                )
            case Call("commit") if is_native:
                self.line('asm volatile("cp.async.commit_group;");')
            case Call("wait", (count,)) if is_native:
                self.line(f'asm volatile("cp.async.wait_group {self.value(count)};" ::: "memory");')
            case _ if call.name not in ("commit", "wait"):
                raise NotImplementedError(call.name)


def _extent(kernel: Stmt, axes: Sequence[str]) -> tuple[int, int, int]:
    found = {each.kind: each.var.extent for each in statements(kernel) if isinstance(each, For)}
    x, y, z = (found.get(axis, 1) for axis in axes)
    return x, y, z


def _dynamic_shared_bytes(kernel: Stmt, gpu: Gpu) -> int:
    """0 where each buffer can be declared for itself."""
    buffers = [each.buffer for each in statements(kernel) if isinstance(each, Allocate)]
    places = [each.value for each in statements(kernel) if isinstance(each, Attr) and each.key == "bytes"]
    total: int = max((place.stop for place in places), default=0)
    if total > gpu.shared_bytes:
        raise ScheduleError(f"a block needs {total} bytes of shared memory; the limit is {gpu.shared_bytes}")
    if large := [buffer for buffer in buffers if buffer.scope == "local" and buffer.nbytes > MAX_LOCAL_BYTES]:
        raise ScheduleError(
            f"each thread needs {large[0].nbytes} bytes for {large[0].name}; the limit is {MAX_LOCAL_BYTES}"
        )
    return total if total > STATIC_SHARED_BYTES or sum(map(len, places)) > total else 0


def _parameters(buffers: Sequence[Buffer], body: Stmt, names: Names, qualifier: str) -> list[str]:
    written = {target.buffer for target in writes_of(body)}
    return [
        f"{'const ' * (its not in written)}{scalar_type(its.dtype)} *{qualifier}{names.of(its, its.name)}"
        for its in buffers
    ]


def _host(entry: str, program: Program, scratch: Sequence[Buffer], launches: Sequence[Launch]) -> list[str]:
    names = Names(entry, *(launch.function for launch in launches))
    parameters = [*_parameters(program.arguments, program.body, names, ""), "cudaStream_t stream"]
    called = {buffer.name: names.of(buffer, buffer.name) for buffer in (*program.arguments, *scratch)}
    body = ["cudaError_t status = cudaSuccess;"]
    body += [f"{scalar_type(its.dtype)} *{called[its.name]} = nullptr;" for its in scratch]
    body += [
        f"if (!status) status = cudaMallocAsync((void **)&{called[its.name]}, {its.nbytes}, stream);" for its in scratch
    ]
    for launch in launches:
        if launch.shared_bytes:
            attribute = "cudaFuncAttributeMaxDynamicSharedMemorySize"
            body.append(
                f"if (!status) status = cudaFuncSetAttribute({launch.function}, {attribute}, {launch.shared_bytes});"
            )
        geometry = f"dim3{launch.grid}, dim3{launch.block}, {launch.shared_bytes}, stream"
        body.append(
            f"if (!status) {launch.function}<<<{geometry}>>>({', '.join(called[name] for name in launch.arguments)});"
        )
        body.append("if (!status) status = cudaGetLastError();")
    body += [f"if ({called[its.name]}) cudaFreeAsync({called[its.name]}, stream);" for its in scratch]
    header = f'extern "C" cudaError_t {entry}({", ".join(parameters)}) {{'
    return ["#ifndef __CUDACC_RTC__", header, *(f"    {line}" for line in (*body, "return status;")), "}", "#endif"]


def source(program: Program, name: str) -> Source:
    gpu, prelude, stem = program.machine, Prelude("cuda.jinja"), entry_name(name)
    assert isinstance(gpu, Gpu)
    scratch, body = allocations_of(program.body)
    kernels, every = parts_of(body), (*program.arguments, *scratch)
    index_type = "int" if max(buffer.size for buffer in every) <= 2**30 else "long long"
    lines, launches = [], []
    for number, kernel in enumerate(kernels):
        function, used = f"{stem.rstrip('_')}_{number}" if kernels[1:] else stem, buffers_of(kernel)
        passed = [buffer for buffer in every if buffer in used or (buffer in program.arguments and not kernels[1:])]
        shared_bytes, block = _dynamic_shared_bytes(kernel, gpu), _extent(kernel, THREAD_AXES)
        writer = _CudaWriter(prelude, Names(function), index_type, gpu, bool(shared_bytes))
        parameters = ", ".join(_parameters(passed, kernel, writer.names, "__restrict__ "))
        with writer.braces(
            f'extern "C" __global__ void __launch_bounds__({math.prod(block)}) {function}({parameters})'
        ):
            if shared_bytes:
                writer.line("extern __shared__ __align__(128) char kg_shared[];")
            writer.statement(kernel)
        lines += [*writer.lines, ""]
        launches.append(
            Launch(
                function,
                tuple(its.name for its in passed),
                _extent(kernel, BLOCK_AXES),
                block,
                shared_bytes,
            )
        )
    entry = f"{stem.rstrip('_')}_launch"
    head = [
        "/* Written by kernelgen. Its arguments are dense, row-major, aligned to 16 bytes, and do not overlap. */",
        "#include <stdint.h>\n",
        "#define KG_INLINE static __device__ __forceinline__\n",
    ]
    text = "\n".join([*head, str(prelude), *lines, *_host(entry, program, scratch, launches), ""])
    return Source(text, entry, (), tuple(launches), {buffer.name: buffer.nbytes for buffer in scratch})
