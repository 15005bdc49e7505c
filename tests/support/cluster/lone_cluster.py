"""A Ray cluster on this machine, in a network of its own. Its nodes share the machine's files and devices."""

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

ADDRESS = "10.77.1.1:6379"
_AS_ROOT = ["--user"] if os.geteuid() else []
_ISOLATE = ["unshare", "--net", *_AS_ROOT, *["--map-root-user"] * bool(_AS_ROOT)]
# The default route, which Ray looks for, leads nowhere.
_NETWORK = (
    "ip link set lo up && ip link add lan type bridge && ip addr add 10.77.1.1/24 dev lan && ip link set lan up"
    " && ip route add default dev lan"
)


def lacking() -> str | None:
    """Why one cannot be made here."""
    if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        return f"needs {', '.join(missing)}"
    is_allowed = subprocess.run([*_ISOLATE, "sh", "-c", _NETWORK], capture_output=True).returncode == 0
    return None if is_allowed else "needs the right to make a network namespace"


class LoneCluster(contextlib.ExitStack):
    """`nodes` has the options of each `ray start`. A command reaches it with `enter` before it, and `environment`."""

    def __init__(
        self, nodes: Sequence[str], environment: Mapping[str, str] | None = None, python: str = sys.executable
    ) -> None:
        super().__init__()
        home = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks the clouds' metadata servers
        (home / ".ray").mkdir()
        (home / ".ray" / "auth_token").write_text(secrets.token_hex())
        self.environment = {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
        }
        start = f"{shlex.quote(python)} -m ray.scripts.scripts start --object-store-memory 200000000"
        roles = ["--head --include-dashboard false", *[f"--address {ADDRESS}"] * (len(nodes) - 1)]
        starts = (f"{start} --disable-usage-stats {role} {its} >&2" for role, its in zip(roles, nodes, strict=True))
        with (home / "log").open("w") as log:
            # When its input closes, as it does if this process dies, it ends its own group.
            # The shell itself waits for that, so every process of the cluster exists once it is ready.
            self._first = subprocess.Popen(
                [*_ISOLATE, "sh", "-c", " && ".join([_NETWORK, *starts, "echo ready", "read _"]) + "; kill -9 0"],
                env={**os.environ, **(environment or {}), **self.environment},
                cwd=home,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self._end)
        if self._first.stdout is None or self._first.stdout.readline() != b"ready\n":
            words = (home / "log").read_text()[-3000:]
            self.close()
            raise RuntimeError(f"Ray does not start:\n{words}")
        self.enter = ["nsenter", "--target", str(self._first.pid), "--net", *_AS_ROOT, "--preserve-credentials"]

    def python(self, *arguments: str) -> subprocess.Popen[str]:
        """Start a Python that reaches the cluster. It ends when its input closes, if it reads that."""
        command, environment = [*self.enter, sys.executable, *arguments], {**os.environ, **self.environment}
        return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._first.pid, signal.SIGKILL)
        self._first.communicate()
