"""Counts for how long a command holds each device, and how much of that time its jobs fill."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from farm.records.device import DeviceId

RECENT_S = 60.0


@dataclass
class _Clock:
    name: str
    held_s: float = 0  # before `since`
    since: float | None = None  # None while it is not held
    busy_s: float = 0
    # When it was read, with its held and busy seconds by then. The first is where the recent share begins.
    readings: deque[tuple[float, float, float]] = field(default_factory=lambda: deque([(0.0, 0.0, 0.0)]))

    def held_by(self, now: float) -> float:
        return self.held_s + (0 if self.since is None else now - self.since)

    def recent_share(self, now: float) -> float | None:
        self.readings.append((now, held_s := self.held_by(now), self.busy_s))
        while self.readings[1][0] <= now - RECENT_S:
            self.readings.popleft()
        _, was_held_s, was_busy_s = self.readings[0]
        return busy_share(self.busy_s - was_busy_s, held_s - was_held_s)


def busy_share(busy_s: float, held_s: float) -> float | None:
    """A job counts when it ends, so a span of time may have a little more than its own."""
    return min(busy_s / held_s, 1.0) if held_s > 0 else None


class DeviceUse:
    """Of one command, over all of its executors. A device that two of them hold counts once. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clocks: dict[DeviceId, _Clock] = {}
        self._held: dict[Hashable, Mapping[DeviceId, str]] = {}
        self._most = defaultdict[str, int](int)  # at once, by name
        self._kernels = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))

    def hold(self, holder: Hashable, names: Mapping[DeviceId, str]) -> None:
        """From now on the `holder` has these devices, and no others."""
        now, counts = time.monotonic(), defaultdict[str, int](int)
        with self._lock:
            self._held = {each: its for each, its in (self._held | {holder: names}).items() if its}
            held = {device: name for its in self._held.values() for device, name in its.items()}
            for device, clock in self._clocks.items():
                clock.held_s, clock.since = clock.held_by(now), now if device in held else None
            for device, name in held.items():
                self._clocks.setdefault(device, _Clock(name, since=now))
                counts[name] += 1
                self._most[name] = max(self._most[name], counts[name])

    def add_job(self, device: DeviceId, name: str, kernel: str, seconds: float) -> None:
        with self._lock:
            if device not in self._clocks:
                self._clocks[device] = _Clock(name)
            self._clocks[device].busy_s += seconds
            self._kernels[name][kernel] += seconds

    def devices(self) -> list[dict[str, Any]]:
        """Each that was ever held, as `farm status` shows it."""
        now = time.monotonic()
        with self._lock:
            return [
                {"name": clock.name, "node": device.node, "index": device.index, "uid": device.uid}
                | {"held": clock.since is not None, "held_s": round(held_s := clock.held_by(now), 3)}
                | {"busy_s": round(clock.busy_s, 3), "busy": busy_share(clock.busy_s, held_s)}
                | {"recently_busy": clock.recent_share(now)}
                for device, clock in self._clocks.items()
            ]

    def by_name(self) -> dict[str, dict[str, Any]]:
        """The most `devices` at once; `offered_s` and `busy_s` over all of them; and the busy seconds of `kernels`."""
        now, held_s = time.monotonic(), defaultdict[str, float](float)
        with self._lock:
            for clock in self._clocks.values():
                held_s[clock.name] += clock.held_by(now)
            return {
                name: {"devices": self._most[name], "offered_s": seconds}
                | {"busy_s": sum(self._kernels[name].values()), "kernels": dict(self._kernels[name])}
                for name, seconds in held_s.items()
            }
