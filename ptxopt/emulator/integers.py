"""Integer arithmetic, logic and bit fields."""

from collections.abc import Callable

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.operation import Operation, c_integer, handles
from ptxopt.syntax import TYPE_BITS, Literal

_S32_RANGE = "-2147483648ll, 2147483647ll"
_PRMT_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _sources(op: Operation, count: int) -> list[str]:
    op.expect(count + 1)
    if op.type.endswith("x2"):
        raise UnsupportedError("it for packed integers")
    return [op.integer(index) for index in range(1, count + 1)]


def _lanewise(op: Operation, compute: Callable[[str, str], str]) -> str:
    """Of two integers, or of each half of two packed pairs."""
    if not op.type.endswith("x2"):
        return op.result(compute(*_sources(op, 2)))
    op.expect(3)
    low, high = (
        compute(*(op.extended(f"{op.integer(at, 'b32')} >> {shift}", op.type[:3]) for at in (1, 2)))
        for shift in (0, 16)
    )
    return op.result(f"(u16)({low}) | (u64)({high}) << 16", "b32")


def _with_carry(op: Operation, a: str, b: str, sign: str) -> str:
    """add, sub and mad with their carry forms."""
    carry = "t->carry" if op.opcode.endswith("c") else "0"
    if not op.take("cc"):
        return op.result(f"{a} {sign} {b} {sign} {carry}")
    unsigned = f"(u128)(u{op.width})"
    total = f"u128 total = {unsigned}({a}) {sign} {unsigned}({b}) {sign} {carry};"
    return f"{total} t->carry = total >> {op.width} & 1; {op.result('total')}"


@handles("add", "sub", "addc", "subc", floats=False)
def _add(op: Operation) -> str:
    if op.opcode == "add" and op.type.endswith("x2"):
        return _lanewise(op, "{} + {}".format)
    (a, b), sign = _sources(op, 2), "+" if op.opcode.startswith("add") else "-"
    return op.result(f"CLAMP({a} {sign} {b}, {_S32_RANGE})") if op.take("sat") else _with_carry(op, a, b, sign)


@handles("mul", "mad", "madc", "mul24", "mad24", floats=False)
def _multiply(op: Operation) -> str:
    adds, part = op.opcode.startswith("mad"), op.require("lo", "hi", "wide")
    a, b, *_ = _sources(op, 2 + adds)
    result_type = f"{op.type[0]}{2 * op.width}" if part == "wide" else op.type
    if op.opcode.endswith("24"):
        product = f"({a} << 40 >> 40) * ({b} << 40 >> 40){' >> 16' if part == 'hi' else ''}"
    else:
        product = f"({op.type[0]}128){a} * {b} >> {op.width}" if part == "hi" else f"{a} * {b}"
    product = op.extended(product, result_type)
    if not adds or part == "wide":
        return op.result(f"{product} + {op.integer(3, result_type) if adds else 0}", result_type)
    if op.take("sat"):
        return op.result(f"CLAMP({product} + {op.integer(3)}, {_S32_RANGE})")
    return _with_carry(op, product, op.integer(3), "+")


@handles("div", "rem", floats=False)
def _divide(op: Operation) -> str:
    # Neither a zero divisor, whose result PTX leaves open, nor the least integer over -1 may trap here.
    (a, b), signed = _sources(op, 2), int(op.type[0] == "s")
    if op.opcode == "div":
        return op.result(f"!{b} ? -1 : {signed} && {b} == -1 ? -{a} : {a} / {b}")
    return op.result(f"!{b} ? -1 : {signed} && {b} == -1 ? 0 : {a} % {b}")


@handles("min", "max", floats=False)
def _extreme(op: Operation) -> str:
    sign, limit = "<" if op.opcode == "min" else ">", "RELU" if op.take("relu") else ""
    return _lanewise(op, lambda a, b: f"{limit}({a} {sign} {b} ? {a} : {b})")


_FORMULAS = {
    "abs": "{0} < 0 ? -{0} : {0}",
    "neg": "-{0}",
    "not": "~{0}",
    "cnot": "!{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "sad": "{2} + ({0} < {1} ? {1} - {0} : {0} - {1})",
    "brev": "emu_reverse({0}, {width})",
}


@handles(*_FORMULAS, floats=False)
def _simple(op: Operation) -> str:
    formula = _FORMULAS[op.opcode]
    sources = _sources(op, 1 + ("{1}" in formula) + ("{2}" in formula))
    return op.result(formula.format(*sources, width=op.width))


@handles("popc", "clz", "bfind", floats=False)
def _count_bits(op: Operation) -> str:
    (a,) = _sources(op, 1)
    if op.opcode == "popc":
        return op.result(f"__builtin_popcountll({a})", "u32")
    if op.opcode == "clz":
        return op.result(f"{a} ? __builtin_clzll({a}) - {64 - op.width} : {op.width}", "u32")
    position = "63 - __builtin_clzll(rest)"
    answer = f"{op.width - 1} - ({position})" if op.take("shiftamt") else position
    return f"u64 rest = {a} < 0 ? ~{a} : {a}; " + op.result(f"rest ? {answer} : -1", "u32")


@handles("shl", "shr", floats=False)
def _shift(op: Operation) -> str:
    op.expect(3)
    a, amount = op.integer(1), op.integer(2, "u32")
    if op.opcode == "shr" and op.type[0] == "s":
        return op.result(f"{a} >> ({amount} > 63 ? 63 : {amount})")
    return op.result(f"{amount} > 63 ? 0 : {a} {'<<' if op.opcode == 'shl' else '>>'} ({amount} & 63)")


@handles("shf", floats=False)
def _funnel_shift(op: Operation) -> str:
    low, high, amount = _sources(op, 3)
    amount = f"({amount} & 31)" if op.require("wrap", "clamp") == "wrap" else f"({amount} > 32 ? 32 : {amount})"
    both = f"({high} << 32 | {low})"
    return op.result(f"{both} << {amount} >> 32" if op.require("l", "r") == "l" else f"{both} >> {amount}")


@handles("lop3", floats=False)
def _any_logic(op: Operation) -> str:
    *inputs, _ = _sources(op, 4)
    if not isinstance(table := op.operands[4], Literal) or table.value is None:
        raise UnsupportedError("a table that is an expression")
    rows = [row for row in range(8) if table.value >> row & 1]
    terms = [" & ".join("~" * (not row >> (2 - at) & 1) + name for at, name in enumerate(inputs)) for row in rows]
    return op.result(" | ".join(f"({term})" for term in terms) or "0")


@handles("bfe", floats=False)
def _extract(op: Operation) -> str:
    op.expect(4)
    field = f"{op.integer(2, 'u32')}, {op.integer(3, 'u32')}"
    return op.result(f"emu_extract({op.integer(1)}, {field}, {op.width}, {int(op.type[0] == 's')})")


@handles("bfi", floats=False)
def _insert(op: Operation) -> str:
    op.expect(5)
    field = f"{op.integer(3, 'u32')}, {op.integer(4, 'u32')}"
    return op.result(f"emu_insert({op.integer(1)}, {op.integer(2)}, {field}, {op.width})")


@handles("bmsk", "szext", floats=False)
def _mask(op: Operation) -> str:
    op.expect(3)
    wraps = op.require("wrap", "clamp") == "wrap"
    a, b = (f"({each} & 31)" if wraps else f"CLAMP({each}, 0, 32)" for each in (op.integer(i, "u32") for i in (1, 2)))
    if op.opcode == "bmsk":
        return op.result(f"emu_insert(~0ull, 0, {a}, {b}, 32)")
    return op.result(f"emu_extract({op.integer(1)}, 0, {b}, 32, {int(op.type[0] == 's')})")


@handles("prmt", floats=False)
def _permute(op: Operation) -> str:
    a, b, selector = _sources(op, 3)
    if mode := op.take(*_PRMT_MODES):
        selector = f"(u32[]){{{', '.join(map(str, _PRMT_MODES[mode]))}}}[{selector} & 3]"
    return op.result(f"emu_permute({a}, {b}, {selector})")


@handles("dp4a", "dp2a", floats=False)
def _dot_product(op: Operation) -> str:
    (a, b, c), (a_sign, b_sign) = _sources(op, 3), (name[0] for name in op.types)
    a_type, first = f"{a_sign}8", 0
    if op.opcode == "dp2a":
        a_type, first = f"{a_sign}16", 2 * (op.require("lo", "hi") == "hi")
    width = TYPE_BITS[a_type]
    terms = [
        f"(s64)({c_integer(a_type)})({a} >> {width * at}) * ({b_sign}8)({b} >> {8 * (first + at)})"
        for at in range(32 // width)
    ]
    return op.result(" + ".join([c, *terms]))
