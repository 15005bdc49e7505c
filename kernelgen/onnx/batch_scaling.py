"""How a model's shapes, and the constants that are folded from them, follow the size of its batch.

Each such number must be `a * batch + b`, which the operator that makes it shows. A few sizes then give the graph at any
other. In that graph, a tensor that grows with the batch is never a constant, so that its formula can be examined.
"""

from collections.abc import Callable, Sequence

import numpy as np

from kernelgen.graph.nodes import Graph, ModelError, Node, Type
from kernelgen.onnx.calls import Array
from kernelgen.onnx.definitions import Custom, custom_for, rule_for
from kernelgen.onnx.inference import Inference
from kernelgen.onnx.operators import elementwise
from kernelgen.onnx.ordering import needed
from kernelgen.onnx.shape_arithmetic import MOVES
from kernelgen.onnx.support import OF_SHAPES, values_read

# Linear in their first input, or for Concat in all.
_MOVES = [*MOVES, "ReduceSum", "CumSum"]
_ORDERS = "Equal Less LessOrEqual Greater GreaterOrEqual Min Max Abs Relu Sign".split()
_WIDE = ("int32", "int64", "uint32", "uint64", "float32", "float64")
_NO_END = 10**9  # exporters write this or more for a slice that runs to the end


def _difference(a: Array, b: Array) -> Array:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, a - b)


def _stays_linear(op: str, values: Sequence[Array], slopes: Sequence[Array], result: str) -> Array:
    """Where an elementwise operator's result is linear from a batch of 2 on, at which its inputs have these values."""
    a, b, da, db = values[0], values[-1], slopes[0], slopes[-1]
    is_whole, is_real = (a % 1 == 0) & (da % 1 == 0), result.startswith("float")
    match op:
        case "Add" | "Sub" | "Neg" | "Sum":
            return np.array(True)
        case "Where":
            return np.asarray(da == 0)
        case "Mul":
            return np.asarray((da == 0) | (db == 0))
        case "Div":
            is_exact = (db == 0) & (is_real | ((a % b == 0) & (da % b == 0)))
            return np.asarray(is_exact | ((a * db == b * da) & (b * db > 0)))
        case "Cast" | "CastLike" if result != "bool":
            return np.asarray((is_whole | is_real) & (result in _WIDE))
        case "Floor" | "Ceil" | "Round":
            return np.asarray(is_whole)
        case _ if op in (*_ORDERS, "Cast", "CastLike") and len(values) <= 2:
            gap, drift = (a - b, da - db) if values[1:] else (a, da)
            return np.asarray((drift == 0) | (gap * drift > 0))
    return np.array(False)


class Scaling:
    """How a model's shapes follow its batch size. `unfolded` gives a size's graph with folded nodes and each `If`."""

    def __init__(self, unfolded: Callable[[int], Graph], custom: Custom) -> None:
        self._one, self._two, self._three = map(unfolded, (1, 2, 3))
        self._custom, self._nodes = custom, list[Node]()
        self._computed = set(self._one.inputs)  # and all else that is no constant here
        self._slopes: dict[str, Array] = {}  # of the constants that vary; NaN where one is not known to be linear
        self._causes: dict[str, Node] = {}  # of those NaNs
        for name in self._one.inputs:
            self._grows(name, f"the input {name!r}")
        with np.errstate(all="ignore"):
            for node in self._one.nodes:
                self._add(node)
        self._require_linear(self._one.outputs)

    def graph(self, batch: int) -> Graph:
        nodes, inputs, outputs = needed(self._nodes, self._one.outputs), self._one.inputs, self._one.outputs
        used = [*inputs, *(name for node in nodes for name in (*node.inputs, *node.outputs) if name), *outputs]
        constants = {name: self._constant(name, batch) for name in used if name not in self._computed}
        return Graph(inputs, outputs, tuple(nodes), {name: self._type(name, batch) for name in used}, constants)

    def _type(self, name: str, batch: int) -> Type:
        two, three = self._two.types[name], self._three.types[name]
        shape = tuple(a + (batch - 2) * (b - a) for a, b in zip(two.shape, three.shape, strict=True))
        return self._one.types[name] if batch == 1 else two._replace(shape=shape)

    def _constant(self, name: str, batch: int) -> Array:
        """One that does not vary is the same object at every size."""
        values = self._two.constants[name]
        if name not in self._slopes:
            return values
        return np.asarray(values + ((batch - 2) * np.nan_to_num(self._slopes[name])).astype(values.dtype))

    def _grows(self, name: str, subject: str) -> bool:
        one, two, three = (graph.types[name].shape for graph in (self._one, self._two, self._three))
        changes = [(a, b) for a, b in zip(two, three, strict=False) if a != b]
        alone = [2 * a - b for a, b in zip(two, three, strict=False)]
        # A Squeeze may take the axis of a single sample too.
        is_alike = len(two) == len(three) and [n for n in alone if n != 1] == [n for n in one if n != 1]
        if not is_alike or changes[1:] or any(3 * a != 2 * b for a, b in changes):
            raise ModelError(f"{subject} has the shape {one} for one sample, {two} for 2 and {three} for 3")
        return bool(changes)

    def _require_linear(self, names: Sequence[str]) -> None:
        if cause := next(filter(None, map(self._causes.get, names)), None):
            raise ModelError(f"the result of {cause} depends on the number of samples")

    def _add(self, node: Node) -> None:
        is_standard = not custom_for(node, self._custom)
        if is_standard and node.op == "If":
            self._require_linear(node.inputs[:1])
            return
        outputs, read = [name for name in node.outputs if name], values_read(node) if is_standard else node.inputs
        grown = [self._grows(name, f"the result of {node}") for name in outputs]
        is_folded = all(name in graph.constants for name in outputs for graph in (self._one, self._two, self._three))
        if any(grown) or not is_folded or not self._computed.isdisjoint(read):
            self._require_linear(read)
            self._computed.update(outputs)
            self._nodes.append(self._defined(node) if is_standard else node)
        elif node.op in OF_SHAPES or not self._slopes.keys().isdisjoint(read):
            for name, is_linear in zip(outputs, self._linear_parts(node, read, outputs), strict=True):
                one, two, three = (graph.constants[name] for graph in (self._one, self._two, self._three))
                slopes = _difference(three, two)
                slopes = np.where(is_linear & (_difference(two, one.reshape(two.shape)) == slopes), slopes, np.nan)
                if slopes.any():
                    self._slopes[name] = slopes
                if np.isnan(slopes).any():
                    self._causes[name] = next(filter(None, map(self._causes.get, read)), node)

    def _defined(self, node: Node) -> Node:
        if rule_for(node) is None:
            raise ModelError(f"{node} is folded for the whole batch at once")
        if node.op == "Slice":
            self._require_uncut(node)
        return node

    def _require_uncut(self, node: Node) -> None:
        """A bound past the end of a small batch is within a larger one."""

        def given(position: int, attribute: str) -> list[int]:
            name = "".join(node.inputs[position : position + 1])
            return self._one.constants[name].ravel().tolist() if name else list(node.attributes.get(attribute, ()))

        two, three = (graph.types[node.inputs[0]].shape for graph in (self._two, self._three))
        starts, ends = given(1, "starts"), given(2, "ends")
        for axis, *bounds in zip(given(3, "axes") or range(len(starts)), starts, ends, strict=True):
            if (size := three[axis] - two[axis]) and any(size < abs(bound) < _NO_END for bound in bounds):
                raise ModelError(f"{node} cuts the batch at a fixed place")

    def _linear_parts(self, node: Node, read: Sequence[str], outputs: Sequence[str]) -> list[Array]:
        """For each output, the elements that the operator keeps linear in the batch."""
        values = [self._two.constants[name] for name in read]
        slopes = [self._slopes.get(name, np.zeros(each.shape)) for name, each in zip(read, values, strict=True)]
        count = len(read) if node.op == "Concat" else 1
        if node.op in _MOVES and not any(each.any() for each in slopes[count:]):
            marks = {name: np.isnan(its).astype(np.int64) for name, its in zip(read[:count], slopes, strict=False)}
            moved = Inference({}, dict(zip(read, values, strict=True)) | marks, {}, set(), {}).graph([node], outputs)
            return [np.asarray(moved.constants[name] == 0) for name in outputs]
        if node.op in elementwise.RULES:
            real, dtype = [each.astype(np.float64) for each in values], self._two.types[outputs[0]].dtype
            drift = sum(map(np.abs, slopes))
            return [(drift == 0) | (~np.isnan(drift) & _stays_linear(node.op, real, slopes, dtype))] * len(outputs)
        is_product = (
            node.op == "ReduceProd" and sum(map(np.count_nonzero, slopes)) == 1 and not np.isnan(slopes[0]).any()
        )
        return [np.array(node.op in OF_SHAPES or is_product)] * len(outputs)
