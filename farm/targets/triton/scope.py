"""What a `@triton.jit` function reads from outside itself."""

import ast
import types
from typing import Any

from triton.runtime.jit import JITCallable, JITFunction

_LIBRARIES = ("triton", "math", "builtins", "copy", "operator", "functools", "typing", "numpy", "torch")


def is_library(value: Any) -> bool:
    """Whether a module, class or function is the same on every node that has this Triton."""
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None) or ""
    return name.partition(".")[0] in _LIBRARIES


def jit_function(kernel: Any) -> JITFunction:
    """From under its autotuner and its heuristics."""
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return kernel


def _cut_down(value: Any, attributes: set[str], within: tuple[Any, ...] = ()) -> Any:
    if not isinstance(value, types.ModuleType) or is_library(value):
        return value
    kept = {name: vars(value)[name] for name in sorted(attributes & vars(value).keys())}
    within = (*within, value)
    return UsedPart(
        {
            name: _cut_down(each, attributes, within)
            for name, each in kept.items()
            if not any(each is outer for outer in within)
        }
    )


class UsedPart(dict[str, Any]):
    """Those attributes of a user's module that a function may read."""


def scope_of(function: JITCallable) -> dict[str, Any]:
    """Its globals and its closure's variables, by name, without the function itself."""
    tree, scope = function.parse(), function.get_capture_scope()
    nodes, own = list(ast.walk(tree)), set(function.signature.parameters)
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    # A script's globals are often named like its kernel's local variables, and may be large tensors.
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    defaults = [*tree.body[0].args.defaults, *filter(None, tree.body[0].args.kw_defaults)]
    read = {node.id for node in nodes if isinstance(node, ast.Name)} - own
    read |= {node.id for default in defaults for node in ast.walk(default) if isinstance(node, ast.Name)}
    return {
        name: _cut_down(scope[name], attributes) for name in sorted(read & scope.keys()) if scope[name] is not function
    }
