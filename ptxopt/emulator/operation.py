"""One instruction on its way to C: its modifiers, and its operands as C expressions.

Every register is a `u64`, whose bits above the register's width are zero.
"""

from collections.abc import Callable, Collection

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.layout import literal_bits
from ptxopt.emulator.symbols import SymbolTable, items
from ptxopt.syntax import TYPE_BITS, Address, Group, Instruction, Literal, Name, Operand

FLOATS = ("f16", "bf16", "f16x2", "bf16x2", "tf32", "f32", "f32x2", "f64")
Handler = Callable[["Operation"], str]

# For each opcode, its translation for integer and untyped forms, and that for floating-point ones. An opcode may be
# followed by its first modifiers, where those make another instruction of it.
HANDLERS: dict[tuple[str, bool], Handler] = {}
_FAMILIES: set[str] = set()  # the opcodes that have such
_MOST_NAMING_MODIFIERS = 3


def handles(*opcodes: str, floats: bool | None = None) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        kinds = (False, True) if floats is None else (floats,)
        HANDLERS.update({(opcode, kind): handler for opcode in opcodes for kind in kinds})
        _FAMILIES.update(opcode.partition(".")[0] for opcode in opcodes if "." in opcode)
        return handler

    return register


def c_integer(type_name: str) -> str:
    return f"{'s' if type_name[0] == 's' else 'u'}{max(TYPE_BITS[type_name], 8)}"


class Operation:
    """An instruction being translated to C. A modifier that its handler does not take makes it unsupported."""

    def __init__(self, instruction: Instruction, symbols: SymbolTable) -> None:
        self.symbols, self.opcode, self.line = symbols, instruction.opcode, instruction.line
        self.operands, self.modifiers = instruction.operands, instruction.modifiers
        self.types = [word for word in instruction.modifiers if word in TYPE_BITS]
        self._left = [word for word in instruction.modifiers if word not in TYPE_BITS]

    def translate(self) -> str:
        is_float = bool(self.types) and self.types[-1] in FLOATS
        for count in range(_MOST_NAMING_MODIFIERS if self.opcode in _FAMILIES else 0, -1, -1):
            if handler := HANDLERS.get((".".join([self.opcode, *self._left[:count]]), is_float)):
                del self._left[:count]
                break
        if handler is None or "b128" in self.types:
            raise UnsupportedError("this instruction")
        code = handler(self)
        if self._left:
            raise UnsupportedError(f"its modifier .{self._left[0]}")
        return code

    @property
    def type(self) -> str:
        if not self.types:
            raise UnsupportedError("its type")
        return self.types[-1]

    @property
    def width(self) -> int:
        return TYPE_BITS[self.type]

    def take(self, *choices: str) -> str | None:
        """The first modifier that is one of these, or None."""
        for word in self._left:
            if word in choices:
                self._left.remove(word)
                return word
        return None

    def require(self, *choices: str) -> str:
        if (word := self.take(*choices)) is None:
            raise UnsupportedError(f"a form without .{' or .'.join(choices)}")
        return word

    def ignore(self, words: Collection[str], prefixes: tuple[str, ...] = ()) -> None:
        """For modifiers that cannot change a result here, such as cache hints."""
        self._left = [word for word in self._left if word not in words and not word.startswith(prefixes)]

    def expect(self, *counts: int) -> None:
        if len(self.operands) not in counts:
            raise UnsupportedError(f"a form with {len(self.operands)} operands")

    def bits(self, operand: Operand, type_name: str) -> str:
        """The operand as a `u64`."""
        match operand:
            case Name():
                return (
                    f"(u64)!{self.symbols.value(operand.text)}" if operand.negated else self.symbols.value(operand.text)
                )
            case Literal():
                return f"{literal_bits(operand, type_name)}ull"
            case Address(bracketed=False):
                return self.address(operand)
            case Group(kind="{" | "(", items=(only,)):
                return self.bits(only, type_name)
        raise UnsupportedError(f"the operand {operand}")

    def integer(self, index: int, type_name: str | None = None) -> str:
        """An operand, extended to 64 bits as its type says."""
        return self.extended(self.bits(self.operands[index], type_name or self.type), type_name or self.type)

    @staticmethod
    def extended(bits: str, type_name: str) -> str:
        return f"(({c_integer(type_name)[0]}64)({c_integer(type_name)})({bits}))"

    def address(self, operand: Operand) -> str:
        if not isinstance(operand, Address):
            raise UnsupportedError(f"the address {operand}")
        return f"({self.symbols.value(operand.base) if operand.base else 0} + {operand.offset % 2**64}ull)"

    def assign(self, operand: Operand, bits: str) -> str:
        (only, *more) = items(operand)
        if more or not isinstance(only, Name):
            raise UnsupportedError(f"the destination {operand}")
        return f"(void)({bits});" if only.text == "_" else self.symbols.assignment(only.text, bits)

    def result(self, value: str, type_name: str | None = None) -> str:
        """Assign to the first operand. A register that is wider than the type gets the value extended."""
        type_name = type_name or self.type
        return self.assign(self.operands[0], value if type_name == "pred" else self.extended(value, type_name))
