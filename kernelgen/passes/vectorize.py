"""Turns vector loops into statements on vectors, for a CPU. Conditions that differ between lanes become masks."""

import dataclasses

from kernelgen.expr.conditions import all_of, below, conjuncts, negation, within
from kernelgen.expr.dtypes import identity_of
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import TRUE, Buffer, Expr, Lane, Load, Op, Var, const, stride_of
from kernelgen.expr.simplify import make, rebuild, select, simplify
from kernelgen.ir.statements import NOTHING, Allocate, For, If, Program, Stmt, Store, when
from kernelgen.ir.walk import map_children, map_with_facts, statements, with_values


def masked(expr: Expr, mask: Expr, facts: Facts) -> Expr:
    """For a vector, both sides of a `select` are evaluated, so their loads must be safe in every lane."""
    done: dict[tuple[Expr, Expr], Expr] = {}

    def visit(node: Expr, mask: Expr) -> Expr:
        if node.buffers and (node, mask) not in done:
            done[node, mask] = change(node, mask)
        return done.get((node, mask), node)

    def change(node: Expr, mask: Expr) -> Expr:
        match node:
            case Op("select", (test, a, b)):
                test = visit(test, mask)
                a, b = visit(a, all_of([mask, test])), visit(b, all_of([mask, negation(test)]))
                return (
                    a
                    if isinstance(a, Load) and a.mask is all_of([mask, test]) and b is const(0, b.dtype)
                    else select(test, a, b)
                )
            case Load():
                indices = tuple(visit(index, mask) for index in node.indices)
                return Load(node.buffer, indices, TRUE if within(node.buffer, indices, facts) is TRUE else mask)
        return rebuild(node, [visit(child, mask) for child in node.children])

    return visit(expr, mask)


def _store(store: Store, lane: Lane, mask: Expr, facts: Facts, private: frozenset[Buffer]) -> Stmt:
    target, value = store.target, store.value
    if lane not in target.variables:
        assert isinstance(value, Op)
        identity = const(identity_of(value.name, value.dtype), value.dtype)
        terms = select(mask, masked(value.args[1], mask, facts), identity)
        terms = terms if terms.lanes > 1 else Op("broadcast", (terms, lane), value.dtype)
        return Store(target, make(value.name, target, Op(f"across_{value.name}", (terms,), value.dtype)))
    value = masked(value, mask, facts)
    is_whole = target.buffer in private and stride_of(target.indices[0], lane) == 1
    if is_whole and within(target.buffer, target.indices, facts) is TRUE:
        # A masked store would keep the buffer out of registers.
        return Store(target, select(mask, value, target))
    return Store(Load(target.buffer, target.indices, mask), value)


def _in_lanes(statement: Stmt, lane: Lane, mask: Expr, facts: Facts, private: frozenset[Buffer]) -> Stmt:
    if isinstance(statement, Store):
        return _store(statement, lane, mask, facts, private)
    if isinstance(statement, If) and statement.otherwise == NOTHING:
        uniform = all_of(part for part in conjuncts(statement.condition) if part.lanes == 1)
        mask = all_of([mask, *(part for part in conjuncts(statement.condition) if part.lanes > 1)])
        return when(uniform, _in_lanes(statement.body, lane, mask, facts.assuming(uniform), private))
    return map_children(statement, lambda child: _in_lanes(child, lane, mask, facts, private))


def _has_lanes(store: Store, var: Var) -> bool:
    return var in store.target.variables or store.value.children[:1] == (store.target,)


def _visit(statement: Stmt, facts: Facts, private: frozenset[Buffer]) -> Stmt:
    if isinstance(statement, Allocate):
        private |= {statement.buffer}
    if isinstance(statement, For) and statement.kind == "parallel":
        private = frozenset()
    if isinstance(statement, For) and statement.kind == "vector":
        if not all(_has_lanes(each, statement.var) for each in statements(statement) if isinstance(each, Store)):
            return dataclasses.replace(statement, kind="serial")  # a guard has left it one iteration
        lane = Lane("lane", 1 << (statement.var.extent - 1).bit_length())
        # Only now, with the lanes that round it up to a power of two, can an index be shown to be in bounds.
        body = with_values(statement.body, {statement.var: lane})
        return _in_lanes(body, lane, simplify(below(lane, statement.stop), facts), facts, private)
    return map_with_facts(statement, facts, lambda child, known: _visit(child, known, private))


def vectorize_loops(program: Program) -> Program:
    return program.with_body(_visit(program.body, Facts(), frozenset()))
