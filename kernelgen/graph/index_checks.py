"""Formulas that find an index from data that is out of range.

They leave a fault's number in one word of memory, which keeps it from run to run until the host clears it. So a GPU
needs no wait to check, and work that a CUDA graph replays is checked too.
"""

from kernelgen.compute.operator import Formula
from kernelgen.compute.tensor import renamed
from kernelgen.expr.conditions import all_of, equal
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Buffer, Expr, Var, const, load
from kernelgen.expr.simplify import cast, make, select
from kernelgen.graph.dims import node_of
from kernelgen.graph.flow import Fault, Flow, axes_of, element
from kernelgen.graph.nodes import Node

_ONE = (Var("i", 1),)


def _message(node: Node, sizes: tuple[int, ...]) -> str:
    return f"{node} was given an index that is out of range: {', '.join(f'{-size} to {size - 1}' for size in sizes)}"


def _is_inside(indices: Buffer, axes: tuple[Var, ...], sizes: tuple[int, ...]) -> Expr:
    index, size = cast(element(indices, axes), "int64"), cast(node_of(sizes[-1]), "int64")
    for column, its in enumerate(sizes[:-1]):
        size = select(equal(axes[-1], column), cast(node_of(its), "int64"), size)
    return all_of([make("lt", index, size), make("le", make("neg", size), index)])


def add_index_checks(flow: Flow) -> None:
    graph = flow.graph
    checked = [
        (at, node, *its)
        for at, node in enumerate(graph.nodes)
        for its in graph.indexed.get(node.outputs[0], {}).items()
    ]
    if not checked:
        return

    def add(body: Expr, origins: list[int], over: tuple[Var, ...] = ()) -> Buffer:
        flow.origins[buffer := flow.buffer("fault", "int32", [1])] = origins
        flow.formulas.append(Formula(buffer, _ONE, body, "max" if over else None, over))
        return buffer

    found = before = flow.buffer("fault", "int32", [1])
    messages: list[str] = []
    for at, node, name, sizes in reversed(checked):  # the greatest number wins, and the first node is the cause
        indices = flow.value(name)
        flow.ranges[indices] = (0, max(1, min(NO_FACTS.bounds(node_of(size)).low for size in sizes)) - 1)
        messages.append(_message(node, sizes))
        axes = tuple(renamed(axis, f"k{axis.name}") for axis in axes_of(indices))
        number = select(_is_inside(indices, axes, sizes), const(0, "int32"), const(len(messages), "int32"))
        own = add(number, [at], tuple(axis for axis in axes if axis.extent > 1))
        found = add(make("max", load(found, [0]), load(own, [0])), [at])
    flow.fault = Fault(before, found, add(load(found, [0]), []), tuple(messages))
