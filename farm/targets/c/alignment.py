"""Tells from its sources whether a C kernel may count on the alignment that it was tuned with.

A compiler assumes no more of a pointer than its element's alignment, unless the source tells it to. So this looks for
every way of telling it, and for code that it cannot read. A wrong yes only costs a copy.
"""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from farm.targets.c.toolchain import BINARY

_TELLING = re.compile(rb"(?i:align)|vector_(size|type)|\bmode\b|__mode__|\b_*asm|__builtin_(ia32|neon|assume)|intptr_t")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include\w*[ \t]*[<"]?([^\s>"]*)', re.MULTILINE)
_SCALAR_HEADERS = re.compile(
    r"c?(assert|complex|ctype|errno|fenv|float|inttypes|limits|math|std(arg|bool|def|int|io|lib)|string|tgmath|time)(\.h)?"
    r"|omp\.h|algorithm|array|functional|memory|numeric|tuple|type_traits|utility|vector"
)
_UNSEEN_CODE = re.compile(r"(?<!\S)(-l(?!m\b)|-include|-imacros|@)|\.(a|s|S|(?<!\.c\.)o)(?!\S)|(?<!-o kernel)\.so\b")


def may_need_alignment(files: Mapping[str, bytes], command: str) -> bool:
    """`files` are a build's, and `command` made it."""
    own = {PurePosixPath(name).name for name in files}
    texts = [text for name, text in files.items() if name != BINARY and not name.startswith("farm_")]
    included = {name.decode(errors="replace") for text in texts for name in _INCLUDE.findall(text)}
    return (
        any(_TELLING.search(text) for text in (*texts, command.encode()))
        or bool(_UNSEEN_CODE.search(command))
        or not all(PurePosixPath(name).name in own or _SCALAR_HEADERS.fullmatch(name) for name in included)
    )
