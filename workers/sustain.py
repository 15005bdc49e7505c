"""A sustained run of one build: passes with their times and checksums, and the GPU's sensors meanwhile."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farm.records.device import Device
from farm.records.job import MeasureJob
from farm.workers.energy import Pace
from farm.workers.runner import Runner, Sensors
from farm.workers.sandbox import child
from farm.workers.session import open_session

SAMPLE_S = 0.05
_SLICE_MS = 50.0


@contextlib.contextmanager
def _sampling(sensors: Sensors, samples: list[dict[str, float | None]], began: float) -> Iterator[None]:
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(SAMPLE_S - (time.monotonic() - began) % SAMPLE_S):
            samples.append({"at_s": round(time.monotonic() - began, 3), **sensors.sample()})

    (thread := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def sustain(
    runner: type[Runner], job: MeasureJob, device: Device, data: Path, passes: int, seconds: float, folder: Path
) -> dict[str, Any]:
    """A pass's checksum is of the outputs of one more call on the first data, after the pass."""
    records, samples = [], list[dict[str, float | None]]()
    with open_session(runner, device, job.workload, job.builds, data, folder) as session:
        kernel, sensors = session.load(0, job.builds[0]), session.runner.sensors()
        session.checked_call(0, kernel, second=False)

        def run(calls: int) -> tuple[int, float]:
            child.step(0)
            return kernel.run(calls)

        pace, began = Pace(run, _SLICE_MS), time.monotonic()
        for _ in range(passes):
            calls, busy_ms = pace.calls, pace.busy_ms
            watching = _sampling(sensors, samples, began) if sensors else contextlib.nullcontext()
            with session.runner.timing() as conditions, watching:
                pace.until(seconds / passes)
            outputs = session.outputs_of(kernel, second=False)
            with child.waiting():
                checksum = hashlib.sha256(b"".join(content.data for content in outputs.values())).hexdigest()[:16]
            time_ms = (pace.busy_ms - busy_ms) / (pace.calls - calls)
            records.append(
                {
                    "calls": pace.calls - calls,
                    "time_ms": time_ms,
                    "checksum": checksum,
                    "disturbed": conditions.get("disturbed"),
                }
            )
    return {"device": device.name, "passes": records, "samples": samples if sensors else None}
