"""Each address as a sum of unknowns and a constant. Two sums of one block with the same unknowns differ by
just their constants."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ptxopt.analysis import known_bits as bits
from ptxopt.analysis.aliasing import Access
from ptxopt.analysis.blocks import Block, Item, Node, looping_blocks
from ptxopt.analysis.effects import PURE, address_of, reach_of
from ptxopt.analysis.known_bits import LowBits
from ptxopt.analysis.registers import Registers, is_integer_arithmetic
from ptxopt.syntax import TYPE_BITS, Address, Instruction, Literal, Name, Operand

_MAX_TERMS = 8

Terms = tuple[tuple[int, int], ...]  # (unknown, factor)


class AffineSum(NamedTuple):
    """An integer as an affine sum of unknowns and a constant."""

    terms: Terms
    constant: int


def _signed(value: int, width: int) -> int:
    return (value + (1 << (width - 1))) % (1 << width) - (1 << (width - 1))


def _combine(a: AffineSum, b: AffineSum, factor: int, width: int) -> AffineSum:
    """a + factor * b, modulo 2 ** width."""
    constant = _signed(a.constant + factor * b.constant, width)
    if not b.terms:
        return AffineSum(a.terms, constant)
    factors = dict(a.terms)
    for unknown, its_factor in b.terms:
        factors[unknown] = _signed(factors.get(unknown, 0) + factor * its_factor, width)
    return AffineSum(tuple(sorted(term for term in factors.items() if term[1])), constant)


_ZERO = AffineSum((), 0)


class _Sums:
    def __init__(self, registers: Registers) -> None:
        self._registers = registers
        self._numbers: dict[Hashable, int] = {}
        self._low_bits: list[LowBits] = []
        self._lasting: set[int] = set()  # the unknowns that are the same throughout a thread's life
        self._fixed: dict[str, AffineSum] = {}  # registers that get one value, in lasting unknowns
        self._here: dict[str, AffineSum] = {}  # all others, in the current block

    def _unknown(self, key: Hashable, low_bits: LowBits, lasting: bool) -> AffineSum:
        """The same key, other than None, gives the same unknown."""
        if key is None or key not in self._numbers:
            self._numbers[key] = len(self._low_bits)
            self._low_bits.append(low_bits)
            if lasting:
                self._lasting.add(self._numbers[key])
        return AffineSum(((self._numbers[key], 1),), 0)

    def _lasts(self, *sums: AffineSum) -> bool:
        return all(unknown in self._lasting for each in sums for unknown, _ in each.terms)

    def low_bits(self, value: AffineSum) -> LowBits:
        total = bits.known(bits.MAX_KNOWN, value.constant)
        for unknown, factor in value.terms:
            total = bits.add(total, bits.multiply(self._low_bits[unknown], bits.known(bits.MAX_KNOWN, factor)))
        return total

    def _named(self, name: str) -> AffineSum:
        if (value := self._here.get(name) or self._fixed.get(name)) is None:
            if name.partition(".")[0] in self._registers.definitions:
                value = self._unknown(None, self._registers.low_bits(name), lasting=False)
                if "." not in name:
                    self._here[name] = value
            else:  # a variable, or a special register; those that change are read only by pinned nodes
                value = self._unknown(name, self._registers.low_bits(name), lasting=True)
        return value

    def _operand(self, operand: Operand) -> AffineSum:
        if isinstance(operand, Literal) and operand.value is not None:
            return AffineSum((), operand.value)
        if isinstance(operand, Name) and not operand.negated:
            return self._named(operand.text)
        if isinstance(operand, Address):
            return _combine(self._named(operand.base) if operand.base else _ZERO, AffineSum((), operand.offset), 1, 64)
        return self._unknown(None, bits.NOTHING_KNOWN, lasting=False)

    def _widened(self, value: AffineSum, type_name: str) -> AffineSum:
        """A narrow sum may wrap round, so only the constant within its known low bits can be taken out of it."""
        width = TYPE_BITS[type_name]
        if not value.terms:
            return AffineSum(
                (), _signed(value.constant, width) if type_name[0] == "s" else value.constant % (1 << width)
            )
        count, low = self.low_bits(value)
        count = min(count, width - 1)
        low %= 1 << count
        rest = AffineSum(value.terms, _signed(value.constant - low, width))
        return AffineSum(self._unknown((type_name, rest), (count, 0), self._lasts(rest)).terms, low)

    def _linear(self, instruction: Instruction, values: list[AffineSum]) -> AffineSum | None:
        opcode, types = instruction.opcode, [word for word in instruction.modifiers if word in TYPE_BITS]
        width = TYPE_BITS[types[0]]
        if "wide" in instruction.modifiers:
            values, width = [*(self._widened(value, types[0]) for value in values[:2]), *values[2:]], 2 * width
        match opcode, values:
            case "mov" | "cvta", [a]:
                return a
            case "cvt", [a] if len(types) == 2 and types[0][1:] == "64":
                return a if types[1][1:] == "64" else self._widened(a, types[1])
            case "add" | "sub", [a, b]:
                return _combine(a, b, 1 if opcode == "add" else -1, width)
            case ("mul", [a, b]) | ("mad", [a, b, _]) if not (a.terms and b.terms):
                scaled, factor = (a, b.constant) if a.terms else (b, a.constant)
                return _combine(values[2] if opcode == "mad" else _ZERO, scaled, factor, width)
            case "mad", [a, b, c]:
                product = bits.multiply(self.low_bits(a), self.low_bits(b))
                return _combine(c, self._unknown((width, a, b), product, self._lasts(a, b)), 1, width)
            case "shl", [a, AffineSum((), amount)] if 0 <= amount < width:
                return _combine(_ZERO, a, 1 << amount, width)
            case "or", [a, AffineSum((), mask)] if 0 <= mask < 1 << (low := self.low_bits(a))[0]:
                return _combine(a, AffineSum((), mask & ~low[1]), 1, width)
        return None

    def _result(self, node: Node, name: str, loops: bool) -> AffineSum:
        instruction, low_bits = node.statement, self._registers.low_bits(name)
        if not (isinstance(instruction, Instruction) and instruction.guard is None and not node.pinned):
            return self._unknown(None, low_bits, lasting=not loops)
        if instruction.opcode not in PURE or not is_integer_arithmetic(instruction) or instruction.opcode.endswith("c"):
            return self._unknown(None, low_bits, lasting=not loops)
        values = [self._operand(operand) for operand in instruction.operands[1:]]
        linear = self._linear(instruction, values)
        if linear is not None and len(linear.terms) <= _MAX_TERMS:
            return linear
        # Equal computations on equal values share an unknown.
        return self._unknown((instruction.mnemonic, *values), low_bits, self._lasts(*values))

    def annotate(self, block: Block, loops: bool) -> None:
        self._here = {}
        for node in block:
            if not node.pinned and isinstance(node.statement, Instruction) and node.statement.opcode in ("ld", "st"):
                node.access = self._access(node.statement)
            if not self._registers.feeds_an_address(node):
                for name in node.writes:
                    self._here.pop(name, None)
                continue
            for name, value in [(name, self._result(node, name, loops)) for name in node.writes]:
                self._here[name] = value
                if len(self._registers.definitions[name]) == 1 and self._lasts(value):
                    self._fixed[name] = value

    def _access(self, instruction: Instruction) -> Access:
        reach, address = reach_of(instruction.opcode, instruction.modifiers), address_of(instruction)
        assert reach is not None and address is not None
        value = self._operand(address)
        origins = self._registers.origins_of(address.base or "")
        return Access(reach, value.terms, value.constant, self.low_bits(value), origins)


def annotate_accesses(items: Sequence[Item], registers: Registers) -> None:
    """Give each plain load and store its `access`."""
    sums = _Sums(registers)
    for item, loops in zip(items, looping_blocks(items), strict=True):
        if isinstance(item, tuple):
            sums.annotate(item, loops)
