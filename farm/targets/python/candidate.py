"""One build's function in a sandbox, with views of the runner's buffers as its arguments."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from farm.records.job import Build
from farm.records.kernel import Arg, Method
from farm.targets.python.arrays import arrays_of
from farm.targets.python.calling import Bound, scalar_value
from farm.targets.python.failures import blaming_function, compiling
from farm.targets.python.function import Description, imported, unpacked
from farm.workers.arrays import Bytes


class FunctionCandidate:
    """`memory_of` gives an arg's bytes on the host or, with a `gpu`, its address there."""

    def __init__(
        self,
        build: Build,
        method: Method,
        memory_of: Callable[[Arg], Bytes | int],
        gpu: int | None = None,
        stream: int = 0,
    ) -> None:
        description = Description.of(build.files)
        self.kind, self._file = description.arrays, description.file or Path(description.module).name
        self._args, self._memory_of, self._compile_s = build.args, memory_of, method.build_timeout_s
        self._folder, self._has_run = unpacked(build.files, Path(tempfile.gettempdir())), False
        os.chdir(self._folder)
        with compiling(self._compile_s), blaming_function(self._file, "compile_error"):
            self._arrays = arrays_of(self.kind, gpu, stream)
            self._bound = Bound(imported(build.files, self._folder), description.config, build.args)
        self._values: dict[str, Any] = {}
        self._passed: list[Any] = []
        self.returned: Any = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around some calls. They get new views, since an earlier call may have reshaped its own."""
        with contextlib.nullcontext() if self._has_run else compiling(self._compile_s), blaming_function(self._file):
            self._values = {
                arg.name: self._arrays.view(arg, self._memory_of(arg))
                if arg.is_buffer
                else scalar_value(arg, arg.value)
                for arg in self._args
            }
            self._passed, self._has_run = [self._values[arg.name] for arg in self._bound.passed], True
            yield

    def call(self) -> None:
        self.returned = self._bound.function(*self._passed, **self._bound.config)

    def deliver(self) -> None:
        """Copy what the last call returned to the outputs. That is the farm's work, so it is not timed."""
        self._bound.deliver(self.returned, self._values, self._arrays)
        self.returned = None
