"""List scheduling within basic blocks."""

import heapq
from collections.abc import Callable, Mapping, Sequence

from ptxopt.analysis.blocks import Node
from ptxopt.analysis.dependences import predecessors, windows
from ptxopt.analysis.kernel import AnalysedKernel
from ptxopt.syntax import Instruction

Graph = Sequence[set[int]]

# Rough cycles until a result can be used. Only their order matters.
_LOAD_CYCLES: Mapping[str | None, int] = {"global": 300, None: 300, "local": 40, "shared": 25}
_SLOW = frozenset("div rem sqrt rsqrt rcp sin cos ex2 lg2 tanh".split())


def _is_load(node: Node) -> bool:
    return node.access is not None and not node.access.reach.stores and node.access.reach.space in ("global", None)


def _cycles(node: Node) -> int:
    if node.access and not node.access.reach.stores:
        return _LOAD_CYCLES.get(node.access.reach.space, 4)
    return 20 if isinstance(node.statement, Instruction) and node.statement.opcode in _SLOW else 4


def _critical_path(run: Sequence[Node], graph: Graph) -> list[float]:
    after = [0.0] * len(run)
    for at in reversed(range(len(run))):
        after[at] += _cycles(run[at])
        for earlier in graph[at]:
            after[earlier] = max(after[earlier], after[at])
    return [-cycles for cycles in after]


def _pulled_along(ranks: list[float], graph: Graph) -> list[float]:
    """What a node depends on is wanted no later than the node is."""
    for at in reversed(range(len(ranks))):
        for earlier in graph[at]:
            ranks[earlier] = min(ranks[earlier], ranks[at])
    return ranks


def _loads_first(run: Sequence[Node], graph: Graph) -> list[float]:
    return _pulled_along([0.0 if _is_load(node) else 1.0 for node in run], graph)


def _stores_last(run: Sequence[Node], graph: Graph) -> list[float]:
    return [float(node.access is not None and node.access.reach.stores) for node in run]


def _interleaved(run: Sequence[Node], graph: Graph) -> list[float]:
    """The loads are spread evenly over the other work, each at its turn or when something first needs it."""
    loads = sum(map(_is_load, run))
    seen, totals, ranks = [0, 0], [len(run) - loads, loads], []
    for is_load in map(_is_load, run):
        ranks.append(seen[is_load] / totals[is_load])
        seen[is_load] += 1
    return _pulled_along(ranks, graph)


_RANKINGS: Mapping[str, Callable[[Sequence[Node], Graph], list[float]]] = {
    "cp": _critical_path,
    "il": _interleaved,
    "lf": _loads_first,
    "sl": _stores_last,
}


def _scheduled(run: Sequence[Node], style: str, no_alias: bool) -> list[Node]:
    """Of the nodes whose predecessors are placed, always the one of least rank, and of those the earliest."""
    graph = predecessors(run, no_alias)
    ranks, waiting_for = _RANKINGS[style](run, graph), [len(before) for before in graph]
    successors: list[list[int]] = [[] for _ in run]
    for at, before in enumerate(graph):
        for earlier in before:
            successors[earlier].append(at)
    ready = sorted((ranks[at], at) for at, count in enumerate(waiting_for) if not count)
    order = []
    while ready:
        _, at = heapq.heappop(ready)
        order.append(run[at])
        for later in successors[at]:
            waiting_for[later] -= 1
            if not waiting_for[later]:
                heapq.heappush(ready, (ranks[later], later))
    return order


def schedule(style: str, kernel: AnalysedKernel) -> AnalysedKernel:
    def rewrite(run: list[Node]) -> list[Node]:
        if len(run) < 2:
            return run
        return [node for window in windows(run) for node in _scheduled(window, style, kernel.assumptions.no_alias)]

    return kernel.rewritten(rewrite)
