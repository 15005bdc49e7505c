"""Progress in a notebook: one output of the cell, which is replaced as the run goes on."""

import html
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

_MOST_LINES = 60


def in_notebook() -> bool:
    """Whether this is an IPython kernel. IPython in a terminal has none."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return getattr(shell, "kernel", None) is not None


class CellOutput:
    """The latest lines of a run, with a bar for each task below them. It needs no widgets."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque(maxlen=_MOST_LINES)
        self._handle: Any = None

    def draw(self, bars: Sequence[tuple[float | None, str]]) -> None:
        """Each bar is a share that is done, if that is known, and its text."""
        if not (self.lines or bars or self._handle):
            return
        rows = [html.escape(line) for line in self.lines]
        for share, text in bars:
            value = "" if share is None else f' value="{share:.3f}"'
            rows.append(f"<progress{value}></progress> {html.escape(text)}")
        bundle = {
            "text/plain": "\n".join([*self.lines, *(text for _, text in bars)]),
            "text/html": "<pre>" + "\n".join(rows) + "</pre>",
        }
        if self._handle is None:
            self._handle = sys.modules["IPython"].display.display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
