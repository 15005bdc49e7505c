"""A script's `arguments` and `cmem_args` as a spec's `args`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from farm.kernel_tuner.errors import ArgumentError
from farm.records.kernel import DTYPE_BYTES
from farm.workers.arrays import Array, as_array, as_bytes, is_tensor

_CONSTANT = re.compile(r"\b(const|__constant|constant)\b[^*&]*[*&\[]")


def host_array(value: Any) -> Array:
    """Of a NumPy, torch or CuPy value."""
    return as_array(value.get() if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get") else value)


def _leaves(value: Array, offset: int = 0) -> Iterator[tuple[int, Array]]:
    """Each number of a struct, with its offset."""
    if value.ndim:
        for index, element in enumerate(value.reshape(-1)):
            yield from _leaves(np.asarray(element), offset + index * value.itemsize)
    elif value.dtype.fields:
        for name, (_, start, *_) in value.dtype.fields.items():
            yield from _leaves(value[name], offset + start)
    else:
        yield offset, value


def _fields(value: Array, label: str) -> list[dict[str, Any]]:
    fields, end = list[Array](), 0
    for offset, leaf in sorted(_leaves(value), key=lambda each: each[0]):
        if offset % leaf.dtype.alignment or offset < end:
            raise ArgumentError(f"{label}: its fields do not lie as in a C struct; make the dtype with align=True")
        fields += [*[np.zeros((), np.uint8)] * (offset - end), leaf]
        end = offset + leaf.itemsize
    fields += [np.zeros((), np.uint8)] * (value.itemsize - end)
    return [{"name": f"field{index}", "data": each} for index, each in enumerate(fields)]


def _plain(array: Array) -> Array:
    """An array of structs as one of numbers: of its fields' dtype if they have the same, or else of bytes."""
    if not array.dtype.names:
        return array
    leaves = [leaf for _, leaf in _leaves(np.zeros((), array.dtype))]
    is_even = len({leaf.dtype for leaf in leaves}) == 1 and sum(leaf.nbytes for leaf in leaves) == array.itemsize
    return as_bytes(array).view(leaves[0].dtype if is_even else np.uint8)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array that the kernel gets a pointer to."""

    index: int  # among `arguments`
    name: str
    data: Array  # in the order of its memory, with a dtype that a spec knows
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool
    is_const: bool

    def as_given(self, data: Array) -> Array:
        """Contents like `data`, with the dtype and the shape of the script's array."""
        return as_bytes(data).view(self.dtype).reshape(self.shape, order="F" if self.is_fortran else "C")

    def as_data(self, given: Array) -> Array:
        """The reverse."""
        shaped = given.astype(self.dtype, copy=False).reshape(self.shape)
        return _plain(np.ascontiguousarray(shaped.T if self.is_fortran else shaped))

    @property
    def fill(self) -> float | None:
        """The value of all elements, if they have one."""
        first = self.data.reshape(-1)[0]
        if self.data.dtype.kind == "c":
            return None if self.data.any() else 0
        return first.item() if np.isfinite(first) and (self.data == first).all() else None


class ScriptArguments:
    """`declared` are the kernel's parameters, which give names and say what is const."""

    def __init__(self, arguments: Sequence[Any], symbols: Mapping[str, Any] | None, declared: Sequence[str]) -> None:
        if not isinstance(arguments, list | tuple):
            raise ArgumentError(f"arguments: it must be a list, not a {type(arguments).__name__}")
        self.count, self.buffers, self._args = len(arguments), list[Buffer](), list[dict[str, Any]]()
        declared = declared if len(declared) == self.count and "#" not in "".join(declared) else [""] * self.count
        words = [re.findall(r"[A-Za-z_]\w*", re.sub(r"\[.*|=.*", "", each), re.ASCII)[1:][-1:] for each in declared]
        taken = [*(word for each in words for word in each), *(symbols or ())]
        for index, (value, word) in enumerate(zip(arguments, words, strict=True)):
            name = word[0] if word and taken.count(word[0]) == 1 else f"argument_{index}"
            array = self._array(value, label := f"arguments[{index}]")
            if not isinstance(value, np.generic):
                is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
                data = _plain(np.ascontiguousarray(array.T if is_fortran else array))
                is_const = bool(_CONSTANT.search(declared[index]))
                if (
                    array.dtype.names
                    and array.ndim == 0
                    and declared[index]
                    and not re.search(r"[*&\[]", declared[index])
                ):
                    self._args.append({"name": name, "fields": _fields(array, label)})
                    continue
                self.buffers.append(Buffer(index, name, data, array.dtype, array.shape, is_fortran, is_const))
                self._args.append({"name": name, "data": data})
            elif array.dtype.names:
                self._args.append({"name": name, "fields": _fields(array, label)})
            else:
                self._args.append({"name": name, "data": array})
        for name, value in (symbols or {}).items():
            data = _plain(np.ascontiguousarray(self._array(value, f"cmem_args[{name!r}]")))
            self._args.append({"name": name, "data": data, "symbol": True})

    @staticmethod
    def _array(value: Any, label: str) -> Array:
        if not (
            isinstance(value, np.ndarray | np.generic) or is_tensor(value) or hasattr(value, "__cuda_array_interface__")
        ):
            raise ArgumentError(
                f"{label}: a {type(value).__name__} cannot be passed; give a NumPy array or scalar, or a torch tensor"
            )
        array = host_array(value)
        if not array.size or not (array.dtype.names or array.dtype.name in DTYPE_BYTES):
            raise ArgumentError(f"{label}: a kernel cannot take {array.size} elements of the dtype {array.dtype}")
        return array

    def for_spec(self, changes: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
        """`changes` has further keys for some args, by name."""
        return [{**arg, **changes.get(arg["name"], {})} for arg in self._args]

    def answers(self, answer: Any) -> list[Array | None] | None:
        if answer is None:
            return None
        if not isinstance(answer, list | tuple) or len(answer) != self.count:
            raise ArgumentError(f"answer: it must be a list of {self.count} entries, one for each of `arguments`")
        return [None if each is None else host_array(each) for each in answer]
