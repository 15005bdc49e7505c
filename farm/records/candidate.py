"""What a search proposes, and what it is told in return."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

Value = int | bool | float | str
Config = Mapping[str, Value]
Shape = Mapping[str, int | str]  # only a Triton kernel's has strings, such as its dtypes


@dataclass(frozen=True)
class Candidate:
    """A config and a sequence of PTX transforms."""

    values: tuple[tuple[str, Value], ...]
    transforms: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Config, transforms: tuple[str, ...] = ()) -> "Candidate":
        # Sorted, so that reordering a spec's parameters does not make a stored candidate look new.
        return cls(tuple(sorted(config.items())), transforms)

    @property
    def config(self) -> dict[str, Value]:
        return dict(self.values)

    @property
    def plain(self) -> "Candidate":
        """The same config with no transforms."""
        return Candidate(self.values)


@dataclass(frozen=True)
class Observation:
    """A candidate's time, or None if it failed. Where energy is the objective, `time_ms` holds its joules."""

    candidate: Candidate
    time_ms: float | None
    features: Mapping[str, float] | None = field(default=None, compare=False)  # of its config's PTX


def assignments(values: Config) -> str:
    """A config or a shape as the command line takes it: `M=64,N=64`."""
    return ",".join(
        f"{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in values.items()
    )


def shape_distance(wanted: Shape, shape: Shape) -> float:
    """Over the variables of `wanted`, in ratios: 96 is nearer to 128 than to 64."""

    def apart(a: int | str, b: int | str) -> float:
        return (
            float(a != b) if isinstance(a, str) or isinstance(b, str) else math.log((abs(a) or 0.5) / (abs(b) or 0.5))
        )

    return math.hypot(*(apart(shape[name], wanted[name]) for name in wanted))
