"""Prepares workloads' data on the coordinator's machine, where the user's reference and its imports are."""

from pathlib import Path

from records.errors import FarmError, PassingError
from records.kernel import Workload
from records.measurement import WorkerError
from workers import sandboxed
from workers.sandbox.forkserver import ForkServer
from workers.sandbox.sandbox import ChildError, Sandbox

REFERENCE_TIMEOUT_S = 600.0


class DataMaker:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._server = ForkServer(["workers.sandboxed"])

    def make(self, workload: Workload, reference: tuple[Path, str] | None, operator: str | None = None) -> None:
        """Write the workload's folder. It blocks, and `close` from another thread ends it."""
        sandbox = Sandbox(self._server)
        try:
            folder = self._folder / workload.key
            sandbox.call(
                sandboxed.write_data,
                workload,
                reference,
                operator,
                folder,
                timeout_s=REFERENCE_TIMEOUT_S,
                yielding=True,
            )
        except ChildError as error:
            kind = PassingError if error.killed else FarmError
            work = "reference: it" if reference else "op: evaluating it" if operator else "args: making their data"
            raise kind(f"{work} {error}") from None
        except WorkerError as error:
            raise PassingError(f"args: cannot write their data under {self._folder}: {error}") from None
        finally:
            sandbox.discard()

    def close(self) -> None:
        self._server.close()
