"""Maps a warp's tile of a sum of products onto mma.sync, with its operands loaded by ldmatrix.

In the instruction, lane 4 g + t holds the results of rows g and g + 8, in columns 2 t and 2 t + 1. So the stage's three
innermost loops must be those two rows, those two columns, and the depth. One operand may then depend on g and the row,
and the other on t and the column. Any loops between these and the tensorized loop run over such tiles.

ldmatrix transposes only pairs of bytes, so from an 8-bit operand that is contiguous across the depth a lane gets two
neighbouring rows or columns. Those must be interleaved: the instruction's rows g and g + 8 are rows 2 g and 2 g + 1,
and of two tiles, one has the even columns of 16 and the other the odd ones.
"""

import math
from collections.abc import Mapping, Sequence

from kernelgen.errors import ScheduleError
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Op, Var, const, is_multiple, load, stride_of
from kernelgen.expr.simplify import substitute
from kernelgen.ir.statements import THREAD_AXES, WARP, Block, Call, Stmt, loop_over
from kernelgen.lower.nest import Nest
from kernelgen.machine import Gpu

DEPTH_BYTES = 32
_GROUP, _PAIR = Var("lane group", 8), Var("lane pair", 4)


def accumulator_for(a: str, b: str, gpu: Gpu) -> str | None:
    """The type that the GPU's tensor cores sum such products in, if they take them."""
    if not gpu.has_warps:
        return None
    if a == b and (a == "float16" or (a == "bfloat16" and gpu.capability >= 80)):
        return "float32"
    return "int32" if {a, b} <= {"int8", "uint8"} else None


def _unrolled(variables: Sequence[Var], body: Stmt) -> Stmt:
    for var in reversed(variables):
        body = loop_over(var, body, "unrolled")
    return body


def _address(element: Load, values: Mapping[Var, Expr]) -> Expr:
    return Op("address", (substitute(element, values),), element.dtype)


class _Tile:
    def __init__(self, nest: Nest, at: int, gpu: Gpu, target: Load, value: Expr) -> None:
        self._name, self._target, inner = nest.stage.name, target, nest.own[at + 1 :]
        match value:
            case Op("mul", (Op("cast", (Load() as a,)), Op("cast", (Load() as b,)))) if (
                nest.stage.formula.reducer == "add"
            ):
                operands = a, b
            case _:
                raise self._refusal("it is not a sum of products of two narrow tensors, each cast to the sum's type")
        if accumulator_for(a.dtype, b.dtype, gpu) != target.dtype:
            device = f"sm_{gpu.capability}" if gpu.has_warps else gpu.language
            raise self._refusal(f"{device} has no tensor cores that sum {a.dtype} times {b.dtype} in {target.dtype}")
        if target.buffer.scope != "local" or {each.buffer.scope for each in operands} != {"shared"}:
            raise self._refusal("its operands must be in shared memory, and it in local memory")
        depth = DEPTH_BYTES // size_of(a.dtype)
        shapes = [(level.var.extent, level.loop.reduces) for level in inner]
        if shapes[-3:] != [(2, False), (2, False), (depth, True)] or any(reduces for _, reduces in shapes[:-3]):
            raise self._refusal(
                f"the loops within must be spatial ones, then 2 rows, 2 columns, and a depth of {depth}"
            )
        if any(place > at for place in nest.guards):
            raise self._refusal("its tile has guards; pad it with layout and layout_reduction")
        threads = [level.var for level in nest.outer if level.loop.kind == THREAD_AXES[0]]
        if not threads or threads[-1].extent % WARP:
            raise self._refusal(f"it must be computed within a loop of whole warps that is bound to {THREAD_AXES[0]}")
        *self._tiles, self._row, self._column, self._depth = (level.var for level in inner)
        self._thread, self._warp = threads[-1], Var("warp", threads[-1].extent // WARP)
        by_lane = {self._thread: self._warp * WARP + _GROUP * 4 + _PAIR}
        loads = [load(each.buffer, (substitute(index, by_lane) for index in each.indices)) for each in operands]
        self._a, self._b = loads if self._row in loads[0].variables else reversed(loads)
        if self._a.variables & {_PAIR, self._column} or self._b.variables & {_GROUP, self._row}:
            raise self._refusal("one operand must follow a lane's rows, and the other its columns")

    def _refusal(self, reason: str) -> ScheduleError:
        return ScheduleError(f"{self._name} cannot be tensorized: {reason}")

    def _is_transposed(self, operand: Load, across: Mapping[Var, int]) -> bool:
        """ldmatrix reads runs of 16 bytes: along the depth, or across it with these strides."""
        run, (*outer, last) = 16 // size_of(operand.dtype), operand.indices
        for is_transposed, strides in ((False, {self._depth: 1}), (True, across)):
            start = substitute(last, dict.fromkeys(strides, ZERO))
            is_dense = all(
                stride_of(last, var) == step and not any(var in at.variables for at in outer)
                for var, step in strides.items()
            )
            if (
                is_dense
                and is_multiple(start, run)
                and operand.buffer.shape[-1] % run == 0
                and (not is_transposed or math.prod(var.extent for var in across) == run)
            ):
                return is_transposed
        raise self._refusal(f"{operand.buffer.name} is not read in aligned runs of 16 bytes")

    def _fragments(self, operand: Load, side: str, registers: int) -> tuple[list[Var], Load]:
        tiles = [var for var in self._tiles if var in operand.variables]
        buffer = Buffer(f"{self._name}.{side}", "uint32", (*(var.extent for var in tiles), registers), "local")
        return tiles, load(buffer, [*tiles, 0])

    def _load_bytes(self, operand: Load, across: Mapping[Var, int], first: Load, side: str) -> Stmt:
        """Lane 4 g + t needs depths 4 t to 4 t + 3, and gets two of them from each of two matrices.

        Where t is 2 or 3 the matrices change roles, so that the eight lines of each lie in different banks.
        """
        line, matrix = mod(self._thread, 8), mod(floordiv(self._thread, 8), 4)
        depth = floordiv(matrix, 2) * 16 + floordiv(line, 2) * 4 + mod(matrix + floordiv(line, 4), 2) * 2 + mod(line, 2)
        place = {**dict.fromkeys(across, ZERO), self._warp: floordiv(self._thread, WARP), self._depth: depth}
        return Call(f"load_bytes {side}", (_address(operand, place), mod(floordiv(self._thread, 2), 2)), (first,))

    def statements(self) -> tuple[list[Buffer], list[Stmt]]:
        """The fragments, and three statements: they load those of the rows and of the columns, and multiply them."""
        lane, half, has_bytes = mod(self._thread, WARP), self._depth.extent // 2, size_of(self._a.dtype) == 1
        line, matrix, warp = mod(lane, 8), floordiv(lane, 8), {self._warp: floordiv(self._thread, WARP)}
        tiles, rows = self._fragments(self._a, "rows", 4)
        strides = {self._row: 1, _GROUP: 2} if has_bytes else {_GROUP: 1}
        turned = self._is_transposed(self._a, strides)
        depth = floordiv(matrix, 2) * half + (line if turned else 0)
        place = {**warp, _GROUP: ZERO if turned else line, self._row: mod(matrix, 2), self._depth: depth}
        load_rows = _unrolled(
            tiles,
            self._load_bytes(self._a, strides, rows, "rows")
            if turned and has_bytes
            else Call("load_matrices", (_address(self._a, place), const(4), const(turned)), (rows,)),
        )

        tiles, columns = self._fragments(self._b, "columns", 2)
        strides = {_PAIR: 4, self._column: 2, tiles[-1]: 1} if has_bytes and tiles else {_PAIR: 2, self._column: 1}
        turned, across = self._is_transposed(self._b, strides), line
        depth, across = mod(matrix, 2) * half + (line if turned else 0), ZERO if turned else line
        place = {**warp, _PAIR: floordiv(across, 2), self._column: mod(across, 2), self._depth: depth}
        first, count = columns, 2
        if tiles and (last := tiles[-1]).extent % 2 == 0:  # two tiles at once
            tiles[-1], count = Var(f"{last.name}.pair", last.extent // 2), 4
            place[last] = tiles[-1] * 2 + floordiv(matrix, 2)
            first = load(columns.buffer, [*tiles[:-1], tiles[-1] * 2, 0])
        load_columns = _unrolled(
            tiles,
            self._load_bytes(self._b, strides, first, "columns")
            if turned and has_bytes
            else Call("load_matrices", (_address(self._b, place), const(count), const(turned)), (first,)),
        )

        corners = ({self._row: const(at // 2), self._column: const(at % 2)} for at in range(4))
        sums = tuple(
            load(self._target.buffer, (substitute(at, corner) for at in self._target.indices)) for corner in corners
        )
        product = Call(f"mma {self._a.dtype} {self._b.dtype}", (_address(rows, {}), _address(columns, {}), *sums), sums)
        loading = [Block(rows.buffer.name, load_rows), Block(columns.buffer.name, load_columns)]
        return [rows.buffer, columns.buffer], [*loading, _unrolled(self._tiles, product)]


def warp_tile(nest: Nest, at: int, gpu: Gpu, target: Load, value: Expr) -> tuple[list[Buffer], list[Stmt]]:
    """What stands for all that is within the stage's loop at this place."""
    return _Tile(nest, at, gpu, target, value).statements()
