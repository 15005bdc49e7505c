"""A model with its sizes chosen: all but the batch are fixed, and code is made for a few sizes of that."""

import functools

from farm.models.custom import custom_operators
from farm.models.options import CompileOptions
from farm.runtime.model_manifest import Port
from farm.spec.schema import suggestion
from kernelgen.derive.structure import volume
from kernelgen.graph import batching
from kernelgen.graph.flow import Flow
from kernelgen.graph.layouts import weights_of
from kernelgen.graph.nodes import Graph, ModelError
from kernelgen.graph.steps import prepared
from kernelgen.onnx.reading import Model

_WIDE = 24  # samples, which fill whole register tiles of any usual height
_FEW_USES = 12  # of a weight in one sample: with fewer, reading the weights takes longer than multiplying by them


def _batch_name(model: Model, fixed: set[str]) -> str | None:
    shapes = [shape for shape, _ in model.inputs.values()]
    named = [size for shape in shapes for size in shape if isinstance(size, str) and "batch" in size.lower()]
    leading = [shape[0] for shape in shapes if shape and isinstance(shape[0], str)]
    return next((name for name in named or leading if name not in fixed), None)


class Network:
    """Raises `ModelError` for all that is wrong with the model."""

    def __init__(self, options: CompileOptions) -> None:
        self._model = model = Model(options.model, custom_operators(options.custom))
        self._dims = dict(options.dims or {})
        symbols = list({size: None for shape, _ in model.inputs.values() for size in shape if isinstance(size, str)})
        if unknown := [name for name in self._dims if name not in symbols]:
            known = suggestion(unknown[0], symbols) if symbols else "all its sizes are fixed"
            raise ModelError(f"--dim: it has no symbolic dimension {unknown[0]!r}; {known}")
        self._batch = _batch_name(model, set(self._dims))
        if unset := [name for name in symbols if name not in (self._batch, *self._dims)]:
            example = ",".join(f"{name}=SIZE" for name in unset)
            raise ModelError(f"only the batch can stay symbolic; fix {', '.join(unset)} with --dim {example}")
        if options.batches and self._batch is None:
            raise ModelError("--batch: it has no symbolic batch, so its code is for the one size")
        self._graph = functools.cache(self._graph_at)
        graph, one = self._graph(1), Flow(self._graph(1), model.define)
        axes = self._batch_axes(one)
        self.inputs, self.outputs = (
            [
                Port(name, graph.types[name].dtype, graph.types[name].shape, at)
                for name, at in zip(names, its, strict=True)
            ]
            for names, its in zip((graph.inputs, graph.outputs), axes, strict=True)
        )
        is_wide = self._batch is not None and options.level >= 2 and self._is_bound_by_weights(one)
        self.batches = options.batches or ((1, _WIDE) if is_wide else (1,))

    def flow(self, batch: int, level: int) -> Flow:
        return prepared(self._graph(batch), self._model.define, level)

    def _graph_at(self, batch: int) -> Graph:
        return self._model.graph(self._dims | ({self._batch: batch} if self._batch else {}))

    def _batch_axes(self, one: Flow) -> batching.BatchAxes:
        if self._batch is None:
            return batching.BatchAxes([None] * len(one.inputs), [None] * len(one.outputs))
        try:
            return batching.batch_axes(self._model.scaling(self._dims, self._batch).graph, self._model.define)
        except ModelError as error:
            raise ModelError(
                f"{self._batch!r} cannot stay symbolic: {error}; fix it with --dim {self._batch}=SIZE"
            ) from None

    @staticmethod
    def _is_bound_by_weights(flow: Flow) -> bool:
        """Whether a wider program would save a good part of the time."""
        products = [(each, weights) for each in flow.formulas if (weights := weights_of(flow, each))]
        work = [(volume((*each.axes, *each.reduce_axes)), weights.buffer.size) for each, weights in products]
        return sum(max(points, _FEW_USES * size) for points, size in work) > 1.5 * sum(points for points, _ in work)
