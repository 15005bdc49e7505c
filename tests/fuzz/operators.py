"""Random operators: chains and diamonds of the kinds of stage that real ones are made of."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import kernelgen as kg
from kernelgen.compute.operator import Operator
from kernelgen.compute.tracing import trace

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 11, 13, 16, 17, 23, 31, 32, 37, 48, 67)
DTYPES = ("float32",) * 8 + ("float64", "int32", "int32", "float16", "bfloat16", "uint8", "int8", "int64")
_MOST_ELEMENTS = 6000


def _with(indices: Sequence[Any], axis: int, index: Any) -> tuple[Any, ...]:
    return (*indices[:axis], index, *indices[axis + 1 :])


def _positions(sizes: Sequence[int], windows: Sequence[int], stride: int) -> list[int]:
    return [(size - window) // stride + 1 for size, window in zip(sizes, windows, strict=True)]


def _in_window(indices: Sequence[Any], axes: Sequence[Any], stride: int) -> list[Any]:
    return [at * stride + axis for at, axis in zip(indices, axes, strict=True)]


class _Builder:
    """Each public method makes a stage from a tensor."""

    def __init__(self, generator: random.Random) -> None:
        self.random, self.choose, self.dtype = generator, generator.choice, generator.choice(DTYPES)
        self.inputs: list[kg.Tensor] = []
        self.made: list[kg.Tensor] = []

    def _input(self, shape: Sequence[int], dtype: str | None = None) -> kg.Tensor:
        self.inputs.append(kg.placeholder(shape, dtype or self.dtype, name=self.choose(["x", "int", "w w", "A"])))
        return self.inputs[-1]

    def _stage(self, shape: Sequence[int], function: Callable[..., Any]) -> kg.Tensor:
        return kg.compute(shape, function, name=f"s{len(self.made)}")

    def _reduce(self, value: Any, axes: list[Any]) -> Any:
        return self.choose([kg.sum, kg.sum, kg.max, kg.min])(value, axes)

    def _axis(self, x: kg.Tensor) -> int:
        return self.random.randrange(len(x.shape))

    def _mix(self, a: Any, b: Any) -> Any:
        choices: list[Callable[[], Any]] = [
            lambda: a + b,
            lambda: a - b,
            lambda: a * b + a,
            lambda: kg.maximum(a, b),
            lambda: kg.minimum(a, 1) + b,
        ]
        if "float" not in self.dtype:
            choices += [lambda: a // b + a % 7, lambda: kg.where(a < b, a, kg.abs(b))]
        else:
            choices += [
                lambda: kg.tanh(a) + kg.erf(b),
                lambda: kg.exp(-kg.abs(a)) * b,
                lambda: kg.log(2 + a * a) + b / kg.sqrt(1 + b * b),
            ]
        return self.choose(choices)()

    def elementwise(self, x: kg.Tensor) -> kg.Tensor:
        alike = [each for each in (*self.inputs, *self.made) if each.shape == x.shape and each.dtype == x.dtype]
        other = self.choose(alike)
        return self._stage(x.shape, lambda *i: self._mix(x[i], other[i]))

    def broadcast(self, x: kg.Tensor) -> kg.Tensor:
        other = self._input([x.shape[axis := self._axis(x)]])
        return self._stage(x.shape, lambda *i: self._mix(x[i], other[i[axis]]))

    def transpose(self, x: kg.Tensor) -> kg.Tensor:
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        shape = [x.shape[at] for at in order]
        return self._stage(shape, lambda *i: x[tuple(i[order.index(at)] for at in range(len(i)))] * 2)

    def stencil(self, x: kg.Tensor) -> kg.Tensor:
        axis, edge = self._axis(x), self.choose(["zero", "clamp", "wrap", "crop"])
        size, reach = x.shape[axis], min(self.choose([1, 2]), x.shape[axis] - 1)

        def at(i: Sequence[Any], offset: int) -> Any:
            moved = i[axis] + offset
            if edge == "zero":
                return kg.where(kg.all(moved >= 0, moved < size), x[_with(i, axis, moved)], 0)
            clamped, cropped = kg.minimum(kg.maximum(moved, 0), size - 1), i[axis] + abs(offset)
            return x[_with(i, axis, {"clamp": clamped, "wrap": moved % size, "crop": cropped}[edge])]

        shape = _with(x.shape, axis, size - reach * (edge == "crop"))
        return self._stage(shape, lambda *i: self._mix(at(i, -reach), at(i, 0)) + at(i, reach))

    def pool(self, x: kg.Tensor) -> kg.Tensor:
        count, stride = min(len(x.shape), self.choose([1, 2])), self.choose([1, 1, 2, 3])
        windows = [min(size, self.choose([2, 3, 5])) for size in x.shape[-count:]]
        axes = [kg.reduce_axis(size) for size in windows]
        shape = [*x.shape[:-count], *_positions(x.shape[-count:], windows, stride)]
        return self._stage(shape, lambda *i: self._reduce(x[*i[:-count], *_in_window(i[-count:], axes, stride)], axes))

    def pad(self, x: kg.Tensor) -> kg.Tensor:
        before = [self.choose([0, 1, 2]) for _ in x.shape]

        def element(*i: Any) -> Any:
            moved = [at - its for at, its in zip(i, before, strict=True)]
            is_inside = kg.all((at >= 0) & (at < size) for at, size in zip(moved, x.shape, strict=True))
            return kg.where(is_inside, x[*moved], 1)

        return self._stage([size + 2 * its for size, its in zip(x.shape, before, strict=True)], element)

    def resample(self, x: kg.Tensor) -> kg.Tensor:
        size, times = x.shape[axis := self._axis(x)], self.choose([2, 3, -1])
        return self._stage(
            _with(x.shape, axis, size * abs(times)),
            lambda *i: x[_with(i, axis, i[axis] // times if times > 0 else size - 1 - i[axis])] + 1,
        )

    def concatenate(self, x: kg.Tensor) -> kg.Tensor:
        size = x.shape[axis := self._axis(x)]
        other = self._input(_with(x.shape, axis, more := self.choose(SIZES[:9])))

        def element(*i: Any) -> Any:
            first, second = x[_with(i, axis, kg.minimum(i[axis], size - 1))], other[_with(i, axis, i[axis] - size - 1)]
            return kg.where(i[axis] == size, 3, kg.where(i[axis] <= size, first, second))

        return self._stage(_with(x.shape, axis, size + more + 1), element)

    def flatten(self, x: kg.Tensor) -> kg.Tensor:
        if len(x.shape) == 1:
            return self._stage([2, x.shape[0]], lambda r, c: x[c] + r)
        *rest, rows, columns = x.shape
        return self._stage([*rest, rows * columns], lambda *i: x[*i[:-1], i[-1] // columns, i[-1] % columns])

    def gather(self, x: kg.Tensor) -> kg.Tensor:
        size, picks = x.shape[axis := self._axis(x)], self._input([self.choose(SIZES)], "int32")
        return self._stage(_with(x.shape, axis, picks.shape[0]), lambda *i: x[_with(i, axis, picks[i[axis]] % size)])

    def reduce(self, x: kg.Tensor) -> kg.Tensor:
        gone = {at: kg.reduce_axis(x.shape[at]) for at in sorted({self._axis(x), self._axis(x)})}
        kept = [at for at in range(len(x.shape)) if at not in gone]
        return self._stage(
            [x.shape[at] for at in kept] or [1],
            lambda *i: self._reduce(
                x[tuple(gone[at] if at in gone else i[kept.index(at)] for at in range(len(x.shape)))],
                list(gone.values()),
            ),
        )

    def normalise(self, x: kg.Tensor) -> kg.Tensor:
        k = kg.reduce_axis(x.shape[axis := self.choose([len(x.shape) - 1, self._axis(x)])])
        return self._stage(x.shape, lambda *i: self._mix(x[i], self._reduce(x[_with(i, axis, k)], [k])))

    def prefix(self, x: kg.Tensor) -> kg.Tensor:
        k = kg.reduce_axis(x.shape[axis := self._axis(x)])
        return self._stage(x.shape, lambda *i: kg.sum(kg.where(k <= i[axis], x[_with(i, axis, i[axis] - k)], 0), k))

    def product(self, x: kg.Tensor) -> kg.Tensor:
        k, n, is_turned = kg.reduce_axis(x.shape[-1]), self.choose(SIZES), self.random.random() < 0.4
        w = self._input([n, x.shape[-1]] if is_turned else [x.shape[-1], n])
        is_distance = self.random.random() < 0.25

        def element(*i: Any) -> Any:
            a, b = x[*i[:-1], k], w[i[-1], k] if is_turned else w[k, i[-1]]
            return self._reduce(kg.abs(a - b), [k]) if is_distance else kg.sum(a * b, k)

        return self._stage([*x.shape[:-1], n], element)

    def convolve(self, x: kg.Tensor) -> kg.Tensor:
        if len(x.shape) == 1:
            return self.product(x)
        sizes = [x.shape[0], *(min(size, self.choose([1, 3])) for size in x.shape[1:])]
        stride = self.choose([1, 1, 2])
        w, axes = self._input([self.choose(SIZES), *sizes]), [kg.reduce_axis(size) for size in sizes]
        shape = [w.shape[0], *_positions(x.shape[1:], sizes[1:], stride)]
        return self._stage(
            shape, lambda f, *i: kg.sum(x[axes[0], *_in_window(i, axes[1:], stride)] * w[f, *axes], axes)
        )


class _ScanBuilder(_Builder):
    """With the rest of the language as well. It stands apart so that a seed of `_Builder` keeps its operator."""

    def _mix(self, a: Any, b: Any) -> Any:
        if self.random.random() < 0.5:
            return super()._mix(a, b)
        if "float" in self.dtype:
            return kg.sin(kg.tanh(a) * 3) + (2 + kg.cos(kg.tanh(b))) ** kg.tanh(a)
        return self.choose([a << b, a >> b % 9, a ** (b & 3)]) ^ (~a & 77 | b >> 2)

    def rounded(self, x: kg.Tensor) -> kg.Tensor:
        """Of an input, since a computed float may lie on either side of a whole number."""
        other, whole = self._input(x.shape), self.choose([kg.floor, kg.ceil, kg.trunc, kg.round])
        return self._stage(x.shape, lambda *i: x[i] + whole(other[i] * 4))

    def bounded(self, x: kg.Tensor) -> kg.Tensor:
        """A reduction whose extent depends on an index, or on data."""
        size, kind = x.shape[axis := self._axis(x)], self.choose(["up to", "before", "from", "half", "data"])
        counts, is_windowed = self._input([size], "int32") if kind == "data" else None, self.random.random() < 0.4

        def element(*i: Any) -> Any:
            at = i[axis]
            if kind == "from":
                k = kg.reduce_axis(size)
                return kg.sum(kg.where(k >= at, x[_with(i, axis, k)], 0), k)
            extents = {"up to": at + 1, "before": at, "half": at // 2 + 1}
            k = kg.reduce_axis(kg.minimum(kg.cast(counts[at], "int32") % 40, size) if counts else extents[kind])
            term = x[_with(i, axis, k)] * (x[i] if is_windowed else 1)
            return self._reduce(term, [k]) if kind in ("up to", "half") else kg.sum(term, k)

        return self._stage(x.shape, element)

    def scan(self, x: kg.Tensor) -> kg.Tensor:
        axis, start = self._axis(x), self.choose([0, 1, lambda *i: x[(*i[:axis], 0, *i[axis:])]])
        step = self.choose(
            [
                lambda total, *i: total + x[i],
                lambda total, *i: kg.maximum(x[i], total),
                lambda total, *i: total + 1,
                lambda total, *i: total * (0.5 if "float" in self.dtype else 3) - x[i],
                lambda total, *i: kg.where(i[axis] % 5 == 3, x[i], total + x[i]),
            ]
        )
        return kg.scan(x.shape, step, start, axis, self.random.random() < 0.25, x.dtype, f"s{len(self.made)}")

    def top(self, x: kg.Tensor) -> kg.Tensor:
        """Rounding may swap the indices of computed floats, so only those of exact data are used."""
        size = x.shape[axis := self._axis(x)]
        count = self.choose([1, size, self.random.randint(1, size) if isinstance(size, int) else 1])
        values, indices = kg.top_k(x, count, axis, self.random.random() < 0.7)
        if "float" in self.dtype and x not in self.inputs:
            return values
        return self._stage(values.shape, lambda *i: values[i] + kg.cast(indices[i], x.dtype))


_SCAN_KINDS = ["rounded", *["bounded", "scan", "top"] * 5]
_KINDS = [name for name in vars(_Builder) if not name.startswith("_")] + ["product", "convolve", "stencil", "pool"]


def random_operator(generator: random.Random, sizes: Sequence[Any] = (), has_scans: bool = False) -> Operator:
    """Its first input has any of the run-time `sizes` among its dimensions."""
    builder, kinds = (_ScanBuilder(generator), _KINDS + _SCAN_KINDS) if has_scans else (_Builder(generator), _KINDS)
    while (
        first := builder._input([generator.choice(SIZES) for _ in range(generator.choice([1, 2, 2, 3]))])
    ).buffer.size > _MOST_ELEMENTS:
        builder.inputs.clear()
    if sizes:
        shape = [generator.choice([each, *sizes]) if at else sizes[0] for at, each in enumerate(first.shape)]
        builder.inputs.clear()
        first = builder._input(generator.sample(shape, len(shape)) if generator.random() < 0.3 else shape)
        if first.buffer.size > _MOST_ELEMENTS:
            return random_operator(generator, sizes, has_scans)
    count = generator.choice([1, 2, 2, 3, 3, 4, 5])
    while len(builder.made) < count:
        recent = 2 if generator.random() < 0.2 else 1
        source, inputs = generator.choice([first, *builder.made][-recent:]), len(builder.inputs)
        made = getattr(builder, generator.choice(kinds))(source)
        if made.buffer.size <= _MOST_ELEMENTS:
            builder.made.append(made)
        else:
            del builder.inputs[inputs:]
    outputs = dict.fromkeys([*(each for each in builder.made if generator.random() < 0.1), builder.made[-1]])
    return trace([*builder.inputs, *outputs], sizes)
