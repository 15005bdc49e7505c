"""Moves, loads, stores and atomics."""

import functools
from collections.abc import Callable

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.floats import format_of
from ptxopt.emulator.layout import SPACE_NAMES
from ptxopt.emulator.step import FLOATS, Step, c_integer, handles, items
from ptxopt.syntax import Address, Operand

_HINTS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak", "volatile", "mmio")
_SCOPES = ("cta", "gpu", "sys", "cluster")
_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_CACHE_LEVELS = ("L1", "L2")


@handles("mov")
def _move(step: Step) -> str:
    step.expect(2)
    targets, sources = (step.function.components(operand) for operand in step.operands)
    if step.take("v2", "v4"):
        values = ", ".join(f"v{at} = {step.bits(source, step.type)}" for at, source in enumerate(sources))
        return f"u64 {values}; " + " ".join(step.assign(target, f"v{at}") for at, target in enumerate(targets))
    if len(targets) == len(sources) == 1:
        return step.result(step.bits(sources[0], step.type))
    width = step.width // max(len(targets), len(sources))
    if len(sources) > 1:
        parts = [f"(u64)(u{width}){step.bits(each, f'b{width}')} << {width * at}" for at, each in enumerate(sources)]
        return step.result(" | ".join(parts))
    parts = [step.assign(target, f"(u{width})(whole >> {width * at})") for at, target in enumerate(targets)]
    return f"u64 whole = {step.bits(sources[0], step.type)}; {' '.join(parts)}"


def site_of(step: Step, operand: Operand, nbytes: int, order: str, strength: str = "WEAK") -> str:
    """The first arguments of the runtime's accessors."""
    space, address = SPACE_NAMES.get(step.take(*SPACE_NAMES) or "", "GENERIC"), step.address(operand)
    if space == "GENERIC" and isinstance(operand, Address) and operand.base:
        address += step.function.window_of(operand.base)
    is_narrow = "cta" in step.modifiers
    step.ignore(_HINTS + _SCOPES + _ORDERS, _CACHE_LEVELS)
    return f"t, {step.function.site(step.line, space, nbytes, order, strength, is_narrow)}, {address}"


def _fence(step: Step) -> str:
    return f"emu_fence(t, {'cta' not in step.modifiers:d});"


def _fenced(step: Step, access: Callable[[str], str]) -> str:
    """`access` takes the kind of its site. A release is a fence before it, and an acquire one after."""
    order = step.take(*_ORDERS)
    before = _fence(step) * (order in ("release", "acq_rel"))
    after = "emu_fence(t, 0);" * (order in ("acquire", "acq_rel"))  # it shows other blocks nothing
    return f"{before} {access('ORDERED' if order else 'PLAIN')} {after}"


@handles("ld", "ldu", "st")
def _load_or_store(step: Step) -> str:
    return _fenced(step, functools.partial(_transfer, step))


def _transfer(step: Step, order: str) -> str:
    step.expect(2, 3)  # the third is a cache policy
    address, data = step.operands[:2] if step.opcode == "st" else step.operands[1::-1]
    lanes, element = int((step.take("v2", "v4", "v8") or "v1")[1]), c_integer(step.type)
    if len(registers := step.function.components(data)) != lanes:
        raise UnsupportedError(f"{len(registers)} values in a vector of {lanes}")
    strength = "EXCHANGING" if order == "ORDERED" else "VOLATILE" if step.take("volatile") else "WEAK"
    site = site_of(step, address, lanes * step.width // 8, order, strength)
    if step.opcode == "st":
        values = [step.bits(register, step.type) for register in registers]
        if lanes == 1:
            return f"emu_store({site}, {values[0]});"
        return f"emu_store_wide({site}, ({element}[]){{{', '.join(values)}}});"
    if lanes == 1:
        return step.assign(registers[0], step.extended(f"emu_load({site})", step.type))
    results = (step.assign(register, step.extended(f"v[{at}]", step.type)) for at, register in enumerate(registers))
    return f"{element} v[{lanes}]; emu_load_wide({site}, v); {' '.join(results)}"


@handles("cp")
def _copy_asynchronously(step: Step) -> str:
    step.require("async")
    if step.take("commit_group"):
        return "emu_commit(t);"
    if step.take("wait_all"):
        return "emu_commit(t); emu_wait(t, 0);"
    if step.take("wait_group"):
        return f"emu_wait(t, {step.integer(0, 'u32')});"
    step.expect(3, 4, 5)
    given = len(step.operands) - bool(step.take("L2::cache_hint"))
    step.require("ca", "cg")
    step.require("shared", "shared::cta")
    nbytes, size = int(str(step.operands[2]), 0), step.integer(given - 1, "u32")
    if given == 4 and step.function.is_predicate(step.operands[3]):  # it says whether to ignore the source
        size = f"{size} ? 0 : {nbytes}"
    target = f"{step.function.site(step.line, 'SHARED', nbytes, 'PLAIN')}, {step.address(step.operands[0])}"
    source = site_of(step, step.operands[1], nbytes, "PLAIN").removeprefix("t, ")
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


def _float_sum(step: Step, in_shared: bool) -> str:
    form, shifts = format_of(step.type), (0, 16) if step.type.endswith("x2") else (0,)
    # In global memory a float's atomic add flushes subnormals.
    flushed = form.flushed if step.type == "f32" and not in_shared else str
    mask = "0xffff" if form.precision < 24 else "~0ull"
    sums = []
    for shift in shifts:
        a, b = (flushed(form.decode.format(f"((u64){name} >> {shift} & {mask})")) for name in ("old", "b"))
        total = f"(long double){a} + {b}" if form.precision < 24 else f"{a} + {b}"
        sums.append(f"(u64){form.encode.format(flushed(form.rounded(total)))} << {shift}")
    return " | ".join(sums)


@handles("atom", "red")
def _atomic(step: Step) -> str:
    return _fenced(step, lambda _: _update(step))


def _update(step: Step) -> str:
    operation, element, first = step.require(*_UPDATES), c_integer(step.type), int(step.opcode == "atom")
    step.expect(*(first + 2 + (operation == "cas") + policy for policy in (0, 1)))
    step.take("noftz")
    order, strength = "SWAPPING" if operation == "cas" else "ORDERED", _STRENGTHS.get(operation, "ACCUMULATING")
    site = site_of(step, step.operands[first], step.width // 8, order, strength)
    new = _UPDATES[operation]
    if step.type in FLOATS:
        if operation != "add":
            raise UnsupportedError(f"an atomic {operation} of floats")
        new = _float_sum(step, step.function.last_space == "SHARED")
    b, c = (step.bits(step.operands[first + at], step.type) for at in (1, 1 + (operation == "cas")))
    result = step.result("old") if first else ""
    return f"{element} b = {b}, c = {c}, *cell = emu_atomic({site}), old = *cell; *cell = {new}; {result}"


@handles("cvta")
def _convert_address(step: Step) -> str:
    step.expect(2)
    inward, space, address = step.take("to"), SPACE_NAMES[step.require(*SPACE_NAMES)], step.integer(1, "u64")
    if space in ("GLOBAL", "PARAMETER"):
        return step.result(address)
    # Signed, since a pointer may be moved before its array's start and then back.
    return step.result(f"{address} - WINDOW({space})" if inward else f"WINDOW({space}) + (s32){address}")


@handles("isspacep")
def _test_space(step: Step) -> str:
    step.expect(2)
    space = SPACE_NAMES[step.require(*SPACE_NAMES)]
    return step.result(f"{step.integer(1, 'u64')} >> WINDOW_BITS {'>=' if space == 'GLOBAL' else '=='} {space}", "pred")


@handles("prefetch", "prefetchu", "membar", "fence")
def _prefetch_or_fence(step: Step) -> str:
    """A prefetch never faults. With one thread running at a time, a fence matters only to the race check."""
    step.ignore((*SPACE_NAMES, *_SCOPES, *_ORDERS, "gl", "sc"), _CACHE_LEVELS)
    return "" if step.opcode.startswith("prefetch") else _fence(step)


@handles("createpolicy")
def _create_policy(step: Step) -> str:
    step.ignore(("fractional", "range", "global"), _CACHE_LEVELS)
    return step.assign(items(step.operands[0])[0], "0")
