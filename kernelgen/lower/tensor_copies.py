"""Finds the tensor map and the coordinates with which TMA moves a tile between global and shared memory."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from kernelgen.errors import ScheduleError
from kernelgen.expr.conditions import conjuncts, within
from kernelgen.expr.division import recombined
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.facts import NO_FACTS, Facts
from kernelgen.expr.nodes import TRUE, ZERO, Const, Expr, Load, Op, Var, const, is_multiple, load, stride_of
from kernelgen.expr.simplify import simplify, substitute
from kernelgen.ir.statements import Call, Stmt, loop_over
from kernelgen.ir.tensor_maps import TENSOR_MAP, TensorMap
from kernelgen.lower.nest import Nest

GRANULE, ROW_BYTES, MAX_ROWS, MAX_RANK = 16, (16, 32, 64, 128), 256, 5
SWIZZLE_ROWS = 8  # after which a swizzle's pattern repeats


class Box(NamedTuple):
    """A tile of a tensor, as TMA addresses it."""

    map: TensorMap
    corner: tuple[Expr, ...]  # the innermost coordinate first


class _Dimension(NamedTuple):
    at: Expr
    extent: int
    stride: int  # in bytes


def address(element: Load) -> Expr:
    return Op("address", (element,), element.dtype)


def _dimensions(element: Load, moving: set[Var]) -> list[_Dimension]:
    """The innermost first. Neighbours are joined where a tile runs from one into the next, or a stride is unaligned."""
    found: list[_Dimension] = []
    stride = size_of(element.dtype)
    for index, extent in zip(reversed(element.indices), reversed(element.buffer.shape), strict=True):
        if found and (stride % GRANULE or any(stride_of(found[-1].at, var) is None for var in moving)):
            inner = found.pop()
            joined = recombined(index * inner.extent + inner.at, NO_FACTS)
            found.append(_Dimension(joined, extent * inner.extent, inner.stride))
        elif extent > 1 or index is not ZERO:
            found.append(_Dimension(index, extent, stride))
        stride *= extent
    return found


def box_of(value: Expr, row: Var, column: Var, places: Mapping[Var, Expr] | None = None) -> Box:
    """Of a load, or a load that gives 0 beyond its tensor's edges. Raises `ScheduleError` if TMA cannot do that.

    `places` has the load's variables in terms of the condition's, if those are others.
    """
    guard: Expr = TRUE
    if isinstance(value, Op) and value.name == "select" and value.args[2] is const(0, value.dtype):
        guard, value, _ = value.args
    wanted = Facts().assuming(guard)
    value = simplify(value, wanted)
    if not isinstance(value, Load) or guard.buffers or any(at.buffers for at in value.indices):
        raise ScheduleError("it is not a plain copy")
    size, dimensions = size_of(value.dtype), _dimensions(value, {row, column})
    if column.extent * size not in ROW_BYTES or row.extent > MAX_ROWS or row.extent % SWIZZLE_ROWS:
        raise ScheduleError(
            f"a box has rows of 16, 32, 64 or 128 bytes, and 8, 16, 24, ... or {MAX_ROWS} of them, "
            f"not {row.extent} of {column.extent * size} bytes"
        )
    steps = [(stride_of(each.at, row), stride_of(each.at, column)) for each in dimensions]
    if [each for each in steps if each != (0, 0)] != [(0, 1), (1, 0)] or steps[0] != (0, 1):
        raise ScheduleError(f"its tile is no box of {value.buffer.name} with rows that are aligned to {GRANULE} bytes")
    corner = tuple(substitute(each.at, {row: ZERO, column: ZERO}) for each in dimensions)
    if len(dimensions) > MAX_RANK or not is_multiple(corner[0], GRANULE // size):
        raise ScheduleError(f"a box has up to {MAX_RANK} dimensions, and starts at a multiple of {GRANULE} bytes")
    indices = [substitute(each.at, places or {}) for each in dimensions]
    sizes = tuple(
        max(1, min(its.extent, wanted.bounds(at).high + 1)) for its, at in zip(dimensions, indices, strict=True)
    )
    inside = within(value.buffer._replace(shape=sizes), indices)
    known = Facts().assuming(inside)
    if any(part not in conjuncts(inside) and simplify(part, known) is not TRUE for part in conjuncts(guard)):
        raise ScheduleError(f"it has a condition that is not about the edges of {value.buffer.name}")
    box = (column.extent, *(row.extent if each == (1, 0) else 1 for each in steps[1:]))
    strides = tuple(each.stride for each in dimensions[1:])
    return Box(TensorMap(value.buffer.name, value.dtype, sizes, strides, box), corner)


def is_box(value: Expr, row: Var, column: Var) -> bool:
    try:
        box_of(value, row, column)
    except ScheduleError:
        return False
    return True


def tile_loads(nest: Nest, stored: Callable[[Expr], Expr], rounds_to_tf32: bool) -> Stmt:
    """What stands for all of a stage's loops. `stored` turns reads of tensors into reads of their buffers.

    Each call has the map, the tensor, the blocks that get the tile, an mbarrier and the corner. Passes fill in the
    blocks and the mbarrier.
    """
    name, formula, buffer = nest.stage.name, nest.stage.formula, nest.buffer
    body = stored(formula.body)
    try:
        if not nest.outer or not nest.outer[-1].loop.ring or buffer.scope != "shared" or not buffer.is_swizzled:
            raise ScheduleError("it must be shared, swizzled, and computed at a loop that has a ring")
        if formula.reducer or nest.stage.relations or nest.stage.row_padding or nest.stage.rolls:
            raise ScheduleError("it must have no reduction, gaps, rolling buffer, or loops that are split or fused")
        if not all(loop.is_plain for loop in nest.stage.loops) or any(its.scope != "global" for its in body.buffers):
            raise ScheduleError("it must read global memory, and have no marked loops")
        places = [Var(f"{name}:{axis.name}", size) for axis, size in zip(formula.axes, buffer.shape, strict=True)]
        *boxes, row, column = places
        values = {axis: its.start + at for axis, its, at in zip(formula.axes, nest.dimensions, places, strict=True)}
        # The other axes stay variables for now, since conditions on those are easier to compare with the edges.
        box = box_of(substitute(body, {axis: values.pop(axis) for axis in formula.axes[-2:]}), row, column)
    except ScheduleError as error:
        raise ScheduleError(f"{name} cannot be a tensor copy: {error}") from None
    (tensor,) = body.buffers
    described = Const(box.map._replace(rounds_to_tf32=rounds_to_tf32), TENSOR_MAP)
    given = (described, address(load(tensor, [0] * len(tensor.shape))), ZERO, ZERO)
    corner = (substitute(at, values) for at in box.corner)
    copies: Stmt = Call("load_tile", (*given, *corner), (load(buffer, [*boxes, 0, 0]),))
    for var in reversed(boxes):
        copies = loop_over(var, copies, "unrolled")
    return copies
