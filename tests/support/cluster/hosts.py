"""Hosts within one machine: each has its own network, processes, name, /tmp and home, and sees only the others."""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Self

import psutil

from tests.support.project import ROOT

HOME = "/tmp/home"

# The checkout and the interpreter stay visible even if they lie below /tmp.
_BOOT = f"""
set -e
exec 3<"$1" 4<"$2"
mount -t tmpfs tmpfs /tmp
mkdir -p "$1" "$2" {HOME} /run/sshd
mount --no-canonicalize --rbind /proc/self/fd/3 "$1"
mount --no-canonicalize --rbind /proc/self/fd/4 "$2"
sed 's|^root:.*|root:x:0:0:root:{HOME}:/bin/bash|' /etc/passwd > /tmp/passwd
mount --bind /tmp/passwd /etc/passwd
hostname "$3"
printf '127.0.0.1 localhost\\n%s %s\\n' "$4" "$3" > /tmp/hosts
mount --bind /tmp/hosts /etc/hosts
ip link set lo up
echo '{{}}' > {HOME}/ray_bootstrap_config.yaml
echo ready
while :; do sleep 1000 & wait; done
"""


def lacking(*programs: str) -> str | None:
    """Why hosts that run these programs cannot be made here."""
    if missing := [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]:
        return f"needs {', '.join(missing)}"
    return "needs root, to make network namespaces" if os.geteuid() else None


class Host:
    def __init__(self, name: str, address: str) -> None:
        self.name, self.address = name, address
        self.env = {
            "HOME": HOME,
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG": "C.UTF-8",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
        }
        isolate = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._outside = subprocess.Popen(
            [*isolate, "setpriv", "--pdeathsig", "keep", "bash", "-c", _BOOT, "boot", ROOT, sys.prefix, name, address],
            stdout=subprocess.PIPE,
            text=True,
        )
        if self._outside.stdout is None or self._outside.stdout.readline() != "ready\n":
            raise RuntimeError(f"the host {name} does not start")
        self._init = psutil.Process(self._outside.pid).children()[0]
        self.pid = self._init.pid
        exports = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in self.env.items())
        for profile in (".bashrc", ".bash_profile"):
            self.path(f"{HOME}/{profile}").write_text(exports)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.power_off()

    def power_off(self) -> None:
        """With its first process, all that a host runs ends."""
        if self._outside.poll() is None:
            self._init.kill()
            self._outside.communicate()

    def path(self, inside: str) -> Path:
        return Path(f"/proc/{self.pid}/root{inside}")

    def start(self, script: str, **env: str) -> subprocess.Popen[str]:
        enter = ["nsenter", "--target", str(self.pid), "--net", "--mount", "--uts", "--pid"]
        return subprocess.Popen(
            [*enter, "bash", "-c", f"cd; {script}"],
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, script: str, status: int = 0, **env: str) -> str:
        process = self.start(script, **env)
        stdout, stderr = process.communicate(timeout=240)
        if process.returncode != status:
            raise RuntimeError(f"{script}: status {process.returncode}\n{stdout[-3000:]}\n{stderr[-3000:]}")
        return stdout

    def processes(self) -> list[psutil.Process]:
        """All but its first. Those that `start` runs have their parent outside, so they are found by namespace."""
        found, namespace = [], os.readlink(f"/proc/{self.pid}/ns/pid")
        for pid in set(psutil.pids()) - {self.pid}:
            with contextlib.suppress(OSError, psutil.Error):
                found += [psutil.Process(pid)] if os.readlink(f"/proc/{pid}/ns/pid") == namespace else []
        return found


def connect(hub: Host, *others: Host) -> None:
    """Join hosts by a bridge in `hub`, with one Ray token. The default route, which Ray looks for, leads nowhere."""
    token = secrets.token_hex()
    for host in (hub, *others):
        host.run(f"mkdir .ray && echo {token} > .ray/auth_token")
    hub.run(f"ip link add lan type bridge && ip addr add {hub.address}/24 dev lan && ip link set lan up")
    hub.run("ip route add default dev lan")
    for index, host in enumerate(others):
        ends = f"port{index} netns {hub.pid} type veth peer name lan netns {host.pid}"
        subprocess.run(["ip", "link", "add", *ends.split()], check=True)
        hub.run(f"ip link set port{index} master lan up")
        host.run(f"ip addr add {host.address}/24 dev lan && ip link set lan up && ip route add default dev lan")
