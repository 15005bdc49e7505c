"""A kernel in memory: its spec, with its source text, data and reference as values."""

import contextlib
import inspect
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.records.candidate import Config, Shape, assignments
from farm.records.decision_tree import Box, box_text, holds
from farm.records.device import Device
from farm.records.digest import digest, file_digest, file_digests
from farm.records.errors import FarmError, blaming
from farm.records.job import BuildJob, Sources
from farm.records.kernel import Method
from farm.records.spelling import option
from farm.records.user_function import UserFunction
from farm.spec.arguments import Arguments
from farm.spec.formulas import Formula
from farm.spec.launches import LaunchFormulas
from farm.spec.macros import Macros
from farm.spec.ranges import ShapeRange
from farm.spec.schema import ArgSpec, KernelSpec
from farm.spec.sizing import needs_of, require_static
from farm.spec.sources import split_flags
from farm.targets import TARGETS
from farm.workers.building.macros import mentions, unguarded_definitions

if TYPE_CHECKING:
    from farm.spec.generator import Generator
    from farm.workers.arrays import Array

# Raise this when a change to checking or timing makes earlier results incomparable with new ones.
METHOD_VERSION = 1


def _data_key(name: str, data: "Array | Path") -> str:
    if not isinstance(data, Path):
        return digest(str(data.dtype), data.shape, data.tobytes())
    if not data.is_file():
        raise FarmError(f"args.{name}.file: {data} does not exist")
    try:
        return file_digest(data)
    except OSError as error:
        raise FarmError(f"args.{name}.file: cannot read {data}: {error.strerror}") from None


def _arg_key(arg: ArgSpec) -> dict[str, Any]:
    own = arg.model_dump(exclude_defaults=True, exclude={"file", "fields"})
    return own | ({"fields": list(map(_arg_key, arg.fields))} if arg.fields else {})


class Kernel:
    """What the farm tunes. Making one checks all that can be checked before a shape is chosen.

    It has either a `source` or a `generator`. `data` gives inputs by name as .npy files. A kernel that was loaded from
    a file has the `path` of its spec, and all the `files` that it names, so that an edit can be noticed later.
    """

    def __init__(
        self,
        spec: KernelSpec,
        *,
        source: Sources | None = None,
        generator: "Generator | None" = None,
        data: Mapping[str, Path] | None = None,
        reference: UserFunction | None = None,
        inputs: UserFunction | None = None,
        verify: UserFunction | None = None,
        path: Path | None = None,
        files: Iterable[Path] = (),
    ) -> None:
        self.spec, self.generator, self.path, self.target = spec, generator, path, TARGETS[spec.target]
        self.label = str(path or spec.name)  # for messages
        self.reference, self.inputs, self.verify = reference, inputs, verify
        self.has_reference = bool(reference or generator)  # or else the default is the judge
        self.dynamic: Box = {name: (low, high) for name, (low, high) in spec.dynamic.items()}
        self.searches_transforms = spec.transforms and self.target.can("transforms")
        self.limit_names = [f"device_{name}" for name in self.target.default_limits]
        measure = spec.measure.model_dump(exclude={"build_timeout_s", "threads"})  # each build has its own threads
        self.build_timeout_s = spec.measure.build_timeout_s or max(20.0, 6 * spec.measure.timeout_s)
        self.method = Method(**measure, has_verify=verify is not None, build_timeout_s=self.build_timeout_s)
        self.has_derived_space = generator is not None and generator.schedule is None
        with self.blamed():
            self._written = source or Sources(b"", flags=tuple(split_flags(spec.flags)))
            self._is_cpp = self.target.can("templates") or self._written.is_cpp
            self._parse_formulas()
            self.data: dict[str, Array | Path] = {**(data or {}), **self._arrays("data")}
            self.expected = self._arrays("expected")
            if self.expected and reference:
                raise FarmError("reference: it would contradict an arg's `expected`; remove one of the two")
            self._check_dynamic()
            is_c = bool(source and self.target.language)
            self.macros = Macros(spec, self._written, self._used(), is_c, self._is_cpp)
            self.sources = self.macros.sources()
            for launch in self.launches if source else ():
                self._require_entry(launch)
            self.version = self._version()
        self.files = file_digests(each.resolve() for each in files)

    @property
    def warnings(self) -> list[str]:
        """Of parameters and shape variables that may not do what their author expects."""
        spec = self.spec
        found = [
            f"{self.label}: {place} defines {name}; the spec's value takes the place of that"
            for name, place in (self._redefined() | dict.fromkeys(self.macros.constants, "the source")).items()
        ]
        texts = [self._written.main, *self._written.files.values(), " ".join([*spec.flags, *spec.macro_texts]).encode()]
        used = self._used().union(self.macros.constants)
        for name in (name for name in spec.params if name not in used and not self.generator):
            if not any(mentions(text, spec.macro_prefix + name) for text in texts):
                found.append(
                    f"{self.label}: the parameter {name} occurs in neither the source, the entry, the args nor the "
                    "launch, so it may change nothing; check its spelling"
                )
            elif self.macros.is_withheld(name):
                found.append(
                    f"{self.label}: the source declares {name} itself, so that parameter may change nothing; use it in "
                    "the entry, the args or the launch"
                )
        for name in self.dynamic if self.target.language and not self.generator else ():
            if not self.macros.is_withheld(name) and any(mentions(text, spec.macro_prefix + name) for text in texts):
                found.append(f"{self.label}: {name} is dynamic, so it is no macro; pass it as a scalar among the args")
        return found

    @property
    def entry_words(self) -> set[str]:
        return {word for each in self.launches for word in re.findall(r"\w+", each.entry)}

    def _used(self) -> set[str]:
        """The names in the entries, and in the expressions that depend on a config."""
        formulas = [*self.arguments.formulas(of_config=True), self.threads, *self._launch_formulas()]
        entries = " ".join([*(each.entry for each in self.launches), *self.spec.macro_texts])
        words = (word.removeprefix(self.spec.macro_prefix) for word in re.findall(r"\w+", entries))
        return {*words, *(name for formula in formulas for name in formula.expression.names)}

    def _launch_formulas(self) -> list[Formula]:
        return [formula for launch in self.launches for formula in launch.formulas]

    def _arrays(self, key: str) -> "dict[str, Array]":
        """Copies, so that a later change by their owner cannot reach a run."""
        if not (
            given := {name: its for name, arg in self.arguments.specs.items() if (its := getattr(arg, key)) is not None}
        ):
            return {}
        from farm.workers.arrays import as_array

        return {name: as_array(each).copy() for name, each in given.items()}

    def _redefined(self) -> dict[str, str]:
        """The spec's macros that the source defines too, whether or not they are defined, each with the place."""
        fixed = (name for name in (self.spec.shapes or [{}])[0] if name not in self.dynamic)
        names = [self.spec.macro_prefix + name for name in (*self.spec.params, *fixed)]
        texts = [self._written.main, *self._written.files.values()]
        return {name: place for text in texts for name, place in unguarded_definitions(text, names).items()}

    def require_device(self, device: Device) -> None:
        """Raises `FarmError` if it cannot be measured there, for a reason that only this kind of kernel has."""

    def completed(self, job: BuildJob, config: Config) -> BuildJob:
        """A subclass adds what no expression can say of a config's build, and has the key of that in its version."""
        return job

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        """Put the kernel's label before the message of any error."""
        return blaming(self.label)

    def shapes(self, wanted: Shape | None) -> list[Shape]:
        """The shapes to tune: the spec's, or those of them that `wanted` picks, or `wanted` itself.

        Where those leave the dynamic variables open, each stands for a few that are spread over the range.
        """
        shapes = self._named_shapes(wanted)
        if not self.chooses_shapes(wanted):
            return shapes
        ranges = list(map(self.range_at, shapes))
        found = {each: each.spread(3 + 2 * len(self.dynamic)) for each in ranges}
        if empty := [each for each, its in found.items() if not its]:
            raise FarmError(
                f"{self.label}: constraints: no shape of {empty[0]} was found that they allow; give `shapes`"
            )
        return [each.shape(sizes) for each, its in found.items() for sizes in its]

    def chooses_shapes(self, wanted: Shape | None) -> bool:
        return bool(self.dynamic) and self.dynamic.keys().isdisjoint([*(wanted or ()), *(self.spec.shapes or [{}])[0]])

    def range_at(self, shape: Shape) -> ShapeRange:
        """The range that has the shape's values of the variables that are not dynamic."""
        fixed = {name: value for name, value in shape.items() if name not in self.dynamic}
        if (key := digest(fixed)) not in self._ranges:
            known = {*self.dynamic, *fixed, *self.spec.params}
            written = [*(each.expression for each in self.constraints), *self.needs]
            usable = [each for each in written if each.names <= known]
            self._ranges[key] = ShapeRange(self.dynamic, fixed, self.spec.params, usable)
        return self._ranges[key]

    def _named_shapes(self, wanted: Shape | None) -> list[Shape]:
        listed: list[Shape] = list({digest(shape): shape for shape in self.spec.shapes}.values()) or [{}]
        given = {name: wanted[name] for name in self.dynamic if wanted and name in wanted}
        if given and self.dynamic.keys().isdisjoint(listed[0]):
            if missing := [name for name in self.dynamic if name not in given]:
                raise FarmError(f"{option('shape', assignments(given))} lacks {missing[0]}, which is dynamic too")
            listed = [{**given, **shape} for shape in listed]
        shapes = list(listed)
        for name, value in (wanted or {}).items():
            if type(value) is not int:
                raise FarmError(
                    f"{option('shape')} gives {name} the value {value!r}; it must be an integer below 10^18"
                )
            if name in self.dynamic and not holds({name: self.dynamic[name]}, {name: value}):
                raise FarmError(f"{option('shape', f'{name}={value}')} is outside the range {box_text(self.dynamic)}")
        if wanted is not None and self.spec.shapes:
            variables = list(listed[0])
            if unknown := [name for name in wanted if name not in variables]:
                raise FarmError(
                    f"{option('shape')} names {unknown[0]}, but the shapes of {self.label} have {', '.join(variables)}"
                )
            shapes = [shape for shape in listed if wanted.items() <= shape.items()]
            if not shapes and (missing := [name for name in variables if name not in wanted]):
                raise FarmError(
                    f"{option('shape', assignments(wanted))} lacks {', '.join(missing)}, which {self.label} needs"
                )
            shapes = shapes or [{name: wanted[name] for name in variables}]
        elif wanted is not None:
            shapes = [wanted]
        with self.blamed():
            self._require_names(list({**shapes[0], **self.dynamic}))
        return shapes

    def _parse_formulas(self) -> None:
        spec = self.spec
        self.constraints = [
            Formula(f"constraints[{index}]", each)
            for index, each in enumerate(spec.constraints)
            if isinstance(each, str)
        ]
        self.traced_constraints: dict[str, list[tuple[str, str | None]]] = {}  # as its problems work them out
        self.amounts = {key: Formula(key, text) for key in ("flops", "bytes") if (text := getattr(spec, key))}
        self.threads = Formula("measure.threads", str(spec.measure.threads))
        self.arguments = Arguments(spec.args, spec.params)
        self.launches = [
            LaunchFormulas(
                f"launches[{index}]" if spec.launches else "launch", each, spec, self.arguments, self._is_cpp
            )
            for index, each in enumerate(spec.launch_list)
        ]

    def _check_dynamic(self) -> None:
        """That one build can serve every shape of the range."""
        box, self._ranges = self.dynamic, dict[str, ShapeRange]()
        # What a config and a shape must meet for the args and the launches to have usable numbers.
        self.needs = needs_of(box, self.spec.params, self.arguments, self.launches) if box else []
        if not box:
            return
        built_in = "that is a part of the build"
        require_static([self.threads, *(each for launch in self.launches for each in launch.cluster)], box, built_in)
        require_static((each for its in self.arguments.maps.values() for each in its.modes), box, built_in)
        if not self.target.can("launch"):
            require_static((launch.condition for launch in self.launches), box, built_in)
        if named := sorted({word.removeprefix(self.spec.macro_prefix) for word in self.entry_words} & box.keys()):
            raise FarmError(f"entry: it cannot use {named[0]}, which is dynamic, since {built_in}")
        if self.expected:
            raise FarmError(
                f"args.{min(self.expected)}.expected: it is of one shape; with `dynamic`, give a `reference`"
            )
        for name in self.data:
            sizes = (Formula(f"args.{name}.shape", text) for text in self.arguments.specs[name].shape or ())
            require_static(sizes, box, "its data has one shape; an `inputs` function can make data for each")
        for function in filter(callable, self.spec.constraints):
            if named := sorted(inspect.signature(function).parameters.keys() & box.keys()):
                raise FarmError(
                    f"constraints: an export must test {named[0]}, which is dynamic, so write an expression"
                )
        # A transform may count on the size of a block, and on which launches there are.
        shaping = (each for launch in self.launches for each in (launch.condition, *launch.block))
        self.searches_transforms &= all(each.expression.names.isdisjoint(box) for each in shaping)

    def _require_names(self, variables: list[str]) -> None:
        params = list(self.spec.params)
        for name in [*variables, *params]:
            if (name in variables and name in params) or name in self.limit_names:
                raise FarmError(f"{name} is more than one of a parameter, a shape variable and a device limit")
        if self.inputs and "rng" in variables:
            raise FarmError("inputs: it gets its generator as rng, so no shape variable can have that name")
        # A derived space's parameters are known only with a device.
        for formula in [*(() if self.has_derived_space else self.constraints), *self._launch_formulas()]:
            formula.require_names([*params, *variables, *self.limit_names])
        for formula in [*self.arguments.formulas(of_config=True), self.threads]:
            formula.require_names([*params, *variables])
        for formula in [*self.amounts.values(), *self.arguments.formulas(of_config=False)]:
            if used := sorted(formula.expression.names.intersection(params)):
                scratch = ', or for a workspace the role "scratch"' * formula.key.endswith(".shape")
                raise FarmError(
                    f"{formula.key}: {formula.expression} uses the parameter {used[0]}, but all configs must "
                    f"solve the same problem; use shape variables alone{scratch}"
                )
            formula.require_names(variables)

    def _require_entry(self, launch: LaunchFormulas) -> None:
        """Otherwise a misspelt entry would show only after every config had failed to build."""
        spec, sources = self.spec, self.sources
        if "{" in launch.entry and not spec.shapes and set(re.findall(r"\{(\w+)", launch.entry)) - spec.params.keys():
            return  # it has a shape variable in it, and --shape gives those
        entry = launch.function({**(spec.shapes or [{}])[0], **{name: its[0] for name, its in spec.params.items()}})
        name = re.split(r"\W+", entry.partition("<")[0].strip())[-1].encode()
        texts = [
            sources.main,
            *sources.files.values(),
            *(text.encode() for text in (*spec.macro_texts, *sources.flags)),
        ]
        library = re.compile(rb"(?m)^[ \t]*#[ \t]*include[ \t]*[<\"]%s/" % re.escape(entry.partition("::")[0].encode()))
        if any(flag.startswith("-I") for flag in sources.flags) or any(map(library.search, texts)):
            return  # a header that stays on the node may declare it
        spelt = re.compile(rb"^(?!#line ).*(?<![A-Za-z0-9_])%s(?!\w)|##" % re.escape(name), re.MULTILINE)
        if not any(spelt.search(text) for text in texts if name in text or b"##" in text):
            raise FarmError(f"entry: the source and its includes do not mention {entry!r}; check its spelling")

    def _version(self) -> str:
        """A key of all that a result depends on, but for the shape, the device and the toolchain.

        The parameters' values and the constraints are left out: they only say which results are wanted.
        """
        spec, sources = self.spec, self._written
        # Defaults are left out, so that a key that a later release adds does not orphan stored results.
        optional = {
            "launches": [each.model_dump(exclude_defaults=True) for each in spec.launches or ()],
            "expected": {name: _data_key(name, each) for name, each in self.expected.items()},
            "inputs": self.inputs and self.inputs.key,
            "verify": self.verify and self.verify.key,
            "dynamic": self.dynamic if self.generator else sorted(self.dynamic),  # only generated code knows its range
            "is_cpp": sources.is_cpp and not self.target.can("templates"),
        }
        return digest(
            METHOD_VERSION,
            [spec.target, spec.entry, spec.macro_prefix],
            [sources.main, sources.files, sources.flags],
            [_arg_key(arg) for arg in spec.args],
            {name: _data_key(name, each) for name, each in self.data.items()},
            spec.launch and spec.launch.model_dump(exclude_defaults=True),
            spec.measure.model_dump(exclude_defaults=True, exclude={"timeout_s", "build_timeout_s"}),
            self.reference and self.reference.key,
            *([self.generator.key] if self.generator else []),
            *sorted(self._redefined()),  # the release of store format 3 built these with the source's values
            *(pair for pair in optional.items() if pair[1]),
        )
