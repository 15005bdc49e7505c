"""C, with OpenMP. The entry owns its scratch memory: small buffers are on the stack, and the rest in one allocation."""

from kernelgen.expr.dtypes import INTEGERS
from kernelgen.expr.nodes import Load, Op, walk
from kernelgen.ir.statements import Allocate, Attr, Block, Call, For, Program, Seq, Stmt
from kernelgen.ir.walk import children, expressions, statements, writes_of
from kernelgen.printers.c_vectors import VectorWriter
from kernelgen.printers.names import Names, entry_name
from kernelgen.printers.prelude import Prelude, scalar_type
from kernelgen.printers.sizes import sizing_of
from kernelgen.printers.source import Source

_STACK_BYTES, _ONE_ON_THE_STACK = 96 << 10, 32 << 10
_LINE = 64
_NO_EARLY_LOADS = """\
#if defined(__aarch64__) && __GNUC__ >= 12 /* it would load so early that a register tile spills */
#pragma GCC optimize("no-schedule-insns")
#endif
"""


def _last_loop(body: Stmt) -> For | None:
    """The loop that it ends in, unless that very one runs earlier too."""
    last = body
    while isinstance(last, Seq | Block | Allocate) and (parts := children(last)):
        last = parts[-1]
    return last if isinstance(last, For) and sum(each is last for each in statements(body)) == 1 else None


class _CWriter(VectorWriter):
    index_type, infinity = "long", "__builtin_inff()"

    def __init__(self, entry: str) -> None:
        super().__init__(
            Prelude("c_scalars.jinja", "c_vectors.jinja", "c_memory.jinja", "c_math.jinja", "c_dots.jinja"),
            Names(entry),
        )
        self._stack_bytes = self._heap_bytes = self.most_heap_bytes = 0
        self._team = 1
        self._last_loop: For | None = None  # of the team, whose end is a barrier anyway

    def library(self, function: str) -> str:
        return f"__builtin_{function}"

    def pragma(self, loop: For) -> str | None:
        if loop.kind == "parallel":
            return "omp for schedule(static)" + " nowait" * (loop is self._last_loop)
        times = loop.var.extent if loop.kind == "unrolled" else loop.unroll
        return f"GCC unroll {times}" if times > 1 else None

    def attribute(self, attribute: Attr) -> None:
        if attribute.key != "team":
            super().attribute(attribute)
            return
        self.line(f"#pragma omp parallel num_threads({attribute.value})")
        with self.braces(""):
            self._team, self._last_loop = attribute.value, _last_loop(attribute.body)
            self.statement(attribute.body)
            self._team = 1

    def allocate(self, statement: Allocate) -> None:
        buffer, before = statement.buffer, (self._stack_bytes, self._heap_bytes)
        name, kind = self.declared(buffer), scalar_type(buffer.dtype)
        if buffer.nbytes <= _ONE_ON_THE_STACK and self._stack_bytes + buffer.nbytes <= _STACK_BYTES:
            self._stack_bytes += buffer.nbytes
            self.line(f"{kind} {name}[{buffer.size}] __attribute__((aligned({_LINE})));")
        else:
            # An odd number of cache lines, so that buffers do not compete for cache sets.
            share = (-(-buffer.nbytes // _LINE) | 1) * _LINE
            mine = f" + omp_get_thread_num() * {share}L" * (self._team > 1)
            self.line(f"{kind} *restrict {name} = ({kind} *)(kg_scratch + {self._heap_bytes}{mine});")
            self._heap_bytes += share * self._team
            self.most_heap_bytes = max(self.most_heap_bytes, self._heap_bytes)
        self.statement(statement.body)
        self._stack_bytes, self._heap_bytes = before

    def call(self, call: Call) -> None:
        match call:
            case Call("transpose", (Op("address", (Load() as corner,)), *sizes), (tile,)):
                given = [self.place(tile, tile.lanes)[0], f"&{self.element(corner)}", *map(self.value, sizes)]
                self.line(f"{self.kind(tile.dtype, tile.lanes)('transpose')}({', '.join(given)});")
            case Call("prefetch", (Op("address", (Load() as element,)),)):
                offset = f"({self.value(element.indices[0])}) * sizeof *{(name := self.buffer(element.buffer))}"
                self.line(f"__builtin_prefetch((const void *)((uintptr_t){name} + {offset}), 0, 2);")
            case _:
                raise NotImplementedError(call.name)


def source(program: Program, name: str, borrows_scratch: bool = False) -> Source:
    """If it `borrows_scratch` and needs any, the entry takes that last, aligned to a cache line."""
    writer, written = _CWriter(entry := entry_name(name)), {target.buffer for target in writes_of(program.body)}
    parameters = [
        f"{'const ' * (each not in written)}{scalar_type(each.dtype)} *restrict {writer.buffer(each)}"
        for each in program.arguments
    ]
    parameters += [f"int32_t {writer.variable(size)}" for size in program.sizes]
    with writer.braces(f"void {entry}({', '.join(parameters)})"):
        writer.statement(program.body)
    scratch = {"kg_scratch": writer.most_heap_bytes} if borrows_scratch and writer.most_heap_bytes else {}
    if scratch:
        writer.lines[0] = f"void {entry}({', '.join(parameters)}, char *kg_scratch) {{"
    elif writer.most_heap_bytes:
        writer.lines[1:1] = [
            f"    char *kg_memory = __builtin_malloc({writer.most_heap_bytes + _LINE});",
            "    if (!kg_memory) __builtin_abort();",
            f"    char *kg_scratch = kg_memory + -(uintptr_t)kg_memory % {_LINE};",
        ]
        writer.lines.insert(-1, "    __builtin_free(kg_memory);")
    every = list(statements(program.body))
    has_teams = any(isinstance(each, Attr) and each.key == "team" for each in every)
    nodes = walk(*(expr for each in every for expr in expressions(each) if expr.buffers))
    wraps = any(isinstance(node, Op) and node.dtype in INTEGERS for node in nodes)
    flags = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi", *["-fwrapv"] * wraps)
    head = [
        f"/* Written by kernelgen. Its arguments are dense, row-major, and do not overlap.\n"
        f" * Build it with {' '.join(flags)} -march=native{' -fopenmp' * has_teams}. */",
        *["#include <omp.h>"] * has_teams,
        "#include <stdint.h>\n",
        _NO_EARLY_LOADS,
        "#define KG_INLINE static inline __attribute__((always_inline))\n",
    ]
    sizing = sizing_of(program, [], [])
    return Source("\n".join([*head, str(writer.prelude), *writer.lines, ""]), entry, flags, (), scratch, sizing)
