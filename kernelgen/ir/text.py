"""The IR as text."""

from collections.abc import Iterator

from kernelgen.expr.nodes import ZERO, Buffer
from kernelgen.ir.statements import NOTHING, Allocate, Attr, Block, Call, For, If, Program, Seq, Stmt, Store


def _declared(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}{list(buffer.shape)}"


def _header(statement: For | If | Block | Attr) -> str:
    match statement:
        case For():
            notes = [statement.kind] * (statement.kind != "serial") + [f"unroll {statement.unroll}"] * (
                statement.unroll > 1
            )
            notes += ["to partition"] * statement.partitioned + ["to pipeline"] * statement.pipelined
            span = f"{statement.start}, " * (statement.start is not ZERO) + str(statement.stop)
            return f"for {statement.var} in range({span}):" + f"  # {', '.join(notes)}" * bool(notes)
        case If():
            return f"if {statement.condition}:"
        case Block():
            return f"block {statement.name}:"
    return f"with {statement.key} = {statement.value}:"


def _lines(statement: Stmt, indent: str) -> Iterator[str]:
    match statement:
        case Store():
            yield f"{indent}{statement.target} = {statement.value}"
        case Call():
            given = [*(f"out {target}" for target in statement.writes), *map(str, statement.args)]
            yield f"{indent}{statement.name}({', '.join(given)})"
        case Seq():
            for part in statement.parts:
                yield from _lines(part, indent)
        case Allocate():
            yield f"{indent}{statement.buffer.scope} {_declared(statement.buffer)}"
            yield from _lines(statement.body, indent)
        case _:
            yield indent + _header(statement)
            yield from _lines(statement.body, indent + "  ")
            if isinstance(statement, If) and statement.otherwise != NOTHING:
                yield f"{indent}else:"
                yield from _lines(statement.otherwise, indent + "  ")


def program_text(program: Program) -> str:
    return "\n".join([f"kernel({', '.join(map(_declared, program.arguments))}):", *_lines(program.body, "  "), ""])
