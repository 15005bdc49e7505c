"""Registers a loaded kernel as a custom operator of torch."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from farm.records.candidate import Shape
from farm.records.kernel import Arg, is_inexact
from farm.runtime.dispatch import Dispatch
from farm.targets import TARGETS
from farm.targets.binding import require_layout, returned
from farm.targets.layouts import Layout
from farm.targets.plan import torch_dtype

_NAME = re.compile(r"[A-Za-z_]\w*::[A-Za-z_]\w*", re.ASCII)


def _schema(arrays: Sequence[Arg], floats: Sequence[Arg], outputs: int) -> str:
    """An arg's name may be a word of the schema's language, or have a dot, so the arrays go by their numbers."""
    tensors = [f"Tensor input{number}" for number in range(len(arrays))]
    numbers = [f"{'Scalar' if 'complex' in arg.dtype else 'float'}? scalar{at}=None" for at, arg in enumerate(floats)]
    return f"({', '.join([*tensors, *numbers])}) -> {'Tensor' if outputs == 1 else f'({_tensors(outputs)})'}"


def _tensors(count: int) -> str:
    return ", ".join(["Tensor"] * count)


def register(name: str, kernel: Callable[..., Any], dispatch: Dispatch, wanted: Shape) -> Any:
    """The operator takes the arrays, and then any of the float scalars. It changes none of its inputs."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"an operator's name has the form namespace::name, unlike {name!r}")
    inputs = [arg for arg in dispatch.exports[0].args if arg.is_input]
    arrays = [arg for arg in inputs if arg.shape is not None]
    floats = [arg for arg in inputs if arg.shape is None and is_inexact(arg.dtype)]
    outputs = [arg for arg in dispatch.exports[0].args if arg.is_output]
    if not arrays:
        raise TypeError(f"{dispatch.exports[0].name} takes no array, from which torch would tell its device")
    updated = [arrays.index(arg) if arg.is_input else None for arg in outputs]
    shape, has_updates = wanted or None, any(at is not None for at in updated)

    def layouts(tensors: Sequence[Any]) -> list[Layout]:
        return [Layout("torch", str(each.dtype).removeprefix("torch."), tuple(each.shape)) for each in tensors]

    def with_scalars(tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        given = {arg.name: each for arg, each in zip([*arrays, *floats], [*tensors, *numbers], strict=False)}
        args = dispatch.fitting(layouts(tensors), wanted)[0].args
        return [arg.value if given.get(arg.name) is None else given[arg.name] for arg in args if arg.is_input]

    def run(*given: Any) -> Any:
        tensors = [_usable(each) for each in given[: len(arrays)]]
        out = [None if at is None else torch.empty_like(tensors[at]) for at in updated] if has_updates else None
        numbers = given[len(arrays) :]
        return kernel(*with_scalars(tensors, numbers) if numbers else tensors, out=out, shape=shape)

    def trace(*given: Any) -> Any:
        described = layouts(given[: len(arrays)])
        shapes = dispatch.output_shapes(described, wanted)
        for arg, layout in zip(arrays, described, strict=True):
            require_layout(arg, layout.dtype, arg.shape or ())
        made = (given[0].new_empty(its, dtype=torch_dtype(arg)) for arg, its in zip(outputs, shapes, strict=True))
        return returned(list(made))

    operator = torch.library.custom_op(name, run, mutates_args=(), schema=_schema(arrays, floats, len(outputs)))
    operator.register_fake(trace)
    return operator


def _usable(tensor: Any) -> Any:
    """The compiler chooses the strides and offsets of what it passes. A kernel on the CPU copies for itself."""
    if tensor.is_contiguous() and (tensor.is_cpu or not tensor.data_ptr() % TARGETS["cuda"].alignment):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
