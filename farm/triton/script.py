"""Runs a script in this process, as `python script.py` would."""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from farm.records.errors import FarmError
from farm.records.extras import import_extra


def require_triton(needed_by: str) -> None:
    for module in ("torch", "triton"):
        import_extra(module, "triton", needed_by)
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise FarmError("TRITON_INTERPRET is set, so Triton would compile nothing; unset it")


def run_script(path: Path, arguments: Sequence[str]) -> int:
    """Returns its exit status. A `FarmError` that it does not catch is raised; any other error is printed."""
    if not path.is_file():
        raise FarmError(f"{path} does not exist")
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        runpy.run_path(str(path.absolute()), run_name="__main__")
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
        return end.code if isinstance(end.code, int) else int(end.code is not None)
    except FarmError:
        raise
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(path.absolute()):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0
