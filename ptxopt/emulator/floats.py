"""Floating-point arithmetic, comparisons and conversions.

An approximate instruction gets the host library's result, which is within the error that PTX allows it but
not the same to the bit as a GPU's. A multiply and an add are never fused, though ptxas may fuse them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.operation import FLOATS, Operation, handles
from ptxopt.emulator.symbols import items
from ptxopt.syntax import TYPE_BITS

_MODES = {"rn": "NEAREST", "rz": "TO_ZERO", "rm": "DOWN", "rp": "UP", "rna": "AWAY"}
_TO_INTEGER = {"rni": "__builtin_rint", "rzi": "__builtin_trunc", "rmi": "__builtin_floor", "rpi": "__builtin_ceil"}


@dataclass(frozen=True)
class Format:
    """A floating-point format, and the C that converts to and from its bits."""

    precision: int
    max_exponent: int
    decode: str  # from bits to a C float or double
    encode: str  # from a value that the format holds exactly

    def rounded(self, value: str, mode: str = "rn") -> str:
        if mode == "rn" and self.precision in (24, 53):
            return f"({'float' if self.precision == 24 else 'double'})({value})"
        return f"emu_round({value}, {self.precision}, {self.max_exponent}, {_MODES[mode]})"

    def flushed(self, value: str) -> str:
        return f"FLUSH({value}, 0x1p{1 - self.max_exponent})"

    @property
    def largest(self) -> str:
        return float((2 - 2.0 ** (1 - self.precision)) * 2.0**self.max_exponent).hex()


FORMATS = {
    "f16": Format(11, 15, "emu_from_half({})", "emu_half_bits({})"),
    "bf16": Format(8, 127, "F32({} << 16)", "(BITS32({}) >> 16)"),
    "tf32": Format(11, 127, "F32({})", "BITS32({})"),
    "f32": Format(24, 127, "F32({})", "BITS32({})"),
    "f64": Format(53, 1023, "F64({})", "BITS64({})"),
}


def format_of(type_name: str) -> Format:
    return FORMATS[type_name.removesuffix("x2")]


def _lanes(op: Operation, index: int, type_name: str, flush: bool) -> list[str]:
    """An operand's one or two values."""
    bits, form = op.bits(op.operands[index], type_name), format_of(type_name)
    half = TYPE_BITS[type_name] // 2
    parts = [f"(u64)(u{half})({bits} >> {shift})" for shift in (0, half)] if type_name.endswith("x2") else [bits]
    return [form.flushed(form.decode.format(part)) if flush else form.decode.format(part) for part in parts]


def _packed(parts: Sequence[str], width: int = 16) -> str:
    return " | ".join(f"(u64)({part}) << {width * lane}" for lane, part in enumerate(parts))


def _finished(op: Operation, values: Sequence[str], type_name: str, flush: bool) -> str:
    form = format_of(type_name)
    if flush:
        values = [form.flushed(value) for value in values]
    if limit := op.take("sat", "relu"):
        values = [f"{'SATURATE' if limit == 'sat' else 'RELU'}({value})" for value in values]
    return op.assign(
        op.operands[0], _packed([form.encode.format(value) for value in values], TYPE_BITS[type_name] // 2)
    )


def _elementwise(op: Operation, count: int, compute: Callable[..., str]) -> str:
    op.expect(count + 1)
    flush = op.take("ftz") is not None
    sources = zip(*(_lanes(op, index, op.type, flush) for index in range(1, count + 1)), strict=True)
    return _finished(op, [compute(*each) for each in sources], op.type, flush)


_EXACT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rcp": "1 / {0}",
}


@handles(*_EXACT, "mad", floats=True)
def _arithmetic(op: Operation) -> str:
    opcode = "fma" if op.opcode == "mad" else op.opcode
    formula, form, mode = _EXACT[opcode], format_of(op.type), op.take("rn", "rz", "rm", "rp") or "rn"
    op.ignore(("approx", "full"))

    def compute(*values: str) -> str:
        if form.precision < 24:
            return form.rounded(formula.format(*(f"(long double){value}" for value in values), f="l"), mode)
        if mode == "rn":
            return f"({formula.format(*values, f='f' * (op.type != 'f64'))})"
        padded = ", ".join([*values, "0", "0"][:3])
        return f"emu_directed({opcode.upper()}, {int(op.type != 'f64')}, {_MODES[mode]}, {padded})"

    return _elementwise(op, 1 + ("{1}" in formula) + ("{2}" in formula), compute)


_FUNCTIONS = {
    **{name: f"__builtin_{name}" for name in ("sin", "cos", "tanh")},
    "ex2": "__builtin_exp2",
    "lg2": "__builtin_log2",
    "rsqrt": "1 / __builtin_sqrt",
    "abs": "__builtin_fabs",
    "neg": "-",
}


@handles(*_FUNCTIONS, floats=True)
def _function(op: Operation) -> str:
    op.take("approx")
    return _elementwise(op, 1, lambda a: format_of(op.type).rounded(f"{_FUNCTIONS[op.opcode]}({a})"))


@handles("min", "max", floats=True)
def _extreme(op: Operation) -> str:
    options = f"{int(op.opcode == 'max')}, {int(op.take('NaN') is not None)}"
    op.expect(3, 4)
    size, mixes_signs = "__builtin_fabs" if op.take("abs") else "", op.take("xorsign")

    def compute(*values: str) -> str:
        found = functools.reduce(lambda a, b: f"emu_min_max({a}, {b}, {options})", (f"{size}({v})" for v in values))
        sign = " * ".join(f"__builtin_copysign(1, {value})" for value in values)
        return f"({found} * {sign})" if mixes_signs else found

    return _elementwise(op, len(op.operands) - 1, compute)


@handles("copysign", floats=True)
def _copy_sign(op: Operation) -> str:
    op.expect(3)
    sign = f"{1 << (op.width - 1)}ull"
    return op.result(f"({op.integer(1)} & {sign}) | ({op.integer(2)} & ~{sign})")


_CLASSES = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "__builtin_isinf({0})",
    "number": "{0} == {0}",
    "notanumber": "{0} != {0}",
    "normal": "__builtin_isnormal({0}) || {0} == 0",
    "subnormal": "__builtin_isfinite({0}) && !__builtin_isnormal({0}) && {0} != 0",
}


@handles("testp", floats=True)
def _classify(op: Operation) -> str:
    op.expect(2)
    return op.result(f"!!({_CLASSES[op.require(*_CLASSES)].format(*_lanes(op, 1, op.type, False))})", "pred")


_ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_TESTS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _ORDERED.items()},
    **{f"{name}u": f"!({{0}} {sign} {{1}})" for name, sign in {"lt": ">=", "le": ">", "gt": "<=", "ge": "<"}.items()},
    "ne": "{0} < {1} || {0} > {1}",
    "equ": "!({0} < {1} || {0} > {1})",
    "neu": "{0} != {1}",
    "num": "{0} == {0} && {1} == {1}",
    "nan": "{0} != {0} || {1} != {1}",
}


@handles("setp", "set")
def _compare(op: Operation) -> str:
    test, combine, flush = _TESTS[op.require(*_TESTS)], op.take("and", "or", "xor"), op.take("ftz") is not None
    op.expect(4 if combine else 3)
    sides = [_lanes(op, at, op.type, flush) if op.type in FLOATS else [op.integer(at)] for at in (1, 2)]
    truths = [f"({test.format(a, b)})" for a, b in zip(*sides, strict=True)]
    if op.opcode == "setp" and len(truths) == 1:
        truths.append(f"!{truths[0]}")
    if combine:
        sign = {"and": "&", "or": "|", "xor": "^"}[combine]
        truths = [f"({truth} {sign} {op.bits(op.operands[3], 'pred')})" for truth in truths]
    if op.opcode == "setp":
        targets = items(op.operands[0])
        if len(targets) == 1:
            return op.assign(targets[0], truths[0])
        return f"u64 p = {truths[0]}, q = {truths[1]}; {op.assign(targets[0], 'p')} {op.assign(targets[1], 'q')}"
    wanted = op.types[0]
    true = format_of(wanted).encode.format("1.0") if wanted in FLOATS else "0xffff" if len(truths) > 1 else "~0ull"
    return op.result(_packed([f"{truth} ? {true} : 0" for truth in truths]), wanted)


@handles("selp", "slct")
def _select(op: Operation) -> str:
    op.expect(4)
    chosen, flush = op.types[0], op.take("ftz") is not None
    if op.opcode == "selp":
        condition = op.bits(op.operands[3], "pred")
    else:
        condition = f"{_lanes(op, 3, 'f32', flush)[0] if op.type == 'f32' else op.integer(3)} >= 0"
    return op.result(f"{condition} ? {op.integer(1, chosen)} : {op.integer(2, chosen)}", chosen)


def _range(type_name: str) -> str:
    bits = int(type_name[1:])
    return (
        f"-((s128)1 << {bits - 1}), ((s128)1 << {bits - 1}) - 1"
        if type_name[0] == "s"
        else f"0, ((s128)1 << {bits}) - 1"
    )


def _convert_float8(op: Operation, pair: str) -> str:
    """To or from a pair of 8-bit floats. An e5m2 is the upper byte of a half."""
    op.require("rn")
    limit = "RELU" if op.take("relu") else ""
    if op.modifiers.index(pair) > op.modifiers.index(op.type):
        op.expect(2)
        decode = "emu_from_e4m3({})" if pair == "e4m3x2" else "emu_from_half({} << 8)"
        values = [decode.format(f"({op.integer(1, 'b16')} >> {shift} & 255)") for shift in (0, 8)]
        return op.result(_packed([format_of(op.type).encode.format(f"{limit}({value})") for value in values]))
    op.require("satfinite")
    op.expect(2 if op.type.endswith("x2") else 3)
    low, high = (
        f"emu_float8_bits({limit}({value}), {pair == 'e4m3x2':d})" for value in _converted(op, op.type, flush=False)
    )
    return op.result(f"{low} | {high} << 8", "b16")


def _pack_integers(op: Operation) -> str:
    """Two saturated integers, below what is shifted up from a third operand."""
    op.require("sat")
    op.expect(3, 4)
    kind = op.take("s4", "u4", "s2", "u2") or op.types[0]
    bits, rest = int(kind[1:]), op.integer(3, "b32") if op.operands[3:] else "0ull"
    high, low = (f"(CLAMP((s128){op.integer(at, 's32')}, {_range(kind)}) & {2**bits - 1})" for at in (1, 2))
    return op.result(f"{rest} << {2 * bits} | {high} << {bits} | {low}", "b32")


def _converted(op: Operation, source: str, flush: bool) -> list[str]:
    """Of two sources, the first goes to the upper half."""
    return [value for at in range(len(op.operands) - 1, 0, -1) for value in _lanes(op, at, source, flush)]


@handles("cvt")
def _convert(op: Operation) -> str:
    if op.take("pack"):
        return _pack_integers(op)
    if pair := op.take("e4m3x2", "e5m2x2"):
        return _convert_float8(op, pair)
    if len(op.types) != 2:
        raise UnsupportedError("this pair of types")
    (to, source), flush = op.types, op.take("ftz") is not None
    op.expect(3 if to.endswith("x2") else 2)
    values = _converted(op, source, flush and source == "f32") if source in FLOATS else [op.integer(1)]
    if whole := op.take(*_TO_INTEGER):
        values = [f"{_TO_INTEGER[whole]}({value})" for value in values]
    if to not in FLOATS:
        value, saturates = values[0], op.take("sat") is not None
        if source in FLOATS:
            # The ISA makes NaN 0, but for 64-bit results, and from a double, only the top bit is set.
            nan = f"(s128)1 << {TYPE_BITS[to] - 1}" if "64" in to + source else "0"
            whole = "s128 whole = v != v ? 0 : CLAMP(v, -0x1p100, 0x1p100);"
            return f"double v = {value}; {whole} " + op.result(f"v != v ? {nan} : CLAMP(whole, {_range(to)})", to)
        return op.result(f"CLAMP((s128){value}, {_range(to)})" if saturates else value, to)
    form, mode = format_of(to), op.take(*_MODES) or "rn"
    values = [form.rounded(value, mode) for value in values]
    if op.take("satfinite"):
        values = [f"CLAMP({value}, -{form.largest}, {form.largest})" for value in values]
    return _finished(op, values, to, flush and to == "f32")
