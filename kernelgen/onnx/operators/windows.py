"""Convolutions and pools."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import kernelgen as kg
from kernelgen.compute.value import Value, working_type
from kernelgen.expr.dtypes import identity_of
from kernelgen.graph.dims import choice, larger, most, require
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import Operand, flat_index, mapped, over, padded, reduced, reshaped, unsqueezed
from kernelgen.onnx.operators.numerics import is_nan
from kernelgen.onnx.operators.shapes import joined

_PADDINGS = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


class _Window(NamedTuple):
    """Along one spatial axis."""

    size: int  # of the input
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int = 0  # the size of the output

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def with_padding(self, total: int, auto_pad: str) -> "_Window":
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)


def _per_axis(call: NodeCall, name: str, count: int, least: int) -> list[int]:
    values = list(call.attribute(name) or [least] * count)
    if len(values) != count or min(values) < least:
        raise ModelError(f"`{name}` must be {count} numbers of at least {least}, not {values}")
    return values


def _stated(call: NodeCall, taps: Sequence[int]) -> list[_Window]:
    sizes = call[0].shape[2:]
    if not sizes or len(taps) != len(sizes) or min(taps) < 1:
        raise ModelError(f"a window of {list(taps)} does not suit an input of the shape {list(call[0].shape)}")
    if list(call.attribute("kernel_shape") or taps) != list(taps):
        raise ModelError(f"`kernel_shape` is {list(call.attribute('kernel_shape'))}, but the filter is {list(taps)}")
    count = len(sizes)
    pads = [0] * 2 * count if call.attribute("auto_pad") == "VALID" else _per_axis(call, "pads", 2 * count, 0)
    strides, dilations = _per_axis(call, "strides", count, 1), _per_axis(call, "dilations", count, 1)
    return list(map(_Window, sizes, taps, strides, dilations, pads[:count], pads[count:]))


def _windows(call: NodeCall, taps: Sequence[int]) -> list[_Window]:
    found, auto_pad = [], call.attribute("auto_pad", "NOTSET")
    for window in _stated(call, taps):
        if auto_pad.startswith("SAME"):
            last = (window.size - 1) // window.stride * window.stride
            window = window.with_padding(larger(0, last + window.span - window.size), auto_pad)
        room = window.before + window.size + window.after - window.span
        steps = room // window.stride + 1
        # Rounding up adds a step, unless that would start in the padding.
        if call.attribute("ceil_mode") and auto_pad == "NOTSET":
            steps = -(-room // window.stride) + 1
            steps -= choice((steps - 1) * window.stride >= window.before + window.size, 1, 0)
        if not require(steps > 0):
            raise ModelError(f"a window of {list(taps)} does not fit an input of the shape {list(call[0].shape)}")
        found.append(window._replace(steps=steps))
    return found


def _surrounded(x: Operand, windows: Sequence[_Window], value: float) -> Operand:
    pads = [(w.before, larger(w.after, (w.steps - 1) * w.stride + w.span - w.size - w.before)) for w in windows]
    return padded(x, pads, value).stored("padded") if any(map(any, pads)) else x


def _under(windows: Sequence[_Window], at: Sequence[Any], taps: Sequence[Any]) -> list[Any]:
    return [step * w.stride + tap * w.dilation for w, step, tap in zip(windows, at, taps, strict=True)]


def _groups(call: NodeCall, channels: int, filters: int) -> int:
    groups: int = call.attribute("group", 1)
    if groups < 1 or call[0].shape[1] != channels or filters % groups:
        raise ModelError(
            f"a filter of the shape {list(call[1].shape)}, with a `group` of {groups}, "
            f"does not suit an input of the shape {list(call[0].shape)}"
        )
    return groups


def _biased(call: NodeCall, y: Operand) -> Operand:
    if (bias := call.optional(2)) is None:
        return y.cast(call[0].dtype)
    if bias.shape != y.shape[1:2]:
        raise ModelError(f"its bias has the shape {list(bias.shape)}, but there are {y.shape[1]} filters")
    return Operand(y.shape, call[0].dtype, lambda n, f, *at: y[(n, f, *at)] + bias.wide()[f])


def _conv(call: NodeCall) -> Operand:
    windows, kernel = _windows(call, call[1].shape[2:]), call[1]
    batch, (filters, depth, *taps) = call[0].shape[0], kernel.shape
    groups = _groups(call, depth * call.attribute("group", 1), filters)
    x, steps, wide = _surrounded(call[0], windows, 0), [w.steps for w in windows], working_type(kernel.dtype)

    def total(n: Any, first: Any, f: Any, at: Sequence[Any]) -> Any:
        def product(c: Any, *tap: Any) -> Value:
            return x[(n, first + c, *_under(windows, at, tap))] * kernel[(f, c, *tap)]

        if groups > 1 and depth == 1:
            return over("add", taps, lambda *tap: product(0, *tap), wide, "rst")
        return over("add", [depth, *taps], product, wide, "crst")

    shape, each = (batch, filters, *steps), filters // groups
    if groups > 1 and (depth, each) != (1, 1):
        y = Operand((batch, groups, each, *steps), wide, lambda n, g, f, *at: total(n, g * depth, g * each + f, at))
        return _biased(call, reshaped(y.stored("conv"), shape))
    y = Operand(shape, wide, lambda n, f, *at: total(n, f if groups > 1 else 0, f, at))
    return _biased(call, y if call.optional(2) is None and wide == kernel.dtype else y.stored("conv"))


def _transposed_windows(call: NodeCall) -> list[_Window]:
    stated, auto_pad = _stated(call, call[1].shape[2:]), call.attribute("auto_pad", "NOTSET")
    wanted = list(call.attribute("output_shape", ()))[-len(stated) :]
    if len(wanted) not in (0, len(stated)):
        raise ModelError(f"`output_shape` must have {len(stated)} numbers, not {wanted}")
    found = []
    for axis, (window, extra) in enumerate(zip(stated, _per_axis(call, "output_padding", len(stated), 0), strict=True)):
        whole = (window.size - 1) * window.stride + window.span + extra
        steps = whole - window.before - window.after
        if wanted or auto_pad.startswith("SAME"):
            steps = wanted[axis] if wanted else window.size * window.stride
            window = window.with_padding(larger(0, whole - steps), auto_pad)
        if not require(steps > 0):
            raise ModelError(f"its padding leaves nothing of an input of the shape {list(call[0].shape)}")
        found.append(window._replace(steps=steps))
    return found


class _Phases(NamedTuple):
    """Remainders of the output's position by the stride that meet the filter at the same offsets into the input."""

    phases: range
    taps: Sequence[int]  # those offsets, which are evenly spaced

    def tap(self, number: Any) -> Any:
        return self.taps[0] + number * (self.taps[1] - self.taps[0] if self.taps[1:] else 1)


def _phases(w: _Window) -> Iterator[_Phases]:
    def taps(phase: int) -> list[int]:
        last = (w.span - 1) // w.stride
        places = range(phase, w.span, w.stride)
        return sorted(last - place // w.stride for place in places if place % w.dilation == 0)

    for its, alike in itertools.groupby(range(w.stride), taps):
        phases = list(alike)
        yield _Phases(range(phases[0], phases[-1] + 1), its)


def _conv_transpose(call: NodeCall) -> Operand:
    """One plain convolution for each remainder of the output's position by the stride.

    No zeros are inserted into the data, which would be slow, nor into the filter, where they would spread a NaN.
    """
    windows, kernel = _transposed_windows(call), call[1]
    (channels, each), count, wide = kernel.shape[:2], len(windows), working_type(kernel.dtype)
    groups = _groups(call, channels, channels)
    batch, depth = call[0].shape[0], channels // groups
    taps = [-(-w.span // w.stride) for w in windows]
    rows = [(w.before + w.steps - 1) // w.stride + 1 for w in windows]
    pads = [(tap - 1, larger(0, row - w.size)) for w, tap, row in zip(windows, taps, rows, strict=True)]
    x = padded(call[0], pads, 0).stored("padded") if any(map(any, pads)) else call[0]

    def part(chosen: Sequence[_Phases]) -> Operand:
        if len(chosen) < count:
            return joined([part([*chosen, its]) for its in _phases(windows[len(chosen)])], 3 + len(chosen))
        sizes, lengths = [len(its.phases) for its in chosen], [len(its.taps) for its in chosen]

        def weight(c: Any, f: Any, *at: Any) -> Value:
            places = (
                (its.phases.start + phase + (last - 1 - its.tap(tap)) * w.stride) // w.dilation
                for its, phase, tap, last, w in zip(chosen, at[:count], at[count:], taps, windows, strict=True)
            )
            return kernel[(c, f, *places)]

        phased = Operand((channels, each, *sizes, *lengths), kernel.dtype, weight).stored("phased")

        def total(n: Any, g: Any, f: Any, *at: Any) -> Any:
            def product(c: Any, *tap: Any) -> Value:
                source = (row + its.tap(own) for row, its, own in zip(at[count:], chosen, tap, strict=True))
                return x[(n, g * depth + c, *source)] * phased[(g * depth + c, f, *at[:count], *tap)]

            return over("add", [depth, *lengths], product, wide, "crst")

        y = Operand((batch, groups, each, *sizes, *rows), wide, total)
        return y.stored("conv") if all(lengths) else y

    y = part([])

    def interleaved(n: Any, f: Any, *at: Any) -> Value:
        places = [(step + w.before, w.stride) for step, w in zip(at, windows, strict=True)]
        return y[(n, f // each, f % each, *(a % b for a, b in places), *(a // b for a, b in places))]

    return _biased(call, Operand((batch, groups * each, *(w.steps for w in windows)), wide, interleaved))


def _pooled(reducer: str, x: Operand, windows: Sequence[_Window]) -> Operand:
    # Under `ceil_mode` a window may be far longer than the input, and its last taps then never meet any of it.
    windows = [w._replace(taps=min(w.taps, -(-most(w.before + w.size) // w.dilation))) for w in windows]
    source, taps = _surrounded(x, windows, identity_of(reducer, x.dtype)), [w.taps for w in windows]

    def element(n: Any, c: Any, *at: Any) -> Any:
        return over(reducer, taps, lambda *tap: source[(n, c, *_under(windows, at, tap))], x.dtype, "rst")

    return Operand((*x.shape[:2], *(w.steps for w in windows)), x.dtype, element)


def _max_pool(call: NodeCall) -> list[Operand]:
    x, windows = call[0], _windows(call, call.attribute("kernel_shape"))
    y = _pooled("max", x, windows)
    if not call.wants(1):
        return [y]
    top, sizes, area = y.stored("top"), x.shape[2:], math.prod(x.shape[2:])

    def first(n: Any, c: Any, *at: Any) -> Any:
        def candidate(*tap: Any) -> Value:
            place = [index - w.before for index, w in zip(_under(windows, at, tap), windows, strict=True)]
            inside = kg.all((index >= 0) & (index < size) for index, size in zip(place, sizes, strict=True))
            value = x[(n, c, *place)]
            is_top = (value == top[(n, c, *at)]) | is_nan(value)
            return kg.where(inside, kg.where(is_top, flat_index(place, sizes), area), area)

        found = kg.cast(over("min", [w.taps for w in windows], candidate, "int32", "rst"), "int64")
        if call.attribute("storage_order"):
            place = [found // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]
            found = flat_index(place[::-1], sizes[::-1])
        return found + (n * x.shape[1] + c) * area

    return [top, Operand(y.shape, "int64", first)]


def _average_pool(call: NodeCall) -> Operand:
    windows = _windows(call, call.attribute("kernel_shape"))
    total = _pooled("add", call[0].wide(), windows)

    def counted(w: _Window, step: Any) -> Any:
        low, high = w.before, w.before + w.size
        if call.attribute("count_include_pad"):
            if call.attribute("pads") is None:
                return w.taps  # then ONNX's tests also count what `ceil_mode` adds
            low, high = 0, high + w.after
        first = kg.maximum(0, -((step * w.stride - low) // w.dilation))
        return kg.minimum(w.taps, (high - 1 - step * w.stride) // w.dilation + 1) - first

    def element(*at: Any) -> Value:
        return total[at] / kg.maximum(1, math.prod(map(counted, windows, at[2:])))

    return Operand(total.shape, call[0].dtype, element)


def _global_pool(call: NodeCall) -> Operand:
    x, axes = call[0], range(2, call[0].rank)
    if call.node.op == "GlobalMaxPool":
        return unsqueezed(reduced("max", x, axes), axes)
    return unsqueezed(mapped(lambda total: total / math.prod(x.shape[2:]), reduced("add", x, axes)), axes)


RULES: Mapping[str, Rule] = {
    "Conv": Rule(_conv, choices=_PADDINGS),
    "ConvTranspose": Rule(_conv_transpose, choices=_PADDINGS),
    "MaxPool": Rule(_max_pool, choices=_PADDINGS),
    "AveragePool": Rule(_average_pool, choices=_PADDINGS),
    "GlobalMaxPool": Rule(_global_pool),
    "GlobalAveragePool": Rule(_global_pool),
}
