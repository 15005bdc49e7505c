"""Made-up tables: a smooth space with a failing corner, whose optimum lies elsewhere on each device."""

import itertools
import math
import random

from farm.records.candidate import Candidate, Observation
from farm.records.log import Log, Subject
from farm.records.table import Row, Table

NAMES = ("A", "B", "C", "KIND")


def time_ms(config, shift=0):
    if config["A"] + config["B"] > 14:
        return None
    distance = (config["A"] - 3 - shift) ** 2 + (config["B"] - 6) ** 2 + (config["C"] - 5) ** 2
    return round(math.exp(math.sqrt(distance) / 4) * (1.5 if config["KIND"] == "plain" else 1) + config["C"] / 999, 5)


def made_up(device="gpu", shift=0, size=None):
    configs = [
        dict(zip(NAMES, values, strict=True)) for values in itertools.product(*[range(1, 9)] * 3, ["plain", "x"])
    ]
    configs = random.Random(device).sample(configs, size) if size else configs
    times = [time_ms(config, shift) for config in configs]
    rows = [Row(Candidate.of(c), "ok" if ms else "launch_error", ms) for c, ms in zip(configs, times, strict=True)]
    return Table("bowl", device, NAMES, tuple(rows))


def as_csv(table):
    lines = [[*(row.candidate.config[name] for name in NAMES), row.time_ms or "", row.status] for row in table.rows]
    return "".join(",".join(map(str, line)) + "\n" for line in [[*NAMES, "time_ms", "status"], *lines])


def as_log(table):
    observations = [Observation(row.candidate, row.time_ms) for row in table.rows]
    return Log(Subject(table.kernel, {}, table.device), observations, "imported")
