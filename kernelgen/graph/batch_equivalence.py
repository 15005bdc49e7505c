"""Decides whether a formula over a batch does to each sample just what its twin does to a single one.

The batch's axes are written in terms of a sample's number and the twin's axes. Each read must then be of that same
sample, and the number must drop out, leaving the twin's very expression. No data is tried.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from kernelgen.compute.evaluator import Array, first_point
from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import moving, volume
from kernelgen.expr.division import floordiv, mod, recombined
from kernelgen.expr.dtypes import INDEX, INTEGERS, integer_range, is_integer
from kernelgen.expr.facts import NO_FACTS, Facts
from kernelgen.expr.intervals import Interval
from kernelgen.expr.nodes import TRUE, Buffer, Const, Expr, Load, Op, Var, const, load, walk, weighted
from kernelgen.expr.simplify import rebuild, select, simplify, substitute
from kernelgen.graph.flow import element, offset_of
from kernelgen.graph.inlining import reshaped_from

_EXACT = ("add", "sub", "neg", "abs", "mul", "min", "max", "select")  # on integers as on indices, unless they wrap
_MOST_POINTS = 1 << 26  # at which two ways to write an offset are compared


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[at + 1 :]) for at in range(len(shape))]


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)}, reverse=True)


def _within(bounds: Interval, dtype: str) -> Interval:
    whole = Interval(*integer_range(dtype))
    return bounds if bounds.hull(whole) == whole else whole


def is_filled(formula: Formula) -> bool:
    """Whether its definition gave it the shape that was expected at this size of batch."""
    return tuple(axis.extent for axis in formula.axes) == formula.buffer.shape


def _narrowed(body: Expr) -> Expr:
    """Each side of a choice by position, simplified for the positions that take it."""

    @functools.cache
    def visit(node: Expr, facts: Facts) -> Expr:
        if not node.buffers or isinstance(node, Load):
            return simplify(node, facts)
        if isinstance(node, Op) and node.name == "select" and not node.args[0].buffers:
            test = simplify(node.args[0], facts)
            return select(test, *(visit(side, facts.assuming(test, not at)) for at, side in enumerate(node.args[1:])))
        return rebuild(node, [visit(child, facts) for child in node.children])

    return visit(body, Facts())


class Samples:
    """Pairs the buffers of a batch with those of one sample.

    A buffer that holds the batch has a run: so many elements of one sample lie together, then as many of the next.
    """

    def __init__(self, batch: int, constants: Mapping[Buffer, Array]) -> None:
        self._batch, self._number, self._constants = batch, Var("sample:", batch), constants
        self._twins: dict[Buffer, Buffer] = {}
        self.runs: dict[Buffer, list[int]] = {}  # several if it is only repetitions, and none if it does not grow
        self._sampled: set[Buffer] = set()  # those that depend on the samples' data
        self._bounds: dict[Buffer, Interval] = {}  # of the twins' integers
        self._unknowns: dict[Expr, Expr] = {}
        self._offsets: dict[Buffer, list[Expr]] = {}  # that the twin of the formula at hand reads

    def pair(self, single: Buffer, whole: Buffer, run: int | None = None) -> None:
        """Of what no formula makes."""
        self._twins[whole], self.runs[whole] = single, [run] if run else []
        self._sampled.update([whole] * bool(run))

    def match(self, single: Formula, whole: Formula) -> bool:
        """If they agree, their buffers are paired."""
        first, second = ((its.reducer, [axis.extent for axis in moving(its.reduce_axes)]) for its in (single, whole))
        is_alike = first == second and is_filled(single) and is_filled(whole)
        if not is_alike or not whole.body.buffers <= self._twins.keys():
            return False
        self._offsets.clear()
        wanted, source = self._normal(single.body, False), reshaped_from(whole)
        is_sampled = not self._sampled.isdisjoint(whole.body.buffers)
        if source and reshaped_from(single) == self._twins[source]:
            runs = self.runs[source]
        else:
            fit = (run for run in self._possible_runs(single, whole) if self._as_twin(single, whole, run) is wanted)
            runs = list(itertools.islice(fit, 1 if is_sampled else None))
            if not runs and (single.buffer.size != whole.buffer.size or self._as_twin(single, whole) is not wanted):
                return False
        self._twins[whole.buffer], self.runs[whole.buffer] = single.buffer, runs
        self._sampled.update([whole.buffer] * is_sampled)
        if wanted.dtype == INDEX:
            terms = volume(single.reduce_axes) if single.reducer == "add" else 1
            bounds = Interval(0, 0).plus(NO_FACTS.bounds(wanted), terms)
            self._bounds[single.buffer] = _within(bounds, single.buffer.dtype)
        return True

    def _as_twin(self, single: Formula, whole: Formula, run: int | None = None) -> Expr:
        """The batch's body at the twin's element of the sample at hand, if its buffer has this run."""
        offset = offset_of(element(single.buffer, single.axes))
        if run:
            offset = (floordiv(offset, run) * self._batch + self._number) * run + mod(offset, run)
        strides = zip(whole.axes, _strides(whole.buffer.shape), strict=True)
        axes = {axis: mod(floordiv(offset, stride), axis.extent) for axis, stride in strides}
        axes |= zip(moving(whole.reduce_axes), moving(single.reduce_axes), strict=True)
        return self._normal(substitute(whole.body, axes), True)

    def _possible_runs(self, single: Formula, whole: Formula) -> list[int]:
        size, shape = single.buffer.size, whole.buffer.shape
        if whole.buffer.size != size * self._batch:
            return []
        axes = zip(shape, _strides(shape), strict=True)
        own = [
            part * stride for its, stride in axes if its % self._batch == 0 for part in _divisors(its // self._batch)
        ]
        inherited = sorted(run for buffer in whole.body.buffers for run in self.runs[buffer])
        return [run for run in dict.fromkeys([size, *own, *inherited]) if size % run == 0]

    def _normal(self, body: Expr, is_whole: bool) -> Expr:
        """Over the twins' elements by their offsets, and with integers as indices, so that algebra holds for them."""
        done: dict[Expr, Expr] = {}
        for node in walk(body := _narrowed(body)):
            children = tuple(done[child] for child in node.children)
            if isinstance(node, Load):
                done[node] = self._read(load(node.buffer, children[:-1]), is_whole)
            elif node.dtype in INTEGERS or (isinstance(node, Op) and (node.name, node.dtype) == ("cast", INDEX)):
                done[node] = self._integer(node, children)
            elif isinstance(node, Op) and node.name == "cast":
                done[node] = Op("cast", children, node.dtype)
            else:
                done[node] = rebuild(node, children)
        return done[body]

    def _integer(self, node: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(node, Const):
            return const(node.value)
        assert isinstance(node, Op)
        is_division = node.name in ("floordiv", "mod") and isinstance(args[1], Const) and args[1].value > 0
        is_cast = node.name == "cast" and is_integer(args[0].dtype)
        if is_cast or is_division or node.name in _EXACT:
            exact = args[0] if is_cast else rebuild(node, args)
            if node.dtype == INDEX or _within(bounds := NO_FACTS.bounds(exact), node.dtype) is bounds:
                return exact
        return self._unknown(Op(node.name, args, node.dtype), Interval(*integer_range(node.dtype)))

    def _unknown(self, value: Expr, bounds: Interval) -> Expr:
        """An index that stands for an integer of which only the bounds are known."""
        if bounds.size == 1:
            return const(bounds.low)
        return self._unknowns.setdefault(value, Var(f"unknown:{len(self._unknowns)}", bounds.size) + bounds.low)

    def _read(self, read: Load, is_whole: bool) -> Expr:
        twin = self._twins[read.buffer] if is_whole else read.buffer
        known = self._offsets.setdefault(twin, [])
        if not is_whole:
            known.append(offset := offset_of(read))
        else:
            own = list(self._own_offsets(read))
            equal = (its for its in known for each in own if self._are_equal(each, its))
            offset = next(itertools.chain(filter(known.__contains__, own), equal), self._number)  # which no twin has
        flat = load(twin._replace(shape=(twin.size,)), [offset])
        if twin.dtype not in INTEGERS:
            return flat
        if (values := self._constants.get(twin)) is None:
            return self._unknown(flat, self._bounds.get(twin) or Interval(*integer_range(twin.dtype)))
        if isinstance(offset, Const) and 0 <= offset.value < values.size:
            return const(values.flat[offset.value])
        return self._unknown(flat, Interval(int(values.min()), int(values.max())))

    def _own_offsets(self, read: Load) -> Iterator[Expr]:
        """Within the twin, if what it reads is of the sample at hand."""
        offset, batch = offset_of(read), self._batch
        if not self.runs[read.buffer]:
            yield offset
        for run in self.runs[read.buffer]:
            if run * batch == read.buffer.size:
                yield recombined(offset - self._number * run, NO_FACTS)
                continue
            # The other axes stay out of the division, since their indices may be in range only under a condition.
            axes = list(zip(read.indices, _strides(read.buffer.shape), read.buffer.shape, strict=True))
            above = [(at, stride // batch) for at, stride, _ in axes if stride % (run * batch) == 0]
            below = [(at, stride) for at, stride, size in axes if run % (stride * size) == 0]
            unit = max([1, *(stride * size for _, stride, size in axes if run % (stride * size) == 0)])
            rest = offset - weighted(above) * batch - weighted(below) - self._number * run
            within = mod(rest, run * batch)
            if NO_FACTS.bounds(within).high <= run - unit:
                yield recombined(weighted([*above, *below, (floordiv(rest, run * batch), run), (within, 1)]), NO_FACTS)

    def _are_equal(self, a: Expr, b: Expr) -> bool:
        """Divisions have no one simplest form, so where they differ, every point is looked at."""
        axes = sorted((a - b).variables, key=lambda var: var.name)
        if not axes or self._number in axes or volume(axes) > _MOST_POINTS or (a - b).buffers:
            return a is b
        return first_point(a - b, const(1), TRUE, axes) is None
