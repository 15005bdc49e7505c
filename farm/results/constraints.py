"""The constraints of a stored spec, as far as a reader can test them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from farm.search.expression import Expression


def constraint_texts(spec: Mapping[str, Any]) -> list[str]:
    """The expressions that it was given, and those that stand for its functions."""
    return [*spec.get("constraints", ()), *filter(None, (text for _, text in spec.get("function_constraints", ())))]


def stored_constraints(
    spec: Mapping[str, Any], names: Collection[str], note: Callable[[str], None]
) -> list[Expression]:
    """Those that use only these `names`. Each of the others gets a note."""
    for function, text in spec.get("function_constraints", ()):
        if text is None:
            note(f"note: the constraint {function} cannot be written as an expression, so the answer may break it")
    if spec.get("has_function_constraints"):
        note("note: this kernel's constraints that are Python functions are not stored; tune it again to apply them")
    every = list(map(Expression, constraint_texts(spec)))
    for each in (each for each in every if not each.names.issubset(names)):
        note(f"note: the constraint {each} needs a call's arguments, so the answer may break it")
    return [each for each in every if each.names.issubset(names)]
