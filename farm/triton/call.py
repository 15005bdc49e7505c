"""One call of an autotuned kernel: its data, and what each config makes of its arguments."""

import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from farm.records.candidate import Candidate, Config, Shape
from farm.records.errors import FarmError
from farm.records.kernel import Arg, Extent, Fill
from farm.runtime.autotuner import pruned_configs
from farm.targets.triton import portable
from farm.targets.triton.keys import as_value, flat, launch_key, source_key
from farm.targets.triton.scope import jit_function
from farm.triton.accesses import accesses_of
from farm.triton.hooks import fills_of
from farm.triton.tensors import Storage, address_of, copied_storages, layout_of, mapped, tensors_in, view_of
from farm.workers.arrays import Array, as_bytes
from farm.workers.user_code import taken_by


class Invocation(NamedTuple):
    """What reaches the `@triton.jit` function under one config."""

    arguments: bytes  # pickled, with a `Pointer` for each tensor
    grid: Extent
    fills: tuple[Fill, ...]


class Call:
    """Making one copies nothing yet. The caller's tensors are only ever read."""

    def __init__(self, autotuner: Any, shape: Shape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.autotuner, self.shape, self._args, self._kwargs = autotuner, shape, args, kwargs
        self.function, self.source_key = jit_function(autotuner), source_key(autotuner)
        # A kernel may have another grid at each place that calls it, and the winners of all belong in one export.
        self.revision = f".g{launch_key(autotuner, kwargs.get('grid'))[:6]}"
        named = dict(zip(autotuner.arg_names, args, strict=False)) | kwargs
        self.named = {name: named[name] for name in autotuner.arg_names if name in named}
        self.accesses = accesses_of(self.function, {name for name, each in self.named.items() if tensors_in(each)})
        listed = [] if hasattr(autotuner, "params") else pruned_configs(autotuner, args, kwargs)
        self.parameters = dict.fromkeys(name for each in listed for name in flat(each))
        self.listed: dict[tuple[Any, ...], Any] = {}  # Triton's configs, by their values
        self.unfit: set[Candidate] = set()  # configs that are known not to compile or to fit
        for each in listed:
            self.listed.setdefault(tuple((dict.fromkeys(self.parameters, "None") | flat(each)).values()), each)

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be checked on copies of its tensors."""
        if self.accesses.follows_pointers:
            return "it follows addresses that it loads, and those would not point into copies of its tensors"
        if not any(each.numel() for name in self.accesses.written for each in tensors_in(self.named[name])):
            return "it writes to none of its tensors, so there would be nothing to check"
        return None

    @property
    def outline(self) -> list[Any]:
        """What may differ between calls with one key, and decide which configs are right or fit."""
        constexprs = {each.name for each in self.function.params if each.is_constexpr}
        arguments = (
            as_value(each) if name in constexprs else [(*its.shape, *its.stride()) for its in tensors_in(each)]
            for name, each in self.named.items()
        )
        return [*arguments, None if callable(grid := self._kwargs.get("grid")) else list(map(int, grid or ()))]

    @functools.cached_property
    def storages(self) -> dict[int, Storage]:
        storages = copied_storages(self.named)
        reset = () if self.autotuner.user_defined_pre_hook else self.autotuner.reset_to_zero
        for tensor in (each for name in reset for each in tensors_in(self.named.get(name)) if each.numel()):
            view_of(storages[address_of(tensor)].content, *layout_of(tensor)).zero_()
        return storages

    def args(self) -> tuple[Arg, ...]:
        """One for each storage."""
        return tuple(map(self._arg, self.storages.values()))

    def _arg(self, storage: Storage) -> Arg:
        names = {name.partition("[")[0] for name, _ in storage.views}
        is_written, is_read = bool(names & self.accesses.written), bool(names & self.accesses.read)
        # A kernel may count on the zeros that it adds to, so those are not varied.
        if is_written and is_read and not storage.content.any():
            return Arg(storage.name, storage.dtype, "inout", storage.values.shape, fill=0)
        role = "in" if not is_written else "inout" if is_read else "out"
        return Arg(storage.name, storage.dtype, role, storage.values.shape, is_supplied=True)  # type: ignore[arg-type]

    def config_of(self, config: Config) -> Any:
        """Triton's."""
        return (
            self.listed[tuple(config[name] for name in self.parameters)]
            if self.listed
            else self.autotuner.config_of(config)
        )

    def invocation(self, flat_config: Config) -> Invocation:
        """Runs the hooks, the heuristics and the grid's function. Raises `FarmError` for what they raise."""
        args, kwargs, grid, fills = self._resolved(flat_config)
        if 0 in grid:
            raise FarmError(f"its grid is {grid}, which is empty")
        names = self._names

        def pointer(tensor: Any) -> portable.Pointer:
            if (address := address_of(tensor)) and address not in names:
                raise FarmError("a heuristic gives it a tensor that is no argument of the call")
            offset = tensor.data_ptr() - address if tensor.data_ptr() else 0
            return portable.Pointer(names.get(address, ""), offset, str(tensor.dtype))

        given = {name: mapped(each, pointer) for name, each in kwargs.items() if name not in ("grid", "warmup")}
        return Invocation(portable.dumps(([mapped(each, pointer) for each in args], given)), grid, fills)

    def warmed_up(self, flat_config: Config) -> Any:
        """Compiled in this process, and not launched."""
        args, kwargs, _, _ = self._resolved(flat_config)
        return self.function.run(*args, **kwargs | {"warmup": True})

    @property
    def _names(self) -> dict[int, str]:
        return {address: storage.name for address, storage in self.storages.items()}

    def _resolved(self, flat_config: Config) -> tuple[Any, dict[str, Any], Extent, tuple[Fill, ...]]:
        config, caught = self.config_of(flat_config), list[Any]()
        args = [mapped(each, lambda tensor: tensor) for each in self._args]
        kwargs = {name: mapped(each, lambda tensor: tensor) for name, each in self._kwargs.items()}
        layers = _ending_in(lambda *its, **named: caught.append((its, named)), self.autotuner.fn, self.function)
        try:
            named = dict(zip(self.autotuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs()
            fills = fills_of(self.autotuner, config, named, self._names)
            layers.run(*args, **kwargs, **config.all_kwargs())
            ((args, kwargs),) = caught
            return args, kwargs, self._grid(args, kwargs), fills
        except FarmError:
            raise
        except Exception as error:
            raise FarmError(f"its hooks, heuristics or grid raise {type(error).__name__}: {error}") from None

    def _grid(self, args: Any, kwargs: Mapping[str, Any]) -> Extent:
        if callable(grid := kwargs["grid"]):
            own = {name: kwargs[name] for name in self.function.arg_names if name in kwargs}
            (bound := self.function.signature.bind(*args, **own)).apply_defaults()
            grid = grid(dict(bound.arguments))
        x, y, z = (*map(int, grid), 1, 1)[:3]
        return x, y, z

    def reference(self, function: Callable[..., Any]) -> Callable[..., dict[str, Array]]:
        """The user's, which takes the kernel's arguments, as one that takes the storages."""
        storages = self.storages

        def described(tensor: Any) -> _View:
            base = tensors_in(tensor)[0]
            return _View(storages[address_of(base)].name if base.numel() else "", layout_of(base))

        arguments = {name: mapped(each, described) for name, each in self.named.items()}
        arguments = {
            name: each.base if isinstance(getattr(each, "base", None), _View) else each
            for name, each in arguments.items()
        }
        plain = {name: each for name, each in arguments.items() if not callable(each)}
        written = [name for name, each in plain.items() if name in self.accesses.written and isinstance(each, _View)]
        return functools.partial(
            _on_storages, function, plain, written, [arg.name for arg in self.args() if arg.is_output]
        )

    def dumps(self) -> bytes:
        """With the copies of the storages in the place of the originals."""
        storages = self.storages

        class Pickler(portable.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if not isinstance(value, torch.Tensor):
                    return super().reducer_override(value)
                own = storages.get(address_of(value)) or next(iter(copied_storages({"": value}).values()), None)
                return view_of, (own.content if own else np.zeros(0, np.uint8), *layout_of(value))

        return portable.dumps(self, Pickler)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, storages={each.content.ctypes.data: each for each in state["storages"].values()})


def _ending_in(run: Callable[..., Any], layer: Any, function: Any) -> Any:
    """A copy of the heuristics around a function, which call `run` in its place. Other threads may be launching it."""
    if layer is function:
        return types.SimpleNamespace(run=run)
    (layer := copy.copy(layer)).fn = _ending_in(run, layer.fn, function)
    return layer


class _View:
    def __init__(self, storage: str, layout: tuple[Any, ...]) -> None:
        self.storage, self.layout = storage, layout

    def data_ptr(self) -> None:
        """Lets `mapped` find it."""


def _on_storages(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    written: list[str],
    outputs: list[str],
    /,
    **storages: Array,
) -> dict[str, Array]:
    def tensor(view: _View) -> torch.Tensor:
        return view_of(as_bytes(storages[view.storage]) if view.storage else np.zeros(0, np.uint8), *view.layout)

    given = {name: mapped(each, tensor) for name, each in arguments.items()}
    returned = function(**taken_by(function, given))
    if not isinstance(returned, Mapping | None):
        if len(written) != 1:
            raise FarmError(
                f"reference: it must return a dict with some of {written}, not one {type(returned).__name__}"
            )
        returned = {written[0]: returned}
    if stray := [name for name in returned or () if name not in written]:
        raise FarmError(f"reference: it returns {stray[0]!r}, but the kernel writes only {', '.join(written)}")
    # Each is copied first, since it may be a view of another output.
    for name, values in [(name, torch.as_tensor(each).clone()) for name, each in (returned or {}).items()]:
        given[name].copy_(values.reshape(given[name].shape))
    return {name: storages[name] for name in outputs}
