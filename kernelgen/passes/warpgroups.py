"""Splits a kernel that has a ring into a producer warpgroup, which fills the tiles, and consumers, which do the rest.

Both run the loops around the ring, and meet only at its mbarriers. `threadIdx.y` numbers the warpgroups, and the
producer is the last.
"""

import dataclasses
from collections.abc import Callable, Sequence

from kernelgen.errors import ScheduleError
from kernelgen.expr.conditions import all_of, below, equal
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.dtypes import BOOL, INDEX
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import ZERO, Buffer, Const, Expr, Op, Var, const
from kernelgen.expr.simplify import cast, maximum
from kernelgen.ir.statements import (
    BLOCK_AXES,
    GPU_AXES,
    NOTHING,
    THREAD_AXES,
    WARP,
    WARPGROUP,
    Allocate,
    Attr,
    Block,
    Call,
    For,
    If,
    Program,
    Seq,
    Stmt,
    Store,
    allocating,
    allocations_of,
    loop_over,
    parts_of,
    seq,
    when,
)
from kernelgen.ir.walk import buffers_of, map_children, paths_to, statements, with_leading_index, with_values
from kernelgen.lower.tile_stores import is_tile_buffer
from kernelgen.machine import Gpu
from kernelgen.passes.ring import EMPTY, FULL, HELD, SLOT, TURN, Ring
from kernelgen.passes.simplify import tidied

_REGISTERS, _MOST_REGISTERS = 65536, 240  # of a block, and what a thread is given at most
_COPIER_REGISTERS, _GATHERER_REGISTERS, _SPARE_REGISTERS = 40, 88, 72  # the last are a consumer's, beside its sums
_ELECTED = Op("elected", (), BOOL)  # holds in one thread of a warpgroup
_WARPS = WARPGROUP // WARP


def _is_marked(key: str) -> Callable[[Stmt], bool]:
    return lambda statement: isinstance(statement, Attr) and statement.key == key


def _calls(root: Stmt, *names: str) -> list[Call]:
    return [each for each in statements(root) if isinstance(each, Call) and each.name.startswith(names)]


def _allocated(root: Stmt, scope: str) -> list[Buffer]:
    return [each.buffer for each in statements(root) if isinstance(each, Allocate) and each.buffer.scope == scope]


def _replaced(root: Stmt, old: Stmt, new: Stmt) -> Stmt:
    return new if root is old else map_children(root, lambda child: _replaced(child, old, new))


def _along(path: Sequence[Stmt], innermost: Stmt) -> Stmt:
    """Within just the loops and conditions of the path."""
    for each in reversed(path):
        if isinstance(each, For | If):
            innermost = dataclasses.replace(each, body=innermost)
    return innermost


def _with_barrier(statement: Stmt, barrier: Expr) -> Stmt:
    if isinstance(statement, Call) and statement.name == "load_tile":
        return dataclasses.replace(statement, args=(*statement.args[:3], barrier, *statement.args[4:]))
    return map_children(statement, lambda child: _with_barrier(child, barrier))


class _Specializer:
    def __init__(self, body: Stmt, path: Sequence[Stmt], thread: Var, group: Var) -> None:
        *self._path, self._marked = path
        assert isinstance(self._marked, Attr)
        self._body, self._thread, self._group = body, thread, group
        buffers, inner = allocations_of(self._marked.body)
        self._tiles = {each.name: each for each in buffers if each.scope == "shared"}
        fills = [each for each in parts_of(inner) if isinstance(each, Block) and each.name in self._tiles]
        self._copies = [each for each in fills if _calls(each, "load_tile")]
        self._gathers = [each for each in fills if each not in self._copies]
        own = (each for each in buffers if each.scope != "shared")
        self._work = allocating(own, seq(each for each in parts_of(inner) if each not in fills))
        masks = [call.args[2].value for call in _calls(inner, "load_tile") if isinstance(call.args[2], Const)]
        self._ring = Ring(self._marked.value, max([1, *masks]).bit_length(), thread)
        self._turns = next(filter(_is_marked("alternates"), self._path), None)
        self._waves = self._loop_around(self._turns) if self._turns else None
        self._consumers = 2 if self._waves else group.extent
        self.warpgroup = Var(THREAD_AXES[1], self._consumers + 1)
        self._require_legal(fills)

    def _loop_around(self, marked: Stmt) -> For | None:
        """None if it had one iteration, and is gone."""
        loops = [each for each in self._path if isinstance(each, For) and each.kind == "serial"]
        return next((each for each in loops if each.body is marked), None)

    def _require_legal(self, fills: Sequence[Block]) -> None:
        if not fills:
            raise ScheduleError("no shared stage is computed at the loop that has the ring")
        for fill in fills:
            made = _allocated(fill, "local")
            if read := [
                its for its in buffers_of(fill) if its.scope != "global" and its.name != fill.name and its not in made
            ]:
                raise ScheduleError(f"{fill.name} is filled by the producer, which does not have {min(read).name}")
        staged = [each for each in _allocated(self._body, "shared") if each.name not in self._tiles]
        if [each for each in staged if not is_tile_buffer(each)] or _calls(self._body, "all_"):
            raise ScheduleError("in a kernel with a ring, threads may share only the ring's tiles and `store_tiles`")
        if self._gathers and self._group.extent > 1 and any(self._is_spread(each) for each in self._gathers):
            raise ScheduleError(f"the producer is one warpgroup, so the stages of a ring cannot use {THREAD_AXES[1]}")
        if self._waves:
            within = self._path[self._path.index(self._turns or NOTHING) :]
            if (
                self._group.extent > 1
                or self._waves.start is not ZERO
                or sum(isinstance(its, For) for its in within) > 1
            ):
                raise ScheduleError(
                    f"to alternate, a loop must be the last around the ring's, in a kernel without {THREAD_AXES[1]}"
                )

    def _is_spread(self, fill: Stmt) -> bool:
        stores = (each for each in statements(fill) if isinstance(each, Store))
        return any(self._group in each.target.variables for each in stores)

    def _in_slot(self, statement: Stmt) -> Stmt:
        return with_leading_index(statement, self._slotted, lambda _: cast(SLOT, INDEX))

    @property
    def _slotted(self) -> dict[Buffer, Buffer]:
        return {each: each._replace(shape=(self._ring.slots, *each.shape)) for each in self._tiles.values()}

    def _producer(self) -> Stmt:
        ring, steps = self._ring, list[Stmt]()
        full = ring.barrier(FULL, SLOT)
        if self._copies:
            expected = Call("expect_bytes", (full, const(sum(self._tiles[each.name].nbytes for each in self._copies))))
            copies = seq([expected, *(_with_barrier(each, full) for each in self._copies)])
            steps.append(when(_ELECTED, copies) if self._gathers else copies)
        if self._gathers:
            steps += [*self._gathers, Call("proxy_fence"), Call("arrive", (full,))]
        loops = _along(self._path, seq([ring.wait(EMPTY), self._in_slot(seq(steps)), ring.advance()]))
        whole = with_values(seq([ring.start(1), loops]), {self._group: ZERO})
        return whole if self._gathers else when(_ELECTED, whole)

    def _taking(self) -> tuple[Stmt, Stmt]:
        """A statement of the kernel, and what stands for it in a consumer."""
        ring, loop = self._ring, self._loop_around(self._marked)
        buffers, work = allocations_of(self._in_slot(self._work))
        *products, last = parts_of(work) or [NOTHING]
        is_open = (
            isinstance(last, Call) and last.name == "await_products" and _calls(seq(products[:1]), "begin_products")
        )
        if not (loop and is_open and ring.slots > 1 and not buffers) or not isinstance(last, Call):
            steps = [ring.wait(FULL), allocating(buffers, work), Call("warp_barrier"), ring.release(SLOT)]
            return self._marked, seq([*steps, ring.advance()])
        # One tile's products stay in flight while the next tile's are issued, so a slot is released an iteration late.
        late = when(below(loop.start, loop.var), ring.release(HELD))
        steps = [ring.wait(FULL), *products, Call(last.name, (const(1),)), late, Store(HELD, SLOT), ring.advance()]
        end = [last, when(below(loop.start, loop.stop), ring.release(HELD))]
        return loop, seq([dataclasses.replace(loop, body=seq(steps)), *end])

    def _handing_over(self, statement: Stmt) -> Stmt:
        """With the other warpgroup's turn beginning as soon as this one has taken its last tile."""
        if not _calls(statement, "await_mbarrier"):
            return statement
        if isinstance(statement, Seq | Block | Allocate):
            return map_children(statement, self._handing_over)
        return seq([statement, self._ring.signal(TURN, const(1) - self.warpgroup)])

    def _alternating(self, turns: Attr, waves: For, old: Stmt, new: Stmt) -> Stmt:
        """A warpgroup must wait for its turn, or it could mistake an earlier phase of a slot for its own."""
        ring, own, within = self._ring, self.warpgroup, self._path[self._path.index(turns) :]
        loops = [each for each in within if isinstance(each, For)]
        count = maximum(loops[0].stop - loops[0].start, 0) if loops else const(1)
        tests = [each.condition for each in within if isinstance(each, If)]
        if loops and any(loops[0].var in each.variables for each in tests):
            raise ScheduleError("to alternate, the ring's loop must have no guard")
        parity = mod(floordiv(waves.var, 2) + own + 1, 2)
        mine = [
            Call("await_mbarrier", (ring.barrier(TURN, own), parity)),
            self._handing_over(_replaced(turns.body, old, new)),
        ]
        return If(equal(mod(waves.var, 2), own), seq(mine), when(all_of(tests), ring.skip(count)))

    def _consumer(self) -> Stmt:
        old, new = self._taking()
        if not self._waves or not isinstance(self._turns, Attr):
            body = with_values(_replaced(self._body, old, new), {self._group: self.warpgroup})
            return seq([self._ring.start(0), body])
        body = _replaced(self._body, self._turns, self._alternating(self._turns, self._waves, old, new))
        doubled = {each: each._replace(shape=(2, *each.shape)) for each in _allocated(body, "shared")}
        body = with_leading_index(with_values(body, {self._group: ZERO}), doubled, lambda _: self.warpgroup)
        return seq([self._ring.start(0), allocating(doubled.values(), _without(body, list(doubled)))])

    def _registers(self) -> tuple[list[Stmt], list[Stmt]]:
        """What the producer gives up and each consumer takes, where an equal share would not hold its sums."""
        share = _REGISTERS // (WARPGROUP * self.warpgroup.extent) // 8 * 8
        kept = _GATHERER_REGISTERS if self._gathers else _COPIER_REGISTERS
        taken = min(_MOST_REGISTERS, (share + (share - kept) // self._consumers) // 8 * 8)
        needed = sum(each.nbytes for each in _allocated(self._body, "local")) // 4 + _SPARE_REGISTERS
        if needed <= share or taken <= share:
            return [], []
        return [Call("give_registers", (const(kept),))], [Call("take_registers", (const(taken),))]

    def body(self) -> Stmt:
        ring, readers = self._ring, _WARPS * self._group.extent * self._ring.blocks
        barriers = [
            ring.initialize(FULL, ring.slots, bool(self._copies) + WARPGROUP * bool(self._gathers)),
            ring.initialize(EMPTY, ring.slots, readers),
            *[ring.initialize(TURN, 2, _WARPS)] * bool(self._waves),
            Call("publish_mbarriers"),
        ]
        given, taken = self._registers()
        roles = If(
            below(self.warpgroup, self._consumers), seq([*taken, self._consumer()]), seq([*given, self._producer()])
        )
        first = when(all_of([equal(self._thread, 0), equal(self.warpgroup, 0)]), seq(barriers))
        # A block must not end while another may still arrive at its mbarriers.
        meet = Call("cluster_barrier" if ring.blocks > 1 else "block_barrier")
        steps = seq([first, meet, roles, *[meet] * (ring.blocks > 1)])
        return Attr("warpgroups", self.warpgroup.extent, allocating([*self._slotted.values(), *ring.buffers], steps))


def _without(statement: Stmt, buffers: Sequence[Buffer]) -> Stmt:
    if isinstance(statement, Allocate) and statement.buffer in buffers:
        return _without(statement.body, buffers)
    return map_children(statement, lambda child: _without(child, buffers))


def _specialized(kernel: For, most_threads: int) -> Stmt:
    axes: dict[str, For] = {}
    body: Stmt = kernel
    while isinstance(body, For) and body.kind in GPU_AXES:
        axes[body.kind], body = body, body.body
    if not (paths := list(paths_to(body, _is_marked("ring")))):
        is_staged = any(is_tile_buffer(each) for each in _allocated(body, "shared"))
        if is_staged or _calls(body, "warpgroup_product") or any(map(_is_marked("alternates"), statements(body))):
            raise ScheduleError("`tensorize_warpgroups`, `store_tiles` and `alternate` need a `ring` in their kernel")
        return kernel
    if paths[1:] or any(isinstance(each, If) and each.otherwise != NOTHING for each in paths[0]):
        raise ScheduleError("a kernel may have one ring, within no partitioned loop")
    thread, group, deep = (axes[axis].var if axis in axes else Var(axis, 1) for axis in THREAD_AXES)
    if (thread.extent, deep.extent) != (WARPGROUP, 1):
        raise ScheduleError(f"with a ring, {THREAD_AXES[0]} has {WARPGROUP} threads, and {THREAD_AXES[2]} is not used")
    specializer = _Specializer(body, paths[0], thread, group)
    if (threads := WARPGROUP * specializer.warpgroup.extent) > most_threads:
        raise ScheduleError(f"with its producer a block has {threads} threads; the limit is {most_threads}")
    whole: Stmt = loop_over(
        thread, loop_over(specializer.warpgroup, specializer.body(), THREAD_AXES[1]), THREAD_AXES[0]
    )
    for axis in reversed([axis for axis in axes if axis in BLOCK_AXES]):
        whole = dataclasses.replace(axes[axis], body=whole)
    return tidied(whole, Facts())


def _visit(statement: Stmt, gpu: Gpu) -> Stmt:
    if isinstance(statement, For) and statement.kind in GPU_AXES:
        return _specialized(statement, gpu.max_threads)
    return map_children(statement, lambda child: _visit(child, gpu))


def specialize_warpgroups(program: Program) -> Program:
    machine = program.machine
    return (
        program.with_body(_visit(program.body, machine))
        if isinstance(machine, Gpu) and machine.has_warpgroups
        else program
    )
