"""A script's `strategy` and `strategy_options` as the farm's search."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from farm.kernel_tuner.errors import ArgumentError
from farm.search.space import Space
from farm.search.strategies import NAMES, Strategy
from farm.tuning.options import SearchOptions

_SAME = {"brute_force": "grid", "random_sample": "random"}
_GUIDED = (
    "adaptive_tabu_greywolf basinhopping bayes_opt diff_evo dual_annealing firefly_algorithm genetic_algorithm "
    "greedy_ils greedy_mls hybrid_vndx minimize mls ordered_greedy_mls pso pyatf_strategies simulated_annealing skopt"
).split()
_OPTIONS = ("max_fevals", "time_limit", "seed", "fraction", "searchspace_construction_options")
_USUAL_EVALUATIONS, _USUAL_FRACTION, _MOST_COUNTED = 100, 0.1, 10**7


class ScriptSearch:
    """How a script wants its space searched."""

    def __init__(self, strategy: Any, options: Mapping[str, Any] | None, seed: int | None) -> None:
        self._options = options = dict(options or {})
        self._name = getattr(strategy, "__name__", "").removeprefix("kernel_tuner.strategies.") or strategy
        if isinstance(strategy, Strategy) or strategy in NAMES:
            self._strategy = strategy
        elif self._name in (None, *_SAME, *_GUIDED):
            self._strategy = _SAME.get(self._name or "brute_force", "auto")
        else:
            known = ", ".join([*_SAME, *_GUIDED])
            raise ArgumentError(f"strategy: {strategy!r:.80} is neither a farm Strategy nor one of {known}")
        if unknown := [
            key for key in options if key not in _OPTIONS or (key == "fraction" and self._strategy != "random")
        ]:
            raise ArgumentError(f"strategy_options: the farm's search has no {unknown[0]!r}; remove it")
        for key in ("max_fevals", "time_limit", "fraction"):
            if (value := options.get(key)) is not None and (isinstance(value, str) or not 0 < value < math.inf):
                raise ArgumentError(f"strategy_options: {key} must be a positive number, not {value!r}")
        self._seed = options.get("seed", seed)
        self.is_exhaustive = self._strategy == "grid" and not (options.get("max_fevals") or options.get("time_limit"))

    def explain(self, objective: str, note: Callable[[str], None]) -> None:
        if self._name in _GUIDED:
            note(f"the farm's own search takes the place of {self._name}")
        if objective != "time" and self._strategy not in _SAME.values():
            note(f"the search looks for short times; {objective} chooses among the configs that it tries")

    def evaluations(self, space: Space) -> int | None:
        """How many configs are wanted, with those of earlier runs."""
        if most := self._options.get("max_fevals"):
            return math.ceil(float(most))
        if self._strategy == "random":
            size = space.size(_MOST_COUNTED) or _MOST_COUNTED
            return math.ceil(size * float(self._options.get("fraction", _USUAL_FRACTION)))
        return None if self._strategy == "grid" or self._options.get("time_limit") else _USUAL_EVALUATIONS

    def options(self, trials: int | None) -> SearchOptions:
        checked = SearchOptions.of(None, self._options.get("time_limit"), self._strategy, self._seed)
        return SearchOptions(checked.strategy, checked.seed, None, trials, checked.time_s)
