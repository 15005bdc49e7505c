"""A call of a Triton kernel as a problem for the scheduler."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farm.records.candidate import Candidate, Config, Value
from farm.records.device import DeviceType
from farm.records.digest import digest
from farm.records.errors import FarmError, NoResultError
from farm.records.job import BuildJob, Sources
from farm.records.kernel import Arg, Geometry, Launch, is_inexact
from farm.records.task import Task
from farm.search.listed import ConfigList
from farm.search.space import Space
from farm.spec.kernel import METHOD_VERSION, Kernel
from farm.spec.problem import Problem
from farm.spec.schema import KernelSpec, validated
from farm.targets.triton import portable
from farm.targets.triton.keys import as_value
from farm.targets.triton.toolchain import CALL, FUNCTION
from farm.triton.call import Call
from farm.workers.compare import RTOL
from farm.workers.data_source import DataSource
from farm.workers.pickling import pickled_function

_MOST_UNFIT = 256
_BUILD_TIMEOUT_S = 300.0  # a large tile that spills can keep the compiler busy for minutes


def version_of(call: Call) -> str:
    """The data is left out: a script may draw other values in each run."""
    reference = getattr(call.autotuner, "reference", None)
    return digest(METHOD_VERSION, call.source_key, reference and pickled_function("reference", reference).key)


def space_key(call: Call, transforms: bool) -> str:
    own = [getattr(call.autotuner, name, None) for name in ("params", "constraints", "trials", "time")]
    params = {name: list(map(as_value, values)) for name, values in (own[0] or {}).items()}
    constraints = [
        each if isinstance(each, str) else pickled_function("constraints", each).key for each in own[1] or ()
    ]
    return digest(list(call.listed), params, constraints, own[2:], transforms, call.outline)


def rtol_of(call: Call, args: tuple[Arg, ...]) -> float | None:
    """That of the least precise type that the kernel computes with: configs round at other places."""
    if not any(arg.is_output and is_inexact(arg.dtype) for arg in args):
        return None
    dtypes = [arg.dtype for arg in args if is_inexact(arg.dtype)]
    inputs_only = {each for each in dtypes if "float8" in each} - {arg.dtype for arg in args if arg.is_output}
    dtypes = ["bfloat16" if each in inputs_only else each for each in dtypes]
    # A product of float32 is TF32 unless the kernel says otherwise, and that has the digits of float16.
    return max(RTOL["float16" if each == "float32" and call.accesses.has_products else each] for each in dtypes)


class _CallKernel(Kernel):
    def __init__(self, call: Call, args: tuple[Arg, ...], transforms: bool) -> None:
        self._call, autotuner, path = call, call.autotuner, Path(call.function.fn.__code__.co_filename)
        keys = {"name": call.function.__name__, "target": "triton", "transforms": transforms}
        keys["measure"] = {"rtol": rtol_of(call, args), "build_timeout_s": _BUILD_TIMEOUT_S}
        if hasattr(autotuner, "params"):
            keys["params"] = {name: list(map(as_value, values)) for name, values in autotuner.params.items()}
            keys["constraints"] = autotuner.constraints
        reference = getattr(autotuner, "reference", None)
        reference = reference and dataclasses.replace(
            pickled_function("reference", reference), pickled=portable.dumps(call.reference(reference))
        )
        files = [path] if path.is_file() else []
        super().__init__(validated(KernelSpec, keys), reference=reference, path=next(iter(files), None), files=files)
        self.label = self.spec.name

    @property
    def warnings(self) -> list[str]:
        return []

    def _version(self) -> str:
        return version_of(self._call)


class CallProblem(Problem):
    """`unfit` has, by a device's name, the configs that cannot be the default there: they do not compile or fit."""

    def __init__(self, call: Call, transforms: bool) -> None:
        self._call, self.shape, self.args = call, call.shape, call.args()
        self.kernel, self._generated, self._amounts = _CallKernel(call, self.args, transforms), None, {}
        self.unfit: defaultdict[str, set[Candidate]] = defaultdict(call.unfit.copy)
        self._function = portable.dumps(call.function)
        # Constraints may use any scalar that the call passes.
        self._scalars: Config = {name: each for name, each in call.named.items() if isinstance(each, int | float | str)}

    @property
    def data_source(self) -> DataSource:
        supplied = {each.name: each.values for each in self._call.storages.values()}
        return DataSource({arg.name: supplied[arg.name] for arg in self.args if arg.is_supplied}, self.kernel.reference)

    @property
    def _variables(self) -> Config:
        return {**self.shape, **self._scalars}

    @property
    def whole_space(self) -> Space:
        """Of a kernel with `params`."""
        return self._any_device

    def configs(self) -> Iterator[dict[str, Value]]:
        """The default first."""
        call = self._call
        return (
            (dict(zip(call.parameters, values, strict=True)) for values in call.listed)
            if call.listed
            else iter(self._any_device)
        )

    def obstacle(self) -> str | None:
        """Why none of its configs can be tried on copies of its tensors."""
        if reason := self._call.obstacle:
            return reason
        for config in itertools.islice(self.configs(), _MOST_UNFIT):
            try:
                self._call.invocation(config)
                return None
            except FarmError as error:
                reason = reason or str(error)
        return reason

    def settle_default(self) -> Config:
        """The first config that compiles and fits the script's own device. Triton, too, passes over the others."""
        failure = None
        for config in itertools.islice(self.configs(), _MOST_UNFIT):
            try:
                _ = self._call.warmed_up(config).run  # which loads it
                return config
            except Exception as error:
                failure = failure or error
                self._call.unfit.add(Candidate.of(config))
        raise NoResultError(f"{self}: no config that was tried compiles and fits; the first: {failure}")

    def space(self, device_type: DeviceType) -> Space:
        call, unfit = self._call, self.unfit[device_type.device.name]
        listed = list(self.configs()) if call.listed else []
        if listed:
            self.require_room(device_type.device.memory_bytes, f"the memory of {device_type.device.name}")
        space = ConfigList(listed) if listed else super().space(device_type)
        if Candidate.of(space.default) in unfit:
            others = (each for each in listed or space if Candidate.of(each) not in unfit)
            space.default = space.listed_default = next(others, space.default)
        return space

    def release(self) -> None:
        """All that it has came with the call."""

    def task(self, device_type: DeviceType) -> Task:
        task = super().task(device_type)
        spec: dict[str, Any] = {**task.spec, "space_key": space_key(self._call, self.kernel.searches_transforms)}
        if self._call.listed:
            columns = zip(*self._call.listed, strict=True)
            spec["params"] = {
                name: list(dict.fromkeys(its)) for name, its in zip(self._call.parameters, columns, strict=True)
            }
        return dataclasses.replace(task, spec=spec, revision=self._call.revision)

    def build_job(self, candidate: Candidate, device_type: DeviceType, debuggable: bool = False) -> BuildJob:
        call, kernel = self._call, self.kernel
        arguments, grid, fills = call.invocation(candidate.config)
        return BuildJob(
            target="triton",
            toolchain=device_type.toolchain,
            arch=device_type.device.arch,
            device=device_type.device.name,
            sources=Sources(call.function.src.encode(), {FUNCTION: self._function, CALL: arguments}),
            launches=(Launch("", kernel.spec.name, (), Geometry(grid, (1, 1, 1)), fills),),
            macros={"source_key": call.source_key},
            args=self.args,
            timeout_s=kernel.build_timeout_s,
            transforms=candidate.transforms if kernel.searches_transforms else None,
        )
