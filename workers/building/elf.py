"""The little that toolchains need to read from a 64-bit, little-endian ELF file."""

import struct
from dataclasses import dataclass

from farm.records.measurement import CandidateError

_HEADER = struct.Struct("<40xQ10xHHH")
_SECTION = struct.Struct("<IIQQQQI20x")
_SYMBOL = struct.Struct("<IBxH16x")
_NOTE, _NO_BITS, _DYNAMIC_SYMBOLS = 7, 8, 11
_ALLOCATED, _EXECUTABLE = 2, 4
_FUNCTION_TYPES = (0, 2, 10)  # untyped (from assembly), plain, indirect


@dataclass(frozen=True)
class Section:
    """One section of an ELF file."""

    name: str
    type: int
    flags: int
    address: int
    size: int
    link: int
    content: bytes


def _string(table: bytes, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode(errors="replace")


def sections(binary: bytes) -> list[Section]:
    if not binary.startswith(b"\x7fELF\x02\x01"):
        raise CandidateError("compile_error", "the compiler's output is no 64-bit ELF file; check `flags`")
    table, stride, count, names_index = _HEADER.unpack_from(binary)
    rows = [_SECTION.unpack_from(binary, table + index * stride) for index in range(count)]
    names = binary[rows[names_index][4] :]
    return [
        Section(
            _string(names, name),
            kind,
            flags,
            address,
            size,
            link,
            b"" if kind == _NO_BITS else binary[offset : offset + size],
        )
        for name, kind, flags, address, offset, size, link in rows
    ]


def loaded_sections(binary: bytes) -> list[Section]:
    """What ends up in memory: no debug information, symbol table or build id."""
    return [section for section in sections(binary) if section.flags & _ALLOCATED and section.type != _NOTE]


def code_bytes(binary: bytes) -> int:
    return sum(section.size for section in sections(binary) if section.flags & _EXECUTABLE)


def exported_functions(binary: bytes) -> set[str]:
    everything = sections(binary)
    return {
        _string(everything[table.link].content, name)
        for table in everything
        if table.type == _DYNAMIC_SYMBOLS
        for name, info, defined_in in _SYMBOL.iter_unpack(table.content)
        if defined_in and info & 0xF in _FUNCTION_TYPES
    }
