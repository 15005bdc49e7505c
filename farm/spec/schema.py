"""The keys of a spec and their types."""

import contextlib
import difflib
import keyword
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)

from farm.records.candidate import Value
from farm.records.errors import FarmError
from farm.records.kernel import DTYPE_BYTES, Number, Role, is_inexact
from farm.spec.messages import error_lines
from farm.targets import TARGETS, names_with
from farm.targets.python import ArrayKind
from farm.workers.target import Capability

T = TypeVar("T", bound="Keys")

MAX_PARAMS = 256
MAX_VALUES = 100_000
MAX_LAUNCHES = 64
MAX_DYNAMIC = 8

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
    return value if isinstance(value, list) else list(value) if isinstance(value, tuple) else [value]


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
    if not isinstance(value, int | float | str) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"{value!r} is not a finite number, a boolean or a string")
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


def _or_formula(value: Any) -> Number | str:
    return value if isinstance(value, str) else _number(value)


def _power_of_two(align: int) -> int:
    if align not in (1, 2, 4, 8, 16, 32, 64, 128):
        raise ValueError(f"{align} is not a power of two up to 128")
    return align


def _threads(value: Any) -> int | str:
    if not isinstance(value, str) and (type(value) is not int or value < 1):
        raise ValueError(f"{value!r} is neither a whole number of at least 1 nor an expression")
    return value


def _range(ends: list[int]) -> list[int]:
    if len(ends) != 2 or not 0 <= ends[0] <= ends[1] < 2**62:
        raise ValueError(f"{ends} is not a range; give its least and its greatest value, from 0 up, as in [1, 4096]")
    return ends


def _function(value: Any) -> Any:
    if not isinstance(value, str) and not callable(value):
        raise ValueError(f"{value!r:.80} is neither a string nor a function")
    return value


def _dtype_name(value: Any) -> Any:
    """Of a string, or of a dtype or scalar type of NumPy's or torch's."""
    return lower(getattr(value, "__name__", str(value)).removeprefix("torch.")) if value is not None else None


def _plain(value: Any) -> Any:
    """With Python's tuples, ranges and paths, and NumPy's numbers, as TOML would give them."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value[: MAX_VALUES + 1]]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


Name = Annotated[str, AfterValidator(_identifier)]
Variable = Annotated[str, AfterValidator(_variable)]
Line = Annotated[str, AfterValidator(_one_line)]
Formula = Annotated[str, PlainValidator(_formula)]
Finite = Annotated[Number, PlainValidator(_number)]
Formulas = Annotated[list[Formula], BeforeValidator(listed)]
Extent = Annotated[Formulas, Field(min_length=1, max_length=3)]
Dtype = Annotated[str, BeforeValidator(_dtype_name), AfterValidator(_dtype)]
Function = Annotated[
    str | Callable[..., Any],
    PlainValidator(_function),
    PlainSerializer(lambda value: value if isinstance(value, str) else getattr(value, "__name__", "a function")),
]
Given = Annotated[Any, Field(exclude=True, repr=False)]  # an array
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
    AS_GIVEN: ClassVar[tuple[str, ...]] = ()  # the keys that hold arrays, or tables that may

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            raise ValueError(f"must be a table with keys such as {', '.join(list(cls.model_fields)[:3])}")
        lowered: dict[str, Any] = {}
        for key, value in table.items():
            name = str(key).lower().replace("-", "_")
            if name not in cls.model_fields:
                misplaced = name in Spec.model_fields and cls in (ArgSpec, LaunchSpec, MeasureSpec)
                hint = "move it above the first [table]" if misplaced else suggestion(str(key), cls.model_fields)
                raise ValueError(f"unknown key {key!r}; {hint}")
            if name in lowered:
                raise ValueError(f"the key {name!r} is given twice")
            lowered[name] = value
        return {name: each if name in cls.AS_GIVEN else _plain(each) for name, each in cls._completed(lowered).items()}

    @classmethod
    def _completed(cls, table: dict[str, Any]) -> dict[str, Any]:
        """With the keys that follow from the others."""
        return table


@contextlib.contextmanager
def _as_farm_error(keys: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValidationError as invalid:
        raise FarmError("\n".join(error_lines(invalid, keys))) from None


def validated(schema: type[T], keys: Mapping[str, Any]) -> T:
    with _as_farm_error(keys):
        return schema.model_validate(keys)


class TensorMapSpec(Keys):
    """An arg's `tensor_map`: a descriptor of an array, for tensor copies."""

    of: Line
    box: Annotated[Formulas, Field(min_length=1, max_length=5)]
    swizzle: Formula = "0"
    shape: Annotated[Formulas, Field(min_length=1)] | None = None
    strides: Formulas | None = None
    offset: Formula = "0"
    steps: Formulas | None = None
    dtype: Annotated[str, BeforeValidator(_dtype_name)] | None = None
    padding: Annotated[Literal["zero", "nan"], BeforeValidator(lower)] = "zero"


class ArgSpec(Keys):
    """One entry of a spec's `[[args]]`, or one field of a struct."""

    AS_GIVEN = ("data", "expected", "fields")

    name: Name
    dtype: Dtype | None = None
    shape: Annotated[Formulas, Field(max_length=32)] | None = None
    value: Formula | None = None
    role: Annotated[Role, BeforeValidator(lower)] = "in"
    fill: Finite | None = None
    range: (
        Annotated[list[Annotated[Number | str, PlainValidator(_or_formula)]], Field(min_length=2, max_length=2)] | None
    ) = None
    file: Line | None = None
    symbol: bool = False
    null: bool = False
    fields: Annotated[list["ArgSpec"], Field(min_length=1, max_length=1024), BeforeValidator(listed)] | None = None
    tensor_map: TensorMapSpec | None = None
    align: Annotated[int, AfterValidator(_power_of_two)] | None = None
    data: Given = None
    expected: Given = None

    @classmethod
    def _completed(cls, table: dict[str, Any]) -> dict[str, Any]:
        """An array gives its dtype and shape, and a NumPy scalar its dtype and value."""
        if table.get("data") is None:
            return {"dtype": table["value"].dtype, **table} if hasattr(table.get("value"), "dtype") else table
        from farm.workers.arrays import as_array

        if not hasattr(given := table.pop("data"), "dtype") and "dtype" not in table:
            raise ValueError(f"data: a {type(given).__name__} has no dtype; give a NumPy or torch value, or a `dtype`")
        if (data := as_array(given)).size == 0:
            raise ValueError("data: it has no elements; for a null pointer, give null=True")
        if data.ndim == 0 and "shape" not in table:
            return {"dtype": data.dtype.name, "value": data.item(), **table}
        is_read = lower(table.get("role", "in")) in ("in", "inout")
        return {"dtype": data.dtype.name, "shape": data.shape, **table, "data": data if is_read else None}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = [key for key, field in type(self).model_fields.items() if key != "name" and _is_set(self, key, field)]
        if self.null or self.fields or self.tensor_map:
            kind, allowed = ("null pointer", ["null", "dtype"]) if self.null else ("struct", ["fields"])
            kind, allowed = ("tensor map", ["tensor_map"]) if self.tensor_map else (kind, allowed)
            if stray := [key for key in given if key not in (*allowed, "align")]:
                raise ValueError(f"a {kind} takes no `{stray[0]}`")
            if any(each.symbol for each in self.fields or ()):
                raise ValueError("a field cannot be a `symbol`")
            return self
        if self.dtype is None:
            raise ValueError("dtype: this key is required; add it")
        contents = [key for key in ("fill", "range", "file", "data") if key in given]
        if (self.shape is None) == (self.value is None):
            raise ValueError("give either `shape`, for an array, or `value`, for a scalar")
        if self.value is not None and (contents or self.role != "in"):
            raise ValueError(f"a scalar takes no `{[*contents, 'role'][0]}`; for an array of one, give shape = [1]")
        if len(sources := [key for key in contents if key != "range"]) > 1:
            raise ValueError(f"give only one of {' and '.join(sources)}")
        if len(contents) > 1 and not (is_inexact(self.dtype) and (self.fill is None or self.role == "in")):
            raise ValueError(f"give only one of {' and '.join(contents)}")
        if self.role in ("out", "scratch") and contents not in ([], ["fill"]):
            kind = "an output" if self.role == "out" else "a scratch array"
            raise ValueError(f'{kind} takes no `{contents[0]}`; if the kernel reads it, its role is "inout"')
        if "expected" in given and self.role not in ("out", "inout"):
            raise ValueError('only an array with the role "out" or "inout" takes `expected`')
        if self.symbol and self.role != "in":
            raise ValueError('a `symbol` must have the role "in"')
        return self


def _is_set(table: Keys, key: str, field: Any) -> bool:
    value = getattr(table, key)
    return value is not None if field.default is None else bool(value != field.default)


def flattened(args: Sequence[ArgSpec], prefix: str = "") -> Iterator[tuple[str, ArgSpec]]:
    """Each arg and each field, with its full name. A struct comes before its fields."""
    for arg in args:
        yield prefix + arg.name, arg
        yield from flattened(arg.fields or (), f"{prefix}{arg.name}.")


class LaunchSpec(Keys):
    """A spec's `[launch]` table, or one entry of its `[[launches]]`."""

    grid: Extent | None = None
    block: Extent | None = None
    shared_bytes: Formula = "0"
    entry: Line | None = None
    args: Annotated[list[Line], BeforeValidator(listed)] | None = None
    when: Formula | None = None
    cluster: Extent | None = None
    cooperative: bool = False


class MeasureSpec(Keys):
    """A spec's `[measure]` table."""

    timeout_s: Seconds = 10.0
    build_timeout_s: Seconds | None = None
    threads: Annotated[int | str, PlainValidator(_threads)] = 1
    cache: Annotated[Literal["warm", "cold"], BeforeValidator(lower)] = "warm"
    timer: Annotated[Literal["events", "graph", "cycles"], BeforeValidator(lower)] = "events"
    objective: Annotated[Literal["time", "energy"], BeforeValidator(lower)] = "time"
    rtol: Tolerance | None = None
    atol: Tolerance | None = None


class KernelSpec(Keys):
    """A kernel's description: its arguments, its space and how it is measured. It names no source and no reference."""

    AS_GIVEN = ("args",)

    name: Annotated[Line, Field(max_length=200)]
    target: Annotated[str, BeforeValidator(lower), AfterValidator(_target)]
    entry: Line = ""
    flags: Annotated[list[Line], BeforeValidator(listed)] = []
    macro_prefix: Annotated[str, AfterValidator(lambda prefix: prefix and _identifier(prefix))] = ""
    flops: Formula | None = None
    bytes: Formula | None = None
    shapes: Annotated[list[dict[Variable, int]], BeforeValidator(listed)] = []
    dynamic: Annotated[dict[Variable, Annotated[list[int], AfterValidator(_range)]], Field(max_length=MAX_DYNAMIC)] = {}
    constraints: Annotated[list[Function], BeforeValidator(listed)] = []
    transforms: bool = True
    params: Annotated[dict[Variable, Values], Field(max_length=MAX_PARAMS)] = {}
    args: Annotated[list[ArgSpec], Field(min_length=1, max_length=256), BeforeValidator(listed)] = []
    launch: LaunchSpec | None = None
    launches: Annotated[list[LaunchSpec], Field(min_length=1, max_length=MAX_LAUNCHES)] | None = None
    measure: MeasureSpec = Field(default_factory=MeasureSpec)

    @model_validator(mode="before")
    @classmethod
    def _no_key_among_params(cls, table: Any) -> Any:
        """In TOML, a key that is written below `[params]` is a parameter, whatever its name."""
        params = table.get("params") if isinstance(table, Mapping) else None
        for key in ("constraints", "shapes", "dynamic", "flags", "reference"):
            if isinstance(params, Mapping) and key in params:
                raise ValueError(f"params: `{key}` is not a parameter; move it above the first [table]")
        return table

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for shape in self.shapes:
            if shape.keys() != self.shapes[0].keys():
                raise ValueError(f"shapes: one has {', '.join(self.shapes[0])} and another {', '.join(shape)}")
            for name, (low, high) in self.dynamic.items():
                if name in shape and not low <= shape[name] <= high:
                    raise ValueError(f"shapes: {name} = {shape[name]} is outside its `dynamic` range, {low} to {high}")
            if (missing := self.dynamic.keys() - shape.keys()) and missing != self.dynamic.keys():
                raise ValueError(f"shapes: they lack {min(missing)}; give all of the dynamic variables, or none")
        if self.launch and self.launches:
            raise ValueError("launches: `launch` is the short form of one of them; remove one of the two")
        target, measure, launches = TARGETS[self.target], self.measure, self.launch_list
        needs: list[tuple[str, object, Capability]] = [
            ("launch", self.launch, "launch"),
            ("launches", self.launches, "launches"),
            ("launches.grid", any(each.grid or each.block for each in launches), "launch"),
            ("launch.shared_bytes", any(each.shared_bytes != "0" for each in launches), "shared_bytes"),
            ("launch.cluster", any(each.cluster for each in launches), "cluster"),
            ("launch.cooperative", any(each.cooperative for each in launches), "cluster"),
            ("fields", any(arg.fields for arg in self.args), "structs"),
            ("null", any(arg.null for arg in self.args), "structs"),
            ("tensor_map", any(arg.tensor_map for _, arg in flattened(self.args)), "tensor_map"),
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
    def launch_list(self) -> list[LaunchSpec]:
        return self.launches or [self.launch or LaunchSpec()]

    @property
    def macro_texts(self) -> list[str]:
        """The parameters' values that are strings. Any of them may name a header, a macro or the entry."""
        return [value for values in self.params.values() for value in values if isinstance(value, str)]

    def check_generated(self, has_schedule: bool) -> None:
        """Raises `ValueError` unless it suits a kernel that the tensor compiler writes."""
        if given := [key for key in ("entry", "args", "launch", "launches", "macro_prefix") if getattr(self, key)]:
            raise ValueError(f"{given[0]}: the compiler works that out for an `op`; remove one of the two")
        if self.params and not has_schedule:
            raise ValueError(
                "params: the compiler derives those of an `op`; narrow them with `constraints`, or write a `schedule`"
            )
        if not TARGETS[self.target].language:
            able = ", ".join(name for name, target in TARGETS.items() if target.language)
            raise ValueError(f"target: an `op` cannot be generated as {self.target}; choose from {able}")
        if any(isinstance(value, float) for values in self.params.values() for value in values):
            raise ValueError("params: a schedule's parameters cannot be floats")
        if isinstance(self.measure.threads, str):
            raise ValueError("measure.threads: the compiler schedules an `op` for one number of threads; give that")
        if self.measure.timer == "cycles":
            raise ValueError('measure.timer: "cycles" is for one hand-written kernel; use "graph"')

    def check_written(self) -> None:
        """Raises `ValueError` unless it suits a kernel whose source the user wrote."""
        if not TARGETS[self.target].takes_specs:
            raise ValueError(f"target: a {self.target} kernel needs no spec; run `farm tune SCRIPT.py`")
        if (
            not self.entry
            and getattr(self, "function", None) is None
            and not all(each.entry for each in self.launch_list)
        ):
            raise ValueError("entry: this key is required; add it")
        if not self.args:
            raise ValueError("args: this key is required; add it")
        every = list(flattened(self.args))
        if twice := [name for name, count in Counter(name for name, _ in every).items() if count > 1]:
            raise ValueError(f"args: two are named {twice[0]}")
        if all(arg.role in ("in", "scratch") for _, arg in every):
            raise ValueError('args: none has the role "out" or "inout", so there would be nothing to check')
        if TARGETS[self.target].can("launch") and not (self.launch or self.launches):
            raise ValueError(f"launch: a {self.target} kernel needs a [launch] table with grid and block")
        if self.measure.timer == "cycles" and self.launch_list[1:]:
            raise ValueError('measure.timer: "cycles" is for one launch; use "graph"')


class Spec(KernelSpec):
    """A spec, with the keys of its TOML file. In Python, objects may stand for the files that it names."""

    source: Line = ""
    code: Annotated[str | None, Field(exclude=True, repr=False)] = None
    function: Function | None = None
    arrays: Annotated[ArrayKind | None, BeforeValidator(lower)] = None
    op: Line | None = None
    dtype: Dtype | None = None
    schedule: Line | None = None
    options: dict[Name, JsonValue] = {}
    tf32: bool = False
    reference: Function | None = None
    inputs: Function | None = None
    verify: Function | None = None

    def __init__(self, /, **keys: Any) -> None:
        """Raises `FarmError`, which names the keys at fault."""
        with _as_farm_error(keys):
            super().__init__(**keys)

    @classmethod
    def _completed(cls, table: dict[str, Any]) -> dict[str, Any]:
        """A function takes the kind of array that its `data` was."""
        if lower(table.get("target")) != "python":
            return table
        given = [arg.get("data") for arg in listed(table.get("args")) if isinstance(arg, Mapping)]
        packages = {kind.__module__.partition(".")[0] for each in given for kind in type(each).__mro__}
        return {"arrays": next((name for name in ("torch", "cupy") if name in packages), None), **table}

    def _check_function(self) -> None:
        if not TARGETS[self.target].can("keywords"):
            if given := [key for key in ("function", "arrays") if getattr(self, key) is not None]:
                raise ValueError(f"{given[0]}: only {names_with('keywords')} kernels take it, not {self.target} ones")
            return
        if given := [key for key in ("flags", "macro_prefix") if getattr(self, key)]:
            raise ValueError(f"{given[0]}: a Python function takes none; it gets its config as keywords")
        if isinstance(self.function, str):
            raise ValueError("function: it takes the function itself; name one in a file with `source` and `entry`")
        if self.function is None and not self.source and self.code is None and not self.op:
            raise ValueError("function: give it, or name a file's function with `source` and `entry`")
        if self.function is not None and (self.source or self.entry or self.code is not None):
            raise ValueError("function: it takes the place of `source`, `code` and `entry`; remove one of the two")
        if self.measure.timer not in ("events", "graph"):
            raise ValueError('measure.timer: a Python function is timed by "events" or by a "graph"')

    @model_validator(mode="after")
    def _names_one_kernel(self) -> Self:
        self._check_function()
        if self.op and (self.source or self.code):
            raise ValueError("source: the compiler works that out for an `op`; remove one of the two")
        if self.op:
            self.check_generated(has_schedule=bool(self.schedule))
            if self.tf32 and self.target != "cuda":
                raise ValueError(f"tf32: only cuda kernels take it, not {self.target} ones")
            if self.verify:
                raise ValueError("verify: an `op` is compared with its own formula; set measure.rtol or measure.atol")
            return self
        if not self.source and self.code is None and self.function is None:
            raise ValueError("source: this key is required; add it" + ", or name an `op`" * (not self.entry))
        if given := [key for key in ("dtype", "schedule", "options", "tf32") if getattr(self, key)]:
            raise ValueError(f"{given[0]}: only a spec with an `op` takes it")
        self.check_written()
        return self
