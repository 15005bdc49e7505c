"""What a kernel's module, its callees and its instructions rule out for the transforms."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ptxopt.analysis import spin_loops
from ptxopt.analysis.blocks import Item, Node, flatten
from ptxopt.syntax import Directive, Function, Group, Instruction, Module

_SYSTEM_CALLS = ("vprintf", "malloc", "free", "__assertfail")
# ptxas 13 wants up to 26 registers beyond those that such an instruction holds at once.
_SPARE_REGISTERS = 32


@dataclass(frozen=True)
class Demands:
    """The limits that a kernel puts on the transforms."""

    has_caches: bool  # cache operators and prefetches came with sm_20
    fewest_registers: int  # with which ptxas can assemble it
    fixed_registers: bool  # `setmaxnreg` shares out the block's registers, or a callee is linked in later
    # It ends only if enough blocks are resident at once, and any change to its code may cost registers.
    waits_for_blocks: bool


def _nodes(items: Sequence[Item]) -> Iterator[Node]:
    return (node for item in items if isinstance(item, tuple) for node in item)


def _callees(nodes: Iterator[Node], functions: Mapping[str, Function]) -> dict[str, list[Item]]:
    """At any depth, with their bodies. An indirect call may reach any function."""
    found: dict[str, list[Item]] = {}
    unread = [nodes]
    while unread:
        for node in unread.pop():
            if node.pinned and isinstance(node.statement, Instruction) and node.statement.opcode == "call":
                for name in functions.keys() & node.reads or functions:
                    if name not in found:
                        found[name] = flatten(scope) if (scope := functions[name].scope) else []
                        unread.append(_nodes(found[name]))
    return found


def _registers_needed(instruction: Instruction) -> int:
    if instruction.opcode in ("wgmma", "tcgen05"):
        return _SPARE_REGISTERS + sum(len(each.items) for each in instruction.operands if isinstance(each, Group))
    return 64 if instruction.opcode == "mma" and "f64" in instruction.modifiers else 0


def _waits(items: Sequence[Item], functions: Mapping[str, Function]) -> bool:
    for loop in spin_loops.loops(items):
        bodies = _callees((node for block in loop for node in block), functions).values()
        if spin_loops.polls(loop, is_callee=False) or any(
            spin_loops.polls([item for item in body if isinstance(item, tuple)], is_callee=True) for body in bodies
        ):
            return True
    return False


def demands_of(items: Sequence[Item], module: Module) -> Demands:
    """`items` is the kernel's body."""
    named = [item for item in module.items if isinstance(item, Function) and not item.is_kernel]
    functions = {each.name: each for each in sorted(named, key=lambda each: each.scope is not None)}
    callees = _callees(_nodes(items), functions)
    bodies = [items, *callees.values()]
    statements = [node.statement for body in bodies for node in _nodes(body) if node.pinned]
    pinned = [each for each in statements if isinstance(each, Instruction)]
    targets = " ".join(item.text for item in module.items if isinstance(item, Directive) and item.name == "target")
    return Demands(
        has_caches=not re.search(r"_1\d\b", targets),
        fewest_registers=max(map(_registers_needed, pinned), default=0),
        fixed_registers=any(each.opcode == "setmaxnreg" for each in pinned)
        or any(functions[name].scope is None and name not in _SYSTEM_CALLS for name in callees),
        waits_for_blocks=any(_waits(body, functions) for body in bodies),
    )
