"""Finds all that a model uses and the compiler lacks, before any shape is known."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx

from kernelgen.graph.nodes import ModelError, Node
from kernelgen.onnx.calls import Array
from kernelgen.onnx.definitions import Custom, custom_for, rule_for
from kernelgen.onnx.parsing import Branch
from kernelgen.onnx.weights import DTYPES, dtype_name

OF_SHAPES = ("Shape", "Size")  # constant whatever their input is
_RANDOM = ("Bernoulli", "Dropout", "Multinomial")
_NAMES_SHOWN = 20


def values_read(node: Node) -> Sequence[str]:
    """The inputs of a standard operator of which more matters than the type."""
    count = 0 if node.op in OF_SHAPES else 1 if node.op in ("CastLike", "If") else None
    return [name for name in node.inputs[:count] if name]


def has_reference(node: Node) -> bool:
    """Whether ONNX's own implementation may fold it. A loop might never end."""
    is_plain = not any(isinstance(value, Branch) for value in node.attributes.values())
    is_random = node.op in _RANDOM or node.op.startswith("Random")
    return not node.domain and onnx.defs.has(node.op) and is_plain and not is_random


def lacks(node: Node, constants: Mapping[str, Array], known: Collection[str]) -> Iterator[str]:
    """Why the node has no definition, if it has none. `known` are the tensors that are or will be constant."""
    if (rule := rule_for(node)) is None:
        is_choice = (node.domain, node.op) == ("", "If")
        yield "If whose condition is not constant" if is_choice else f"{node.domain}{'.' * bool(node.domain)}{node.op}"
        return
    for key, allowed in rule.choices.items():
        if key in node.attributes and (value := node.attributes[key]) not in allowed:
            yield (
                f"{node.op} to {dtype_name(value)}"
                if key in ("to", "output_dtype")
                else f"{node.op} with {key} = {value!r}"
            )
    for key, value in node.attributes.items() if rule.attributes is not None else ():
        if not isinstance(value, (rule.attributes or {}).get(key, ())):
            yield f"{node.op} with {key} = {value!r:.40}"
    if rule.outputs is not None and any(node.outputs[rule.outputs :]):
        yield f"{node.op} with {len(node.outputs)} outputs"
    for position, name in enumerate(node.inputs):
        if name and rule.inputs is not None and position not in rule.inputs:
            yield f"{node.op} with its input {position}"
        if name and position in rule.constant and name not in known:
            yield f"{node.op} whose input `{onnx.defs.get_schema(node.op).inputs[position].name}` is not constant"
        if name in constants and constants[name].dtype.name not in DTYPES.values():
            yield f"{node.op} of {constants[name].dtype.name.replace('object', 'string')}"


def refusal(problems: Mapping[str, Sequence[str]]) -> ModelError:
    """`problems` has the names of the nodes, inputs or outputs with each."""
    lines = ["it uses what is not supported:"]
    for problem, names in problems.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        lines.append(f"  {problem}: {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}")
    if not all(problem.startswith(("an input", "an output")) for problem in problems):
        lines.append("you can define an operator yourself, in a Python file that --custom names")
    return ModelError("\n".join(lines))


def unsupported(nodes: Sequence[Node], constants: Mapping[str, Array], custom: Custom) -> dict[str, list[str]]:
    """Of nodes that are in order. What will be folded needs no definition."""
    known, problems = set(constants), dict[str, list[str]]()
    for node in nodes:
        if custom_for(node, custom):
            continue
        is_foldable = has_reference(node) or rule_for(node) or (node.domain, node.op) == ("", "If")
        if is_foldable and known.issuperset(values_read(node)):
            known.update(node.outputs)
            continue
        for problem in dict.fromkeys(lacks(node, constants, known)):
            problems.setdefault(problem, []).append(node.name)
    return problems
