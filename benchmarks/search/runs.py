"""Each contender of `benchmarks.search.regret` on one table and one seed."""

import dataclasses
import functools
import itertools
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.search import peers
from farm.db.database import Database
from farm.db.imports import store_tables
from farm.db.location import Location
from farm.formats.tables.reading import read_tables
from farm.records.candidate import Observation
from farm.records.log import Log, Subject
from farm.records.table import Table
from farm.search.listed import ListedSpace
from farm.search.policy.file import Policy, load
from farm.search.predictor.model import Predictor
from farm.search.replay import Replay
from farm.search.strategies import Knowledge
from farm.search.surrogate.prior import Prior
from farm.tuning.progress import Progress
from farm.tuning.training import Course, train

TRIALS = HISTORY = 200
LOG_SIZES = (12, 50, 200, 800)  # trials of each other GPU, for a policy to train on
WIDE = {"auto, 32 in flight, 3% noise": 1, "the same, in batches of 8": 8, "the same, in batches of 32": 32}
_AMD = ("MI", "W")  # how the names of its GPUs begin


def table_paths(spaces: Path) -> list[Path]:
    if not (paths := sorted(spaces.glob("*/*.csv*"))):
        raise SystemExit(f"{spaces} holds no KERNEL/GPU.csv.gz")
    return paths


@functools.cache
def table_at(path: Path) -> Table:
    return read_tables(path)[0]


@functools.lru_cache(1)
def _replay(path: Path) -> Replay:
    return Replay(table_at(path))


def others(path: Path, other_vendor: bool = False) -> list[Path]:
    found = [other for other in sorted(path.parent.glob("*.csv*")) if other != path]
    return [each for each in found if not other_vendor or each.name.startswith(_AMD) != path.name.startswith(_AMD)]


def _samples(paths: Sequence[Path], size: int, seed: int) -> list[Table]:
    tables = [table_at(path) for path in paths]
    return [
        dataclasses.replace(table, rows=tuple(random.Random(f"{table.device} {seed}").sample(table.rows, size)))
        for table in tables
    ]


def _shuffled(times: list[float]) -> list[float]:
    return random.Random(str(times)).sample(times, len(times))


def _reversed(times: list[float]) -> list[float]:
    return [1 / time_ms for time_ms in times]


def _log(table: Table, distort: Callable[[list[float]], list[float]]) -> Log:
    times = iter(distort([row.time_ms for row in table.rows if row.time_ms]))
    observations = [Observation(row.candidate, row.time_ms and next(times)) for row in table.rows]
    return Log(Subject(table.kernel, {}, table.device), observations, "imported")


def _warm(
    path: Path, seed: int, other_vendor: bool = False, distort: Callable[[list[float]], list[float]] = list
) -> list[int]:
    history = [_log(table, distort) for table in _samples(others(path, other_vendor), HISTORY, seed)]
    return _replay(path).run("auto", TRIALS, seed, Knowledge(history=history.copy))


def _copying(path: Path, seed: int, other_vendor: bool = False) -> list[int]:
    """Each other GPU's best config, then each one's second best, and so on."""
    row_of = {row.candidate: number for number, row in enumerate(table_at(path).rows)}
    samples = _samples(others(path, other_vendor), HISTORY, seed)
    ranked = [sorted((row for row in table.rows if row.time_ms), key=lambda row: row.time_ms or 0) for table in samples]
    in_turn = (row.candidate for rows in itertools.zip_longest(*ranked) for row in rows if row)
    return [row_of[candidate] for candidate in dict.fromkeys(in_turn) if candidate in row_of][:TRIALS]


def _ranked(path: Path, seed: int, by_predictor: bool) -> list[int]:
    """The order that one of the two models of history gives the configs, with no results of this GPU's own."""
    table, history = table_at(path), [_log(each, list) for each in _samples(others(path), HISTORY, seed)]
    space = ListedSpace(table.parameters, candidates := sorted(table.representatives, key=str))
    if by_predictor:
        predictor = Predictor(history, {name: each.values for name, each in space.parameters.items()})
        (keys,) = predictor.relative([(Subject(table.kernel, {}, table.device), candidates)])
    else:
        keys = -Prior(space, False, history, random.Random(seed))(candidates).prior
    return [table.representatives[candidates[at]] for at in keys.argsort(kind="stable")[:TRIALS]]


@functools.lru_cache(1)
def _policy(path: Path, size: int) -> Policy:
    """As `farm import` and `farm train` make it, so one GPU is held out and teaches it nothing."""
    with tempfile.TemporaryDirectory() as folder:
        with Database(Location.parse(db := f"{folder}/farm.db"), writable=True) as database:
            store_tables(database, _samples(others(path), size, 0))
        train(course := Course((), Path(folder, "policy.pt")), db, Progress(shown=False))
        return load(course.to)


def _trained(path: Path, seed: int, size: int) -> list[int]:
    table = table_at(path)
    knowledge = Knowledge(Subject(table.kernel, {}, table.device), policy=_policy(path, size))
    return _replay(path).run("rl", 50, seed, knowledge)


def _peer(path: Path, seed: int, peer: str) -> list[int]:
    return peers.run(peer, table_at(path), TRIALS, seed)


CONTENDERS: dict[str, Callable[[Path, int], list[int]]] = {
    **{peer: functools.partial(_peer, peer=peer) for peer in peers.PEERS},
    "auto": lambda path, seed: _replay(path).run("auto", TRIALS, seed),
    "auto, 8 in flight, 3% noise": lambda path, seed: _replay(path).run("auto", TRIALS, seed, None, 8, 0.03),
    **{
        name: lambda path, seed, batch=batch: _replay(path).run("auto", TRIALS, seed, None, 32, 0.03, batch)
        for name, batch in WIDE.items()
    },
    "auto, shuffled history": functools.partial(_warm, distort=_shuffled),
    "auto, reversed history": functools.partial(_warm, distort=_reversed),
    "copying": _copying,
    "auto, warm": _warm,
    "in the predictor's order": functools.partial(_ranked, by_predictor=True),
    "in the search prior's order": functools.partial(_ranked, by_predictor=False),
    "copying, other vendor": functools.partial(_copying, other_vendor=True),
    "auto, warm, other vendor": functools.partial(_warm, other_vendor=True),
    "rl, untrained": lambda path, seed: _replay(path).run("rl", TRIALS, seed),
    **{f"rl, trained on {size}": functools.partial(_trained, size=size) for size in LOG_SIZES},
}
