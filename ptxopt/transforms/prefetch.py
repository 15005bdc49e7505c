"""Prefetches ahead of global loads."""

import functools
from collections import defaultdict

from ptxopt.analysis.blocks import Node
from ptxopt.analysis.kernel import Kernel
from ptxopt.syntax import Instruction

_LINE_BYTES = 128


def _prefetched(level: str, run: list[Node]) -> list[Node]:
    """One prefetch for each line, as soon as its address and its guard are known. It names only an address
    that the load itself will read."""
    ready: dict[str, int] = {}
    before: dict[int, list[Node]] = defaultdict(list)
    lines = set()
    for at, node in enumerate(run):
        access, load = node.access, node.statement
        if isinstance(load, Instruction) and load.opcode == "prefetch":
            return run  # the author has seen to this part
        if access and isinstance(load, Instruction) and access.reach.space == "global" and not access.reach.stores:
            line = (access.base, access.offset // _LINE_BYTES, load.guard)
            if line not in lines:
                lines.add(line)
                prefetch = Node.of(Instruction("prefetch", ("global", level), load.operands[1:2], load.guard))
                before[max((ready.get(name, 0) for name in prefetch.reads), default=0)].append(prefetch)
        for name in node.writes:
            ready[name] = at + 1
    return [each for at, node in enumerate(run) for each in (*before.get(at, ()), node)]


def add_prefetches(level: str, kernel: Kernel) -> Kernel:
    return kernel.rewritten(functools.partial(_prefetched, level))
