"""A spec's `args`, from their expressions to the numbers of one shape and config."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

from farm.records.candidate import Config, Value
from farm.records.errors import FarmError
from farm.records.kernel import DTYPE_BYTES, Arg, Argument, Number, Struct, TensorMap, is_inexact
from farm.spec.formulas import Formula, fitted
from farm.spec.schema import ArgSpec, flattened
from farm.spec.tensor_maps import TensorMapFormulas
from ptxopt import tensor_maps

_POINTER_BYTES = 8


def _layout(arg: ArgSpec, name: str) -> Struct:
    """As a C compiler lays it out. Any other arg is like a struct of one field."""
    if arg.tensor_map:  # which CUDA 13 aligns to its size, and CUDA 12 to half of that
        return Struct(name, tensor_maps.BYTES, max(arg.align or tensor_maps.BYTES, TensorMap.align), ((0, name),))
    if arg.fields is None:
        size = _POINTER_BYTES if arg.null or arg.shape is not None else DTYPE_BYTES[arg.dtype or ""]
        is_pair = arg.value is not None and "complex" in (arg.dtype or "")
        return Struct(name, size, max(size // 2 if is_pair else size, arg.align or 1), ((0, name),))
    size, align, fields = 0, arg.align or 1, list[tuple[int, str]]()
    for part in (_layout(field, f"{name}.{field.name}") for field in arg.fields):
        start = size + -size % part.align
        fields += [(start + offset, its) for offset, its in part.fields]
        size, align = start + part.size, max(align, part.align)
    return Struct(name, size + -size % align, align, tuple(fields))


class Arguments:
    """The args with each struct's fields in its place, and what a launch may pass by name."""

    def __init__(self, args: Sequence[ArgSpec], params: Mapping[str, Sequence[Value]]) -> None:
        every = dict(flattened(args))
        self.specs = {name: arg for name, arg in every.items() if arg.fields is None and arg.tensor_map is None}
        self.maps = {
            name: TensorMapFormulas(name, arg.tensor_map, self.specs, params)
            for name, arg in every.items()
            if arg.tensor_map
        }
        self.passable: dict[str, str | Struct] = {
            name: _layout(arg, name) if arg.fields else name for name, arg in every.items() if not arg.symbol
        }
        # An array that a tensor map describes is passed as well only if a launch's `args` say so.
        mapped = {arg.tensor_map.of for arg in every.values() if arg.tensor_map}
        self.in_order = tuple(self.passable[arg.name] for arg in args if not arg.symbol and arg.name not in mapped)
        self._inexact_params = {name for name, values in params.items() if not all(isinstance(v, int) for v in values)}
        self._formulas = {
            (name, key): [Formula(f"args.{name}.{key}", str(text)) for text in texts]
            for name, arg in self.specs.items()
            for key, texts in (("shape", arg.shape), ("value", arg.value and [arg.value]), ("range", arg.range))
            if texts is not None
        }

    def formulas(self, of_config: bool) -> Iterator[Formula]:
        """Those that may use parameters, or those that may not."""
        for (name, key), formulas in self._formulas.items():
            yield from formulas if of_config == (key == "value" or self.specs[name].role == "scratch") else ()
        yield from (formula for each in self.maps.values() for formula in each.formulas if of_config)

    def passed(self, argument: str | Struct, names: Config) -> Argument:
        """With its tensor maps worked out for this config."""
        if isinstance(argument, str):
            return self.maps[argument].at(names) if argument in self.maps else argument
        fields = tuple((offset, name) for offset, name in argument.fields if name not in self.maps)
        maps = tuple((offset, self.maps[name].at(names)) for offset, name in argument.fields if name in self.maps)
        return dataclasses.replace(argument, fields=fields, maps=maps)

    def at(self, names: Config, supplied: Collection[str]) -> tuple[Arg, ...]:
        return tuple(self._arg(name, arg, names, name in supplied) for name, arg in self.specs.items())

    def _arg(self, name: str, arg: ArgSpec, names: Config, is_supplied: bool) -> Arg:
        if arg.null or arg.dtype is None:
            return Arg(name, "uint64", value=0, is_null=True)
        if arg.shape is None:
            (formula,) = self._formulas[name, "value"]
            value = fitted(formula.number(names), arg.dtype, formula.key)
            is_tuned = is_inexact(arg.dtype) and not self._inexact_params.isdisjoint(formula.expression.names)
            return Arg(name, arg.dtype, value=value, symbol=arg.symbol, is_tuned=is_tuned)
        # A config may need no scratch memory, but a buffer cannot be empty.
        shape = tuple(each.count(names, least=int(arg.role != "scratch")) for each in self._formulas[name, "shape"])
        return Arg(
            name,
            arg.dtype,
            arg.role,
            shape=(1,) if 0 in shape else shape,
            fill=None if arg.fill is None else fitted(arg.fill, arg.dtype, f"args.{name}.fill"),
            range=self._range(name, arg.range, arg.dtype, names) if arg.range else None,
            is_supplied=is_supplied,
            symbol=arg.symbol,
        )

    def _range(self, name: str, written: Sequence[Number | str], dtype: str, names: Config) -> tuple[Number, Number]:
        low, high = (
            fitted(formula.number(names) if isinstance(end, str) else end, dtype, formula.key)
            for formula, end in zip(self._formulas[name, "range"], written, strict=True)
        )
        if low > high:
            raise FarmError(f"args.{name}: range {[low, high]} is empty; write the low end first")
        return low, high
