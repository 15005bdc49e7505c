"""Random attention, in the many ways that people write it, and random configs that fuse it."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import kernelgen as kg
from farm.search.expression import Expression
from farm.search.space import Space
from farm.workers.building.generated import knobs_of
from kernelgen.compute.operator import Operator
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule, derive_space
from kernelgen.machine import Machine
from kernelgen.schedule.steps import Schedule

_LENGTHS = (2, 3, 5, 8, 13, 16, 31, 50, 64, 100, 131)


class _Builder:
    def __init__(self, generator: random.Random, sizes: Sequence[Any], has_float64: bool) -> None:
        self.choose = choose = generator.choice
        self.stored = choose(["float32"] * 4 + ["float16", *["float64"] * has_float64])
        self.dtype = "float64" if self.stored == "float64" else "float32"
        self.shared, self.group = choose([1, 1, 2]), choose([1, 2, 3])
        self.queries = sizes[0] if sizes else choose([1, *_LENGTHS[1:]])
        self.keys = choose([self.queries + choose([0, 0, 7]), *sizes[1:], choose(_LENGTHS)])
        self.keys = 2 if isinstance(self.keys, int) and self.keys == 1 else self.keys
        self.rows = (self.shared * self.group, self.queries)
        self.inputs: list[kg.Tensor] = []

    def input(self, shape: Sequence[Any], dtype: str = "", **more: Any) -> kg.Tensor:
        self.inputs.append(kg.placeholder(shape, dtype or self.dtype, **more))
        return self.inputs[-1]

    def operand(self, heads: int, length: Any, depth: int) -> Callable[..., Any]:
        """Indexed by a head of the queries, a position and a feature, and stored in any order."""
        order, shape = self.choose([(0, 1, 2), (0, 1, 2), (1, 0, 2), (0, 2, 1)]), (heads, length, depth)
        x, sharing = self.input([shape[at] for at in order], self.stored, range=(-2, 2)), self.rows[0] // heads
        return lambda h, *at: kg.cast(x[tuple((h // sharing, *at)[place] for place in order)], self.dtype)

    def staged(self, shape: Sequence[Any], function: Callable[..., Any]) -> Callable[..., Any]:
        if self.choose([True, False]):
            return function
        tensor = kg.compute(shape, function, "t")
        return lambda *at: tensor[at]

    def mask(self) -> Callable[..., Any]:
        offset, width = self.choose([0, 0, self.keys - self.queries, -1]), self.choose([2, 9, 40])
        offset = (
            max(0, offset)
            if isinstance(self.queries, int) and self.queries == 1 and isinstance(offset, int)
            else offset
        )
        kind = self.choose(["none", "causal", "causal", "causal", "window", "later", "data", "positions"])
        flags = self.input([self.keys], "bool") if kind == "data" else None
        masks: dict[str, Callable[..., Any]] = {
            "none": lambda i, j: True,
            "causal": lambda i, j: j <= i + offset,
            "window": lambda i, j: (j <= i + offset) & (j > i + offset - width),
            "later": lambda i, j: j >= i,
            "data": lambda i, j: (j <= i + 1) & flags[j] if flags else True,
            "positions": lambda i, j: kg.cast(kg.cast(j, "int64") - kg.cast(i, "int64") < 1, "int32") != 0,
        }
        return self.staged((self.queries, self.keys), lambda i, j: kg.all(masks[kind](i, j)))

    def scores(self) -> kg.Tensor:
        depth, heads = self.choose([3, 8, 16, 20, 32]), self.rows[0]
        q, k = self.operand(heads, self.queries, depth), self.operand(self.shared, self.keys, depth)
        c, shape = kg.reduce_axis(depth), (*self.rows, self.keys)
        product = self.staged(shape, lambda h, i, j: kg.sum(q(h, i, c) * k(h, j, c), c))
        bias, is_seen = self.input(shape[1:]) if self.choose([True, False, False]) else None, self.mask()
        hidden, is_added = self.choose([-math.inf, -math.inf, -1e9, -1e30, -1e30]), self.choose([True, False])

        def score(h: Any, i: Any, j: Any) -> Any:
            value = self.choose([(its := product(h, i, j)) / math.sqrt(depth), 3 * kg.tanh(its * 0.25)])
            value = value + bias[i, j] if bias else value
            if is_added:
                return value + kg.where(is_seen(i, j), kg.cast(0.0, self.dtype), hidden)
            return kg.where(is_seen(i, j), value, hidden)

        return kg.compute(shape, score, "scores")

    def attention(self) -> kg.Tensor:
        scores, n, width = self.scores(), kg.reduce_axis(self.keys), self.choose([2, 5, 8, 16, 24, 33])
        v, form = (
            self.operand(self.shared, self.keys, width),
            self.choose(["before", "after", "safe", "cleared", "raw"]),
        )
        top = kg.compute(self.rows, lambda h, i: kg.max(scores[h, i, n], n), "top")

        def shift(h: Any, i: Any) -> Any:
            return kg.where(top[h, i] == -math.inf, 0, top[h, i]) if form == "safe" else top[h, i]

        power = self.staged(
            scores.shape, lambda h, i, j: kg.exp(scores[h, i, j] - (0 if form == "raw" else shift(h, i)))
        )
        total = kg.compute(self.rows, lambda h, i: kg.sum(power(h, i, n), n), "total")

        def weight(h: Any, i: Any, j: Any) -> Any:
            if form == "safe":
                return power(h, i, j) * kg.where(total[h, i] == 0, 0, 1 / total[h, i])
            share = power(h, i, j) / total[h, i]
            return kg.where(share != share, 0, share) if form == "cleared" else share

        weights = power if form == "after" else self.staged(scores.shape, weight)

        def result(h: Any, i: Any, d: Any) -> Any:
            mixed = kg.sum(weights(h, i, n) * v(h, n, d), n)
            return kg.cast(mixed / total[h, i] if form == "after" else mixed, self.stored)

        return kg.compute((*self.rows, width), result, "y")


def random_attention(generator: random.Random, sizes: Sequence[Any] = (), has_float64: bool = True) -> Operator:
    result = (builder := _Builder(generator, sizes, has_float64)).attention()
    return trace([*builder.inputs, result], sizes)


def online_schedule(generator: random.Random, operator: Operator, machine: Machine) -> Schedule:
    derived = derive_space(operator, machine)
    space = Space(derived.parameters, list(map(Expression, derived.constraints)))
    config = knobs_of(space.default if generator.random() < 0.3 else space.sample(generator))
    config |= {name: 1 for name in config if name.endswith("UNROLL")}  # with checked bounds, gcc would take minutes
    config |= {name: min(2, int(config[name])) for name in config if name.endswith("VECTORS")}
    steps = derive_schedule(
        operator, machine, config | {name: True for name in config if name.endswith("ONLINE")}
    ).steps
    assert steps[0].action == "online_softmax", "the attention was not recognized"
    return tuple(steps)
