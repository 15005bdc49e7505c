"""Turns a T1 document into a spec, with a note for all that does not carry over."""

import ast
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from farm.files import overwriting
from farm.formats.t1.values import parsed, values_of
from farm.formats.tables import kinds
from farm.formats.tables.entries import as_number
from farm.formats.tables.kernel_tuner import shape_of
from farm.formats.tables.reading import read_text
from farm.records.atomic import replace_files
from farm.records.errors import FarmError
from farm.records.table import typed
from farm.search.expression import Expression, ExpressionError
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.spec.schema import listed

_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_ROLES = {"ReadOnly": "in", "WriteOnly": "out", "ReadWrite": "inout"}
# The keys that are carried over, or that say nothing about what is tuned.
_KNOWN = {
    "": "General ConfigurationSpace KernelSpecification",
    "KernelSpecification.": "Language KernelName KernelFile CompilerOptions GlobalSize GlobalSizeType LocalSize "
    "SharedMemory Arguments ProblemSize GridDivX GridDivY GridDivZ BenchmarkName",
}


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and not value.strip())


def _without_empties(value: Any) -> Any:
    """KTT's own examples have `"CompilerOptions": [""]`. Among `Values` an empty string may be meant."""
    if isinstance(value, list):
        return [_without_empties(each) for each in value if not _is_empty(each)]
    if not isinstance(value, dict):
        return value
    return {
        key: each if key in ("Values", "Default") else _without_empties(each)
        for key, each in value.items()
        if each is not None and (key in ("Values", "Default") or isinstance(each, dict | list) or not _is_empty(each))
    }


class _Sizes(ast.NodeTransformer):
    """Writes `ProblemSize[0]` as a shape variable, and `max(PARAMETER)` as its number."""

    def __init__(self, params: Mapping[str, list[Any]], fixed: bool) -> None:
        self._params, self._fixed = params, fixed
        self.varying: set[str] = set()

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        axes = {f"ProblemSize[{index}]": f"problem_size_{axis}" for index, axis in enumerate("xyz")}
        return ast.Name(axes[text]) if (text := ast.unparse(node)) in axes else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name(id="max" | "min" as pick), args=[ast.Name(id=name)]) if name in self._params:
                return self._number(name, max if pick == "max" else min)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id == "ProblemSize":
            return ast.Name("problem_size_x")
        return self._number(node.id, max) if self._fixed and node.id in self._params else node

    def _number(self, name: str, pick: Any) -> ast.AST:
        self.varying |= {name} if len(self._params[name]) > 1 else set()
        return ast.Constant(pick(self._params[name]))


class _Conversion:
    def __init__(self, document: Mapping[str, Any]) -> None:
        self._document, self._kernel = document, document["KernelSpecification"]
        self.notes: list[str] = []
        space = document["ConfigurationSpace"]
        self._params = {each["Name"]: self._values(each) for each in space["TuningParameters"]}
        self._shape = shape_of(self._kernel.get("ProblemSize"))
        if len(self._shape) < len(sizes := listed(self._kernel.get("ProblemSize") or [])):
            raise ExpressionError(f"the ProblemSize {sizes} is not from one to three whole numbers")
        self._constraints = [text for each in space.get("Conditions") or () if (text := self._condition(each))]

    def spec(self, source: str) -> dict[str, Any]:
        kernel = self._kernel
        for prefix, table in (("", self._document), ("KernelSpecification.", kernel)):
            if left := [prefix + key for key, value in table.items() if value and key not in _KNOWN[prefix].split()]:
                self.notes.append(f"not carried over: {', '.join(left)}")
        self.notes.append("there is no `reference`, so the default config's output stands for the right one")
        launch: dict[str, Any] = {"grid": self._grid(), "block": self._extent("LocalSize")}
        launch |= {"shared_bytes": self._formula(shared)} if (shared := kernel.get("SharedMemory")) else {}
        return {
            "name": kernel["KernelName"],  # as in Kernel Tuner's caches, which then count as its history
            "target": kernel["Language"].lower(),
            "source": source,
            "entry": kernel["KernelName"],
            "flags": [*listed(kernel.get("CompilerOptions") or []), "-Dkernel_tuner=1"],
            "shapes": [self._shape] * bool(self._shape),
            "constraints": self._constraints,
            "params": self._params,
            "args": [arg for at, each in enumerate(kernel.get("Arguments") or ()) for arg in self._args(each, at)],
            "launch": launch,
        }

    def _values(self, parameter: Mapping[str, Any]) -> list[Any]:
        name, written = parameter["Name"], parameter["Values"]
        try:
            given = [each for each in listed(written) if isinstance(each, str) or not _is_empty(each)]
            values = values_of(written if isinstance(written, str) else repr(given))
        except ExpressionError as error:
            raise ExpressionError(f"the Values of {name}: {error}") from None
        if parameter.get("Type", "string") != "string":
            values = [value for value in values if not _is_empty(value)]
        if parameter.get("Type") in ("int", "uint", "bool", "float"):
            values = list(map(typed, values))
        if not (values := list(dict.fromkeys(values))):
            raise ExpressionError(f"{name} has no Values")
        default = parameter.get("Default", values[0])
        default = default[0] if isinstance(default, list) and default else default
        if (default := next((value for value in values if str(value) == default), default)) not in values:
            self.notes.append(f"{name}: the Default {default} is not among its Values, so the first is the default")
        values.sort(key=lambda value: value != default)
        if parameter.get("Type") != "float" and all(isinstance(each, float) and each.is_integer() for each in values):
            return list(map(int, values))
        if any(isinstance(value, float) for value in values):
            # In C, 2 and 2.0 divide differently, so all values of a parameter have one type.
            has_text = any(isinstance(value, str) for value in values)
            return list(map(str if has_text else float, values))
        return values

    def _condition(self, condition: Mapping[str, Any]) -> str | None:
        if "Expression" not in condition and set(condition) <= {"Parameters"}:
            return None
        try:
            text = str(self._formula(condition["Expression"]))
            Expression(text).require_names([*self._params, *self._shape])
        except ExpressionError as error:
            self.notes.append(f"not carried over: the condition {error}")
            return None
        return text

    def _formula(self, written: Any, of_array: str | None = None) -> int | str:
        if isinstance(written, int) or (isinstance(written, float) and written.is_integer()):
            return int(written)
        sizes = _Sizes(self._params, fixed=of_array is not None)
        text = Expression(ast.unparse(sizes.visit(parsed(str(written))))).text
        if of_array and sizes.varying:
            self.notes.append(
                f"{of_array}: its Size depends on {', '.join(sorted(sizes.varying))}, and is now fixed "
                "at the largest value. "
                "If that changes what the kernel computes, move it from `params` to `shapes`"
            )
        return int(text) if text.isdecimal() else text

    def _extent(self, key: str) -> list[int | str]:
        return [self._formula(self._kernel[key].get(axis, 1)) for axis in "XYZ"]

    def _grid(self) -> list[int | str]:
        """As Kernel Tuner does it, from the problem's size where there is one."""
        blocks = self._extent("LocalSize")
        if not self._shape:
            counts_threads = self._kernel.get("GlobalSizeType", self._kernel["Language"]) == "OpenCL"
            pairs = zip(self._extent("GlobalSize"), blocks, strict=True)
            return [f"ceil_div({size}, {block})" if counts_threads else size for size, block in pairs]
        self.notes.append("GlobalSize is not used: the grid is the ProblemSize over GridDiv, or else over LocalSize")
        grid: list[int | str] = []
        for axis, block in zip("XYZ", blocks, strict=True):
            divisors = [str(self._formula(each)) for each in self._kernel.get(f"GridDiv{axis}") or [block]]
            product = " * ".join(each if re.fullmatch(r"\w+", each) else f"({each})" for each in divisors)
            size = f"problem_size_{axis.lower()}"
            grid.append(f"ceil_div({size}, {product})" if size in self._shape else 1)
        return grid

    def _args(self, argument: Mapping[str, Any], at: int) -> list[dict[str, Any]]:
        name, kind, fill = argument.get("Name") or f"arg{at}", argument["MemoryType"], argument.get("FillType")
        vector = re.fullmatch(r"(half|float|double)(\d+)", argument["Type"])
        dtype = vector[1] if vector else argument["Type"]
        arg: dict[str, Any] = {"name": name, "dtype": _DTYPES.get(dtype, dtype)}
        if kind == "Local" or dtype == "custom" or (vector and kind == "Scalar"):
            self.notes.append(f"not carried over: the argument {name}, a {kind} of the type {argument['Type']}")
            return []
        value = as_number(typed(argument.get("FillValue", 0)))
        if kind == "Scalar":
            return [arg | {"value": value if isinstance(value, float) else self._formula(value)}]
        arg["shape"] = [self._formula(argument.get("Size", 1), name), *([int(vector[2])] if vector else [])]
        role = _ROLES.get(argument.get("AccessType", ""), "inout" if argument.get("Output") else "in")
        arg |= {"role": role} if role != "in" and kind != "Symbol" else {}
        if fill == "Constant":
            arg["fill"] = value
        elif fill not in (None, "Random"):
            self.notes.append(f"not carried over: the {fill} data of {name}, which is now random; give it a `file`")
        elif given := [key for key in ("RandomSeed", "FillValue") if argument.get(key) not in (None, 1)]:
            self.notes.append(f"not carried over: the {' and '.join(given)} of {name}, whose data is the farm's own")
        if kind == "Symbol":
            return [arg | {"symbol": True}]
        if argument.get("MemType") == "Constant":
            self.notes.append(f"{name} is both a symbol and an argument, {name}_passed; each has data of its own")
            return [arg | {"name": f"{name}_passed"}, arg | {"symbol": True}]
        return [arg]


def _source(path: Path, written: str) -> Path:
    places = [folder / written for folder in (path.parent, path.absolute().parent.parent, Path())]
    return next((place for place in places if os.path.isfile(place)), places[0])


def _document(path: Path) -> Any:
    text, _ = read_text(path)
    if not text.lstrip().startswith("{"):
        is_table = "time_ms" in text[:10_000]
        kind = kinds.of_text(text) or ("a table of results, which `farm import` reads" if is_table else None)
        raise FarmError(f"{path} is not a T1 file: it is {kind or 'no JSON object'}")
    document = json.loads(text)
    if "ConfigurationSpace" not in document and (kind := kinds.of_keys(document)):
        raise FarmError(f"{path} is not a T1 file: it is {kind}")
    return _without_empties(document)


def convert(path: Path, to: Path, source: Path | None, force: bool = False) -> list[str]:
    """Writes the spec, and returns the notes, which also head it."""
    try:
        document = _document(path)
        conversion = _Conversion(document)
        source = source or _source(path, document["KernelSpecification"]["KernelFile"])
        text = tomli_w.dumps(conversion.spec(os.path.relpath(source.resolve(), to.resolve().parent)))
    except json.JSONDecodeError as error:
        raise FarmError(f"{path} is not valid JSON: {error}") from None
    except KeyError as error:
        raise FarmError(f"{path} is not a whole T1 file: it lacks the key {error}") from None
    except ExpressionError as error:
        raise FarmError(f"{path}: {error}") from None
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise FarmError(f"{path} is not laid out as a T1 file is: {error}") from None
    name = text.partition("\n")[0].encode(errors="replace")
    overwriting.require_file(
        to,
        "a spec that `farm convert` wrote for this kernel",
        lambda old: overwriting.has_seal(old) and name in old.splitlines(),
        force,
    )

    def write(notes: list[str]) -> None:
        content = "".join(f"# {note}\n" for note in notes) + f"{text}\n# {overwriting.SEAL}\n"
        try:
            replace_files({to: overwriting.sealed(content.encode(errors="replace"))})
        except OSError as error:
            raise FarmError(f"cannot write {to}: {error.strerror}; choose another --to") from None

    write([])
    try:
        kernel = load_kernel(to)
        Problem(kernel, kernel.shapes(None)[0])
    except FarmError as error:
        conversion.notes.append(f"it cannot be tuned yet: {error}")
    write(notes := [note if note.isprintable() else " ".join(repr(note)[1:-1].split()) for note in conversion.notes])
    return notes
