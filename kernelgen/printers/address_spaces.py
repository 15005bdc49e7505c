"""What OpenCL C and Metal print alike. In both, a pointer's type says which memory it points into."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from kernelgen.errors import ScheduleError
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import Buffer, Const, Load, walk
from kernelgen.ir.statements import Program
from kernelgen.ir.walk import expressions, statements, writes_of
from kernelgen.printers.gpu import GpuKernel, GpuWriter, kernels_of
from kernelgen.printers.names import MATH_FUNCTIONS, Names
from kernelgen.printers.prelude import Prelude, scalar_type
from kernelgen.printers.sizes import sizing_of
from kernelgen.printers.source import Source

_SCALARS = "bool char uchar short ushort int uint long ulong half float double".split()
TYPE_NAMES = [f"{scalar}{lanes}" for scalar in _SCALARS for lanes in ("", 2, 3, 4, 8, 16)]
# Vectors all, since a compiler lets those alias anything, and would not let a plain uint alias four chars.
_WIDE_TYPES = {4: "uchar4", 8: "uint2", 16: "uint4"}
_OVERLOADED = {f"{name}f": name for name in MATH_FUNCTIONS}


class SpacesWriter(GpuWriter):
    """The base of the OpenCL and Metal printers, whose pointers name an address space."""

    infinity, wide_index = "INFINITY", "long"
    template: ClassVar[str]
    size_type: ClassVar[str]  # of the parameter for a run-time size
    spaces: ClassVar[Mapping[str, str]]  # by a buffer's scope

    def write(self) -> None:
        with self.braces(self.header()):
            if self.is_pooled:
                pool = Buffer("kg_shared", "uint8", (self.kernel.shared_bytes,), "shared")
                self.line(f"{self.array(pool, pool.name)};")
            self.statement(self.kernel.body)

    def parameters(self, qualifier: str) -> list[str]:
        written = {target.buffer for target in writes_of(self.kernel.body)}
        pointers = [
            f"{'const ' * (its not in written)}{self.pointer(its, scalar_type(its.dtype))}{qualifier}{self.buffer(its)}"
            for its in self.kernel.buffers
        ]
        return [*pointers, *(self.size_type + self.variable(size) for size in self.kernel.sizes.values())]

    def pointer(self, buffer: Buffer, kind: str) -> str:
        return f"{self.spaces[buffer.scope]} {kind} *"

    def array(self, buffer: Buffer, name: str) -> str:
        space = f"{self.spaces['shared']} " * (buffer.scope == "shared")
        return f"{space}{scalar_type(buffer.dtype)} {name}[{buffer.size}] __attribute__((aligned(16)))"

    def wide_type(self, element: Load) -> tuple[str, str]:
        kind = _WIDE_TYPES[element.lanes * size_of(element.dtype)]
        return kind, f"({kind})(0)"

    def literal(self, node: Const) -> str:
        return super().literal(node).replace("LL", "L")  # a long has 64 bits, and there is no long long

    def library(self, function: str) -> str:
        return _OVERLOADED.get(function, function)

    @abstractmethod
    def header(self) -> str:
        """The kernel's signature."""


def _uses_float64(kernel: GpuKernel) -> bool:
    nodes = walk(*(expr for each in statements(kernel.body) for expr in expressions(each)))
    return any(each.dtype == "float64" for each in kernel.buffers) or any(node.dtype == "float64" for node in nodes)


def source_by(writer_type: type[SpacesWriter], program: Program, name: str) -> Source:
    """There is no host function, so the entry is the first kernel."""
    prelude, (kernels, scratch) = Prelude(writer_type.template, "gpu.jinja"), kernels_of(program)
    if (uses_float64 := any(map(_uses_float64, kernels))) and not kernels[0].gpu.has_float64:
        raise ScheduleError(f"this {kernels[0].gpu.language} device has no float64; compute in float32")
    prelude.need("head", None, uses_float64)
    stem, lines, launches = Names().of(name, name).rstrip("_"), [], []
    for number, kernel in enumerate(kernels):
        # Even a lone kernel has a number: hundreds of plain words, such as dot and transpose, are built in.
        (writer := writer_type(prelude, kernel, f"{stem}_{number}")).write()
        lines += [*writer.lines, ""]
        launches.append(kernel.launch(writer.function))
    sizes = {buffer.name: buffer.nbytes for buffer in scratch}
    sizing = sizing_of(program, [kernel.actual_grid for kernel in kernels], scratch)
    return Source("\n".join([str(prelude), *lines]), launches[0].function, (), tuple(launches), sizes, sizing)
