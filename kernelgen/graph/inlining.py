"""Removes tensors that need not be stored: those that only move data, and the links of elementwise chains."""

from collections.abc import Callable

from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import is_aligned
from kernelgen.expr.lengths import Polynomial, expanded, product
from kernelgen.expr.nodes import Buffer, Expr, Load, Op, walk, weighted
from kernelgen.expr.simplify import substitute
from kernelgen.graph.flow import Flow, element, offset_of, with_loads

LARGEST_BODY = 300  # nodes


def inlined(reader: Formula, producer: Formula) -> Formula:
    def change(read: Load) -> Expr:
        if read.buffer != producer.buffer:
            return read
        return substitute(producer.body, dict(zip(producer.axes, read.indices, strict=True)))

    return with_loads(reader, change)


def _inline(flow: Flow, backwards: bool, suits: Callable[[Formula, list[Formula]], bool]) -> None:
    formulas, readers, pinned = {each.buffer: each for each in flow.formulas}, flow.readers(), flow.pinned
    for buffer in reversed(list(formulas)) if backwards else list(formulas):
        producer, its = formulas[buffer], [formulas[each] for each in readers[buffer]]
        if producer.reducer or buffer in pinned or not suits(producer, its):
            continue
        for reader in its:
            formulas[reader.buffer] = inlined(reader, producer)
            flow.origins[reader.buffer] += flow.origins[buffer]
        for source in producer.body.buffers:
            readers[source] = readers[source] - {buffer} | readers[buffer]
        del formulas[buffer]
    flow.formulas = list(formulas.values())


def _size(*bodies: Expr) -> int:
    return sum(1 for _ in walk(*bodies))


def _divisions(body: Expr) -> int:
    return sum(isinstance(node, Op) and node.name in ("floordiv", "mod") for node in walk(body))


def _is_movement(formula: Formula) -> bool:
    return isinstance(formula.body, Load) and not any(index.buffers for index in formula.body.indices)


def inline_movements(flow: Flow) -> None:
    """Reshapes, transposes and slices become their readers' indices, unless a reader would then have to divide."""

    def suits(producer: Formula, readers: list[Formula]) -> bool:
        def is_fit(reader: Formula) -> bool:
            body = inlined(reader, producer).body
            if _is_movement(reader) and not reader.reducer:
                return _size(body) <= LARGEST_BODY
            return _divisions(body) <= _divisions(reader.body)

        return _is_movement(producer) and all(map(is_fit, readers))

    _inline(flow, False, suits)


def merge_elementwise(flow: Flow) -> None:
    """From the end, so that both arms of a diamond have become one reader by the time that its tip is reached."""

    def suits(producer: Formula, readers: list[Formula]) -> bool:
        if len(readers) != 1 or readers[0].reducer or not is_aligned(readers[0], producer):
            return False
        return _size(producer.body, readers[0].body) <= LARGEST_BODY

    _inline(flow, True, suits)


def _placement(read: Load) -> tuple[Polynomial, Polynomial]:
    """Its offset and its buffer's size, at any run-time sizes."""
    shape = read.buffer.actual_shape
    offset = weighted((product(at, *shape[axis + 1 :]), 1) for axis, at in enumerate(read.indices))
    return expanded(offset), expanded(product(*shape))


def reshaped_from(formula: Formula) -> Buffer | None:
    """What it copies, if it leaves every element in its place."""
    read = formula.body
    if not isinstance(read, Load) or formula.reducer:
        return None
    written = element(formula.buffer, formula.axes)
    if read.buffer.lengths or written.buffer.lengths:
        return read.buffer if _placement(read) == _placement(written) else None
    return read.buffer if read.buffer.size == written.buffer.size and offset_of(read) is offset_of(written) else None


def share_memory(flow: Flow) -> None:
    """Such a copy becomes a view."""
    kept = []
    for formula in flow.formulas:
        source = reshaped_from(formula)
        if source and source not in flow.constants and not (flow.fault and formula.buffer == flow.fault.after):
            flow.views[formula.buffer] = source
        else:
            kept.append(formula)
    flow.formulas = kept
