"""Random operators with run-time sizes, and what they are at given values of those."""

import contextlib
import dataclasses
import random
from collections.abc import Mapping
from typing import Any

import kernelgen as kg
from farm.search.expression import Expression
from kernelgen.compute.operator import Formula, Operator
from kernelgen.compute.tensor import size
from kernelgen.compute.tracing import trace
from kernelgen.errors import DefinitionError
from kernelgen.expr.nodes import Buffer, Expr, Load, Var, const, length_of
from kernelgen.expr.simplify import replace_loads, substitute
from kernelgen.printers.source import Source
from tests.fuzz.operators import random_operator


def random_sizes(generator: random.Random, most: tuple[int, ...]) -> list[Any]:
    names = generator.choice(["M", "M", "MN"])
    return [size(name, generator.choice([1, 1, 3, 5]), generator.choice(most)) for name in names]


def random_sized_operator(generator: random.Random, has_scans: bool = False) -> Operator:
    while True:
        with contextlib.suppress(DefinitionError):  # such as for a window that is longer than the least size
            return random_operator(generator, random_sizes(generator, (8, 17, 32, 48, 67)), has_scans)


def random_product(generator: random.Random) -> Operator:
    """For tensor cores."""
    sizes, dtype = random_sizes(generator, (40, 64, 150)), generator.choice(["float16", "bfloat16"])
    rows, others = sizes[0], [generator.choice([24, 64, 72]), generator.choice([sizes[-1], 48, 128, 256])]
    columns, depth = generator.sample(others, 2)
    a, b, k = kg.placeholder((rows, depth), dtype), kg.placeholder((depth, columns), dtype), kg.reduce_axis(depth)
    return trace([a, b, kg.compute((rows, columns), lambda m, n: kg.sum(a[m, k] * b[k, n], k))], sizes)


def random_values(generator: random.Random, operator: Operator) -> tuple[dict[str, int], ...]:
    """One set from within the ranges, and one from their ends."""
    within = {each.name: generator.randrange(each.least, each.extent) for each in operator.sizes}
    return within, {each.name: generator.choice([each.least, each.extent - 1]) for each in operator.sizes}


def operator_at(operator: Operator, values: Mapping[str, int]) -> Operator:
    known: dict[Var, Expr] = {each: const(values[each.name]) for each in operator.sizes}

    def number(length: Expr) -> int:
        return int(str(substitute(length, known)))

    def buffer(its: Buffer) -> Buffer:
        return its._replace(shape=tuple(map(number, its.actual_shape)), lengths=())

    def formula(its: Formula) -> Formula:
        axes = {axis: Var(axis.name, number(length_of(axis))) for axis in (*its.axes, *its.reduce_axes)}
        body = substitute(its.body, {**known, **axes})
        body = replace_loads(body, lambda each: Load(buffer(each.buffer), each.indices, each.mask))
        spatial, reduced = (tuple(axes[axis] for axis in part) for part in (its.axes, its.reduce_axes))
        return Formula(buffer(its.buffer), spatial, body, its.reducer, reduced)

    arguments = tuple(dataclasses.replace(each, buffer=buffer(each.buffer)) for each in operator.arguments)
    return Operator(arguments, tuple(map(formula, operator.formulas))) if known else operator


def source_at(source: Source, values: Mapping[str, int]) -> Source:
    if (sizing := source.sizing) is None:
        return source
    grids: list[Any] = [tuple(Expression(text)(values) for text in grid) for grid in sizing.grids]
    launches = tuple(dataclasses.replace(each, grid=grid) for each, grid in zip(source.launches, grids, strict=True))
    scratch = {name: Expression(text)(values) for name, text in sizing.scratch.items()}
    return dataclasses.replace(source, launches=launches, scratch=scratch)
