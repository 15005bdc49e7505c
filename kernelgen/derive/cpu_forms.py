"""The ways to lay a contraction onto a CPU's vectors, and a rough model that picks the default among them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import (
    Tiling,
    cost,
    dense_tail,
    is_dense_along,
    is_in_panels,
    moving,
    panel_of,
    stride_along,
    tiling_of,
    volume,
)
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import Expr, Load, Var, loads_in
from kernelgen.schedule.storage import operands

ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14)
VECTORS = (1, 2, 3, 4, 5, 6, 8)
_FEW_ROWS, _FEWER_ROWS = 72, 12
_WAY_BYTES = 2048  # rows that lie a multiple of this apart fall into one or two sets of the L1 cache


class Form(NamedTuple):
    """One way to vectorize a contraction on a CPU, with its estimated cost."""

    tiling: Tiling  # the lanes run along its columns
    cycles: float


def _vectors(count: int, lanes: int) -> int:
    return -(-count // lanes)


def _load_cycles(part: Expr, formula: Formula, columns: list[Var], lanes: int) -> float:
    """For one vector of an operand."""
    if is_in_panels(part, formula, columns, lanes):
        return 0
    if is_dense_along(part, columns):
        return 2 if isinstance(part, Load) else 3
    if all(stride_along(each, columns) in (0, 1, 2) for each in loads_in(part)):
        return 8
    return 12 if is_dense_along(part, moving(formula.reduce_axes)[-1:]) and isinstance(part, Load) else 2.5 * lanes


def _depth_strides(formula: Formula, parts: Iterable[Expr]) -> list[int]:
    """In bytes."""
    depth = moving(formula.reduce_axes)[-1:]
    return [abs(stride_along(each, depth) or 0) * size_of(each.dtype) for each in loads_in(*parts) if depth]


def reads_in_place(formula: Formula, tiling: Tiling) -> bool:
    """Whether there are so few rows that packing the columns would cost more than it saves."""
    parts = [part for part in operands(formula) if tiling.columns[-1] in part.variables]
    collides = any(stride and stride % _WAY_BYTES == 0 for stride in _depth_strides(formula, parts))
    is_ready = all(is_dense_along(part, tiling.columns) and cost(part) <= 1 for part in parts)
    is_plain = all(isinstance(part, Load) for part in parts)
    return is_ready and volume(tiling.rows) <= (_FEW_ROWS if is_plain and not collides else _FEWER_ROWS)


def takes_far_elements(formula: Formula, tiling: Tiling) -> bool:
    """Whether a tile's rows read another cache line at each step of the depth."""
    parts = [part for part in operands(formula) if tiling.columns[-1] not in part.variables]
    return any(stride > 64 for stride in _depth_strides(formula, parts))


def forms_of(formula: Formula, lanes: int) -> Mapping[str, Form]:
    """Lanes along the last axes fused (`columns`) or the last alone (`line`), along the `rows`, or the `depth`."""
    rows, columns = tiling = tiling_of(formula)
    depth, parts, points = moving(formula.reduce_axes), operands(formula), volume(formula.axes)
    if any(panel_of(part, columns[-1]) == lanes for part in parts):  # no other way would decode it in vectors
        return {"columns": Form(tiling, 0)}
    tilings = {"columns": tiling}
    if columns[1:] and not all(is_dense_along(part, columns) for part in parts):
        tilings["line"] = Tiling(rows, columns[-1:])
    if rows:
        tilings["rows"] = Tiling(columns, rows)
    forms = {}
    for name, its in tilings.items():
        vectors = points // volume((*its.rows, *its.columns)) * _vectors(volume(its.columns), lanes)
        loads = sum(
            _load_cycles(part, formula, its.columns, lanes) for part in parts if its.columns[-1] in part.variables
        )
        stores = volume(its.rows) * (8 if name == "rows" else 1)
        loads = min(loads, 0.5) if name == "columns" and reads_in_place(formula, its) else loads
        products = volume(its.rows) * (1.04 if name == "rows" and takes_far_elements(formula, its) else 1)
        forms[name] = Form(its, vectors * (volume(depth) * (products + loads) + stores))
    if rows and depth and (run := volume(dense_tail(formula.body, depth))) >= lanes:
        steps = volume(depth) // run * _vectors(run, lanes)
        turned = sum(volume(part.variables) for part in parts if not is_dense_along(part, depth[-1:]))
        forms["depth"] = Form(tiling, points * (1.15 * steps + 8) + 1.5 * turned)
    return forms


def most_rows(formula: Formula, tiling: Tiling) -> int:
    """Rows that are no fixed distance apart each need a register for their address."""
    reads = [each for each in loads_in(formula.body) if not each.variables.isdisjoint(tiling.rows)]
    is_moving = any(size.variables for each in reads for size in each.buffer.lengths[1:])
    return 8 if is_moving or any(stride_along(each, tiling.rows) is None for each in reads) else max(ROWS)


def fits(rows: int, vectors: int, registers: int) -> bool:
    return rows * vectors + (vectors if rows > 1 else 1) + 1 <= registers


def usual_tile(rows: int, vectors: int, registers: int, panel: int = 1, most: int = max(ROWS)) -> tuple[int, int]:
    """The register tile that covers so many rows and vectors in the fewest cycles, edges included.

    It does not straddle the panels, of so many vectors, in which an operand lies.
    """

    def pieces(total: int, size: int) -> list[tuple[int, int]]:
        return [(size, total // size), (total % size, int(total % size > 0))]

    def cycles(tile: tuple[int, int]) -> float:
        each = ((r, v, m * n) for r, m in pieces(rows, tile[0]) for v, n in pieces(vectors, tile[1]))
        return sum(count * (max(r * v, r + v, 8) + 0.13 * r + 0.3 * v) for r, v, count in each)

    tiles = [
        (r, v)
        for r in ROWS
        if r <= most
        for v in VECTORS
        if fits(r, v, registers) and r <= rows and v <= vectors and (v <= 4 or r <= 2) and not min(v % panel, panel % v)
    ]
    return min(tiles, key=cycles)
