"""An ONNX file, read and checked. It gives a graph for any sizes of its symbolic dimensions."""

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

import kernelgen as kg
from kernelgen.expr.nodes import Expr
from kernelgen.graph.dims import assuming, is_fixed
from kernelgen.graph.domain import Domain
from kernelgen.graph.nodes import Graph, ModelError, Node, Type
from kernelgen.onnx.batch_scaling import Scaling
from kernelgen.onnx.definitions import Custom, Definition, custom_for, custom_results, standard_results
from kernelgen.onnx.inference import Inference, Memo
from kernelgen.onnx.operands import checked_shape
from kernelgen.onnx.ordering import in_order, needed
from kernelgen.onnx.parsing import Parser
from kernelgen.onnx.support import refusal, unsupported
from kernelgen.onnx.weights import DTYPES, dtype_name, text

__all__ = ["Definition", "Model"]

MAX_BYTES = 2**31 - 1  # protobuf's limit


def _load(path: Path) -> onnx.ModelProto:
    try:
        if not path.is_file():
            raise ModelError("it is a folder; name the .onnx file in it" if path.is_dir() else "there is no such file")
        if not 0 < (size := path.stat().st_size) <= MAX_BYTES:
            raise ModelError(
                "the file is over 2 GiB; save its weights as external data" if size else "the file is empty"
            )
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"the file cannot be read: {error.strerror}") from error
    if data.startswith(b"version https://git-lfs"):
        raise ModelError("the file is a Git LFS pointer, not an ONNX model; run `git lfs pull`")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise ModelError("the file is truncated, or is not an ONNX model") from error
    if not model.HasField("graph") or not model.opset_import:
        raise ModelError("the file is truncated, or is not an ONNX model: it lacks a graph or an opset")
    if not model.graph.output:
        raise ModelError("the graph has no outputs")
    return model


def _declared_shape(value: onnx.ValueInfoProto) -> list[int | str] | None:
    """A dimension that has neither a size nor a name is ""."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else text(each.dim_param).strip("?")
        for each in value.type.tensor_type.shape.dim
    ]


def _input_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...]:
    name = text(value.name)
    if (shape := _declared_shape(value)) is None:
        raise ModelError(f"the input {name!r} has no shape; the model must state at least its rank")
    return tuple(size if size != "" else f"{name}_{axis}" if axis else "batch" for axis, size in enumerate(shape))


def _type_problem(value: onnx.ValueInfoProto, is_input: bool) -> str | None:
    kind, code = value.type.WhichOneof("value"), value.type.tensor_type.elem_type
    if kind not in ("tensor_type", None):
        return f"that is a {kind.removesuffix('_type').replace('_', ' ')}"
    if code not in DTYPES and (code or is_input):
        return f"of {dtype_name(code)}" if code else "without a dtype"
    return None


def _is_choice(node: Node, condition: str | None) -> bool:
    return (node.domain, node.op) == ("", "If") and node.inputs[0] == condition


def _switch(nodes: Sequence[Node], inputs: Sequence[onnx.ValueInfoProto]) -> str | None:
    flags = (each for each in inputs if each.type.tensor_type.elem_type == onnx.TensorProto.BOOL)
    names = (text(each.name) for each in flags if _declared_shape(each) in ([], [1]))
    return next((name for name in names if any(_is_choice(node, name) for node in nodes)), None)


class Model:
    """A checked ONNX model. `custom` overrides definitions by domain and operator; the domain "" matches any."""

    def __init__(self, path: str | os.PathLike[str], custom: Custom = MappingProxyType({})) -> None:
        model = _load(Path(path))
        self._custom, self._memo = dict(custom), Memo()
        parser, graph = Parser(model, Path(path), self._custom), model.graph
        initialized = {text(each.name) for each in graph.initializer}
        inputs = [each for each in graph.input if text(each.name) not in initialized]
        given = set(parser.constants)
        for name in (text(each.name) for each in inputs):
            if name in given or not name:
                raise ModelError(f"the input {name!r} is produced twice" if name else "an input has no name")
            given.add(name)
        self._outputs = [
            (text(each.name), _declared_shape(each), DTYPES.get(each.type.tensor_type.elem_type))
            for each in graph.output
        ]
        names = [name for name, _, _ in self._outputs]
        self._nodes, self._constants = needed(in_order(parser.nodes, given, names), names), parser.constants
        self._scalars = {text(each.name) for each in (*graph.value_info, *graph.output) if _declared_shape(each) == []}
        self.switch = _switch(self._nodes, inputs)  # the input from which an `If` takes its branch
        self.unread: frozenset[str] = frozenset()  # the inputs that only the other branch reads
        known = self._constants | ({self.switch: np.array(True)} if self.switch else {})
        problems = unsupported(self._nodes, known, self._custom)
        for role, values in (("input", inputs), ("output", graph.output)):
            for value in values:
                if problem := _type_problem(value, role == "input"):
                    problems.setdefault(f"an {role} {problem}", []).append(text(value.name))
        if problems:
            raise refusal(problems)
        self.inputs: Mapping[str, tuple[tuple[int | str, ...], str]] = {
            text(each.name): (_input_shape(each), DTYPES[each.type.tensor_type.elem_type]) for each in inputs
        }

    def taking(self, branch: bool) -> "Model":
        """With that as the value of `switch`, which stays an input."""
        assert self.switch is not None
        twin, name, outputs = copy.copy(self), f"{self.switch} = {branch}", [name for name, _, _ in self._outputs]
        twin.switch, twin._nodes, read = None, [], set(outputs)
        twin._constants = self._constants | {name: np.full(tuple(map(int, self.inputs[self.switch][0])), branch)}
        for node in self._nodes:
            inputs = tuple(name if each == self.switch else each for each in node.inputs)
            twin._nodes.append(dataclasses.replace(node, inputs=inputs))
            if _is_choice(node, self.switch):
                taken = node.attributes["then_branch" if branch else "else_branch"]
                read.update(taken.outputs, *(inner.inputs for inner in taken.nodes))
            else:
                read.update(inputs)
        twin.unread = frozenset(self.inputs).difference(read)
        return twin

    def graph(self, dims: Mapping[str, int], conditions: tuple[Expr, ...] = ()) -> Graph:
        """`dims` has the size of each symbolic dimension. If some are `Dim`s, both come from `accepted`."""
        with assuming(conditions):
            return dataclasses.replace(self._graph(dims), conditions=conditions)

    def accepted(self, domain: Domain) -> Domain:
        """The part of a domain in which the model's operators fit together."""
        while True:
            failure = None
            with assuming(domain.conditions) as found:
                found.shrinkable = frozenset(free.size for free in domain.free if free.name in domain.defaults)
                try:
                    self._graph(domain.sizes)
                except ModelError as error:  # it may only follow from what is not yet known of the sizes
                    failure = error
            refinements = map(domain.refined, (*found.required, *domain.conditions))
            if better := next(filter(None, refinements), None) or domain.halved(found.too_large):
                domain = better
            elif failure:
                raise failure
            else:
                return domain.meeting(*found.required)

    def _graph(self, dims: Mapping[str, int]) -> Graph:
        graph = self._inference(dims).graph(self._nodes, [name for name, _, _ in self._outputs])
        for output in self._outputs:
            _check_output(graph, *output)
        return graph

    def scaling(self, dims: Mapping[str, int], batch: str) -> Scaling:
        """`dims` has the size of each symbolic dimension but that one."""

        def unfolded(size: int) -> Graph:
            graph = self._inference({**dims, batch: size}).unfolded(self._nodes, [name for name, _, _ in self._outputs])
            for output in self._outputs:
                _check_output(graph, *output)
            return graph

        return Scaling(unfolded, self._custom)

    def _inference(self, dims: Mapping[str, int]) -> Inference:
        symbols = {size: name for name, (shape, _) in self.inputs.items() for size in shape if isinstance(size, str)}
        if unset := [f"{size!r} of the input {name!r}" for size, name in symbols.items() if size not in dims]:
            raise ModelError(f"no size is set for the symbolic dimension {', '.join(unset)}")
        inputs = {}
        for name, (shape, dtype) in self.inputs.items():
            sizes = [dims[size] if isinstance(size, str) else size for size in shape]
            inputs[name] = Type(checked_shape(sizes, f"the input {name!r}"), dtype)
        return Inference(inputs, self._constants, self._custom, self._scalars, self._memo)

    def define(self, node: Node, graph: Graph, tensors: Sequence[kg.Tensor | None]) -> list[kg.Tensor | None]:
        """A new tensor for each output. As in `tensors`, None is omitted or empty, and rank 0 has the shape (1,)."""
        with assuming(graph.conditions):
            if definition := custom_for(node, self._custom):
                results = custom_results(node, definition, tensors)
            else:
                results = standard_results(node, graph.types, graph.constants, tensors, graph.symbolic)
        return [each.tensor if each else None for each in results]


def _check_output(graph: Graph, name: str, shape: Sequence[int | str] | None, dtype: str | None) -> None:
    found = graph.types[name]
    checked_shape(found.shape, f"the output {name!r}")
    if found.dtype not in DTYPES.values():
        raise refusal({f"an output of {found.dtype}": [name]})
    fits = shape is None or (
        len(shape) == len(found.shape)
        and all(
            isinstance(stated, str) or stated == size or not is_fixed(size)
            for stated, size in zip(shape, found.shape, strict=True)
        )
    )
    if not fits or dtype not in (None, found.dtype):
        raise ModelError(
            f"the output {name!r} is declared as {dtype or ''}{'' if shape is None else list(shape)}, "
            f"but the graph gives {found.dtype}{list(found.shape)}"
        )
