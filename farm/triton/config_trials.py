"""Tries each config of an autotuned call from the same contents of its tensors, and compares what they leave there."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import triton

from farm.records.candidate import Value
from farm.records.kernel import Method, is_inexact
from farm.results.verdicts import Finding
from farm.text.configs import config_text
from farm.text.formatting import counted
from farm.triton.call import Call
from farm.triton.coverage import Remainder
from farm.triton.decorator import FarmAutotuner
from farm.triton.inspection import inspect, watch_of
from farm.triton.launch import EmulatedLaunch, LaunchFaultError, NotEmulatedError, regions_of
from farm.triton.problem import rtol_of
from farm.triton.refusals import refusal
from farm.workers.arrays import Array, Bytes, as_bytes, dtype_of
from farm.workers.compare import Expectation, widened
from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.memory import Watch
from ptxopt.syntax import PtxError

Outputs = dict[int, Bytes]  # the contents of the storages that were changed, by their addresses


@dataclass(eq=False)
class Trial:
    """One config's run."""

    config: dict[str, Value]
    finding: Finding = field(default_factory=Finding)
    launch: EmulatedLaunch | None = None
    outputs: Outputs = field(default_factory=dict)
    remainders: Sequence[Remainder] = ()

    def stored(self, address: int) -> Array | None:
        regions = self.launch.regions if self.launch else ()
        return next((watch_of(each).having(Watch.STORED) for each in regions if each.address == address), None)


class ConfigTrials:
    """Launches must come to `launched` while `run` runs. The caller's tensors are afterwards as they were."""

    def __init__(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call, self._autotuner, self._args, self._kwargs = call, call.autotuner, args, kwargs
        self._named = dict(zip(self._autotuner.arg_names, args, strict=False)) | kwargs
        self._regions = {each.address: each for each in regions_of(list(call.named.items()))}
        self._before = {address: each.content.copy() for address, each in self._regions.items()}
        self._described = dict(zip(call.storages, call.args(), strict=True))
        self._rtol = rtol_of(call, tuple(self._described.values()))
        self.launched: Callable[[EmulatedLaunch], None] = EmulatedLaunch.run

    def run(self, configs: Sequence[dict[str, Value]]) -> list[Trial]:
        trials = [Trial(config) for config in configs]
        try:
            self._compile(trials)
            for trial in trials:
                self._try(trial, is_benchmarked=len(trials) > 1 and not isinstance(self._autotuner, FarmAutotuner))
        finally:
            self._restore()
        self._compare([each for each in trials if each.finding.status == "ok"])
        return trials

    def _restore(self) -> None:
        for address, content in self._before.items():
            self._regions[address].restore(content)

    def _outputs(self) -> Outputs:
        changed = (key for key, each in self._regions.items() if not np.array_equal(each.content, self._before[key]))
        return {address: self._regions[address].content.copy() for address in changed}

    def _launch(self, trial: Trial, between: Callable[[dict[str, Any]], Any] | None = None, **options: Any) -> Any:
        config = self._call.config_of(trial.config)
        named = self._named | config.all_kwargs()
        for hook in filter(None, (config.pre_hook, between)):
            hook(named)
        return self._autotuner.fn.run(*self._args, **self._kwargs | options, **config.all_kwargs())

    def _compile(self, trials: Sequence[Trial]) -> None:
        """On all cores, for Triton's cache and then the emulator's. An error shows again in the config's own trial."""

        def translate(binary: Any) -> None:
            with contextlib.suppress(UnsupportedError, PtxError):
                binary.translated()

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            kernels, binaries = [], set()
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                for trial in trials:
                    with contextlib.suppress(Exception):
                        kernels.append(self._launch(trial, warmup=True))
            for kernel in kernels:
                with contextlib.suppress(Exception):
                    binaries.add(kernel.run and kernel.function)
            list(pool.map(translate, filter(None, binaries)))

    def _reset(self, trial: Trial) -> None:
        """As Triton does once it has tuned."""
        if self._autotuner.configs[1:] or hasattr(self._autotuner, "params"):
            self._autotuner.pre_hook(self._named | self._call.config_of(trial.config).all_kwargs(), reset_only=True)

    def _try(self, trial: Trial, is_benchmarked: bool) -> None:
        def watched(launch: EmulatedLaunch) -> None:
            trial.launch = launch
            for region in launch.regions:  # a heuristic may bring in a tensor that is no argument of the call
                if self._regions.setdefault(region.address, region) is region:
                    self._before[region.address] = region.content.copy()
            trial.remainders = inspect(launch, set())

        self._restore()
        self._reset(trial)
        try:
            self.launched = watched
            self._launch(trial)
            trial.outputs, self.launched = self._outputs(), EmulatedLaunch.run
            if is_benchmarked:
                self._require_repeatable(trial)
        except (LaunchFaultError, NotEmulatedError) as error:
            trial.finding = error.finding
        except Exception as error:
            trial.finding = refusal(error, self._call.function)

    def _require_repeatable(self, trial: Trial) -> None:
        """Triton's autotuner runs each config many times on the caller's own tensors, before the launch that counts."""
        launch, autotuner = trial.launch, self._autotuner
        updated = [each for each in launch.regions if watch_of(each).line_of("store")] if launch else []
        if not launch or not any(watch_of(each).line_of("load") for each in updated):
            return
        self._restore()
        self._launch(trial, autotuner.pre_hook)
        autotuner.post_hook(self._named | self._call.config_of(trial.config).all_kwargs(), exception=None)
        self._reset(trial)
        try:
            self._launch(trial)
            differing = [
                each for each in updated if not np.array_equal(each.content, self._content(trial.outputs, each.address))
            ]
        except LaunchFaultError:  # as when a counter that was not reset gives an index
            differing = updated
        if differing:
            region = max(differing, key=lambda each: bool(watch_of(each).line_of("load")))
            reason = (
                f"{region.name} accumulates over the autotuner's trial runs, so the call's result is wrong; "
                "name it in `reset_to_zero` or `restore_value`"
            )
            raise launch.fault("accumulation", reason, watch_of(region).line_of("store"))

    def _content(self, outputs: Outputs, address: int) -> Bytes:
        return outputs.get(address, self._before[address])

    def _difference(self, trial: Trial, expected: Outputs, other: Trial | None) -> tuple[int, str] | None:
        """The storage in which a trial differs from `expected`, which is `other`'s if it is no reference's."""
        for address in sorted({*trial.outputs, *expected} & self._described.keys(), key=list(self._described).index):
            arg, got = self._described[address], self._content(trial.outputs, address)
            method = Method(rtol=self._rtol if is_inexact(arg.dtype) else None)
            expectation = Expectation(arg, self._content(expected, address), method)
            if (mismatch := expectation.mismatch(got)) and not (other and self._is_free(trial, other, address, method)):
                stored, size = trial.stored(address), mismatch.element.size
                is_unwritten = stored is not None and not stored[mismatch.first * size]
                return address, expectation.describe(mismatch, mismatch.element if is_unwritten else None)
        return None

    def _is_free(self, trial: Trial, other: Trial, address: int, method: Method) -> bool:
        """Whether they differ only as sound configs may: in each block's partial sum, or in the order of atomics."""
        assert trial.launch and other.launch
        arg, sums = self._described[address], []
        values = [self._content(each.outputs, address).view(dtype_of(arg.dtype)) for each in (trial, other)]
        ordered = (np.sort(widened(each)).tobytes() for each in values)
        if re.search(r"\batom\.", trial.launch.binary.ptx) and len(set(ordered)) == 1:
            return True
        for each, its in zip((trial, other), values, strict=True):
            if (stored := each.stored(address)) is None or each.remainders:
                return False
            sums.append((np.count_nonzero(stored), widened(its[stored[:: its.itemsize]]).astype(np.float64)))
        (count, ours), (its_count, theirs) = sums
        is_close = abs(ours.sum() - theirs.sum()) <= (method.rtol or 0) * float(np.linalg.norm(theirs))
        return count != its_count and trial.launch.grid != other.launch.grid and bool(is_close)

    def _blame(self, trial: Trial, address: int, reason: str) -> None:
        assert trial.launch
        lines = (watch_of(each).line_of("store") for each in trial.launch.regions if each.address == address)
        hint = f"; {trial.remainders[0]}" if trial.remainders else ""
        trial.finding = trial.launch.fault("result", reason + hint, next(lines, 0)).finding

    def _compare(self, trials: Sequence[Trial]) -> None:
        if reference := getattr(self._autotuner, "reference", None):
            storages = self._call.storages
            given = {each.name: each.values.copy() for each in storages.values()}
            returned = self._call.reference(reference)(**given)
            expected = {key: as_bytes(returned[each.name]) for key, each in storages.items() if each.name in returned}
            for trial in trials:
                if difference := self._difference(trial, expected, None):
                    self._blame(trial, difference[0], f"it disagrees with the reference: {difference[1]}")
            return
        groups: list[list[Trial]] = []
        for trial in trials:
            agreeing = (group for group in groups if not self._difference(trial, group[0].outputs, group[0]))
            if (group := next(agreeing, None)) is None:
                groups.append(group := [])
            group.append(trial)

        def standing(group: list[Trial]) -> tuple[int, ...]:
            """Configs that drop a remainder lose however many they are, and a tie goes to those that touch more."""
            regions = group[0].launch.regions if group[0].launch else ()
            touched = sum(np.count_nonzero(watch_of(each).having(Watch.LOADED | Watch.STORED)) for each in regions)
            return bool(touched), not group[0].remainders, len(group), int(touched)

        judges = max(groups, key=standing, default=[])
        for trial in (trial for group in groups if group is not judges for trial in group):
            if difference := self._difference(trial, judges[0].outputs, judges[0]):
                others = f" and {counted(len(judges) - 1, 'other config')}" if judges[1:] else ""
                self._blame(
                    trial, difference[0], f"it disagrees with {config_text(judges[0].config)}{others}: {difference[1]}"
                )
