"""Other tuners' strategies on a recorded table. Each gives the rows that it tried, in order."""

import contextlib
import io
import json
import math
import random
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.table import Table

KERNEL_TUNER = ("genetic_algorithm", "hybrid_vndx", "adaptive_tabu_greywolf", "bayes_opt")
PEERS = ("random", "optuna_tpe", *KERNEL_TUNER)


def _grid(table: Table) -> tuple[dict[str, list[Any]], dict[tuple[Any, ...], int]]:
    """The values of each parameter that varies, and the row of each config."""
    configs = [row.candidate.config for row in table.rows]
    values = {name: sorted({config[name] for config in configs}) for name in table.parameters}
    values = {name: its for name, its in values.items() if len(its) > 1}
    return values, {tuple(config[name] for name in values): row for row, config in enumerate(configs)}


def _tpe(table: Table, trials: int, seed: int) -> list[int]:
    """TPE knows nothing of constraints or repeats. Neither costs it a trial: it gets the nearest untried config."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    values, row_of = _grid(table)
    ranks = np.array([[its.index(value) for its, value in zip(values.values(), key, strict=True)] for key in row_of])
    keys, generator, penalty = list(row_of), np.random.default_rng(seed), np.zeros(len(row_of))
    choices: dict[str, Any] = {name: optuna.distributions.CategoricalDistribution(its) for name, its in values.items()}
    study, tried = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), []
    for _ in range(min(trials, len(keys))):
        trial = study.ask(choices)
        study.tell(trial, state=optuna.trial.TrialState.FAIL)
        wanted = [its.index(trial.params[name]) for name, its in values.items()]
        nearest = int(np.argmin(np.abs(ranks - wanted).sum(axis=1) + generator.random(len(keys)) + penalty))
        penalty[nearest] = math.inf
        tried.append(row_of[keys[nearest]])
        params, time_ms = dict(zip(values, keys[nearest], strict=True)), table.rows[tried[-1]].time_ms
        study.add_trial(optuna.create_trial(params=params, distributions=choices, value=time_ms or math.inf))
    return tried


def _cache(table: Table, values: dict[str, list[Any]], row_of: dict[tuple[Any, ...], int]) -> dict[str, Any]:
    entries = {}
    for key, row in row_of.items():
        time_ms, status = table.rows[row].time_ms, table.rows[row].status
        failure = "CompilationFailedConfig" if status == "compile_error" else "RuntimeFailedConfig"
        outcome = {"time": time_ms} if time_ms else {"__error__": failure}
        entries[",".join(map(str, key))] = dict(zip(values, key, strict=True)) | outcome
    header = {"device_name": table.device, "kernel_name": "recorded", "problem_size": [1], "objective": "time"}
    return header | {"tune_params_keys": list(values), "tune_params": values, "cache": entries}


def _kernel_tuner(table: Table, strategy: str, trials: int, seed: int) -> list[int]:
    import kernel_tuner

    values, row_of = _grid(table)
    # Under their own names, block sizes would be held to a limit of threads that the table has applied already.
    values = {f"p{index}": its for index, its in enumerate(values.values())}

    def is_valid(*config: Any) -> bool:
        return (tuple(config[0][name] for name in values) if isinstance(config[0], dict) else config) in row_of

    random.seed(seed)
    np.random.seed(seed)
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        (cache := Path(folder, "cache.json")).write_text(json.dumps(_cache(table, values, row_of)))
        results, _ = kernel_tuner.tune_kernel(
            *("recorded", "__global__ void recorded() {}", (1,), [], values),
            restrictions=is_valid,
            strategy=strategy,
            strategy_options={"max_fevals": trials},
            cache=str(cache),
            simulation_mode=True,
            quiet=True,
            seed=seed,
        )
    keys = dict.fromkeys(tuple(result[name] for name in values) for result in results)
    return [row_of[key] for key in keys if key in row_of][:trials]


def run(peer: str, table: Table, trials: int, seed: int) -> list[int]:
    if peer == "random":
        return random.Random(seed).sample(range(len(table.rows)), min(trials, len(table.rows)))
    return _tpe(table, trials, seed) if peer == "optuna_tpe" else _kernel_tuner(table, peer, trials, seed)
