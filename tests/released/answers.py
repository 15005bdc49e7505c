"""Prints what the `farm` on the path answers about the released files in this folder. It uses only documented names."""

import ctypes
import hashlib
import json
import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np

import farm

COMMANDS = {
    "best": "best",
    "nearest": "best twice --shape N=10 --nearest",
    "trials": "trials twice",
    "replay": "replay bowl.csv --kernel bowl --strategy rl --policy policy.pt --trials 6 --seeds 2",
    "predict": "ptx predict kernel.ptx --policy policy.pt",
    # Without --force, these replace only what they recognise as their own output.
    "export": "export twice --shape N=8 --to single",
    "evidence": "evidence twice --shape N=8 --to evidence --passes 1 --duration 0.01s",
}


def command(line):
    return json.loads(subprocess.check_output([sys.executable, "-P", "-m", "farm", *line.split(), "--json"]))


x, y = np.frombuffer(mmap.mmap(-1, 512), np.float32).reshape(2, 64)[:, :24]  # aligned, as the dispatcher requires
x[:] = np.arange(24) - 5
status = ctypes.CDLL("several/kernel.so").twice_dispatch(ctypes.c_int64(24), y.ctypes, x.ctypes)
found = {
    "single": farm.load("single")(x[:8]).tolist(),
    "several": [farm.load("several")(x[:size]).tolist() for size in (8, 24)],
    "dispatcher": [status, y.tolist()],
    "model": farm.load("model")(x.reshape(3, 8)).tolist(),
    **{name: command(line) for name, line in COMMANDS.items()},
    "exported_binary": hashlib.sha256(Path("single/kernel.so").read_bytes()).hexdigest(),
}
for measured_anew in ("run", "power", "throughput", "gates"):
    del found["evidence"][measured_anew]
print(json.dumps(found))
