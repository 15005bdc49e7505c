"""For a GPU, turns vector loops into wide loads and stores around scalar arithmetic, and copies into cp.async."""

import dataclasses

from kernelgen.expr.conditions import all_of, conjuncts, negation
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import (
    FALSE,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    Lane,
    Load,
    Op,
    Var,
    const,
    is_multiple,
    load,
    stride_of,
)
from kernelgen.expr.simplify import replace_loads, replaced, select, substitute
from kernelgen.expr.windows import always
from kernelgen.ir.statements import Attr, Call, For, If, Program, Stmt, Store, allocating, guarded, seq, when
from kernelgen.ir.walk import map_children, reads_of, writes_of

ALIGNMENT = 16  # of every buffer, in bytes


def _is_wide(element: Load, var: Var) -> bool:
    index, nbytes = element.indices[0], var.extent * size_of(element.dtype)
    is_aligned = stride_of(index, var) == 1 and is_multiple(index - var, var.extent)
    return is_aligned and nbytes in (4, 8, ALIGNMENT) and element.buffer.scope != "local"


def as_copy(value: Expr) -> Load | None:
    """The value as one masked load."""
    match value:
        case Load():
            return value
        case Op("select", (test, Load() as source, other)) if other is const(0, value.dtype) and not test.buffers:
            return Load(source.buffer, source.indices, test)
    return None


def _copy(target: Load, source: Load, is_asynchronous: bool) -> Stmt:
    scopes = (target.buffer.scope, source.buffer.scope)
    if is_asynchronous and scopes == ("shared", "global") and target.lanes * size_of(target.dtype) in (4, 8, ALIGNMENT):
        # The address is worked out even where the mask is false, so a gather's own loads need the mask too.
        index = replace_loads(source.indices[0], lambda each: select(source.mask, each, const(0, each.dtype)))
        return Call("copy_asynchronously", (Load(source.buffer, (index,), source.mask),), (target,))
    return Store(target, source)


def _wide_loads(value: Expr, var: Var) -> dict[Load, Expr]:
    """Those that all lanes evaluate alike, with the condition under which they do."""
    found: dict[Load, list[Expr]] = {}
    seen, stack = set(), [(value, TRUE)]
    while stack:
        node, path = entry = stack.pop()
        if node.buffers and entry not in seen:
            seen.add(entry)
            if isinstance(node, Load):
                found.setdefault(node, []).append(path)
            paths: list[Expr] = [path] * len(node.children)
            if isinstance(node, Op) and node.name == "select":
                paths[1:] = all_of([path, node.args[0]]), all_of([path, negation(node.args[0])])
            stack += zip(node.children, paths, strict=True)  # type: ignore[arg-type]
    chosen = {
        element: TRUE if TRUE in paths else paths[0]
        for element, paths in found.items()
        if TRUE in paths or not paths[1:]
    }
    return {
        its: path
        for its, path in chosen.items()
        if _is_wide(its, var) and var not in path.variables and not path.buffers
    }


def _widened(loop: For, store: Store, is_asynchronous: bool) -> Stmt:
    var, target = loop.var, store.target
    lanes: dict[Var, Expr] = {var: Lane("lane", var.extent)}

    def wide(element: Load, mask: Expr = TRUE) -> Load:
        return Load(element.buffer, (substitute(element.indices[0], lanes),), mask)

    source = as_copy(store.value)
    if source and _is_wide(target, var) and _is_wide(source, var) and var not in source.mask.variables:
        return _copy(wide(target), wide(source, source.mask), is_asynchronous)
    loads = _wide_loads(store.value, var)
    if var not in target.variables:  # a reduction reads what it has just stored
        loads = {element: path for element, path in loads.items() if element.buffer != target.buffer}
    staged = {
        its: load(Buffer(f"{its.buffer.name}.lanes{at}", its.dtype, (var.extent,), "local"), [var])
        for at, its in enumerate(loads)
    }
    result = (
        load(Buffer(f"{target.buffer.name}.lanes", target.dtype, (var.extent,), "local"), [var])
        if _is_wide(target, var)
        else target
    )
    value = replaced(store.value, dict(staged.items()))
    steps: list[Stmt] = [Store(wide(staged[element]), wide(element, path)) for element, path in loads.items()]
    steps.append(dataclasses.replace(loop, kind="unrolled", body=_scalar(Store(result, value), is_asynchronous)))
    steps += [Store(wide(target), wide(result))] * (result is not target)
    return allocating(
        [*(each.buffer for each in staged.values()), *[result.buffer] * (result is not target)], seq(steps)
    )


def _scalar(store: Store, is_asynchronous: bool) -> Stmt:
    source = as_copy(store.value) if is_asynchronous else None
    return copy if source and isinstance(copy := _copy(store.target, source, True), Call) else store


def _vector_loop(loop: For, is_asynchronous: bool) -> Stmt:
    body, guard = guarded(loop.body)
    one_by_one = dataclasses.replace(loop, kind="unrolled", body=_visit(loop.body, is_asynchronous))
    if not isinstance(body, Store) or loop.start is not ZERO:
        return one_by_one
    source = as_copy(body.value)
    if (
        is_asynchronous
        and source
        and not (
            _is_wide(source, loop.var) and _is_wide(body.target, loop.var) and loop.var not in source.mask.variables
        )
        and size_of(source.dtype) >= 4
    ):
        return one_by_one
    whole = all_of(always(part, frozenset([loop.var])) for part in conjuncts(guard))
    if whole is FALSE:
        return one_by_one
    widened = _widened(loop, body, is_asynchronous)
    return when(whole, widened) if loop.var not in guard.variables else If(whole, widened, one_by_one)


def _visit(statement: Stmt, is_asynchronous: bool) -> Stmt:
    match statement:
        case For(kind="vector"):
            return _vector_loop(statement, is_asynchronous)
        case Store():
            return _scalar(statement, is_asynchronous)
        case Attr("asynchronous"):
            # Nothing would wait for a copy that the statement goes on to read itself.
            filled = {each.buffer.name for each in writes_of(statement) if each.buffer.scope == "shared"}
            return _visit(statement.body, filled.isdisjoint(each.buffer.name for each in reads_of(statement)))
    return map_children(statement, lambda child: _visit(child, is_asynchronous))


def widen_accesses(program: Program) -> Program:
    return program.with_body(_visit(program.body, False))
