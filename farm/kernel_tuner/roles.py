"""Finds out what a script does not say: which config can be the default, and what each array is to the kernel."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from farm.kernel_tuner.arguments import Buffer
from farm.kernel_tuner.calls import BUILD_TIMEOUT_S, Caller, Outputs
from farm.kernel_tuner.comparison import ANSWER_RTOL, Answer, Comparison, Rule, agree, are_close, fingerprint
from farm.kernel_tuner.errors import KernelError
from farm.kernel_tuner.script import Script, ScriptKernel
from farm.records.candidate import Config, assignments
from farm.records.digest import digest
from farm.records.kernel import is_inexact
from farm.records.measurement import Measurement
from farm.workers.arrays import Array, as_bytes
from farm.workers.compare import same_bytes
from farm.workers.pickling import behaviour_key

_MOST_DEFAULTS, _MOST_NEIGHBOURS = 24, 12
_FOLDS: tuple[Rule, ...] = ("sum", "max", "min")


def _are_same(one: Array, other: Array) -> bool:
    return same_bytes(as_bytes(one), as_bytes(other))


def _other_contents(data: Array) -> Array:
    if is_inexact(data.dtype.name):
        return np.random.default_rng(0).uniform(0.25, 1, data.shape).astype(data.dtype)
    rolled = np.roll(data, 1)  # which keeps indices in their range
    return (data == 0).astype(data.dtype) if _are_same(rolled, data) else rolled


class Roles:
    """Making one calls the default a few times, and some of its neighbours."""

    def __init__(self, script: Script, caller: Caller, answer: Answer) -> None:
        self._script, self._caller, self._answer = script, caller, answer
        self.default, self._outputs = self._first_right()
        written = [each for each in caller.writable if not _are_same(self._outputs[each.name], each.data)]
        answered = [each for each in caller.writable if answer.entries and answer.entries[each.index] is not None]
        known = {each.name for each in (*written, *answered)}
        uses = {each.name: self._use(each, written) for each in caller.writable if each.name not in known}
        # Another config may well write an array that the default has no use for.
        self._writable = [each for each in caller.writable if uses.get(each.name) != "read"]
        outputs = answered or [each for each in self._writable if uses.get(each.name) != "none"] or self._writable
        self._rules: dict[str, Rule] = {each.name: "elements" for each in outputs}
        self._is_strict = True
        if answer.verify or not answered:
            self._adapt(outputs)

    def _candidates(self) -> Iterator[Config]:
        """The first configs, and then any: what makes the first wrong may be a parameter that changes last."""
        space, generator = self._caller.space, random.Random(0)
        draws = (space.sample(generator) for _ in range(10 * _MOST_DEFAULTS))
        in_order = itertools.islice(space, _MOST_DEFAULTS if space.size(_MOST_DEFAULTS) else 2)
        seen = set()
        for config in itertools.chain([space.default], in_order, self._neighbours(space.default), draws):
            if assignments(config) not in seen:
                seen.add(assignments(config))
                yield config

    def _first_right(self) -> tuple[Config, Outputs]:
        failures = []
        for config in itertools.islice(self._candidates(), _MOST_DEFAULTS):
            if isinstance(outputs := self._caller.call(config), Measurement):
                failures.append((config, f"{outputs.status}: {outputs.error}"))
                if outputs.status == "timeout":
                    break
            elif wrong := self._answer.wrong(outputs):
                failures.append((config, f"Kernel result verification failed: {wrong}"))
            else:
                return config, outputs
        (config, failure), name = failures[0], self._script.kernel_name
        raise KernelError(f"{name}: none of {len(failures)} configs works. With {assignments(config)}: {failure}")

    def _use(self, buffer: Buffer, written: list[Buffer]) -> str:
        """Of an array that the default left as it was."""
        contents = _other_contents(buffer.data)
        # Integers that are all 0 may be locks or counters, which a kernel takes and gives back.
        if_read = "none" if buffer.fill == 0 and not is_inexact(buffer.data.dtype.name) else "read"
        if isinstance(outputs := self._caller.call(self.default, {buffer.name: contents}), Measurement):
            return if_read
        if not _are_same(outputs[buffer.name], contents):
            return "written"
        is_same = all(agree(each, "elements", outputs[each.name], self._outputs[each.name]) for each in written)
        return "none" if is_same else if_read

    def _neighbours(self, config: Config) -> Iterator[Config]:
        """With each parameter's last value, and then with its second."""
        space = self._caller.space
        for index in (-1, 1):
            for name, parameter in space.parameters.items():
                if len(others := [value for value in parameter.values if value != config[name]]) > (index > 0):
                    yield space.repair({**config, name: others[min(index, 0)]}, random.Random(0), name)

    def _adapt(self, outputs: list[Buffer]) -> None:
        """Loosen the rules for the arrays whose contents are the config's own affair."""
        for config in itertools.islice(self._neighbours(self.default), _MOST_NEIGHBOURS):
            if isinstance(theirs := self._caller.call(config), Measurement) or self._is_wrong(theirs):
                continue
            compared = [each for each in outputs if each.name in self._rules]
            differing = [
                each
                for each in compared
                if not agree(each, self._rules[each.name], theirs[each.name], self._outputs[each.name])
            ]
            for buffer in differing:
                if fold := self._fold(buffer, config, theirs[buffer.name]):
                    self._rules[buffer.name] = fold
                elif len(differing) < len(compared) and self._is_workspace(buffer, theirs[buffer.name]):
                    del self._rules[buffer.name]
                elif self._answer.verify:
                    self._is_strict = False

    def _is_wrong(self, outputs: Outputs) -> bool:
        try:
            return self._answer.wrong(outputs) is not None
        except Exception:  # a script's `verify` may assert
            return True

    def _has_own_extent(self, buffer: Buffer, theirs: Array) -> bool:
        """Whether they write different parts of it, and differently. A config that misses a part agrees on the rest."""
        ours = self._outputs[buffer.name]
        by_us, by_them = ours != buffer.data, theirs != buffer.data
        both = by_us & by_them
        return bool(by_us.sum() != by_them.sum() and both.any()) and not are_close(theirs[both], ours[both])

    def _fold(self, buffer: Buffer, config: Config, theirs: Array) -> Rule | None:
        """How its elements combine, if they are partial results: one from each block or thread, however many."""
        ours, script = self._outputs[buffer.name], self._script
        counts = [int((each != buffer.data).sum()) for each in (ours, theirs)]
        blocks = [math.prod(script.geometry.at(script.parameters.of(each)).grid) for each in (self.default, config)]
        is_one_each = script.source.target != "c" and counts == blocks
        if self._answer.verify or is_one_each:
            folds = _FOLDS
        else:
            # A histogram with wrong bins keeps its sum too, but it hardly has twice as many that are filled.
            is_clear = is_inexact(ours.dtype.name) or max(counts) >= 2 * min(counts)
            folds = _FOLDS[: is_clear and self._has_own_extent(buffer, theirs)]
        ours, theirs = (
            np.where(each == buffer.data, buffer.fill or 0, each).astype(each.dtype) for each in (ours, theirs)
        )
        return next((fold for fold in folds if agree(buffer, fold, theirs, ours)), None)

    def _is_workspace(self, buffer: Buffer, theirs: Array) -> bool:
        ours = self._outputs[buffer.name]
        is_rearranged = are_close(np.sort(theirs, axis=None), np.sort(ours, axis=None))
        return is_rearranged or self._has_own_extent(buffer, theirs)

    def kernel(self, samples: int, atol: float | None, keys_data: bool) -> ScriptKernel:
        """`atol` is for outputs with no answer. Unless it `keys_data`, its version holds for any contents."""
        answer, args = self._answer, dict[str, dict[str, Any]]()
        for each in self._writable:
            # Other data sets vary an "inout" array, and a kernel may count on the zeros in one that it adds to.
            fill = each.fill if self._rules.get(each.name, "elements") == "elements" else each.fill or 0
            args[each.name] = {"role": "inout"} if fill is None else {"role": "out", "fill": fill}
        compared = [each for each in self._writable if each.name in self._rules]
        has_structs = any(each.dtype.names and each.data.dtype == np.uint8 for each in compared)
        caller = self._caller
        measure = {"timeout_s": caller.timeout_s, "build_timeout_s": BUILD_TIMEOUT_S, "threads": caller.threads}
        keys: dict[str, Any] = {"measure": measure}
        if answer.verify or has_structs or set(self._rules.values()) != {"elements"}:
            usual = {name: self._outputs[name] for name in args} if answer.checked else {}
            keys["verify"] = Comparison(answer, self._rules, fingerprint(usual), self._is_strict)
            for name, outputs in usual.items():
                args[name]["expected"] = outputs
        elif answer.checked:
            measure |= {"rtol": ANSWER_RTOL * any(is_inexact(each.data.dtype.name) for each in compared)}
            measure |= {"atol": answer.atol}
            for each in compared:
                args[each.name]["expected"] = answer.expected(each) if each in answer.checked else None
        elif atol is not None:
            measure["atol"] = atol
        spec = self._script.spec(args, self.default, **keys)
        # Not the spec's own key, which has the default's outputs in it: those may differ in their last bits.
        described = [arg.model_dump(exclude_defaults=True) for arg in spec.args]
        data = [self._script.arguments.for_spec({}), answer.entries, answer.verify] if keys_data else []
        key = digest(described, self._rules, self._is_strict, answer.atol, self._caller.threads, behaviour_key(data))
        uncompared = tuple(name for name in args if name not in self._rules)
        return ScriptKernel(self._script, spec, self.default, key, uncompared=uncompared, samples=samples)
