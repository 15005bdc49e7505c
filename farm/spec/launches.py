"""A spec's launches, from their expressions to those of one config, and the constraints that a device puts on them."""

import re
from collections.abc import Collection, Iterator

from farm.records.candidate import Config
from farm.records.errors import FarmError
from farm.records.kernel import Extent, Geometry, Launch, Struct
from farm.spec.arguments import Arguments
from farm.spec.formulas import Formula
from farm.spec.schema import KernelSpec, LaunchSpec, suggestion
from farm.targets import TARGETS
from farm.workers.building.macros import macro_text

_C_NAME, _CPP_NAME = r"[\w$]+", r"(?!.*(//|/\*))[A-Za-z_$:][\w$:<>,()*/%+\-=!&|?. ]*"
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_FIRST_WITH_CLUSTERS, _MOST_IN_A_CLUSTER, _MOST_ALONG_Z = 90, 8, 64


def _substituted(entry: str, names: Config) -> str:
    """As by the preprocessor. `{NAME}` is replaced within a word too."""

    def value(match: re.Match[str]) -> str:
        if (name := match[1] or match[2]) not in names:
            return match[0]
        return _substituted(macro_text(names[name]), {key: each for key, each in names.items() if key != name})

    return re.sub(r"\{(\w+)\}|(\w+)", value, entry)


class LaunchFormulas:
    """One launch of a spec. `key` is what its errors call it."""

    def __init__(self, key: str, launch: LaunchSpec, spec: KernelSpec, arguments: Arguments, is_cpp: bool) -> None:
        self.entry, self._cooperative = launch.entry or spec.entry, launch.cooperative
        self._prefix, self._args = spec.macro_prefix, arguments
        self._pattern, self._is_cuda = _CPP_NAME if is_cpp else _C_NAME, TARGETS[spec.target].can("cluster")
        if self.entry and TARGETS[spec.target].can("launch") and not (launch.grid and launch.block):
            raise FarmError(f"{key}.{'block' if launch.grid else 'grid'}: this key is required; add it")
        if unknown := [name for name in launch.args or () if name not in arguments.passable]:
            hint = suggestion(unknown[0], arguments.passable)
            raise FarmError(f"{key}.args: {unknown[0]!r} is not an arg that can be passed; {hint}")
        self._arguments = (
            arguments.in_order if launch.args is None else tuple(map(arguments.passable.__getitem__, launch.args))
        )
        written = {"grid": launch.grid, "block": launch.block, "cluster": launch.cluster}
        written |= {"shared_bytes": [launch.shared_bytes], "when": [launch.when or "true"]}
        self._parts = {
            part: [Formula(f"{key}.{part}", text) for text in texts or ()] for part, texts in written.items()
        }
        self.formulas = [formula for formulas in self._parts.values() for formula in formulas]
        self.condition, self.block, self.cluster = self._parts["when"][0], self._parts["block"], self._parts["cluster"]

    def function(self, names: Config) -> str:
        prefixed = {self._prefix + name: value for name, value in names.items()}
        if not re.fullmatch(self._pattern, function := _substituted(self.entry, {**names, **prefixed}).strip()):
            raise FarmError(f"entry: {function!r} is not a function's name")
        return function

    def may_run(self, names: Config, deferred: Collection[str] = ()) -> bool:
        return not self.condition.expression.names.isdisjoint(deferred) or bool(self.condition.number(names))

    def numbers(self) -> Iterator[tuple[str, Formula, int, int | None]]:
        """Of its geometry: each one's path, its formula, and the least and the most that it may be."""
        for axis, formula in enumerate(self._parts["grid"]):
            yield f"grid/{axis}", formula, 1, _MOST_BLOCKS[axis if self._is_cuda else 0]
        yield from ((f"block/{axis}", formula, 1, None) for axis, formula in enumerate(self.block))
        yield "shared_bytes", self._parts["shared_bytes"][0], 0, None

    def tensor_maps(self) -> Iterator[tuple[str, str]]:
        """Each one's path among its arguments, and its name."""
        for at, each in enumerate(self._arguments):
            if isinstance(each, Struct):
                names = (name for _, name in each.fields if name in self._args.maps)
                yield from ((f"{at}/maps/{number}/1", name) for number, name in enumerate(names))
            elif each in self._args.maps:
                yield str(at), each

    def at(self, names: Config, limits: Config, deferred: Collection[str] = ()) -> Launch | None:
        """None if its condition does not hold. What depends on a `deferred` name is 1 for now."""
        known = {**names, **limits}
        if not self.may_run(known, deferred):
            return None

        def count(formula: Formula, least: int = 1) -> int:
            return formula.count(known, least) if formula.expression.names.isdisjoint(deferred) else 1

        def extent(part: str) -> Extent:
            x, y, z = [*map(count, self._parts[part]), 1, 1, 1][:3]
            return x, y, z

        shared_bytes = count(self._parts["shared_bytes"][0], least=0)
        cluster = extent("cluster") if extent("cluster") != (1, 1, 1) else None
        geometry = Geometry(extent("grid"), extent("block"), shared_bytes, cluster, self._cooperative)
        arguments = tuple(self._args.passed(each, names) for each in self._arguments)
        return Launch("", self.function(names), arguments, geometry if self._parts["grid"] else None)

    def constraints(self) -> Iterator[str]:
        """That a config must meet for the device to launch it."""
        texts = {part: [f"({each.expression.text})" for each in formulas] for part, formulas in self._parts.items()}
        if not texts["block"]:
            return
        needs = [
            f"{' * '.join(texts['block'])} <= device_max_threads",
            f"{texts['shared_bytes'][0]} <= device_shared_bytes",
        ]
        needs += [f"{depth} <= {_MOST_ALONG_Z}" for depth in texts["block"][2:] if self._is_cuda]
        passed = Launch("", "", self._arguments).names
        needs += [need for name, each in self._args.maps.items() if name in passed for need in each.constraints()]
        if size := " * ".join(texts["cluster"]):
            needs.append(f"{size} <= ({_MOST_IN_A_CLUSTER} if device_capability >= {_FIRST_WITH_CLUSTERS} else 1)")
            needs += [
                f"{blocks} % {each} == 0"
                for blocks, each in zip([*texts["grid"], "1", "1"], texts["cluster"], strict=False)
            ]
        yield from (need if texts["when"] == ["(true)"] else f"not {texts['when'][0]} or {need}" for need in needs)
