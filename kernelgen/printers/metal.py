"""Metal Shading Language: a kernel for each root stage. Blocks are threadgroups, and buffer n is parameter n."""

import math
from types import MappingProxyType

from kernelgen.errors import ScheduleError
from kernelgen.ir.statements import BLOCK_AXES, Program
from kernelgen.printers.address_spaces import TYPE_NAMES, SpacesWriter, source_by
from kernelgen.printers.source import Source

MAX_BUFFERS = 31
_RESERVED = """
kernel vertex fragment device constant thread threadgroup threadgroup_imageblock ray_data object_data metal precise
bfloat mem_flags threadgroup_barrier
""".split()
_EXACT = ("fabs", "floor", "ceil", "trunc", "rint")  # they have no precise form
_POSITIONS = ("uint3 kg_group [[threadgroup_position_in_grid]]", "uint3 kg_thread [[thread_position_in_threadgroup]]")


class _MetalWriter(SpacesWriter):
    template, reserved = "metal.jinja", (*_RESERVED, *TYPE_NAMES)
    spaces = MappingProxyType({"global": "device", "shared": "threadgroup", "local": "thread"})
    private_space = "thread "
    size_type = "constant int &"
    barrier = "threadgroup_barrier(mem_flags::mem_threadgroup);"

    def header(self) -> str:
        if len(buffers := self.parameters("")) > MAX_BUFFERS:
            raise ScheduleError(f"a kernel needs {len(buffers)} buffers; Metal's limit is {MAX_BUFFERS}")
        parameters = ",\n    ".join([*(f"{each} [[buffer({at})]]" for at, each in enumerate(buffers)), *_POSITIONS])
        size = f"[[max_total_threads_per_threadgroup({math.prod(self.kernel.block)})]]"
        return f"{size}\nkernel void {self.function}(\n    {parameters})"

    def position(self, axis: str) -> str:
        return f"kg_{'group' if axis in BLOCK_AXES else 'thread'}.{axis[-1]}"

    def library(self, function: str) -> str:
        name = super().library(function)
        return self.prelude.need("erf") if name == "erf" else name if name in _EXACT else f"precise::{name}"


def source(program: Program, name: str) -> Source:
    return source_by(_MetalWriter, program, name)
