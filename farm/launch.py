"""Runs a `farm` command on a Ray cluster's head node, against that cluster.

    ray submit CLUSTER.yaml farm/launch.py -- sweep SWEEP.toml
    ray job submit --working-dir . -- python -m farm.launch tune SPEC

`ray submit` uploads this one file and runs it in the home folder, so it relies on kernelfarm being
installed there, and on nothing beside it.
"""

import os
import sys
from pathlib import Path


def main() -> None:
    if sys.path and Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:
        del sys.path[0]  # whatever lies beside this file is not to be imported
    try:
        from farm.__main__ import main as farm
    except ImportError as error:
        print(f"farm: error: kernelfarm is not installed for {sys.executable} ({error})", file=sys.stderr)
        sys.exit(2)
    arguments = sys.argv[1:]
    if arguments[:1] in (["tune"], ["sweep"], ["doctor"]):
        arguments[1:1] = ["--address", "auto"]  # an --address of the user's comes later, and wins
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        # A job runs in a folder that Ray deletes afterwards. Use the store that `ray submit` would.
        os.environ.setdefault("FARM_DB", str(Path.home() / "farm.db"))
        arguments[1:1] = ["--summary", str(Path.home())] if arguments[:1] == ["sweep"] else []
    sys.argv[1:] = arguments
    farm()


if __name__ == "__main__":
    main()
