"""CUDA C++: a kernel for each root stage, and a host function that launches them."""

import dataclasses
import math
from collections.abc import Sequence

from kernelgen.compute.operator import size_arguments
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import TRUE, ZERO, Buffer, Const, Expr, Load, Op, Var, separate
from kernelgen.ir.statements import BLOCK_AXES, THREAD_AXES, Attr, Call, For, Program, Stmt
from kernelgen.ir.tensor_maps import TILE_ALIGNMENT
from kernelgen.ir.walk import statements, writes_of
from kernelgen.printers.cuda_warpgroups import CALLS, PTX_TYPES, WarpgroupCalls, encoding, tensor_maps_of
from kernelgen.printers.gpu import GpuKernel, GpuWriter, kernels_of
from kernelgen.printers.names import Names, entry_name
from kernelgen.printers.prelude import Prelude, scalar_type
from kernelgen.printers.sizes import bytes_of, size_text, sizing_of
from kernelgen.printers.source import Launch, Source

STATIC_SHARED_BYTES = 48 << 10  # any more must be dynamic


class _CudaWriter(GpuWriter):
    infinity, wide_index = "__int_as_float(0x7f800000)", "long long"
    barrier = "__syncthreads();"

    def __init__(self, prelude: Prelude, kernel: GpuKernel, function: str) -> None:
        super().__init__(prelude, kernel, function)
        marks = {each.key: each.value for each in statements(kernel.body) if isinstance(each, Attr)}
        self.has_ring, self.cluster_axis = "warpgroups" in marks, marks.get("cluster")
        self.is_pooled |= kernel.shared_bytes > STATIC_SHARED_BYTES or self.has_ring
        self.warpgroups = WarpgroupCalls(self)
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
        # The shuffle tells ptxas that a warp has one role, so that it keeps descriptors in uniform registers.
        return f"__shfl_sync(0xffffffff, {axis}, 0)" if self.has_ring and axis == THREAD_AXES[1] else axis

    def attributes(self) -> str:
        """With a ring, one block has a multiprocessor's registers, which its warpgroups may share out anew."""
        bounds = f"__launch_bounds__({math.prod(self.kernel.block)}{', 1' * self.has_ring})"
        blocks = tuple(
            its if axis == self.cluster_axis else 1 for axis, its in zip(BLOCK_AXES, self.kernel.grid, strict=True)
        )
        return bounds + f" __cluster_dims__{blocks}" * bool(self.cluster_axis)

    def array(self, buffer: Buffer, name: str) -> str:
        space = "__shared__ " * (buffer.scope == "shared")
        return f"{space}__align__(16) {scalar_type(buffer.dtype)} {name}[{buffer.size}]"

    def wide_type(self, element: Load) -> tuple[str, str]:
        kind = str(self.prelude.kind(element.dtype, element.lanes))
        return kind, f"{kind}{{}}"

    def operation(self, node: Op) -> str:
        if node.name == "elected":
            return f"{self.prelude.need('is_elected')}()"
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
                types = [PTX_TYPES[dtype] for dtype in name.split()[1:]]
                helper = self.prelude.need("mma", "_".join(["kg_mma", *types]), *types, is_native)
                self.line(
                    f"{helper}({', '.join([*map(self.element, call.writes), self.address(a), self.address(b)])});"
                )
            case Call("commit") if is_native:
                self.line('asm volatile("cp.async.commit_group;");')
            case Call("wait", (count,)) if is_native:
                self.line(f'asm volatile("cp.async.wait_group {self.value(count)};" ::: "memory");')
            case Call(name) if name in CALLS:
                self.warpgroups.call(call)
            case _:
                super().call(call)


def _parameters(buffers: Sequence[Buffer], sizes: Sequence[Var], body: Stmt, names: Names, qualifier: str) -> list[str]:
    written = {target.buffer for target in writes_of(body)}
    pointers = [
        f"{'const ' * (its not in written)}{scalar_type(its.dtype)} *{qualifier}{names.of(its, its.name)}"
        for its in buffers
    ]
    return [*pointers, *(f"int {names.of(size, size.name)}" for size in sizes)]


def _host(
    prelude: Prelude,
    entry: str,
    program: Program,
    scratch: Sequence[Buffer],
    launches: Sequence[Launch],
    grids: Sequence[Sequence[Expr]],
) -> list[str]:
    names = Names(entry, *(launch.function for launch in launches))
    parameters = [*_parameters(program.arguments, program.sizes, program.body, names, ""), "cudaStream_t stream"]
    called = {buffer.name: names.of(buffer, buffer.name) for buffer in (*program.arguments, *scratch)}
    called |= {name: names.of(size, size.name) for name, size in size_arguments(program.sizes).items()}

    def text(length: Expr) -> str:
        return size_text(length, lambda size: f"(long long){names.of(size, size.name)}").replace("//", "/")

    body = ["cudaError_t status = cudaSuccess;"]
    body += [f"{scalar_type(its.dtype)} *{called[its.name]} = nullptr;" for its in scratch]
    body += [
        f"if (!status) status = cudaMallocAsync((void **)&{called[its.name]}, {text(bytes_of(its))}, stream);"
        for its in scratch
    ]
    for launch, grid in zip(launches, grids, strict=True):
        if launch.shared_bytes:
            attribute = "cudaFuncAttributeMaxDynamicSharedMemorySize"
            body.append(
                f"if (!status) status = cudaFuncSetAttribute({launch.function}, {attribute}, {launch.shared_bytes});"
            )
        given = [called[name] for name in launch.arguments]
        for described in launch.tensor_maps:
            given.append(variable := names.of(object(), f"{described.tensor}_map"))
            body.append(f"kg_tensor_map {variable};")
            body.append(f"if (!status) status = {encoding(prelude, described, variable, called[described.tensor])};")
        geometry = f"dim3({', '.join(map(text, grid))}), dim3{launch.block}, {launch.shared_bytes}, stream"
        body.append(f"if (!status) {launch.function}<<<{geometry}>>>({', '.join(given)});")
        body.append("if (!status) status = cudaGetLastError();")
    body += [f"if ({called[its.name]}) cudaFreeAsync({called[its.name]}, stream);" for its in scratch]
    header = f'extern "C" cudaError_t {entry}({", ".join(parameters)}) {{'
    return ["#ifndef __CUDACC_RTC__", header, *(f"    {line}" for line in (*body, "return status;")), "}", "#endif"]


def source(program: Program, name: str) -> Source:
    prelude, stem = Prelude("cuda.jinja", "cuda_warpgroups.jinja", "gpu.jinja"), entry_name(name)
    kernels, scratch = kernels_of(program)
    lines, launches = [], []
    has_ring = any(isinstance(each, Attr) and each.key == "warpgroups" for each in statements(program.body))
    for number, kernel in enumerate(kernels):
        function = f"{stem.rstrip('_')}_{number}" if kernels[1:] else stem
        writer = _CudaWriter(prelude, kernel, function)
        parameters = _parameters(kernel.buffers, program.sizes, kernel.body, writer.names, "__restrict__ ")
        maps = tensor_maps_of(kernel.body)
        parameters += [f"const __grid_constant__ kg_tensor_map {writer.warpgroups.map_name(its)}" for its in maps]
        with writer.braces(f'extern "C" __global__ void {writer.attributes()} {function}({", ".join(parameters)})'):
            if writer.is_pooled:
                writer.line(f"extern __shared__ __align__({TILE_ALIGNMENT if has_ring else 128}) char kg_shared[];")
            writer.statement(kernel.body)
        lines += [*writer.lines, ""]
        launch = kernel.launch(function, kernel.shared_bytes * writer.is_pooled)
        launches.append(dataclasses.replace(launch, tensor_maps=maps))
    entry = f"{stem.rstrip('_')}_launch"
    head = [
        "/* Written by kernelgen. Its arguments are dense, row-major, aligned to 16 bytes, and do not overlap. */",
        "#include <stdint.h>\n",
        "#define KG_INLINE static __device__ __forceinline__\n",
    ]
    grids = [kernel.actual_grid for kernel in kernels]
    host = _host(prelude, entry, program, scratch, launches, grids)
    text = "\n".join([*head, str(prelude), *lines, *host, ""])
    nbytes = {buffer.name: buffer.nbytes for buffer in scratch}
    return Source(text, entry, (), tuple(launches), nbytes, sizing_of(program, grids, scratch))
