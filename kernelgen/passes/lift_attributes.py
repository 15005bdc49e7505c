"""Neighbouring statements with the same attribute get it once, around them all."""

import dataclasses

from kernelgen.ir.statements import Attr, Block, For, Program, Seq, Stmt, seq
from kernelgen.ir.walk import map_children

_SHAREABLE = ("team", "asynchronous")  # a pipeline's slots and parts mean one statement each


def _lifted(statement: Stmt) -> Stmt:
    statement = map_children(statement, _lifted)
    match statement:
        case Seq():
            parts: list[Stmt] = []
            for part in statement.parts:
                match parts[-1:], part:
                    case [Attr(key, value, first)], Attr(other, same, second) if (key, value) == (
                        other,
                        same,
                    ) and key in _SHAREABLE:
                        parts[-1] = Attr(key, value, seq([first, second]))
                    case _:
                        parts.append(part)
            return seq(parts)
        # Every thread of a team runs the serial loops around its parallel ones.
        case Block(body=Attr(key, value, body)) | For(body=Attr(key, value, body), kind="serial", pipelined=False) if (
            key in _SHAREABLE
        ):
            return Attr(key, value, dataclasses.replace(statement, body=body))
    return statement


def lift_attributes(program: Program) -> Program:
    return program.with_body(_lifted(program.body))
