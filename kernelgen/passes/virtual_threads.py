"""Virtual threads: their iterations are interleaved statement by statement, and each gets its own private buffers."""

import dataclasses

from kernelgen.expr.nodes import Buffer, Var
from kernelgen.ir.statements import Allocate, Call, For, If, Program, Stmt, Store
from kernelgen.ir.walk import children, expressions, map_children, map_loops, statements, with_leading_index, writes_of


def _differs(statement: Stmt, var: Var, touched: set[Buffer]) -> bool:
    """Whether the statement itself, not what it holds, differs between virtual threads."""
    return any(var in expr.variables or expr.buffers & touched for expr in expressions(statement))


def _is_repeated_whole(statement: Stmt, var: Var, touched: set[Buffer]) -> bool:
    if isinstance(statement, For) and statement.kind == "vector":  # which must stay innermost
        return any(_differs(each, var, touched) for each in statements(statement))
    return isinstance(statement, Store | Call | If | For) and _differs(statement, var, touched)


def _private_buffers(loop: For) -> set[Buffer]:
    """Those of its own whose contents depend on the virtual thread, through data or through control."""
    own = {each.buffer for each in statements(loop.body) if isinstance(each, Allocate)}
    touched: set[Buffer] = set()
    while True:
        found, stack = set(), [loop.body]
        while stack:
            if _is_repeated_whole(statement := stack.pop(), loop.var, touched):
                found |= {target.buffer for target in writes_of(statement)} & own
            else:
                stack += children(statement)
        if found <= touched:
            return touched
        touched |= found


def _injected(loop: For) -> Stmt:
    var, private = loop.var, _private_buffers(loop)

    def spread(statement: Stmt, widened: dict[Buffer, Buffer]) -> Stmt:
        if _is_repeated_whole(statement, var, private):
            return dataclasses.replace(
                loop, body=with_leading_index(statement, widened, lambda _: var), kind="unrolled"
            )
        if isinstance(statement, Allocate) and (buffer := statement.buffer) in private:
            wide = buffer._replace(shape=(var.extent, *buffer.shape))
            return Allocate(wide, spread(statement.body, {**widened, buffer: wide}))
        return map_children(statement, lambda child: spread(child, widened))

    return spread(loop.body, {})


def inject_virtual_threads(program: Program) -> Program:
    return program.with_body(map_loops(program.body, "vthread", _injected))
