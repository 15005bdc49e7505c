"""Moves, loads, stores and atomics."""

import functools
from collections.abc import Callable, Sequence

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.floats import format_of
from ptxopt.emulator.layout import SPACE_NAMES
from ptxopt.emulator.operation import FLOATS, Operation, c_integer, handles
from ptxopt.emulator.symbols import items
from ptxopt.syntax import Address, Operand

_HINTS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak", "volatile", "mmio")
_SCOPES = ("cta", "gpu", "sys", "cluster")
_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_CACHE_LEVELS = ("L1", "L2")


def _move_tagged(op: Operation, targets: Sequence[str], sources: Sequence[str]) -> str:
    """A word or its halves, with the later of their tags."""
    low, high = sources[0], sources[-1]
    tag = f"({low} > {high} ? {low} : {high}) >> 32 << 32"
    whole = f"{tag} | (u16){low} | (u32){high} << 16" if sources[1:] else low
    parts = ["whole & ~0xffff0000ull", "whole >> 32 << 32 | (u32)whole >> 16"] if targets[1:] else ["whole"]
    moves = (f"emu_move_tagged(t, {op.line}, &{to}, {part});" for to, part in zip(targets, parts, strict=True))
    return f"u64 whole = {whole}; {' '.join(moves)}"


@handles("mov")
def _move(op: Operation) -> str:
    op.expect(2)
    targets, sources = (op.symbols.components(operand) for operand in op.operands)
    if op.take("v2", "v4"):
        values = ", ".join(f"v{at} = {op.bits(source, op.type)}" for at, source in enumerate(sources))
        return f"u64 {values}; " + " ".join(op.assign(target, f"v{at}") for at, target in enumerate(targets))
    if len(targets) + len(sources) <= 3 and (cells := op.symbols.tagged_cells([*targets, *sources])):
        return _move_tagged(op, cells[: len(targets)], cells[len(targets) :])
    if len(targets) == len(sources) == 1:
        return op.result(op.bits(sources[0], op.type))
    width = op.width // max(len(targets), len(sources))
    if len(sources) > 1:
        parts = [f"(u64)(u{width}){op.bits(each, f'b{width}')} << {width * at}" for at, each in enumerate(sources)]
        return op.result(" | ".join(parts))
    parts = [op.assign(target, f"(u{width})(whole >> {width * at})") for at, target in enumerate(targets)]
    return f"u64 whole = {op.bits(sources[0], op.type)}; {' '.join(parts)}"


def site_of(op: Operation, operand: Operand, nbytes: int, order: str, strength: str = "WEAK") -> str:
    """The first arguments of the runtime's accessors."""
    space, address = SPACE_NAMES.get(op.take(*SPACE_NAMES) or "", "GENERIC"), op.address(operand)
    if space == "GENERIC" and isinstance(operand, Address) and operand.base:
        address += op.symbols.window_of(operand.base)
    is_narrow, reaches_peers = "cta" in op.modifiers, space == "GENERIC" or "shared::cluster" in op.modifiers
    op.ignore(_HINTS + _SCOPES + _ORDERS, _CACHE_LEVELS)
    return f"t, {op.symbols.site(op.line, space, nbytes, order, strength, is_narrow, reaches_peers)}, {address}"


def _fence(op: Operation) -> str:
    return f"emu_fence(t, {'cta' not in op.modifiers:d});"


def _fenced(op: Operation, access: Callable[[str], str]) -> str:
    """`access` takes the kind of its site. A release is a fence before it, and an acquire one after."""
    order = op.take(*_ORDERS)
    before = _fence(op) * (order in ("release", "acq_rel"))
    after = "emu_fence(t, 0);" * (order in ("acquire", "acq_rel"))  # it shows other blocks nothing
    return f"{before} {access('ORDERED' if order else 'PLAIN')} {after}"


def _take_lanes(op: Operation) -> int:
    return int((op.take("v2", "v4", "v8") or "v1")[1])


def _vector(op: Operation, operand: Operand, lanes: int) -> Sequence[Operand]:
    if len(parts := op.symbols.components(operand)) != lanes:
        raise UnsupportedError(f"{len(parts)} values in a vector of {lanes}")
    return parts


@handles("ld", "ldu", "st")
def _load_or_store(op: Operation) -> str:
    return _fenced(op, functools.partial(_transfer, op))


def _transfer(op: Operation, order: str) -> str:
    op.expect(2, 3)  # the third is a cache policy
    address, data = op.operands[:2] if op.opcode == "st" else op.operands[1::-1]
    lanes, element = _take_lanes(op), c_integer(op.type)
    registers = _vector(op, data, lanes)
    strength = "EXCHANGING" if order == "ORDERED" else "VOLATILE" if op.take("volatile") else "WEAK"
    site = site_of(op, address, lanes * op.width // 8, order, strength)
    if op.opcode == "st":
        values = [op.bits(register, op.type) for register in registers]
        if lanes == 1:
            return f"emu_store({site}, {values[0]});"
        return f"emu_store_wide({site}, ({element}[]){{{', '.join(values)}}});"
    if lanes == 1:
        return op.assign(registers[0], op.extended(f"emu_load({site})", op.type))
    results = (op.assign(register, op.extended(f"v[{at}]", op.type)) for at, register in enumerate(registers))
    return f"{element} v[{lanes}]; emu_load_wide({site}, v); {' '.join(results)}"


@handles("cp.async")
def _copy_asynchronously(op: Operation) -> str:
    if op.take("commit_group"):
        return "emu_commit(t);"
    if op.take("wait_all"):
        return "emu_commit(t); emu_wait(t, 0);"
    if op.take("wait_group"):
        return f"emu_wait(t, {op.integer(0, 'u32')});"
    op.expect(3, 4, 5)
    given = len(op.operands) - bool(op.take("L2::cache_hint"))
    op.require("ca", "cg")
    op.require("shared", "shared::cta")
    nbytes, size = int(str(op.operands[2]), 0), op.integer(given - 1, "u32")
    if given == 4 and op.symbols.is_predicate(op.operands[3]):  # it says whether to ignore the source
        size = f"{size} ? 0 : {nbytes}"
    target = f"{op.symbols.site(op.line, 'SHARED', nbytes, 'PLAIN')}, {op.address(op.operands[0])}"
    source = site_of(op, op.operands[1], nbytes, "PLAIN").removeprefix("t, ")
    return f"emu_copy_async(t, {target}, {source}, {size});"


_UPDATES = {
    "add": "old + b",
    "and": "old & b",
    "or": "old | b",
    "xor": "old ^ b",
    "exch": "b",
    "min": "old < b ? old : b",
    "max": "old > b ? old : b",
    "inc": "old >= b ? 0 : old + 1",
    "dec": "old == 0 || old > b ? b : old - 1",
    "cas": "old == b ? c : old",
}
_STRENGTHS = {"exch": "EXCHANGING", **dict.fromkeys(("and", "or", "min", "max", "cas"), "IDEMPOTENT")}


def _float_update(op: Operation, operation: str, in_shared: bool) -> str:
    if operation not in ("add", "min", "max"):
        raise UnsupportedError(f"an atomic {operation} of floats")
    form, shifts = format_of(op.type), (0, 16) if op.type.endswith("x2") else (0,)
    # In global memory a float's atomic add flushes subnormals.
    flushed = form.flushed if op.type == "f32" and not in_shared else str
    mask = "0xffff" if form.precision < 24 else "~0ull"
    parts = []
    for shift in shifts:
        a, b = (flushed(form.decode.format(f"((u64){name} >> {shift} & {mask})")) for name in ("old", "b"))
        total = f"(long double){a} + {b}" if form.precision < 24 else f"{a} + {b}"
        new = form.rounded(total) if operation == "add" else f"emu_min_max({a}, {b}, {operation == 'max':d}, 0)"
        parts.append(f"(u64){form.encode.format(flushed(new))} << {shift}")
    return " | ".join(parts)


@handles("atom", "red")
def _atomic(op: Operation) -> str:
    return _fenced(op, lambda _: _update(op))


def _update(op: Operation) -> str:
    operation, element, first = op.require(*_UPDATES), c_integer(op.type), int(op.opcode == "atom")
    op.expect(*(first + 2 + (operation == "cas") + policy for policy in (0, 1)))
    op.take("noftz")
    order, strength = "SWAPPING" if operation == "cas" else "ORDERED", _STRENGTHS.get(operation, "ACCUMULATING")
    lanes = _take_lanes(op)
    site = site_of(op, op.operands[first], lanes * op.width // 8, order, strength)
    new = _float_update(op, operation, op.symbols.last_space == "SHARED") if op.type in FLOATS else _UPDATES[operation]
    given = ", ".join(op.bits(each, op.type) for each in _vector(op, op.operands[first + 1], lanes))
    swapped = op.bits(op.operands[first + 2], op.type) if operation == "cas" else "0"
    targets = _vector(op, op.operands[0], lanes) if first and str(op.operands[0]) != "_" else ()
    return " ".join(
        [
            f"{element} given[] = {{{given}}}, c = {swapped}, *cells = emu_atomic({site}), found[{lanes}];",
            f"for (int at = 0; at < {lanes}; at++)",
            f"{{ {element} b = given[at], old = found[at] = cells[at]; cells[at] = {new}; }}",
            *(op.assign(target, op.extended(f"found[{at}]", op.type)) for at, target in enumerate(targets)),
        ]
    )


@handles("cvta")
def _convert_address(op: Operation) -> str:
    op.expect(2)
    inward, space, address = op.take("to"), SPACE_NAMES[op.require(*SPACE_NAMES)], op.integer(1, "u64")
    if space == "PARAMETER":  # whose address has lost its window if it went through 32 bits
        return op.result(f"{address} >> WINDOW_BITS ? {address} : WINDOW(PARAMETER) + {address}")
    if space == "GLOBAL":
        return op.result(address)
    # Signed, since a pointer may be moved before its array's start and then back.
    return op.result(f"{address} - WINDOW({space})" if inward else f"WINDOW({space}) + (s32){address}")


@handles("isspacep")
def _test_space(op: Operation) -> str:
    op.expect(2)
    name, address = op.require(*SPACE_NAMES), op.integer(1, "u64")
    test = f"{address} >> WINDOW_BITS {'>=' if name == 'global' else '=='} {SPACE_NAMES[name]}"
    is_own = f" && !((u32){address} >> RANK_SHIFT)" if name in ("shared", "shared::cta") else ""
    return op.result(test + is_own, "pred")


@handles("mapa")
def _map_address(op: Operation) -> str:
    op.expect(3)
    op.take("shared::cluster")
    return op.result(f"emu_map_address(t, {op.line}, {op.integer(1)}, {op.integer(2, 'u32')})")


@handles("getctarank")
def _rank_of_address(op: Operation) -> str:
    op.expect(2)
    op.take("shared::cluster")
    return op.result(f"emu_rank_of(t, {op.integer(1)})", "u32")


@handles("prefetch", "prefetchu", "membar", "fence")
def _prefetch_or_fence(op: Operation) -> str:
    """A prefetch never faults. With one thread running at a time, a fence matters only to the race check."""
    op.ignore(
        (*SPACE_NAMES, *_SCOPES, *_ORDERS, "gl", "sc", "tensormap", "mbarrier_init"), (*_CACHE_LEVELS, "sync_restrict")
    )
    return "" if op.opcode.startswith("prefetch") else _fence(op)


@handles("griddepcontrol", "applypriority", "pmevent")
def _hint(op: Operation) -> str:
    """Launches never overlap here, so there is no earlier one to wait for."""
    op.ignore(op.modifiers)
    return ""


@handles("createpolicy")
def _create_policy(op: Operation) -> str:
    op.ignore(("fractional", "range", "global"), _CACHE_LEVELS)
    return op.assign(items(op.operands[0])[0], "0")
