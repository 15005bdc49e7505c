"""Serves any shape of a range: finds the shape from a call's inputs, and walks the export's tree."""

import ast
import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from farm.records import decision_tree
from farm.records.candidate import Shape, assignments
from farm.records.decision_tree import Box, Sizes, box_text
from farm.records.export import Export
from farm.records.kernel import Arg, is_inexact
from farm.records.ranges import RangeTree, Sizing
from farm.runtime.dispatch import Dispatch
from farm.runtime.sizing import fitted, parsed, takes
from farm.search.expression import Expression, ExpressionError
from farm.targets.layouts import Layout
from farm.targets.loader import Loader

_MAY_TURN = (ast.Mod, ast.IfExp, ast.Compare, ast.BoolOp, ast.BitAnd, ast.BitOr, ast.BitXor)
Equation = tuple[Expression, Any]


def _solutions(formula: Expression, value: int, name: str, known: Sizes, among: range) -> range:
    """Of a formula that only rises or only falls."""
    sign = 1 if formula({**known, name: among[0]}) <= formula({**known, name: among[-1]}) else -1

    def height(size: int) -> Any:
        return sign * formula({**known, name: size})

    return among[
        bisect.bisect_left(among, sign * value, key=height) : bisect.bisect_right(among, sign * value, key=height)
    ]


def solved(equations: Sequence[Equation], box: Box, given: Shape) -> dict[str, Any]:
    """The variables that the equations settle. Raises ValueError for one that they put outside the box.

    A variable that is simply equal to a value is taken as it is, so the value may be a symbol of torch's.
    """
    known = {formula.text: value for formula, value in reversed(equations) if formula.text in box}
    known |= {name: given[name] for name in box if name in given}
    left = {name: range(low, high + 1) for name, (low, high) in box.items() if name not in known}
    for formula, value in [*equations] * len(left):
        unknown = formula.names - known.keys()
        if len(unknown) == 1 and not any(isinstance(node, _MAY_TURN) for node in ast.walk(formula.tree)):
            (name,) = unknown
            if not (found := _solutions(formula, int(value), name, known, left[name])):
                raise ValueError(f"{formula.text} is {value} at no {name} of the range")
            left[name] = found
            known |= {name: found[0]} if len(found) == 1 else {}
    return known


class _Range:
    """One tree with its binaries."""

    def __init__(self, tree: RangeTree, exports: Sequence[Export]) -> None:
        self.tree, self.first = tree, exports[0]
        self._binaries = [(export, export.sizing or Sizing({})) for export in exports]
        # A scalar's formula may be a config's own, and then says nothing before the config is chosen.
        shared = set.intersection(*(set(sizing.formulas.items()) for _, sizing in self._binaries))
        self._formulas = {path: parsed(text) for path, text in shared}

    def __str__(self) -> str:
        return ",".join(filter(None, [box_text(self.tree.dynamic), assignments(self.tree.shape)]))

    def _equations(self, passed: Sequence[Arg], inputs: Sequence[Layout]) -> Iterator[Equation]:
        for arg, layout in zip(passed, inputs, strict=True):
            at = self.first.args.index(arg)
            if arg.shape is None:
                sides: dict[str, Any] = {} if is_inexact(arg.dtype) else {"value": layout.value}
            elif len(layout.shape) != len(arg.shape):
                raise ValueError(f"{arg.name} must have {len(arg.shape)} dimensions, not the shape {layout.shape}")
            else:
                sides = {f"shape/{axis}": size for axis, size in enumerate(layout.shape)}
            paths = ((f"args/{at}/{path}", value) for path, value in sides.items())
            yield from ((self._formulas[path], value) for path, value in paths if path in self._formulas)

    def sizes(self, passed: Sequence[Arg], inputs: Sequence[Layout], wanted: Shape) -> dict[str, Any]:
        other = {name: size for name, size in wanted.items() if name not in self.tree.dynamic}
        if not other.items() <= self.tree.shape.items():
            raise ValueError(f"it has no {assignments(other)}")
        try:
            found = solved(list(self._equations(passed, inputs)), self.tree.dynamic, wanted)
        except ExpressionError as error:
            raise ValueError(f"{error}; pass shape=") from None
        if missing := [name for name in self.tree.dynamic if name not in found]:
            raise ValueError(f"the inputs do not settle {missing[0]}; pass it in shape=")
        return {name: found[name] for name in self.tree.dynamic}

    def at(self, sizes: Sizes) -> Export:
        if not all(isinstance(each, int) for each in sizes.values()) or not decision_tree.holds(
            self.tree.dynamic, sizes
        ):
            raise ValueError(f"{assignments(sizes)} is outside the range")
        leaf = [self._binaries[number] for number in decision_tree.leaf_at(self.tree.root, sizes)]
        for export, sizing in leaf:
            if takes(sizing, sizes):
                return dataclasses.replace(fitted(export, sizing, sizes), shape={**export.shape, **sizes})
        raise ValueError(f"no binary serves {assignments(sizes)}: {_refusal([its for _, its in leaf], sizes)}")

    def output_shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        def size(at: int, axis: int, fixed: int) -> Any:
            formula = self._formulas.get(f"args/{at}/shape/{axis}")
            return fixed if formula is None else formula(sizes)

        outputs = ((at, arg.shape or ()) for at, arg in enumerate(self.first.args) if arg.is_output)
        return [tuple(size(at, axis, fixed) for axis, fixed in enumerate(shape)) for at, shape in outputs]


def _refusal(sizings: Sequence[Sizing], sizes: Sizes) -> str:
    broken = [
        next((f"it needs {text}" for text in each.requires if not takes(Sizing({}, [text]), sizes)), None)
        for each in sizings
    ]
    failed = "a binary that failed a check serves only the shapes at which it passed"
    return "; ".join(dict.fromkeys(each or failed for each in broken)) or "none passed its checks there"


class RangeDispatch(Dispatch):
    """The dispatch of a kernel with `dynamic` variables. Each tree offers one binary, and the device decides."""

    def __init__(self, ranked: Sequence[Export], loader: type[Loader]) -> None:
        super().__init__(ranked, loader)
        trees = {id(export.tree): export.tree for export in ranked if export.tree}
        self._ranges = [_Range(tree, [each for each in ranked if each.tree is tree]) for tree in trees.values()]

    def fitting(self, inputs: Sequence[Layout], wanted: Shape) -> Sequence[Export]:
        found, causes = [], []
        for each in self._ranges:
            try:
                export = each.at(each.sizes(self.loader.parameters(each.first, len(inputs)), inputs, wanted))
            except ValueError as error:
                causes.append(f"for {each}, {error}")
                continue
            # With one range, binding names the very input that does not fit.
            if not self._ranges[1:] or self._takes(export, inputs):
                found.append(export)
            else:
                causes.append(f"for {each}, the inputs have other shapes")
        name = self.exports[0].name
        if not found:
            raise ValueError(f"{name} cannot run on these inputs: {'; '.join(dict.fromkeys(causes))}")
        if any(export.shape != found[0].shape for export in found):
            shapes = "; ".join(dict.fromkeys(assignments(export.shape) for export in found))
            raise ValueError(f"the inputs of {name} fit several shapes; pass shape= one of {shapes}")
        return found

    def output_shapes(self, inputs: Sequence[Layout], wanted: Shape) -> list[tuple[int, ...]]:
        """It compares no size that is a plain variable, so one traced graph serves the whole range."""
        first = self._ranges[0]
        if any(each.tree.shape != first.tree.shape for each in self._ranges):
            plain = [each._replace(shape=tuple(map(int, each.shape))) for each in inputs]
            return super().output_shapes(plain, wanted)
        return first.output_shapes(first.sizes(self.loader.parameters(first.first, len(inputs)), inputs, wanted))
