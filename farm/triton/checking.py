"""Checks every launch of a script on the emulator, and every config of its autotuned kernels."""

import contextlib
import dataclasses
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from triton.errors import TritonError
from triton.runtime import JITFunction

from farm.records.candidate import Config, Shape
from farm.results.source_lines import Place
from farm.results.verdicts import CheckReport, Finding, Verdict, none_fits
from farm.runtime.autotuner import Choice, add_chooser, forget_choices
from farm.targets.triton.keys import as_value
from farm.targets.triton.scope import jit_function
from farm.triton import emulation, torch_cuda, uninitialised
from farm.triton.call import Call
from farm.triton.config_trials import ConfigTrials
from farm.triton.coverage import Remainder, elements_of
from farm.triton.inspection import inspect, unset_in, watch_of
from farm.triton.launch import EmulatedLaunch, LaunchFaultError, NotEmulatedError, Region
from farm.triton.problem import CallProblem
from farm.triton.refusals import refusal
from farm.triton.script import run_script
from farm.triton.tensors import mapped
from farm.tuning.spec_check import sample_of
from ptxopt.emulator.memory import Watch

_LIBRARIES = tuple(
    os.path.dirname(each) + os.sep for each in (os.path.dirname(__file__), torch.__file__, triton.__file__)
)
_MOST_CALLS = 8  # with one key, but other sizes or scalars, for which all configs are tried
# Operations of torch whose result depends on every element. Others may be picking out those that were written.
_USES_ALL = frozenset("allclose isclose equal sum mean amax amin argmax argmin norm matmul mm bmm item tolist".split())
_RANKS = {"fault": 2, "unchecked": 1}


def _caller() -> Place | None:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((*_LIBRARIES, contextlib.__file__)):
        frame = frame.f_back
    return frame and Place(frame.f_code.co_filename, frame.f_lineno)


def _outline(values: Sequence[Any]) -> str:
    """Of arguments: all but the contents and addresses of their tensors."""

    def layout(tensor: Any) -> Any:
        return tensor.dtype, *(getattr(tensor, name, tuple)() for name in ("size", "stride")), tensor.data_ptr() % 16

    return repr([mapped(each, layout) for each in values if not isinstance(each, float)])


@dataclass
class _Suspicion:
    """Remainders that a launch left. It is a fault unless the script goes on to deal with them."""

    verdict: Verdict
    finding: Finding
    remainders: Sequence[Remainder]


class Checker:
    """From its making on, it sees all that Triton launches in this process. `conclude` gives what it has found."""

    def __init__(self, arch: str, most_configs: int) -> None:
        self._driver, self._most_configs = emulation.activate(arch), most_configs
        self._verdicts: dict[str, Verdict] = {}
        self._notes: list[str] = []
        self._suspicions: list[_Suspicion] = []
        # By a storage: who left a part of it unwritten, and whether a faulty launch has made its contents meaningless.
        self._incomplete = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Verdict, str, Sequence[Place]]]()
        self._spoiled = weakref.WeakSet[torch.UntypedStorage]()
        self._harmless: dict[Any, set[tuple[str, int]]] = {}
        self._tried: dict[Any, tuple[Choice, Config, bool]] = {}  # by a call: its config, and whether all was well
        self._calls = Counter[Any]()
        self._trials: ConfigTrials | None = None
        self._chosen: tuple[Any, Verdict] | None = None  # for the launch that follows a choice
        self._refused: Verdict | None = None  # the last launch, if Triton would not make it
        self._lock = threading.RLock()
        self._driver.on_launch = self._launched
        self._driver.gpu.on_empty, self._driver.gpu.on_operation = uninitialised.poison, self._operation
        add_chooser(self._choose, rank=-1)
        tritons_run = JITFunction.run

        def run(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
            with self._lock, self._noting_refusal(function, kwargs):
                return tritons_run(function, *args, **kwargs)

        JITFunction.run = run

    def conclude(self, has_failed: bool = False) -> CheckReport:
        """Since the last time. `has_failed` says that the script, or a test, has ended with an error."""
        for each in self._suspicions:
            if all(np.array_equal(its.of(its.region.content), its.content) for its in each.remainders if its.is_output):
                self._record(each.verdict, each.finding)
        if has_failed and (last := self._refused):
            last.finding = Finding("fault", last.finding.kind or "fit", last.finding.reason, last.finding.places)
        report = CheckReport(list(self._verdicts.values()), list(dict.fromkeys(self._notes)), has_failed)
        self._verdicts, self._notes, self._suspicions, self._refused = {}, [], [], None
        self._tried = {key: each for key, each in self._tried.items() if each[2]}
        self._calls.clear()
        return report

    def _verdict(self, function: Any, shape: Shape, config: Config | None) -> Verdict:
        new = Verdict(function.__name__, shape, self._driver.emulated_device, config, launched_at=_caller())
        return self._verdicts.setdefault(repr((id(function), shape, config)), new)

    def _record(self, verdict: Verdict, finding: Finding) -> None:
        """A verdict keeps the first of its gravest findings."""
        if verdict.finding.status == "ok" or _RANKS.get(finding.status, 0) > _RANKS.get(verdict.finding.status, 0):
            verdict.finding = finding

    @contextlib.contextmanager
    def _noting_refusal(self, function: JITFunction, kwargs: dict[str, Any]) -> Iterator[None]:
        """A script may catch the error, to find out what fits."""
        try:
            yield
        except TritonError as error:
            if self._trials is None and self._chosen is None:
                given = {name: as_value(each) for name, each in kwargs.items() if isinstance(each, int | str)}
                given.pop("warmup", None)
                self._refused, finding = self._verdict(function, {}, given), refusal(error, function)
                status = "excluded" if finding.status == "fault" else finding.status
                self._record(self._refused, dataclasses.replace(finding, status=status))
            raise
        finally:
            if self._trials is None:
                self._chosen = None
                forget_choices()  # the next call with this key may have other sizes

    def _choose(self, autotuner: Any, shape: Shape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice:
        function, key = jit_function(autotuner), (autotuner, repr(shape))
        with self._lock, torch_cuda.suspended():
            outline = _outline([*args, *(each for name, each in kwargs.items() if name != "grid")])
        if (key, outline) not in self._tried and (self._calls[key] < _MOST_CALLS or key not in self._tried):
            self._calls[key] += 1
            with self._lock:
                self._tried[key] = self._tried[key, outline] = self._try_configs(
                    Call(autotuner, shape, args, kwargs), args, kwargs
                )
        elif (key, outline) not in self._tried:
            self._notes.append(
                f"{function.__name__}: all configs were tried in {_MOST_CALLS} calls with one key, then only one"
            )
        choice, config, _ = self._tried.get((key, outline)) or self._tried[key]
        self._chosen = function, self._verdict(function, shape, config)
        return choice

    def _try_configs(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Choice, Config, bool]:
        problem, function = CallProblem(call, transforms=False), call.function
        configs, sampled = (
            (list(problem.configs()), None) if call.listed else sample_of(problem.whole_space, self._most_configs)
        )
        self._notes += [f"{function.__name__}: {sampled}"] if sampled else []
        self._trials = ConfigTrials(call, args, kwargs)
        try:
            trials = self._trials.run(configs)
        finally:
            self._trials = None
        with torch_cuda.suspended():
            for trial in trials:
                verdict = self._verdict(function, call.shape, trial.config)
                self._record(verdict, self._excused(trial.launch, trial.finding))
        if finding := none_fits([each.finding for each in trials], self._driver.emulated_device):
            self._record(self._verdict(function, call.shape, None), finding)

        def unsoundness(trial: Any) -> tuple[bool, ...]:
            finding = trial.finding
            is_sound = finding.status == "ok" or finding.kind == "accumulation"
            return not is_sound, bool(trial.remainders), finding.status != "unchecked", trial.launch is None

        best, is_well = min(trials, key=unsoundness), not any(each.finding.status in _RANKS for each in trials)
        return Choice(call.config_of(best.config)), best.config, is_well and not finding

    def _excused(self, launch: EmulatedLaunch | None, finding: Finding) -> Finding:
        """A kernel is not to blame for what it does with the outputs of a faulty one."""
        spoiled = [each.name for each in (launch.regions if launch else ()) if each.storage in self._spoiled]
        if spoiled and finding.kind in ("uninitialised", "result", "assertion"):
            return Finding("unchecked", reason=f"{spoiled[0]} comes from a launch that is at fault")
        return finding

    def _launched(self, launch: EmulatedLaunch) -> None:
        if self._trials is not None:
            return self._trials.launched(launch)
        self._refused = None
        verdict = (
            self._chosen[1] if self._chosen and self._chosen[0] is launch.function else self._plain_verdict(launch)
        )
        harmless = self._harmless.setdefault((launch.binary, launch.grid, _outline(launch.values)), set())
        try:
            remainders = inspect(launch, harmless)
        except NotEmulatedError as error:
            self._record(verdict, error.finding)
            if not self._driver.run_substitute(launch):
                raise
            self._notes.append("the script got the results of unchecked kernels from their source compiled for sm_89")
        except LaunchFaultError as fault:
            self._record(verdict, self._excused(launch, self._cause_of(launch, fault.finding)))
            self._spoiled |= {
                each.storage for each in launch.regions if watch_of(each).line_of("store") or unset_in(each).any()
            }
        else:
            self._follow(launch, verdict, remainders)

    def _plain_verdict(self, launch: EmulatedLaunch) -> Verdict:
        shape: dict[str, Any] = {}
        config: dict[str, Any] = {}
        for parameter, value in zip(launch.function.params, launch.values, strict=True):
            if parameter.is_constexpr:
                config[parameter.name] = as_value(value)
            elif hasattr(value, "data_ptr"):
                shape[parameter.name] = str(value.dtype).removeprefix("torch.")
        config |= {"num_warps": launch.metadata.num_warps, "num_stages": launch.metadata.num_stages}
        return self._verdict(launch.function, shape, config)

    def _cause_of(self, launch: EmulatedLaunch, finding: Finding) -> Finding:
        """If it reads the remainder that an earlier launch dropped, the fault is that one's."""
        for suspicion in self._suspicions if finding.kind == "uninitialised" else ():
            for its in suspicion.remainders:
                if any(
                    each.storage is its.region.storage and watch_of(each).line_of("unset load")
                    for each in launch.regions
                ):
                    self._record(suspicion.verdict, suspicion.finding)
                    self._spoiled.add(its.region.storage)
        return finding

    def _follow(self, launch: EmulatedLaunch, verdict: Verdict, remainders: Sequence[Remainder]) -> None:
        """Keeps track of what a launch without a fault has left undone, and has done for others."""
        regions = {each.address: each for each in launch.regions}

        def is_done(its: Remainder) -> bool:
            """Whether this launch is for the remainder alone."""
            if (region := regions.get(its.region.address)) is None:
                return False
            touched = watch_of(region).having(Watch.STORED if its.is_output else Watch.LOADED)
            return bool(its.of(touched).any()) and not elements_of(touched, its.view).flat[0]

        self._suspicions = [each for each in self._suspicions if not is_done(each.remainders[0])]
        if remainders and sum(each.verdict is verdict for each in self._suspicions) < _MOST_CALLS:
            first = remainders[0]
            line = watch_of(first.region).line_of("store" if first.is_output else "load")
            fault = launch.fault("remainder", f"{first}; is a remainder dropped?", line)
            self._suspicions.append(_Suspicion(verdict, fault.finding, remainders))
        is_spoiled = any(each.storage in self._spoiled and watch_of(each).line_of("load") for each in launch.regions)
        for region in launch.regions:
            watch = watch_of(region)
            if (line := watch.line_of("store")) or 0 in launch.grid:
                if is_spoiled:
                    self._spoiled.add(region.storage)
                elif (watch.having(Watch.UNSET) & ~watch.having(Watch.STORED)).any():
                    self._incomplete[region.storage] = verdict, region.name, launch.fault("", "", line).finding.places

    def _operation(self, name: str, tensors: list[torch.Tensor]) -> None:
        """Sees each of torch's operations before it runs."""
        if self._trials is not None or not (self._suspicions or self._incomplete):
            return
        for tensor in tensors:
            if (storage := torch_cuda.storage_of(tensor)) is None:
                continue
            self._suspicions = [
                each
                for each in self._suspicions
                if not any(its.region.storage is storage and its.is_edge_of(tensor) for its in each.remainders)
            ]
            if name in _USES_ALL and tensor.numel() and (left := self._incomplete.get(storage)):
                unset = elements_of(uninitialised.unset_bytes(Region("", storage).content, tensor.dtype), tensor)
                if count := np.count_nonzero(unset):
                    verdict, argument, places = left
                    reason = f"it leaves {count} of the {tensor.numel()} elements of {argument} unwritten"
                    reason += f", and `{name}` at {_caller()} uses them"
                    self._record(verdict, Finding("fault", "remainder", reason, places))


def check_script(path: Path, arguments: Sequence[str], arch: str, most_configs: int) -> CheckReport:
    checker = Checker(arch, most_configs)
    try:
        status = run_script(path, arguments)
    except NotEmulatedError:
        (report := checker.conclude()).is_cut_short = True
        report.notes.append("the script was stopped at a kernel that the emulator cannot run")
        return report
    report = checker.conclude(has_failed=bool(status))
    report.notes += [f"the script failed, with the exit status {status}"] if status else []
    return report
