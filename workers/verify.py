"""A checking job from the inside of its sandbox: one loaded binary, called on one data set after another."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farm.records.data_sets import DATA_SETS
from farm.records.device import Device
from farm.records.job import Check, CheckJob
from farm.records.measurement import CandidateError, Measurement
from farm.workers.check import MismatchError
from farm.workers.runner import Loaded, Runner
from farm.workers.sandbox import child
from farm.workers.session import Session, open_session


def verify(
    runner: type[Runner], job: CheckJob, device: Device, data: Path, expected: Mapping[str, Path], folder: Path
) -> list[Measurement]:
    """A result for each check, up to a decisive one that fails. A crash is blamed on the check, by its number.

    `data` holds a folder for each workload, and `expected` says by a workload's key where its outputs are.
    """
    results: list[Measurement] = []
    for fence, checks in itertools.groupby(job.checks, lambda check: DATA_SETS[check.data_set].fence):
        (own := folder / str(len(results))).mkdir()
        with open_session(runner, device, job.workload, [job.build], data / job.workload.key, own, fence) as session:
            kernel = session.load(len(results), job.build)
            for check in checks:
                with child.waiting():
                    session.switch_to(check.workload, data / check.workload.key, DATA_SETS[check.data_set].guard)
                    jittered = [expected[each.key] for each in check.jittered if each.key in expected]
                    session.expect(expected[check.workload.key], jittered)
                    facts = _facts(session, check, is_by_default=job.baseline is not None)
                results.append(_call(session, kernel, len(results), facts))
                if check.is_decisive and results[-1].status != "ok":
                    return results
    return results


def _facts(session: Session, check: Check, is_by_default: bool) -> dict[str, Any]:
    """Of the expected outputs: which are all zeros, and a checksum of each that the default config wrote."""
    outputs = session.expectations if DATA_SETS[check.data_set].guard == "usual" else {}
    return {
        "all_zero": [name for name, each in outputs.items() if each.is_all_zero],
        "checksums": {name: each.checksum for name, each in outputs.items() if is_by_default},
    }


def _call(session: Session, kernel: Loaded, number: int, facts: Mapping[str, Any]) -> Measurement:
    try:
        time_ms = session.checked_call(number, kernel, second=bool(number % 2))
    except CandidateError as error:
        if error.status != "wrong_result":
            raise
        conditions = {**facts, "is_mismatch": isinstance(error, MismatchError)}
        return Measurement(error.status, error=error.message, conditions=conditions)
    return Measurement("ok", (time_ms,), conditions=facts)
