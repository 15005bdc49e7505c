"""Which of a spec's args a function takes."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from farm.records.errors import FarmError


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """None for a function in C that does not say."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def takes_outputs(signature: inspect.Signature | None, roles: Mapping[str, str], params: Collection[str]) -> bool:
    """Whether it is passed its `out` arrays, or only returns them. Raises `FarmError` if it can be called neither way.

    `roles` has every arg's, in order.
    """
    if signature is None:
        return True
    others = [name for name, role in roles.items() if role != "out"]

    def objection(names: Collection[str]) -> str | None:
        try:
            signature.bind(*names, **dict.fromkeys(params))
        except TypeError as error:
            return str(error)
        return None

    with_all, without = objection(roles), objection(others)
    if with_all and without:
        call = ", ".join([*roles, *(f"{name}=..." for name in params)])
        raise FarmError(f"it takes {signature}, and cannot be called with ({call}): {with_all}")
    if others == list(roles) or without:
        return True
    # Either call would do, as for `f(a, b, scale=1.0)`. An output must not land in an unrelated parameter.
    own = list(signature.parameters)
    return not with_all and (own[: len(others)] != others or not (roles.keys() - others).isdisjoint(own))
