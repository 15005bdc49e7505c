"""CUDA C++: a kernel for each root stage, and a host function that launches them."""

import math
from collections.abc import Sequence

from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import TRUE, ZERO, Buffer, Const, Load, Op, Var, separate
from kernelgen.ir.statements import Call, For, Program, Stmt
from kernelgen.ir.walk import writes_of
from kernelgen.printers.gpu import GpuKernel, GpuWriter, kernels_of
from kernelgen.printers.names import Names, entry_name
from kernelgen.printers.prelude import Prelude, scalar_type
from kernelgen.printers.source import Launch, Source

STATIC_SHARED_BYTES = 48 << 10  # any more must be dynamic
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}


class _CudaWriter(GpuWriter):
    infinity, wide_index = "__int_as_float(0x7f800000)", "long long"
    barrier = "__syncthreads();"

    def __init__(self, prelude: Prelude, kernel: GpuKernel, function: str) -> None:
        super().__init__(prelude, kernel, function)
        self.is_pooled |= kernel.shared_bytes > STATIC_SHARED_BYTES
        self._kinds: dict[Var, str] = {}

    def loop(self, loop: For) -> None:
        self._kinds[loop.var] = loop.kind
        super().loop(loop)

    def _stepped_address(self, element: Load) -> str:
        """A thread's own place, which is then worked out once, plus what the loops add to that.

        In shared memory, what is constant once loops are unrolled becomes an immediate. A global one has too few bits.
        """
        moving, own = separate(element.indices[0], (var for var, kind in self._kinds.items() if kind == "serial"))
        if moving.lanes > 1:
            moving, own = ZERO, element.indices[0]
        if element.buffer.scope != "shared":
            text = self.address(Load(element.buffer, (own,), element.mask))
            return text if moving is ZERO else f"{self.prelude.need('held')}({text}) + {self.operand(moving)}"
        own, fixed = separate(own, (var for var in own.variables if self._kinds.get(var) != "unrolled"))
        text = f"{self.prelude.need('shared_address')}({self.address(Load(element.buffer, (own,), element.mask))})"
        steps = (self.operand(each * size_of(element.dtype)) for each in (moving, fixed) if each is not ZERO)
        return " + ".join([text, *steps])

    def library(self, function: str) -> str:
        return function

    def position(self, axis: str) -> str:
        return axis

    def array(self, buffer: Buffer, name: str) -> str:
        space = "__shared__ " * (buffer.scope == "shared")
        return f"{space}__align__(16) {scalar_type(buffer.dtype)} {name}[{buffer.size}]"

    def wide_type(self, element: Load) -> tuple[str, str]:
        kind = str(self.prelude.kind(element.dtype, element.lanes))
        return kind, f"{kind}{{}}"

    def operation(self, node: Op) -> str:
        if node.name != "shuffle_xor":
            return super().operation(node)
        value, gap, members = map(self.value, node.args)
        carrier = scalar_type(node.dtype) if size_of(node.dtype) >= 4 else "int"
        return f"({scalar_type(node.dtype)})__shfl_xor_sync({members}, ({carrier}){value}, {gap})"

    def call(self, call: Call) -> None:
        is_native = self.kernel.gpu.capability >= 80
        match call:
            case Call("copy_asynchronously", (Load() as source,), (target,)) if is_native:
                nbytes, is_masked = target.lanes * size_of(target.dtype), source.mask is not TRUE
                given = [
                    self._stepped_address(target),
                    self._stepped_address(source),
                    *([self.value(source.mask)] if is_masked else []),
                ]
                helper = self.prelude.need("copy", f"kg_copy_{nbytes}{'_or_zero' * is_masked}", nbytes, is_masked)
                self.line(f"{helper}({', '.join(given)});")
            case Call("load_matrices", (Op("address", (Load() as row,)), Const(count), Const(turned)), (target,)):
                helper = self.prelude.need(
                    call.name, f"kg_load_{count}_matrices{'_transposed' * turned}", count, turned
                )
                self.line(f"{helper}({self.address(target)}, {self._stepped_address(row)});")
            case Call("load_bytes rows" | "load_bytes columns", (Op("address", (Load() as row,)), swaps), (target,)):
                side = call.name.split()[1]
                loader = self.prelude.need("load_matrices", "kg_load_4_matrices_transposed", 4, 1)
                helper = self.prelude.need("load_bytes", f"kg_load_{side}_of_bytes", loader, side)
                self.line(f"{helper}({self.address(target)}, {self._stepped_address(row)}, {self.value(swaps)});")
            case Call(name, (Op("address", (Load() as a,)), Op("address", (Load() as b,)), *_)) if name.startswith(
                "mma"
            ):
                types = [_PTX_TYPES[dtype] for dtype in name.split()[1:]]
                helper = self.prelude.need("mma", "_".join(["kg_mma", *types]), *types, is_native)
                self.line(
                    f"{helper}({', '.join([*map(self.element, call.writes), self.address(a), self.address(b)])});"
                )
            case Call("commit") if is_native:
                self.line('asm volatile("cp.async.commit_group;");')
            case Call("wait", (count,)) if is_native:
                self.line(f'asm volatile("cp.async.wait_group {self.value(count)};" ::: "memory");')
            case _:
                super().call(call)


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
    prelude, stem = Prelude("cuda.jinja", "gpu.jinja"), entry_name(name)
    kernels, scratch = kernels_of(program)
    lines, launches = [], []
    for number, kernel in enumerate(kernels):
        function = f"{stem.rstrip('_')}_{number}" if kernels[1:] else stem
        writer = _CudaWriter(prelude, kernel, function)
        parameters = ", ".join(_parameters(kernel.buffers, kernel.body, writer.names, "__restrict__ "))
        with writer.braces(
            f'extern "C" __global__ void __launch_bounds__({math.prod(kernel.block)}) {function}({parameters})'
        ):
            if writer.is_pooled:
                writer.line("extern __shared__ __align__(128) char kg_shared[];")
            writer.statement(kernel.body)
        lines += [*writer.lines, ""]
        launches.append(kernel.launch(function, kernel.shared_bytes * writer.is_pooled))
    entry = f"{stem.rstrip('_')}_launch"
    head = [
        "/* Written by kernelgen. Its arguments are dense, row-major, aligned to 16 bytes, and do not overlap. */",
        "#include <stdint.h>\n",
        "#define KG_INLINE static __device__ __forceinline__\n",
    ]
    text = "\n".join([*head, str(prelude), *lines, *_host(entry, program, scratch, launches), ""])
    return Source(text, entry, (), tuple(launches), {buffer.name: buffer.nbytes for buffer in scratch})
