"""A whole model as formulas over buffers. The graph passes work on this, so they see structure and not operators."""

import collections
import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kernelgen.compute.definition import given_name
from kernelgen.compute.evaluator import Array
from kernelgen.compute.external import External, Returned
from kernelgen.compute.operator import Formula
from kernelgen.compute.tensor import Tensor, stand_in
from kernelgen.compute.tracing import trace_part
from kernelgen.compute.value import Value
from kernelgen.errors import DefinitionError
from kernelgen.expr.conditions import equal
from kernelgen.expr.division import recombined
from kernelgen.expr.dtypes import BOOL, INDEX
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.lengths import axis_for
from kernelgen.expr.nodes import ZERO, Bounded, Buffer, Expr, Load, Op, Var, buffer_over, const, load, weighted
from kernelgen.expr.simplify import cast, replace_loads, select, substitute
from kernelgen.graph.dims import node_of, stored_shape
from kernelgen.graph.nodes import Graph, ModelError, Node, Type

Define = Callable[[Node, Graph, Sequence[Tensor | None]], Sequence[Tensor | None]]


@dataclasses.dataclass(frozen=True)
class ExternalCall:
    """A call of a user's C or CUDA function within a model."""

    function: External
    inputs: tuple[Buffer, ...]  # one for each tensor among its arguments
    outputs: tuple[Buffer, ...]
    node: int


@dataclasses.dataclass(frozen=True)
class Fault:
    """A model's error flag, which outlasts a run: 0, or the number of a message, from 1."""

    before: Buffer
    found: Buffer
    after: Buffer  # a copy of that, in the memory of `before`, since no kernel may write what it reads
    messages: tuple[str, ...]


def axes_of(buffer: Buffer) -> tuple[Var, ...]:
    """With the buffer's run-time lengths, if it has any."""
    return tuple(axis_for(f"i{at}", length) for at, length in enumerate(buffer.actual_shape))


def size_at(sizes: Array, at: Sequence[Any]) -> Value:
    """An element of one of a graph's `symbolic` tensors."""
    place = weighted((node_of(index), math.prod(sizes.shape[axis + 1 :])) for axis, index in enumerate(at))
    *others, element = map(node_of, sizes.flat)
    for number, other in enumerate(others):
        element = select(equal(place, number), other, element)
    return Value(element, INDEX)


def element(buffer: Buffer, axes: Iterable[Var]) -> Load:
    return load(buffer, (axis if axis.extent > 1 else ZERO for axis in axes))


def offset_of(read: Load) -> Expr:
    """At the largest sizes."""
    shape = read.buffer.shape
    return recombined(weighted((at, math.prod(shape[axis + 1 :])) for axis, at in enumerate(read.indices)), NO_FACTS)


def with_loads(formula: Formula, change: Callable[[Load], Expr]) -> Formula:
    return dataclasses.replace(formula, body=replace_loads(formula.body, change))


def is_padding(formula: Formula) -> bool:
    match formula:
        case Formula(_, _, Op("select", (inside, Load(), _)), None):
            return not inside.buffers
    return False


class Flow:
    """A model's dataflow, as formulas over buffers. A tensor with no elements has a buffer but no formula."""

    def __init__(self, graph: Graph, define: Define) -> None:
        self.graph, self._serial = graph, itertools.count()
        self.formulas: list[Formula] = []  # each after those that it reads
        self.calls: list[ExternalCall] = []
        self.constants: dict[Buffer, Array] = {}
        self.views: dict[Buffer, Buffer] = {}  # the bytes of another buffer, with another shape or dtype
        self.origins: dict[Buffer, list[int]] = {}  # the nodes whose work a formula does, its own first
        self.ranges: dict[Buffer, tuple[float, float]] = {}  # of the random data that an operator is tuned on
        self.screened: dict[Buffer, float] = {}  # the data of Winograd's method, and the largest size that it takes
        self.tiled: list[Buffer] = []  # the results of that method
        self.fault: Fault | None = None
        self.usual: dict[Var, int] = {}  # the run-time sizes at which costs are estimated
        self._values = {name: self._tensor("x", graph.types[name]) for name in graph.inputs}
        self.inputs = list(self._values.values())
        for at, node in enumerate(graph.nodes):
            try:
                self._add(at, node, define)
            except DefinitionError as error:
                raise ModelError(f"{node}: {error}") from None
        self.outputs = [self._output(name) for name in graph.outputs]

    def copy(self) -> "Flow":
        """One that passes can change without changing this."""
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(its) for name, its in vars(self).items() if isinstance(its, list | dict)})
        twin.origins = {buffer: list(nodes) for buffer, nodes in self.origins.items()}
        return twin

    def buffer(self, stage: str, dtype: str, shape: Iterable[int | Expr]) -> Buffer:
        """For symbolic sizes, pass lengths and not extents: `map(length_of, axes)`, or a buffer's `actual_shape`."""
        return buffer_over(f"{stage}#{next(self._serial)}", dtype, [axis_for("", node_of(size)) for size in shape])

    def like(self, buffer: Buffer, shape: Iterable[int | Expr]) -> Buffer:
        """A new one in its place."""
        new = self.buffer(given_name(buffer.name), buffer.dtype, shape)
        if buffer in self.origins:
            self.origins[new] = list(self.origins[buffer])
        if buffer in self.ranges:
            self.ranges[new] = self.ranges[buffer]
        return new

    def formula(
        self, stage: str, axes: Sequence[Var], body: Expr, origin: Formula, depth: Sequence[Var] = ()
    ) -> Formula:
        """One that does a part of the work of `origin`, as a sum over `depth` if there is one. It is not yet listed."""
        axes = tuple(axes) or (Var("i", 1),)
        buffer = buffer_over(f"{stage}#{next(self._serial)}", body.dtype, axes)
        self.origins[buffer] = self.origins[origin.buffer][:1]
        return Formula(buffer, axes, body, "add" if depth else None, tuple(depth))

    def constant(self, values: Array, usual: tuple[float, float] | None = None) -> Buffer:
        buffer = self.buffer("w", str(values.dtype), values.shape or (1,))
        self.constants[buffer] = values.reshape(buffer.shape)
        if usual:
            self.ranges[buffer] = usual
        return buffer

    def usual_size(self, length: Expr) -> int:
        return NO_FACTS.bounds(substitute(length, {size: const(at) for size, at in self.usual.items()})).high

    def usual_volume(self, axes: Iterable[Var]) -> int:
        return math.prod(self.usual_size(axis.length) if isinstance(axis, Bounded) else axis.extent for axis in axes)

    @property
    def pinned(self) -> set[Buffer]:
        """Those that must be stored, and as they are."""
        passed = (buffer for call in self.calls for buffer in (*call.inputs, *call.outputs))
        faults = (self.fault.before, self.fault.found, self.fault.after) if self.fault else ()
        return {*self.inputs, *self.outputs, *passed, *self.views, *self.views.values(), *self.screened, *faults}

    def readers(self) -> dict[Buffer, set[Buffer]]:
        found = collections.defaultdict(set)
        for formula in self.formulas:
            for buffer in formula.body.buffers:
                found[buffer].add(formula.buffer)
        return found

    def prune(self) -> None:
        """Drop what no output needs."""
        needed = self.pinned
        for formula in reversed(self.formulas):
            if formula.buffer in needed:
                needed |= formula.body.buffers
        self.formulas = [formula for formula in self.formulas if formula.buffer in needed]
        self.constants = {buffer: values for buffer, values in self.constants.items() if buffer in needed}

    def _tensor(self, stage: str, kind: Type) -> Buffer:
        buffer = self.buffer(stage, "uint8" if kind.dtype == BOOL else kind.dtype, stored_shape(kind.shape))
        if kind.dtype == BOOL:
            self.ranges[buffer] = (0, 1)
        return buffer

    def value(self, name: str) -> Buffer:
        """The buffer of one of the graph's tensors, until a pass has run."""
        if name not in self._values:
            buffer = self._values[name] = self._tensor("w", self.graph.types[name])
            if (sizes := self.graph.symbolic.get(name)) is not None:
                at = element(buffer, axes := axes_of(buffer)).indices[: sizes.ndim]
                self.formulas.append(Formula(buffer, axes, cast(size_at(sizes, at).node, buffer.dtype)))
                self.origins[buffer] = []
                return buffer
            values = self.graph.constants[name].reshape(buffer.shape)
            self.constants[buffer] = values.view("uint8") if values.dtype == bool else values
        return self._values[name]

    def _output(self, name: str) -> Buffer:
        source, output = self.value(name), self._tensor("y", self.graph.types[name])
        if output.size:
            self.formulas.append(Formula(output, axes := axes_of(output), element(source, axes)))
            self.origins[output] = []
        return output

    def _add(self, at: int, node: Node, define: Define) -> None:
        types = self.graph.types
        given = {
            name: stand_in(stored_shape(types[name].shape), types[name].dtype, "x")
            for name in node.inputs
            if name and 0 not in types[name].shape
        }
        results = define(node, self.graph, [given.get(name) for name in node.inputs])
        stage = node.op.lower() if node.op.isascii() and node.op.isalpha() else "op"
        self._values |= {name: self._tensor(stage, types[name]) for name in node.outputs if name}
        made = {tensor: name for tensor, name in zip(results, node.outputs, strict=False) if tensor and name}
        named = {tensor: name for name, tensor in given.items()} | made
        if function := next((each.function for each in made if isinstance(each, Returned)), None):
            self.calls.append(self._call(function, named, at))
        elif made:
            operator = trace_part(list(named))
            names = {each.buffer: name for each, name in zip(operator.arguments, named.values(), strict=True)}
            inner: dict[Buffer, Buffer] = {}

            def ours(buffer: Buffer) -> Buffer:
                if buffer not in names and buffer not in inner:
                    inner[buffer] = self.buffer(buffer.name, buffer.dtype, buffer.actual_shape)
                return inner.get(buffer) or self.value(names[buffer])

            for formula in operator.formulas:
                renamed = with_loads(formula, lambda read: Load(ours(read.buffer), read.indices, read.mask))
                self.formulas.append(dataclasses.replace(renamed, buffer=ours(formula.buffer)))
                self.origins[ours(formula.buffer)] = [at]

    def _call(self, function: External, named: dict[Tensor, str], at: int) -> ExternalCall:
        tensors = [each for each in function.arguments if isinstance(each, Tensor)]
        returned = {each.place: name for each, name in named.items() if isinstance(each, Returned)}
        functions = {id(each.function) for each in named if isinstance(each, Returned)}
        if len(functions) > 1 or any(each.formula for each in named) or any(each not in named for each in tensors):
            raise DefinitionError("with kg.external, pass it the operator's own inputs, and return just what it gives")
        outputs = (
            self.value(returned[place]) if place in returned else self._tensor("unused", Type(*kind))
            for place, kind in enumerate(function.outputs)
        )
        return ExternalCall(function, tuple(self.value(named[each]) for each in tensors), tuple(outputs), at)
