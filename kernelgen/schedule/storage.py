"""The steps that add and remove stages, and say where and how a stage's tensor is kept."""

import dataclasses
from collections.abc import Iterable

from kernelgen.compute.operator import Formula
from kernelgen.errors import ScheduleError
from kernelgen.expr.dtypes import BOOL, INDEX, identity_of, size_of
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Op, Var, axis_of, buffer_over, const, load
from kernelgen.expr.simplify import cast, kept_in_bounds, make, replaced, select, substitute
from kernelgen.schedule.loops import require_unmarked
from kernelgen.schedule.stage import Loop, Stage
from kernelgen.schedule.state import State


def _element(buffer: Buffer, axes: Iterable[Var]) -> Load:
    return load(buffer, (axis if axis.extent > 1 else ZERO for axis in axes))


def _new_buffer(state: State, name: str, dtype: str, axes: Iterable[Var]) -> Buffer:
    return buffer_over(state.new_name(name), dtype, list(axes))


def _checked_scope(state: State, scope: str | None) -> str | None:
    if scope not in (None, *(known := ("global", "local", *["shared"] * state.on_gpu))):
        raise ScheduleError(f"{scope!r} is not a scope of this device; choose from {', '.join(known)}")
    return scope


def _require_intermediate(state: State, stage: str, consequence: str) -> Stage:
    if state[stage].name in state.arguments:
        raise ScheduleError(f"{stage} is an output, so {consequence}; use cache_write first")
    return state[stage]


def _require_plain(state: State, stage: str) -> None:
    if (formula := state[stage].formula).reducer and not formula.is_reduction:
        raise ScheduleError(f"{stage} is neither elementwise nor a plain reduction, so its formula must stay as it is")


def cache_read(state: State, tensor: str, reader: str, scope: str | None = None) -> str:
    """Have a stage read a copy, `tensor.copy`, in place of the tensor."""
    source = state.buffer(tensor)
    if source not in state[reader].formula.body.buffers:
        raise ScheduleError(f"{reader} does not read {tensor}")
    axes = tuple(axis_of(f"i{at}", size, source.actual_shape[at]) for at, size in enumerate(source.shape))
    copy = _new_buffer(state, f"{tensor}.copy", source.dtype, axes)
    stage = Stage.of(Formula(copy, axes, _element(source, axes)), _checked_scope(state, scope))
    state.redirect(reader, source, lambda indices: load(copy, indices))
    return state.insert(stage, before=reader)


def cache_write(state: State, stage: str, scope: str | None = None) -> str:
    """Compute it as `stage.cache`, which takes over its reduction loops, and then copy that."""
    _require_plain(state, stage)
    old, formula = state[stage], state[stage].formula
    reducing = tuple(require_unmarked(state, stage, loop.name) for loop in old.loops if loop.reduces)
    cache = _new_buffer(state, f"{stage}.cache", formula.buffer.dtype, formula.axes)
    loops = (*(Loop(axis.name) for axis in formula.axes), *reducing)
    new = Stage(dataclasses.replace(formula, buffer=cache), loops, old.relations_of(reduces=True))
    state.insert(dataclasses.replace(new, scope=_checked_scope(state, scope)), before=stage)
    copy = Formula(formula.buffer, formula.axes, _element(cache, formula.axes))
    spatial = tuple(loop for loop in old.loops if not loop.reduces)
    state.change(stage, formula=copy, loops=spatial, relations=old.relations_of(reduces=False))
    return cache.name


def operands(formula: Formula) -> list[Expr]:
    """The largest parts of its body that read memory and are the same along some axis of it, and any other loads."""
    spatial = formula.body.variables.intersection(formula.axes)
    found: dict[Expr, bool] = {}

    def visit(node: Expr) -> None:
        if node.buffers and node not in found:
            found[node] = isinstance(node, Load) or (node.dtype not in (BOOL, INDEX) and not spatial <= node.variables)
            for child in () if found[node] else node.children:
                visit(child)

    visit(formula.body)
    return [node for node, is_operand in found.items() if is_operand]


def narrowed(value: Expr) -> Expr | None:
    """What it is a wider copy of."""
    match value:
        case Op("cast", (source,)) if source.dtype != INDEX and size_of(source.dtype) < size_of(value.dtype):
            return source
        case Op("select", (test, inner, other)) if other is const(0, value.dtype) and (narrow := narrowed(inner)):
            return select(test, narrow, const(0, narrow.dtype))
    return None


def pack(state: State, stage: str, operand: int, scope: str | None = None, narrow: bool = False) -> str:
    """Compute an operand, counted from 0, as a tensor `stage.packN` whose axes are those of the stage that it uses.

    With `narrow`, one that is cast to a wider type is kept as it was before that.
    """
    _require_plain(state, stage)
    formula = state[stage].formula
    if not 0 <= operand < len(listed := operands(formula)):
        raise ScheduleError(f"the operands of {stage} are, from 0: {'; '.join(map(str, listed)) or 'none'}")
    whole = listed[operand]
    part = (narrowed(whole) if narrow else None) or whole
    axes = tuple(axis for axis in (*formula.axes, *formula.reduce_axes) if axis in part.variables) or (Var("i", 1),)
    packed = _new_buffer(state, f"{stage}.pack{operand}", part.dtype, axes)
    state.insert(Stage.of(Formula(packed, axes, kept_in_bounds(part)), _checked_scope(state, scope)), before=stage)
    state.set_body(stage, replaced(formula.body, {whole: cast(_element(packed, axes), whole.dtype)}))
    return packed.name


def layout(state: State, stage: str) -> None:
    """Store it in the order of its spatial loops, which become its axes. What their splits add is padding."""
    _require_plain(state, stage)
    old = _require_intermediate(state, stage, "its layout is the caller's")
    formula, unfolded = old.formula, old.as_axes()
    axes = tuple(unfolded.loops[loop.name] for loop in old.loops if not loop.reduces)
    body = substitute(formula.body, {axis: unfolded.axes[axis] for axis in formula.axes})
    if formula.reducer:  # with no guard left, a whole tile can stay in registers
        body = kept_in_bounds(body, unfolded.spatial_guard)
    else:
        body = select(unfolded.spatial_guard, body, const(0, body.dtype))
    buffer = buffer_over(stage, formula.buffer.dtype, axes)
    for reader in state.readers(stage):
        state.redirect(reader.name, formula.buffer, lambda indices: load(buffer, old.fold(indices)))
    new = dataclasses.replace(formula, buffer=buffer, axes=axes, body=body)
    domain = substitute(old.domain, {axis: unfolded.axes[axis] for axis in formula.axes})
    state.change(stage, formula=new, relations=old.relations_of(reduces=True), domain=domain)


def _zero_unless(condition: Expr, value: Expr) -> Expr:
    """Within any cast, so that what is packed can still be a plain copy."""
    if isinstance(value, Op) and value.name == "cast" and value.args[0].dtype != INDEX:
        return cast(_zero_unless(condition, value.args[0]), value.dtype)
    return select(condition, value, const(0, value.dtype))


def _is_zero_unless(state: State, condition: Expr, value: Expr) -> bool:
    """Whether it reads a stage's own padding wherever the condition fails."""
    match value:
        case Op("cast", (inner,)):
            return _is_zero_unless(state, condition, inner)
        case Op("select", (_, inner, other)) if other is const(0, value.dtype):
            return _is_zero_unless(state, condition, inner)
        case Load(buffer, indices) if buffer.name in state.stages and not (its := state[buffer.name].formula).reducer:
            match substitute(its.body, dict(zip(its.axes, indices, strict=True))):
                case Op("select", (test, _, other)):
                    return test is condition and other is const(0, value.dtype)
    return False


def layout_reduction(state: State, stage: str) -> None:
    """Make its reduction loops its reduction axes, for `pack` to use. In a sum of products the padding is zeros."""
    _require_plain(state, stage)
    old, formula = state[stage], state[stage].formula
    if formula.reducer is None:
        raise ScheduleError(f"{stage} is not a reduction")
    unfolded, identity = old.as_axes(), const(identity_of(formula.reducer, formula.body.dtype), formula.body.dtype)
    body = substitute(formula.body, {axis: unfolded.axes[axis] for axis in formula.reduce_axes})
    match body := select(unfolded.reduce_guard, body, identity):
        case Op("select", (valid, Op("mul", (a, b)), other)) if other is identity and formula.reducer == "add":
            if not valid.buffers and valid.variables.intersection(formula.axes) <= a.variables & b.variables:
                a, b = (
                    kept_in_bounds(each) if _is_zero_unless(state, valid, each) else _zero_unless(valid, each)
                    for each in (a, b)
                )
                body = make("mul", a, b)
    axes = tuple(unfolded.loops[loop.name] for loop in old.loops if loop.reduces)
    new = dataclasses.replace(formula, body=body, reduce_axes=axes)
    state.change(stage, formula=new, relations=old.relations_of(reduces=False))


def rfactor(state: State, stage: str, loop: str) -> str:
    """Reduce over all but this loop in `stage.part`, of which it is the last axis, and then over that."""
    _require_plain(state, stage)
    old, formula = state[stage], state[stage].formula
    if not old.loop(loop).reduces or formula.reducer is None:
        raise ScheduleError(f"{loop} is not a reduction loop")
    others = [require_unmarked(state, stage, its.name) for its in old.loops if its.reduces and its.name != loop]
    unfolded = old.as_axes()
    kept, rest = unfolded.loops[loop], tuple(unfolded.loops[each.name] for each in others)
    body = substitute(formula.body, {axis: unfolded.axes[axis] for axis in formula.reduce_axes})
    body = select(unfolded.reduce_guard, body, const(identity_of(formula.reducer, body.dtype), body.dtype))
    axes = (*formula.axes, kept)
    part = _new_buffer(state, f"{stage}.part", body.dtype, axes)
    state.insert(Stage.of(Formula(part, axes, body, formula.reducer if rest else None, rest)), before=stage)
    total = dataclasses.replace(formula, body=_element(part, axes), reduce_axes=(kept,))
    loops = tuple(each for each in old.loops if each not in others)
    state.change(stage, formula=total, loops=loops, relations=old.relations_of(reduces=False))
    return part.name


def compute_inline(state: State, stage: str) -> None:
    """Put its formula wherever it is read."""
    formula = _require_intermediate(state, stage, "it must be stored").formula
    if formula.reducer:
        raise ScheduleError(f"{stage} is a reduction, which needs loops of its own")
    if guests := state.guests(stage):
        raise ScheduleError(f"{guests[0].name} is computed at a loop of {stage}")
    for reader in state.readers(stage):
        state.redirect(
            reader.name, formula.buffer, lambda at: substitute(formula.body, dict(zip(formula.axes, at, strict=True)))
        )
    del state.stages[stage]


def compute_at(state: State, stage: str, host: str, loop: str) -> None:
    """In each iteration of a later stage's loop, compute just the part that is read within it."""
    _require_intermediate(state, stage, "all of it must be kept")
    state[host].place_of(loop)
    if list(state.stages).index(host) <= list(state.stages).index(stage):
        raise ScheduleError(f"{host} does not come after {stage}, so it cannot use it")
    state.change(stage, host=(host, loop))


def set_scope(state: State, stage: str, scope: str) -> None:
    """Keep it in `global`, `shared` or `local` memory."""
    _require_intermediate(state, stage, "it is in the caller's memory")
    state.change(stage, scope=_checked_scope(state, scope))


def rolling_buffer(state: State, stage: str) -> None:
    """Keep what neighbouring iterations of the loops around it both read, and compute only what is new."""
    _require_plain(state, stage)
    if state[stage].host is None:
        raise ScheduleError(f"{stage} is computed once, as a whole; use compute_at first")
    state.change(stage, rolls=True)


def keep_whole(state: State, stage: str) -> None:
    """Compute all of each tile, even where its readers' conditions leave a part unread, so that it needs no guards."""
    _require_intermediate(state, stage, "it is whole anyway")
    state.change(stage, is_whole=True)


def swizzle(state: State, stage: str) -> None:
    """Permute the pieces of 16 bytes within each row in shared memory, so that a column has no bank conflict."""
    _require_intermediate(state, stage, "its layout is the caller's")
    state.change(stage, is_swizzled=True)


def pad_rows(state: State, stage: str, elements: int) -> None:
    """Leave a gap after each run of its last axis, so that rows fall into different banks or cache sets."""
    _require_intermediate(state, stage, "its layout is the caller's")
    if not 0 <= elements <= 4096:
        raise ScheduleError("the gap must be from 0 to 4096 elements")
    state.change(stage, row_padding=elements)
