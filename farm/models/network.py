"""A model with its sizes chosen: fixed, given at run time, or for the batch, a few that its code is made for."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from farm.models.custom import custom_operators
from farm.models.dimensions import Dimensions
from farm.models.options import CompileOptions
from farm.runtime.model_manifest import Port
from farm.spec.schema import suggestion
from kernelgen.compute.tensor import MAX_ELEMENTS
from kernelgen.expr.conditions import all_of, at_most
from kernelgen.expr.nodes import Expr, Var, const
from kernelgen.expr.simplify import substitute
from kernelgen.graph import batching
from kernelgen.graph.caches import caches_of, spare_rows
from kernelgen.graph.dims import dim, is_fixed, node_of
from kernelgen.graph.domain import Domain
from kernelgen.graph.flow import Flow
from kernelgen.graph.layouts import weights_of
from kernelgen.graph.nodes import Graph, ModelError
from kernelgen.graph.steps import prepared
from kernelgen.onnx.reading import Model

DEFAULT_RANGE, _FROM_EMPTY = range(1, 2049), range(2049)
_WIDE = 24  # samples, which fill whole register tiles of any usual height
_FEW_USES = 12  # of a weight in one sample: with fewer, reading the weights takes longer than multiplying by them
_WIDE_OF_TEXTS, _SHORT = 4, 4  # samples, and the tokens of each at which that is judged
_USUAL, _USUAL_BATCH, _SMALL = (256, 64, 16), 4, (16, 1)
# Sizes that have nothing in common with each other, or with a batch.
_EXAMINED = (61, 67, 71, 73, 79, 83, 89, 97), (5, 7, 11, 13, 17, 19, 23, 29)


class Special(NamedTuple):
    """Sizes that have code of their own: each of these dimensions is 1."""

    ones: tuple[Var, ...] = ()

    @property
    def condition(self) -> Expr:
        return all_of(at_most(size, 1) for size in self.ones)


def _batch_name(model: Model, given: set[str]) -> str | None:
    shapes = [shape for shape, _ in model.inputs.values()]
    named = [size for shape in shapes for size in shape if isinstance(size, str) and "batch" in size.lower()]
    leading = [shape[0] for shape in shapes if shape and isinstance(shape[0], str)]
    return next((name for name in named or leading if name not in given), None)


def _at(domain: Domain, point: Mapping[Var, int]) -> Domain:
    values = {size: const(at) for size, at in point.items()}
    sizes = {name: dim(substitute(node_of(size), values)) for name, size in domain.sizes.items()}
    return Domain(sizes).meeting(*(substitute(each, values) for each in domain.conditions))


def _growths(graph: Graph) -> set[tuple[Expr, Expr]]:
    """Where an output continues an input, as with a cache: the input's size, and what is added to it."""
    shapes = [{graph.types[name].shape for name in names} for names in (graph.inputs, graph.outputs)]
    pairs = (zip(a, b, strict=True) for a in shapes[0] for b in shapes[1] if len(a) == len(b))
    changes = ([(a, b) for a, b in pair if a != b] for pair in pairs)
    grown = [its[0] for its in changes if len(its) == 1 and not is_fixed(its[0][0])]
    sizes = ((node_of(a), node_of(b - a)) for a, b in grown if (b >= a) is True)
    found = {(kept, added) for kept, added in sizes if kept.variables.isdisjoint(added.variables)}
    # The new rows may be an input of the cache's own form. The cache is the one that comes first.
    firsts = {
        node_of(size) for node in graph.nodes if node.op == "Concat" for size in graph.types[node.inputs[0]].shape
    }
    return {(kept, added) for kept, added in found if (added, kept) not in found or kept in firsts}


class Network:
    """Raises `ModelError` for all that is wrong with the model. `notes` has what its user may not expect."""

    def __init__(self, options: CompileOptions, model: Model | None = None) -> None:
        self._model = model = model or Model(options.model, custom_operators(options.custom))
        given = dict(options.dims or {})
        symbols = list({size: None for shape, _ in model.inputs.values() for size in shape if isinstance(size, str)})
        if unknown := [name for name in given if name not in symbols]:
            known = suggestion(unknown[0], symbols) if symbols else "all its sizes are fixed"
            raise ModelError(f"--dim: it has no symbolic dimension {unknown[0]!r}; {known}")
        self._defaults = set(symbols).difference(given)
        ranges = {name: its if isinstance(its, range) else range(its, its + 1) for name, its in given.items()}
        read = {size for name, (shape, _) in model.inputs.items() if name not in model.unread for size in shape}
        self._ranges = {name: ranges.get(name, DEFAULT_RANGE if name in read else _FROM_EMPTY) for name in symbols}
        self._batch, self.notes = _batch_name(model, set(given)), list[str]()
        if options.batches and self._batch is None:
            raise ModelError("--batch: it has no symbolic batch, so its code is for the one size")
        self._solve()
        self._axes = self._batch_axes(options)
        self._describe()
        self.batches = options.batches or (1, *(self._wide_batch() if self._batch and options.level >= 2 else ()))
        self.specials = [*(self._specials() if options.level >= 2 else ()), Special()]
        self._find_caches(options.level)
        self.notes += [
            f"the model's operators limit {name} to {self._range_text(name)}"
            for name in symbols
            if name != self._batch and self._range_text(name) not in ("", _text(self._ranges[name]))
        ]

    def flow(self, batch: int, level: int, special: Special = Special()) -> Flow:  # noqa: B008
        if (key := (batch, level, special)) not in self._flows:
            self._flows[key] = prepared(self._graph(batch, special), self._model.define, level, self.dimensions.usual)
        return self._flows[key].copy()

    def programs(self, level: int) -> Iterator[tuple[int, Flow, Expr]]:
        """Each with its batch, and the condition under which a call takes it unless it has taken an earlier one."""
        for special, batch in itertools.product(self.specials, self.batches):
            yield batch, self.flow(batch, level, special), special.condition

    def fixed_at(self, shapes: Sequence[Sequence[int]]) -> "Network":
        """At the sizes of one sample whose inputs have these shapes."""
        point = {free.size: shapes[at][axis] // free.range.step for free, at, axis in self.dimensions.sources()}
        twin = copy.copy(self)
        twin._set(_at(self._domain, point))
        twin._describe()
        return twin

    def _set(self, domain: Domain) -> None:
        self._domain, self._graph = domain, functools.cache(self._graph_at)
        self._flows: dict[tuple[int, int, Special], Flow] = {}

    def _solve(self) -> None:
        """For one sample. Unless --dim says otherwise, a cache may be empty."""
        ranges = self._ranges | ({self._batch: range(1, 2)} if self._batch else {})
        domain = Domain.of(ranges, self._defaults)
        self._set(self._model.accepted(domain) if domain.free else domain)
        growing = {kept for kept, _ in _growths(self._graph(1, Special()))}
        empty = [free.name for free in self._domain.free if free.size in growing and free.name in self._defaults]
        if opened := {name: _FROM_EMPTY for name in empty if ranges[name][0]}:
            self._ranges |= opened
            self._solve()

    def _graph_at(self, batch: int, special: Special) -> Graph:
        domain = _at(self._domain, dict.fromkeys(special.ones, 1))
        return self._model.graph({**domain.sizes, **({self._batch: batch} if self._batch else {})}, domain.conditions)

    def _near(self, *wanted: Sequence[int]) -> dict[Var, int]:
        """Sizes at which the model works. The later choices are smaller, for a short table of positions.

        A mask may be indexed by position, and must then be longer than the rest.
        """
        choices = [
            [size * 3 if at == long else size for at, size in enumerate(sizes)]
            for sizes in wanted
            for long in range(-1, len(self._domain.free))
        ]
        for sizes in choices if self._domain.free else ():
            with contextlib.suppress(ModelError):
                self._model.graph(_at(self._domain, point := self._domain.near(sizes)).sizes)
                return point
        return self._domain.near(wanted[0])

    def _batch_axes(self, options: CompileOptions) -> batching.BatchAxes:
        """A batch whose samples meet cannot be run in slices, so it becomes a dimension like any other."""
        graph, name = self._graph(1, Special()), self._batch
        if name is not None:
            try:
                sizes = _at(self._domain, self._near(*(each * len(self._ranges) for each in _EXAMINED))).sizes
                return batching.batch_axes(self._model.scaling(sizes, name).graph, self._model.define)
            except ModelError as error:
                cause = f"{name!r} cannot be run in slices: {error}"
            if options.batches:
                raise ModelError(f"--batch: {cause}")
            self._batch = None
            try:
                self._solve()
            except ModelError as error:
                raise ModelError(f"{cause}; nor can it vary: {error}; fix it with --dim {name}=SIZE") from None
            self.notes.append(f"{cause}. So it is a dimension like any other, with a limit")
        return batching.BatchAxes([None] * len(graph.inputs), [None] * len(graph.outputs))

    def _describe(self) -> None:
        graph, domain = self._graph(1, Special()), self._domain
        self.inputs, self.outputs = (
            [
                Port(name, kind.dtype, tuple(size if is_fixed(size) else str(size) for size in kind.shape), at)
                for name, kind, at in zip(names, map(graph.types.__getitem__, names), axes, strict=True)
            ]
            for names, axes in zip((graph.inputs, graph.outputs), self._axes, strict=True)
        )
        shapes = [tuple(map(node_of, graph.types[name].shape)) for name in (*graph.inputs, *graph.outputs)]
        are_batches = ["batch" in free.name.lower() for free in domain.free]
        usual = self._near(*([_USUAL_BATCH if its else size for its in are_batches] for size in _USUAL))
        small = []
        for size in _SMALL:
            with contextlib.suppress(ModelError):
                small.append(domain.near(1 if its else size for its in are_batches))
        self.dimensions = Dimensions(domain.free, domain.conditions, shapes, usual=usual, small=small)

    def _specials(self) -> list[Special]:
        """A decoder mostly adds one token, for which its products are of another kind, so that has its own code."""
        added = {its for _, its in _growths(self._graph(1, Special()))}
        small = [free for free in self._domain.free if free.range[:2] == range(1, 3)]
        ones = tuple(free.size for free in small if free.size in added or "batch" in free.name.lower())
        return [Special(ones)] if added.intersection(ones) else []

    def _find_caches(self, level: int) -> None:
        """Each sample's cache must lie in one piece of the caller's memory."""
        if self.batches != (1,) or not _growths(self._graph(1, Special())):
            return
        flows = [self.flow(1, level, special) for special in self.specials]
        shared = set.intersection(*(set(caches_of(flow)) for flow in flows))
        if caches := sorted(each for each in shared if not self.inputs[each.input].batch_axis):
            self.dimensions = dataclasses.replace(self.dimensions, caches=caches, spare=spare_rows(flows[-1], caches))

    def _range_text(self, name: str) -> str:
        """Empty if others decide it."""
        if is_fixed(size := self._domain.sizes[name]):
            return str(size)
        return next((_text(free.range) for free in self._domain.free if free.name == name), "")

    def _wide_batch(self) -> list[int]:
        """A second size, if that would save a good part of the time. With one more dimension, it is for short texts."""
        graph, free = self._graph(1, Special()), self._domain.free
        if free[1:] or _growths(graph):
            return []
        flow, wide = Flow(graph, self._model.define), _WIDE_OF_TEXTS if free else _WIDE
        flow.usual |= {each.size: max(each.range[0], _SHORT) // each.range.step for each in free}
        products = [(each, weights) for each in flow.formulas if (weights := weights_of(flow, each))]
        work = [(flow.usual_volume((*each.axes, *each.reduce_axes)), weights.buffer.size) for each, weights in products]
        if sum(max(points, _FEW_USES * size) for points, size in work) <= 1.5 * sum(points for points, _ in work):
            return []
        return [wide] if wide * max(each.buffer.size for each in flow.formulas) <= MAX_ELEMENTS // 2 else []


def _text(values: range) -> str:
    steps = f" in steps of {values.step}" * (values.step > 1)
    return f"{values[0]}..{values[-1]}{steps}" if values[1:] else str(values[0])
