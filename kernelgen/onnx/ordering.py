"""Puts nodes in an order in which they can run, and drops those that no output needs."""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence

from kernelgen.graph.nodes import ModelError, Node


def _producers(nodes: Sequence[Node], given: Collection[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in found or name in given:
                other = nodes[found[name]] if name in found else "an input or initializer"
                raise ModelError(f"the tensor {name!r} is produced twice: by {other} and by {node}")
            found[name] = position
    return found


def _cycle(nodes: Sequence[Node], waits: Mapping[int, set[int]]) -> str:
    path: dict[int, int] = {}
    position = next(position for position, its in waits.items() if its)
    while position not in path:
        path[position] = len(path)
        position = min(waits[position])
    names = [repr(nodes[each].name) for each in [*list(path)[path[position] :], position]][::-1]
    return " -> ".join(names if len(names) <= 12 else [*names[:10], "...", names[-1]])


def in_order(nodes: Sequence[Node], given: Collection[str], outputs: Iterable[str]) -> list[Node]:
    """Nodes that are in order already keep it."""
    producers = _producers(nodes, given)
    for name in outputs:
        if name not in producers and name not in given:
            raise ModelError(f"nothing produces the output {name!r}")
    waits: dict[int, set[int]] = {}
    readers: list[list[int]] = [[] for _ in nodes]
    for position, node in enumerate(nodes):
        if missing := [name for name in node.inputs if name and name not in producers and name not in given]:
            raise ModelError(f"nothing produces the tensor {missing[0]!r}, which {node} reads")
        waits[position] = {producers[name] for name in node.inputs if name in producers}
        for source in waits[position]:
            readers[source].append(position)
    ready, ordered = [position for position, its in waits.items() if not its], []
    while ready:
        ordered.append(nodes[position := heapq.heappop(ready)])
        for reader in readers[position]:
            waits[reader].remove(position)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        raise ModelError(f"the graph has a cycle: {_cycle(nodes, waits)}")
    return ordered


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """Of nodes that are in order."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(filter(None, node.inputs))
    return kept[::-1]
