"""Parses PTX. It knows the grammar and not the instruction set, so an instruction of any name is kept.

Each statement is taken by one regular expression, which keeps parsing linear and well ahead of ptxas.
"""

import functools
import re
from typing import NoReturn

from ptxopt.operands import IDENTIFIER, MAX_NESTING, parse_operands, split_list
from ptxopt.syntax import (
    SPACES,
    Directive,
    Function,
    Instruction,
    Label,
    Module,
    Name,
    PtxError,
    Scope,
    Statement,
    Variable,
    integer_value,
)

MAX_BYTES = 64 << 20

# Python before 3.11.5 gets a possessive repeat of a group wrong, so those are written (?>(?:...)*).
_STRING = r'"(?>(?:[^"\\\n]++|\\.)*)"'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*+|/\*(?s:.*?)(?:(\*/)|\Z)")
_SPACE = re.compile(r"\s*+")
_STATEMENT = re.compile(
    rf"""\s*+(?:
        (?P<label>{IDENTIFIER})\s*+:(?!:)
      | (?:@\s*+(?P<negated>!)?\s*+(?P<guard>{IDENTIFIER})\s++)?
        (?P<mnemonic>[a-z_]\w*+(?>(?:\s*+\.\w++(?:::\w++)*)*))(?P<operands>[^;]*+);
      | (?P<brace>[{{}};])
      | \.(?P<directive>\w++)
    )""",
    re.VERBOSE | re.ASCII,
)
_QUALIFIER = re.compile(
    r"\s*+\.(?:align\s++(\w++)|(attribute\s*+\((?>(?:[^()]++|\([^()]*+\))*)\)|\w++(?:::\w++)?))", re.ASCII
)
_DECLARATOR = re.compile(
    rf"\s*({IDENTIFIER})\s*(?:<\s*(\w+)\s*>)?\s*((?>(?:\[\s*+\w*+\s*+\]\s*+)*))(?:=(.+))?", re.ASCII | re.DOTALL
)
_SIGNATURE = re.compile(rf"\s*+(?:\(([^()]*+)\))?\s*+({IDENTIFIER})\s*+(?:\(([^()]*+)\))?", re.ASCII)
_TUNING = re.compile(
    rf"\s*+\.(?:(pragma)\s*+((?>(?:{_STRING}|[\s,]++)+);)|(\w++)((?:\s*+\d\w*+(?>(?:\s*+,\s*+\d\w*+)*))?))", re.ASCII
)
_UP_TO_SEMICOLON = re.compile(rf'(?>(?:[^;"]++|{_STRING})*);')
# The directives that end without a semicolon.
_UNTERMINATED = {
    name: re.compile(pattern, re.ASCII)
    for name, pattern in {
        "version": r"\s++\d++\.\d++",
        "target": r"\s++\w++(?>(?:\s*+,\s*+\w++)*)",
        "address_size": r"\s++\d++",
        "file": rf"\s++\d++\s*+{_STRING}(?:[ \t]*+{_STRING})?(?:\s*+,\s*+\w++){{0,2}}",
        "loc": r"\s++\d++\s++\d++(?:[ \t]++\d++)?(?:\s*+,\s*+function_name[^,]++,\s*+inlined_at(?:\s++\d++){3})?",
        "section": r"\s*+[\w.$]++\s*+\{[^{}]*+\}",
    }.items()
}
_TERMINATED = ("pragma", "alias", "branchtargets", "calltargets", "callprototype")
_LINKAGE = ("visible", "extern", "weak", "common")


def _without_comment(match: re.Match[str]) -> str:
    text = match[0]
    if text.startswith("/*") and not match[1]:
        raise PtxError(f"line {match.string.count(chr(10), 0, match.start()) + 1}: this comment never ends")
    return text if text[0] == '"' else "\n" * text.count("\n") or " "


@functools.lru_cache(maxsize=1 << 12)
def _split_mnemonic(text: str) -> tuple[str, tuple[str, ...]]:
    opcode, *modifiers = "".join(text.split()).split(".")
    return opcode, tuple(modifiers)


def _qualifiers(text: str, at: int) -> tuple[list[str], int]:
    words = []
    while match := _QUALIFIER.match(text, at):
        words.append(f"align {integer_value(match[1])}" if match[1] else "".join(match[2].split()))
        at = match.end()
    return words, at


def _variables(text: str) -> list[Variable]:
    """From a declaration without its semicolon."""
    qualifiers, at = _qualifiers(text, 0)
    if SPACES.isdisjoint(qualifiers):
        raise ValueError(f"{' '.join(text.split())[:60]!r} names no state space")
    variables = []
    for part in split_list(text[at:]):
        if not (match := _DECLARATOR.fullmatch(part)):
            raise ValueError(f"cannot read the declaration of {part.strip()[:60]!r}; is a semicolon missing?")
        sizes = tuple(integer_value(size) if size else None for size in re.findall(r"\[\s*(\w*)", match[3]))
        count = integer_value(match[2]) if match[2] else None
        variables.append(Variable(tuple(qualifiers), match[1], count, sizes, match[4] and " ".join(match[4].split())))
    return variables


def _parameters(text: str | None) -> tuple[Variable, ...]:
    return tuple(_variables(part)[0] for part in text.split(",")) if text and text.strip() else ()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._counted, self._lines = 0, 1

    def _line(self, position: int) -> int:
        if position < self._counted:
            return self._text.count("\n", 0, position) + 1
        self._lines += self._text.count("\n", self._counted, position)
        self._counted = position
        return self._lines

    def _skip_space(self) -> int:
        match = _SPACE.match(self._text, self._at)
        assert match is not None
        return match.end()

    def _fail(self, message: str) -> NoReturn:
        """At the statement that begins next."""
        raise PtxError(f"line {self._line(min(self._skip_space(), len(self._text.rstrip())))}: {message}") from None

    def _unexpected(self, wanted: str) -> NoReturn:
        rest = self._text[self._skip_space() :]
        if ";" not in rest and "}" not in rest:
            self._fail(f"the text ends where {wanted} should be; is it cut short?")
        self._fail(f"expected {wanted}, not {rest.partition(chr(10))[0][:60]!r}")

    def module(self) -> Module:
        items: list[Directive | Variable | Function] = []
        try:
            while self._skip_space() < len(self._text):
                match = _STATEMENT.match(self._text, self._at)
                if not items and (match is None or match["directive"] != "version"):
                    self._fail("this is not PTX, which begins with .version")
                if match is None or not match["directive"]:
                    self._unexpected("a directive, a variable or a function")
                qualifiers, after = _qualifiers(self._text, self._at)
                if match["directive"] in (*_LINKAGE, "entry", "func") and {"entry", "func"} & set(qualifiers):
                    items.append(self._function(qualifiers, after))
                else:
                    items += self._directive(match)
        except PtxError:
            raise
        except ValueError as error:
            self._fail(str(error))
        if not any(isinstance(item, Directive) and item.name == "target" for item in items):
            self._fail("the text ends before .target; is it empty or cut short?")
        return Module(tuple(items))

    def _directive(self, match: re.Match[str]) -> list[Directive] | list[Variable]:
        name, start = match["directive"], match.end()
        declares = name in SPACES or name in _LINKAGE
        if not (declares or name in _UNTERMINATED or name in _TERMINATED):
            self._fail(f"unknown directive .{name}")
        if not (rest := _UNTERMINATED.get(name, _UP_TO_SEMICOLON).match(self._text, start)):
            self._unexpected(f"a whole .{name}")
        parsed = _variables(self._text[self._at : rest.end() - 1]) if declares else [Directive(name, rest[0].strip())]
        self._at = rest.end()
        return parsed

    def _function(self, qualifiers: list[str], after: int) -> Function:
        if not (signature := _SIGNATURE.match(self._text, after)):
            self._unexpected("a function's name and parameters")
        returns, parameters = _parameters(signature[1]), _parameters(signature[3])
        self._at, directives = signature.end(), []
        while match := _TUNING.match(self._text, self._at):
            directive = Directive(match[1] or match[3], (match[2] or match[4]).strip())
            if match[4]:
                _ = directive.numbers  # raises for one that is none
            directives.append(directive)
            self._at = match.end()
        mark = self._text[(at := self._skip_space()) : at + 1]
        if mark not in ("{", ";"):
            self._unexpected(f"the body of {signature[2]}")
        self._at = at + 1
        scope = self._scope(1) if mark == "{" else None
        return Function(tuple(qualifiers), signature[2], returns, parameters, tuple(directives), scope)

    def _scope(self, depth: int) -> Scope:
        """After its opening brace."""
        if depth > MAX_NESTING:
            self._fail(f"braces are nested more than {MAX_NESTING} deep")
        body: list[Statement] = []
        while match := _STATEMENT.match(self._text, self._at):
            label, negated, guard, mnemonic, operands, brace, _ = match.groups()
            if mnemonic:
                opcode, modifiers = _split_mnemonic(mnemonic)
                parsed = parse_operands(operands) if operands and not operands.isspace() else ()
                condition = Name(guard, negated is not None) if guard else None
                body.append(Instruction(opcode, modifiers, parsed, condition, self._line(match.start("mnemonic"))))
                self._at = match.end()
            elif label or brace:
                self._at = match.end()
                if brace == "}":
                    return Scope(tuple(body))
                if brace != ";":  # inline assembly leaves empty statements
                    body.append(Label(label) if label else self._scope(depth + 1))
            else:
                body += self._directive(match)
        return self._unexpected("an instruction with its semicolon, or a closing brace")


def kernel_signatures(text: str) -> dict[str, tuple[Variable, ...]]:
    """Each kernel's parameters, by its name. It reads no body, so it also serves PTX that `parse` refuses."""
    code = _COMMENT.sub(_without_comment, text)
    found = (_SIGNATURE.match(code, entry.end()) for entry in re.finditer(r"\.entry\b", code))
    return {signature[2]: _parameters(signature[3]) for signature in found if signature}


def parse(source: str | bytes) -> Module:
    """Raises `PtxError`, which names the line."""
    if len(source) > MAX_BYTES:
        raise PtxError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    text = source.decode(errors="replace") if isinstance(source, bytes) else source
    text = text.removeprefix("\ufeff").rstrip("\0").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise PtxError("it is binary, not PTX text" + "; a cubin holds machine code" * text.startswith("\x7fELF"))
    return _Parser(_COMMENT.sub(_without_comment, text)).module()
