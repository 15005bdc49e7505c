"""A kernel at one shape: its arguments as numbers and, given a device model, its space and its build jobs."""

import contextlib
import dataclasses
import functools
import itertools
import math
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence

from farm.records.candidate import Candidate, Config, Shape, Value, assignments
from farm.records.device import DeviceType
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, code_digest
from farm.records.kernel import Arg, Launch, Method
from farm.records.ranges import Sizing
from farm.records.task import Task
from farm.runtime import sizing
from farm.search.bounds import must_hold
from farm.search.expression import Expression, ExpressionError
from farm.search.function_constraint import FunctionConstraint
from farm.search.solver import holds, interval_of
from farm.search.space import EmptySpaceError, Space
from farm.search.tracing import as_expression
from farm.spec.generator import Generated
from farm.spec.kernel import Kernel
from farm.spec.sizing import sizing_of
from farm.text.formatting import size_text
from farm.workers.data_source import DataSource
from farm.workers.host_cpu import memory_bytes

_SIBLINGS, _MOST_DIVIDED = 16, 256
_RECORDED_SHAPES = 64  # each task has a copy of the spec, so with all of them the store would grow with their square


class Problem:
    """A kernel at one shape. Making one checks all that can be checked without a device.

    One that `is_deferred` holds nothing but the two, and is not checked, until it is needed.
    """

    is_checked = True

    def __init__(self, kernel: Kernel, shape: Shape, is_deferred: bool = False) -> None:
        self.kernel, self.shape, self.is_checked = kernel, shape, False
        if not is_deferred:
            self.check()

    def check(self) -> None:
        _ = self._generated, self._any_device, self.args, self._amounts
        kernel, shape, default = self.kernel, self.shape, self._any_device.default
        with kernel.blamed():
            if self._generated:
                fixed = {name: value for name, value in shape.items() if name not in kernel.dynamic}
                self._generated.check_schedule({**fixed, **default})
            launch_names = {
                name for each in kernel.launches for part in each.formulas for name in part.expression.names
            }
            if launch_names.isdisjoint(kernel.limit_names):
                self._launches({**shape, **default}, {})
        self.is_checked = True

    def release(self) -> None:
        """Free what can be worked out again. It then is as if deferred."""
        self.is_checked = False
        for name in ("_generated", "_any_device", "args", "_amounts"):
            vars(self).pop(name, None)

    @functools.cached_property
    def _generated(self) -> Generated | None:
        with self.kernel.blamed():
            return self.kernel.generator.at(self.kernel.spec, self.shape) if self.kernel.generator else None

    @functools.cached_property
    def _any_device(self) -> Space:
        if self.kernel.has_derived_space:
            return self._space({}, [], {})
        return self._space(params := self.kernel.spec.params, self._written_constraints(params), {})

    @functools.cached_property
    def args(self) -> tuple[Arg, ...]:
        """Where a scalar depends on the config, the reference gets the default's."""
        default = self._any_device.default
        with self.kernel.blamed():
            return self._args(default)

    @functools.cached_property
    def _amounts(self) -> dict[str, float]:
        own = {"flops": self._generated.flops} if self._generated and self._generated.flops else {}
        with self.kernel.blamed():
            return own | {key: float(formula.number(self.shape)) for key, formula in self.kernel.amounts.items()}

    def __str__(self) -> str:
        return f"{self.kernel.spec.name} {assignments(self.shape)}".strip()

    @property
    def _variables(self) -> Config:
        """What constraints may use beside the parameters and the device's limits."""
        return self.shape

    @property
    def operator(self) -> str | None:
        """A generated kernel's, as JSON."""
        return self._generated.text if self._generated else None

    @property
    def method(self) -> Method:
        """The kernel's, with a generated operator's own tolerance unless the spec sets one."""
        method = self.kernel.method
        return (
            dataclasses.replace(method, rtol=self._generated.rtol)
            if self._generated and method.rtol is None
            else method
        )

    @property
    def data_source(self) -> DataSource:
        kernel = self.kernel
        functions = (kernel.inputs, kernel.verify)
        return DataSource(kernel.data, kernel.reference, self.operator, *functions, self.shape, kernel.expected)

    def require_room(self, available_bytes: int, where: str, with_data_only: bool = False) -> None:
        arrays = [arg for arg in self.args if arg.has_data or (arg.shape is not None and not with_data_only)]
        if (total := sum(arg.nbytes for arg in arrays)) > available_bytes:
            largest = max(arrays, key=lambda arg: arg.nbytes)
            raise FarmError(
                f"{self.kernel.label}: args.{largest.name} takes {size_text(largest.nbytes)}, and all arguments "
                f"{size_text(total)}, but {where} is {size_text(available_bytes)}; choose a smaller shape"
            )

    def require_room_here(self, runs_here: bool) -> None:
        if runs_here or self.kernel.has_reference:
            self.require_room(memory_bytes(), "this machine's memory")
        temp = tempfile.gettempdir()
        self.require_room(shutil.disk_usage(temp).free, f"the free space in {temp}", with_data_only=True)

    def space(self, device_type: DeviceType) -> Space:
        """Raises `FarmError` if the kernel cannot run on this model at this shape."""
        device, threads = device_type.device, self.kernel.spec.measure.threads
        self.require_room(device.memory_bytes, f"the memory of {device.name}")
        self.kernel.require_device(device)
        if self.kernel.method.objective == "energy" and not device.measures_energy:
            raise FarmError(
                f'{self.kernel.label}: measure.objective is "energy", but {device.name} cannot measure energy; '
                'that needs a GPU whose NVML reports energy or power, or else use "time"'
            )
        if isinstance(threads, int) and threads > device.cores:
            raise FarmError(
                f"{self.kernel.label}: measure.threads is {threads}, but {device.name} has {device.cores} cores"
            )
        if not device.limits.get("float64", True) and (wide := [a.name for a in self.args if a.dtype == "float64"]):
            raise FarmError(
                f"{self.kernel.label}: {wide[0]} is float64, which {device.name} does not have; use float32"
            )
        parameters, constraints = self._parameters(device_type), self.constraints(device_type)
        with self.kernel.blamed():
            for constraint in self.kernel.constraints:
                constraint.require_names([*parameters, *self._variables, *self.kernel.limit_names])
        used = {name for constraint in constraints for name in constraint.names}
        if (
            not self._generated
            and used.isdisjoint(self.kernel.limit_names)
            and not self._device_constraints(device_type)
        ):
            return self._any_device
        return self._space(parameters, constraints, self._limits(device_type))

    def constraints(self, device_type: DeviceType) -> list[Expression]:
        derived = self._generated.space(device_type.device.limits).constraints if self._generated else ()
        written = self._written_constraints(self._parameters(device_type))
        return [*written, *map(Expression, derived), *self._device_constraints(device_type)]

    def _parameters(self, device_type: DeviceType) -> Mapping[str, Sequence[Value]]:
        return (
            self._generated.space(device_type.device.limits).parameters if self._generated else self.kernel.spec.params
        )

    def _device_constraints(self, device_type: DeviceType) -> list[Expression]:
        """What the device can launch, where some config may exceed that."""
        kernel, fixed = self.kernel, {**self.shape, **self._limits(device_type)}
        texts = [text for launch in kernel.launches for text in launch.constraints()]
        texts.append(f"({kernel.threads.expression.text}) <= {device_type.device.cores}")
        ranges = {name: interval_of([value]) for name, value in fixed.items()}
        ranges |= {name: interval_of(values) for name, values in kernel.spec.params.items()}
        return [each for each in map(Expression, texts) if not must_hold(each.tree, {**ranges, **kernel.dynamic})]

    def _limits(self, device_type: DeviceType) -> Config:
        limits = {**self.kernel.target.default_limits, **device_type.device.limits}
        return {f"device_{name}": value for name, value in limits.items()}

    def _written_constraints(self, parameters: Collection[str]) -> list[Expression]:
        kernel, fixed = self.kernel, [name for name in self._variables if name not in self.kernel.dynamic]
        with kernel.blamed():
            functions = [
                FunctionConstraint(each, [*parameters, *fixed], kernel.limit_names)
                for each in kernel.spec.constraints
                if callable(each)
            ]
        return [*(each.expression for each in kernel.constraints), *functions, *kernel.needs]

    def broken_constraint(self, config: Config, device_type: DeviceType) -> Expression | None:
        """Of the spec's own. A derived one only steers the search."""
        names = {**self.shape, **self._limits(device_type), **config}
        try:
            return next((each for each in self._written_constraints(config) if not holds(each, names)), None)
        except ExpressionError as error:
            raise FarmError(f"{self.kernel.label}: constraints: {error}") from None

    def task(self, device_type: DeviceType) -> Task:
        spec = self.kernel.spec
        record = spec.model_dump(exclude_none=True, exclude={"shapes"}) | {"shapes": spec.shapes[:_RECORDED_SHAPES]}
        record["constraints"] = [each for each in spec.constraints if isinstance(each, str)]
        if any(map(callable, spec.constraints)):
            record["function_constraints"] = self._traced_constraints(device_type)
        flops, nbytes = self._amounts.get("flops"), self._amounts.get("bytes")
        return Task(spec.name, self.kernel.version, spec.target, self.shape, device_type, record, flops, nbytes)

    def _traced_constraints(self, device_type: DeviceType) -> list[tuple[str, str | None]]:
        """Each function's name, and its expression if it has one. Those serve all shapes with the same parameters."""
        parameters, traced = self._parameters(device_type), self.kernel.traced_constraints
        if (key := digest(parameters, list(self._variables))) not in traced:
            fixed = {**self._variables, **self._limits(device_type)}
            functions = (each for each in self._written_constraints(parameters) if isinstance(each, FunctionConstraint))
            traced[key] = [(each.text, as_expression(each, parameters, fixed)) for each in functions]
        return traced[key]

    def build_job(self, candidate: Candidate, device_type: DeviceType, debuggable: bool = False) -> BuildJob:
        """Raises `FarmError` if an expression of the launch or of a scalar has no fit value for this config.

        With dynamic variables the job is the same at every shape of the range, and its build must be `fitted`.
        """
        kernel, names = self.kernel, {**self.shape, **candidate.config}
        static = {name: value for name, value in names.items() if name not in kernel.dynamic}
        macros, withheld = (candidate.config, {}) if kernel.target.can("keywords") else kernel.macros.of(static)
        args = self._args(candidate.config)
        if (nbytes := sum(arg.nbytes for arg in args)) > device_type.device.memory_bytes:
            raise FarmError(f"its arguments take {size_text(nbytes)}, which is more than the device's memory")
        if (threads := kernel.threads.count(names)) > device_type.device.cores:
            raise FarmError(f"measure.threads is {threads}, but the device has {device_type.device.cores} cores")
        debug_flags = kernel.target.debug_flags if debuggable else ()
        job = BuildJob(
            target=kernel.spec.target,
            toolchain=device_type.toolchain,
            arch=device_type.device.arch,
            device=device_type.device.name,
            sources=dataclasses.replace(kernel.sources, flags=kernel.sources.flags + debug_flags),
            launches=self._launches(names, self._limits(device_type)),
            macros=macros | ({"FARM_THREADS": threads} if kernel.target.can("threads") else {}),
            args=args,
            timeout_s=kernel.build_timeout_s,
            transforms=candidate.transforms if kernel.searches_transforms or candidate.transforms else None,
            counts_cycles=kernel.method.timer == "cycles" and not device_type.device.is_simulated,
            recipe=self._generated.recipe(device_type.device.limits, debuggable) if self._generated else None,
            withheld_macros=withheld,
            has_own_timeout=kernel.spec.measure.build_timeout_s is not None,
            siblings=self._siblings(names, device_type) if kernel.target.can("templates") else (),
        )
        return kernel.completed(self._generic(job, names, device_type) if kernel.dynamic else job, candidate.config)

    def sizing(self, config: Config, device_type: DeviceType, build: Build | None = None) -> Sizing:
        """Of a kernel with dynamic variables. A generated one's launches and scratch memory come with its `build`."""
        kernel, known = self.kernel, {**self.shape, **self._limits(device_type), **config}
        own = {**(self._generated.formulas if self._generated else {}), **(build.formulas if build else {})}
        launches = [] if self._generated else kernel.launches
        return sizing_of(kernel.dynamic, known, kernel.arguments, launches, self.constraints(device_type), own)

    def fitted(self, build: Build, config: Config, device_type: DeviceType) -> Build:
        """A build of `build_job`, with the args and the launches of this shape."""
        if not self.kernel.dynamic:
            return build
        sizes = self.kernel.range_at(self.shape).sizes(self.shape)
        build = sizing.fitted(build, self.sizing(config, device_type, build), sizes)
        args = self._args(config)  # which have their ranges too
        return dataclasses.replace(build, args=args, code=code_digest(build.code, build.launches, args))

    def _generic(self, job: BuildJob, names: Config, device_type: DeviceType) -> BuildJob:
        kernel, limits = self.kernel, self._limits(device_type)
        if not self._generated:
            launches = tuple(filter(None, (each.at(names, limits, kernel.dynamic) for each in kernel.launches)))
            args = tuple(dataclasses.replace(arg, range=None) for arg in job.args)
            job = dataclasses.replace(job, launches=launches, args=args, siblings=())
        top = {name: high for name, (_, high) in kernel.dynamic.items()}
        return sizing.with_numbers_at(job, self.sizing(names, device_type), top)

    def _siblings(self, names: Config, device_type: DeviceType) -> tuple[tuple[Launch, ...], ...]:
        """Of the configs that differ from this one only in the entries' parameters: its group, in a fixed division."""
        kernel, limits = self.kernel, self._limits(device_type)
        words = {word.removeprefix(kernel.spec.macro_prefix) for word in kernel.entry_words}
        varied = {name: values for name, values in kernel.spec.params.items() if name in words and values[1:]}
        if not varied or math.prod(map(len, varied.values())) > _MOST_DIVIDED:
            return ()
        constraints, found = self.constraints(device_type), {}
        for values in itertools.product(*varied.values()):
            other = {**names, **dict(zip(varied, values, strict=True))}
            with contextlib.suppress(FarmError, ExpressionError):
                if all(holds(each, {**other, **limits}) for each in constraints):
                    found[values] = self._launches(other, limits)
        if (own := tuple(names[name] for name in varied)) not in found:
            return ()
        first = list(found).index(own) // _SIBLINGS * _SIBLINGS
        return tuple(found.values())[first : first + _SIBLINGS]

    def _space(self, parameters: Mapping[str, Sequence[Value]], constraints: list[Expression], limits: Config) -> Space:
        """Under the constraints whose names are all known."""
        unknown = set(self.kernel.limit_names) - limits.keys()
        try:
            return Space(
                parameters,
                [each for each in constraints if unknown.isdisjoint(each.names)],
                {**self._variables, **limits},
            )
        except ExpressionError as error:
            raise FarmError(f"{self.kernel.label}: constraints: {error}") from None
        except EmptySpaceError as error:
            at = f" at {assignments(self.shape)}" if self.shape else ""
            raise FarmError(f"{self.kernel.label}: constraints{at}: {error}; loosen them, or add values") from None

    def _args(self, config: Config) -> tuple[Arg, ...]:
        if self._generated:
            return self._generated.args
        return self.kernel.arguments.at({**self.shape, **config}, self.kernel.data)

    def _launches(self, names: Config, limits: Config) -> tuple[Launch, ...]:
        if self._generated:
            return (Launch("", self.kernel.spec.name, tuple(arg.name for arg in self._generated.args)),)
        if not (launches := tuple(filter(None, (each.at(names, limits) for each in self.kernel.launches)))):
            raise FarmError(f"launches: the `when` of none holds at {assignments(names)}")
        return launches


def checked_problems(kernel: Kernel, shapes: list[Shape], on_this_machine: bool) -> list[Problem]:
    """Raises `FarmError` for a shape whose data this machine has no room for."""
    if kernel.generator:
        with kernel.blamed():
            kernel.generator.define(shapes)
    problems = [Problem(kernel, shape) for shape in shapes]
    for problem in problems:
        problem.require_room_here(on_this_machine)
    return problems
