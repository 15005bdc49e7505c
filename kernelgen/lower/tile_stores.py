"""Sends a warp's results through shared memory, so that they reach global memory in whole rows.

A tile has 16 rows, over which the lanes are spread as a product's results are. Each warp has two such tiles of its
own, and fills one while TMA still reads the other. So no warp waits for another.
"""

import contextlib
from collections.abc import Callable, Mapping

from kernelgen.errors import ScheduleError
from kernelgen.expr.conditions import all_of, conjuncts, equal
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.dtypes import INDEX, size_of
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import ZERO, Buffer, Const, Expr, Load, Var, const, load
from kernelgen.expr.simplify import cast, make, select, simplify, substitute
from kernelgen.ir.statements import THREAD_AXES, WARP, Call, For, Stmt, Store, allocating, seq, when
from kernelgen.ir.tensor_maps import TENSOR_MAP
from kernelgen.lower.nest import Nest
from kernelgen.lower.tensor_copies import ROW_BYTES, Box, address, box_of

TILE_ROWS, TILES = 16, 2
_SUFFIX = ".tiles"
_MEET = Call("warp_barrier")


def is_tile_buffer(buffer: Buffer) -> bool:
    """Whether it holds the warps' own tiles, which need no barrier of the block."""
    return buffer.name.endswith(_SUFFIX)


class TileStores:
    """The statements around the stores of a stage that has `store_tiles`."""

    def __init__(self, nest: Nest, target: Load) -> None:
        name, self.at = nest.stage.name, nest.stage.place_of(nest.stage.stores_tiles_at or "")
        inner = [level.var for level in nest.own[self.at + 1 :]]
        threads = {level.loop.kind: level.var for level in nest.own[: self.at + 1] if level.loop.kind in THREAD_AXES}
        thread, group = threads.get(THREAD_AXES[0]), threads.get(THREAD_AXES[1], Var("group", 1))
        is_tile = [var.extent for var in inner[1:]] == [2, 2] and 8 * inner[0].extent * size_of(
            target.dtype
        ) in ROW_BYTES
        if not is_tile or not thread or thread.extent % WARP or len(threads) != len(nest.threads) or nest.outer:
            raise ScheduleError(
                f"{name} cannot store tiles: it must be a kernel's last stage, with whole warps on {THREAD_AXES[0]} "
                "around that loop, and within it groups of 8 columns (16, 32, 64 or 128 bytes), 2 rows and 2 columns"
            )
        eights, half, second = inner
        self._thread, self._lane = thread, mod(thread, WARP)
        self._row, self._column = Var("row", TILE_ROWS), Var("column", 8 * eights.extent)
        shape = (group.extent, thread.extent // WARP, TILES, TILE_ROWS, self._column.extent)
        self._tiles = Buffer(name + _SUFFIX, target.dtype, shape, "shared", is_swizzled=True)
        self._turn = load(Buffer(f"{name}.turn", "int32", (1,), "local"), [0])
        self._tile = (group if group.extent > 1 else ZERO, floordiv(thread, WARP), cast(self._turn, INDEX))
        place = (half * 8 + floordiv(self._lane, 4), eights * 8 + mod(thread, 4) * 2 + second)
        self._element = load(self._tiles, [*self._tile, *place])

        self._warp = Var("warp", thread.extent // WARP)
        holder = self._warp * WARP + mod(self._row, 8) * 4 + mod(floordiv(self._column, 2), 4)
        owners = {thread: holder, half: floordiv(self._row, 8), second: mod(self._column, 2)}
        owners[eights] = floordiv(self._column, 8)
        own = all_of(part for part in conjuncts(nest.spatial_guard) if part.variables & {*nest.threads, *inner})
        self._is_inside = own
        self._guard, known = substitute(own, owners), Facts().assuming(nest.spatial_guard)
        self._target = load(target.buffer, (substitute(simplify(at, known), owners) for at in target.indices))
        self._box: Box | None = None
        with contextlib.suppress(ScheduleError):
            places = {self._row: place[0], self._column: place[1], self._warp: floordiv(thread, WARP)}
            self._box = box_of(select(own, self._target, const(0, target.dtype)), self._row, self._column, places)

    def _placed(self, values: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
        return lambda expr: substitute(expr, {self._warp: floordiv(self._thread, WARP), **values})

    def _by_lanes(self) -> Stmt:
        """Where the tensor's rows are not aligned, neighbouring lanes store neighbouring elements."""
        width = self._column.extent
        step = Var(f"{self._tiles.name}:step", TILE_ROWS * width // WARP)
        row, column = floordiv(step * WARP + self._lane, width), mod(step * WARP + self._lane, width)
        placed = self._placed({self._row: row, self._column: column})
        target = load(self._target.buffer, map(placed, self._target.indices))
        copy = when(placed(self._guard), Store(target, load(self._tiles, [*self._tile, row, column])))
        return For(step, ZERO, const(step.extent), copy, unroll=4)

    def _by_first_lane(self, *calls: Call) -> Stmt:
        return when(equal(self._lane, 0), seq(calls))

    def filling(self, value: Expr) -> Stmt:
        """It writes all of the tile, so that TMA never reads what no thread wrote."""
        return Store(self._element, select(self._is_inside, value, const(0, value.dtype)))

    def around_tile(self, filling: Stmt) -> Stmt:
        turn = Store(self._turn, make("xor", self._turn, const(1, "int32")))
        if not self._box:
            return seq([filling, _MEET, self._by_lanes(), turn])
        tensor, tile = self._target.buffer, address(load(self._tiles, [*self._tile, 0, 0]))
        given = (Const(self._box.map, TENSOR_MAP), tile, *map(self._placed({}), self._box.corner))
        store = Call("store_tile", given, (load(tensor, [0] * len(tensor.shape)),))
        freed = self._by_first_lane(Call("await_tile_reads", (const(TILES - 1),)))
        return seq([freed, _MEET, filling, Call("proxy_fence"), _MEET, self._by_first_lane(store), turn])

    def around_stage(self, loops: Stmt) -> Stmt:
        drained = [self._by_first_lane(Call("await_tile_stores"))] * bool(self._box)
        return allocating(
            [self._tiles, self._turn.buffer], seq([Store(self._turn, const(0, "int32")), loops, *drained])
        )
