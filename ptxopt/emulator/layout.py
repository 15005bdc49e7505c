"""Where a module's variables lie, and what they hold at first."""

import dataclasses
import re
import struct
from collections.abc import Iterable, Mapping

import numpy as np

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.memory import Bytes, Memory
from ptxopt.emulator.native import CONSTANT, FUNCTION, WINDOW_BITS
from ptxopt.operands import parse_operand
from ptxopt.syntax import TYPE_BITS, Function, Literal, Module, Variable, integer_value

# Between shared arrays, so that overrunning one is caught. It keeps each array on the banks that it had.
_SHARED_GAP = 1024
_RESERVED = (512, 512)  # the start and the size of what the driver keeps; it ends at memory.c's RESERVED_END
_POINTER = re.compile(r"(?:(0x[0-9A-Fa-f]+)\s*\()?\s*(generic\s*\()?\s*([\w$%]+)\s*\)?\s*(?:\+\s*(-?\w+))?\s*\)?")


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // max(alignment, 1)) * max(alignment, 1)


def offsets(variables: Iterable[Variable]) -> tuple[list[int], int]:
    """Each variable's offset when they are laid end to end, and the size of them all."""
    found, end = [], 0
    for variable in variables:
        found.append(aligned(end, variable.alignment))
        end = found[-1] + variable.nbytes
    return found, end


def literal_bits(literal: Literal, type_name: str) -> int:
    """A literal as the bits of an operand of this type."""
    bits, text = TYPE_BITS[type_name], literal.text.lower()
    if literal.value is not None and type_name not in ("f32", "f64"):
        return int(bool(literal.value)) if bits == 1 else literal.value % 2**bits
    digits = text.lstrip("+-")
    if literal.value is not None or digits[:2] not in ("0f", "0d"):
        value = float(text if literal.value is None else literal.value)
    elif 4 * len(digits[2:]) == bits:
        return int(digits[2:], 16) ^ (text.startswith("-") << (bits - 1))
    else:
        (value,) = struct.unpack(">f" if digits[1] == "f" else ">d", bytes.fromhex(digits[2:]))
        value = -value if text.startswith("-") else value
    if bits not in (32, 64):
        raise UnsupportedError(f"a floating-point literal of the type .{type_name}")
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(value, f"<f{bits // 8}").tobytes(), "little")


def _elements(variable: Variable) -> list[str]:
    if (variable.initializer or "").count("{") > 1 and len(variable.dimensions) + (variable.lanes > 1) > 1:
        rows = re.findall(r"\{([^{}]*)\}", variable.initializer or "")
        length = variable.lanes if variable.lanes > 1 else variable.dimensions[-1] or 0
        return [word for row in rows for word in (row.split(",") + ["0"] * length)[:length]]
    return [word for word in re.split(r"[{},]", variable.initializer or "") if word.strip()]


def _sized(variable: Variable) -> Variable:
    """With an open first dimension taken from the initializer."""
    if variable.dimensions[:1] != (None,):
        return variable
    row = dataclasses.replace(variable, dimensions=variable.dimensions[1:]).nbytes * variable.lanes
    rows = -(-len(_elements(variable)) * variable.element_bytes // max(row, 1))
    return dataclasses.replace(variable, dimensions=(rows, *variable.dimensions[1:]))


class Globals:
    """A loaded module's global and constant variables, and its functions' addresses."""

    def __init__(self, module: Module, memory: Memory) -> None:
        self._memory = memory
        functions = dict.fromkeys(item.name for item in module.items if isinstance(item, Function))
        self.function_addresses = {name: (FUNCTION << WINDOW_BITS) + 16 * at for at, name in enumerate(functions)}
        declared = [item for item in module.items if isinstance(item, Variable)]
        for function in (item for item in module.items if isinstance(item, Function) and item.scope):
            declared += [each for each in function.scope.statements() if isinstance(each, Variable)]  # type: ignore[union-attr]
        variables = [_sized(each) for each in declared if each.space in ("global", "const") and each.type]
        constants = [each for each in variables if each.space == "const"]
        places, size = offsets(constants)
        self.constant_bank = np.zeros(size + 1, np.uint8)[:size]
        self.addresses: dict[str, int] = {}  # in the variable's own space
        self.contents: dict[str, Bytes] = {}
        self._constants = {each.name for each in constants}
        for variable, place in zip(constants, places, strict=True):
            self.addresses[variable.name] = place
            self.contents[variable.name] = self.constant_bank[place : place + variable.nbytes]
        for variable in (each for each in variables if each.space == "global"):
            self.contents[variable.name] = np.zeros(variable.nbytes, np.uint8)
            self.addresses[variable.name] = memory.adopt(self.contents[variable.name], variable.name).address
        self.pointed_at: set[str] = set()  # the functions that an initializer names
        for variable in variables:
            if variable.initializer is not None:
                width = variable.element_bytes // variable.lanes
                words = (self._initial(word.strip(), variable) % 256**width for word in _elements(variable))
                content = b"".join(word.to_bytes(width, "little") for word in words)[: variable.nbytes]
                self.contents[variable.name][: len(content)] = np.frombuffer(content, np.uint8)

    def free(self) -> None:
        for name in self.addresses.keys() - self._constants:
            self._memory.free(self.addresses[name])

    def _initial(self, word: str, variable: Variable) -> int:
        if word.isdigit() and (word == "0" or word[0] != "0") and (variable.type or "")[0] in "bus":
            return int(word)  # tables of bytes can be long
        if isinstance(literal := parse_operand(word), Literal):
            return literal_bits(literal, variable.type or "")
        known = {**self.function_addresses, **self.addresses}
        if not (match := _POINTER.fullmatch(word)) or match[3] not in known:
            raise UnsupportedError(f"the emulator cannot work out {word!r} in the initializer of {variable.name}")
        mask, generic, name, offset = match.groups()
        self.pointed_at |= {name} & self.function_addresses.keys()
        address = known[name] + integer_value(offset or "0")
        address += CONSTANT << WINDOW_BITS if generic and name in self._constants else 0
        return (address & int(mask, 16)) // (int(mask, 16) & -int(mask, 16)) if mask else address


class SharedLayout:
    """One kernel's shared memory. Arrays get their places as the translation meets them."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, int]] = {}
        self._end = _SHARED_GAP
        self.static_bytes = 0
        self._dynamic_alignment = 16
        self.is_exact = (
            False  # whether dynamic memory follows the static as closely as on a GPU, which swizzles can tell
        )

    def place(self, variable: Variable) -> str:
        """The variable's address, as C."""
        if "extern" in variable.qualifiers or None in variable.dimensions:
            self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
            return "DYNAMIC_SHARED"
        if id(variable) not in self._places:
            self.static_bytes = aligned(self.static_bytes, variable.alignment)
            start = aligned(self._end, _SHARED_GAP) + _SHARED_GAP + self.static_bytes % _SHARED_GAP
            self._places[id(variable)] = (start, variable.nbytes)
            self.static_bytes, self._end = self.static_bytes + variable.nbytes, start + variable.nbytes
        return str(self._places[id(variable)][0])

    def reserved(self) -> int:
        """The address of the memory in which a group of several warps meets."""
        return self._places.setdefault(0, _RESERVED)[0]

    @property
    def dynamic_start(self) -> int:
        skew = aligned(self.static_bytes, self._dynamic_alignment) % _SHARED_GAP if self.is_exact else 0
        return aligned(self._end, _SHARED_GAP) + _SHARED_GAP + skew

    def occupied(self, dynamic_bytes: int) -> bytes:
        """For each byte of the span, whether it belongs to an array."""
        flags = bytearray(self.dynamic_start + dynamic_bytes)
        for start, size in (*self._places.values(), (self.dynamic_start, dynamic_bytes)):
            flags[start : start + size] = b"\1" * size
        return bytes(flags)


SPACE_NAMES: Mapping[str, str] = {
    "global": "GLOBAL",
    "shared": "SHARED",
    "shared::cta": "SHARED",
    "shared::cluster": "SHARED",
    "local": "LOCAL",
    "const": "CONSTANT",
    "param": "PARAMETER",
    "param::entry": "PARAMETER",
    "param::func": "PARAMETER",
}
