"""A made-up GPU kernel at many shapes, whose blocks run in waves: small tiles win until they need one more wave."""

import itertools
import math
import random

from farm.records.candidate import Candidate, Observation
from farm.records.log import Log, Subject

CONFIGS = [{"ROWS": rows, "WIDTH": width} for rows, width in itertools.product((8, 32), (32, 64, 128))]
CANDIDATES = [Candidate.of(config) for config in CONFIGS]


def time_ms(shape, config, units=24):
    blocks = math.ceil(shape["H"] / config["ROWS"]) * math.ceil(shape["W"] / config["WIDTH"])
    return math.ceil(blocks / units) * (config["ROWS"] * config["WIDTH"]) ** 0.8 / 1000


def shapes(count, seed=0):
    generator = random.Random(seed)
    return [{"H": round(2 ** generator.uniform(2, 7)), "W": round(2 ** generator.uniform(7, 12))} for _ in range(count)]


def log_at(shape, device="gpu", units=24, candidates=CANDIDATES):
    observations = [Observation(each, time_ms(shape, each.config, units)) for each in candidates]
    return Log(Subject("waves", shape, device), observations)


def loss(chosen, units=24):
    """Of pairs of a shape and a config."""
    least = [min(time_ms(shape, each, units) for each in CONFIGS) for shape, _ in chosen]
    ratios = [time_ms(*pair, units) / its for pair, its in zip(chosen, least, strict=True)]
    return math.prod(ratios) ** (1 / len(ratios)) - 1


def as_csv(count):
    rows = [
        [*shape.values(), *each.values(), time_ms(shape, each), "ok"] for shape in shapes(count) for each in CONFIGS
    ]
    return "".join(",".join(map(str, row)) + "\n" for row in [["H", "W", "ROWS", "WIDTH", "time_ms", "status"], *rows])
