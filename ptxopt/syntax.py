"""A PTX module as immutable values. `str()` of any of them is its PTX."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

TYPE_BITS: Mapping[str, int] = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    "f16": 16,
    "bf16": 16,
    "f32": 32,
    "tf32": 32,
    "f64": 64,
    "f32x2": 64,
    "b128": 128,
    "pred": 1,
    **dict.fromkeys(("f16x2", "bf16x2", "u16x2", "s16x2"), 32),
}


class PtxError(ValueError):
    """The text is not PTX, or exceeds a limit."""


@dataclass(frozen=True, slots=True)
class Name:
    """A register, a variable, a label or a function. `%tid.x` is one name, as is the sink `_`."""

    text: str
    negated: bool = False

    def __str__(self) -> str:
        return "!" + self.text if self.negated else self.text


@dataclass(frozen=True, slots=True)
class Literal:
    """A number, spelt as in the source. `value` is None unless it is an integer."""

    text: str
    value: int | None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Address:
    """`[base+offset]` or, not `bracketed`, a variable's address plus a constant. `[16]` has no base."""

    base: str | None
    offset: int = 0
    bracketed: bool = True
    adds_zero: bool = field(default=False, compare=False)  # `[a+0]`, for which a debug build has an addition

    def __str__(self) -> str:
        offset = f"+{self.offset}" if self.offset or self.adds_zero else ""
        text = str(self.offset) if self.base is None else self.base + offset
        return f"[{text}]" if self.bracketed else text


@dataclass(frozen=True, slots=True)
class Group:
    """Several operands as one: a vector `{a, b}`, a call's list `(a, b)`, or two results `a|b`."""

    kind: str  # "{", "(" or "|"
    items: tuple["Operand", ...]

    def __str__(self) -> str:
        if self.kind == "|":
            return "|".join(map(str, self.items))
        return self.kind + ", ".join(map(str, self.items)) + ("}" if self.kind == "{" else ")")


@dataclass(frozen=True, slots=True)
class Opaque:
    """Any other operand, such as a texture's coordinates or a constant expression."""

    text: str

    def __str__(self) -> str:
        return self.text


Operand = Name | Literal | Address | Group | Opaque


@dataclass(frozen=True, slots=True)
class Instruction:
    """A PTX instruction, with its predicate guard."""

    opcode: str
    modifiers: tuple[str, ...]  # without their dots
    operands: tuple[Operand, ...]
    guard: Name | None = None
    line: int = field(default=0, compare=False)

    @property
    def mnemonic(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    def __str__(self) -> str:
        guard = f"@{self.guard} " if self.guard else ""
        return f"{guard}{self.mnemonic}{' ' if self.operands else ''}{', '.join(map(str, self.operands))};"


@dataclass(frozen=True, slots=True)
class Label:
    """A branch target."""

    name: str

    def __str__(self) -> str:
        return f"{self.name}:"


@dataclass(frozen=True, slots=True)
class Directive:
    """Kept as it is written: `.version`, `.loc`, `.pragma`, a debug section, `.maxntid` and the like."""

    name: str  # without its dot
    text: str  # all that follows the name, with the semicolon if it has one

    @property
    def numbers(self) -> tuple[int, ...]:
        """The values of one like `.maxntid 256, 1, 1`."""
        return tuple(integer_value(word.strip()) for word in self.text.split(","))

    @property
    def used_bytes(self) -> int | None:
        """Of the pragma by which a compiler says which bytes of the next load, which it has widened, matter."""
        match = re.match(r'"used_bytes_mask\s+(0x[0-9a-fA-F]{1,8}|[1-9][0-9]{0,9})"', self.text)
        return int(match[1], 0) if match and self.name == "pragma" else None

    def __str__(self) -> str:
        return f".{self.name} {self.text}".rstrip()


@dataclass(frozen=True, slots=True)
class Variable:
    """One declared name: a register or a range of them, a parameter, or memory."""

    qualifiers: tuple[str, ...]  # in order and without their dots: ("extern", "shared", "align 16", "b8")
    name: str
    count: int | None = None  # `%r<5>` declares %r0 to %r4
    dimensions: tuple[int | None, ...] = ()  # None for `[]`
    initializer: str | None = None

    @property
    def space(self) -> str:
        """The first that is named: `.param .u64 .ptr .global` is a parameter."""
        return next((word for word in self.qualifiers if word in SPACES), "")

    @property
    def type(self) -> str | None:
        return next((word for word in self.qualifiers if word in TYPE_BITS), None)

    @property
    def lanes(self) -> int:
        return next((int(word[1]) for word in self.qualifiers if word in ("v2", "v4", "v8")), 1)

    @property
    def element_bytes(self) -> int:
        return max(TYPE_BITS.get(self.type or "", 64) // 8, 1) * self.lanes

    @property
    def nbytes(self) -> int:
        """0 where a dimension is left open."""
        size = self.element_bytes
        for dimension in self.dimensions:
            size *= dimension or 0
        return size

    @property
    def alignment(self) -> int:
        # After `.ptr`, an alignment is that of what is pointed at.
        own = self.qualifiers[: self.qualifiers.index("ptr")] if "ptr" in self.qualifiers else self.qualifiers
        return next((integer_value(word[6:]) for word in own if word.startswith("align ")), self.element_bytes)

    @property
    def declaration(self) -> str:
        """Without the semicolon, as in a list of parameters."""
        count = "" if self.count is None else f"<{self.count}>"
        dimensions = "".join(f"[{'' if size is None else size}]" for size in self.dimensions)
        initializer = "" if self.initializer is None else f" = {self.initializer}"
        return f".{' .'.join(self.qualifiers)} {self.name}{count}{dimensions}{initializer}"

    def __str__(self) -> str:
        return self.declaration + ";"


@dataclass(frozen=True, slots=True)
class Scope:
    """Braces. What is declared within them, labels too, hides what has the same name outside."""

    body: tuple["Statement", ...]

    def __str__(self) -> str:
        inner = (f"{line}\n" if isinstance(line, Label | Scope) else f"\t{line}\n" for line in self.body)
        return "{\n" + "".join(inner) + "}"

    def statements(self) -> Iterator["Statement"]:
        """All but the scopes, at any depth, in order."""
        for statement in self.body:
            if isinstance(statement, Scope):
                yield from statement.statements()
            else:
                yield statement


Statement = Instruction | Label | Directive | Variable | Scope


@dataclass(frozen=True, slots=True)
class Function:
    """A kernel or a device function, defined or only declared."""

    qualifiers: tuple[str, ...]  # ("visible", "entry")
    name: str
    returns: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: tuple[Directive, ...]  # `.maxntid`, `.maxnreg` and so on
    scope: Scope | None  # None: it is only declared here

    @property
    def is_kernel(self) -> bool:
        return "entry" in self.qualifiers

    def directive(self, name: str) -> Directive | None:
        return next((each for each in reversed(self.directives) if each.name == name), None)

    def __str__(self) -> str:
        returns = f" ({', '.join(each.declaration for each in self.returns)})" if self.returns else ""
        parameters = ",".join(f"\n\t{each.declaration}" for each in self.parameters)
        head = f".{' .'.join(self.qualifiers)}{returns} {self.name}({parameters}\n)"
        return "\n".join(["", head, *map(str, self.directives), str(self.scope or ";")])


@dataclass(frozen=True, slots=True)
class Module:
    """A whole PTX file."""

    items: tuple[Directive | Variable | Function, ...]

    @property
    def kernels(self) -> dict[str, Function]:
        return {item.name: item for item in self.items if isinstance(item, Function) and item.is_kernel and item.scope}

    def __str__(self) -> str:
        return "".join(f"{item}\n" for item in self.items)


SPACES = frozenset(("reg", "sreg", "param", "local", "shared", "global", "const", "tex"))


def integer_value(text: str) -> int:
    """As C spells integers. Raises ValueError for anything else."""
    digits = text.rstrip("uU").lstrip("+-")
    value = int(digits, 8 if digits[:1] == "0" and digits[1:2].isdigit() else 0)
    return -value if text.startswith("-") else value
