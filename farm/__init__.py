"""kernelfarm finds the fastest correct version of a compute kernel for each device and shape.

The names in `__all__` are the whole Python interface; docs/python.md describes them.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.records.errors import FarmError, NoResultError
from farm.results.result import Result

if TYPE_CHECKING:
    from farm.search.strategies import Strategy
    from farm.spec.kernel import Kernel

__all__ = ["FarmError", "NoResultError", "Result", "best", "load", "tune"]

_Path = str | os.PathLike[str]


def tune(
    spec: "_Path | Kernel",
    *,
    shape: Mapping[str, int] | str | None = None,
    trials: int | None = None,
    time: float | str | None = None,
    strategy: "str | Strategy" = "auto",
    seed: int | None = None,
    device: str | None = None,
    address: str | None = None,
    db: _Path | None = None,
    progress: bool = False,
    policy: _Path | None = None,
) -> list[Result]:
    """Search a spec's space, as `farm tune` does, and return the winner for each shape and device model.

    `time` is in seconds, or text such as "90s". On Ctrl-C all results so far are in the store, and
    KeyboardInterrupt is raised.
    """
    from farm.spec.kernel import Kernel
    from farm.spec.loading import load_kernel
    from farm.text.options import parse_shape
    from farm.tuning import session
    from farm.tuning.options import SearchOptions

    search = SearchOptions.of(trials, time, strategy, seed, policy)
    options = session.TuneOptions(parse_shape(shape), device, address, db, progress)
    outcome = session.tune(spec if isinstance(spec, Kernel) else load_kernel(Path(spec)), search, options)
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.error and not (isinstance(outcome.error, NoResultError) and outcome.results):
        raise outcome.error
    return outcome.results


def best(
    kernel: str | None = None,
    *,
    shape: Mapping[str, int] | str | None = None,
    device: str | None = None,
    nearest: bool = False,
    version: str | None = None,
    db: _Path | None = None,
) -> list[Result]:
    """The stored winners, as `farm best` gives them. Raises `NoResultError` if there are none."""
    from farm.results import answers
    from farm.text import formatting, options

    return answers.best(
        db, answers.Question(kernel, options.parse_shape(shape), device, version, nearest), formatting.note
    )


def load(folder: _Path, *, target: str | None = None) -> Callable[..., Any]:
    """An exported kernel or a compiled model as a function: inputs in order, and back the output or a tuple of them.

    A model runs on the best device present, unless `target` names one of its targets.
    """
    from farm import runtime

    return runtime.load(folder, target)
