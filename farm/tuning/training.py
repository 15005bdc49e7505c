"""`farm train`: from a store to its predictors, and to a policy file, with progress and checkpoints."""

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.db import logs as stored_logs
from farm.db import queries
from farm.db.database import Database, StoreError
from farm.db.location import Location
from farm.files import overwriting
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.records.log import Log
from farm.search.policy import require_torch
from farm.tuning.progress import Progress

if TYPE_CHECKING:
    from farm.search.policy.file import Policy
    from farm.search.policy.training import Training

_CHECKPOINT_S = 10.0


@dataclass(frozen=True)
class Course:
    """What `train` is asked to do."""

    kernels: Sequence[str]
    to: Path
    time_s: float | None = None
    hold_out: float = 0.2
    estimates: bool = False
    seed: int = 0
    force: bool = False
    # Whether to hold out some trials of every task. In every sweep those are the same, so they judge fairly.
    by_trials: bool = False
    baseline: "Policy | None" = None  # to be scored on them too

    @property
    def checkpoint(self) -> Path:
        return self.to.with_name(f"{self.to.name}.checkpoint")


def _kernels(database: Database, named: Sequence[str]) -> Sequence[str]:
    """Those named, or else all."""
    if not (known := queries.kernels(database)):
        raise FarmError(f"the store {database.location} is empty; run `farm tune` or `farm import`, or check --db")
    if missing := [kernel for kernel in named if kernel not in known]:
        raise FarmError(f"the store {database.location} has no kernel {missing[0]!r}; it has {', '.join(known[:20])}")
    return named or known


def train_stored_predictors(
    db: str | None, named: Sequence[str], estimates: bool, deadline: float, progress: Progress, is_required: bool
) -> list[dict[str, Any]]:
    """The figures of each. Unless they are required, a store may be read-only or have nothing to learn from."""
    from farm.tuning.predictor_training import train_predictors

    with Database(location := Location.parse(db), writable=False) as database:
        kernels = _kernels(database, named)
    try:
        with Database(location, writable=True) as database:
            trained = train_predictors(database, kernels, deadline, estimates)
    except StoreError as error:
        if is_required:
            raise
        progress.warn(f"no predictor is trained: {error}")
        return []
    if is_required and not trained:
        raise FarmError(
            f"the store {location} has nothing to train a predictor on: that takes a kernel with two shapes or devices"
            + "; estimated trials count only with --estimates" * (not estimates)
            + ". For a policy, give --to"
        )
    return trained


def _read_logs(course: Course, location: Location) -> list[Log]:
    with Database(location, writable=False) as database:
        _kernels(database, course.kernels)
        found = [log for log in stored_logs.logs(database, course.kernels, course.estimates) if log.compares]
    lacking = [kernel for kernel in course.kernels if all(log.subject.kernel != kernel for log in found)]
    if lacking or not found:
        raise FarmError(
            f"the store {location} has nothing to train on{f' for {lacking[0]!r}' if lacking else ''}: "
            "that takes two trials of one shape and device, one of them ok"
            + "; estimated ones count only with --estimates"
            * (not course.estimates)
        )
    return found


def _described(logs: Sequence[Log]) -> list[dict[str, Any]]:
    return [
        {"kernel": log.subject.kernel, "shape": dict(log.subject.shape), "device": log.subject.device}
        | {"objective": log.subject.objective, "evidence": log.evidence, "trials": len(log.observations)}
        for log in logs
    ]


def _is_policy_for(kernels: set[str], path: Path, _: bytes) -> bool:
    from farm.search.policy import file

    with contextlib.suppress(FarmError):
        if (policy := file.load(path)).network is not None:
            its = {task["kernel"] for task in policy.record.get("trained_on", ())}
            return not its or not its.isdisjoint(kernels)
    return False


def _begin(course: Course, logs: Sequence[Log], key: str, progress: Progress) -> "Training":
    """From the checkpoint, if a run on the same trials has left one."""
    from farm.search.policy import file
    from farm.search.policy.training import Training

    with contextlib.suppress(FarmError):
        saved = file.load(course.checkpoint)
        if saved.record.get("key") == key and isinstance(steps := saved.record.get("steps"), int):
            progress.say(f"carrying on from step {steps} of {course.checkpoint}")
            return Training(logs, course.seed, saved.network, steps)
    return Training(logs, course.seed)


def train(course: Course, db: str | None, progress: Progress) -> dict[str, Any]:
    """Returns the record that the new file holds, and its name."""
    if course.to.is_dir() or not course.to.absolute().parent.is_dir():
        raise FarmError(f"--to {course.to} must be a file in a folder that exists")
    deadline = time.monotonic() + (course.time_s or math.inf)
    logs = _read_logs(course, location := Location.parse(db))
    require_torch("`farm train`")
    for path in (course.to, course.checkpoint):
        is_own = functools.partial(_is_policy_for, {log.subject.kernel for log in logs}, path)
        overwriting.require_file(path, "a policy for these kernels", is_own, course.force, location)
    from farm.search.policy import file
    from farm.search.policy.network import one_thread
    from farm.search.policy.training import score, split

    kept, held_out, kind = split(logs, course.hold_out, course.by_trials)
    key = digest(course.seed, [[(each.candidate, each.time_ms) for each in log.observations] for log in kept])
    record: dict[str, Any] = {"trained_on": _described(kept), "held_out": _described(held_out), "held_out_by": kind}
    record |= {"seed": course.seed, "key": key, "created_at": datetime.now(UTC).isoformat(timespec="seconds")}
    with one_thread():
        training = _begin(course, kept, key, progress)

        def save_checkpoint() -> None:
            file.save(course.checkpoint, training.network, record | {"steps": training.done})

        save_checkpoint()  # if the folder cannot be written to, now is the time to hear of it
        trials = sum(len(log.observations) for log in kept)
        tasks = f"{len(kept)} task{'s' * (len(kept) > 1)}"
        progress.say(f"training on {trials:,} trials of {tasks}, for up to {training.steps:,} steps")
        began = saved_at = time.monotonic()
        # Reading and importing count, but never leave the training less than half of its time.
        time_s = max(deadline - began, (course.time_s or 0) / 2)
        try:
            while (share := max(training.done / training.steps, (time.monotonic() - began) / time_s)) < 1:
                training.step(share)
                if progress.status_is_due():
                    progress.status(f"step {training.done:,} of {training.steps:,}; {share:.0%} done")
                if time.monotonic() - saved_at > _CHECKPOINT_S:
                    saved_at = time.monotonic()
                    save_checkpoint()
        except KeyboardInterrupt:
            save_checkpoint()
            progress.say(f"interrupted; the same command carries on from {course.checkpoint}")
            raise
        finally:
            progress.close()
        scored = {"score": file.Policy(network=training.network), "untrained_score": file.Policy()}
        for name, policy in (scored | ({"baseline_score": course.baseline} if course.baseline else {})).items():
            record[name] = score(policy, held_out) if held_out else None
    name = file.save(course.to, training.network, record := record | {"steps": training.done})
    course.checkpoint.unlink(missing_ok=True)
    return {"policy": name, "format_version": file.FORMAT_VERSION, **record}
