"""`farm.use(DIR, predict=True)`: the config of a Triton kernel's key that was not tuned."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import triton

from farm.records import portable_logs
from farm.records.candidate import Candidate, Config, Shape
from farm.records.errors import FarmError
from farm.records.log import Subject
from farm.runtime.autotuner import Choice, Kwargs, config_finder, device_name
from farm.search.expression import Expression
from farm.search.function_constraint import FunctionConstraint
from farm.search.predictor.candidates import proven
from farm.search.predictor.model import Predictor, Settings
from farm.search.solver import holds
from farm.targets.triton import TARGET

_MOST_COMPILED = 8


def _limits() -> dict[str, int]:
    """What Triton knows of the device on which it would launch."""
    active = triton.runtime.driver.active
    known, target = active.utils.get_device_properties(active.get_current_device()), active.get_current_target()
    limits = {"multiprocessors": known["multiprocessor_count"], "shared_bytes": known["max_shared_mem"]}
    return limits | ({"capability": target.arch} if target.backend == "cuda" else {})


def _test_of_constraints(autotuner: Any, subject: Subject, named: Kwargs) -> Callable[[Config], bool]:
    """Those of `farm.autotune`, which may use any scalar of the call."""
    scalars = {name: value for name, value in named.items() if isinstance(value, int | float | str)}
    limits = {f"device_{name}": value for name, value in {**TARGET.default_limits, **subject.limits}.items()}
    variables = [*getattr(autotuner, "params", ()), *subject.shape, *scalars]
    constraints = [
        FunctionConstraint(each, variables, limits) if callable(each) else Expression(each)
        for each in getattr(autotuner, "constraints", ())
    ]
    return lambda config: all(holds(each, {**subject.shape, **scalars, **limits, **config}) for each in constraints)


def _fits(autotuner: Any, choice: Choice, args: tuple[Any, ...], kwargs: Kwargs) -> bool:
    """Whether it compiles and the device has room for it. Nothing is launched, and the launch reuses the binary."""
    try:
        if choice.config.pre_hook is not None:  # it may set the blocks of the call's descriptors
            choice.config.pre_hook(dict(zip(autotuner.arg_names, args, strict=False)) | kwargs | choice.kwargs)
        _ = autotuner.fn.run(*args, **kwargs | choice.kwargs | {"warmup": True}).run
    except Exception:  # Triton's own tuning passes over such a config too, and raises the error if all have it
        return False
    return True


class ExportedPredictor:
    """The trials that an export holds of its kernel."""

    def __init__(self, path: Path) -> None:
        try:
            data = json.loads(path.read_bytes())
            self._logs, self._settings = portable_logs.from_json(data), Settings.from_json(data["settings"])
            self._unsound = set(map(Candidate.of, data["unsound"]))
        except OSError as error:
            raise FarmError(f"cannot read {path}: {error.strerror}; `farm export` writes it") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise FarmError(f"{path} is damaged ({type(error).__name__}: {error}); export the kernel again") from None

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._logs, settings=self._settings)

    def _subject(self, shape: Shape) -> Subject:
        name, limits = device_name(), _limits()
        known = next((log.subject for log in self._logs if log.subject.device == name), Subject())
        arch = f"sm_{limits['capability']}" if "capability" in limits else ""
        return Subject(known.kernel, shape, name, arch, {**limits, **known.limits})

    def _ranked(self, autotuner: Any, shape: Shape, args: tuple[Any, ...], kwargs: Kwargs) -> Iterator[Choice]:
        subject, find = self._subject(shape), config_finder(autotuner, args, kwargs)
        allows = _test_of_constraints(autotuner, subject, dict(zip(autotuner.arg_names, args, strict=False)) | kwargs)
        found = {each: find(each.config) for each in proven(self._logs, self._unsound, subject.device)}
        if allowed := [each for each, config in found.items() if config is not None and allows(each.config)]:
            yield from (Choice(found[each]) for each in self._predictor.rankings([(subject, allowed)])[0])

    def choose(self, autotuner: Any, shape: Shape, args: tuple[Any, ...], kwargs: Kwargs) -> Choice | None:
        """None if no config that is known to work is allowed for this call, which is then tuned as usual."""
        ranked = zip(range(_MOST_COMPILED), self._ranked(autotuner, shape, args, kwargs), strict=False)
        return next((choice for _, choice in ranked if _fits(autotuner, choice, args, kwargs)), None)
