"""What a statement reads and writes, and whether anything may move across it."""

import functools
import re
from dataclasses import dataclass

from ptxopt.operands import IDENTIFIER
from ptxopt.syntax import TYPE_BITS, Address, Directive, Group, Instruction, Name, Opaque, Operand, Scope, Variable

# Each computes its first operand from the others, and does nothing else.
PURE = frozenset(
    "abs add addc and bfe bfi bfind bmsk brev clz cnot copysign cos cvt cvta div dp2a dp4a ex2 fma isspacep lg2 lop3 "
    "mad mad24 madc max min mov mul mul24 neg not or popc prmt rcp rem rsqrt sad selp set setp shf shl shr sin slct "
    "sqrt sub subc szext tanh testp xor".split()
)
# These stay put, but are known to write their first operand alone, or nothing.
_WRITES_FIRST = frozenset("ld ldu atom shfl vote match redux activemask mma ldmatrix".split())
_WRITES_NOTHING = frozenset("st red prefetch bra brx ret exit membar fence trap".split())
_SPACES = frozenset(("global", "shared", "local", "const", "param"))
_PLAIN = re.compile(
    r"v[248]|nc|weak|c[agsv]|lu|w[bt]|L[12]::\w+|(global|shared|local|const|param)(::(cta|entry|func))?"
)
_CHANGING = ("%clock", "%globaltimer", "%pm", "%smid", "%warpid")
_CARRY = "carry flag"


@dataclass(frozen=True, slots=True)
class Reach:
    """A plain load's or store's kind of access."""

    stores: bool
    space: str | None  # None: generic
    type: str
    lanes: int

    @property
    def element_bytes(self) -> int:
        return TYPE_BITS[self.type] // 8

    @property
    def nbytes(self) -> int:
        return self.element_bytes * self.lanes


def names_in(operand: Operand) -> list[str]:
    """A vector register's component counts as the whole register."""
    if isinstance(operand, Name):
        return [operand.text.partition(".")[0]]
    if isinstance(operand, Group):
        return [name for item in operand.items for name in names_in(item)]
    if isinstance(operand, Address):
        return [operand.base] if operand.base else []
    return re.findall(IDENTIFIER, operand.text) if isinstance(operand, Opaque) else []


@functools.lru_cache(maxsize=1 << 10)
def reach_of(opcode: str, modifiers: tuple[str, ...]) -> Reach | None:
    """None for anything but a load or store that is neither volatile nor ordered, nor has an unknown modifier."""
    types = [word for word in modifiers if word in TYPE_BITS]
    if opcode not in ("ld", "st") or len(types) != 1 or not all(_PLAIN.fullmatch(w) or w in types for w in modifiers):
        return None
    space = next((word.partition(":")[0] for word in modifiers if word.partition(":")[0] in _SPACES), None)
    lanes = next((int(word[1]) for word in modifiers if word in ("v2", "v4", "v8")), 1)
    return Reach(opcode == "st", space, types[0], lanes)


def address_of(instruction: Instruction) -> Address | None:
    """Of a load or a store."""
    operands, at = instruction.operands, int(instruction.opcode != "st")
    return address if len(operands) >= 2 and isinstance(address := operands[at], Address) else None


def instruction_effects(instruction: Instruction) -> tuple[list[str], list[str], bool]:
    """The registers that it may write, the names that it reads, and whether it is pinned."""
    opcode, operands = instruction.opcode, instruction.operands
    if opcode in PURE or opcode in _WRITES_FIRST:
        writes, sources = names_in(operands[0]) if operands else [], operands[1:]
    elif opcode in _WRITES_NOTHING:
        writes, sources = [], operands
    else:
        writes, sources = [n for each in operands if not isinstance(each, Address) for n in names_in(each)], operands
    reads = [name for operand in sources for name in names_in(operand)]
    if instruction.guard:
        reads.append(instruction.guard.text)
    if opcode in ("addc", "subc", "madc"):
        reads.append(_CARRY)
    if "cc" in instruction.modifiers:
        writes.append(_CARRY)
    if opcode in PURE:
        return writes, reads, opcode in ("mov", "cvt") and any(name.startswith(_CHANGING) for name in reads)
    plain = reach_of(opcode, instruction.modifiers) is not None and address_of(instruction) is not None
    return writes, reads, not (plain or opcode == "prefetch")


def scope_effects(scope: Scope) -> tuple[list[str], list[str]] | None:
    """For inline assembly that only computes, what it writes and reads outside itself. None for any other."""
    own: set[str] = set()
    writes: list[str] = []
    reads: list[str] = []
    for statement in scope.body:
        if isinstance(statement, Variable) and statement.space == "reg":
            own.add(statement.name if statement.count is None else "")
        elif isinstance(statement, Instruction) and statement.opcode in PURE:
            its_writes, its_reads, pinned = instruction_effects(statement)
            if pinned:
                return None
            writes += [name for name in its_writes if name not in own]
            reads += [name for name in its_reads if name not in own]
        elif not (isinstance(statement, Directive) and statement.name == "loc"):
            return None
    return writes, reads
