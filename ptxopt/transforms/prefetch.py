"""Prefetches ahead of global loads."""

import functools
from collections import defaultdict

from ptxopt.analysis.blocks import Node
from ptxopt.analysis.effects import names_in
from ptxopt.analysis.kernel import AnalysedKernel
from ptxopt.syntax import TYPE_BITS, Instruction

_LINE_BYTES = 128
# Such a load may keep out of L1 so that another block's writes are seen.
_PAST_L1 = frozenset(("cg", "cv", "L1::no_allocate"))


def _can_prefetch(kernel: AnalysedKernel, level: str, load: Instruction) -> bool:
    """ptxas takes a load from an address in a 16-bit register, but no prefetch."""
    declared = kernel.register_type(next(iter(names_in(load.operands[1])), ""))
    return TYPE_BITS.get(declared or "", 64) >= 32 and (level != "L1" or _PAST_L1.isdisjoint(load.modifiers))


def _prefetched(kernel: AnalysedKernel, level: str, run: list[Node]) -> list[Node]:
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
            if line not in lines and _can_prefetch(kernel, level, load):
                lines.add(line)
                prefetch = Node.of(Instruction("prefetch", ("global", level), load.operands[1:2], load.guard))
                before[max((ready.get(name, 0) for name in prefetch.reads), default=0)].append(prefetch)
        for name in node.writes:
            ready[name] = at + 1
    return [each for at, node in enumerate(run) for each in (*before.get(at, ()), node)]


def add_prefetches(level: str, kernel: AnalysedKernel) -> AnalysedKernel:
    return kernel.rewritten(functools.partial(_prefetched, kernel, level)) if kernel.demands.has_caches else kernel
