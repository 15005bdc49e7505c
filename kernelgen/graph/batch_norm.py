"""Folds a batch norm into the weights and the bias of the convolution or the Gemm before it."""

import collections
import dataclasses

import numpy as np

from kernelgen.compute.evaluator import Array
from kernelgen.compute.operator import unused
from kernelgen.graph.nodes import Graph, Node, Type


def _folded(graph: Graph, producer: Node, norm: Node) -> tuple[Array, Array] | None:
    """The new weights and bias."""
    given = [name for name in (*producer.inputs[1:], *norm.inputs[1:]) if name]
    if producer.domain or producer.op not in ("Conv", "Gemm") or not all(name in graph.constants for name in given):
        return None
    gamma, beta, mean, variance = (graph.constants[name].astype(np.float64) for name in norm.inputs[1:])
    weights = graph.constants[producer.inputs[1]]
    if gamma.ndim != 1 or weights.dtype not in (np.float32, np.float64):  # 16 bits would round the product
        return None
    bias = graph.constants[name] if (name := "".join(producer.inputs[2:])) else 0.0
    scale = gamma / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    is_leading = producer.op == "Conv" or producer.attributes.get("transB", 0)
    scaled = weights * scale.reshape(-1, *[1] * (weights.ndim - 1) * bool(is_leading)).astype(weights.dtype)
    return scaled, ((bias * producer.attributes.get("beta", 1.0) - mean) * scale + beta).astype(weights.dtype)


def fold_batch_norms(graph: Graph) -> Graph:
    uses = collections.Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
    nodes: list[Node] = []
    places: dict[str, int] = {}
    types, constants = dict(graph.types), dict(graph.constants)
    for node in graph.nodes:
        is_norm = node.op == "BatchNormalization" and not node.domain and not node.attributes.get("training_mode")
        at = places.get(node.inputs[0]) if is_norm and uses[node.inputs[0]] == 1 and not any(node.outputs[1:]) else None
        if at is None or not (arrays := _folded(graph, producer := nodes[at], node)):
            places |= dict.fromkeys(node.outputs, len(nodes))
            nodes.append(node)
            continue
        names = [unused(f"{node.outputs[0]} {part}", types) for part in ("weights", "bias")]
        for name, values in zip(names, arrays, strict=True):
            types[name], constants[name] = Type(values.shape, str(values.dtype)), values
        attributes = {key: value for key, value in producer.attributes.items() if key != "beta"}
        nodes[at] = dataclasses.replace(
            producer, inputs=(producer.inputs[0], *names), outputs=node.outputs[:1], attributes=attributes
        )
    return dataclasses.replace(graph, nodes=tuple(nodes), types=types, constants=constants)
