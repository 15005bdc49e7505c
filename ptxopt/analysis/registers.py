"""Facts that hold of a register whenever it is read: its known low bits, and which pointers it comes from.

Each is the least fact that is true of all the register's definitions, so no control flow is needed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ptxopt.analysis.aliasing import ANYWHERE, Origins
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.analysis.blocks import Node
from ptxopt.analysis.effects import address_of, reach_of
from ptxopt.analysis.known_bits import MAX_KNOWN, NOTHING_KNOWN, LowBits, add, known, multiply, trailing_zeros
from ptxopt.syntax import TYPE_BITS, Address, Function, Instruction, Literal, Name, Operand, Variable

T = TypeVar("T")

_SHIFTED = "a shifted pointer"
_NO_POINTER: Origins = frozenset()
_UNKNOWN: Origins = frozenset([ANYWHERE])
_MAX_ORIGINS = 4

INTEGERS = frozenset(f"{kind}{bits}" for kind in "bus" for bits in (16, 32, 64))
_WRAPPING = frozenset(("lo", "wide", "to", "global", *INTEGERS))


def is_integer_arithmetic(instruction: Instruction) -> bool:
    """Whether it has one plain destination, and no modifier such as .sat or .hi that makes it other than it seems."""
    operands = instruction.operands
    return (
        len(operands) >= 2
        and _WRAPPING.issuperset(instruction.modifiers)
        and bool(instruction.modifiers)
        and instruction.modifiers[-1] in INTEGERS
        and isinstance(operands[0], Name)
        and "." not in operands[0].text
    )


def _either(a: LowBits, b: LowBits) -> LowBits:
    return known(trailing_zeros(known(min(a[0], b[0]), a[1] ^ b[1])), a[1])


def _low_bits(opcode: str, values: Sequence[LowBits], amount: int | None) -> LowBits:
    """`amount` is the last operand, if that is a literal."""
    match opcode, values:
        case "mov" | "cvt" | "cvta", [a]:
            return a
        case "add", [a, b]:
            return add(a, b)
        case "sub", [a, b]:
            return add(a, (b[0], -b[1]))
        case "mul", [a, b]:
            return multiply(a, b)
        case "mad", [a, b, c]:
            return add(multiply(a, b), c)
        case "shl", [a, _]:
            return (
                known(trailing_zeros(a), 0) if amount is None else multiply(a, known(MAX_KNOWN, 1 << min(amount, 64)))
            )
        case "shr", [a, _] if amount is not None and amount < a[0]:
            return a[0] - amount, a[1] >> amount
        case "and", [a, b]:
            return known(max(min(a[0], b[0]), trailing_zeros(a), trailing_zeros(b)), a[1] & b[1])
        case "or" | "xor", [a, b]:
            return known(min(a[0], b[0]), a[1] | b[1] if opcode == "or" else a[1] ^ b[1])
        case ("selp", [a, b, _]) | ("min" | "max", [a, b]):
            return _either(a, b)
    return NOTHING_KNOWN


class Registers:
    """Dataflow analysis of a kernel's registers: definitions, known low bits and pointer origins."""

    def __init__(
        self, function: Function, nodes: Sequence[Node], variables: Mapping[str, Variable], assumptions: Assumptions
    ) -> None:
        self.definitions: dict[str, list[Node]] = defaultdict(list)
        for node in nodes:
            for name in node.writes:
                self.definitions[name].append(node)
        self._variables = {name: each for name, each in variables.items() if name not in self.definitions}
        self._parameters = {
            parameter.name: at
            for at, parameter in enumerate(function.parameters if function.is_kernel else ())
            if parameter.nbytes == 8 and not parameter.dimensions and parameter.name not in variables
        }
        self._assumptions = assumptions
        addresses = [address for node in nodes if (address := self._global_address(node))]
        self._addressing = self._feeding(nodes, addresses)
        self.origins = self._solve(self._origins, self._joined)
        # Without a list, a parameter counts as a pointer where an address can come from nothing else.
        found = (self.origins.get(name, _NO_POINTER) for name in addresses)
        self._pointers = assumptions.pointers
        if self._pointers is None:
            self._pointers = frozenset(at for each in found if len(each) == 1 for at in each if isinstance(at, int))
        self._low = self._solve(self._low_bits, _either)

    def low_bits(self, name: str) -> LowBits:
        if variable := self._variables.get(name):
            return known(trailing_zeros((MAX_KNOWN, variable.alignment)), 0) if variable.alignment else NOTHING_KNOWN
        return self._low.get(name, NOTHING_KNOWN)

    def origins_of(self, name: str) -> Origins:
        """Of an address in this register or variable."""
        origins = frozenset([name]) if name in self._variables else self.origins.get(name)
        return _UNKNOWN if not origins or _SHIFTED in origins else origins

    def feeds_an_address(self, node: Node) -> bool:
        return node in self._addressing

    @staticmethod
    def _global_address(node: Node) -> str | None:
        instruction = node.statement
        if not isinstance(instruction, Instruction) or instruction.opcode not in ("ld", "st", "cvta"):
            return None
        if instruction.opcode == "cvta":
            return node.reads[0] if instruction.modifiers[:2] == ("to", "global") and node.reads else None
        address = address_of(instruction)
        return address.base if address else None

    def _feeding(self, nodes: Sequence[Node], addresses: Sequence[str]) -> dict[Node, None]:
        """The nodes that addresses are computed by, in order. No other needs analysing."""
        wanted, unread, found = set(addresses), list(addresses), set()
        while unread:
            for node in self.definitions.get(unread.pop(), ()):
                if node not in found:
                    found.add(node)
                    unread += [name for name in node.reads if name not in wanted]
                    wanted.update(node.reads)
        return dict.fromkeys(node for node in nodes if node in found)

    def _solve(
        self, transfer: Callable[[Instruction | None, Mapping[str, T]], T | None], join: Callable[[T, T], T]
    ) -> dict[str, T]:
        """`transfer` gives None while it lacks a fact that it needs. Facts only ever get weaker, so this ends."""
        facts: dict[str, T] = {}
        readers: dict[str, list[Node]] = defaultdict(list)
        for node in self._addressing:
            for name in node.reads:
                readers[name].append(node)
        waiting, queued = deque(self._addressing), set(self._addressing)
        while waiting:
            queued.remove(node := waiting.popleft())
            fact = transfer(node.statement if isinstance(node.statement, Instruction) else None, facts)
            for name in node.writes if fact is not None else ():
                assert fact is not None
                if (joined := join(facts[name], fact) if name in facts else fact) != facts.get(name):
                    facts[name] = joined
                    fresh = [reader for reader in readers[name] if reader not in queued]
                    queued.update(fresh)
                    waiting.extend(dict.fromkeys(fresh))
        return facts

    def _loaded_parameter(self, instruction: Instruction | None) -> int | None:
        """The number of the 64-bit parameter that it loads whole, if it does."""
        reach = instruction and reach_of(instruction.opcode, instruction.modifiers)
        if not (instruction and reach and reach.space == "param" and not reach.stores and reach.type[1:] == "64"):
            return None
        address = address_of(instruction)
        return self._parameters.get(address.base or "") if address and not address.offset else None

    def _operands(self, instruction: Instruction, of: Callable[[Operand], T | None]) -> list[T] | None:
        values = [of(operand) for operand in instruction.operands[1:]]
        return None if any(value is None for value in values) else values  # type: ignore[return-value]

    @staticmethod
    def _joined(a: Origins, b: Origins) -> Origins:
        return _UNKNOWN if ANYWHERE in a or ANYWHERE in b or len(a | b) > _MAX_ORIGINS else a | b

    def _origins(self, instruction: Instruction | None, facts: Mapping[str, Origins]) -> Origins | None:
        if (parameter := self._loaded_parameter(instruction)) is not None:
            pointers = self._assumptions.pointers
            return frozenset([parameter]) if pointers is None or parameter in pointers else _NO_POINTER
        if instruction is None or not instruction.modifiers:
            return _UNKNOWN
        wide = "wide" in instruction.modifiers or any(TYPE_BITS.get(word, 0) >= 64 for word in instruction.modifiers)
        if not wide and instruction.modifiers[-1] in TYPE_BITS:
            return _NO_POINTER
        if not is_integer_arithmetic(instruction):
            return _UNKNOWN

        def of(operand: Operand) -> Origins | None:
            name = operand.text if isinstance(operand, Name) else operand.base if isinstance(operand, Address) else None
            if name is None or name in self._variables:
                return _NO_POINTER if isinstance(operand, Literal) else frozenset([name]) if name else _UNKNOWN
            return facts.get(name) if name in self.definitions else _NO_POINTER

        if (values := self._operands(instruction, of)) is None:
            return None
        everything = _NO_POINTER
        for at, value in enumerate(values):
            # What is scaled is an index, unless it is a pointer shifted the other way, or a distance between two.
            scaled = instruction.opcode in ("mul", "shl") or (instruction.opcode == "mad" and at < 2)
            everything = self._joined(everything, value & {_SHIFTED} if scaled else value)
        if (instruction.opcode in ("shr", "div") and everything) or (instruction.opcode == "sub" and all(values)):
            return frozenset([_SHIFTED])
        return everything if instruction.opcode not in ("ld", "atom", "call") else _UNKNOWN

    def _low_bits(self, instruction: Instruction | None, facts: Mapping[str, LowBits]) -> LowBits | None:
        if (parameter := self._loaded_parameter(instruction)) is not None:
            is_pointer = parameter in (self._pointers or ())
            return known(self._assumptions.aligned.bit_length() - 1, 0) if is_pointer else NOTHING_KNOWN
        if instruction is None or not is_integer_arithmetic(instruction):
            return NOTHING_KNOWN

        def of(operand: Operand) -> LowBits | None:
            if isinstance(operand, Literal) and operand.value is not None:
                return known(MAX_KNOWN, operand.value)
            if not isinstance(operand, Name):
                return NOTHING_KNOWN
            if operand.text in self.definitions:
                return facts.get(operand.text)
            return self.low_bits(operand.text) if operand.text in self._variables else NOTHING_KNOWN

        last = instruction.operands[-1]
        amount = last.value % 2**32 if isinstance(last, Literal) and last.value is not None else None
        values = self._operands(instruction, of)
        return None if values is None else _low_bits(instruction.opcode, values, amount)
