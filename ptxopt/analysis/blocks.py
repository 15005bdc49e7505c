"""A function's body as basic blocks, and back."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ptxopt.analysis.aliasing import Access
from ptxopt.analysis.effects import instruction_effects, scope_effects
from ptxopt.syntax import Directive, Instruction, Label, Scope, Statement, Variable

_ENDS_BLOCK = ("bra", "brx", "ret", "exit")


@dataclass(slots=True, eq=False)
class Node:
    """An instruction, or inline assembly that only computes. Once it is analysed it is never changed."""

    statement: Instruction | Scope
    writes: Sequence[str]
    reads: Sequence[str]
    pinned: bool  # nothing moves across it: it is volatile, atomic, ordered, a barrier, a branch or unknown
    notes: tuple[Directive, ...] = ()  # its `.loc`s and its pragma, which go where it goes
    access: Access | None = None  # set for each load and store that is not pinned

    @classmethod
    def of(cls, instruction: Instruction, notes: tuple[Directive, ...] = (), access: Access | None = None) -> "Node":
        return cls(instruction, *instruction_effects(instruction), notes, access)


Block = tuple[Node, ...]
# Blocks with what stands between them, which includes the braces of scopes.
Item = Block | Label | Directive | Variable | str


def flatten(scope: Scope) -> list[Item]:
    items: list[Item] = []
    block: list[Node] = []
    notes: list[Directive] = []

    def end_block() -> None:
        items.extend([tuple(block)] if block else [])
        items.extend(notes)
        block.clear()
        notes.clear()

    for statement in scope.body:
        if isinstance(statement, Instruction):
            block.append(Node.of(statement, tuple(notes)))
            notes.clear()
            if statement.opcode in _ENDS_BLOCK:
                end_block()
        elif isinstance(statement, Directive) and (statement.name == "loc" or statement.used_bytes is not None):
            notes.append(statement)
        elif isinstance(statement, Scope) and (effects := scope_effects(statement)):
            block.append(Node(statement, *effects, False, tuple(notes)))
            notes.clear()
        else:
            end_block()
            items += ["{", *flatten(statement), "}"] if isinstance(statement, Scope) else [statement]
    end_block()
    return items


def rebuild(items: Sequence[Item]) -> Scope:
    open_scopes: list[list[Statement]] = [[]]
    located: set[str] = set()

    def note(directive: Directive) -> None:
        """ptxas wants the place that a line was inlined at to have had a `.loc` earlier, but that may have moved."""
        place, _, parent = (" ".join(text.split()) for text in directive.text.partition("inlined_at"))
        if directive.name == "loc" and parent and parent not in located:
            note(Directive("loc", parent))
        located.add(place.partition(",")[0].strip())
        open_scopes[-1].append(directive)

    for item in items:
        if isinstance(item, tuple):
            for node in item:
                inner_notes = node.statement.body if isinstance(node.statement, Scope) else ()
                for directive in (*(each for each in inner_notes if isinstance(each, Directive)), *node.notes):
                    note(directive)
                open_scopes[-1].append(node.statement)
        elif isinstance(item, Directive):
            note(item)
        elif not isinstance(item, str):
            open_scopes[-1].append(item)
        elif item == "{":
            open_scopes.append([])
        else:
            inner = open_scopes.pop()
            open_scopes[-1].append(Scope(tuple(inner)))
    return Scope(tuple(open_scopes[0]))


def looping_blocks(items: Sequence[Item]) -> list[bool]:
    """For each item, whether it may run twice: whether it lies between a label and a later branch to it."""
    labels: dict[str, int] = {}
    changes = [0] * (len(items) + 1)
    for at, item in enumerate(items):
        if isinstance(item, Label):
            labels.setdefault(item.name, at)  # of several with one name, the first errs on the safe side
        elif isinstance(item, tuple):
            for node in item:
                if node.pinned and isinstance(node.statement, Instruction):
                    starts = [0] if node.statement.opcode == "brx" else [labels[n] for n in node.reads if n in labels]
                    for start in starts:
                        changes[start] += 1
                        changes[at + 1] -= 1
    return [depth > 0 for depth in itertools.accumulate(changes[:-1])]


def regions(block: Block) -> Iterator[tuple[bool, list[Node]]]:
    """The block's runs of pinned nodes and of nodes that may move, each with whether it is pinned."""
    return ((pinned, list(run)) for pinned, run in itertools.groupby(block, lambda node: node.pinned))
