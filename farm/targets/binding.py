"""Matches what a caller passes to an exported kernel's args. A kernel trusts its pointers, so this is strict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from farm.records.export import Export
from farm.records.kernel import DTYPE_BYTES, Arg, is_inexact
from farm.targets.layouts import Layout
from farm.workers.arrays import ML_DTYPES, as_array


class Given(NamedTuple):
    """A value of a call. The inputs have the first slots, and what `out` holds the next ones."""

    slot: int
    layout: Layout


@dataclass(frozen=True)
class Call:
    """The layouts of a call, checked against a winner's args. Both mappings go by an arg's name."""

    export: Export
    inputs: Mapping[str, Given]
    outs: Mapping[str, Given]
    slots: int

    @property
    def arrays(self) -> list[tuple[str, Given]]:
        """Each with its name for a message."""
        outs = [(f"{name} in out=", given) for name, given in self.outs.items()]
        return [(name, given) for name, given in (*self.inputs.items(), *outs) if given.layout.is_array]

    @property
    def tensor(self) -> Given | None:
        """The first torch tensor. With one, the outputs are tensors."""
        return next((given for _, given in self.arrays if given.layout.kind == "torch"), None)


def shape_of(value: Any) -> tuple[int, ...]:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    interface = getattr(value, "__cuda_array_interface__", None)
    return tuple(interface["shape"]) if interface else np.shape(value)


def parameters(export: Export, count: int) -> list[Arg]:
    """The args that so many inputs stand for. The scalars may be left out, all together."""
    inputs = [arg for arg in export.args if arg.is_input]
    arrays = [arg for arg in inputs if arg.shape is not None]
    if count not in (len(arrays), len(inputs)):
        names = ", ".join(arg.name for arg in arrays)
        raise TypeError(f"{export.name} takes {len(arrays)} arrays ({names}), but was given {count}")
    return arrays if count == len(arrays) else inputs


def needs_converting(arg: Arg, layout: Layout) -> bool:
    """Whether it is such as a list for an array, or a tensor for a scalar, whose layout does not say enough."""
    if arg.shape is not None:
        return not layout.is_array
    return layout.kind not in (("integer", "real", "complex") if is_inexact(arg.dtype) else ("integer",))


def converted(arg: Arg, value: Any) -> Any:
    array = as_array(value)
    if arg.shape is not None:
        return array
    if array.size != 1 or array.dtype.kind in "OSUMm":
        raise TypeError(f"{arg.name} must be a number, not a {type(value).__name__}")
    number = array.item()
    if not isinstance(number, int | float | complex):
        raise TypeError(f"{arg.name} must be a number, not {number!r}")
    if is_inexact(arg.dtype):
        return number
    if isinstance(number, complex) or number % 1:
        raise ValueError(f"{arg.name} must be an integer, not {number!r}")
    return int(number)


def require_layout(arg: Arg, dtype: str, shape: Sequence[int], name: str | None = None) -> None:
    # The array interface has no names for the dtypes that NumPy lacks.
    if dtype != arg.dtype and not (arg.dtype in ML_DTYPES and dtype == f"|V{DTYPE_BYTES[arg.dtype]}"):
        raise TypeError(f"{name or arg.name} must have the dtype {arg.dtype}, not {dtype}")
    if tuple(shape) != arg.shape:
        raise ValueError(f"{name or arg.name} must have the shape {arg.shape}, not {tuple(shape)}")


def _require_input(export: Export, arg: Arg, layout: Layout) -> None:
    if arg.shape is not None:
        require_layout(arg, layout.dtype, layout.shape)
    elif layout.kind == "complex" and "complex" not in arg.dtype:
        raise TypeError(f"{arg.name} must be a real number, not a complex one")
    # An integer is most likely a size, and another size would take the kernel out of its buffers.
    elif not is_inexact(arg.dtype) and layout.value != arg.value:
        raise ValueError(f"{export.name} was tuned for {arg.name} = {arg.value}, not {layout.value}")


def _require_out(arg: Arg, layout: Layout) -> None:
    name = f"{arg.name} in out="
    if not layout.is_array:
        raise TypeError(f"{name} must be an array or a tensor")
    require_layout(arg, layout.dtype, layout.shape, name)
    if not layout.is_dense:
        raise ValueError(f"{name} must be contiguous")
    if not layout.is_writable:
        raise ValueError(f"{name} must be writable")


def bind(export: Export, passed: Sequence[Arg], inputs: Sequence[Layout], outs: Sequence[Layout] | None) -> Call:
    """`passed` are the args that the inputs stand for."""
    outputs, given_inputs, given_outs = [arg for arg in export.args if arg.is_output], {}, {}
    for slot, (arg, layout) in enumerate(zip(passed, inputs, strict=True)):
        _require_input(export, arg, layout)
        given_inputs[arg.name] = Given(slot, layout)
    if outs is not None and len(outs) != len(outputs):
        names = ", ".join(arg.name for arg in outputs)
        raise TypeError(f"out= takes an array or None for each output of {export.name} ({names}), not {len(outs)}")
    for slot, (arg, layout) in enumerate(zip(outputs, outs or (), strict=False), len(inputs)):
        if layout.kind != "none":
            _require_out(arg, layout)
            given_outs[arg.name] = Given(slot, layout)
    return Call(export, given_inputs, given_outs, len(inputs) + len(outs or ()))


def returned(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
