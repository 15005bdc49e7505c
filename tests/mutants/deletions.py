"""Takes one wait or fence at a time out of PTX. Every other line keeps its number."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_WAIT_OR_FENCE = re.compile(
    r"(?:@!?%?\w+\s+)?\b(?:mbarrier\.(?:try|test)_wait\S*\s+(?P<answer>[%\w]+)|wgmma\.(?:wait_group|fence)"
    r"|cp\.async\.(?:bulk\.)?wait_|barrier\.cluster\.wait|(?<!\.)fence\.)[^;]*;"
)


class Deletion(NamedTuple):
    line: int
    instruction: str
    ptx: str


def deletions(ptx: str) -> Iterator[Deletion]:
    """A wait at an mbarrier becomes the answer "yes"."""
    ptx = re.sub(r"//.*", "", ptx)
    for match in _WAIT_OR_FENCE.finditer(ptx):
        before, after = ptx[: match.start()], ptx[match.end() :]
        instead = f"mov.pred {match['answer']}, 1;" if match["answer"] else ""
        yield Deletion(before.count("\n") + 1, " ".join(match[0].split()), before + instead + after)
