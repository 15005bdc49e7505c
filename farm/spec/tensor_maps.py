"""A spec's tensor maps, from their expressions to the numbers of one shape and config."""

import math
from collections.abc import Collection, Iterator, Mapping

from farm.records.candidate import Config
from farm.records.errors import FarmError
from farm.records.kernel import DTYPE_BYTES, TensorMap
from farm.spec.formulas import Formula
from farm.spec.schema import ArgSpec, TensorMapSpec, suggestion
from ptxopt.tensor_maps import DATA_TYPES, ELEMENT_BYTES, GRANULE, MOST_BOX, SWIZZLE_BYTES, Tiling


class TensorMapFormulas:
    """One `tensor_map`. A spec writes the outermost dimension first and counts in elements; the driver does neither."""

    def __init__(self, name: str, written: TensorMapSpec, args: Mapping[str, ArgSpec], params: Collection[str]) -> None:
        self._key, self._written = f"args.{name}.tensor_map", written
        arrays = {its: arg for its, arg in args.items() if arg.shape is not None and not arg.symbol}
        if (array := arrays.get(written.of)) is None:
            raise FarmError(f"{self._key}.of: {written.of!r} is not an array; {suggestion(written.of, arrays)}")
        if (dtype := written.dtype or array.dtype or "") not in DATA_TYPES:
            raise FarmError(f"{self._key}.dtype: a tensor map cannot hold {dtype}; {suggestion(dtype, DATA_TYPES)}")
        self._data_type, self._array_element = DATA_TYPES[dtype], DTYPE_BYTES[array.dtype or ""]
        self._element, shape = ELEMENT_BYTES[self._data_type], written.shape or array.shape or []
        texts = {"shape": shape, "strides": written.strides, "box": written.box, "steps": written.steps}
        for part, its in texts.items():
            if its is not None and len(its) != len(shape):
                raise FarmError(f"{self._key}.{part}: it has {len(its)} entries, but the shape has {len(shape)}")
        texts |= {"offset": [written.offset], "swizzle": [written.swizzle], "of": array.shape}
        self._parts = {
            part: [Formula(f"{self._key}.{part}", each) for each in its or ()] for part, its in texts.items()
        }
        self.formulas = [formula for formulas in self._parts.values() for formula in formulas]
        self.modes = [*self._parts["swizzle"], *self._parts["steps"]]
        used = {name for part in ("box", "swizzle") for each in self._parts[part] for name in each.expression.names}
        self._is_box_tuned = not used.isdisjoint(params)

    def constraints(self) -> Iterator[str]:
        """That a config must meet for the driver to take its box."""
        sides = [f"({each.expression.text})" for each in self._parts["box"]]
        row, swizzle = f"{sides[-1]} * {self._element}", f"({self._written.swizzle})"
        if self._is_box_tuned:
            yield from (f"{side} <= {MOST_BOX}" for side in sides)
            yield from (f"{row} % {GRANULE} == 0", f"({swizzle} == 0 or {row} <= {swizzle})")

    def numbers(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each one's path in the result of `at`, its expression, and what must hold for the driver to take it."""
        texts = {part: [f"({each.expression.text})" for each in its][::-1] for part, its in self._parts.items()}
        sizes, offset = texts["shape"], f"{texts['offset'][0]} * {self._element}"
        steps = texts["strides"] or [" * ".join(sizes[:at]) or "1" for at in range(len(sizes))]
        reach = " + ".join(f"({size} - 1) * {step}" for size, step in zip(sizes, steps, strict=True))
        room = f"{' * '.join(texts['of'])} * {self._array_element}"
        yield "offset", offset, [f"{offset} % {GRANULE} == 0", f"{offset} + ({reach} + 1) * {self._element} <= {room}"]
        yield from ((f"sizes/{at}", size, [f"{size} >= 1"]) for at, size in enumerate(sizes))
        yield from ((f"box/{at}", side, [f"1 <= {side} <= {MOST_BOX}"]) for at, side in enumerate(texts["box"]))
        for at, stride in enumerate(f"{step} * {self._element}" for step in steps[1:]):
            yield f"strides/{at}", stride, [f"{stride} % {GRANULE} == 0"]

    def at(self, names: Config) -> TensorMap:
        """It lets a box pass that `constraints` keeps out of the space, since the default may still be such a one."""

        def numbers(part: str, least: int = 1) -> list[int]:
            return [formula.count(names, least) for formula in self._parts[part]][::-1]

        sizes, (offset,), (swizzle,) = numbers("shape"), numbers("offset", 0), numbers("swizzle", 0)
        inner, *strides = numbers("strides", 0) or [math.prod(sizes[:at]) for at in range(len(sizes))] or [1]
        if inner != 1:
            raise FarmError(f"{self._key}.strides: the last one is {inner}, and must be 1")
        if swizzle not in SWIZZLE_BYTES:
            raise FarmError(f"{self._key}.swizzle: {swizzle} is none of {', '.join(map(str, SWIZZLE_BYTES))}")
        made = TensorMap(
            self._written.of,
            offset * self._element,
            self._data_type,
            tuple(sizes),
            tuple(stride * self._element for stride in strides),
            tuple(numbers("box")),
            SWIZZLE_BYTES.index(swizzle),
            self._written.padding == "nan",
            tuple(numbers("steps")),
        )
        tiling, room = Tiling(made.offset, *made.layout), math.prod(numbers("of", 0)) * self._array_element
        for objection in tiling.objections():
            if not (self._is_box_tuned and "box" in objection):
                raise FarmError(f"{self._key}: {objection}")
        if (end := made.offset + tiling.reach) > room:
            raise FarmError(f"{self._key}: it ends at byte {end} of {made.name}, which has {room}")
        return made
