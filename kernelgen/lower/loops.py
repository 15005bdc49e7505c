"""Writes out the loops of all stages, each within its host's."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from kernelgen.errors import ScheduleError
from kernelgen.expr.conditions import all_of, below, conjuncts, equal
from kernelgen.expr.division import mod
from kernelgen.expr.dtypes import identity_of
from kernelgen.expr.nodes import TRUE, ZERO, Buffer, Expr, Load, Var, const, load
from kernelgen.expr.simplify import make, replace_loads, replaced
from kernelgen.ir.statements import (
    BLOCK_AXES,
    GPU_AXES,
    THREAD_AXES,
    Allocate,
    Attr,
    Block,
    Call,
    For,
    If,
    Program,
    Stmt,
    Store,
    allocating,
    seq,
    when,
)
from kernelgen.ir.walk import with_values
from kernelgen.lower.bounds import infer, unsized_thread
from kernelgen.lower.legality import check_ready, launch_extents
from kernelgen.lower.nest import Level, Nest, place_guards
from kernelgen.lower.online import rescaling
from kernelgen.lower.prefetching import prefetches
from kernelgen.lower.ragged import stop_of
from kernelgen.lower.ranking import ranking
from kernelgen.lower.scans import advance, carry_of
from kernelgen.lower.tensor_copies import tile_loads
from kernelgen.lower.tensor_cores import warp_tile
from kernelgen.lower.tile_stores import TileStores
from kernelgen.lower.warpgroup_products import awaited, warpgroup_products
from kernelgen.machine import Gpu, Machine
from kernelgen.schedule.state import State


def _element(nest: Nest, coordinates: Iterable[Expr]) -> Load:
    pairs = zip(coordinates, nest.dimensions, strict=True)
    return load(nest.buffer, (mod(at, its.size) if its.wraps else at - its.start for at, its in pairs))


def _annotated(level: Level, statements: Sequence[Stmt], inner: Level | None) -> list[Stmt]:
    """Each with its slot. A pipelined loop within may have three: for its prologue, its body and its epilogue."""
    slots, count = level.loop.slots, len(statements)
    if len(slots) != count and not (inner and inner.loop.slots and len(slots) == count + 2):
        names = [each.name if isinstance(each, Block) else f"the rest of {level.stage}" for each in statements]
        raise ScheduleError(
            f"an annotation is {'missing' if len(slots) < count else 'left over'}: the pipeline of {level.loop.name} "
            f"has {len(slots)}, and the loop has {count} statements: {', '.join(names)}"
        )
    shares = [*((slot,) for slot in slots[: count - 1]), slots[count - 1 :]]
    return [Attr("slots", share, statement) for share, statement in zip(shares, statements, strict=True)]


def _stop(nest: Nest, level: Level) -> Expr:
    """Of a loop over threads or blocks, which a guard within it would not shorten."""
    is_whole = not nest.outer and nest.buffer.shape == nest.stage.formula.buffer.shape
    return nest.stage.lengths()[level.loop.name] if is_whole else const(level.var.extent)


class _Writer:
    def __init__(self, nests: Mapping[str, Nest], machine: Machine, allows_tf32: bool) -> None:
        self._nests, self._machine, self._allows_tf32 = nests, machine, allows_tf32

    def block(self, nest: Nest) -> Stmt:
        if nest.stage.is_tensor_copy:  # it needs no guards, since TMA stays within the tensor
            readers = (its for its in self._nests.values() if nest.stage.formula.buffer in its.body.buffers)
            is_tf32 = nest.buffer.dtype == "float32" and all(its.stage.by_warpgroups for its in readers)
            return Block(nest.stage.name, tile_loads(nest, self._stored, is_tf32))
        block = Block(nest.stage.name, when(all_of(nest.guards.get(-1, [])), self._body(nest)))
        return Attr("cluster", nest.stage.cluster, block) if nest.stage.cluster else block

    def _stored(self, body: Expr) -> Expr:
        def stored(element: Load) -> Expr:
            source = self._nests.get(element.buffer.name)
            return _element(source, element.indices) if source else element

        return replace_loads(body, stored)

    def _loop(self, level: Level, body: Stmt, is_pipelined: bool = False) -> Stmt:
        loop = level.loop
        if loop.kind in GPU_AXES:  # the whole kernel is within these
            return body
        nest, hosted = self._nests[level.stage], [name for name, its in self._nests.items() if its.outer]
        stop = (
            _stop(nest, level)
            if loop.kind == "parallel"
            else self._stored(stop_of(nest, nest.own.index(level), hosted))
        )
        return For(level.var, ZERO, stop, body, loop.kind, loop.unroll, loop.partitioned, is_pipelined)

    def _loops(self, nest: Nest, at: int, *inner: Stmt, fragments: Sequence[Buffer] = ()) -> Stmt:
        """One loop of the stage around `inner`, with its guards and with what is computed or stored at it."""
        level, depth = nest.own[at], len(nest.outer) + at + 1
        within = [each for each in self._nests.values() if each.outer[depth - 1 : depth] == (level,)]
        statements = [*(self.block(each) for each in within if len(each.outer) == depth), *inner]
        if level.loop.slots:
            statements = _annotated(level, statements, nest.own[at + 1] if at + 1 < len(nest.own) else None)
        buffers = [*(each.buffer for each in within if each.stored_at == len(each.outer) == depth), *fragments]
        # Prefetches come last, since gcc moves no division that follows one out of its loop.
        body = allocating(buffers, seq([*statements, *prefetches(nest, depth, self._nests)]))
        if level.loop.ring or level.loop.alternates:
            body = Attr("ring", level.loop.ring, body) if level.loop.ring else Attr("alternates", 2, body)
        made = self._loop(level, when(all_of(nest.guards.get(at, [])), body), bool(level.loop.slots))
        return allocating((each.buffer for each in within if each.stored_at == depth - 1), made)  # those that roll

    def _around(self, nest: Nest, start: int, stop: int, innermost: Stmt) -> Stmt:
        if stop == len(nest.own):
            innermost = when(all_of(nest.guards.get(stop, [])), innermost)
        for at in reversed(range(start, stop)):
            innermost = self._loops(nest, at, innermost)
        return innermost

    def _each_element(self, nest: Nest, statement: Stmt) -> Stmt:
        """Once for each element that the reduction loops work on."""
        return self._over(nest, [its for its in nest.own[nest.first_reduction :] if not its.loop.reduces], statement)

    def _over(self, nest: Nest, levels: Sequence[Level], statement: Stmt, without: Iterable[Level] = ()) -> Stmt:
        """Some of its spatial loops once more, with no guests, and `without` some that would lie among them."""
        absent = frozenset(level.var for level in without)
        guard = all_of(part for part in conjuncts(nest.spatial_guard) if part.variables.isdisjoint(absent))
        placed = place_guards(guard, tuple(levels))
        for at in reversed(range(-1, len(levels))):
            statement = when(all_of(guard for depth, guard in placed if depth == at), statement)
            statement = self._loop(levels[at], statement) if at >= 0 else statement
        return statement

    def _body(self, nest: Nest) -> Stmt:
        target, value, reducer = _element(nest, nest.coordinates), self._stored(nest.body), nest.stage.formula.reducer
        if nest.stage.stores_tiles_at:
            stores = TileStores(nest, target)
            filling = stores.filling(value)
            for level in reversed(nest.own[stores.at + 1 :]):
                filling = self._loop(level, filling)
            return stores.around_stage(self._around(nest, 0, stores.at + 1, stores.around_tile(filling)))
        if reducer is None:
            return self._around(nest, 0, len(nest.own), Store(target, value))
        if reducer == "scan":
            return self._scan(nest, target, *value.children)
        if reducer == "rank":
            return self._around(nest, 0, len(nest.own) - 2, ranking(nest, target, value.children[0], self._machine))
        if reducer == "online":
            return self._online(nest, target, *value.children)
        first, identity = nest.first_reduction, const(identity_of(reducer, value.dtype), value.dtype)

        def accumulate(total: Load, since: int = first) -> Stmt:
            return self._around(nest, since, len(nest.own), Store(total, make(reducer, total, value)))

        if nest.stage.tensorized and nest.stage.by_warpgroups:
            reduction = self._by_warpgroups(nest, nest.stage.place_of(nest.stage.tensorized), target, value, identity)
        elif nest.stage.tensorized and isinstance(self._machine, Gpu):
            fragments, work = warp_tile(
                nest, at := nest.stage.place_of(nest.stage.tensorized), self._machine, target, value
            )
            products = self._around(nest, first, at, self._loops(nest, at, *work, fragments=fragments))
            reduction = seq([self._each_element(nest, Store(target, identity)), products])
        elif across := [level for level in nest.own if level.loop.reduces and level.loop.kind in THREAD_AXES]:
            reduction = self._across_threads(nest, across[0].var, identity, accumulate, target)
        elif (tile := self._tile_of_parts(nest)) is not None:
            begin = self._around(nest, tile, len(nest.own), Store(target, value))
            reduction = self._around(
                nest, first, tile, If(equal(nest.own[first].var, 0), begin, accumulate(target, tile))
            )
        else:
            reduction = seq([self._each_element(nest, Store(target, identity)), accumulate(target)])
        return self._around(nest, 0, first, reduction)

    def _scan(self, nest: Nest, target: Load, value: Expr, initial: Expr) -> Stmt:
        along, carry = nest.scanning, carry_of(nest.stage, nest.own, nest.scanning)
        if not along:  # its axis has one element
            return self._around(nest, 0, len(nest.own), Store(target, replaced(value, {carry: initial})))
        check_ready(nest, initial, first := nest.own.index(along[0]), self._nests)
        start = self._over(nest, [its for its in nest.own[first:] if its not in along], Store(carry, initial), along)
        steps = self._around(nest, first, len(nest.own), advance(target, carry, value, along[-1]))
        return self._around(nest, 0, first, Allocate(carry.buffer, seq([start, steps])))

    def _online(self, nest: Nest, target: Load, part: Expr, shift: Expr) -> Stmt:
        first, its = nest.first_reduction, rescaling(nest, target, part, shift)
        check_ready(nest, shift, first + 1, self._nests)
        others = [level for level in nest.own[first + 1 :] if level not in its.rows]
        start, step = (self._over(nest, its.rows, each, others) for each in (its.start, its.advance))
        adding = self._around(nest, first + 1, len(nest.own), Store(target, its.term))
        steps = [self._each_element(nest, Store(target, const(0, target.dtype))), start]
        return self._around(
            nest, 0, first, allocating(its.buffers, seq([*steps, self._loops(nest, first, seq([step, adding]))]))
        )

    def _by_warpgroups(self, nest: Nest, at: int, target: Load, value: Expr, identity: Expr) -> Stmt:
        """Where the tensorized loop is the whole reduction, its first products start the sums."""
        first = nest.first_reduction
        adds = below(0, nest.own[at].var) if at == first else TRUE
        products = self._loops(nest, at, warpgroup_products(nest, at, target, value, adds, self._allows_tf32))
        reduction = self._around(nest, first, at, awaited(products, target))
        return reduction if at == first else seq([self._each_element(nest, Store(target, identity)), reduction])

    def _tile_of_parts(self, nest: Nest) -> int | None:
        """Where a stage only adds up parts tile by tile, the first is stored as it is, which saves a pass over all."""
        reducing = [level for level in nest.own if level.loop.reduces]
        hosts = [
            at for at, level in enumerate(nest.own) if any(its.outer[-1:] == (level,) for its in self._nests.values())
        ]
        is_simple = len(reducing) == 1 and isinstance(nest.body, Load) and nest.reduce_guard is TRUE
        return (
            max(hosts) + 1 if is_simple and hosts and nest.first_reduction <= max(hosts) < len(nest.own) - 1 else None
        )

    def _across_threads(
        self, nest: Nest, thread: Var, identity: Expr, accumulate: Callable[[Load], Stmt], target: Load
    ) -> Stmt:
        partial = load(Buffer(f"{nest.stage.name}.partial", target.dtype, (1,), "local"), [0])
        name = f"all_{nest.stage.formula.reducer}_by_{nest.stage.reduces_by or 'shuffle'}"
        store = when(TRUE if target.buffer.scope == "local" else equal(thread, 0), Store(target, partial))
        steps = [Store(partial, identity), accumulate(partial), Call(name, (partial,), (partial,))]
        return Allocate(partial.buffer, seq([*steps, self._each_element(nest, store)]))


def _kernel(body: Stmt, nests: Sequence[Nest], gpu: Gpu) -> Stmt:
    """Within one loop for each of the GPU's axes, whose variable all stages share."""
    variables = {
        axis: Var(axis, extent) for axis, extent in ({GPU_AXES[0]: 1} | dict(launch_extents(nests, gpu))).items()
    }
    levels = [level for nest in nests for level in nest.own if level.loop.kind in GPU_AXES]
    values: dict[Var, Expr] = {level.var: variables[level.loop.kind] for level in levels}
    values |= {unsized_thread(axis): variables.get(axis, ZERO) for axis in THREAD_AXES}
    body = with_values(body, values)
    for axis, var in reversed(variables.items()):
        is_partitioned = any(level.loop.kind == axis and level.loop.partitioned for level in levels)
        own = [level for level in nests[0].own if level.loop.kind == axis and axis in BLOCK_AXES]
        stop = _stop(nests[0], own[0]) if own else const(var.extent)
        body = For(var, ZERO, stop, body, axis, partitioned=is_partitioned)
    return body


def lower(state: State) -> Program:
    nests = infer(state)
    writer = _Writer(nests, state.machine, state.operator.allows_tf32)
    roots = [nest for nest in nests.values() if not nest.outer]
    blocks = [writer.block(root) for root in roots]
    if isinstance(state.machine, Gpu):
        for at, root in enumerate(roots):
            guests = [nest for nest in nests.values() if nest.outer and nest.outer[0].stage == root.stage.name]
            blocks[at] = _kernel(blocks[at], [root, *guests], state.machine)
    scratch = [root.buffer for root in roots if root.stage.name not in state.arguments]
    sizes = state.operator.sizes
    return Program(tuple(state.arguments.values()), allocating(scratch, seq(blocks)), state.machine, sizes)
