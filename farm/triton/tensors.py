"""The tensors among a call's arguments, and copies of the storages that they are views of."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from farm.records.errors import FarmError
from farm.records.kernel import DTYPE_BYTES
from farm.workers.arrays import Array, Bytes, dtype_of


def _base(value: Any) -> Any:
    """The tensor under `triton.reinterpret`."""
    return value if isinstance(value, torch.Tensor) else value.base


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of an argument, with each tensor in it converted: itself, a descriptor's base, or those in a tuple."""
    if hasattr(value, "data_ptr"):
        return convert(value)
    if isinstance(value, tuple):
        items = [mapped(each, convert) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if hasattr(value, "block_shape") and hasattr(value, "base"):
        (descriptor := copy.copy(value)).base = convert(value.base)
        for key in ("shape", "strides", "block_shape"):  # a hook may change them, and torch.Size would need torch
            setattr(descriptor, key, list(getattr(value, key)))
        return descriptor
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    mapped(value, found.append)
    if strange := [each for each in found if not isinstance(getattr(each, "base", each), torch.Tensor)]:
        raise FarmError(f"an argument is a {type(strange[0]).__name__}, and the farm can copy only torch's tensors")
    return list(map(_base, found))


def address_of(tensor: Any) -> int:
    """Of its storage."""
    return int(_base(tensor).untyped_storage().data_ptr())


def view_of(content: Bytes, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    """`offset` counts elements."""
    storage = torch.from_numpy(content).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """For `view_of`."""
    return tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


@dataclass
class Storage:
    """A copy of one storage. `views` has the tensors in it by their arguments, of which the first names it."""

    content: Bytes
    views: list[tuple[str, tuple[Any, ...]]]

    @property
    def name(self) -> str:
        return self.views[0][0]

    @property
    def dtype(self) -> str:
        """Bytes, where its views disagree."""
        first, *others = {str(layout[0]).removeprefix("torch.") for _, layout in self.views}
        return first if not others and first in DTYPE_BYTES and self.content.size % DTYPE_BYTES[first] == 0 else "uint8"

    @property
    def values(self) -> Array:
        """In the shape of its first view if that is all of it, so that a message can name an element."""
        values = self.content.view(dtype_of(self.dtype))
        view = view_of(self.content, *self.views[0][1])
        return (
            values.reshape(view.shape) if view.is_contiguous() and view.numel() == values.size and view.ndim else values
        )


def copied_storages(named: Mapping[str, Any]) -> dict[int, Storage]:
    """By the address of the original. An empty tensor has none."""
    storages: dict[int, Storage] = {}
    for name, value in named.items():
        for at, tensor in enumerate(tensors := tensors_in(value)):
            if not (original := tensor.untyped_storage()).nbytes():
                continue
            if (address := original.data_ptr()) not in storages:
                whole = torch.empty(0, dtype=torch.uint8, device=original.device).set_(original)
                storages[address] = Storage(whole.to("cpu", copy=True).numpy(), [])
            storages[address].views.append((f"{name}[{at}]" if tensors[1:] else name, layout_of(tensor)))
    return storages
