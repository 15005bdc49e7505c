"""Merging adjacent global accesses into vector ones, and splitting vector loads."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ptxopt.analysis.aliasing import Access, conflict
from ptxopt.analysis.blocks import Node
from ptxopt.analysis.effects import address_of, names_in
from ptxopt.analysis.kernel import AnalysedKernel
from ptxopt.analysis.known_bits import add, known
from ptxopt.syntax import TYPE_BITS, Address, Group, Instruction, Literal, Name, Operand

_MAX_BYTES = 16
_MAX_DISTANCE = 1024  # in instructions; it keeps the work linear
_VECTORS = ("v2", "v4", "v8")


class _Part(NamedTuple):
    """A global access that could be a part of a wider one."""

    place: int  # in its run
    instruction: Instruction
    access: Access
    values: tuple[Operand, ...]

    @property
    def address(self) -> Address:
        address = address_of(self.instruction)
        assert address is not None
        return address


def _parts(run: Sequence[Node], stores: bool) -> Iterator[_Part]:
    for place, node in enumerate(run):
        access, instruction = node.access, node.statement
        if not access or access.reach.space != "global" or access.reach.stores != stores:
            continue
        assert isinstance(instruction, Instruction)
        data = instruction.operands[int(stores)]
        values = data.items if isinstance(data, Group) else (data,)
        annotated = any(note.name == "pragma" for note in node.notes)  # it speaks of this very access
        if len(instruction.operands) == 2 and not annotated and len(values) == access.reach.lanes:
            yield _Part(place, instruction, access, values)


def _resized(part: _Part, shift: int, values: Sequence[Operand], type_name: str) -> tuple[Instruction, Access]:
    """An access like `part`, of these values, that starts `shift` bytes further on."""
    old, access = part.instruction, part.access
    modifiers = [type_name if word in TYPE_BITS else word for word in old.modifiers if word not in _VECTORS]
    if len(values) > 1:
        modifiers.insert(modifiers.index(type_name), f"v{len(values)}")
    address = Address(part.address.base, part.address.offset + shift)
    data = Group("{", tuple(values)) if len(values) > 1 else values[0]
    operands = (address, data) if access.reach.stores else (data, address)
    reach = dataclasses.replace(access.reach, type=type_name, lanes=len(values))
    moved = Access(reach, access.base, access.offset + shift, add(access.low_bits, known(64, shift)), access.origins)
    return Instruction(old.opcode, tuple(modifiers), operands, old.guard, old.line), moved


def _common_type(kernel: AnalysedKernel, parts: Sequence[_Part]) -> str | None:
    """The type of one access for all of these, if ptxas takes their values in one vector.

    It wants them of one width, and takes untyped registers beside floats or integers, but not those two together.
    """
    own, kinds, widths = {part.access.reach.type for part in parts}, set(), set()
    width = 8 * parts[0].access.reach.element_bytes
    for part in parts:
        for value in part.values:
            if isinstance(value, Name) and (declared := kernel.register_type(value.text)):
                kinds.add(
                    declared if declared[0] == "f" or declared.startswith("bf") else declared[0].replace("s", "u")
                )
                widths.add(TYPE_BITS[declared])
            elif isinstance(value, Literal) and len(own) == 1 and width >= 32:
                if (value.value is None) != (part.access.reach.type[0] == "f"):
                    return None
                kinds.add(f"f{width}" if value.value is None else "u")
                widths.add(width)
            else:
                return None
    if len(kinds - {"b"}) > 1 or len(widths) > 1:
        return None
    return own.pop() if len(own) == 1 else f"b{width}" if widths == {width} else None


def _can_move(part: _Part, to: int, slots: list[Node | None], fellows: set[int], no_alias: bool) -> bool:
    """Its address is left out of account: the merged access takes that of the part that stays."""
    data = {name for value in part.values for name in names_in(value)}
    writes = set() if part.access.reach.stores else data
    touched = data | ({part.instruction.guard.text} if part.instruction.guard else set())
    for at in range(min(part.place, to) + 1, max(part.place, to)):
        if (node := slots[at]) is None or at in fellows:
            continue
        if not (touched.isdisjoint(node.writes) and writes.isdisjoint(node.reads)):
            return False
        if node.access and conflict(part.access, node.access, no_alias):
            return False
    return True


def _merge(kernel: AnalysedKernel, parts: Sequence[_Part], slots: list[Node | None]) -> bool:
    """Put one access in the place of the first or the last of these adjacent ones, if the others can go there."""
    values, places = [value for part in parts for value in part.values], {part.place for part in parts}
    stores, by_place = parts[0].access.reach.stores, sorted(parts, key=lambda part: part.place)
    if max(places) - min(places) > _MAX_DISTANCE or (type_name := _common_type(kernel, parts)) is None:
        return False
    loaded = [] if stores else [str(value) for value in values]
    if len(set(loaded)) < len(loaded) or any(part.address.base in loaded for part in parts):
        return False  # one overwrites what another loads, or its address
    # Loads are better early and stores late.
    for anchor in (by_place[-1], by_place[0]) if stores else (by_place[0], by_place[-1]):
        if all(_can_move(part, anchor.place, slots, places, kernel.assumptions.no_alias) for part in parts):
            instruction, access = _resized(anchor, parts[0].access.offset - anchor.access.offset, values, type_name)
            stayer = slots[anchor.place]
            for place in places:
                slots[place] = None
            slots[anchor.place] = Node.of(instruction, stayer.notes if stayer else (), access)
            return True
    return False


def _merged(kernel: AnalysedKernel, stores: bool, run: list[Node]) -> list[Node]:
    # Those that can share an instruction, by offset. An address that is accessed again starts another set.
    sets: dict[Hashable, dict[int, _Part]] = defaultdict(dict)
    repeats: dict[Hashable, int] = defaultdict(int)
    for part in _parts(run, stores):
        modifiers = tuple(word for word in part.instruction.modifiers if word not in _VECTORS and word not in TYPE_BITS)
        kind = (part.access.base, modifiers, part.instruction.guard, part.access.reach.element_bytes)
        sets[kind, repeats[kind, part.access.offset]][part.access.offset] = part
        repeats[kind, part.access.offset] += 1
    slots: list[Node | None] = list(run)
    for free in sets.values():
        for lanes in (4, 2):
            for offset in sorted(free):
                if offset not in free:
                    continue
                size = lanes * free[offset].access.reach.element_bytes
                if size > _MAX_BYTES or free[offset].access.alignment < size:
                    continue
                parts, end = [], offset
                while end < offset + size and end in free:
                    parts.append(free[end])
                    end += free[end].access.reach.nbytes
                if end == offset + size and len(parts) > 1 and _merge(kernel, parts, slots):
                    for part in parts:
                        del free[part.access.offset]
    return [node for node in slots if node is not None]


def merge_loads(kernel: AnalysedKernel) -> AnalysedKernel:
    return kernel.rewritten(functools.partial(_merged, kernel, False))


def merge_stores(kernel: AnalysedKernel) -> AnalysedKernel:
    return kernel.rewritten(functools.partial(_merged, kernel, True))


def _scalar_type(kernel: AnalysedKernel, part: _Part, value: Operand) -> str | None:
    """In a vector ptxas lets a register differ in kind from the load. Alone it does so only if the load is untyped."""
    own, declared = part.access.reach.type, kernel.register_type(str(value))
    if declared is None or "b" in (own[0], declared[0]) or (own[0] == "f") == (declared[0] == "f"):
        return own
    return f"b{TYPE_BITS[own]}" if TYPE_BITS[own] == TYPE_BITS[declared] else None


def _split(kernel: AnalysedKernel, run: list[Node]) -> list[Node]:
    pieces: list[list[Node]] = [[node] for node in run]
    for part in _parts(run, stores=False):
        # The widest loads have eviction hints that no narrower one may.
        if len(part.values) == 1 or part.access.reach.nbytes > _MAX_BYTES:
            continue
        wanted = [(at, value) for at, value in enumerate(part.values) if str(value) != "_"]
        types = {at: name for at, value in wanted if (name := _scalar_type(kernel, part, value))}
        if wanted and len(types) == len(wanted):
            wanted.sort(key=lambda pair: str(pair[1]) == part.address.base)  # what overwrites the address goes last
            resized = [_resized(part, at * part.access.reach.element_bytes, [value], types[at]) for at, value in wanted]
            pieces[part.place] = [
                Node.of(instruction, run[part.place].notes, access) for instruction, access in resized
            ]
    return [node for nodes in pieces for node in nodes]


def split_loads(kernel: AnalysedKernel) -> AnalysedKernel:
    return kernel.rewritten(functools.partial(_split, kernel))
