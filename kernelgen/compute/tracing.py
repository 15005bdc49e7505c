"""From the tensors that a user's function returns to an operator."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from kernelgen.compute.definition import TensorDefinition, given_name
from kernelgen.compute.operator import Argument, Formula, Operator, identifier, size_arguments, unused
from kernelgen.compute.prefixes import as_scan
from kernelgen.compute.tensor import MAX_ELEMENTS, Tensor, renamed, too_large
from kernelgen.compute.value import Value
from kernelgen.errors import DefinitionError
from kernelgen.expr.nodes import Buffer, Expr, Load, Size, Var, loads_in
from kernelgen.expr.simplify import kept_in_bounds, replace_loads, substitute

MAX_TENSORS = 256


def _sources(tensor: TensorDefinition) -> list[TensorDefinition]:
    by_buffer = {read.tensor.buffer: read.tensor for read in tensor.reads.values()}
    return [by_buffer[element.buffer] for element in loads_in(tensor.formula.body)] if tensor.formula else []


def _in_order(roots: Iterable[TensorDefinition]) -> list[TensorDefinition]:
    """Each after all that it reads, which is the order in which they were made."""
    found: set[TensorDefinition] = set()
    stack = list(roots)
    while stack:
        if (tensor := stack.pop()) not in found:
            found.add(tensor)
            stack += _sources(tensor)
    if len(found) > MAX_TENSORS:
        raise DefinitionError(f"it has {len(found)} tensors and reductions; the limit is {MAX_TENSORS}")
    return sorted(found, key=lambda tensor: tensor.buffer.name.rpartition("#")[2])


def _renamed(tensor: TensorDefinition, buffers: dict[Buffer, Buffer]) -> Formula:
    formula = tensor.formula
    assert formula is not None
    axes: dict[Var, Var] = {}
    for axis in (*formula.axes, *formula.reduce_axes):
        name = unused(identifier(given_name(axis.name), "i"), [var.name for var in axes.values()])
        axes[axis] = renamed(axis, name)
    body: Expr = substitute(formula.body, axes)
    body = replace_loads(body, lambda element: Load(buffers[element.buffer], element.indices, element.mask))
    # A reduction under a kg.where is now computed everywhere.
    body = kept_in_bounds(body) if tensor.is_implicit else body
    spatial, reduced = (tuple(axes[axis] for axis in part) for part in (formula.axes, formula.reduce_axes))
    return Formula(buffers[tensor.buffer], spatial, body, formula.reducer, reduced)


def too_large_to_store(formulas: Sequence[Formula], kept: Sequence[Buffer]) -> Buffer | None:
    """The scores of an attention may be of any size, since they are never stored."""
    if not (large := [each.buffer for each in formulas if each.buffer.size > MAX_ELEMENTS]):
        return None
    from kernelgen.compute.attention import attentions

    fused = {buffer for each in attentions(formulas, kept) for buffer in each.members}
    return next((buffer for buffer in large if buffer not in fused), None)


def trace(returned: Any, sizes: Sequence[Value] = ()) -> Operator:
    """`sizes` are all the run-time sizes that the tensors were made with."""
    operator = trace_part(returned, sizes)
    if stored := too_large_to_store(operator.formulas, [each.buffer for each in operator.arguments]):
        raise too_large(f"the tensor {stored.name!r}", stored.shape)
    return operator


def trace_part(returned: Any, sizes: Sequence[Value] = ()) -> Operator:
    """For a part of a model, of which it is not yet known what will be stored."""
    if not isinstance(returned, Sequence) or not returned or not all(isinstance(each, Tensor) for each in returned):
        raise DefinitionError(f"it must return a list of its tensors, inputs too, in call order, not {returned!r:.80}")
    given: Sequence[Tensor] = returned
    if twice := [tensor for at, tensor in enumerate(given) if tensor in given[:at]]:
        raise DefinitionError(f"it returns {twice[0]} twice")
    if not any(tensor.formula for tensor in given):
        raise DefinitionError("it returns only placeholders; return what kg.compute gives too")
    tensors = _in_order(given)
    if missing := [tensor for tensor in tensors if tensor.formula is None and tensor not in given]:
        raise DefinitionError(f"it reads {missing[0]}, a placeholder, but does not return it")
    own_sizes = tuple(each.node for each in sizes if isinstance(each.node, Size))
    buffers: dict[Buffer, Buffer] = {}
    for tensor in dict.fromkeys([*given, *(each for each in tensors if not each.is_implicit), *tensors]):
        is_kept = re.fullmatch(r"[A-Za-z_]\w{0,99}", tensor.name, re.ASCII)  # a reference gets it as a keyword
        taken = [*(buffer.name for buffer in buffers.values()), *size_arguments(own_sizes)]
        name = unused(tensor.name if is_kept else identifier(tensor.name, "t"), taken)
        buffers[tensor.buffer] = tensor.buffer._replace(name=name)
    formulas: list[Formula] = []
    for tensor in (each for each in tensors if each.formula):
        taken = [*(its.name for its in buffers.values()), *(its.buffer.name for its in formulas)]
        formulas += as_scan(_renamed(tensor, buffers), taken)
    return Operator(
        tuple(
            Argument(buffers[each.buffer], each.dtype, each.formula is not None, each.range, each.values)
            for each in given
        ),
        tuple(formulas),
        own_sizes,
    )
