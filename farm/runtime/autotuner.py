"""Lets the farm choose the configs of `triton.autotune`, which has no hook for that, by wrapping `Autotuner.run`."""

import json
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
    kwargs: Kwargs = field(init=False)

    def __post_init__(self) -> None:
        self.kwargs = self.config.all_kwargs()


Chooser = Callable[[Autotuner, Shape, tuple[Any, ...], Kwargs], Choice | None]

_choosers: dict[int, Chooser] = {}
_choices: dict[Any, Choice | None] = {}  # by the autotuner and a call's key; None leaves the call to Triton
_tritons_run = Autotuner.run


def add_chooser(chooser: Chooser, rank: int) -> None:
    """Each new key of a kernel is put to the choosers, the lowest rank first, until one has a config for it."""
    _choosers[rank] = chooser
    _choices.clear()
    Autotuner.run = _run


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
    named = dict(zip(self.arg_names, args, strict=False), **kwargs)
    key = (self, *map(named.get, self.keys), *[getattr(each, "dtype", None) for each in named.values()])
    try:
        choice, is_new = _choices[key], False
    except KeyError:
        choice, is_new = _choices.setdefault(key, _choose(self, named, args, kwargs)), True
    if choice is None:
        return _tritons_run(self, *args, **kwargs)
    self.best_config = config = choice.config
    if config.pre_hook is not None:
        config.pre_hook(named | choice.kwargs)
    if is_new and choice.transformed:
        _replace_binary(self.fn.run(*args, **kwargs | choice.kwargs | {"warmup": True}), choice.transformed)
    return self.fn.run(*args, **kwargs, **choice.kwargs)


def _choose(autotuner: Autotuner, named: Kwargs, args: tuple[Any, ...], kwargs: Kwargs) -> Choice | None:
    shape = shape_of(autotuner, named)
    answers = (_choosers[rank](autotuner, shape, args, kwargs) for rank in sorted(_choosers))
    if (choice := next(filter(None, answers), None)) is None:
        return None
    passed = {name: value for name, value in named.items() if name in autotuner.arg_names}
    dtypes = [str(value.dtype) for value in passed.values() if hasattr(value, "dtype")]
    key = (*(passed[name] for name in autotuner.keys if name in passed), *dtypes)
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
