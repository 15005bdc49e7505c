"""What one task's trials show. They are read once, and what is kept of them does not grow with their number."""

import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from farm.records.candidate import assignments
from farm.text.formatting import gist

_SAMPLE = 2000  # trials, for the regression
_FEWEST = 8
_STEPS = 60
_LEVELS, _PARAMETERS = 16, 24  # of a parameter; and parameters that are shown
_CAUSES, _MESSAGE_CHARS = 12, 1200
_OTHER = "other causes"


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
    effects: dict[str, float] = field(default_factory=dict)  # a transform's factor on the time
    failures: list[Failure] = field(default_factory=list)


def analyse(rows: Iterable[Any]) -> Analysis:
    """From `farm.db.queries.outcomes`."""
    found, generator, sample, worked = Analysis(), random.Random(0), list[Any](), 0
    failures: dict[tuple[str, str], Failure] = {}
    for row in rows:
        found.trials += row.purpose == "search"
        if row.status != "ok":
            found.failed += 1
            _count(row, failures)
        elif row.purpose == "search":
            if not found.steps or row.time_ms < found.steps[-1][1]:
                found.steps.append((found.trials, row.time_ms))
                if len(found.steps) > 2 * _STEPS:
                    del found.steps[1:-1:2]
            worked += 1
            if len(sample) < _SAMPLE:
                sample.append(row)
            elif (at := generator.randrange(worked)) < _SAMPLE:
                sample[at] = row
    found.failures = sorted(failures.values(), key=lambda failure: -failure.count)
    if len(sample) >= _FEWEST:
        found.importance, found.effects = _regress(sample)
    return found


def _count(row: Any, failures: dict[tuple[str, str], Failure]) -> None:
    """Messages that differ only in their numbers have one cause."""
    cause = gist(row.error or "") or "no message"
    if (key := (row.status, re.sub(r"-?(0x[0-9a-f]+|\d[\d.]*(e[-+]?\d+)?)", "N", cause))) not in failures:
        if len(failures) >= _CAUSES:
            key = (row.status, cause := _OTHER)
        candidate = " ".join([assignments(row.config), *row.transforms])[:300]
        failures.setdefault(key, Failure(row.status, cause, 0, (row.error or "")[:_MESSAGE_CHARS], candidate))
    failures[key].count += 1


def _levels(values: Sequence[Any]) -> list[int]:
    """Each value's level: many numbers are cut into ranges, and rare strings are taken together."""
    distinct = Counter(values)
    if all(isinstance(value, int) for value in distinct):
        level = {
            value: rank * min(_LEVELS, len(distinct)) // len(distinct) for rank, value in enumerate(sorted(distinct))
        }
    else:
        level = {value: min(rank, _LEVELS - 1) for rank, (value, _) in enumerate(distinct.most_common())}
    return [level[value] for value in values]


def _regress(sample: Sequence[Any]) -> tuple[dict[str, float], dict[str, float]]:
    """One additive model of log time, so that none gets credit for what a search happened to try it with."""
    times = np.log([row.time_ms for row in sample])
    blocks = {}
    for name in dict.fromkeys(name for row in sample for name in row.config):
        if max(levels := _levels([row.config.get(name) for row in sample])):
            blocks[name] = np.eye(max(levels) + 1)[levels]
    used = Counter(name for row in sample for name in row.transforms)
    transforms = [name for name, count in sorted(used.items()) if 2 <= count <= len(sample) - 2]
    if transforms:
        blocks["(transforms)"] = np.array([[name in row.transforms for name in transforms] for row in sample], float)
    if not blocks or times.var() < 1e-12:
        return {}, {}
    inputs = np.hstack(list(blocks.values()))
    inputs -= inputs.mean(0)
    weights = np.linalg.solve(inputs.T @ inputs + 0.5 * np.eye(inputs.shape[1]), inputs.T @ (times - times.mean()))
    noise = float(np.var(times - inputs @ weights)) / max(len(sample) - inputs.shape[1], len(sample) / 4)
    shares, at = {}, 0
    for name, block in blocks.items():
        part = slice(at, at := at + block.shape[1])
        # Each level explains a little by chance alone.
        explained = float(np.var(inputs[:, part] @ weights[part])) - noise * (block.shape[1] - 1)
        shares[name] = min(max(explained / float(times.var()), 0), 1)
    importance = dict(sorted(shares.items(), key=lambda pair: -pair[1])[:_PARAMETERS])
    return importance, dict(zip(transforms, map(math.exp, weights[len(weights) - len(transforms) :]), strict=True))
