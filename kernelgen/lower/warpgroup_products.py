"""Maps a warpgroup's tile of a sum of products onto wgmma, which reads both operands from swizzled shared memory.

In the instruction, thread 32 w + 4 g + t holds the results of rows 16 w + g and 16 w + g + 8, in columns 8 j + 2 t and
8 j + 2 t + 1 for each j. So the stage's four innermost loops must be j, those two rows, those two columns, and the
depth. Any loops between these and the tensorized loop run over such tiles.
"""

import math
from collections.abc import Mapping

from kernelgen.errors import ScheduleError
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.dtypes import HALVES, QUARTERS, size_of
from kernelgen.expr.nodes import ZERO, Expr, Load, Op, Var, const, is_multiple, load, stride_of
from kernelgen.expr.simplify import substitute
from kernelgen.ir.statements import THREAD_AXES, WARP, WARPGROUP, Call, Stmt, loop_over, seq
from kernelgen.lower.nest import Nest
from kernelgen.lower.tensor_copies import SWIZZLE_ROWS, address
from kernelgen.lower.tensor_cores import DEPTH_BYTES

ROWS, MAX_COLUMNS = 64, 256  # of one instruction
_MODES = {128: 1, 64: 2, 32: 3}  # a descriptor's swizzle, by the bytes of a row


def sum_type(a: str, b: str, allows_tf32: bool) -> str | None:
    """The type that wgmma sums such products in, if it takes them."""
    if (a == b and (a in HALVES or (a == "float32" and allows_tf32))) or {a, b} <= set(QUARTERS):
        return "float32"
    return "int32" if {a, b} <= {"int8", "uint8"} else None


def _at(element: Load, values: Mapping[Var, Expr]) -> Load:
    return load(element.buffer, (substitute(index, values) for index in element.indices))


def _descriptor(operand: Load, across: Var, depth: Var) -> tuple[Expr, bool]:
    """And whether the tile is transposed: its rows then run across the depth, in panels that are one row wide."""
    buffer, size, first = operand.buffer, size_of(operand.dtype), _at(operand, {across: ZERO, depth: ZERO})
    if not buffer.is_swizzled or (row_bytes := buffer.shape[-1] * size) not in _MODES:
        raise ScheduleError(f"{buffer.name} must be swizzled, with rows of 32, 64 or 128 bytes")
    *_, rows, run = buffer.shape
    *outer, row, column = (at - start for at, start in zip(operand.indices, first.indices, strict=True))
    *outer, panel = [ZERO, *outer]
    is_plain = (panel, row, column) == (ZERO, across, depth) and is_multiple(first.indices[-1], depth.extent)
    is_turned = (panel, row, column) == (floordiv(across, run), depth, mod(across, run))
    is_turned &= size == 2 and first.indices[-1] is ZERO and across.extent % run == 0
    is_aligned = rows % SWIZZLE_ROWS == 0 and is_multiple(first.indices[-2], SWIZZLE_ROWS)
    if not (is_plain or is_turned) or not is_aligned or any(each is not ZERO for each in outer):
        raise ScheduleError(
            f"the rows of {buffer.name} must run along the depth or, for 16-bit elements, across it in whole panels"
        )
    leading, stride = rows * row_bytes if is_turned else 16, SWIZZLE_ROWS * row_bytes
    return Op("descriptor", (address(first), *map(const, (leading, stride, _MODES[row_bytes]))), "uint64"), is_turned


def _factors(nest: Nest, target: Load, value: Expr, allows_tf32: bool) -> tuple[Load, Load]:
    match value:
        case Op("mul", (Op("cast", (Load() as a,)), Op("cast", (Load() as b,))) | (Load() as a, Load() as b)) if (
            nest.stage.formula.reducer == "add"
        ):
            if sum_type(a.dtype, b.dtype, allows_tf32) != target.dtype:
                hint = "; a spec's `tf32 = true` allows TF32" * (a.dtype == "float32")
                raise ScheduleError(f"wgmma does not sum {a.dtype} times {b.dtype} in {target.dtype}{hint}")
            if target.buffer.scope != "local" or {a.buffer.scope, b.buffer.scope} != {"shared"}:
                raise ScheduleError("its operands must be in shared memory, and it in local memory")
            return a, b
    raise ScheduleError("it is not a sum of products of two tensors")


def _products(nest: Nest, at: int, target: Load, factors: tuple[Load, Load], adds: Expr) -> Stmt:
    inner, deep = nest.own[at + 1 :], DEPTH_BYTES // size_of(factors[0].dtype)
    shapes = [(level.var.extent, level.loop.reduces) for level in inner]
    if len(inner) < 4 or shapes[-3:] != [(2, False), (2, False), (deep, True)] or any(its for _, its in shapes[:-3]):
        raise ScheduleError(
            f"the loops within must be spatial ones, then groups of 8 columns, 2 rows, 2 columns, and a depth of {deep}"
        )
    *tiles, eights, half, second, depth = (level.var for level in inner)
    if eights.extent % 2 or 8 * eights.extent > MAX_COLUMNS:
        raise ScheduleError(f"it has {8 * eights.extent} columns, and may have 16, 32, 48, ... or {MAX_COLUMNS}")
    if any(place >= at for place in nest.guards):
        raise ScheduleError("its tile has guards; pad it with layout and layout_reduction")
    threads = [level.var for level in nest.outer if level.loop.kind == THREAD_AXES[0]]
    if not threads or threads[-1].extent != WARPGROUP:
        raise ScheduleError(f"it must be computed within a loop of {WARPGROUP} threads on {THREAD_AXES[0]}")
    shape = target.buffer.shape
    offset = sum((index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(target.indices)), ZERO + 0)
    if [stride_of(offset, var) for var in (eights, half, second)] != [4, 2, 1]:
        raise ScheduleError("it must be stored in the order of its loops; use layout")

    row, column = Var("row", ROWS), Var("column", 8 * eights.extent)
    thread = floordiv(row, 16) * WARP + mod(row, 8) * 4 + mod(floordiv(column, 2), 4)
    places = {threads[-1]: thread, half: mod(floordiv(row, 8), 2), eights: floordiv(column, 8), second: mod(column, 2)}
    a, b = sorted((_at(each, places) for each in factors), key=lambda each: column in each.variables)
    if column in a.variables or row in b.variables:
        raise ScheduleError("one operand must follow a thread's rows, and the other its columns")
    (left, is_left_turned), (right, is_right_turned) = _descriptor(a, row, depth), _descriptor(b, column, depth)
    sums = _at(target, dict.fromkeys((eights, half, second), ZERO))
    form = map(const, (column.extent, is_left_turned, is_right_turned))
    products: Stmt = Call("warpgroup_product", (left, right, adds, *form), (sums,))
    for var in reversed(tiles):
        products = loop_over(var, products, "unrolled")
    return products


def warpgroup_products(nest: Nest, at: int, target: Load, value: Expr, adds: Expr, allows_tf32: bool) -> Stmt:
    """What stands for all that is within the stage's loop at this place. Unless `adds` holds, it starts the sums."""
    try:
        return _products(nest, at, target, _factors(nest, target, value, allows_tf32), adds)
    except ScheduleError as error:
        raise ScheduleError(f"{nest.stage.name} cannot be tensorized: {error}") from None


def awaited(products: Stmt, target: Load) -> Stmt:
    """Between the fence that they need and the wait for their sums."""
    sums = (load(target.buffer, [0] * len(target.indices)),)
    begin, end = Call("begin_products", (), sums), Call("await_products", (ZERO,), sums)
    return seq([begin, products, Call("commit_products"), end])
