"""What one task's trials show. They are read once, and what is kept of them does not grow with their number."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from farm.text.configs import config_text
from farm.text.formatting import gist

_SAMPLE = 2000  # trials, for the regression
_FEWEST = 3
_STEPS = 60
_LEVELS, _PARAMETERS = 16, 24  # of a parameter; and parameters that are shown
_CAUSES, _MESSAGE_CHARS = 12, 1200
_OTHER, _TRANSFORMS = "other causes", "(transforms)"


@dataclass
class Failure:
    """The failed trials of one task that share a status and a cause."""

    status: str
    cause: str
    count: int
    message: str  # of the first
    candidate: str


@dataclass
class Analysis:
    """Statistics of one task's trials: search progress, parameter importance, transform effects and failures."""

    trials: int = 0  # of the search
    failed: int = 0
    steps: list[tuple[int, float]] = field(default_factory=list)  # each trial that was the fastest so far, and its time
    importance: dict[str, float] = field(default_factory=dict)  # the share of the variance of log time
    spans: dict[str, float] = field(default_factory=dict)  # a parameter's worst value over its best, in time
    is_rough: bool = False  # whether the model has more unknowns than there are trials
    # For each value of a parameter, or range of them: its text, and the least time, the quartiles and the most.
    by_value: dict[str, list[tuple[str, list[float]]]] = field(default_factory=dict)
    effects: dict[str, float] = field(default_factory=dict)  # a transform's factor on the time
    failures: list[Failure] = field(default_factory=list)


def analyse(rows: Iterable[Any]) -> Analysis:
    """From `farm.db.queries.outcomes`."""
    found, generator, sample, worked = Analysis(), random.Random(0), list[Any](), 0
    failures: dict[tuple[str, str], Failure] = {}
    fastest = None
    for row in rows:
        found.trials += row.purpose == "search"
        if row.status != "ok":
            found.failed += 1
            _count(row, failures)
        elif row.purpose == "search":
            if not found.steps or row.time_ms < found.steps[-1][1]:
                found.steps.append((found.trials, (fastest := row).time_ms))
                if len(found.steps) > 2 * _STEPS:
                    del found.steps[1:-1:2]
            worked += 1
            if len(sample) < _SAMPLE:
                sample.append(row)
            elif (at := generator.randrange(worked)) < _SAMPLE:
                sample[at] = row
    found.failures = sorted(failures.values(), key=lambda failure: -failure.count)
    if len(sample) >= _FEWEST:
        _regress(sample, found)
    names = [name for name in found.importance if name != _TRANSFORMS] or list(fastest.config if fastest else ())
    drawn = sample if worked <= _SAMPLE else [*sample, fastest]
    found.by_value = {name: its for name in names[:_PARAMETERS] if len(its := _by_value(drawn, name)) > 1}
    return found


def _count(row: Any, failures: dict[tuple[str, str], Failure]) -> None:
    """Messages that differ only in their numbers have one cause."""
    cause = gist(row.error or "") or "no message"
    if (key := (row.status, re.sub(r"-?(0x[0-9a-f]+|\d[\d.]*(e[-+]?\d+)?)", "N", cause))) not in failures:
        if len(failures) >= _CAUSES:
            key = (row.status, cause := _OTHER)
        candidate = config_text(row.config, row.transforms)[:1000]
        failures.setdefault(key, Failure(row.status, cause, 0, (row.error or "")[:_MESSAGE_CHARS], candidate))
    failures[key].count += 1


def _levels(values: Sequence[Any]) -> list[int]:
    """Each value's level: many numbers are cut into ranges, and rare strings are taken together."""
    distinct = Counter(values)
    if all(isinstance(value, int | float) for value in distinct):
        level = {
            value: rank * min(_LEVELS, len(distinct)) // len(distinct) for rank, value in enumerate(sorted(distinct))
        }
    else:
        level = {value: min(rank, _LEVELS - 1) for rank, (value, _) in enumerate(distinct.most_common())}
    return [level[value] for value in values]


def _by_value(sample: Sequence[Any], name: str) -> list[tuple[str, list[float]]]:
    rows, groups = [row for row in sample if name in row.config], defaultdict(list)
    for level, row in zip(_levels([row.config[name] for row in rows]), rows, strict=True):
        groups[level].append(row)
    found = []
    for _, its in sorted(groups.items()):
        values = {row.config[name] for row in its}
        if len(values) > 1:
            text = "others" if str in map(type, values) else f"{min(values)} to {max(values)}"
        else:
            text = str(value).lower() if isinstance(value := values.pop(), bool) else str(value)
        found.append((text, np.quantile([row.time_ms for row in its], (0, 0.25, 0.5, 0.75, 1)).tolist()))
    return found


def _regress(sample: Sequence[Any], found: Analysis) -> None:
    """One additive model of log time, so that none gets credit for what a search happened to try it with."""
    times = np.log([row.time_ms for row in sample])
    blocks = {}
    for name in dict.fromkeys(name for row in sample for name in row.config):
        if max(levels := _levels([row.config.get(name) for row in sample])):
            blocks[name] = np.eye(max(levels) + 1)[levels]
    used = Counter(name for row in sample for name in row.transforms)
    transforms = [name for name, count in sorted(used.items()) if 2 <= count <= len(sample) - 2]
    if transforms:
        blocks[_TRANSFORMS] = np.array([[name in row.transforms for name in transforms] for row in sample], float)
    if not blocks or times.var() < 1e-12:
        return
    inputs = np.hstack(list(blocks.values()))
    inputs -= inputs.mean(0)
    found.is_rough = len(sample) <= inputs.shape[1] - len(blocks)
    ridge = 0.5 if found.is_rough else 0.05
    weights = np.linalg.solve(inputs.T @ inputs + ridge * np.eye(inputs.shape[1]), inputs.T @ (times - times.mean()))
    noise = float(np.var(times - inputs @ weights)) / max(len(sample) - inputs.shape[1], len(sample) / 4)
    shares, at = {}, 0
    for name, block in blocks.items():
        part = slice(at, at := at + block.shape[1])
        # Each level explains a little by chance alone.
        explained = float(np.var(own := inputs[:, part] @ weights[part])) - noise * (block.shape[1] - 1)
        shares[name] = min(max(explained / float(times.var()), 0), 1)
        found.spans[name] = math.exp(np.ptp(own))
    found.importance = dict(sorted(shares.items(), key=lambda pair: -pair[1])[:_PARAMETERS])
    found.effects = dict(zip(transforms, map(math.exp, weights[len(weights) - len(transforms) :]), strict=True))
