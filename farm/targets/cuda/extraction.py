"""Cuts a compiler's PTX down to some kernels and what they use. It reads no instruction, so the rest may hold any."""

import re
from collections.abc import Collection, Iterator

_TOKEN = re.compile(
    r'//[^\n]*|/\*.*?\*/|"[^"\n]*"|[{};]|^[ \t]*\.(?:version|target|address_size|file)\b[^\n]*', re.M | re.S
)
_COMMENT = re.compile(r"//[^\n]*")
_NAME = re.compile(r"(?<![\w$%.])[A-Za-z_$][\w$]*")
_DECLARATION = re.compile(
    r"\s*(?:\.(?:visible|weak|extern|common)\s+)*\.(?:entry|func|global|const|shared|local|alias)\b"
    r"(?:\s*\.attribute\((?:[^()]|\([^()]*\))*\)|\s*\([^()]*\)|\s*\.\w+|\s+\d+)*\s*([A-Za-z_$][\w$]*)"
)
_INTERNAL = re.compile(r"(?m)^(?=\.(?:entry|global|const)\b)")


def _statements(ptx: str) -> Iterator[str]:
    """Those of the module's own level, each with the comments before it."""
    start = depth = 0
    for token in _TOKEN.finditer(ptx):
        text = token[0].strip()
        depth += (text == "{") - (text == "}")
        is_end = text[0] in ";." or (text == "}" and not ptx.startswith(";", token.end()))
        if is_end and not depth:
            yield ptx[start : token.end()]
            start = token.end()
    yield ptx[start:]


def extracted(ptx: str, wanted: Collection[str]) -> str:
    """`wanted` names kernels and variables. They become visible, so that the driver finds a static one too."""
    statements = [
        (found[1] if (found := _DECLARATION.match(_COMMENT.sub("", text[:4096]).rstrip("/"))) else None, text)
        for text in _statements(ptx)
    ]
    by_name: dict[str | None, list[str]] = {}
    for name, text in statements:
        by_name.setdefault(name, []).append(text)
    used: set[str | None] = set()
    unread: list[str | None] = [None, *wanted]
    while unread:
        code = _COMMENT.sub("", "".join(by_name.get(name := unread.pop(), ())))
        unread += (new := (by_name.keys() & _NAME.findall(code)) - used - {name})
        used |= new
    # What nothing refers to needs no declaration before its definition.
    defined = {name: by_name[name][-1] for name in wanted if name in by_name}
    return "".join(
        _INTERNAL.sub(".visible ", text, 1) if name in defined else text
        for name, text in statements
        if name is None or name in used or text is defined.get(name)
    )
