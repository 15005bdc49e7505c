"""`--predict`: a config for a shape or a device that nobody tuned."""

import contextlib
import dataclasses
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from farm.db import logs as stored_logs
from farm.db import queries, starting_points
from farm.db.database import Database
from farm.db.location import Location
from farm.db.queries import Row
from farm.db.tables import IMPORTED
from farm.records.candidate import Candidate, Config, Shape, assignments
from farm.records.decision_tree import box_text, holds
from farm.records.device import Device, DeviceType
from farm.records.digest import differing, file_digests
from farm.records.errors import FarmError, NoResultError
from farm.records.log import Subject
from farm.records.spelling import option
from farm.records.starting_points import ConfigTable, nearest_first
from farm.results import answers, versions
from farm.results.answers import Question
from farm.results.constraints import constraint_texts, stored_constraints
from farm.results.experience import Experience, experience
from farm.results.result import Result, predicted_result, result_of, version_of
from farm.search.predictor.candidates import proven
from farm.search.predictor.model import Predictor
from farm.search.space import EmptySpaceError, Space
from farm.targets import TARGETS
from farm.targets.selection import is_kind
from farm.text.formatting import first_few
from farm.text.options import check_name

Note = Callable[[str], None]

_RANKED, _ADAPTED = 20, 200
_BESIDE_THE_SPACE = ("reference", "inputs", "verify", "function_constraints", "has_function_constraints")
# The last kernel's, by the state of its trials. A program may ask about one shape after another.
_learned: dict[object, tuple[Experience, Predictor]] = {}


def _whole_shape(kernel: str, wanted: Shape, known: Sequence[Shape]) -> Shape:
    """With the variables that it leaves out, each of which must have had one value in all the `known` shapes."""
    if not (alike := [shape for shape in known if wanted.keys() <= shape.keys()]):
        tuned = first_few([assignments(shape) or "no shape" for shape in known])
        raise FarmError(f"{option('shape', assignments(wanted))} names a variable that {kernel} lacks; it has {tuned}")
    values = {name: {shape[name] for shape in alike if name in shape} for name in alike[0]}
    if missing := [name for name, its in values.items() if name not in wanted and len(its) > 1]:
        raise FarmError(f"{option('shape', assignments(wanted))} lacks {', '.join(missing)}, which {kernel} needs")
    for name, value in wanted.items():
        if all(type(each) is int and each > 0 for each in values[name]) and not (type(value) is int and value > 0):
            raise FarmError(f"{option('shape')} gives {name} the value {value!r}; it must be an integer above 0")
    return {**alike[0], **wanted}


def _devices(database: Database, rows: Sequence[Row], wanted: str | None) -> list[Row]:
    """A task on each device to predict for. One that the kernel has not met is looked for among other kernels'."""
    found = answers.on_device(rows, wanted)
    found = found or answers.on_device(queries.devices(database), wanted)
    if wanted is None:
        found = [row for row in found if row["evidence"] != "estimated"] or found
    elif not found and is_kind(wanted) and ":" not in wanted:
        raise NoResultError(f"the store knows no device of the kind {wanted!r}; give {option('device')} a name")
    elif not found:
        found = [{"device": check_name(option("device"), wanted), "device_kind": "", "arch": "", "limits": {}}]
    return list({row["device"]: row for row in sorted(found, key=lambda row: bool(row["limits"]))}.values())


def _space_of_spec(task: Row, subject: Subject, kind: str) -> Space | None:
    """From the spec itself, if that is at hand as it was tuned. It knows what a launch or a generator rules out."""
    origin, spec = task["origin"], task["spec"]
    is_at_hand = origin and not differing(origin["files"], file_digests(origin["files"]))
    is_built_in = "op" in spec and ":" not in spec["op"] and not spec.get("schedule")
    if not ("op" in spec or TARGETS[task["target"]].can("launch")) or task["target"] == "triton":
        return None
    from farm.spec.loading import load_kernel
    from farm.spec.problem import Problem

    # The stored form has every key, even those that a spec may not leave empty.
    keys = {key: value for key, value in spec.items() if value not in ("", []) and key not in _BESIDE_THE_SPACE}
    keys["constraints"] = constraint_texts(spec)
    try:
        kernel = load_kernel(origin["spec"] if is_at_hand else keys) if is_at_hand or is_built_in else None
    except FarmError:
        return None
    limits = {**TARGETS[task["target"]].default_limits, **subject.limits}
    device = Device(kind, subject.device, subject.arch or task["arch"], "", sys.maxsize, limits, cores=sys.maxsize)
    device_type = DeviceType(dataclasses.replace(device, measures_energy=True), task["toolchain"])
    return Problem(kernel, subject.shape).space(device_type) if kernel else None


def _space(task: Row, subject: Subject, kind: str, note: Note) -> Space:
    """Of the kernel as `task` was tuned, at another shape and on another device."""
    spec, limits = task["spec"], {**TARGETS[task["target"]].default_limits, **subject.limits}
    if not holds(box := spec.get("dynamic", {}), subject.shape):
        raise FarmError(f"{assignments(subject.shape)} is outside the range {box_text(box)} of {subject.kernel}")
    fixed = {**subject.shape, **{f"device_{name}": value for name, value in limits.items()}}
    known = stored_constraints(spec, {*fixed, *spec.get("params", ()), *task["config"]}, note)
    if not subject.limits and any(name.startswith("device_") for each in known for name in each.names):
        note(f"note: the store does not know the limits of {subject.device}, so modest ones are assumed")
    if (space := _space_of_spec(task, subject, kind)) is not None:
        return space
    if "op" in spec and not spec.get("schedule"):
        raise NoResultError(
            f"the space of {subject.kernel} comes from its spec, which is gone or changed; tune it again"
        )
    try:
        return Space(spec["params"], known, fixed)
    except EmptySpaceError as error:
        raise NoResultError(f"{subject.kernel} at {assignments(subject.shape)}: {error}") from None


def _adapted(configs: Sequence[Config], space: Space) -> Iterator[Candidate]:
    generator = random.Random(0)
    return (Candidate.of(space.adapted(config, generator)) for config in configs[:_ADAPTED])


class _Kernel:
    """One kernel of a store, and the answers for it."""

    def __init__(self, database: Database, name: str, every: Sequence[Row], question: Question, note: Note) -> None:
        self._database, self._name, self._every, self._question, self._note = database, name, every, question, note
        is_chosen = bool(every) and question.version is not None
        self._tasks = versions.of_version(every, question.version or "") if is_chosen else versions.current(every)
        self._rows = [row for row in self._tasks if row["time_ms"]]
        self._rows.sort(key=lambda row: (row["version"] == IMPORTED, -row["last_run_id"]))
        self._tuned = next((row for row in self._rows if row["version"] != IMPORTED), None)
        self._tables: list[ConfigTable] = starting_points.tables_of(database, name)

    def answers(self) -> list[Result]:
        wanted, device = self._question.shape, self._question.device
        if not self._rows and not (self._tables and wanted):
            raise answers.no_winner(self._database, self._name, bool(self._tasks))
        if not self._rows:
            names = [table.device for table in self._tables] if device is None else [device]
            return [self._from_tables(Subject(self._name, wanted or {}, name), None) for name in dict.fromkeys(names)]
        known = list({frozenset(row["shape"].items()): row["shape"] for row in self._rows}.values())
        shapes = [_whole_shape(self._name, wanted, known)] if wanted else [each for each in known if each] or [{}]
        found, used = list[Result](), [self._tuned] if self._tuned else []
        for place in _devices(self._database, self._rows, device):
            here = [row for row in self._rows if row["device"] == place["device"]]
            for shape in shapes:
                if winners := answers.strongest([row for row in here if row["shape"] == shape], lambda _: 0):
                    found += map(result_of, winners)
                    used += winners
                else:
                    subject = Subject(self._name, shape, place["device"], place["arch"], place["limits"])
                    found.append(self._predicted(subject, place["device_kind"]))
        for text in versions.caveats(self._every, used, self._question.version is not None):
            self._note(f"note: {text}")
        return found

    def _learn(self, estimates: bool) -> tuple[Experience, Predictor]:
        state = stored_logs.state(self._database, [row["id"] for row in self._every])
        if (key := (self._name, self._question.version, estimates, state)) not in _learned:
            known = experience(self._database, self._every, self._tasks, estimates)
            _learned.clear()
            _learned[key] = known, known.predictor()
        return _learned[key]

    def _result(self, subject: Subject, ranked: Sequence[Candidate], basis: dict[str, Any]) -> Result:
        if not ranked:
            raise NoResultError(
                f"no config of {self._name} that is known to work is allowed at {assignments(subject.shape)}; "
                "tune that shape"
            )
        task = self._tuned or next(iter(self._rows), None)
        order = list(task["spec"].get("params", ())) if task else []
        return predicted_result(subject, ranked[:_RANKED], order, version_of(task) if task else IMPORTED, basis)

    def _from_tables(
        self, subject: Subject, space: Space | None, unsound: frozenset[Candidate] = frozenset()
    ) -> Result:
        configs = nearest_first(self._tables, subject)
        ranked = dict.fromkeys(_adapted(configs, space) if space else map(Candidate.of, configs))
        devices = list(dict.fromkeys(table.device for table in self._tables))
        basis = {"tasks": 0, "trials": 0, "devices": devices, "evidence": "imported"}
        return self._result(subject, [each for each in ranked if each not in unsound], basis)

    def _predicted(self, subject: Subject, kind: str) -> Result:
        known, predictor = self._learn(estimates=kind == "emulator")
        space = _space(self._tuned, subject, kind, self._note) if self._tuned else None
        if self._tables and not any(log.compares for log in known.logs):
            return self._from_tables(subject, space, known.unsound)
        candidates = proven(known.logs, known.unsound, subject.device)
        if self._tuned and space:
            configs = [each.config for each in candidates]
            has_transforms = self._tuned["spec"].get("transforms")
            candidates = [
                each for each in candidates if each.config in space and (has_transforms or not each.transforms)
            ]
            # A generated kernel's values, and even its parameters, depend on its shape.
            if not candidates or "op" in self._tuned["spec"]:
                tried = {each.candidate for log in known.logs for each in log.observations} | known.unsound
                candidates += dict.fromkeys(each for each in _adapted(configs, space) if each not in tried)
        ranked = predictor.rankings([(subject, candidates)])[0] if candidates else []
        devices = list(dict.fromkeys(log.subject.device for log in known.logs))
        basis = {"tasks": len(known.logs), "trials": known.trials, "devices": devices, "evidence": known.evidence}
        return self._result(subject, ranked, basis)


def best(db: str | os.PathLike[str] | None, question: Question, note: Note) -> list[Result]:
    """A stored winner where the shape and the device have one, and else a prediction."""
    if question.nearest:
        raise FarmError(f"choose one of {option('nearest')} and {option('predict')}")
    if question.shape is None and question.device is None:
        raise FarmError(f"{option('predict')} needs a {option('shape')} or a {option('device')} to predict for")
    notes: dict[str, None] = {}
    with Database(Location.parse(db), writable=False) as database:
        every = queries.tasks_with_winners(database, question.kernel)
        found: list[Result] = []
        for name in [question.kernel] if question.kernel else dict.fromkeys(row["kernel"] for row in every):
            # Of all kernels, those answer that have the shape's variables.
            with contextlib.nullcontext() if question.kernel else contextlib.suppress(FarmError):
                its = [row for row in every if row["kernel"] == name]
                found += _Kernel(database, name, its, question, notes.setdefault).answers()
        if not found and not every:
            raise answers.no_winner(database, None, False)
    if not found:
        raise NoResultError("no kernel of the store has a prediction for that; name one to hear why")
    for text in notes:
        note(text)
    return found
