"""How a policy sees things: each is a bag of named tokens with weights.

A token that a policy has never met adds nothing. That is how one policy serves many kernels, and how it
treats a new kernel, device or value: it goes by the tokens that it does know. Policy files hold these
names, so a change to them is a change of format.
"""

import json
import math
from collections.abc import Mapping

from farm.records.candidate import Value
from farm.records.log import Subject
from ptxopt.features import NAMES

Bag = dict[str, float]


def _token(*parts: Value) -> str:
    return json.dumps(parts)


def kernel(subject: Subject) -> Bag:
    sizes = {
        _token("size", subject.kernel, name): math.log2(abs(size) + 1) / 4 - 2
        for name, size in subject.shape.items()
        if not isinstance(size, str)
    }
    # Time goes unnamed: a policy that has met no other objective knows no token for it.
    objective = {} if subject.objective == "time" else {_token("objective", subject.kernel, subject.objective): 1.0}
    return {_token("kernel", subject.kernel): 1.0, **sizes, **objective}


def device(subject: Subject) -> Bag:
    limits = {_token("limit", name): math.log2(abs(limit) + 1) / 16 for name, limit in subject.limits.items()}
    return {_token("device", subject.device): 1.0, **limits} | (
        {_token("arch", subject.arch): 1.0} if subject.arch else {}
    )


def features(counted: Mapping[str, float] | None) -> list[float]:
    """The PTX features are always the same 25, so they are a vector."""
    return [math.log1p(abs((counted or {}).get(name, 0))) / 4 for name in NAMES]


def value(kernel_name: str, parameter: str, chosen: Value) -> Bag:
    bag = {_token("value", kernel_name, parameter, int(chosen) if isinstance(chosen, bool) else chosen): 1.0}
    if not isinstance(chosen, str) and chosen > 0:
        bag[_token("magnitude", kernel_name, parameter)] = math.log2(chosen) / 4
        bag[_token("not a power of two", kernel_name, parameter)] = float(math.frexp(chosen)[0] != 0.5)
    return bag


def action(kernel_name: str, name: str) -> Bag:
    return {_token("action", name): 1.0, _token("action", name, kernel_name): 0.5}
