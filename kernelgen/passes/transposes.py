"""An unrolled loop that gathers one column of a tile after another instead transposes the tile in registers."""

import dataclasses

from kernelgen.expr.conditions import all_of, conjuncts
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Lane, Load, Op, Var, const, load, loads_in, stride_of
from kernelgen.expr.simplify import minimum, replace_loads, select
from kernelgen.expr.windows import limit_on
from kernelgen.ir.statements import Call, For, Program, Stmt, Store, allocating, guarded, seq, when
from kernelgen.ir.walk import map_loops

_LEAST_COLUMNS = 3


def _count(condition: Expr, var: Var, most: Expr, other: Var) -> Expr | None:
    """How many values of the variable meet the condition, if those are the first and `other` has no say in it."""
    if other in condition.variables or condition.buffers:
        return None
    limits = [limit_on(part, var) for part in conjuncts(condition) if var in part.variables]
    stops = [limit[1] for limit in limits if limit and limit[0]]
    steady = all_of(part for part in conjuncts(condition) if var not in part.variables)
    return select(steady, minimum(most, *stops), ZERO) if len(stops) == len(limits) else None


def _transposed(loop: For) -> Stmt:
    body, guard = guarded(loop.body)
    if (
        not isinstance(body, Store)
        or loop.start is not ZERO
        or not _LEAST_COLUMNS <= loop.var.extent <= body.target.lanes
    ):
        return loop
    var, lane = loop.var, Lane("lane", body.target.lanes)
    tiles: dict[Load, Load] = {}
    calls = []
    for element in loads_in(body.value):
        index, parts = element.indices[0], conjuncts(element.mask)
        rows = _count(all_of(part for part in parts if part.lanes > 1), lane, const(lane.extent), var)
        columns = _count(all_of([guard, *(part for part in parts if part.lanes == 1)]), var, loop.stop, lane)
        stride = stride_of(index, lane)
        is_tile = stride_of(index, var) == 1 and (stride or 0) > 2 and not index.buffers and size_of(element.dtype) >= 4
        if is_tile and stride and rows is not None and columns is not None and element.buffer != body.target.buffer:
            tile = Buffer(f"{element.buffer.name}.turned{len(tiles)}", element.dtype, (lane.extent**2,), "local")
            corner = Op("address", (load(element.buffer, [index - var - lane * stride]),), element.dtype)
            calls.append(Call("transpose", (corner, const(stride), rows, columns), (load(tile, [lane]),)))
            tiles[element] = load(tile, [var * lane.extent + lane])
    store = Store(body.target, replace_loads(body.value, lambda element: tiles.get(element, element)))
    return allocating(
        (tile.buffer for tile in tiles.values()), seq([*calls, dataclasses.replace(loop, body=when(guard, store))])
    )


def transpose_tiles(program: Program) -> Program:
    return program.with_body(map_loops(program.body, "unrolled", _transposed))
