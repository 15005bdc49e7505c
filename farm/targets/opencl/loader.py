"""`farm.load` for the target opencl."""

import contextlib
from collections.abc import Iterator, Mapping

from farm.targets.loader import CopyingLoader
from farm.targets.opencl import platforms
from farm.workers.arrays import Array, as_bytes


class OpenClLoader(CopyingLoader):
    """Builds an exported OpenCL kernel from its source, and calls it."""

    @staticmethod
    def device_names(gpu: int | None) -> list[str]:
        return list(map(platforms.name_of, platforms.handles()))

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        with super()._failing(), platforms.failing_as("launch_error"):
            yield

    def _open(self) -> None:
        cl, export = platforms.api(), self._export
        context = platforms.context_of(export.device)
        self._queue, self._program = (cl.CommandQueue(context), platforms.program_from_source(context, export.files))

    def _allocate(self) -> None:
        cl, export = platforms.api(), self._export
        sizes = {arg.name: arg.nbytes for arg in export.args if arg.is_buffer} | export.scratch
        self._buffers = {
            name: cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size) for name, size in sizes.items()
        }
        self._kernels = [cl.Kernel(self._program, launch.function) for launch in export.launches]

    def _run(self, values: Mapping[str, Array]) -> None:
        cl, contents = platforms.api(), {name: as_bytes(value) for name, value in values.items()}
        for name in contents.keys() & self._buffers.keys():
            cl.enqueue_copy(self._queue, self._buffers[name], contents[name])
        for kernel, launch in zip(self._kernels, self._export.launches, strict=True):
            platforms.bind(kernel, launch, contents | self._buffers)
            platforms.enqueue(self._queue, kernel, launch)
        for name in (arg.name for arg in self._export.args if arg.is_output):
            cl.enqueue_copy(self._queue, contents[name], self._buffers[name])


LOADER = OpenClLoader
