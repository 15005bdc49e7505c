"""Test hosts: each has its own network, processes, host name, /tmp and home, and reaches only the others."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.project import ROOT, wait_until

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


def require(*programs):
    missing = [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]
    if missing or os.geteuid() != 0:
        reason = f"needs {', '.join(missing)}" if missing else "needs root, to make network namespaces"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Host:
    def __init__(self, name, address):
        self.address = address
        self.env = {
            "HOME": HOME,
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG": "C.UTF-8",
            "PYTHONDONTWRITEBYTECODE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
        }
        isolate = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._outside = subprocess.Popen(
            [*isolate, "setpriv", "--pdeathsig", "keep", "bash", "-c", _BOOT, "boot", ROOT, sys.prefix, name, address],
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._outside.stdout.readline() == "ready\n"
        self._init = psutil.Process(self._outside.pid).children()[0]
        self.pid = self._init.pid
        exports = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in self.env.items())
        for profile in (".bashrc", ".bash_profile"):
            self.path(f"{HOME}/{profile}").write_text(exports)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.power_off()

    def power_off(self):
        """With its first process, all that a host runs ends."""
        if self._outside.poll() is None:
            self._init.kill()
            self._outside.communicate()

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")

    def start(self, script, **env):
        enter = ["nsenter", "--target", str(self.pid), "--net", "--mount", "--uts", "--pid"]
        return subprocess.Popen(
            [*enter, "bash", "-c", f"cd; {script}"],
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, script, status=0, **env):
        process = self.start(script, **env)
        stdout, stderr = process.communicate(timeout=240)
        assert process.returncode == status, f"{script}\n{stdout[-3000:]}\n{stderr[-3000:]}"
        return stdout

    def processes(self):
        return self._init.children(recursive=True)

    def await_port(self, port):
        wait_until(lambda: f":{port} " in self.run("ss -ltn"), what=f"port {port}")


def connect(hub, *others):
    """Join hosts by a bridge in `hub`. The default route, which Ray looks for, leads nowhere else."""
    hub.run(f"ip link add lan type bridge && ip addr add {hub.address}/24 dev lan && ip link set lan up")
    hub.run("ip route add default dev lan")
    for index, host in enumerate(others):
        ends = f"port{index} netns {hub.pid} type veth peer name lan netns {host.pid}"
        subprocess.run(["ip", "link", "add", *ends.split()], check=True)
        hub.run(f"ip link set port{index} master lan up")
        host.run(f"ip addr add {host.address}/24 dev lan && ip link set lan up && ip route add default dev lan")
