"""The end of a sweep that has a policy: a new one is trained, and replaces the old unless it is worse."""

import contextlib
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.records.errors import FarmError
from farm.tuning.progress import Progress
from farm.tuning.training import Course, train

if TYPE_CHECKING:
    from farm.search.policy.file import Policy


def time_for_it(sweep_s: float) -> float:
    return min(max(0.05 * sweep_s, 6), 600, 0.3 * sweep_s)


def retrain(path: Path, old: "Policy | None", db: str | None, time_s: float, progress: Progress) -> dict[str, Any]:
    """What came of it: `path`, `replaced`, the `reason`, `score` and `previous_score`, and the `name` now in use."""
    from farm.search.policy.file import name_of

    course = Course((), path.with_name(f".{path.name}.candidate"), time_s, force=True, by_trials=True, baseline=old)
    outcome: dict[str, Any] = {"path": str(path), "replaced": False, "score": None, "previous_score": None}
    outcome["name"] = old and old.name
    try:
        record = train(course, db, progress)
        score, bar, reason = record["score"], record.get("baseline_score"), "it is the first"
        outcome |= {"score": score, "previous_score": bar}
        if old is not None:
            if score is None:
                return outcome | {"reason": "there are too few trials to hold any out"}
            reason = f"it scores {score:.3f} on the held-out trials, and the old one {bar:.3f}"
            if score < bar:
                return outcome | {"reason": reason}
            # A checkpoint that the farm did not write must outlast the next sweep too.
            kept = (
                "previous"
                if old.network is not None
                else name_of(Path("original"), path.read_bytes()).replace("@", "-")
            )
            shutil.copy2(path, path.with_name(f"{path.name}.{kept}"))
        course.to.replace(path)
        return outcome | {"replaced": True, "reason": reason, "name": name_of(path, path.read_bytes())}
    except Exception as error:  # whatever it is, the sweep's findings must still come out
        return outcome | {"reason": str(error) if isinstance(error, FarmError) else repr(error)}
    finally:
        with contextlib.suppress(OSError):
            course.to.unlink()
