"""A spec's expressions, each with the key that it stands under, and the numbers that they yield."""

import math
import re
from collections.abc import Collection

from farm.records.candidate import Config
from farm.records.errors import FarmError
from farm.records.kernel import DTYPE_BYTES, LARGEST, Number
from farm.search.expression import Expression, ExpressionError

_FLOAT_LITERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?[fF]?")  # a parameter may hold one as a string


def integer_limits(dtype: str) -> tuple[int, int]:
    bits = 1 if dtype == "bool" else 8 * DTYPE_BYTES[dtype]
    low = -(2 ** (bits - 1)) if dtype.startswith("int") else 0
    return low, low + 2**bits - 1


def fitted(value: Number, dtype: str, key: str) -> Number:
    """`value` as a number of `dtype`, which must be able to hold it."""
    if "int" not in dtype and dtype != "bool":
        if not abs(value) <= LARGEST.get(dtype, 1.7976931348623157e308):
            raise FarmError(f"{key}: {value} is out of range for {dtype}")
        return float(value)
    low, high = integer_limits(dtype)
    if not low <= value <= high or value != int(value):
        raise FarmError(f"{key}: {value} does not fit {dtype}; choose another dtype, or divide with //")
    return int(value)


class Formula:
    """An expression of a spec, with the key that its errors name."""

    def __init__(self, key: str, text: str) -> None:
        self.key = key
        try:
            self.expression = Expression(text)
        except ExpressionError as error:
            raise FarmError(f"{key}: {error}") from None

    def require_names(self, known: Collection[str]) -> None:
        try:
            self.expression.require_names(known)
        except ExpressionError as error:
            raise FarmError(f"{self.key}: {error}") from None

    def number(self, names: Config) -> Number:
        try:
            value = self.expression(names)
        except ExpressionError as error:
            raise FarmError(f"{self.key}: {error}") from None
        if isinstance(value, str) and _FLOAT_LITERAL.fullmatch(value):
            value = float(value.rstrip("fF"))
        if isinstance(value, str) or not abs(value) < 1e300 or math.isnan(value):
            raise FarmError(f"{self.key}: {self.expression} is {value!r}, not a number of a usable size")
        return int(value) if isinstance(value, bool) else value

    def count(self, names: Config, least: int = 1) -> int:
        value = self.number(names)
        if value != int(value) or value < least:
            hint = "; divide with // or ceil_div" if value != int(value) else ""
            raise FarmError(f"{self.key}: {self.expression} is {value}, not an integer of at least {least}{hint}")
        return int(value)
