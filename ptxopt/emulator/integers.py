"""Integer arithmetic, logic and bit fields."""

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.step import Step, c_integer, handles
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


def _sources(step: Step, count: int) -> list[str]:
    step.expect(count + 1)
    if step.type.endswith("x2"):
        raise UnsupportedError("packed integers")
    return [step.integer(index) for index in range(1, count + 1)]


def _with_carry(step: Step, a: str, b: str, sign: str) -> str:
    """add, sub and mad with their carry forms."""
    carry = "t->carry" if step.opcode.endswith("c") else "0"
    if not step.take("cc"):
        return step.result(f"{a} {sign} {b} {sign} {carry}")
    unsigned = f"(u128)(u{step.width})"
    total = f"u128 total = {unsigned}({a}) {sign} {unsigned}({b}) {sign} {carry};"
    return f"{total} t->carry = total >> {step.width} & 1; {step.result('total')}"


@handles("add", "sub", "addc", "subc", floats=False)
def _add(step: Step) -> str:
    (a, b), sign = _sources(step, 2), "+" if step.opcode.startswith("add") else "-"
    return step.result(f"CLAMP({a} {sign} {b}, {_S32_RANGE})") if step.take("sat") else _with_carry(step, a, b, sign)


@handles("mul", "mad", "madc", "mul24", "mad24", floats=False)
def _multiply(step: Step) -> str:
    adds, part = step.opcode.startswith("mad"), step.require("lo", "hi", "wide")
    a, b, *_ = _sources(step, 2 + adds)
    result_type = f"{step.type[0]}{2 * step.width}" if part == "wide" else step.type
    if step.opcode.endswith("24"):
        product = f"({a} << 40 >> 40) * ({b} << 40 >> 40){' >> 16' if part == 'hi' else ''}"
    else:
        product = f"({step.type[0]}128){a} * {b} >> {step.width}" if part == "hi" else f"{a} * {b}"
    product = step.extended(product, result_type)
    if not adds or part == "wide":
        return step.result(f"{product} + {step.integer(3, result_type) if adds else 0}", result_type)
    if step.take("sat"):
        return step.result(f"CLAMP({product} + {step.integer(3)}, {_S32_RANGE})")
    return _with_carry(step, product, step.integer(3), "+")


@handles("div", "rem", floats=False)
def _divide(step: Step) -> str:
    # Neither a zero divisor, whose result PTX leaves open, nor the least integer over -1 may trap here.
    (a, b), signed = _sources(step, 2), int(step.type[0] == "s")
    if step.opcode == "div":
        return step.result(f"!{b} ? -1 : {signed} && {b} == -1 ? -{a} : {a} / {b}")
    return step.result(f"!{b} ? -1 : {signed} && {b} == -1 ? 0 : {a} % {b}")


@handles("min", "max", floats=False)
def _extreme(step: Step) -> str:
    a, b = _sources(step, 2)
    chosen = f"({a} {'<' if step.opcode == 'min' else '>'} {b} ? {a} : {b})"
    return step.result(f"RELU({chosen})" if step.take("relu") else chosen)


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
def _simple(step: Step) -> str:
    formula = _FORMULAS[step.opcode]
    sources = _sources(step, 1 + ("{1}" in formula) + ("{2}" in formula))
    return step.result(formula.format(*sources, width=step.width))


@handles("popc", "clz", "bfind", floats=False)
def _count_bits(step: Step) -> str:
    (a,) = _sources(step, 1)
    if step.opcode == "popc":
        return step.result(f"__builtin_popcountll({a})", "u32")
    if step.opcode == "clz":
        return step.result(f"{a} ? __builtin_clzll({a}) - {64 - step.width} : {step.width}", "u32")
    position = "63 - __builtin_clzll(rest)"
    answer = f"{step.width - 1} - ({position})" if step.take("shiftamt") else position
    return f"u64 rest = {a} < 0 ? ~{a} : {a}; " + step.result(f"rest ? {answer} : -1", "u32")


@handles("shl", "shr", floats=False)
def _shift(step: Step) -> str:
    step.expect(3)
    a, amount = step.integer(1), step.integer(2, "u32")
    if step.opcode == "shr" and step.type[0] == "s":
        return step.result(f"{a} >> ({amount} > 63 ? 63 : {amount})")
    return step.result(f"{amount} > 63 ? 0 : {a} {'<<' if step.opcode == 'shl' else '>>'} ({amount} & 63)")


@handles("shf", floats=False)
def _funnel_shift(step: Step) -> str:
    low, high, amount = _sources(step, 3)
    amount = f"({amount} & 31)" if step.require("wrap", "clamp") == "wrap" else f"({amount} > 32 ? 32 : {amount})"
    both = f"({high} << 32 | {low})"
    return step.result(f"{both} << {amount} >> 32" if step.require("l", "r") == "l" else f"{both} >> {amount}")


@handles("lop3", floats=False)
def _any_logic(step: Step) -> str:
    *inputs, _ = _sources(step, 4)
    if not isinstance(table := step.operands[4], Literal) or table.value is None:
        raise UnsupportedError("a table that is an expression")
    rows = [row for row in range(8) if table.value >> row & 1]
    terms = [" & ".join("~" * (not row >> (2 - at) & 1) + name for at, name in enumerate(inputs)) for row in rows]
    return step.result(" | ".join(f"({term})" for term in terms) or "0")


@handles("bfe", floats=False)
def _extract(step: Step) -> str:
    step.expect(4)
    field = f"{step.integer(2, 'u32')}, {step.integer(3, 'u32')}"
    return step.result(f"emu_extract({step.integer(1)}, {field}, {step.width}, {int(step.type[0] == 's')})")


@handles("bfi", floats=False)
def _insert(step: Step) -> str:
    step.expect(5)
    field = f"{step.integer(3, 'u32')}, {step.integer(4, 'u32')}"
    return step.result(f"emu_insert({step.integer(1)}, {step.integer(2)}, {field}, {step.width})")


@handles("bmsk", "szext", floats=False)
def _mask(step: Step) -> str:
    step.expect(3)
    wraps = step.require("wrap", "clamp") == "wrap"
    a, b = (f"({each} & 31)" if wraps else f"CLAMP({each}, 0, 32)" for each in (step.integer(i, "u32") for i in (1, 2)))
    if step.opcode == "bmsk":
        return step.result(f"emu_insert(~0ull, 0, {a}, {b}, 32)")
    return step.result(f"emu_extract({step.integer(1)}, 0, {b}, 32, {int(step.type[0] == 's')})")


@handles("prmt", floats=False)
def _permute(step: Step) -> str:
    a, b, selector = _sources(step, 3)
    if mode := step.take(*_PRMT_MODES):
        selector = f"(u32[]){{{', '.join(map(str, _PRMT_MODES[mode]))}}}[{selector} & 3]"
    return step.result(f"emu_permute({a}, {b}, {selector})")


@handles("dp4a", "dp2a", floats=False)
def _dot_product(step: Step) -> str:
    (a, b, c), (a_sign, b_sign) = _sources(step, 3), (name[0] for name in step.types)
    a_type, first = f"{a_sign}8", 0
    if step.opcode == "dp2a":
        a_type, first = f"{a_sign}16", 2 * (step.require("lo", "hi") == "hi")
    width = TYPE_BITS[a_type]
    terms = [
        f"(s64)({c_integer(a_type)})({a} >> {width * at}) * ({b_sign}8)({b} >> {8 * (first + at)})"
        for at in range(32 // width)
    ]
    return step.result(" + ".join([c, *terms]))
