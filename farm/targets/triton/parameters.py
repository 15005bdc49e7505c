"""The parameters of a kernel that Triton has compiled, with the values that one call gives them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

_DTYPES = {"i1": "bool", "u1": "bool", "bf16": "bfloat16", "f32": "float32"}
_PREFIXES = {"i": "int", "u": "uint", "fp": "float"}


class Parameter(NamedTuple):
    """`name` is the Python argument that it comes from."""

    name: str
    kind: Literal["pointer", "tensor_map"] | str  # or a scalar's dtype
    value: Any  # a tensor, an address or None; a descriptor with Triton's layout of it; or a number


def _dtype(kind: str) -> str:
    prefix = kind.rstrip("0123456789")
    return _DTYPES.get(kind) or _PREFIXES[prefix] + kind.removeprefix(prefix)


def _of_descriptor(name: str, descriptor: Any, layout: Any) -> Iterator[Parameter]:
    sizes = [Parameter(name, "int32", each) for each in descriptor.shape]
    strides = [Parameter(name, "int64", each) for each in descriptor.strides]
    if layout is not None:
        yield Parameter(name, "tensor_map", (descriptor, layout))
    else:  # before sm_90
        yield Parameter(name, "pointer", descriptor.base)
        yield from (each._replace(kind="int64") for each in (*sizes, *strides))
        yield Parameter(name, "bool", descriptor.padding == "nan")
        if hasattr(descriptor, "round_f32_to_tf32"):
            yield Parameter(name, "bool", descriptor.round_f32_to_tf32)
    yield from (*sizes, *strides)


def parameters_of(source: Any, metadata: Any, values: Sequence[Any]) -> list[Parameter]:
    """In order, but for the two scratch pointers that come last. `values` has one for each of the function's."""
    layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())

    def flattened(name: str, kind: Any, value: Any) -> Iterator[Parameter]:
        if isinstance(kind, tuple):
            for at, pair in enumerate(zip(kind, value, strict=True)):
                yield from flattened(f"{name}[{at}]", *pair)
        elif kind.startswith("tensordesc"):
            yield from _of_descriptor(name, value, next(layouts, None))
        elif kind != "constexpr":
            yield Parameter(name, "pointer" if kind.startswith("*") else _dtype(kind), value)

    pairs = zip(source.signature.items(), values, strict=True)
    return [each for (name, kind), value in pairs for each in flattened(name, kind, value)]
