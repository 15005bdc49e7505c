"""Whether a loop may poll global memory until another block writes to it. In doubt it says yes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ptxopt.analysis.blocks import Block, Item, Node, looping_blocks
from ptxopt.analysis.effects import address_of
from ptxopt.syntax import Instruction, Literal

_OTHER_SPACES = ("shared", "local", "const", "param")
_STRONG = frozenset(("volatile", "relaxed", "acquire"))
_PAST_L1 = frozenset(("cg", "cv"))
# With one of these in its loop, even a plain load is made anew each time.
_REFRESHING = ("membar", "fence", "nanosleep")


def loops(items: Sequence[Item]) -> Iterator[list[Block]]:
    """The blocks of each outermost loop, or of several that follow each other."""
    blocks: list[Block] = []
    for item, repeats in zip((*items, ""), (*looping_blocks(items), False), strict=True):
        if repeats and isinstance(item, tuple):
            blocks.append(item)
        elif not repeats and blocks:
            yield blocks
            blocks = []


def _instructions(nodes: Iterable[Node]) -> Iterator[Instruction]:
    return (node.statement for node in nodes if isinstance(node.statement, Instruction))


class _Loop:
    def __init__(self, nodes: Sequence[Node], is_callee: bool) -> None:
        self._is_callee, self._read = is_callee, {name for node in nodes for name in node.reads}
        self._writers: dict[str, list[Node]] = defaultdict(list)
        for node in nodes:
            for name in node.writes:
                self._writers[name].append(node)
        self._is_refreshed = any(each.opcode in _REFRESHING for each in _instructions(nodes))
        branches = (each for each in _instructions(nodes) if each.opcode in ("bra", "ret", "exit"))
        self._deciding = self._sources(each.guard.text for each in branches if each.guard)

    def _sources(self, names: Iterable[str]) -> set[str]:
        """These registers, and all that they may be computed from."""
        unread = list(found := set(names))
        while unread:
            for node in self._writers.get(unread.pop(), ()):
                unread += [name for name in node.reads if name not in found]
                found.update(node.reads)
        return found

    def _makes_progress(self, node: Node, atomic: Instruction) -> bool:
        """Whether it takes a ticket, or retries an update: neither needs another block to run."""
        value = atomic.operands[-1 - ("L2::cache_hint" in atomic.modifiers)]
        if "cas" in atomic.modifiers:
            return not self._sources([str(value)]).isdisjoint(node.writes)
        copied = [
            each.operands[-1] for each in _instructions(self._writers.get(str(value), ())) if each.opcode == "mov"
        ]
        is_zero = any(isinstance(each, Literal) and each.value == 0 for each in (value, *copied))
        return not is_zero and not {"add", "inc", "dec"}.isdisjoint(atomic.modifiers)

    def polls(self, node: Node, read: Instruction, block: Block) -> bool:
        """Nothing is known of a callee's arguments, or of what becomes of its result."""
        if not self._is_callee and self._read.isdisjoint(node.writes):
            return False
        if read.opcode == "atom":
            return self._is_callee or not self._makes_progress(node, read)
        if not _STRONG.isdisjoint(read.modifiers):
            return True
        if "nc" in read.modifiers or not (self._is_refreshed or _PAST_L1.intersection(read.modifiers)):
            return False
        address = address_of(read)
        moves_on = address and any(writer in block for writer in self._writers.get(address.base or "", ()))
        return self._is_callee or not (moves_on or self._deciding.isdisjoint(node.writes))


def polls(blocks: Sequence[Block], is_callee: bool) -> bool:
    """Of a loop, or of a whole function that a loop calls."""
    loop = _Loop([node for block in blocks for node in block], is_callee)
    return any(
        loop.polls(node, read, block)
        for block in blocks
        for node in block
        if isinstance(read := node.statement, Instruction)
        and read.opcode in ("ld", "atom")
        and len(read.operands) >= 2
        and not any(word.startswith(_OTHER_SPACES) for word in read.modifiers)
    )
