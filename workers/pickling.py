"""Turns a user's Python function into a value that can travel to another process or node, and keys it."""

import contextlib
import dis
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.records.user_function import UserFunction
from farm.workers.arrays import as_array, as_bytes, is_tensor
from farm.workers.user_code import installed_folders

Special = Callable[[Any], Any]  # sees each value that a function reads, and may give a key for it

_PROTOCOL = 4
_NOT_BEHAVIOUR = ("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl")


def _is_users(module: Any) -> bool:
    """Whether it is the script, the notebook, or Python source that is not installed."""
    path = getattr(module, "__dict__", {}).get("__file__") or ""
    is_main = module is sys.modules.get("__main__")
    return module is None or is_main or (path.endswith(".py") and not path.startswith(installed_folders()))


def _globals_read(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        yield from _globals_read(constant) if isinstance(constant, types.CodeType) else ()


def _outline(value: Any, special: Special | None, within: tuple[int, ...] = ()) -> Any:
    """What decides how a value behaves, for `digest`: no file names, line numbers or addresses, as a pickle has."""

    def of(*parts: Any) -> list[Any]:
        return [_outline(part, special, (*within, id(value))) for part in parts]

    if id(value) in within:
        return within.index(id(value))
    if special and (own := special(value)) is not None:
        return own
    match value:
        case None | bool() | int() | float() | str() | bytes() if type(value).__module__ == "builtins":
            return value
        case tuple() | list():
            return of(*value)
        case dict():
            return of(*value.items())
        case set() | frozenset():
            return sorted(map(digest, of(*value)))
        case types.CodeType():
            return of(value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_argcount)
        case types.ModuleType():
            names = {name: each for name, each in vars(value).items() if not name.startswith("__")}
            return of(value.__name__, names) if _is_users(value) else value.__name__
        case types.FunctionType() if value.__closure__ or _is_users(sys.modules.get(value.__module__)):
            read = [(name, value.__globals__.get(name)) for name in _globals_read(value.__code__)]
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            own = read if _is_users(sys.modules.get(value.__module__)) else []
            return of(value.__code__, value.__defaults__, value.__kwdefaults__, cells, own)
        case type() if _is_users(sys.modules.get(value.__module__)):
            return of(value.__bases__, {key: each for key, each in vars(value).items() if key not in _NOT_BEHAVIOUR})
        case type() | types.FunctionType():
            return f"{value.__module__}.{value.__qualname__}"
        case _ if is_tensor(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            array = as_array(value)
            return [str(array.dtype), array.shape, as_bytes(array).tobytes()]
    try:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(_PROTOCOL)
    except Exception:  # a lock or a file: a module that is pickled by its name may hold one
        return type(value).__qualname__
    return reduced if isinstance(reduced, str) else of(*reduced[:3], *(list(each or ()) for each in reduced[3:5]))


def behaviour_key(value: Any, special: Special | None = None) -> str:
    """Of any value. A function is keyed by its code, and by the values that it reads from outside."""
    return digest(_outline(value, special))


def pickled(value: Any, dumps: Callable[[Any], bytes] = cloudpickle.dumps) -> bytes:
    """With the user's own modules in it, since another node lacks them. One that cannot be pickled is only named."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [each for name, each in list(sys.modules.items()) if each and _is_users(each) and name not in registered]
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        for module in {each.__name__: each for each in modules if each.__name__ in sys.modules}.values():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return dumps(value)
    return dumps(value)


def pickled_function(
    key: str, function: Callable[..., Any], dumps: Callable[[Any], bytes] = pickled, special: Special | None = None
) -> UserFunction:
    """`key` is the spec's that names it."""
    try:
        content, version = dumps(function), behaviour_key(function, special)
    except Exception as error:
        raise FarmError(f"{key}: it cannot be sent to another process: {error}") from None
    path = Path(getattr(getattr(function, "__code__", None), "co_filename", "<function>"))
    name, import_path = getattr(function, "__name__", "it"), tuple(map(os.path.abspath, sys.path))
    return UserFunction(path, name, version, pickled=content, import_path=import_path)
