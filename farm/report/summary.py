"""The lines that a search ends with: its failures by cause, and the parameters that mattered."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from farm.report.analysis import Analysis, analyse
from farm.text.formatting import counted

if TYPE_CHECKING:
    from farm.db.database import Database

_MOST_CAUSES, _MOST_PARAMETERS, _CAUSE_CHARS = 6, 6, 200
# Even noise is all explained by something, so a parameter must also move the time by more than noise does.
_LEAST_SHARE, _LEAST_SPAN = 0.03, 1.05


def _failures(found: Analysis) -> Iterator[str]:
    if found.failed:
        yield f"failures by cause, in {counted(found.trials, 'trial')}:"
    for each in found.failures[:_MOST_CAUSES]:
        yield f"{each.count:>6,} {each.status}: {each.cause[:_CAUSE_CHARS]}"
        if each.candidate:
            yield f"{'':>6} such as {each.candidate}"
    if rest := sum(each.count for each in found.failures[_MOST_CAUSES:]):
        yield f"{rest:>6,} with other causes, which `farm trials` shows"


def _parameters(found: Analysis) -> Iterator[str]:
    shares = [
        f"{name} {share:.0%}"
        for name, share in found.importance.items()
        if share >= _LEAST_SHARE and found.spans[name] >= _LEAST_SPAN
    ]
    if shares:
        guess = "; a guess, from so few trials" * found.is_rough
        yield f"parameters that mattered: {', '.join(shares[:_MOST_PARAMETERS])} (of the variance in log time{guess})"
    elif found.importance:
        yield "parameters that mattered: none stands out"


def summary(database: "Database", task_id: int) -> list[str]:
    """Of all of the task's trials, since a search carries on where the last one ended."""
    from farm.db import queries  # slow to import, and `tune` imports this module before it starts its workers

    found = analyse(queries.outcomes(database, task_id))
    return [*_failures(found), *_parameters(found)]
