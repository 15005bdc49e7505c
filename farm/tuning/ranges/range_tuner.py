"""Takes one range on one device type from its first measured shape to its stored tree."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from farm.db.run_storage import RunStorage
from farm.records import decision_tree
from farm.records.candidate import Candidate, assignments
from farm.records.decision_tree import Sizes
from farm.records.device import DeviceType
from farm.records.errors import FarmError, NoResultError
from farm.records.ranges import RangeResult, RangeTree
from farm.runtime.sizing import takes
from farm.search.space import Space
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.text.formatting import counted, gist, loss_text
from farm.tuning.budget import Budget, PerTaskBudget
from farm.tuning.device_queue import DeviceQueue
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.measurer import Measurer
from farm.tuning.options import SearchOptions
from farm.tuning.progress import TaskProgress
from farm.tuning.ranges.allowance import Allowance
from farm.tuning.ranges.checking import Checker
from farm.tuning.ranges.portfolio import Choice, Portfolio
from farm.tuning.ranges.sample import Sample
from farm.tuning.ranges.site import Site, together
from farm.tuning.run import Run
from farm.tuning.task import TuningTask
from farm.tuning.workloads import Workloads

_MOST_KNOWN = 48  # shapes of earlier runs that are taken up
_MOST_GAPS, _GAP_TRIALS = 8, 16  # shapes that are searched only because no binary is right there, and each one's trials
_GAP_SEARCH = 256  # shapes that are looked at for one
_MOST_REFITS, _MOST_REPAIRS = 2, 12  # after new timings; and after failed checks, with new candidates
_FOLDS = 8


@dataclass(frozen=True)
class Command:
    """What `tune` asks of each of its ranges."""

    run: Run
    search: SearchOptions
    storage: Callable[[], RunStorage]
    report: Callable[[TuningTask], None]  # takes the tasks whose winners are the command's results
    is_local: bool
    chooses_shapes: bool  # or else the user has named them, and the budget is each one's
    only_fits: bool = False  # the tree, since a sweep has searched the shapes and confirmed their winners


class _Round(Run):
    """Searches some shapes side by side. Only at one that the user named is it an error that nothing works."""

    def __init__(self, command: Command, site: Site, search: SearchOptions, is_reported: bool) -> None:
        super().__init__(command.run.open_executor, command.run.progress)
        self._command, self._site, self._search, self._is_reported = command, site, search, is_reported
        self.samples: list[Sample] = []
        self.fruitless: tuple[TuningTask, Exception] | None = None

    def wanted_device(self, kernel: Kernel) -> str | None:
        return self._command.run.wanted_device(kernel)

    def task(
        self, client: ExecutorClient, workloads: Workloads, problem: Problem, device_type: DeviceType, space: Space
    ) -> Sample:
        progress = TaskProgress(self.progress, problem, device_type.device, is_quiet=not self._is_reported)
        progress.set_budget(self._search.trials, self._search.time_s)
        measurer, command = Measurer(client, problem, device_type, workloads), self._command
        self.samples.append(
            sample := Sample(measurer, space, self._search, progress, command.storage(), command.is_local)
        )
        if self._is_reported:
            command.report(sample)
        return sample

    def budget(self, client: ExecutorClient, device_type: DeviceType, tasks: int) -> Budget:
        return PerTaskBudget(client, device_type)

    def on_no_workers(self, problems: Sequence[Problem], cause: str) -> None:
        self._command.run.on_no_workers(problems, cause)

    def on_misfit(self, problem: Problem, error: FarmError) -> None:
        self._command.run.on_misfit(problem, error)

    def on_failure(self, task: TuningTask, error: Exception) -> None:
        is_named = self._is_reported and not self._command.chooses_shapes
        if isinstance(error, NoResultError) and not is_named:
            self._site.warn(f"at {assignments(task.problem.shape)}, {gist(str(error))}")
            self.fruitless = task, error
        else:
            self._command.run.on_failure(task, error)
            self.error = self._command.run.error


class RangeTuner:
    """`named` are the shapes that the user gave, or else the farm's first."""

    def __init__(self, command: Command, site: Site, named: Sequence[Problem], allowance: Allowance) -> None:
        self._command, self._site, self._allowance = command, site, allowance
        self._named = [site.shapes.sizes(each.shape) for each in named]
        self._portfolio, self._tried = Portfolio(site.shapes), list[Sizes]()
        self._checker, self._rounds = Checker(site, self._portfolio, self._note_failure), dict[Sample, _Round]()
        self._task, self._gaps_left = named[0].task(site.device_type), _MOST_GAPS
        self.result: RangeResult | None = None

    @property
    def has_advanced(self) -> bool:
        return bool(self._portfolio.samples)

    async def run(self) -> None:
        command, portfolio = self._command, self._portfolio
        stored = (shape for shape in command.storage().shapes_like(self._task) if self._site.shapes.has(shape))
        known = list(itertools.islice(map(self._site.shapes.sizes, stored), _MOST_KNOWN))
        if command.only_fits:
            await self._take_up(known)
        elif command.chooses_shapes:
            await self._explore(known)
        else:
            await self._search(self._named, command.search, is_reported=True)
            await self._take_up(known)
        if portfolio.samples and not command.run.error:
            self._site.progress.say(
                f"{self._site}: timing the best configs of {counted(len(portfolio.samples), 'shape')}"
            )
            await self._compare(list(portfolio.rivals()))
            await self._confirm(
                [each for each in portfolio.samples if not (command.only_fits and each.winning_task_id)]
            )
        if command.run.error:
            return
        if portfolio.samples:
            await self._conclude()
        elif not command.only_fits and (
            fruitless := next(filter(None, (each.fruitless for each in self._rounds.values())), None)
        ):
            command.run.on_failure(*fruitless)

    def _note_failure(self, candidate: Candidate, sizes: Sizes) -> None:
        self._command.storage().note_failed_check(self._task, self._site.shapes.fixed, candidate, sizes)

    async def _search(self, wanted: Sequence[Sizes], search: SearchOptions, is_reported: bool) -> list[Sample]:
        """Returns the new samples, of which some may have found nothing."""
        site, wanted = self._site, [each for each in wanted if each not in self._tried]
        if not wanted or self._command.run.error:
            return []
        self._tried += wanted
        site.define(wanted)
        its, problems = _Round(self._command, site, search, is_reported), list(filter(None, map(site.problem, wanted)))
        queue = DeviceQueue(its, site.client, site.workloads, site.device_type, problems)
        try:
            await queue.run()
        finally:
            queue.close(is_final=False)
        self._rounds |= dict.fromkeys(its.samples, its)
        self._portfolio.samples += [each for each in its.samples if each.outcome == "done"]
        for sample in (each for each in its.samples if each.outcome != "done"):
            self._checker.note_fruitless(sample)
        return its.samples

    async def _take_up(self, known: Sequence[Sizes]) -> None:
        await self._search(known, dataclasses.replace(self._command.search, trials=0, time_s=None), is_reported=False)

    async def _explore(self, known: Sequence[Sizes]) -> None:
        """First the middle, the ends and a few shapes between, and then those where the best config is least sure."""
        site, allowance, portfolio = self._site, self._allowance, self._portfolio
        opening = site.shapes.spread(min(allowance.searches, 3 + 2 * len(site.shapes.box)))
        await self._take_up([each for each in known if each not in opening])
        while (count := min(site.devices, allowance.shapes_left)) and not self._command.run.error:
            if not (wanted := [each for each in opening if each not in self._tried][:count]) and portfolio.samples:
                wanted = [dict(each) for each in portfolio.least_sure(count, self._tried)]
            if not wanted:
                break
            is_visit = not allowance.is_searching
            samples = await self._search(wanted, allowance.share(len(wanted)), is_reported=True)
            allowance.spend(len(samples), sum(each.progress.trials for each in samples))
            if is_visit and portfolio.samples:
                await self._compare([pair for pair in portfolio.rivals() if pair[0] in samples])
        await self._take_up(known)

    async def _compare(self, wanted: Sequence[tuple[Sample, Sequence[Candidate]]]) -> bool:
        """Returns whether anything was timed."""
        budget_ms = self._allowance.comparing_ms
        return any(await together([sample.compare(candidates, budget_ms) for sample, candidates in wanted]))

    async def _confirm(self, samples: Sequence[Sample]) -> None:
        async def confirm(sample: Sample) -> None:
            is_named = not (self._command.chooses_shapes or self._command.only_fits) and sample.sizes in self._named
            try:
                await sample.confirm(None if is_named else self._allowance.comparing_ms)
            except NoResultError as error:
                self._portfolio.samples.remove(sample)
                self._checker.note_fruitless(sample)
                self._rounds[sample].on_failure(sample, error)

        for at in range(0, len(samples), step := self._site.devices + 1):
            await together(list(map(confirm, samples[at : at + step])))

    async def _fill(self, gap: Sizes) -> None:
        """Search a shape at which no binary is right. Whatever else is wrong there shows too."""
        self._gaps_left -= 1
        search = dataclasses.replace(self._command.search, trials=_GAP_TRIALS, time_s=None)
        samples = [each for each in await self._search([gap], search, is_reported=False) if each.outcome == "done"]
        await self._compare([(each, self._portfolio.pool(self._portfolio.samples)) for each in samples])
        await self._confirm(samples)
        if not samples:  # a kernel that is wrong in every config is not searched at every such shape
            self._gaps_left //= 2

    def _gaps(self, choice: Choice) -> list[Sizes]:
        """Shapes that the constraints allow and the tree does not serve. The smallest come first."""
        shapes, sizings = self._site.shapes, list(map(self._portfolio.sizing, choice.candidates))
        if sizings and not any(each.requires or each.only is not None for each in sizings):
            return []
        looked_at = [*self._checker.traps, *shapes.spread(_GAP_SEARCH), *shapes.landmarks()]
        found = (
            sizes
            for sizes in looked_at
            if not any(takes(sizings[number], sizes) for number in decision_tree.leaf_at(choice.root, sizes))
        )
        return sorted(found, key=lambda sizes: math.prod(sizes.values()))

    async def _checked_choice(self) -> Choice:
        """Each failed check narrows a binary for good, so once no new ones are let in, this comes to an end."""
        portfolio, checker, refits, repairs = self._portfolio, self._checker, 0, 0
        while True:
            choice = portfolio.fit(portfolio.samples, checker.examined if repairs >= _MOST_REPAIRS else None)
            served = [(each, portfolio.served_by(choice, each.sizes)) for each in portfolio.samples]
            if await self._compare([(sample, [its]) for sample, its in served if its]) and refits < _MOST_REFITS:
                refits += 1
                continue
            traps = len(checker.traps)
            stands = await checker.check(choice)
            open_ones = (self._gaps(choice) if stands else checker.traps[traps:]) if self._gaps_left > 0 else []
            if gap := next((each for each in open_ones if each not in self._tried), None):
                await self._fill(gap)
            elif stands:
                return choice
            repairs += not stands

    async def _held_out(self) -> dict[Sample, float]:
        """At each measured shape, the loss of a tree that was fitted without that shape and its configs.

        The ends of the range stay in if there are others: without one, a tree would guess beyond all that it knows.
        """
        portfolio, chosen = self._portfolio, list[tuple[Sample, Candidate]]()
        ordered = sorted(portfolio.samples, key=lambda each: list(each.sizes.values()))
        ends = [{name: its[end] for name, its in portfolio.shapes.box.items()} for end in (0, 1)]
        held = [each for each in ordered if each.sizes not in ends] or ordered
        for fold in (held[at::_FOLDS] for at in range(min(_FOLDS, len(held)) if ordered[1:] else 0)):
            choice = portfolio.fit([each for each in ordered if each not in fold])
            chosen += [(each, its) for each in fold if (its := portfolio.served_by(choice, each.sizes))]
        await self._compare([(sample, [its]) for sample, its in chosen])
        return {sample: loss for sample, its in chosen if (loss := sample.loss(its)) is not None}

    async def _conclude(self) -> None:
        site, portfolio = self._site, self._portfolio
        site.progress.say(f"{site}: fitting the tree, and checking its binaries at untuned shapes")
        task_ids = [each.task_id for each in self._rounds if each.task_id is not None]
        earlier = self._command.storage().traps(task_ids)
        traps = self._checker.traps
        traps += [each for each in earlier if each not in traps and site.shapes.has(site.shapes.shape(each))]
        choice = await self._checked_choice()
        suspects = list(map(portfolio.is_suspect, choice.candidates))
        losses = await self._held_out()
        if suspects != list(map(portfolio.is_suspect, choice.candidates)):  # those timings were checks too
            choice = await self._checked_choice()
        if not choice.candidates or self._command.run.error:
            return
        binaries, gaps = list(map(self._checker.binary, choice.candidates)), self._gaps(choice)
        loss = math.expm1(statistics.fmean(losses.values())) if losses else None
        tree = RangeTree(site.shapes.box, site.shapes.fixed, choice.root)
        held_out, unsound = [each.sizes for each in losses], [each for each, its in portfolio.failures.items() if its]
        constraints = self._task.spec["constraints"]
        result = RangeResult(tree, binaries, loss, held_out, traps, unsound, constraints, is_whole=not gaps)
        self._command.storage().store_range([each.tuner.task_id for each in portfolio.samples], result)
        self.result = result
        checks = counted(sum(len(each.checked_at) for each in binaries), "check")
        size = f"{len(binaries)} {'binaries' if binaries[1:] else 'binary'}"
        site.progress.say(f"{site}: {size} after {checks}; {loss_text(loss, len(losses))}")
        if gaps:
            site.warn(f"no binary is right at {assignments(gaps[0])} and at some other shapes, which an export refuses")
