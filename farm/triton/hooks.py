"""Runs an autotuner's hooks without letting them change the caller's tensors, and records what they would have done."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from farm.records.errors import FarmError
from farm.records.kernel import Fill
from farm.triton.tensors import address_of

_UPDATES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__", "__ixor__")


class Recording(torch.overrides.TorchFunctionMode):
    """Skips each update of a tensor in one of the storages, whose `names` go by their addresses."""

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self._names, self.fills = names, list[Fill]()
        self.others: list[str] = []  # the updates that are no fills

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_update = name in _UPDATES or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if is_update and args else kwargs.get("out")
        if not isinstance(target, torch.Tensor) or address_of(target) not in self._names:
            return function(*args, **kwargs)
        part = target[args[1]] if name == "__setitem__" else target
        value = args[-1] if args[1:] else kwargs.get("value", 0)
        is_fill = name in ("zero_", "fill_", "__setitem__") and isinstance(value, int | float)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
        if is_fill and address_of(part) == address_of(target) and extent == part.numel():
            element = torch.full((1,), value, dtype=part.dtype, device="cpu").view(torch.uint8).numpy().tobytes()
            self.fills.append(
                Fill(self._names[address_of(part)], int(part.storage_offset()) * len(element), extent, element.hex())
            )
        elif part.numel():
            self.others.append(f"{name} on {self._names[address_of(target)]}")
        return target


def fills_of(autotuner: Any, config: Any, named: dict[str, Any], names: Mapping[int, str]) -> tuple[Fill, ...]:
    """What the hooks set before a launch. They may also change the descriptors in `named`."""
    with Recording(names) as recording:
        if config.pre_hook:
            config.pre_hook(named)
        if recording.others:
            raise FarmError(
                f"its pre_hook calls {recording.others[0]}, and the farm can repeat only fills without gaps"
            )
        # The autotuner's own hooks are there to undo a trial, and every trial here has fresh data.
        if autotuner.user_defined_pre_hook:
            autotuner.pre_hook(named)
        fills = tuple(recording.fills)
        if autotuner.user_defined_post_hook:
            autotuner.post_hook(named, exception=None)
    return fills
