"""What `--device` picks."""

from typing import TYPE_CHECKING

from records.device import LIMITS
from records.errors import FarmError

if TYPE_CHECKING:
    from workers.cluster.messages import Roster


def matches(wanted: str | None, kind: str, name: str) -> bool:
    """`wanted` is a kind of device, or any part of a name, in any letter case."""
    if wanted is None:
        return True
    wanted = wanted.strip().casefold()
    return wanted == kind if wanted in LIMITS else wanted in name.casefold()


def require_kind(wanted: str | None, target: str, kind: str) -> None:
    if wanted is not None and wanted.lower() in LIMITS and wanted.lower() != kind:
        raise FarmError(f"--device {wanted} cannot run the target {target!r}; use --device {kind}")


def no_device(target: str, wanted: str | None, roster: "Roster") -> FarmError:
    if names := sorted({pool.model.device.name for pool in roster.pools.values()}):
        return FarmError(f"--device {wanted!r} matches none of the devices for {target}: {'; '.join(names)}")
    causes = "".join(f"\n  {problem}" for problem in roster.problems) or "\n  no node offers Ray a CPU or a GPU"
    return FarmError(f"cannot build and run {target} kernels:{causes}\n`farm doctor` shows what is installed.")
