"""Floating-point arithmetic, comparisons and conversions.

An approximate instruction gets the host library's result, which is within the error that PTX allows it but
not the same to the bit as a GPU's. A multiply and an add are never fused, though ptxas may fuse them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.step import FLOATS, Step, handles, items
from ptxopt.syntax import TYPE_BITS

_MODES = {"rn": "NEAREST", "rz": "TO_ZERO", "rm": "DOWN", "rp": "UP", "rna": "AWAY"}
_TO_INTEGER = {"rni": "__builtin_rint", "rzi": "__builtin_trunc", "rmi": "__builtin_floor", "rpi": "__builtin_ceil"}


@dataclass(frozen=True)
class Format:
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


def _lanes(step: Step, index: int, type_name: str, flush: bool) -> list[str]:
    """An operand's one or two values."""
    bits, form = step.bits(step.operands[index], type_name), format_of(type_name)
    parts = [f"({bits} & 0xffff)", f"({bits} >> 16 & 0xffff)"] if type_name.endswith("x2") else [bits]
    return [form.flushed(form.decode.format(part)) if flush else form.decode.format(part) for part in parts]


def _packed(parts: Sequence[str]) -> str:
    return " | ".join(f"(u64)({part}) << {16 * lane}" for lane, part in enumerate(parts))


def _finished(step: Step, values: Sequence[str], type_name: str, flush: bool) -> str:
    form = format_of(type_name)
    if flush:
        values = [form.flushed(value) for value in values]
    if limit := step.take("sat", "relu"):
        values = [f"{'SATURATE' if limit == 'sat' else 'RELU'}({value})" for value in values]
    return step.assign(step.operands[0], _packed([form.encode.format(value) for value in values]))


def _elementwise(step: Step, count: int, compute: Callable[..., str]) -> str:
    step.expect(count + 1)
    flush = step.take("ftz") is not None
    sources = zip(*(_lanes(step, index, step.type, flush) for index in range(1, count + 1)), strict=True)
    return _finished(step, [compute(*each) for each in sources], step.type, flush)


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
def _arithmetic(step: Step) -> str:
    opcode = "fma" if step.opcode == "mad" else step.opcode
    formula, form, mode = _EXACT[opcode], format_of(step.type), step.take("rn", "rz", "rm", "rp") or "rn"
    step.ignore(("approx", "full"))

    def compute(*values: str) -> str:
        if form.precision < 24:
            return form.rounded(formula.format(*(f"(long double){value}" for value in values), f="l"), mode)
        if mode == "rn":
            return f"({formula.format(*values, f='f' * (step.type == 'f32'))})"
        padded = ", ".join([*values, "0", "0"][:3])
        return f"emu_directed({opcode.upper()}, {int(step.type == 'f32')}, {_MODES[mode]}, {padded})"

    return _elementwise(step, 1 + ("{1}" in formula) + ("{2}" in formula), compute)


_FUNCTIONS = {
    **{name: f"__builtin_{name}" for name in ("sin", "cos", "tanh")},
    "ex2": "__builtin_exp2",
    "lg2": "__builtin_log2",
    "rsqrt": "1 / __builtin_sqrt",
    "abs": "__builtin_fabs",
    "neg": "-",
}


@handles(*_FUNCTIONS, floats=True)
def _function(step: Step) -> str:
    step.take("approx")
    return _elementwise(step, 1, lambda a: format_of(step.type).rounded(f"{_FUNCTIONS[step.opcode]}({a})"))


@handles("min", "max", floats=True)
def _extreme(step: Step) -> str:
    options = f"{int(step.opcode == 'max')}, {int(step.take('NaN') is not None)}"
    return _elementwise(step, 2, lambda a, b: f"emu_min_max({a}, {b}, {options})")


@handles("copysign", floats=True)
def _copy_sign(step: Step) -> str:
    step.expect(3)
    sign = f"{1 << (step.width - 1)}ull"
    return step.result(f"({step.integer(1)} & {sign}) | ({step.integer(2)} & ~{sign})")


_CLASSES = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "__builtin_isinf({0})",
    "number": "{0} == {0}",
    "notanumber": "{0} != {0}",
    "normal": "__builtin_isnormal({0}) || {0} == 0",
    "subnormal": "__builtin_isfinite({0}) && !__builtin_isnormal({0}) && {0} != 0",
}


@handles("testp", floats=True)
def _classify(step: Step) -> str:
    step.expect(2)
    return step.result(f"!!({_CLASSES[step.require(*_CLASSES)].format(*_lanes(step, 1, step.type, False))})", "pred")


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
def _compare(step: Step) -> str:
    test, combine, flush = _TESTS[step.require(*_TESTS)], step.take("and", "or", "xor"), step.take("ftz") is not None
    step.expect(4 if combine else 3)
    sides = [_lanes(step, at, step.type, flush) if step.type in FLOATS else [step.integer(at)] for at in (1, 2)]
    truths = [f"({test.format(a, b)})" for a, b in zip(*sides, strict=True)]
    if step.opcode == "setp" and len(truths) == 1:
        truths.append(f"!{truths[0]}")
    if combine:
        sign = {"and": "&", "or": "|", "xor": "^"}[combine]
        truths = [f"({truth} {sign} {step.bits(step.operands[3], 'pred')})" for truth in truths]
    if step.opcode == "setp":
        targets = items(step.operands[0])
        if len(targets) == 1:
            return step.assign(targets[0], truths[0])
        return f"u64 p = {truths[0]}, q = {truths[1]}; {step.assign(targets[0], 'p')} {step.assign(targets[1], 'q')}"
    wanted = step.types[0]
    true = format_of(wanted).encode.format("1.0") if wanted in FLOATS else "0xffff" if len(truths) > 1 else "~0ull"
    return step.result(_packed([f"{truth} ? {true} : 0" for truth in truths]), wanted)


@handles("selp", "slct")
def _select(step: Step) -> str:
    step.expect(4)
    chosen, flush = step.types[0], step.take("ftz") is not None
    if step.opcode == "selp":
        condition = step.bits(step.operands[3], "pred")
    else:
        condition = f"{_lanes(step, 3, 'f32', flush)[0] if step.type == 'f32' else step.integer(3)} >= 0"
    return step.result(f"{condition} ? {step.integer(1, chosen)} : {step.integer(2, chosen)}", chosen)


def _range(type_name: str) -> str:
    bits = TYPE_BITS[type_name]
    return (
        f"-((s128)1 << {bits - 1}), ((s128)1 << {bits - 1}) - 1"
        if type_name[0] == "s"
        else f"0, ((s128)1 << {bits}) - 1"
    )


@handles("cvt")
def _convert(step: Step) -> str:
    if len(step.types) != 2:
        raise UnsupportedError("this pair of types")
    (to, source), flush = step.types, step.take("ftz") is not None
    step.expect(3 if to.endswith("x2") else 2)
    if source in FLOATS:
        # Of two sources, the first goes to the upper half.
        indices = range(len(step.operands) - 1, 0, -1)
        values = [value for at in indices for value in _lanes(step, at, source, flush and source == "f32")]
    else:
        values = [step.integer(1)]
    if whole := step.take(*_TO_INTEGER):
        values = [f"{_TO_INTEGER[whole]}({value})" for value in values]
    if to not in FLOATS:
        value, saturates = values[0], step.take("sat") is not None
        if source in FLOATS:
            # The ISA makes NaN 0, but for 64-bit results, and from a double, only the top bit is set.
            nan = f"(s128)1 << {TYPE_BITS[to] - 1}" if "64" in to + source else "0"
            whole = "s128 whole = v != v ? 0 : CLAMP(v, -0x1p100, 0x1p100);"
            return f"double v = {value}; {whole} " + step.result(f"v != v ? {nan} : CLAMP(whole, {_range(to)})", to)
        return step.result(f"CLAMP((s128){value}, {_range(to)})" if saturates else value, to)
    form, mode = format_of(to), step.take(*_MODES) or "rn"
    values = [form.rounded(value, mode) for value in values]
    if step.take("satfinite"):
        values = [f"CLAMP({value}, -{form.largest}, {form.largest})" for value in values]
    return _finished(step, values, to, flush and to == "f32")
