"""Turns one task's candidates into trials, by way of the workers."""

import asyncio
import dataclasses
import math
import weakref
from collections.abc import Collection, Sequence
from typing import Any, Protocol, cast

from farm.records.candidate import Candidate, assignments
from farm.records.data_sets import DATA_SETS, JITTERS, USUAL
from farm.records.device import DeviceType
from farm.records.digest import FileDigests, differing
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, Check, CheckJob, DigestJob, Job, MeasureJob, SamplingPlan
from farm.records.kernel import Workload, is_inexact
from farm.records.measurement import Measurement
from farm.spec.problem import Problem
from farm.tuning.workloads import Workloads
from farm.workers.executors.messages import Done, Pool

_KEPT_BUILDS = 256


class Workers(Protocol):
    """What runs a measurer's jobs: an executor's client, or a node in this process."""

    pools: dict[str, Pool]

    async def run(self, device_type: str, job: Job, kernel: str) -> Done: ...


def _limited(workload: Workload, limit_s: float) -> Workload:
    method = dataclasses.replace(workload.method, timeout_s=min(limit_s, workload.method.timeout_s))
    return dataclasses.replace(workload, method=method)


class Measurer:
    """Sends one task's build, measure and check jobs to the workers."""

    def __init__(self, client: Workers, problem: Problem, device_type: DeviceType, workloads: Workloads) -> None:
        self._client, self.problem, self.device_type, self._workloads = client, problem, device_type, workloads
        self._baseline: Build | None = None
        self._conditions: dict[str, str] = {}
        self._plain: dict[Candidate, Build | Measurement] = {}  # recent builds without transforms, the latest last
        self._compiling = weakref.WeakValueDictionary[Candidate, asyncio.Lock]()
        self.core_s = self.device_s = 0.0  # for which its jobs have held a core, and a device
        self.checking_s = 0.0  # the part of the second that went on other data sets
        self.quickest_s = math.inf  # that checking and timing a build has taken
        self.reads: dict[str, str | None] = {}  # by all of its builds

    @property
    def devices(self) -> int:
        return self._client.pools[self.device_type.key].devices

    @property
    def has_data(self) -> bool:
        return self._workloads.is_ready(self.problem)

    def judge_by(self, default: Candidate, build: Build) -> None:
        """Take the default's output as the reference."""
        self._baseline, self._conditions = build, {"reference_config": assignments(default.config)}

    async def build(self, candidate: Candidate) -> Build | Measurement:
        built = await self.compile(candidate)
        return self.problem.fitted(built, candidate.config, self.device_type) if isinstance(built, Build) else built

    async def compile(self, candidate: Candidate) -> Build | Measurement:
        """Not yet fitted to the shape. A config is compiled once for all of its transform sequences."""
        if not self.problem.kernel.searches_transforms:
            return await self._build(candidate, None)
        plain = candidate.plain
        async with self._compiling.setdefault(plain, asyncio.Lock()):
            base = self._plain.pop(plain) if plain in self._plain else await self._build(plain, None)
            self._plain[plain] = base
        if len(self._plain) > _KEPT_BUILDS:
            del self._plain[next(iter(self._plain))]
        return await self._build(candidate, base) if candidate.transforms and isinstance(base, Build) else base

    async def _build(self, candidate: Candidate, base: Build | None) -> Build | Measurement:
        try:
            job = self.problem.build_job(candidate, self.device_type)
        except FarmError as error:
            return Measurement("launch_error", error=str(error))
        built = await self.run(dataclasses.replace(job, base=base))
        if isinstance(built, Build):
            # The nodes of a cluster may well have different releases of a system header.
            if (changed := differing(self.reads, built.reads)) and self._client.pools[
                self.device_type.key
            ].builders == 1:
                raise FarmError(f"{changed[0]} has changed during the run, so its trials would not compare; run again")
            self.reads = {**built.reads, **self.reads}
        return built

    async def run(self, job: BuildJob) -> Build | Measurement:
        done = await self._send(job)
        self.core_s += done.seconds
        return cast(Build | Measurement, done.result)

    async def digests(self, paths: Collection[str]) -> FileDigests:
        """Of files on a node that builds."""
        return cast(FileDigests, (await self._send(DigestJob(tuple(paths)))).result) if paths else {}

    async def opened(self) -> FileDigests:
        """The files that the reference reads."""
        async with self._workloads.use(self.problem) as usual:
            return usual.read

    async def measure(
        self, builds: Sequence[Build], plan: SamplingPlan, limit_s: float = math.inf
    ) -> list[Measurement]:
        async with self._workloads.use(self.problem) as usual:
            done = await self._send(MeasureJob(_limited(usual.workload, limit_s), tuple(builds), plan, self._baseline))
        self.device_s += done.seconds
        self.quickest_s = min(self.quickest_s, done.seconds / len(builds))
        return [self.judged(each, build) for each, build in zip(done.result, builds, strict=True)]

    @property
    def data_sets(self) -> list[str]:
        """Those that may tell something of this kernel on this device."""
        kinds = {"floats" if is_inexact(arg.dtype) else "integers" for arg in self.problem.args if arg.has_data}
        kinds |= {"inputs"} if self.problem.kernel.inputs else set()
        target, device = self.problem.kernel.target, self.device_type.device
        names = [
            name
            for name, each in DATA_SETS.items()
            if (each.varies in kinds or (each.varies in (None, "all") and kinds))
            and (each.guard == "usual" or device.kind != "emulator")  # which sees each stray access by itself
            and (each.fence is None or (target.can("fence") and device.kind == "cpu"))
        ]
        # Every config may be meant to keep the user's weights from its first call. They then fail only `fresh` and its
        # like, which are set aside, and not the usual data.
        is_supplied = any(
            is_inexact(arg.dtype) and (arg.is_supplied or arg.fill is not None) and not arg.is_output
            for arg in self.problem.args
        )
        return sorted(names, key=lambda name: name != USUAL) if is_supplied else names

    async def make_data_sets(self) -> None:
        """Ahead of the first check, as many as there is room for."""
        names = [name for name in self.data_sets if DATA_SETS[name].varies and not DATA_SETS[name].is_spare]
        wanted = [(name, 0) for name in names[: self._workloads.room(self.problem)]]
        async with self._workloads.use(self.problem), self._workloads.use_varied(self.problem, wanted):
            pass

    async def verify(
        self,
        build: Build,
        names: Sequence[str],
        jittered: Collection[str] = (),
        decisive: Collection[str] = (),
        limit_s: float = math.inf,
        baseline: Build | None = None,
    ) -> dict[str, Measurement]:
        """Check a build on data sets, up to a `decisive` one that it fails.

        The `conditions` have `no_reference` for a set that cannot be used, and else the `ranges` that rule it out.
        """
        batches, room, results = list[list[str]](), 0, dict[str, Measurement]()
        for name in names:
            size = bool(DATA_SETS[name].varies) * (1 + JITTERS * (name in jittered))
            if size > room or not batches:
                batches.append([])
                room = max(self._workloads.room(self.problem), size)
            batches[-1].append(name)
            room -= size
        for batch in batches:
            results |= await self._verify(build, batch, jittered, decisive, limit_s, baseline or self._baseline)
            if not results.keys() >= set(batch):
                break
        return results

    async def _verify(
        self,
        build: Build,
        names: Sequence[str],
        jittered: Collection[str],
        decisive: Collection[str],
        limit_s: float,
        baseline: Build | None,
    ) -> dict[str, Measurement]:
        jitters = {name: range(1 + JITTERS * (name in jittered)) for name in names if DATA_SETS[name].varies}
        wanted = [(name, jitter) for name, its in jitters.items() for jitter in its]
        checks, results, facts = [], {}, dict[str, dict[str, Any]]()
        async with self._workloads.use(self.problem) as usual, self._workloads.use_varied(self.problem, wanted) as made:
            for name in names:
                own, moved = made.get((name, 0)), [made[name, jitter] for jitter in jitters.get(name, ()) if jitter]
                if own and own.ranges is None:
                    results[name] = Measurement("wrong_result", error=own.objection, conditions={"no_reference": True})
                    continue
                others = tuple(each.workload for each in moved if each.ranges is not None)
                checks.append(Check(name, own.workload if own else usual.workload, others, name in decisive))
                facts[name] = {"ranges": own.ranges if own else ""}
            done = await self._send(CheckJob(_limited(usual.workload, limit_s), build, tuple(checks), baseline))
        self.device_s += done.seconds
        self.checking_s += done.seconds
        for name, each in done.result.items():
            results[name] = dataclasses.replace(each, conditions={**each.conditions, **facts[name]})
        return results

    def judged(self, measurement: Measurement, build: Build) -> Measurement:
        """With what says that the default is the reference, if it is."""
        if self._baseline is None:
            return measurement
        error = measurement.error
        if measurement.status == "wrong_result" and build.code != self._baseline.code:
            error = f"{error}; the default config is the reference"
        return dataclasses.replace(measurement, error=error, conditions={**measurement.conditions, **self._conditions})

    async def _send(self, job: Job) -> Done:
        return await self._client.run(self.device_type.key, job, self.problem.kernel.spec.name)
