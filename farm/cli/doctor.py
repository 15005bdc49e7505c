"""`farm doctor`: what this machine, or a cluster, can build and run, and whether the store opens."""

import asyncio
import contextlib
import platform
from dataclasses import dataclass
from importlib import metadata

from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.records.errors import FarmError
from farm.records.extras import install_line
from farm.targets import HOST, TARGETS
from farm.targets.selection import with_advice
from farm.tuning.executor_client import ExecutorClient
from farm.workers import sandboxed
from farm.workers.executors import executor_at
from farm.workers.executors.messages import ClusterState
from farm.workers.executors.placement import Placement
from farm.workers.node import Node
from farm.workers.sandbox.forkserver import ForkServer
from farm.workers.sandbox.sandbox import ChildError, Sandbox
from farm.workers.scratch import Scratch
from ptxopt.file_cache import default_folder

# Those that no target's own finding covers.
_EXTRAS = {
    "cluster": ("ray", "--address"),
    "postgres": ("psycopg", "a store in Postgres"),
    "learn": ("torch", "a policy"),
    "onnx": ("onnx", "farm compile"),
}
_IMPORT_S = 120.0


@dataclass(frozen=True)
class Diagnosis:
    """One line of `farm doctor`."""

    subject: str
    ok: bool
    detail: str
    needed: bool = False  # whether the farm is of no use without it


def _versions() -> Diagnosis:
    versions = [f"Python {platform.python_version()}"]
    for name in ("kernelfarm", "optuna", "sqlalchemy", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return Diagnosis("versions", True, ", ".join(versions))


def _store(db: str | None) -> Diagnosis:
    try:
        with Database(Location.parse(db), writable=False) as database:
            state = "not created yet" if database.empty else f"kernels: {len(queries.kernels(database))}"
            return Diagnosis("store", True, f"{database.location} ({state})", needed=True)
    except FarmError as error:
        return Diagnosis("store", False, str(error), needed=True)


def _devices(target: str, cluster_state: ClusterState) -> list[Diagnosis]:
    findings = []
    for pool in cluster_state.pools.values():
        device = pool.device_type.device
        driver = f", driver {device.driver}" if device.driver else ""
        limits = ", ".join(f"device_{name}={value}" for name, value in device.limits.items())
        detail = (
            f"{pool.devices} x {device.name}{driver}; {pool.build_slots} cores build with {pool.device_type.toolchain}"
        )
        detail += f"; launches through {device.binding}" * bool(device.binding)
        findings.append(Diagnosis(target, True, f"{detail}\n{limits}"))
    return findings + [Diagnosis(target, False, with_advice(problem)) for problem in cluster_state.problems]


def _here(target: str) -> list[Diagnosis]:
    with contextlib.closing(Node(TARGETS[target])) as node:
        report = node.report()
    placement = Placement(TARGETS[target], [report])
    idle = [Diagnosis(f"{target} compiler", True, report.toolchain)] if report.toolchain and not report.devices else []
    return idle + _devices(target, ClusterState(placement.pools, 1, placement.problems(report)))


def _extras() -> list[Diagnosis]:
    """Each is imported in a process of its own, which a broken one may well crash."""
    findings = []
    with contextlib.closing(ForkServer(["farm.workers.sandboxed"])) as server:
        for extra, (module, needed_by) in _EXTRAS.items():
            sandbox = Sandbox(server)
            try:
                version = sandbox.call(sandboxed.version_of_extra, module, extra, needed_by, timeout_s=_IMPORT_S)
                findings.append(Diagnosis(extra, True, f"{module} {version}"))
            except FarmError as error:
                findings.append(Diagnosis(extra, False, str(error)))
            except ChildError as error:
                findings.append(Diagnosis(extra, False, f"importing {module} {error}; {install_line(extra)}"))
            finally:
                sandbox.discard()
    return findings


async def _cluster_state(target: str, address: str | None, ships_code: bool = False) -> ClusterState:
    with (
        contextlib.closing(Scratch()) as scratch,
        contextlib.closing(
            ExecutorClient(TARGETS[target], None, executor_at(address, None, ships_code), scratch.path, lambda _: None)
        ) as client,
    ):
        return await client.next_state()


def examine(db: str | None, address: str | None, ships_code: bool = False) -> list[Diagnosis]:
    findings = [_versions(), _store(db), Diagnosis("build cache", True, str(default_folder()))]
    try:
        if address is None:
            findings += [finding for target in TARGETS for finding in _here(target)]
            findings += _extras()
            asyncio.run(_cluster_state(HOST.name, None))
            findings.append(Diagnosis("workers", True, "local processes start", needed=True))
        else:
            for target in TARGETS:
                cluster_state = asyncio.run(_cluster_state(target, address, ships_code))
                findings += _devices(target, cluster_state)
            findings.append(Diagnosis("ray", True, f"{address}: workers on {cluster_state.nodes} nodes", needed=True))
    except FarmError as error:
        return [*findings, Diagnosis("ray" if address else "workers", False, str(error), needed=True)]
    if not any(finding.ok and finding.subject in TARGETS.keys() - {"python"} for finding in findings):
        findings.append(Diagnosis("targets", False, "only Python functions can be tuned, and no kernel", needed=True))
    return findings
