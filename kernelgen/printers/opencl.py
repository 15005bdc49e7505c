"""OpenCL C 1.2: a kernel for each root stage. Blocks are work-groups, and shared memory is local memory."""

from types import MappingProxyType

from kernelgen.ir.statements import BLOCK_AXES, Program
from kernelgen.printers.address_spaces import TYPE_NAMES, SpacesWriter, source_by
from kernelgen.printers.source import Source

_RESERVED = """
kernel global local constant generic read_only write_only read_write uniform pipe quad complex imaginary vec_step
barrier get_group_id get_local_id cl_khr_fp16 cl_khr_fp64
""".split()


class _OpenClWriter(SpacesWriter):
    template, reserved = "opencl.jinja", (*_RESERVED, *TYPE_NAMES)
    spaces = MappingProxyType({"global": "__global", "shared": "__local", "local": "__private"})
    size_type = "const int "
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"

    def header(self) -> str:
        size = f"__attribute__((reqd_work_group_size{self.kernel.block}))"
        return f"__kernel {size}\nvoid {self.function}({', '.join(self.parameters('restrict '))})"

    def position(self, axis: str) -> str:
        return f"get_{'group' if axis in BLOCK_AXES else 'local'}_id({'xyz'.index(axis[-1])})"


def source(program: Program, name: str) -> Source:
    return source_by(_OpenClWriter, program, name)
