"""A kernel that is a Python function: its code as files that can travel, its key, and the arrays that it takes."""

import ast
import dis
import functools
import importlib.util
import inspect
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.records.device import Device
from farm.records.digest import digest, file_digest
from farm.records.errors import FarmError
from farm.records.job import Sources
from farm.spec.kernel import Kernel
from farm.spec.reference import find_reference
from farm.spec.schema import Spec
from farm.targets.python import ArrayKind, target_for
from farm.targets.python.function import DESCRIPTION, PICKLE, SOURCE, Description, python_version
from farm.targets.python.signature import signature_of, takes_outputs
from farm.workers.pickling import pickled, pickled_function
from farm.workers.user_code import installed_folders

_OURS = ("farm", "kernelgen", "ptxopt", "__main__")
_NEEDING_TENSORS = {"triton", "helion"}


@dataclass
class PackedFunction:
    """`imports` are the packages that all of its code uses, `used` those that its own body names, and `nearby` those
    that only the module around it imports."""

    key: str
    module: str
    entry: str
    files: dict[str, bytes]
    signature: inspect.Signature | None
    imports: set[str]
    used: set[str]
    nearby: set[str] = field(default_factory=set)
    paths: list[Path] = field(default_factory=list)
    described: dict[str, Any] = field(default_factory=dict)  # the rest of its `Description`


def _top(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _packages(names: Iterable[str]) -> set[str]:
    return {name for name in names if name.isidentifier() and name not in (*sys.stdlib_module_names, *_OURS)}


def _imports(tree: ast.AST) -> dict[str, str]:
    """The packages, by the names that they are bound to."""
    found: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {each.asname or _top(each.name): _top(each.name) for each in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found |= {each.asname or each.name: _top(node.module) for each in node.names}
            found[f"from {node.module}"] = _top(node.module)
    return found


def _written_signature(definition: ast.FunctionDef) -> inspect.Signature:
    kind, own = inspect.Parameter, definition.args
    leading = [*own.posonlyargs, *own.args]
    defaults = [*[None] * (len(leading) - len(own.defaults)), *own.defaults]
    kinds = [kind.POSITIONAL_ONLY] * len(own.posonlyargs) + [kind.POSITIONAL_OR_KEYWORD] * len(own.args)
    parts: list[tuple[Any, Any, Any]] = [*zip(leading, kinds, defaults, strict=True)]
    parts += [(own.vararg, kind.VAR_POSITIONAL, None)]
    parts += [(each, kind.KEYWORD_ONLY, its) for each, its in zip(own.kwonlyargs, own.kw_defaults, strict=True)]
    parts += [(own.kwarg, kind.VAR_KEYWORD, None)]
    return inspect.Signature(
        [kind(each.arg, its, default=... if default else kind.empty) for each, its, default in parts if each]
    )


def _parsed(name: str, text: bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, name)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise FarmError(f"source: cannot read {name}: {error}") from None


def _from_source(spec: Spec, folder: Path) -> PackedFunction:
    """None of it runs here."""
    if not spec.entry.isidentifier():
        raise FarmError(f"entry: {spec.entry!r} is not a function's name")
    if spec.code is not None:
        main, paths = f"{Path(spec.source or 'code').stem}.py", []
        texts, key = {main: spec.code.encode()}, digest(spec.code)
    elif not spec.source.endswith(".py"):
        raise FarmError(f"source: {spec.source} is not a .py file")
    else:
        found = find_reference(folder, f"{spec.source}:{spec.entry}", "source")
        main, paths, key = found.path.name, list(found.files), found.key
        names = {os.path.relpath(path, found.path.parent): path for path in paths}
        if outside := [name for name in names if name.startswith("../")]:
            raise FarmError(
                f"source: {main} names {outside[0]}, and only what is in its own folder reaches the workers"
            )
        texts = {name: path.read_bytes() for name, path in names.items()}
    trees = {name: _parsed(name, text) for name, text in texts.items() if name.endswith(".py")}
    definitions = [each for each in trees[main].body if getattr(each, "name", None) == spec.entry]
    if not re.search(rb"\b%s\b|import \*" % spec.entry.encode(), texts[main]):
        raise FarmError(f"entry: {main} does not mention {spec.entry!r}; check its spelling")
    beside = {Path(name).parts[0].removesuffix(".py") for name in trees}
    imports = _packages(package for tree in trees.values() for package in _imports(tree).values()) - beside
    bound = _imports(trees[main])
    named = {node.id for each in definitions for node in ast.walk(each) if isinstance(node, ast.Name)}
    used = {bound[name] for name in named & bound.keys()}
    signature = None
    if len(definitions) == 1 and isinstance(plain := definitions[0], ast.FunctionDef) and not plain.decorator_list:
        signature = _written_signature(plain)
    files = {SOURCE + name: text for name, text in texts.items()}
    return PackedFunction(key, SOURCE + main, spec.entry, files, signature, imports, used, paths=paths)


def _users_file(package: str) -> str | None:
    """The file of a module that is not installed, such as an extension beside the script."""
    try:
        origin = getattr(importlib.util.find_spec(package), "origin", None)
    except (ImportError, ValueError):
        return None
    return origin if origin and os.path.isfile(origin) and not origin.startswith(installed_folders()) else None


def _package_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return _top(value.__name__)
    name = getattr(value if inspect.isroutine(value) or isinstance(value, type) else type(value), "__module__", None)
    return _top(name if isinstance(name, str) else None)


def _from_object(function: Callable[..., Any]) -> PackedFunction:
    seen, by_name = set[str](), set[str]()
    special, dumps = None, pickled
    if "triton" in sys.modules:
        from farm.targets.triton import keys, portable

        special, dumps = keys.kernel_key, portable.dumps  # type: ignore[assignment]

    def look_at(value: Any) -> Any:
        seen.add(_package_of(value))
        if isinstance(value, types.CodeType):
            by_name.update(_top(each.argval) for each in dis.get_instructions(value) if each.opname == "IMPORT_NAME")
        return special and special(value)

    found = pickled_function("function", function, dumps, look_at)
    # A module of the user's that a pickle only names is not keyed by what the function reads of it.
    own = {name: path for name in _packages(seen | by_name) if (path := _users_file(name))}
    named = {name: file_digest(path) for name, path in own.items() if name in by_name or not path.endswith(".py")}
    imports = _packages(seen | by_name) - own.keys()
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    file = Path(getattr(getattr(inner, "__code__", None), "co_filename", "the function")).name
    import_path = [each for each in found.import_path if not f"{each}/".startswith(installed_folders())]
    assert found.pickled is not None
    return PackedFunction(
        digest(found.key, named),
        PICKLE,
        getattr(inner, "__name__", "function"),
        {PICKLE: found.pickled},
        signature_of(function),
        imports,
        used=imports,
        nearby=set(map(_package_of, list(getattr(inner, "__globals__", {}).values()))),
        described={"python": python_version(), "file": file, "import_path": import_path},
    )


def pack(spec: Spec, folder: Path) -> PackedFunction:
    return _from_object(spec.function) if callable(spec.function) else _from_source(spec, folder)


def _array_kind(spec: Spec, function: PackedFunction) -> ArrayKind:
    def first(packages: Collection[str], *kinds: ArrayKind) -> ArrayKind | None:
        return next((kind for kind in kinds if kind in packages), None)

    if spec.arrays:
        return spec.arrays
    if function.imports & _NEEDING_TENSORS:
        return "torch"
    if any(arg.data is not None for arg in spec.args):
        return first(function.imports, "cupy") or "numpy"
    own = first(function.used, "torch", "cupy") or first(function.imports, "cupy") or first(function.used, "numpy")
    return own or first(function.imports | function.nearby, "torch", "cupy") or "numpy"


class FunctionKernel(Kernel):
    """Its `target` is narrowed to the packages that it imports, and to the devices that its arrays can be on."""

    def __init__(self, spec: Spec, function: PackedFunction, **rest: Any) -> None:
        self._function, self._arrays_kind = function, _array_kind(spec, function)
        # The launch only needs a name that no parameter takes the place of.
        super().__init__(spec.model_copy(update={"entry": "$function"}), **rest)
        self.spec, self.target = spec, target_for(self._arrays_kind, function.imports)
        description = Description(
            function.key, function.module, function.entry, self._arrays_kind, **function.described
        )
        shown = b"" if function.module == PICKLE else function.files[function.module]
        self.sources = Sources(shown, {**function.files, DESCRIPTION: description.dumps()})
        try:
            takes_outputs(function.signature, {arg.name: arg.role for arg in spec.args}, spec.params)
        except FarmError as error:
            raise FarmError(f"{self.label}: {'function' if spec.function else 'entry'}: {error}") from None

    @property
    def warnings(self) -> list[str]:
        return []

    def require_device(self, device: Device) -> None:
        if self.method.cache == "cold" and device.kind == "cpu":
            raise FarmError(f'{self.label}: measure.cache: a Python function can be timed "cold" only on a GPU')

    def _version(self) -> str:
        return digest(super()._version(), self._function.key, self._function.entry, self._arrays_kind)
