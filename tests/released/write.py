"""Has the code of the last release write `files.tar.gz`, and keeps what that code answers in `answers.json`.

It needs a git clone: `unshare --net --uts sh -c 'ip link set lo up; hostname host; python -m tests.released.write'`.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from tests import corpus
from tests.support import release
from tests.support.networks import Net
from tests.support.project import Project
from tests.support.tables import as_csv, made_up

HERE = Path(__file__).parent
COMMANDS = [
    "tune spec.toml --strategy grid",
    "export twice --shape N=8 --to single",
    "export twice --to several",
    "evidence twice --shape N=8 --to evidence --passes 1 --duration 0.01s",
    "import bowl.csv --kernel bowl --db tables.db",
    "train --db tables.db --to policy.pt --time 5s",
    "compile net.onnx --to model",
]

with release.checkout() as tree, tempfile.TemporaryDirectory(prefix="kernelfarm") as folder, Project(folder) as project:
    # The only edits to the release: it sees, and builds for, the oldest x86-64 CPU.
    (tree / "cpuinfo").write_text("model name: Baseline x86-64\nflags: sse sse2\n")
    for name, old, new in (
        ("workers/runners/cpu_device.py", "/proc/cpuinfo", str(tree / "cpuinfo")),
        ("workers/toolchains/c.py", "-march=native", "-march=x86-64"),
    ):
        (tree / name).write_text((tree / name).read_text().replace(old, new))
    project.env |= {"PYTHONPATH": str(tree), "FARM_CACHE": str(tree / "cache"), "RAY_USAGE_STATS_ENABLED": "0"}
    project.env["PWD"] = "/proc/self/cwd"  # the folder that gcc records in debug information
    project.spec(shapes=[{"N": 8}, {"N": 24}], params={"MICROSECONDS": [90, 30]})
    project.write("bowl.csv", as_csv(made_up("gpu", 0, 40)))
    project.write("kernel.ptx", str(corpus.nvcc_cases()[0].module))
    net = Net()
    net.save(project.folder / "net.onnx", net.op("Relu", net.dense(net.input("x", ["N", 8]), 8, 4)))
    for line in COMMANDS:
        project.farm(*line.split(), program=(sys.executable, "-P", "-m", "farm"))
    with tarfile.open(HERE / "files.tar.gz", "w:gz") as archive:
        for path in sorted(project.folder.iterdir()):
            if not path.name.startswith(("tables.db", "__pycache__")):
                archive.add(path, path.name)
    answers = json.loads(project.farm(HERE / "answers.py", program=(sys.executable, "-P")).stdout)
    lines = (f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items())
    (HERE / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
