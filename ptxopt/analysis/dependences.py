"""Which nodes must stay before which, in a run of nodes none of which is pinned."""

from collections.abc import Iterator, Sequence

from ptxopt.analysis.aliasing import Access, may_alias
from ptxopt.analysis.blocks import Node

# Accesses are compared in pairs. Cutting a long run where the pairs get too many keeps the work linear.
_MAX_STORES = 96


def windows(run: Sequence[Node]) -> Iterator[Sequence[Node]]:
    start = stores = 0
    for at, node in enumerate(run):
        stores += node.access is not None and node.access.reach.stores
        if stores > _MAX_STORES:
            yield run[start:at]
            start, stores = at, 1
    yield run[start:]


def predecessors(run: Sequence[Node], no_alias: bool) -> list[set[int]]:
    """For each node, the earlier ones that it must follow, by their places in the run."""
    writer: dict[str, int] = {}
    readers: dict[str, list[int]] = {}
    loads: list[tuple[int, Access]] = []
    stores: list[tuple[int, Access]] = []
    graph = []
    for at, node in enumerate(run):
        before = {writer[name] for name in node.reads if name in writer}
        for name in node.reads:
            readers.setdefault(name, []).append(at)
        for name in node.writes:
            before.update(readers.pop(name, ()), [writer[name]] if name in writer else ())
            writer[name] = at
        if access := node.access:
            rivals = stores + loads if access.reach.stores else stores
            before.update(earlier for earlier, other in rivals if may_alias(access, other, no_alias))
            (stores if access.reach.stores else loads).append((at, access))
        before.discard(at)
        graph.append(before)
    return graph
