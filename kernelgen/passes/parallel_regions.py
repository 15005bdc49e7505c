"""Gives each parallel loop a team of threads. That waits until no other pass can remove the loop from within it."""

import dataclasses

from kernelgen.ir.statements import Attr, For, Program, Stmt
from kernelgen.ir.walk import map_children
from kernelgen.machine import Cpu


def form_teams(program: Program) -> Program:
    threads = program.machine.threads if isinstance(program.machine, Cpu) else 1

    def visit(statement: Stmt) -> Stmt:
        if isinstance(statement, For) and statement.kind == "parallel":
            return Attr("team", threads, statement) if threads > 1 else dataclasses.replace(statement, kind="serial")
        return map_children(statement, visit)

    return program.with_body(visit(program.body))
