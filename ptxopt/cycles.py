"""Makes a kernel time itself with its multiprocessor's clock."""

import dataclasses

from ptxopt.parser import parse
from ptxopt.syntax import Function, Instruction, Module, Scope, Statement

COUNTER = "kernelfarm_cycles"  # a 64-bit global that gets the most cycles that any thread took

_PIECES = parse(
    f""".version 8.0 .target sm_75
    .visible .global .align 8 .u64 {COUNTER};
    .func start() {{ .reg .u64 %kernelfarm_start, %kernelfarm_end; mov.u64 %kernelfarm_start, %clock64; }}
    .func stop() {{
        mov.u64 %kernelfarm_end, %clock64;
        sub.u64 %kernelfarm_end, %kernelfarm_end, %kernelfarm_start;
        red.global.max.u64 [{COUNTER}], %kernelfarm_end;
    }}"""
).items[2:]
_START, _STOP = (piece.scope.body for piece in _PIECES if isinstance(piece, Function) and piece.scope)


def _stopping(scope: Scope) -> list[Statement]:
    body: list[Statement] = []
    for statement in scope.body:
        if isinstance(statement, Instruction) and statement.opcode in ("ret", "exit"):
            body += [
                dataclasses.replace(each, guard=statement.guard) for each in _STOP if isinstance(each, Instruction)
            ]
        body.append(Scope(tuple(_stopping(statement))) if isinstance(statement, Scope) else statement)
    return body


def instrumented(module: Module, entry: str) -> Module:
    kernel = module.kernels[entry]
    assert kernel.scope is not None
    timed = dataclasses.replace(kernel, scope=Scope((*_START, *_stopping(kernel.scope), *_STOP)))
    return Module(tuple(each for item in module.items for each in ((_PIECES[0], timed) if item is kernel else (item,))))
