"""kernelfarm finds the fastest correct version of a compute kernel for each device and shape.

The names in `__all__` are the whole Python interface; docs/python.md describes them.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.records.errors import FarmError, NoResultError
from farm.records.spelling import keywords
from farm.results.result import Result

if TYPE_CHECKING:
    from farm.search.strategies import Strategy
    from farm.spec.schema import Spec

__all__ = ["FarmError", "NoResultError", "Result", "Spec", "autotune", "best", "load", "trials", "tune", "use"]

_Path = str | os.PathLike[str]


def __getattr__(name: str) -> Any:
    if name != "Spec":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from farm.spec.schema import Spec  # only on demand, since it loads pydantic

    return Spec


def _from_store(results: list[Result], db: _Path | None) -> list[Result]:
    from farm.db.location import Location

    for result in results:
        result.location = Location.parse(db)
    return results


@keywords()
def tune(
    spec: "_Path | Mapping[str, Any] | Spec",
    *,
    shape: Mapping[str, int | str] | str | None = None,
    trials: int | None = None,
    time: float | str | None = None,
    strategy: "str | Strategy" = "auto",
    seed: int | None = None,
    device: str | None = None,
    address: str | None = None,
    db: _Path | None = None,
    progress: bool | None = None,
    policy: _Path | None = None,
    devices: int | None = None,
    wait: float | str | None = None,
    runtime_env: bool = False,
) -> list[Result]:
    """Search a spec's space, as `farm tune` does, and return the winner for each shape and device model.

    `time` is in seconds, or text such as "90s". Progress is shown in a notebook, unless `progress` says otherwise.
    On Ctrl-C all results so far are in the store, and KeyboardInterrupt is raised.
    """
    from farm.report.summary import summary
    from farm.spec.loading import load_kernel
    from farm.text.options import chosen_device, parse_shape
    from farm.tuning import session
    from farm.tuning.notebook import in_notebook
    from farm.tuning.options import ResourceOptions, SearchOptions

    search = SearchOptions.of(trials, time, strategy, seed, policy)
    shown = in_notebook() if progress is None else progress
    resources = ResourceOptions.of(devices, wait, runtime_env)
    options = session.TuneOptions(
        parse_shape(shape), chosen_device(device), address, db, shown, summary=summary, resources=resources
    )
    outcome = session.tune(load_kernel(spec), search, options)
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.error and not (isinstance(outcome.error, NoResultError) and outcome.results):
        raise outcome.error
    return _from_store(outcome.results, db)


@keywords()
def best(
    kernel: str | None = None,
    *,
    shape: Mapping[str, int | str] | str | None = None,
    device: str | None = None,
    nearest: bool = False,
    predict: bool = False,
    version: str | None = None,
    db: _Path | None = None,
) -> list[Result]:
    """The stored winners, as `farm best` gives them. Raises `NoResultError` if there are none.

    With `predict`, a shape or a device that was not tuned gets a config whose evidence is "predicted".
    """
    from farm.results import answers
    from farm.text import formatting, options

    question = answers.Question(kernel, options.parse_shape(shape), options.chosen_device(device), version, nearest)
    if predict:
        from farm.tuning import predicting

        return _from_store(predicting.best(db, question, formatting.note), db)
    return _from_store(answers.best(db, question, formatting.note), db)


@keywords()
def trials(
    kernel: str | None = None,
    *,
    shape: Mapping[str, int | str] | str | None = None,
    device: str | None = None,
    version: str | None = None,
    run: int | None = None,
    status: str | None = None,
    top: int | None = None,
    db: _Path | None = None,
) -> list[dict[str, Any]]:
    """The stored trials, with the columns of `farm trials --csv`: rows that `pandas.DataFrame` takes."""
    from farm.db.database import Database
    from farm.db.location import Location
    from farm.results.trials import StoredTrials, TrialFilter
    from farm.text import formatting, options

    wanted = TrialFilter(kernel, options.parse_shape(shape), options.chosen_device(device), version, run, status, top)
    with Database(Location.parse(db), writable=False) as database:
        _, rows = StoredTrials(database, wanted, formatting.note).table()
        return list(rows)


@keywords()
def load(
    folder: _Path | Mapping[str, Any],
    *,
    target: str | None = None,
    db: _Path | None = None,
    allocator: Callable[..., Any] | None = None,
) -> Any:
    """An exported kernel, a compiled model or a `Result` as a function: inputs in order, and back the output(s).

    A model runs on the best device present, unless `target` names one of its targets. A result is looked up in the
    store that it came from, unless `db` names one. `allocator(shape, dtype)` gives a CUDA kernel its device arrays,
    where the caller's are neither torch's nor CuPy's.
    """
    from farm import runtime

    if not isinstance(folder, Mapping):
        return runtime.load(folder, target, allocator)
    from farm.db.location import Location
    from farm.export.exporting import stored_export
    from farm.text.formatting import note

    location = getattr(folder, "location", None) if db is None else None
    exports = stored_export(location or Location.parse(db), folder, note)
    return runtime.kernel_of(exports, allocator, may_emulate=folder["evidence"] == "estimated")


def autotune(
    configs: Sequence[Any] | None = None,
    key: Sequence[str] = (),
    *arguments: Any,
    params: Mapping[str, Iterable[Any]] | None = None,
    constraints: Sequence[str | Callable[..., bool]] = (),
    reference: Callable[..., Any] | None = None,
    trials: int | None = None,
    time: float | str | None = None,
    **keywords: Any,
) -> Callable[[Any], Any]:
    """As `triton.autotune`, whose arguments it takes, but the farm searches, checks and stores the configs."""
    _prepare_triton("farm.autotune")
    from farm.triton.decorator import autotune

    own = {"reference": reference, "trials": trials, "time": time}
    return autotune(configs, key, arguments, keywords, params, constraints, own)


def use(folder: _Path, *, predict: bool = False) -> None:
    """From now on, autotuned Triton kernels run the winners that `folder` has for them, and benchmark nothing.

    With `predict`, they run a predicted config at a key or on a device that has no winner.
    """
    _prepare_triton("farm.use")
    from farm.runtime.triton_exports import use

    use(Path(folder), predict)


def _prepare_triton(needed_by: str) -> None:
    from farm.records.extras import import_extra

    triton = import_extra("triton", "triton", needed_by)
    if os.environ.get("FARM_DEVICE") and not triton.knobs.runtime.interpret:
        from farm.triton.emulation import activate_if_wanted

        activate_if_wanted(os.environ["FARM_DEVICE"])
