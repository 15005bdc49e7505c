"""A schedule is a tuple of steps. As text, each is a line that looks like a call in Python."""

import ast
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from kernelgen.compute.operator import Operator
from kernelgen.errors import ScheduleError
from kernelgen.machine import Machine
from kernelgen.schedule import attention, loops, parts, storage, warpgroups
from kernelgen.schedule.state import State

P = ParamSpec("P")
R = TypeVar("R")

MAX_STEPS = 10_000


def fuse_blocks(state: State) -> None:
    """Merge the loops of neighbouring stages, wherever their dependences allow."""
    state.passes.add("fuse_blocks")


def lift_attributes(state: State) -> None:
    """Have neighbouring statements share an attribute: neighbouring parallel loops then share one team of threads."""
    state.passes.add("lift_attributes")


def check_bounds(state: State) -> None:
    """Check every access as the kernel runs."""
    state.passes.add("check_bounds")


_LOOPS = (loops.split, loops.fuse, loops.reorder, loops.parallel, loops.vectorize, loops.unroll, loops.bind)
_MARKS = (loops.reduce_by, loops.tensorize, loops.partition, loops.prefetch, loops.pipeline)
_PASSES = (fuse_blocks, lift_attributes, check_bounds)
_STAGES = (storage.cache_read, storage.cache_write, storage.pack, storage.rfactor, storage.compute_inline)
_PLACES = (
    storage.compute_at,
    storage.layout,
    storage.layout_reduction,
    storage.set_scope,
    storage.rolling_buffer,
    storage.pad_rows,
    storage.keep_whole,
    storage.swizzle,
)
_REWRITES = (attention.online_softmax, parts.in_parts)
_WARPGROUPS = (
    warpgroups.ring,
    warpgroups.alternate,
    warpgroups.tensor_copy,
    warpgroups.tensorize_warpgroups,
    warpgroups.store_tiles,
    warpgroups.cluster,
)
ACTIONS: Mapping[str, Callable[..., Any]] = {
    each.__name__: each for each in (*_LOOPS, *_MARKS, *_PASSES, *_STAGES, *_PLACES, *_WARPGROUPS, *_REWRITES)
}


@dataclass(frozen=True)
class Step:
    """One call of a schedule primitive, such as `split`, as a plain value."""

    action: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()
    line: int = field(default=0, compare=False)  # where it was written

    def __str__(self) -> str:
        given = [*map(repr, self.arguments), *(f"{name}={value!r}" for name, value in self.keywords)]
        return f"{self.action}({', '.join(given)})".replace("'", '"')

    def apply(self, state: State) -> Any:
        try:
            return ACTIONS[self.action](state, *self.arguments, **dict(self.keywords))
        except ScheduleError as error:
            raise ScheduleError(f"{f'line {self.line}: ' * bool(self.line)}{self}: {error}") from None


Schedule = tuple[Step, ...]


class Recorder:
    """Applies steps, and remembers those that change anything."""

    def __init__(self, operator: Operator, machine: Machine) -> None:
        self.state = State(operator, machine)
        self.steps: list[Step] = []

    def __call__(self, action: Callable[Concatenate[State, P], R], *arguments: P.args, **keywords: P.kwargs) -> R:
        step = Step(action.__name__, arguments, tuple(keywords.items()))
        before = self.state.snapshot()
        result = step.apply(self.state)
        self.steps += [step] * (self.state.snapshot() != before)
        return typing.cast(R, result)


def replay(operator: Operator, machine: Machine, schedule: Schedule) -> State:
    state = State(operator, machine)
    for step in schedule:
        step.apply(state)
    return state


def as_text(schedule: Schedule) -> str:
    return "".join(f"{step}\n" for step in schedule)


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value) if value is None or isinstance(value, int | str):
            return value
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Name(name):
            raise ScheduleError(
                f"{name} is neither a parameter nor a shape variable; a stage's or loop's name is quoted"
            )
        case ast.Tuple(items) | ast.List(items):
            return tuple(_value(item, names) for item in items)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return -value
    raise ScheduleError(f"{ast.unparse(node):.60} is not an integer, a string, a parameter or a tuple of those")


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, types.UnionType):
        return any(_fits(value, each) for each in kind.__args__)
    if typing.get_origin(kind) is tuple:
        return isinstance(value, tuple) and all(_fits(item, kind.__args__[0]) for item in value)
    return type(value) is kind


def _step(statement: ast.stmt, names: Mapping[str, Any]) -> Step:
    match statement:
        case ast.Expr(ast.Call(ast.Name(action), given, named)) if action.lower() in ACTIONS:
            arguments = tuple(_value(each, names) for each in given)
            keywords = {(each.arg or "**").lower(): _value(each.value, names) for each in named}
        case _:
            raise ScheduleError(
                f"{ast.unparse(statement):.60} is not a step; the steps are {', '.join(sorted(ACTIONS))}"
            )
    signature = inspect.signature(ACTIONS[action := action.lower()])
    try:
        bound = signature.bind(None, *arguments, **keywords).arguments
    except TypeError as error:
        raise ScheduleError(
            f"{action} takes {', '.join(list(signature.parameters)[1:]) or 'nothing'}: {error}"
        ) from None
    for name, parameter in list(signature.parameters.items())[1:]:
        values = (
            bound.get(name, ())
            if parameter.kind is parameter.VAR_POSITIONAL
            else [bound[name]]
            if name in bound
            else []
        )
        if wrong := [value for value in values if not _fits(value, parameter.annotation)]:
            raise ScheduleError(
                f"{action}: `{name}` must be {inspect.formatannotation(parameter.annotation)}, not {wrong[0]!r:.60}"
            )
    return Step(action, arguments, tuple(keywords.items()), statement.lineno)


def parse(text: str, names: Mapping[str, Any] | None = None) -> Schedule:
    """It is never run as Python. A bare name stands for its value in `names`."""
    try:
        statements = ast.parse("\n".join(line.strip() for line in text.split("\n"))).body
    except SyntaxError as error:
        raise ScheduleError(f"line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError):
        raise ScheduleError("it is not a list of steps") from None
    if len(statements) > MAX_STEPS:
        raise ScheduleError(f"it has {len(statements)} steps; the limit is {MAX_STEPS}")
    steps = []
    for statement in statements:
        try:
            steps.append(_step(statement, names or {}))
        except (ScheduleError, RecursionError) as error:
            raise ScheduleError(f"line {statement.lineno}: {error}") from None
    return tuple(steps)
