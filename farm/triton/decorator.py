"""`farm.autotune`: as `triton.autotune`, with the farm's search, checks and store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import triton
from triton.runtime import Autotuner

from farm.records.candidate import Config
from farm.records.errors import FarmError
from farm.runtime.autotuner import add_chooser
from farm.targets.triton.keys import LAUNCH_OPTIONS, as_value


class FarmAutotuner(Autotuner):  # type: ignore[misc]
    """An autotuner whose keys the farm tunes even outside `farm tune`."""

    reference: Callable[..., Any] | None
    trials: int | None
    time: float | str | None


class SpaceAutotuner(FarmAutotuner):
    """One whose configs are all the combinations of `params` that meet the `constraints`."""

    params: Mapping[str, Sequence[Any]]
    constraints: Sequence[Any]

    def config_of(self, flat: Config) -> triton.Config | None:
        """None if `params` lacks one of its values."""
        listed = {name: {as_value(each): each for each in values} for name, values in self.params.items()}
        if flat.keys() != listed.keys() or any(value not in listed[name] for name, value in flat.items()):
            return None
        values = {name: listed[name][value] for name, value in flat.items()}
        options = {name: values.pop(name) for name in LAUNCH_OPTIONS if name in values}
        return triton.Config(values, **options)


def _choose(autotuner: Any, *call: Any) -> Any:
    if not isinstance(autotuner, FarmAutotuner):
        return None
    from farm.triton.tuning import default_tuner  # only now: with `farm.use`, a program needs none of the search

    return default_tuner()(autotuner, *call)


def autotune(
    configs: Sequence[triton.Config] | None,
    key: Sequence[str],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    params: Mapping[str, Iterable[Any]] | None,
    constraints: Sequence[Any],
    own: Mapping[str, Any],
) -> Callable[[Any], Autotuner]:
    """`arguments` and `keywords` are the rest of those of `triton.autotune`, and `own` the reference and the budget."""
    if bool(configs) == bool(params):
        raise FarmError("farm.autotune needs either `configs` or `params`")
    if constraints and not params:
        raise FarmError("`constraints` go with `params`; filter the list of `configs` instead")
    if params and (keywords.get("prune_configs_by") or any(arguments[:1])):
        raise FarmError("`prune_configs_by` needs a list of `configs`; with `params`, give `constraints`")
    tritons = triton.autotune(list(configs or ()), key, *arguments, **keywords)

    def decorator(function: Any) -> Autotuner:
        if not hasattr(function, "arg_names"):
            raise FarmError("farm.autotune goes above @triton.jit")
        autotuner = tritons(function)
        autotuner.__class__ = SpaceAutotuner if params else FarmAutotuner
        vars(autotuner).update(own)
        if params:
            if stray := [name for name in params if name not in (*function.arg_names, *LAUNCH_OPTIONS)]:
                raise FarmError(
                    f"params: {stray[0]} is neither an argument of the kernel nor one of {', '.join(LAUNCH_OPTIONS)}"
                )
            autotuner.params = {name: list(values) for name, values in params.items()}
            autotuner.constraints = (
                [constraints] if isinstance(constraints, str) or callable(constraints) else list(constraints)
            )
        add_chooser(_choose, rank=2)
        return autotuner

    return decorator
