"""A user's folder, and the `farm` command run in it."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
KERNELS = ROOT / "tests" / "kernels"
_SCRIPT = Path(sys.executable).with_name("farm")
FARM = (str(_SCRIPT),) if _SCRIPT.exists() else (sys.executable, "-P", "-m", "farm")  # `make gpu` installs no script

DOUBLE_ARGS = [
    {"name": "y", "dtype": "float32", "shape": ["N"], "role": "out"},
    {"name": "x", "dtype": "float32", "shape": ["N"]},
]


def toml(value, top=True):
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {toml(item, False)}" for key, item in value.items() if item is not None]
        return "\n".join(pairs) + "\n" if top else "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ", ".join(toml(item, False) for item in value) + "]"
    return json.dumps(value)


def wait_until(condition, timeout_s=60, what="the condition"):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def matching(processes, test):
    """The processes that pass `test`. One that ends while it is looked at does not."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] if test(process) else []
    return found


def named(processes, *names):
    return matching(processes, lambda process: process.name() in names)


def stored(project, query="SELECT count(*) FROM farm_trials"):
    try:
        with sqlite3.connect(f"file:{project.folder}/farm.db?mode=ro", uri=True) as connection:
            return connection.execute(query).fetchall()
    except sqlite3.OperationalError:
        return [(0,)]


def values(trials, name="MICROSECONDS"):
    return [trial["config"][name] for trial in trials]


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        # Every process that a command starts inherits this, so we can find them all, and touch no others.
        self._mark = uuid.uuid4().hex
        # Ray would overwrite a worker's environment with its title.
        self.env = {"KERNELFARM_TEST_MARK": self._mark, "SPT_NOENV": "1"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def spec(self, kernel="paced.c", file="spec.toml", **keys):
        """A spec of y = 2 x on a kernel from tests/kernels. A key that is None is left out."""
        for name in (kernel, "reference.py"):
            if name and not (self.folder / name).exists():
                shutil.copy(KERNELS / name, self.folder)
        usual = {
            "name": "twice",
            "target": "c",
            "source": kernel,
            "entry": "twice",
            "reference": "reference.py:twice",
            "shapes": [{"N": 1000}],
            "params": {"MICROSECONDS": [900, 300, 600]} if kernel == "paced.c" else None,
            "args": DOUBLE_ARGS,
        }
        return self.write(file, toml(usual | keys))

    def start(self, *arguments, program=FARM, env=None):
        return subprocess.Popen(
            [*program, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **self.env, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def farm(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=240)
        assert "Traceback" not in stderr, stderr
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def json(self, *arguments, **options):
        return json.loads(self.farm(*arguments, "--json", **options).stdout)

    def searched(self, *arguments):
        return [trial for trial in self.json("trials", *arguments) if trial["purpose"] == "search"]

    def await_end(self, timeout_s):
        deadline = time.monotonic() + timeout_s
        while left := self.processes():
            assert time.monotonic() < deadline, [each.as_dict(["ppid", "status", "cmdline"]) for each in left]
            time.sleep(0.05)

    def processes(self):
        return matching(psutil.process_iter(), lambda each: each.environ().get("KERNELFARM_TEST_MARK") == self._mark)
