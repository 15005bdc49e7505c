"""Gives an exported function with its winner's config bound."""

import contextlib
import importlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.kernel import Arg
from farm.records.measurement import CandidateError
from farm.targets.binding import bind, require_layout, returned, shape_of
from farm.targets.cuda.libcuda import driver
from farm.targets.loader import Loader
from farm.targets.python import TARGET
from farm.targets.python.arrays import Arrays, address_of, arrays_of, dtype_name, is_array, to_host
from farm.targets.python.calling import Bound, scalar_value
from farm.targets.python.function import DESCRIPTION, Description, imported, unpacked
from farm.workers import host_cpu
from farm.workers.arrays import filled, is_tensor, shaped


def _gpu_of(value: Any) -> int | None:
    if is_tensor(value):
        return int(value.device.index) if value.is_cuda else None
    return driver().device_of(address_of(value)) if hasattr(value, "__cuda_array_interface__") else None


def _is_for_gpus(export: Export) -> bool:
    return str(export.assumes["arch"]).startswith("sm_")


def _gpus() -> int:
    with contextlib.suppress(FarmError):
        return driver().device_count()
    return 0


class FunctionLoader(Loader):
    """Takes the inputs, as any loaded kernel does, or else all the function's own arguments. It returns the outputs."""

    def __init__(self, export: Export) -> None:
        try:
            description = Description.of(export.files)
        except (ValueError, TypeError):
            raise FarmError(f"the {DESCRIPTION} of {export.name} is damaged; export the kernel again") from None
        self._export, self._kind, self._folder = export, description.arrays, tempfile.TemporaryDirectory()
        try:
            function = imported(export.files, unpacked(export.files, Path(self._folder.name)))
        except ImportError as error:
            raise FarmError(f"{export.name} cannot run here: {error}") from None
        self._bound = Bound(function, description.config, export.args)
        self.config = description.config

    def __call__(self, *given: Any) -> Any:
        export, bound = self._export, self._bound
        is_whole = len(given) == len(bound.passed) and any(not arg.is_input for arg in bound.passed)
        whole = {arg.name: each for arg, each in zip(bound.passed, given, strict=True)} if is_whole else {}
        given_values = whole | bind(
            export, [whole[arg.name] for arg in export.args if arg.is_input] if whole else given
        )
        arrays = self._arrays(given)
        with self._on(arrays.gpu):
            values = {arg.name: self._value(arg, given_values.get(arg.name), arrays, is_whole) for arg in bound.passed}
            outcome = bound.function(*(values[arg.name] for arg in bound.passed), **bound.config)
            try:
                results = bound.results(outcome, values)
            except CandidateError as error:
                raise FarmError(f"{export.name}: {error}") from None
            for arg, array in results.items():
                if arg in bound.passed:
                    arrays.assign(values[arg.name], array)
                elif arrays.owns(array) and tuple(array.shape) == arg.shape:
                    values[arg.name] = array
                else:
                    values[arg.name] = arrays.copy(arg, array)
        outputs = [values[arg.name] for arg in bound.outputs]
        is_from_numpy = not any(is_array(each) and not isinstance(each, np.ndarray) for each in given)
        return returned(list(map(to_host, outputs)) if is_from_numpy else outputs)

    def _arrays(self, given: Sequence[Any]) -> Arrays:
        if self._kind == "numpy":
            return arrays_of("numpy", None)
        gpu = next((each for each in map(_gpu_of, given) if each is not None), None)
        return arrays_of(self._kind, 0 if gpu is None and self._needs_a_gpu(given) else gpu)

    def _needs_a_gpu(self, given: Sequence[Any]) -> bool:
        return _is_for_gpus(self._export)

    def _on(self, gpu: int | None) -> contextlib.AbstractContextManager[Any]:
        if gpu is None:
            return contextlib.nullcontext()
        if not (sys.modules["torch"].cuda.is_available() if self._kind == "torch" else _gpus()):
            raise FarmError(f"{self._export.name} was tuned for {self._export.device}, and can use no GPU here")
        if self._kind == "cuda":
            return driver().visiting(gpu)
        cuda = sys.modules[self._kind].cuda
        return (cuda.device if self._kind == "torch" else cuda.Device)(gpu)  # type: ignore[no-any-return]

    def _value(self, arg: Arg, value: Any, arrays: Arrays, is_whole: bool) -> Any:
        if not arg.is_buffer:
            return scalar_value(arg, value)
        if value is None:
            return arrays.new(arg) if arg.fill is None else arrays.copy(arg, shaped(arg, filled(arg)))
        value = value if is_array(value) else np.asarray(value)
        require_layout(arg, dtype_name(value), shape_of(value))
        if arg.role == "in":
            return arrays.contiguous(arg, value)
        if arrays.owns(value) and arrays.is_plain(value) and (is_whole or arrays.gpu is not None):
            if arg.fill is not None and not arg.is_input:
                arrays.assign(value, shaped(arg, filled(arg)))
            return value
        if is_whole:
            place = "the host" if arrays.gpu is None else "the GPU"
            raise TypeError(f"{arg.name} is written, so it must be a contiguous, aligned {self._kind} array on {place}")
        return arrays.copy(arg, value)

    @staticmethod
    def inputs_among(export: Export, given: Sequence[Any]) -> Sequence[Any]:
        for passed in (export.args, [arg for arg in export.args if arg.role != "out"]):
            if len(given) == len(passed):
                return [each for arg, each in zip(passed, given, strict=True) if arg.is_input]
        return given

    @staticmethod
    def device_of(inputs: Sequence[Any]) -> int:
        """-1 for the host."""
        return next((each for each in map(_gpu_of, inputs) if each is not None), -1)

    @staticmethod
    def device_names(device: int) -> list[str]:
        gpus = [driver().device_name(max(device, 0))] if _gpus() else []
        return gpus if device >= 0 else [host_cpu.describe().name, *gpus]

    @staticmethod
    def can_run(export: Export, device: int) -> bool:
        return not _is_for_gpus(export) or bool(_gpus())

    @staticmethod
    def emulator_for(export: Export) -> "type[Loader] | None":
        return None if _gpus() else _EmulatedLoader


class _EmulatedLoader(FunctionLoader):
    def __init__(self, export: Export) -> None:
        importlib.import_module(str(TARGET.emulator_module)).activate(export.assumes["arch"])
        super().__init__(export)

    def _needs_a_gpu(self, given: Sequence[Any]) -> bool:
        return not any(map(is_tensor, given))  # the emulator takes the host's tensors as they are


LOADER = FunctionLoader
