"""The tensor cores' instructions: mma, wmma, ldmatrix and stmatrix."""

import re
from collections.abc import Sequence

from ptxopt.emulator.accesses import site_of
from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.operation import Operation, handles
from ptxopt.emulator.symbols import items
from ptxopt.syntax import Operand

ELEMENT_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64, "s32": 32, "s8": 8, "u8": 8, "s4": 4, "u4": 4}
ELEMENT_BITS |= {"e4m3": 8, "e5m2": 8}
_MOST_REGISTERS = 8  # of one fragment, as in fragments_t


def shape_of(op: Operation) -> tuple[int, ...]:
    op.ignore(("sync", "aligned"))
    word = op.require(*(each for each in op.modifiers if re.fullmatch(r"m\d+n\d+(k\d+)?", each)), "m16n8k16")
    return tuple(map(int, re.findall(r"\d+", word)))


def element_types(op: Operation) -> list[str]:
    op.ignore(ELEMENT_BITS)
    return [word for word in op.modifiers if word in ELEMENT_BITS]


def _slots(operand: Operand, type_name: str) -> int:
    if len(items(operand)) > _MOST_REGISTERS:
        raise UnsupportedError("so large a fragment")
    return len(items(operand)) * max(1, 32 // ELEMENT_BITS[type_name])


def _values(op: Operation, operand: Operand, type_name: str) -> str:
    literal_type = type_name if type_name in ("f32", "f64") else "b32"
    return "{" + ", ".join(op.bits(each, literal_type) for each in items(operand)) + "}"


def _assigned(op: Operation, operand: Operand, array: str) -> str:
    return " ".join(op.assign(each, f"{array}[{at}]") for at, each in enumerate(items(operand)))


def _product(op: Operation, types: Sequence[str], sparsity: str, is_opaque: bool) -> str:
    (m, n, k), (d, a, b, c) = shape_of(op), types
    op.take("rn")
    saturates, slots = (
        int(bool(op.take("satfinite"))),
        [_slots(*pair) for pair in zip(op.operands, types, strict=False)],
    )
    expected = [m * n // 32, m * k // (64 if sparsity != "DENSE" else 32), n * k // 32, m * n // 32]
    if (
        (slots[::3] != expected[::3])
        or (not is_opaque and slots != expected)
        or k > 128
        or (sparsity != "DENSE" and a == "tf32")
    ):
        raise UnsupportedError("this shape for these types")
    kinds = ", ".join(f"E_{each.upper()}" for each in (a, b, c, d))
    given = [_values(op, *pair) for pair in zip(op.operands[1:4], types[1:], strict=True)]
    given += [op.integer(at, "u32") for at in range(4, len(op.operands))]
    fields = f"{m}, {n}, {k}, {kinds}, {slots[1]}, {slots[2]}, {sparsity}, {saturates}, {int(is_opaque)}"
    return (
        f"static const product_t product = {{{fields}}}; "
        f"fragments_t own = {{{', '.join(given)}}}; emu_multiply(t, {op.line}, &product, &own); "
        + _assigned(op, op.operands[0], "own.d")
    )


@handles("mma")
def _multiply(op: Operation) -> str:
    sparsity = {None: "DENSE", "sp": "ANY_METADATA"}.get(op.take("sp", "sp::ordered_metadata"), "ORDERED_METADATA")
    op.expect(4 if sparsity == "DENSE" else 6)
    op.take("kind::f8f6f4")  # whose narrower types are left over, and so refused
    op.require("row")
    op.require("col")
    return _product(op, element_types(op), sparsity, is_opaque=False)


@handles("wmma")
def _warp_matrix(op: Operation) -> str:
    action, types = op.require("mma", "load", "store"), element_types(op)
    if action == "mma":
        op.expect(4)
        op.ignore(("row", "col"))
        return _product(op, [types[0], "f16", "f16", types[1]] if len(types) == 2 else types, "DENSE", is_opaque=True)
    op.expect(2, 3)
    which, is_by_rows, (m, n, k), (kind,) = (
        op.require(*"abcd"),
        op.require("row", "col") == "row",
        shape_of(op),
        types,
    )
    count, length = {"a": (m, k), "b": (n, k)}.get(which, (m, n))
    is_turned = is_by_rows == (which == "b")
    fragment, address = op.operands[:2] if action == "load" else op.operands[1::-1]
    stride = op.integer(2, "u32") if op.operands[2:] else count if is_turned else length
    sizes = [_slots(fragment, kind), length, count * length, int(is_turned), int(action == "store")]
    given = _values(op, fragment, kind) if action == "store" else "{0}"
    site = site_of(op, address, max(1, ELEMENT_BITS[kind] // 8), "PLAIN")
    return (
        f"static const tile_t tile = {{E_{kind.upper()}, {str(sizes)[1:-1]}}}; u64 own[8] = {given}; "
        f"emu_move_fragment({site}, &tile, {stride}, own); {_assigned(op, fragment, 'own') * (action == 'load')}"
    )


@handles("movmatrix")
def _transpose(op: Operation) -> str:
    op.expect(2)
    op.require("trans")
    if shape_of(op) != (8, 8) or op.type != "b16":
        raise UnsupportedError("this shape for this type")
    return op.assign(op.operands[0], f"emu_transpose(t, {op.line}, {op.integer(1, 'b32')})")


@handles("ldmatrix", "stmatrix")
def _move_matrices(op: Operation) -> str:
    op.expect(2)
    fragment, address = op.operands if op.opcode == "ldmatrix" else op.operands[::-1]
    count, is_transposed = int(op.require("x1", "x2", "x4")[1]), int(bool(op.take("trans")))
    shape, size = shape_of(op), len(items(fragment))
    if op.type == "b8" and is_transposed and op.opcode == "ldmatrix" and shape == (16, 16) and size == 2 * count:
        call = f"emu_load_bytes({site_of(op, address, 16, 'PLAIN')}, {count}, own);"
        return f"u32 own[4]; {call} {_assigned(op, fragment, 'own')}"
    if op.type == "b8" and is_transposed and op.opcode == "stmatrix" and shape == (16, 8) and size == count:
        return f"u32 own[] = {_values(op, fragment, 'b32')}; emu_store_bytes({site_of(op, address, 16, 'PLAIN')}, {count}, own);"
    if shape != (8, 8) or op.type != "b16" or size != count:
        raise UnsupportedError("this shape for this type")
    given = f"{site_of(op, address, 16, 'PLAIN')}, {count}, {is_transposed}, own"
    if op.opcode == "stmatrix":
        return f"u32 own[] = {_values(op, fragment, 'b32')}; emu_store_matrices({given});"
    return f"u32 own[4]; emu_load_matrices({given}); {_assigned(op, fragment, 'own')}"
