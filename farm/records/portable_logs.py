"""Logs as JSON, for an export that predicts without a store."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from farm.records.candidate import Candidate, Observation
from farm.records.log import Log, Subject


def to_json(logs: Sequence[Log]) -> dict[str, Any]:
    """A trial is the number of its config and its time. Transforms are left out."""
    numbers: dict[Candidate, int] = {}
    tasks = [
        {
            **asdict(log.subject),
            "evidence": log.evidence,
            "trials": [
                [numbers.setdefault(each.candidate, len(numbers)), each.time_ms]
                for each in log.observations
                if not each.candidate.transforms
            ],
        }
        for log in logs
    ]
    return {"configs": [each.config for each in numbers], "tasks": tasks}


def from_json(data: Mapping[str, Any]) -> list[Log]:
    candidates = list(map(Candidate.of, data["configs"]))
    return [
        Log(
            Subject(task["kernel"], dict(task["shape"]), task["device"], task["arch"], dict(task["limits"])),
            [Observation(candidates[number], time_ms and float(time_ms)) for number, time_ms in task["trials"]],
            task["evidence"],
        )
        for task in data["tasks"]
    ]
