"""The spec's macros in a source: where it mentions them, and where it defines them itself."""

import re
from collections.abc import Collection, Iterator

from farm.records.candidate import Config, Value

_COMMENT = rb"/\*.*?\*/|//(?:\\\n|[^\n])*"
_LITERAL = rb"\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])*'"
# A directive, to the end of its logical line; or something in which there is none.
_TOKEN = re.compile(
    rb"^[ \t]*\#[ \t]*(?P<word>\w+)[ \t]*(?P<name>\w*)(?P<rest>(?:\\\n|%s|%s|[^\n])*)|%s|%s"
    % (_COMMENT, _LITERAL, _COMMENT, _LITERAL),
    re.MULTILINE | re.DOTALL,
)
_NO_TYPE = rb"(?!(?:return|case|else|do|sizeof|throw|goto|and|or|not|unroll|define)\b)"
_AFTER_A_TYPE = re.compile(
    rb"(?:\b%s[A-Za-z_]\w*|(?<![>-])>(?=\s*&))(?:\s+|(?<=>)\s*&\s*)\Z|\b(?:int|float|long)\s*&\s*\Z" % _NO_TYPE
)
_IN_A_LIST = re.compile(rb"\b(?:int|long|short|unsigned|float|double|\w+_t)\s+(?:\w+\s*,\s*)+\Z")
_MEMBER = re.compile(rb"(?:\.|->|::)\s*\Z")
_CONTEXT_BYTES = 200


def macro_text(value: Value) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def definition(name: str, value: Value) -> bytes:
    return f"#define {name} {macro_text(value)}".encode()


def mentions(text: bytes, name: str) -> bool:
    code = re.sub(_COMMENT, b" ", text, flags=re.DOTALL) if name.encode() in text else b""
    return re.search(rb"(?<!\w)%s(?!\w)" % name.encode(), code) is not None


def without_comments(text: bytes) -> bytes:
    """Without strings too."""
    return re.sub(b"%s|%s" % (_COMMENT, _LITERAL), b" ", text, flags=re.DOTALL)


def declares(code: bytes, name: str) -> bool:
    """Whether code without comments seems to declare the name, so that a macro would break it."""
    for match in re.finditer(rb"%s\b\s*(==|.|$)" % name.encode(), code):
        before, after = code[max(0, match.start() - _CONTEXT_BYTES) : match.start()], match[1]
        if re.search(rb"\w\Z", before[-1:]):
            continue
        if after == b"=" or _MEMBER.search(before) or (after in b",;" and _IN_A_LIST.search(before)):
            return True
        if after in b",;)>[{:" and _AFTER_A_TYPE.search(before):
            return True
    return False


def is_tested(text: bytes, name: str) -> bool:
    """Whether an `#if` or its like depends on the name."""
    if name.encode() not in text:
        return False
    conditions = re.findall(rb"\#[ \t]*(?:if|elif)\w*((?:\\\n|[^\n])*)", text)
    return mentions(re.sub(rb"\bL'|\(\s*<[^>\n]*>", b" ", b"\n".join(conditions)), name)  # as in L'a' and (<a.h>)


def _directives(text: bytes, names: Collection[str]) -> Iterator[re.Match[bytes]]:
    """All of them, if the text may define one of the names."""
    defined = {name.decode() for name in re.findall(rb"\#[ \t]*define[ \t]+(\w+)", text)}
    return (match for match in _TOKEN.finditer(text) if match["word"]) if defined.intersection(names) else iter(())


def overridden(text: bytes, macros: Config) -> bytes:
    """With the spec's value in each of its own definitions of these macros. Every line keeps its number."""
    pieces, at = [], 0
    for match in _directives(text, macros):
        if match["word"] == b"define" and (name := match["name"].decode()) in macros:
            refusal = f"#error {name} is a parameter or a shape variable of the spec, so it cannot take arguments"
            line = refusal.encode() if match["rest"].startswith(b"(") else definition(name, macros[name])
            pieces += [text[at : match.start()], line, b"\n" * match[0].count(b"\n")]
            at = match.end()
    return b"".join([*pieces, text[at:]])


def unguarded_definitions(text: bytes, names: Collection[str]) -> dict[str, str]:
    """The file and line of each definition that no `#ifndef` of one of the names, or its like, encloses."""
    found: dict[str, str] = {}
    guards: list[bool] = []
    file, first_line = "", -1
    for match in _directives(text, names):
        word, name = match["word"], match["name"].decode()
        if word == b"line":
            file, first_line = match["rest"].decode(errors="replace").strip(' "'), text.count(b"\n", 0, match.end())
        elif word.startswith(b"if"):
            guards.append((word != b"if" or b"defined" in match[0]) and any(mentions(match[0], each) for each in names))
        elif word == b"endif":
            guards = guards[:-1]
        elif word == b"define" and name in names and not any(guards):
            line = text.count(b"\n", 0, match.start()) - first_line
            found.setdefault(name, f"{file}:{line}")
    return found
