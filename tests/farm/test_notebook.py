"""`farm.tune` in a real IPython kernel, which is reached through Unix sockets."""

import contextlib
import json
import os
import tempfile

from jupyter_client import KernelManager

SETUP = """
import json, farm, numpy as np
source = "void scale(float *y, const float *x) { for (int i = 0; i < 64; i++) y[i] = FACTOR * x[i]; }"
x = np.arange(64, dtype=np.float32)
"""
TUNE = """
def times(x):
    return 2 * x

(best,) = farm.tune(dict(
    name="scale", target="c", code=source, entry="scale", params={"FACTOR": [2, 3]},
    args=[dict(name="y", data=x, role="out"), dict(name="x", data=x)], reference=lambda x: times(x)))
print(json.dumps([best.version, bool((farm.load(best)(x) == 2 * x).all())]))
"""


@contextlib.contextmanager
def notebook(project):
    """A function that runs a cell, and returns what the cell put out."""
    with tempfile.TemporaryDirectory() as folder:
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel", connection_file=f"{folder}/kernel.json")
        manager.start_kernel(cwd=project.folder, env={**os.environ, **project.env, "IPYTHONDIR": folder})
        client = manager.client()

        def run(cell):
            messages = []
            reply = client.execute_interactive(cell, output_hook=messages.append, timeout=200)["content"]
            assert reply["status"] == "ok", reply
            return [(each["msg_type"], each["content"]) for each in messages]

        try:
            client.start_channels()
            client.wait_for_ready(120)
            run(SETUP)
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def printed(outputs):
    return json.loads("".join(each["text"] for kind, each in outputs if kind == "stream" and each["name"] == "stdout"))


def displays(outputs):
    return [(kind, each) for kind, each in outputs if kind.endswith("display_data")]


def test_progress_and_versions(project):
    with notebook(project) as run:
        outputs = run(TUNE)
        version, is_right = printed(outputs)
        assert is_right
        (first, shown), *updates = displays(outputs)
        assert (first, {kind for kind, _ in updates}) == ("display_data", {"update_display_data"})
        assert all(each["transient"] == shown["transient"] for _, each in updates)
        assert any("<progress" in each["data"]["text/html"] for _, each in updates)
        last = updates[-1][1]["data"]
        assert ("1 wrong_result" in last["text/plain"], "<progress" in last["text/html"]) == (True, False)
        assert printed(run(TUNE)) == [version, True]
    with notebook(project) as run:
        outputs = run("\n\n" + TUNE.replace("times(x)))", "times(x)), progress=False)"))
        assert (printed(outputs), displays(outputs)) == ([version, True], [])
        assert printed(run(TUNE.replace("return 2 * x", "return x + x")))[0] != version
