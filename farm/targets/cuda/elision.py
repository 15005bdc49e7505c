"""Empties the host functions, and the unwanted kernels, of a preprocessed file.

Most of nvcc's time goes on the templates that their bodies instantiate. Functions are told by their looks, so each
emptied one calls `MARK`: if that shows in the wanted PTX, the guess was wrong and the file must be compiled whole.
"""

import re
from collections.abc import Collection, Iterator

MARK = "kernelfarm_elided"

_DECLARATION = f'extern "C" __attribute__((host, device, noreturn)) void {MARK}();\n'.encode()
_TOKEN = re.compile(
    rb"""[{};]|\#[^\n]*|"(?:(?<=R")(\w*)\((?s:.*?)\)\1|(?:\\.|[^"\\\n])*)"|'(?:\\[^\n][0-9a-fA-F]*|[^'\\\n])'"""
)
_DIRECTIVE = re.compile(rb"\#[^\n]*")
_LINES = re.compile(rb"\n(?:\#(?: \d|pragma\s+pack)[^\n]*)?")  # with the directives that reach beyond a body
_ENDS_A_SIGNATURE = re.compile(rb"\)(?:\s|const|noexcept|override|final|&)*\Z")
_SCOPE = re.compile(rb'\b(?:namespace|struct|class|union)\b|extern\s*"C(?:\+\+)?"\s*\Z')
_TEMPLATE_PARAMETER = re.compile(rb"[<,(>]\s*(?:const\s+)?(?:class|struct)\b(?=[\s\w.:*&]*[,>=)])")
# A body that device code may call, that a constant or a type may depend on, or that is no function's.
_NEEDED = re.compile(
    rb"\b(?:device|constexpr|consteval|auto|requires|enum|device_builtin)\b|\]\s*\(|\(\s*\*\s*\w+\s*\)\s*\("
)
_KERNEL = re.compile(rb"\(\s*global\s*\)")


def _is_wanted(head: bytes, kernels: Collection[bytes]) -> bool:
    return bool(_KERNEL.search(head)) and any(word in kernels for word in re.findall(rb"\w+", head))


def _unneeded_bodies(text: bytes, kernels: Collection[bytes]) -> Iterator[tuple[int, int]]:
    start, tokens = 0, _TOKEN.finditer(text)
    for token in tokens:
        if token[0] in (b";", b"}"):
            start = token.end()
        if token[0] != b"{":
            continue
        head = _DIRECTIVE.sub(b"", text[start : token.start()]).strip()
        is_balanced = head.count(b"(") == head.count(b")")
        if is_balanced and _SCOPE.search(_TEMPLATE_PARAMETER.sub(b"", head)) and not _KERNEL.search(head):
            is_function = _ENDS_A_SIGNATURE.search(head[-80:]) and b"namespace" not in head
            if not is_function and not re.search(rb"\benum\b", head):
                start = token.end()
                continue
            is_balanced = False
        depth, end = 1, len(text)
        for inner in tokens:
            if not (depth := depth + (inner[0] == b"{") - (inner[0] == b"}")):
                end = inner.start()
                break
        is_body = is_balanced and bool(_ENDS_A_SIGNATURE.search(head[-80:]))
        if is_body and not _NEEDED.search(head) and not _is_wanted(head, kernels):
            yield token.end(), end
        # After an initializer's braces, the declaration goes on.
        if is_body or not re.match(rb"\s*[,{)>]", text[end + 1 : end + 200]):
            start = end + 1


def elided(text: bytes, kernels: Collection[str]) -> bytes:
    """`kernels` has the plain names of the wanted ones. Every line keeps its number."""
    pieces, at = [_DECLARATION], 0
    for start, end in _unneeded_bodies(text, {name.encode() for name in kernels}):
        pieces += [text[at:start], MARK.encode(), b"();", *_LINES.findall(text, start, end)]
        at = end
    return b"".join([*pieces, text[at:]])
