"""Checks each binary of a tree in its part of the range, at shapes that were not tuned."""

import asyncio
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from farm.records import decision_tree
from farm.records.candidate import Candidate, assignments
from farm.records.data_sets import DATA_SETS, USUAL
from farm.records.decision_tree import Sizes
from farm.records.errors import FarmError
from farm.records.job import Build
from farm.records.measurement import Measurement
from farm.records.ranges import RangeBinary
from farm.runtime.sizing import takes, with_numbers_at
from farm.spec.problem import Problem
from farm.text.formatting import gist
from farm.tuning.measurer import Measurer
from farm.tuning.ranges.portfolio import Choice, Portfolio
from farm.tuning.ranges.probes import probes, written_tiles
from farm.tuning.ranges.sample import Sample
from farm.tuning.ranges.site import Site, together

_AT_ONCE = 2  # for each device: one's data is made while the other is checked


class Checker:
    """What it finds goes into the portfolio, where a binary that has failed takes only the shapes that it passed.

    `on_failure` hears of each at once, since the run may end before it has a tree.
    """

    def __init__(self, site: Site, portfolio: Portfolio, on_failure: Callable[[Candidate, Sizes], None]) -> None:
        self._site, self._portfolio, self._on_failure = site, portfolio, on_failure
        self._builds: dict[Candidate, tuple[Build, Sample]] = {}  # each with the shape at which it passed all data sets
        self._turns = asyncio.Semaphore(_AT_ONCE * site.devices)
        self.traps: list[Sizes] = []  # the shapes at which some binary has failed

    @property
    def examined(self) -> list[Candidate]:
        return list(self._builds)

    async def check(self, choice: Choice) -> bool:
        """Returns whether the tree stands: whether none of its binaries has turned out to be wrong."""
        portfolio = self._portfolio
        sound = [each for each in choice.candidates if not portfolio.is_suspect(each)]
        if not all([await self._verify(each) for each in choice.candidates]):
            return False
        for sample in portfolio.samples:
            if (served := portfolio.served_by(choice, sample.sizes)) and sample.has_failed(served):
                self._fail(served, sample.sizes, sample.history.by_candidate[served].measurement)
        for sample, each in itertools.product(portfolio.fruitless, choice.candidates):
            if (trial := sample.history.by_candidate.get(each)) and sample.history.is_wrong(trial):
                self._fail(each, sample.sizes, sample.history.by_code[trial.code or ""].measurement)
        wanted = [(each, sizes) for each in sound for sizes in self._probes(choice, each)]
        self._site.define([sizes for _, sizes in wanted])
        await together([self._probe(*each) for each in wanted])
        return not any(map(portfolio.is_suspect, sound))

    def note_fruitless(self, sample: Sample) -> None:
        """No config worked there, so any binary that would serve that shape must first pass at it."""
        self._portfolio.fruitless += [sample] * (sample.task_id is not None)
        self.traps += [sample.sizes] * (sample.sizes not in self.traps)

    def binary(self, candidate: Candidate) -> RangeBinary:
        """Of a tree that stands."""
        (build, sample), portfolio = self._builds[candidate], self._portfolio
        sizing = sample.problem.sizing(candidate.config, self._site.device_type, build)
        sizing = dataclasses.replace(sizing, only=portfolio.sizing(candidate).only)
        trial = sample.history.by_candidate[candidate]
        return RangeBinary(
            with_numbers_at(build, sizing, sample.sizes),
            sizing,
            trial,
            sample.problem.shape,
            sample.promotion.verifier.coverage(trial.code or ""),
            sorted(portfolio.checked_at(candidate), key=lambda sizes: list(sizes.values())),
            portfolio.failures.get(candidate, {}),
        )

    async def _verify(self, candidate: Candidate) -> bool:
        """On all of a winner's data sets, at one measured shape. The work of that grows with the shape."""
        if candidate in self._builds and self._builds[candidate][1].is_sound(candidate):
            return True
        self._builds.pop(candidate, None)

        def effort(sample: Sample) -> tuple[bool, float]:
            # The best at a shape was made for one like it, while at a tiny shape most of its code may never run.
            return not sample.is_verified(candidate), math.inf if (loss := sample.loss(candidate)) is None else loss

        sample = min((each for each in self._portfolio.samples if each.is_sound(candidate)), key=effort, default=None)
        if sample is None:
            self._portfolio.failures.setdefault(candidate, {})
            self._portfolio.passed.pop(candidate, None)
        elif await sample.promotion.passes(sample.history.by_candidate[candidate]):
            if isinstance(build := await sample.measurer.compile(candidate), Build):
                self._builds[candidate] = build, sample
            else:
                raise FarmError(f"{assignments(candidate.config)} no longer builds: {gist(build.error or '')}")
        return candidate in self._builds

    def _probes(self, choice: Choice, candidate: Candidate) -> list[Sizes]:
        portfolio, (build, sample) = self._portfolio, self._builds[candidate]
        sizings, number = list(map(portfolio.sizing, choice.candidates)), choice.candidates.index(candidate)
        is_generated = sample.problem.kernel.generator is not None
        tiles: Sequence[int] = build.tiles if is_generated else written_tiles(candidate.config, sizings[number], build)

        def serves(sizes: Sizes) -> bool:
            leaf = decision_tree.leaf_at(choice.root, sizes)
            return next((each for each in leaf if takes(sizings[each], sizes)), None) == number

        parts = [box for leaf, box in decision_tree.leaves(choice.root, portfolio.shapes.box) if number in leaf]
        found = [sizes for part in parts for sizes in probes(portfolio.shapes, part, tiles, serves)]
        found += [sizes for sizes in self.traps if serves(sizes) and sizes not in found]
        return [sizes for sizes in found if sizes not in portfolio.passed.get(candidate, ())]

    async def _probe(self, candidate: Candidate, sizes: Sizes) -> None:
        async with self._turns:
            if (problem := self._site.problem(sizes)) is None:
                return
            try:
                failure = await self._failure(candidate, problem)
            except FarmError as error:  # of the reference
                failure = Measurement("wrong_result", error=f"it cannot be checked: {error}")
        if failure is None:
            self._portfolio.passed.setdefault(candidate, []).append(sizes)
        else:
            self._fail(candidate, sizes, failure)

    async def _failure(self, candidate: Candidate, problem: Problem) -> Measurement | None:
        """On the usual data, with the guards and the fences that show an access beyond a buffer."""
        site, (build, sample) = self._site, self._builds[candidate]
        measurer = Measurer(site.client, problem, site.device_type, site.workloads)
        if not problem.kernel.has_reference:
            default = Candidate.of(problem.space(site.device_type).default)
            if isinstance(judge := await measurer.build(default), Measurement):
                return judge
            measurer.judge_by(default, judge)
        counting = sample.promotion.verifier.coverage(sample.history.by_candidate[candidate].code or "").passed
        names = [USUAL, *(name for name in counting if name != USUAL and not DATA_SETS[name].varies)]
        results = await measurer.verify(problem.fitted(build, candidate.config, site.device_type), names, (), names)
        return next((each for each in results.values() if each.status != "ok"), None)

    def _fail(self, candidate: Candidate, sizes: Sizes, failure: Measurement) -> None:
        text = f"{failure.status}: {gist(failure.error or '')}"
        self._on_failure(candidate, sizes)
        if candidate not in self._portfolio.failures:
            self._site.warn(
                f"{assignments(candidate.config) or 'the kernel'} fails at {assignments(sizes)}, so it may serve only "
                f"the shapes at which it passes: {text}"
            )
        self._portfolio.failures.setdefault(candidate, {})[assignments(sizes)] = text
        self.traps += [sizes] * (sizes not in self.traps)
