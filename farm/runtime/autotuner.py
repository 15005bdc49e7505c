"""Lets the farm choose the configs of `triton.autotune`, which has no hook for that, by wrapping `Autotuner.run`."""

import itertools
import json
import operator
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import triton
from triton.runtime import Autotuner

from farm.records.candidate import Config, Shape
from farm.targets.triton.keys import flat, ptx_key, shape_of

Kwargs = dict[str, Any]


class Transformed(bytes):
    """A cubin in the place of Triton's own. An emulator runs its `ptx`."""

    ptx: bytes


@dataclass
class Choice:
    """A config, and the files of its build if that has PTX transforms."""

    config: triton.Config
    transformed: Mapping[str, bytes] | None = None
    tritons_key: tuple[Any, ...] | None = None  # in its cache, if the choice is Triton's own
    kwargs: Kwargs = field(init=False)

    def __post_init__(self) -> None:
        self.kwargs = self.config.all_kwargs()


Chooser = Callable[[Autotuner, Shape, tuple[Any, ...], Kwargs], Choice | None]
# Where a call has the values of a kernel's `key`: what picks those that are given in order, and the others' names.
KeyPlaces = tuple[Callable[[tuple[Any, ...]], Any], tuple[str, ...]]

_choosers: dict[int, Chooser] = {}
_minding_all: set[int] = set()  # the ranks of those that want kernels with one config too
_choices: dict[Any, Choice] = {}  # by the autotuner and a call's key
_places: dict[tuple[Autotuner, int], KeyPlaces] = {}  # by how many arguments are given in order
_DTYPE, _NONE = itertools.repeat("dtype"), itertools.repeat(None)
_NO_CONFIG = triton.Config({})  # never Triton's, so that each such call is left to it
_tritons_run = Autotuner.run
_choosing = threading.RLock()  # a chooser may tune, which it can do for one call at a time


def add_chooser(chooser: Chooser, rank: int, needs_a_choice: bool = False) -> None:
    """Each new key of a kernel is put to the choosers, the lowest rank first, until one has a config for it.

    While every chooser `needs_a_choice`, a kernel with one config just runs that.
    """
    _choosers[rank] = chooser
    if not needs_a_choice:
        _minding_all.add(rank)
    _choices.clear()
    Autotuner.run = _run


def forget_choices() -> None:
    """The choosers are asked again at each kernel's next call."""
    _choices.clear()


def pruned_configs(autotuner: Autotuner, args: tuple[Any, ...], kwargs: Kwargs) -> list[triton.Config]:
    autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
    try:
        return list(autotuner.prune_configs(kwargs) if autotuner.configs[1:] else autotuner.configs)
    finally:
        autotuner.nargs = None


def config_finder(autotuner: Any, args: tuple[Any, ...], kwargs: Kwargs) -> Callable[[Config], triton.Config | None]:
    """Gives Triton's config for a stored one, or None if the kernel does not have it for this call."""
    if hasattr(autotuner, "params"):
        return lambda config: autotuner.config_of(config)
    listed = [(each, flat(each)) for each in pruned_configs(autotuner, args, kwargs)]
    return lambda config: next(
        (each for each, its in listed if its == {k: v for k, v in config.items() if k in its or v != "None"}), None
    )


def _run(self: Autotuner, *args: Any, **kwargs: Any) -> Any:
    """Every launch comes through here, so the key is made without a loop in Python."""
    if not _minding_all and len(self.configs) == 1 and (config := self.configs[0]).pre_hook is None:
        self.best_config = config
        return self.fn.run(*args, **kwargs, **config.all_kwargs())
    pick, names = _places.get((self, len(args))) or _key_places(self, len(args))
    dtypes = map(getattr, (*args, *kwargs.values()), _DTYPE, _NONE)
    key = (self, pick(args), tuple(map(kwargs.get, names)) if names else (), *dtypes)
    choice = _choices.get(key)
    if choice is None or (
        choice.tritons_key is not None and _tritons_config(self, choice.tritons_key) is not choice.config
    ):
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        if choice is not None or (choice := _choose(self, named, args, kwargs)) is None:
            return _leave_to_triton(self, key, named, args, kwargs)
        return _first_run(self, _choices.setdefault(key, choice), named, args, kwargs)
    self.best_config = config = choice.config
    if config.pre_hook is not None:
        config.pre_hook(dict(zip(self.arg_names, args, strict=False), **kwargs) | choice.kwargs)
    return self.fn.run(*args, **kwargs, **choice.kwargs)


def _key_places(autotuner: Autotuner, count: int) -> KeyPlaces:
    in_order = autotuner.arg_names[:count]
    places = [in_order.index(name) for name in autotuner.keys if name in in_order]
    found = operator.itemgetter(slice(0), *places), tuple(name for name in autotuner.keys if name not in in_order)
    return _places.setdefault((autotuner, count), found)


def _first_run(autotuner: Autotuner, choice: Choice, named: Kwargs, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    autotuner.best_config = choice.config
    if choice.config.pre_hook is not None:
        choice.config.pre_hook(named | choice.kwargs)
    if choice.transformed:
        _replace_binary(autotuner.fn.run(*args, **kwargs | choice.kwargs | {"warmup": True}), choice.transformed)
    return autotuner.fn.run(*args, **kwargs, **choice.kwargs)


def _leave_to_triton(autotuner: Autotuner, key: Any, named: Kwargs, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    """Its choice is kept, so that later calls do not pay for both its key and ours."""
    result, its_key = _tritons_run(autotuner, *args, **kwargs), _tritons_key(autotuner, named)
    _choices[key] = Choice(_tritons_config(autotuner, its_key) or _NO_CONFIG, tritons_key=its_key)
    return result


def _tritons_key(autotuner: Autotuner, named: Kwargs) -> tuple[Any, ...]:
    passed = {name: value for name, value in named.items() if name in autotuner.arg_names}
    dtypes = [str(value.dtype) for value in passed.values() if hasattr(value, "dtype")]
    return (*(passed[name] for name in autotuner.keys if name in passed), *dtypes)


def _tritons_config(autotuner: Autotuner, key: tuple[Any, ...]) -> triton.Config | None:
    """What Triton would run now. A script may have cleared its cache, or replaced its configs."""
    return autotuner.cache.get(key) if len(autotuner.configs) > 1 else autotuner.configs[0]


def _choose(autotuner: Autotuner, named: Kwargs, args: tuple[Any, ...], kwargs: Kwargs) -> Choice | None:
    shape = shape_of(autotuner, named)
    answers = (_choosers[rank](autotuner, shape, args, kwargs) for rank in sorted(_choosers))
    with _choosing:
        if (choice := next(filter(None, answers), None)) is None:
            return None
    key = _tritons_key(autotuner, named)
    # Triton resets `reset_to_zero` after it has tuned, and a script may count on that.
    if key not in autotuner.cache and (autotuner.configs[1:] or hasattr(autotuner, "params")):
        autotuner.pre_hook(named | choice.kwargs, reset_only=True)
    autotuner.cache[key] = choice.config
    return choice


def _replace_binary(compiled: Any, files: Mapping[str, bytes]) -> None:
    """Only if the transforms were applied to this very PTX: other arguments may give another specialisation."""
    if ptx_key(compiled.asm["ptx"].encode()) == json.loads(files["triton.json"])["ptx_key"]:
        compiled.kernel = compiled.asm["cubin"] = cubin = Transformed(files["kernel.cubin"])
        cubin.ptx, compiled.asm["ptx"] = files["kernel.ptx"], files["kernel.ptx"].decode()
        compiled.module = compiled.function = compiled._run = None  # Triton may have loaded its own already


def device_name() -> str:
    """Of the device on which Triton would launch now, as the store has it."""
    active = triton.runtime.driver.active
    if name := getattr(active, "emulated_device", None):
        return str(name)
    from farm.targets.cuda.libcuda import driver

    is_nvidia = active.get_current_target().backend == "cuda"
    return driver().device_name(active.get_current_device()) if is_nvidia else "a GPU that is not NVIDIA's"
