"""The video instructions: integer arithmetic on a selected part of each word, or on its two or four lanes at once."""

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.operation import Operation, handles
from ptxopt.syntax import Name, Operand

# Of two `s64` values.
_FORMULAS = {
    "vadd": "{0} + {1}",
    "vsub": "{0} - {1}",
    "vavrg": "({0} + {1} + ({0} + {1} >= 0)) >> 1",
    "vabsdiff": "{0} < {1} ? {1} - {0} : {0} - {1}",
    "vmin": "{0} < {1} ? {0} : {1}",
    "vmax": "{0} > {1} ? {0} : {1}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SECONDARY = {name: _FORMULAS[f"v{name}"] for name in ("add", "min", "max")}
_PART_BITS = {"b": 8, "h": 16}


def _split(operand: Operand) -> tuple[Operand, str]:
    """A register, and its selector, such as `b3210`."""
    if not isinstance(operand, Name):
        return operand, ""
    register, _, selector = operand.text.partition(".")
    return Name(register), selector


def _place(selector: str) -> tuple[int, int]:
    """The first bit and the width of a scalar instruction's part of a word."""
    return (int(selector[1:]) * _PART_BITS[selector[0]], _PART_BITS[selector[0]]) if selector else (0, 32)


def _part(bits: str, start: int, width: int, type_name: str) -> str:
    return f"(s64)({type_name[0]}{width})({bits} >> {start})"


def _formula(op: Operation, opcode: str) -> str:
    if opcode == "vset":
        return f"{{0}} {_COMPARISONS[op.require(*_COMPARISONS)]} {{1}}"
    return _FORMULAS[opcode]


def _types(op: Operation) -> list[str]:
    """Of the result and of the two sources. A comparison's result is unsigned."""
    return ["u32", *op.types][-3:]


def _saturated(value: str, type_name: str, width: int) -> str:
    least = -(2 ** (width - 1)) if type_name[0] == "s" else 0
    return f"CLAMP({value}, {least}ll, {least + 2**width - 1}ll)"


def _merged(word: str, value: str, start: int, width: int) -> str:
    return f"emu_insert({value}, {word}, {start}, {width}, 32)"


@handles(*(f"{name}{lanes}" for name in (*_FORMULAS, "vset") for lanes in (2, 4)), floats=False)
def _simd(op: Operation) -> str:
    op.expect(4)
    lanes, formula, (d_type, *types) = int(op.opcode[-1]), _formula(op, op.opcode[:-1]), _types(op)
    (d, mask), (a, a_selector), (b, b_selector) = map(_split, op.operands[:3])
    width, saturates, adds = 32 // lanes, op.take("sat"), op.take("add")
    # A selector names the highest lane first, and numbers the parts of both sources together.
    picks = [
        [int(digit) for digit in selector[:0:-1]] or list(range(first, first + lanes))
        for selector, first in ((a_selector, 0), (b_selector, lanes))
    ]
    steps = [f"u64 both = {op.bits(b, 'b32')} << 32 | {op.bits(a, 'b32')}, d = {op.integer(3, 'b32')}; s64 a, b, v;"]
    for lane in map(int, mask[1:]) if mask else range(lanes):
        x, y = (_part("both", width * pick[lane], width, its) for pick, its in zip(picks, types, strict=True))
        value = _saturated("v", d_type, width) if saturates else "v"
        new = f"d + {value}" if adds else _merged("d", value, width * lane, width)
        steps.append(f"a = {x}, b = {y}, v = {formula.format('a', 'b')}, d = {new};")
    return " ".join([*steps, op.assign(d, "d")])


@handles(*_FORMULAS.keys() - {"vavrg"}, "vset", "vshl", "vshr", floats=False)
def _scalar(op: Operation) -> str:
    op.expect(3, 4)
    (d_type, *types), ((d, d_selector), *sources) = _types(op), map(_split, op.operands[:3])
    a, b = (
        _part(op.bits(register, "b32"), *_place(selector), its)
        for (register, selector), its in zip(sources, types, strict=True)
    )
    if op.opcode in ("vshl", "vshr"):
        amount = "(b & 31)" if op.require("wrap", "clamp") == "wrap" else "(b > 32 ? 32 : b)"
        value = f"((s128)a {'<<' if op.opcode == 'vshl' else '>>'} {amount})"
    else:
        value = f"({_formula(op, op.opcode).format('a', 'b')})"
    start, width = _place(d_selector)
    value = _saturated(value, d_type, width) if op.take("sat") else value
    secondary = op.take(*_SECONDARY)
    if bool(secondary or d_selector) != (len(op.operands) == 4):
        raise UnsupportedError(f"a form with {len(op.operands)} operands")
    c = _part(op.integer(3, "b32"), 0, 32, d_type) if len(op.operands) == 4 else "0"
    result = _SECONDARY[secondary].format("v", "c") if secondary else _merged("c", "v", start, width)
    return f"s64 a = {a}, b = {b}, c = {c}, v = {value}; {op.assign(d, result)}"
