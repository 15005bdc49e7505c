"""The instructions of a warpgroup: wgmma and setmaxnreg."""

import collections
import math
from collections.abc import Iterator

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.layout import aligned
from ptxopt.emulator.matrices import ELEMENT_BITS, element_types, shape_of
from ptxopt.emulator.operation import Operation, handles
from ptxopt.emulator.symbols import items
from ptxopt.syntax import Function, Group, Instruction, Literal, Operand

_REGISTERS_IN_A_MULTIPROCESSOR, _MOST_REGISTERS, _GRANULE = 1 << 16, 256, 8


def _instructions(function: Function) -> Iterator[Instruction]:
    return (
        (each for each in function.scope.statements() if isinstance(each, Instruction)) if function.scope else iter(())
    )


def tagged_registers(function: Function) -> set[str]:
    """The names of those that a wgmma uses, and of those that `mov` copies its accumulators to."""
    products = [each for each in _instructions(function) if each.opcode == "wgmma" and each.operands[2:]]
    copies = collections.defaultdict[str, list[str]](list)
    for each in _instructions(function) if products else ():
        if each.opcode == "mov" and len(each.operands) == 2:
            for source in items(each.operands[1]):
                copies[str(source)] += map(str, items(each.operands[0]))
    found, waiting = set[str](), [str(name) for each in products for name in items(each.operands[0])]
    while waiting:
        found.add(name := waiting.pop())
        waiting += copies.pop(name, ())
    return found | {
        str(name) for each in products if isinstance(each.operands[1], Group) for name in items(each.operands[1])
    }


def registers_at_entry(kernel: Function) -> int:
    """Of each thread, as ptxas settles them for setmaxnreg. Where it cannot, it ignores the instruction: that is 0."""
    most, blocks = kernel.directive("maxnreg"), kernel.directive("minnctapersm")
    threads = kernel.directive("reqntid") or kernel.directive("maxntid")
    if most:
        limit = aligned(most.numbers[0], _GRANULE)
    elif threads and blocks:
        resident = aligned(aligned(math.prod(threads.numbers), 32) * blocks.numbers[0], 128)
        limit = _REGISTERS_IN_A_MULTIPROCESSOR // resident // _GRANULE * _GRANULE
    else:
        return 0
    asked = (count for each in _instructions(kernel) if each.opcode == "setmaxnreg" for count in each.operands)
    return min(limit, max((each.value or 0 for each in asked if isinstance(each, Literal)), default=_MOST_REGISTERS))


def _places(op: Operation, name: str, operand: Operand, count: int) -> str:
    if len(items(operand)) != count:
        raise UnsupportedError(f"{len(items(operand))} registers in a fragment of {count}")
    places = ", ".join(str(op.symbols.tagged_place(str(each))) for each in items(operand))
    return f"static const u16 {name}[] = {{{places}}}; "


def _constant(operand: Operand) -> int:
    if not isinstance(operand, Literal) or operand.value is None:
        raise UnsupportedError(f"{operand} in the place of a constant")
    return operand.value


@handles("wgmma.mma_async")
def _multiply(op: Operation) -> str:
    op.symbols.use_asynchrony()
    if "sp" in op.modifiers or "b1" in op.modifiers:
        raise UnsupportedError("the sparse and the single-bit forms")
    (m, n, k), (d, a, b), in_registers = shape_of(op), element_types(op), isinstance(op.operands[1], Group)
    if m != 64 or n % 8 or not 0 < n <= 256 or k * ELEMENT_BITS[a] != 256 or ELEMENT_BITS[a] != ELEMENT_BITS[b]:
        raise UnsupportedError("this shape for these types")
    op.expect(4 if d == "s32" else 8 - in_registers if ELEMENT_BITS[a] == 16 else 6)
    constants = list(map(_constant, op.operands[4:]))
    scales, turns = constants[:2] or [1, 1], [0, 0, *constants[2:]][-2:]
    operands = (
        f"{{E_{kind.upper()}, {turn}, {scale}}}" for kind, turn, scale in zip((a, b), turns, scales, strict=True)
    )
    fields = f"{n}, {k}, E_{d.upper()}, {bool(op.take('satfinite')):d}, {', '.join(operands)}, d, {'a' if in_registers else 0}"
    descriptors = f"{0 if in_registers else op.integer(1, 'b64')}, {op.integer(2, 'b64')}"
    return (
        _places(op, "d", op.operands[0], n * ELEMENT_BITS[d] // 64)
        + (_places(op, "a", op.operands[1], 4) if in_registers else "")
        + f"static const wide_product_t product = {{{fields}}}; "
        + f"emu_multiply_async(t, {op.line}, &product, &(share_t){{tagged, {descriptors}, {op.bits(op.operands[3], 'pred')}}});"
    )


@handles("wgmma")
def _order_products(op: Operation) -> str:
    op.symbols.use_asynchrony()
    op.ignore(("sync", "aligned"))
    if op.take("wait_group"):
        return f"emu_products_wait(t, {op.line}, {op.integer(0, 'u32')});"
    if op.require("fence", "commit_group") == "fence":
        return "t->product_fences++, t->is_group_fenced = 1;"
    return "emu_products_commit(t);"


@handles("setmaxnreg")
def _set_registers(op: Operation) -> str:
    op.symbols.use_asynchrony()
    op.expect(1)
    op.ignore(("sync", "aligned"))
    return f"emu_set_registers(t, {op.line}, {op.integer(0)}, {op.require('inc', 'dec') == 'inc':d});"
