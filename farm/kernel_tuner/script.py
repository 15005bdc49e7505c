"""The kernel that a script describes: a spec, and for each config a source and a grid."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from farm.kernel_tuner.arguments import ScriptArguments
from farm.kernel_tuner.errors import ArgumentError
from farm.kernel_tuner.geometry import ScriptGeometry
from farm.kernel_tuner.parameters import Parameters, substituted
from farm.kernel_tuner.source import TIMED_ENTRY, ScriptSource, timed_entry
from farm.records.candidate import Config
from farm.records.digest import digest
from farm.records.job import BuildJob
from farm.spec.kernel import METHOD_VERSION, Kernel
from farm.spec.schema import Spec
from farm.workers.pickling import behaviour_key, pickled_function

# The script's macros are written into each config's source, so the spec's own must not meet them.
_UNUSED_PREFIX = "FARM_PARAMETER_"
_RESULT_KEYS = ("kernel_name", "problem_size", "grid_div_x", "grid_div_y", "grid_div_z", "smem_args", "defines")


class Script:
    """What `tune_kernel` and `run_kernel` both take. `given` has their arguments by name."""

    def __init__(self, given: Mapping[str, Any], parameters: Parameters) -> None:
        self.given, self.parameters, self.kernel_name = given, parameters, given["kernel_name"]
        if not isinstance(self.kernel_name, str) or not re.match(r"\s*[A-Za-z_:]", self.kernel_name):
            raise ArgumentError(f"kernel_name: {self.kernel_name!r:.80} is not a function's name")
        if given["texmem_args"]:
            raise ArgumentError("texmem_args: the farm binds no textures; pass the array as an argument")
        if given["platform"]:
            raise ArgumentError('platform: name the device instead, as in device="Radeon" or with FARM_DEVICE')
        if not isinstance(flags := given["compiler_options"] or [], list | tuple):
            raise ArgumentError("compiler_options: it must be a list of strings")
        self.constraints = parameters.constraints(given.get("restrictions"))
        self.first = parameters.first(self.constraints)
        params = parameters.of(self.first)
        self.source = ScriptSource(
            given["kernel_source"], given["lang"], given["compiler"], flags, given["defines"], params
        )
        if self.source.target != "cuda" and (stray := [key for key in ("cmem_args", "smem_args") if given[key]]):
            raise ArgumentError(f"{stray[0]}: only a CUDA kernel takes it")
        divisors = [given[f"grid_div_{axis}"] for axis in "xyz"]
        self.geometry = ScriptGeometry(
            given["problem_size"], divisors, given["block_size_names"], given["smem_args"], parameters.names
        )
        self.geometry.at(params)
        returned, declared = self.source.declaration(substituted(self.kernel_name, params))
        self.times_itself = self.source.target == "c" and returned.endswith("float")
        self.arguments = ScriptArguments(given["arguments"], given["cmem_args"], declared)
        if not self.arguments.buffers:
            raise ArgumentError("arguments: none is an array, so the kernel has no output")
        generator = given["kernel_source"]
        self.key = behaviour_key([generator, self.geometry.block_names, *(given[key] for key in _RESULT_KEYS)])

    def spec(self, args: Mapping[str, Mapping[str, Any]], default: Config, **keys: Any) -> Spec:
        """`args` has the keys of the arrays that are not plain inputs."""
        launch = {"launch": {"grid": [1], "block": self.geometry.block}} if self.source.target != "c" else {}
        return Spec(
            name=self.kernel_name.partition("<")[0].strip(),
            target=self.source.target,
            source=self.source.path,
            code=self.source.text(self.parameters.of(default)),
            entry=self.kernel_name,
            macro_prefix=_UNUSED_PREFIX,
            transforms=False,
            params=self.parameters.values(default),
            constraints=self.constraints,
            args=self.arguments.for_spec(args),
            **launch,
            **keys,
        )


class ScriptKernel(Kernel):
    """`method` has the fields of its `Method` that a spec has no keys for. `key` stands for its args and its check."""

    def __init__(self, script: Script, spec: Spec, default: Config, key: str = "", **method: Any) -> None:
        self._script, params = script, script.parameters.of(default)
        verify = pickled_function("verify", spec.verify) if callable(spec.verify) else None
        super().__init__(spec, source=script.source.gathered(params), verify=verify)
        method |= {"timer": "own"} if script.times_itself else {}
        self.method = dataclasses.replace(self.method, **method)
        sources = [self.sources.main, self.sources.files, self.sources.flags]
        self.version = digest(METHOD_VERSION, spec.target, sources, key, script.key, method)

    @property
    def warnings(self) -> list[str]:
        """None: those of a spec are about its own macros."""
        return []

    def completed(self, job: BuildJob, config: Config) -> BuildJob:
        script, (launch,) = self._script, job.launches
        geometry = script.geometry.at(params := script.parameters.of(config))
        sources = script.source.at(params, geometry, script.geometry.block_names)
        if script.times_itself:
            sources = dataclasses.replace(sources, main=sources.main + timed_entry(launch.function, job.args))
            launch = dataclasses.replace(launch, function=TIMED_ENTRY)
        launch = dataclasses.replace(launch, geometry=launch.geometry and geometry)
        macros = {name: value for name, value in job.macros.items() if not name.startswith(_UNUSED_PREFIX)}
        return dataclasses.replace(job, sources=sources, launches=(launch,), macros=macros, withheld_macros={})
