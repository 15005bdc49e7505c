"""Which of its arguments a Triton kernel may read, and which it may write, from its source.

Every branch counts, so the answer holds for all configs. It errs towards more accesses.
"""

import ast
import builtins
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction

from farm.targets.triton.scope import is_library

Origins = frozenset[str]  # the arguments that a value may point into

_NONE = Origins()
_ADDRESS = Origins(["(an address that it has loaded)"])
_LOADS = ("load", "gather", "load_tensor_descriptor")
_STORES = ("store", "scatter", "store_tensor_descriptor")
_OPAQUE = ("inline_asm_elementwise", "extern_elementwise")
_MOST_NESTED = 32


@dataclass
class Accesses:
    """What a kernel may do with its arguments, by their names."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    has_products: bool = False  # whether it uses `tl.dot`

    @property
    def follows_pointers(self) -> bool:
        """Whether it reaches memory that is no argument's, through a table of addresses."""
        return bool(_ADDRESS & (self.read | self.written))


class _Walk:
    """Follows pointers through one function. A variable has the origins of all that is ever assigned to it."""

    def __init__(self, function: JITFunction, given: Mapping[str, Origins], found: Accesses, depth: int = 0) -> None:
        self._scope, self._names, self._found, self._depth = function.get_capture_scope(), dict(given), found, depth
        self._calls: dict[Any, Origins] = {}
        self.returned, nodes, before = _NONE, list(ast.walk(function.parse())), None
        while before != self._names:
            before = dict(self._names)
            for node in nodes:
                self._statement(node)

    def _statement(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, value)
            case ast.AugAssign(target=target, value=value) | ast.For(target=target, iter=value):
                self._assign(target, value)
            case ast.comprehension(target=target, iter=value) | ast.NamedExpr(target=target, value=value):
                self._assign(target, value)
            case ast.Return(value=ast.expr() as value):
                self.returned |= self._origins(value)
            case ast.Call():
                self._origins(node)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            for pair in zip(target.elts, value.elts, strict=True):
                self._assign(*pair)
            return
        origins = self._origins(value)
        for name in (node.id for node in ast.walk(target) if isinstance(node, ast.Name)):
            self._names[name] = self._names.get(name, _NONE) | origins

    def _origins(self, node: ast.AST) -> Origins:
        match node:
            case ast.Name(id=name):
                return self._names.get(name, _NONE)
            case ast.Call():
                return self._call(node)
            case ast.Attribute(attr="pi32_t"):
                return _ADDRESS
            case ast.Compare() | ast.Attribute(attr="dtype" | "type" | "shape" | "block_shape" | "strides"):
                return _NONE
        return _NONE.union(*map(self._origins, ast.iter_child_nodes(node)))

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._value(node.value), node.attr, None)
        is_global = isinstance(node, ast.Name) and node.id not in self._names
        return (
            self._scope.get(node.id, getattr(builtins, node.id, None))
            if isinstance(node, ast.Name) and is_global
            else None
        )

    def _call(self, node: ast.Call) -> Origins:
        function, found = self._value(node.func), self._found
        name = getattr(function, "__name__", None) or getattr(node.func, "attr", "")
        # A method's first argument is its object.
        given = [*([self._origins(node.func)] if function is None else []), *map(self._origins, node.args)]
        keywords = {each.arg: self._origins(each.value) for each in node.keywords}
        every = _NONE.union(*given, *keywords.values())
        if isinstance(function, JITFunction) and not is_library(function) and self._depth < _MOST_NESTED:
            is_spread = None in keywords or any(isinstance(each, ast.Starred) for each in node.args)
            bound = dict.fromkeys(function.arg_names, every if is_spread else _NONE)
            bound |= (
                {}
                if is_spread
                else dict(zip(function.arg_names, given, strict=False)) | {str(k): v for k, v in keywords.items()}
            )
            if (key := (id(function), *bound.values())) not in self._calls:
                self._calls[key] = _Walk(function, bound, found, self._depth + 1).returned
            return self._calls[key]
        pointer = given[0] if given else keywords.get("pointer") or keywords.get("desc", _NONE)
        found.has_products |= name.startswith("dot")
        if name == "pointer_type":
            return _ADDRESS
        if name in (*_LOADS, *_STORES) or name.startswith("atomic_"):
            found.read |= _NONE if name in _STORES else pointer
            found.written |= _NONE if name in _LOADS else pointer
            return _NONE
        if name in ("to", "cast"):
            return (given[0] if given else keywords.get("input")) or every
        if (
            name in _OPAQUE
            or (function is None and not hasattr(tl.tensor, name))
            or (function and not is_library(function))
        ):
            found.read |= every
            found.written |= every
        return every


def accesses_of(function: JITFunction, pointers: set[str]) -> Accesses:
    """`pointers` are the arguments that are tensors or descriptors, or hold some."""
    _Walk(
        function,
        {name: Origins([name] if name in pointers else []) for name in function.arg_names},
        found := Accesses(),
    )
    return found
