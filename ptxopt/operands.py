"""Parses an instruction's operands."""

import functools
import re

from ptxopt.syntax import Address, Group, Literal, Name, Opaque, Operand, integer_value

IDENTIFIER = r"(?:[A-Za-z][\w$]*+|[_$%][\w$]*+)"
MAX_NESTING = 64

_INTEGER = r"(?:0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9][0-9]{0,19})[uU]?(?![\w.])"
_FLOAT = r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}|(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?"
_NAME = re.compile(rf"(!\s*)?({IDENTIFIER}(?:\.\w+)?)", re.ASCII)
_NUMBER = re.compile(rf"([-+]?{_INTEGER})|[-+]?(?:{_FLOAT})", re.ASCII)
_SUM = re.compile(rf"({IDENTIFIER})(?:\s*(\+\s*-|[-+])\s*({_INTEGER}))?|({_INTEGER})", re.ASCII)
_MARK = re.compile(r"[][{}(),]")
_FLAT_ITEM = r"(?>(?:[^][{}(),]++|\{[^][{}()]*+\}|\[[^][{}()]*+\]|\([^][{}()]*+\))+)"
_FLAT_ITEMS, _FLAT_LIST = re.compile(_FLAT_ITEM), re.compile(rf"{_FLAT_ITEM}(?>(?:,{_FLAT_ITEM})*)")
_EXPRESSION = re.compile(r"[-+*/%~!&|^<>=?:\w$.\s(),[\]{}]++", re.ASCII)
# Two words with only space between them, as where a semicolon or a comma was forgotten.
_ADJACENT = re.compile(r"[\w$\]}]\s+[\w$[{]|[\w$\]}]\s+%[A-Za-z_]", re.ASCII)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def split_list(text: str) -> list[str]:
    """At the commas that no bracket encloses. Raises ValueError if the brackets do not pair."""
    if _FLAT_LIST.fullmatch(text):
        return _FLAT_ITEMS.findall(text)
    parts, start = [], 0
    expected: list[str] = []
    for match in _MARK.finditer(text):
        if (mark := match[0]) in _CLOSERS:
            expected.append(_CLOSERS[mark])
            if len(expected) > MAX_NESTING:
                raise ValueError(f"brackets are nested more than {MAX_NESTING} deep")
        elif mark != ",":
            if not expected or expected.pop() != mark:
                raise ValueError(f"unexpected {mark!r}; is a semicolon missing?")
        elif not expected:
            parts.append(text[start : match.start()])
            start = match.end()
    if expected:
        raise ValueError(f"{expected[-1]!r} is missing")
    return [*parts, text[start:]]


def _sum(text: str, bracketed: bool) -> Address | None:
    if not (match := _SUM.fullmatch(text)):
        return None
    offset = integer_value(match[3] or match[4] or "0")
    return Address(match[1], -offset if "-" in (match[2] or "") else offset, bracketed, bool(match[3]) and not offset)


@functools.lru_cache(maxsize=1 << 14)
def parse_operand(spaced: str) -> Operand:
    """Raises ValueError, with what is wrong."""
    text = spaced.strip()
    if match := _NAME.fullmatch(text):
        return Name(match[2], match[1] is not None)
    if match := _NUMBER.fullmatch(text):
        return Literal(text, integer_value(text) if match[1] else None)
    if not text:
        raise ValueError("an operand is missing")
    if text[0] == "[" and text[-1] == "]" and (address := _sum(text[1:-1].strip(), bracketed=True)):
        return address
    if not _EXPRESSION.fullmatch(text) or _ADJACENT.search(text):
        raise ValueError(f"cannot read the operand {text[:60]!r}; is a comma or a semicolon missing?")
    if text[0] + text[-1] in ("{}", "()") and text.count(text[0]) == 1:
        inner = text[1:-1]
        return Group(text[0], parse_operands(inner) if inner.strip() else ())
    if address := _sum(text, bracketed=False):
        return address
    first, bar, second = text.rpartition("|")
    if bar and _NAME.fullmatch(second.strip()) and "|" not in first and len(split_list(first)) == 1:
        return Group("|", (parse_operand(first), parse_operand(second)))
    return Opaque(" ".join(text.split()))


def parse_operands(text: str) -> tuple[Operand, ...]:
    return tuple(map(parse_operand, split_list(text)))
