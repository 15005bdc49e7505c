"""Renames so that no variable is bound twice and no buffer allocated twice, however often passes have copied code."""

import collections
import dataclasses
from collections.abc import Mapping

from kernelgen.expr.nodes import Buffer, Expr, Load, Var
from kernelgen.expr.simplify import replace_loads, substitute
from kernelgen.ir.statements import GPU_AXES, Allocate, For, Program, Stmt
from kernelgen.ir.walk import map_children, map_own_expressions


def rename_apart(program: Program) -> Program:
    taken = collections.Counter(buffer.name for buffer in program.arguments)

    def fresh(name: str) -> str:
        taken[name] += 1
        return f"{name}'{taken[name]}" if taken[name] > 1 else name

    def visit(statement: Stmt, variables: Mapping[Var, Expr], buffers: Mapping[Buffer, Buffer]) -> Stmt:
        def moved(element: Load) -> Load:
            return Load(buffers.get(element.buffer, element.buffer), element.indices, element.mask)

        def renamed(expr: Expr) -> Expr:
            expr = substitute(expr, variables)
            return expr if expr.buffers.isdisjoint(buffers) else replace_loads(expr, moved)

        statement = map_own_expressions(statement, renamed)
        if isinstance(statement, For) and statement.kind not in GPU_AXES:
            if (var := Var(fresh(statement.var.name), statement.var.extent)) is not statement.var:
                variables, statement = {**variables, statement.var: var}, dataclasses.replace(statement, var=var)
        elif isinstance(statement, Allocate) and (name := fresh(statement.buffer.name)) != statement.buffer.name:
            buffers = {**buffers, statement.buffer: statement.buffer._replace(name=name)}
            statement = Allocate(buffers[statement.buffer], statement.body)
        return map_children(statement, lambda child: visit(child, variables, buffers))

    return program.with_body(visit(program.body, {}, {}))
