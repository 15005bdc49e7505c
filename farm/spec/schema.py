"""The keys of a spec and their types."""

import difflib
import keyword
import math
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainValidator,
    model_validator,
)

from farm.records.candidate import Value
from farm.records.kernel import DTYPE_BYTES, Number, Role, is_inexact
from farm.targets import TARGETS, names_with
from farm.workers.target import Capability

MAX_PARAMS = 256
MAX_VALUES = 100_000

_NUMPY_ALIASES = {
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "csingle": "complex64",
    "cdouble": "complex128",
    "byte": "int8",
    "short": "int16",
    "intc": "int32",
    "longlong": "int64",
    "intp": "int64",
    "bool_": "bool",
    "ubyte": "uint8",
    "ushort": "uint16",
    "uintc": "uint32",
    "ulonglong": "uint64",
    "uintp": "uint64",
}
# NumPy's `float` and `int` are twice the size of C's, and a wrong guess would garble every element.
_AMBIGUOUS = {"float": "float32 or float64", "int": "int32 or int64", "uint": "uint32 or uint64", "long": "int64"}
# For a target that has launches.
_HINTS = {
    "threads": "; a GPU's threads are in launch.block",
    "shared_bytes": "; declare an array of shared memory in the kernel instead",
}


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, 1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w{0,199}", name, re.ASCII):
        raise ValueError(f"{name!r} is not a name; use letters, digits and _")
    return name


def _variable(name: str) -> str:
    if keyword.iskeyword(name) or name in ("true", "false", "defined"):
        raise ValueError(f"{name!r} is a reserved word; choose another name")
    return _identifier(name)


def _one_line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError(f"{text!r} must be one line of printable text")
    return text


def _target(name: str) -> str:
    if name not in TARGETS:
        raise ValueError(f"{name!r} is not a target of this release; {suggestion(name, TARGETS)}")
    return name


def _dtype(name: str) -> str:
    if name in _AMBIGUOUS:
        raise ValueError(f"{name!r} has different sizes in C and NumPy; write {_AMBIGUOUS[name]}")
    if (name := _NUMPY_ALIASES.get(name, name)) not in DTYPE_BYTES:
        raise ValueError(f"{name!r} is not a dtype; {suggestion(name, DTYPE_BYTES)}")
    return name


def _value(value: Any) -> Value:
    if not isinstance(value, int | str):
        hint = f'; to pass it to the source, write "{value}"' if isinstance(value, float) else ""
        raise ValueError(f"{value!r} is not an integer, a boolean or a string{hint}")
    # It becomes a macro's text, and must end where its line does.
    if isinstance(value, str) and (not value.isprintable() or re.search(r"/\*|(\\|\?\?/)\s*$", value)):
        raise ValueError(f"{value!r} must be one line, with no /* in it and no backslash at its end")
    return value


def _distinct(values: list[Value]) -> list[Value]:
    if len({isinstance(value, bool) for value in values if value in (0, 1)}) > 1:
        raise ValueError("mixes true and false with 1 and 0, which are the same to the source")
    return list(dict.fromkeys(values))


def _number(value: Any) -> Number:
    if not isinstance(value, int | float) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"{value!r} is not a finite number")
    return int(value) if isinstance(value, bool) else value


def _formula(value: Any) -> str:
    """A number or an expression, as an expression's text."""
    return value if isinstance(value, str) else repr(_number(value))


Name = Annotated[str, AfterValidator(_identifier)]
Variable = Annotated[str, AfterValidator(_variable)]
Line = Annotated[str, AfterValidator(_one_line)]
Formula = Annotated[str, PlainValidator(_formula)]
Finite = Annotated[Number, PlainValidator(_number)]
Formulas = Annotated[list[Formula], BeforeValidator(listed)]
Values = Annotated[
    list[Annotated[Value, PlainValidator(_value)]],
    Field(min_length=1, max_length=MAX_VALUES),
    BeforeValidator(listed),
    AfterValidator(_distinct),
]
Seconds = Annotated[float, Field(gt=0, le=86400)]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Keys(BaseModel):
    """A table of a TOML file. Its keys may have any letter case, and an unknown one is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            raise ValueError(f"must be a table with keys such as {', '.join(list(cls.model_fields)[:3])}")
        lowered: dict[str, Any] = {}
        for key, value in table.items():
            name = key.lower().replace("-", "_")
            if name not in cls.model_fields:
                misplaced = name in SpecFile.model_fields and cls in (ArgSpec, LaunchSpec, MeasureSpec)
                hint = "move it above the first [table]" if misplaced else suggestion(key, cls.model_fields)
                raise ValueError(f"unknown key {key!r}; {hint}")
            if name in lowered:
                raise ValueError(f"the key {name!r} is given twice")
            lowered[name] = value
        return lowered


class ArgSpec(Keys):
    """One entry of a spec's `[[args]]`."""

    name: Name
    dtype: Annotated[str, BeforeValidator(lower), AfterValidator(_dtype)]
    shape: Annotated[Formulas, Field(max_length=32)] | None = None
    value: Formula | None = None
    role: Annotated[Role, BeforeValidator(lower)] = "in"
    fill: Finite | None = None
    range: Annotated[list[Finite], Field(min_length=2, max_length=2)] | None = None
    file: Line | None = None
    symbol: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        contents = [key for key in ("fill", "range", "file") if getattr(self, key) is not None]
        if (self.shape is None) == (self.value is None):
            raise ValueError("give either `shape`, for an array, or `value`, for a scalar")
        if self.value is not None and (contents or self.role != "in"):
            raise ValueError(f"a scalar takes no `{[*contents, 'role'][0]}`; for an array of one, give shape = [1]")
        if self.fill is not None and self.file is not None:
            raise ValueError("give only one of fill and file")
        if len(contents) > 1 and not (is_inexact(self.dtype) and (self.file or self.role == "in")):
            raise ValueError(f"give only one of {' and '.join(contents)}")
        if self.role == "out" and contents not in ([], ["fill"]):
            raise ValueError(f'an output takes no `{contents[0]}`; if the kernel reads it, its role is "inout"')
        if self.symbol and self.role != "in":
            raise ValueError('a `symbol` must have the role "in"')
        if self.range is not None and self.range[0] > self.range[1]:
            raise ValueError(f"range {self.range} is empty; write the low end first")
        return self


class LaunchSpec(Keys):
    """A spec's `[launch]` table."""

    grid: Annotated[Formulas, Field(min_length=1, max_length=3)]
    block: Annotated[Formulas, Field(min_length=1, max_length=3)]
    shared_bytes: Formula = "0"


class MeasureSpec(Keys):
    """A spec's `[measure]` table."""

    timeout_s: Seconds = 10.0
    build_timeout_s: Seconds | None = None
    threads: Annotated[int, Field(ge=1)] = 1
    cache: Annotated[Literal["warm", "cold"], BeforeValidator(lower)] = "warm"
    timer: Annotated[Literal["events", "graph", "cycles"], BeforeValidator(lower)] = "events"
    objective: Annotated[Literal["time", "energy"], BeforeValidator(lower)] = "time"
    rtol: Tolerance | None = None
    atol: Tolerance | None = None


class Spec(Keys):
    """A kernel's description: its arguments, its space and how it is measured. It names no source and no reference."""

    name: Annotated[Line, Field(max_length=200)]
    target: Annotated[str, BeforeValidator(lower), AfterValidator(_target)]
    entry: Line = ""
    flags: Annotated[list[Line], BeforeValidator(listed)] = []
    macro_prefix: Annotated[str, AfterValidator(lambda prefix: prefix and _identifier(prefix))] = ""
    flops: Formula | None = None
    bytes: Formula | None = None
    shapes: Annotated[list[dict[Variable, int]], BeforeValidator(listed)] = []
    constraints: Annotated[list[str], BeforeValidator(listed)] = []
    transforms: bool = True
    params: Annotated[dict[Variable, Values], Field(max_length=MAX_PARAMS)] = {}
    args: Annotated[list[ArgSpec], Field(min_length=1, max_length=256)] = []
    launch: LaunchSpec | None = None
    measure: MeasureSpec = Field(default_factory=MeasureSpec)

    @model_validator(mode="before")
    @classmethod
    def _no_key_among_params(cls, table: Any) -> Any:
        """In TOML, a key that is written below `[params]` is a parameter, whatever its name."""
        params = table.get("params") if isinstance(table, Mapping) else None
        for key in ("constraints", "shapes", "flags", "reference"):
            if isinstance(params, Mapping) and key in params:
                raise ValueError(f"params: `{key}` is not a parameter; move it above the first [table]")
        return table

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for shape in self.shapes:
            if shape.keys() != self.shapes[0].keys():
                raise ValueError(f"shapes: one has {', '.join(self.shapes[0])} and another {', '.join(shape)}")
        target, measure = TARGETS[self.target], self.measure
        needs: list[tuple[str, object, Capability]] = [
            ("launch", self.launch, "launch"),
            ("launch.shared_bytes", self.launch and self.launch.shared_bytes != "0", "shared_bytes"),
            ("symbol", any(arg.symbol for arg in self.args), "symbol"),
            ("measure.timer", measure.timer != "events", "timer"),
            ('measure.objective = "energy"', measure.objective == "energy", "energy"),
            ("measure.threads", measure.threads != 1, "threads"),
            ('measure.cache = "cold"', measure.cache == "cold", "cold_cache"),
        ]
        for key, is_given, capability in needs:
            if is_given and not target.can(capability):
                hint = _HINTS.get(capability, "") if target.can("launch") else ""
                raise ValueError(f"{key}: only {names_with(capability)} kernels take it, not {target.name} ones{hint}")
        return self

    @property
    def macro_texts(self) -> list[str]:
        """The parameters' values that are strings. Any of them may name a header, a macro or the entry."""
        return [value for values in self.params.values() for value in values if isinstance(value, str)]

    def check_generated(self, has_schedule: bool) -> None:
        """Raises `ValueError` unless it suits a kernel that the tensor compiler writes."""
        if given := [key for key in ("entry", "args", "launch", "macro_prefix") if getattr(self, key)]:
            raise ValueError(f"{given[0]}: the compiler works that out for an `op`; remove one of the two")
        if self.params and not has_schedule:
            raise ValueError(
                "params: the compiler derives those of an `op`; narrow them with `constraints`, or write a `schedule`"
            )
        if not TARGETS[self.target].language:
            able = ", ".join(name for name, target in TARGETS.items() if target.language)
            raise ValueError(f"target: an `op` cannot be generated as {self.target}; choose from {able}")
        if self.measure.timer == "cycles":
            raise ValueError('measure.timer: "cycles" is for one hand-written kernel; use "graph"')

    def check_written(self) -> None:
        """Raises `ValueError` unless it suits a kernel whose source the user wrote."""
        if missing := [key for key in ("entry", "args") if not getattr(self, key)]:
            raise ValueError(f"{missing[0]}: this key is required; add it")
        names, target = [arg.name for arg in self.args], TARGETS[self.target]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"args: two are named {twice[0]}")
        if all(arg.role == "in" for arg in self.args):
            raise ValueError('args: none has the role "out" or "inout", so there would be nothing to check')
        if not re.fullmatch(r"[A-Za-z_$][\w$:<>,()*/+\- ]*" if target.can("templates") else r"[\w$]+", self.entry):
            raise ValueError(f"entry: {self.entry!r} is not a function's name")
        if target.can("launch") and self.launch is None:
            raise ValueError(f"launch: a {self.target} kernel needs a [launch] table with grid and block")


class SpecFile(Spec):
    """A spec in a TOML file, which also names the kernel's source or operator, and its reference."""

    source: Line = ""
    op: Line | None = None
    dtype: Annotated[str, BeforeValidator(lower), AfterValidator(_dtype)] | None = None
    schedule: Line | None = None
    options: dict[Name, JsonValue] = {}
    reference: Line | None = None

    @model_validator(mode="after")
    def _names_one_kernel(self) -> Self:
        if self.op and self.source:
            raise ValueError("source: the compiler works that out for an `op`; remove one of the two")
        if self.op:
            self.check_generated(has_schedule=bool(self.schedule))
            return self
        if not self.source:
            raise ValueError("source: this key is required; add it" + ", or name an `op`" * (not self.entry))
        if given := [key for key in ("dtype", "schedule", "options") if getattr(self, key)]:
            raise ValueError(f"{given[0]}: only a spec with an `op` takes it")
        self.check_written()
        return self
