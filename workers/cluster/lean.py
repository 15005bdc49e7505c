"""Leaves out the five services that Ray starts and an embedded farm has no use for.

They take most of Ray's start-up time, and wake up during timings. `ray.init` has no switches for them,
so its functions are replaced; under a Ray that has renamed them, the services simply run.
"""

import shlex
import sys
from typing import Any

_SERVICES = ("start_api_server", "start_monitor", "start_log_monitor")
# The raylet starts its two agents itself, waits until they have told it these ports, and ends if they do.
# So processes that do nothing stand in for them.
_AGENTS = ("--dashboard_agent_command", "--runtime_env_agent_command")
_AGENTS_PORTS = {
    f"{name}_PORT_NAME" for name in "DASHBOARD_AGENT_LISTEN METRICS_AGENT METRICS_EXPORT RUNTIME_ENV_AGENT".split()
}
_NOT_IN_USE = -1
_IDLE = shlex.join([sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"])


def skip_unused_services() -> None:
    """Call it before `ray.init`. No task or actor may then ask for a runtime environment."""
    from ray._private import node

    for service in _SERVICES:
        if hasattr(node.Node, service):
            setattr(node.Node, service, lambda *_, **__: None)
    _skip_agents()


def _skip_agents() -> None:
    from ray import _raylet
    from ray._private import services

    ports = {name for name in dir(_raylet) if name.endswith("_PORT_NAME")} - {"GCS_SERVER_PORT_NAME"}
    persist_port, start = getattr(_raylet, "persist_port", None), getattr(services, "start_ray_process", None)
    if ports != _AGENTS_PORTS or persist_port is None or start is None:
        return

    def start_without_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
        flags = {name: value for name, _, value in (word.partition("=") for word in command)}
        if flags.keys() >= {*_AGENTS, "--session_dir", "--node_id"}:
            for port in ports:
                persist_port(flags["--session_dir"], flags["--node_id"], getattr(_raylet, port), _NOT_IN_USE)
            command = [word for word in command if not word.startswith(_AGENTS)] + [f"{a}={_IDLE}" for a in _AGENTS]
        return start(command, *arguments, **options)

    services.start_ray_process = start_without_agents
