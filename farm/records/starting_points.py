"""Configs that someone found good, without their times: a serving stack's table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from farm.records.candidate import Config, Shape, shape_distance
from farm.records.log import Subject

_USUAL_VARIABLE = "M"  # as vLLM and SGLang call the number of tokens
_OTHER_DEVICE, _OTHER_SHAPE = 2.0, 0.5


def _words(device: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", device.casefold()))


@dataclass(frozen=True)
class ConfigTable:
    """A config for each size of one shape variable, on one device."""

    kernel: str
    device: str
    configs: Mapping[int, Config]
    variable: str | None = None  # such a file does not name it
    shape: Shape = field(default_factory=dict)  # the other variables, as far as they are known

    def distance(self, size: int, subject: Subject) -> float:
        """Of one of its configs. The size counts most, since that is what the table tells apart."""
        sizes = [name for name, value in subject.shape.items() if type(value) is int and name not in self.shape]
        named = [name for name in sizes if name == (self.variable or _USUAL_VARIABLE)]
        along = min((shape_distance({name: subject.shape[name]}, {name: size}) for name in named or sizes), default=0)
        shared = {name: value for name, value in subject.shape.items() if name in self.shape}
        own, theirs = _words(self.device), _words(subject.device)
        unlike = 1 - len(own & theirs) / max(min(len(own), len(theirs)), 1)
        return along + _OTHER_SHAPE * shape_distance(shared, self.shape) + _OTHER_DEVICE * unlike


def nearest_first(tables: Sequence[ConfigTable], subject: Subject) -> list[Config]:
    """Their configs, each once. Of two that are equally near, the later table's goes first."""
    entries = [(table.distance(size, subject), its) for table in tables[::-1] for size, its in table.configs.items()]
    return list({frozenset(its.items()): its for _, its in sorted(entries, key=lambda entry: entry[0])}.values())
