"""What `farm check` has to say of each config."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from farm.records.candidate import Config, assignments
from farm.results.source_lines import Place
from farm.text.configs import config_text
from farm.text.formatting import counted, plain

Status = Literal["ok", "fault", "does_not_fit", "excluded", "unchecked"]

_KINDS = {"out of bounds": "bounds", "misaligned": "alignment", "-memory race": "race"}
_KINDS |= {"never written": "uninitialised", "the assertion": "assertion", "deadlocked": "deadlock"}
_LABELS = {"ok": "ok", "fault": "FAULT", "does_not_fit": "no fit", "excluded": "excluded", "unchecked": "UNCHECKED"}
_WORDS = {
    "ok": "ok",
    "fault": "at fault",
    "does_not_fit": "too large",
    "excluded": "excluded",
    "unchecked": "unchecked",
}


def kind_of(message: str) -> str | None:
    """Of the fault that an emulator's message tells of."""
    return next((kind for words, kind in _KINDS.items() if words in message), None)


@dataclass(frozen=True)
class Finding:
    """`places` has the line of source, and then the calls that led there. Only a fault has a `kind`."""

    status: Status = "ok"
    kind: str | None = None
    reason: str | None = None
    places: Sequence[Place] = ()

    def __str__(self) -> str:
        return ": ".join(filter(None, (", called from ".join(map(str, self.places)), self.reason)))


@dataclass
class Verdict:
    """Of one config at one shape. `config` is None for what concerns all configs."""

    kernel: str
    shape: Config
    device: str
    config: Config | None
    finding: Finding = Finding()
    launched_at: Place | None = None

    def as_json(self) -> dict[str, Any]:
        finding, first, callers = self.finding, next(iter(self.finding.places), None), self.finding.places[1:]
        return {
            "kernel": self.kernel,
            "shape": dict(self.shape),
            "device": self.device,
            "config": self.config,
            "status": finding.status,
            "kind": finding.kind,
            "reason": finding.reason,
            "file": first and first.file,
            "line": first and first.line,
            "called_from": [each._asdict() for each in callers],
            "launched_at": self.launched_at and self.launched_at._asdict(),
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Verdict":
        places = [Place(each["file"], each["line"]) for each in (value, *value["called_from"]) if each["file"]]
        finding = Finding(value["status"], value["kind"], value["reason"], places)
        launched_at = value["launched_at"] and Place(**value["launched_at"])
        return cls(value["kernel"], value["shape"], value["device"], value["config"], finding, launched_at)


@dataclass
class CheckReport:
    """`has_failed` and `is_cut_short` are about a script: it failed, or met what the emulator cannot run."""

    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_failed: bool = False
    is_cut_short: bool = False

    def having(self, status: Status) -> list[Verdict]:
        return [each for each in self.verdicts if each.finding.status == status]

    @property
    def exit_status(self) -> int:
        return 1 if self.has_failed or self.having("fault") else 2 if self.is_cut_short else 0

    def add(self, other: "CheckReport") -> None:
        self.verdicts += other.verdicts
        self.notes += [each for each in other.notes if each not in self.notes]
        self.has_failed |= other.has_failed
        self.is_cut_short |= other.is_cut_short

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": not self.exit_status,
            "faults": len(self.having("fault")),
            "unchecked": len(self.having("unchecked")),
            "script_failed": self.has_failed,
            "cut_short": self.is_cut_short,
            "checks": [each.as_json() for each in self.verdicts],
            "notes": self.notes,
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "CheckReport":
        return cls(
            list(map(Verdict.from_json, value["checks"])), value["notes"], value["script_failed"], value["cut_short"]
        )

    @property
    def summary(self) -> str:
        counts = Counter(each.finding.status for each in self.verdicts)
        parts = [f"{counts[status]} {words}" for status, words in _WORDS.items() if counts[status]]  # type: ignore[index]
        kernels = counted(len({each.kernel for each in self.verdicts}), "kernel")
        return f"{kernels}, {counted(len(self.verdicts), 'check')}" + f": {', '.join(parts)}" * bool(parts)

    def __str__(self) -> str:
        groups: dict[str, list[str]] = {}
        for each in self.verdicts:
            title = " ".join(filter(None, (each.kernel, assignments(each.shape), "on", each.device)))
            lines = groups.setdefault(title + f", launched at {each.launched_at}" * bool(each.launched_at), [])
            config = "all configs" if each.config is None else config_text(each.config) or "(no parameters)"
            lines.append(f"  {_LABELS[each.finding.status]:<10}{config}")
            lines += [f"{'':<12}{line}" for line in str(each.finding).splitlines()]
        lines = [line for title, its in groups.items() for line in (title, *its)]
        return "\n".join(map(plain, [*lines, *(f"note: {each}" for each in self.notes), self.summary]))


def none_fits(findings: Sequence[Finding], device: str) -> Finding | None:
    """The fault of a kernel none of whose configs can be launched."""
    if all(each.status in ("does_not_fit", "excluded") for each in findings):
        return Finding("fault", "fit", f"none of its {counted(len(findings), 'config')} fits {device}")
    return None
