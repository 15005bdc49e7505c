"""A kernel in memory: its spec, with its source text, data and reference as values."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.records.candidate import Shape, assignments
from farm.records.digest import digest, file_digest, file_digests
from farm.records.errors import FarmError, blaming
from farm.records.job import Sources
from farm.records.kernel import Method
from farm.records.user_function import UserFunction
from farm.spec.formulas import Formula
from farm.spec.reference import pickled_function
from farm.spec.schema import Spec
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


class Kernel:
    """What the farm tunes. Making one checks all that can be checked before a shape is chosen.

    It has either a `source` or a `generator`. `data` gives inputs by name, as arrays or as .npy files. A kernel that
    was loaded from files has the `path` of its spec, and all of those `files`, so that an edit can be noticed later.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        source: str | Sources | None = None,
        generator: "Generator | None" = None,
        data: "Mapping[str, Array | Path] | None" = None,
        reference: UserFunction | Callable[..., Any] | None = None,
        path: Path | None = None,
        files: Iterable[Path] = (),
    ) -> None:
        self.spec, self.generator, self.path, self.target = spec, generator, path, TARGETS[spec.target]
        self.label = str(path or spec.name)  # for messages
        self.data = {name: each if isinstance(each, Path) else each.copy() for name, each in (data or {}).items()}
        self.searches_transforms = spec.transforms and self.target.can("transforms")
        self.limit_names = [f"device_{name}" for name in self.target.default_limits]
        self.method = Method(**spec.measure.model_dump(exclude={"build_timeout_s"}))
        self.build_timeout_s = spec.measure.build_timeout_s or max(20.0, 6 * spec.measure.timeout_s)
        self.has_derived_space = generator is not None and generator.schedule is None
        with self.blamed():
            self._require_fit(source is not None)
            self._parse_formulas()
            if not isinstance(source, Sources):
                source = Sources((source or "").encode(), flags=tuple(split_flags(spec.flags)))
            self.sources = source
            if not generator:
                self._require_entry()
            self.reference = pickled_function(reference) if callable(reference) else reference
            self.has_reference = bool(reference or generator)  # or else the default is the judge
            self.version = self._version()
        self.files = file_digests(each.resolve() for each in files)

    @property
    def warnings(self) -> list[str]:
        """Of parameters and shape variables that may not do what their author expects."""
        spec, found = self.spec, []
        for name, place in self._redefined().items():
            found.append(f"{self.label}: {place} defines {name}; the spec's value takes the place of that")
        formulas = [*self.values.values(), *(each for formulas in self.launch.values() for each in formulas)]
        used = {name for formula in formulas for name in formula.expression.names}
        own = " ".join([spec.entry, *spec.flags, *spec.macro_texts])
        texts = [self.sources.main, *self.sources.files.values(), own.encode()]
        for name in spec.params if not self.generator else ():
            if name not in used and not any(mentions(text, spec.macro_prefix + name) for text in texts):
                found.append(
                    f"{self.label}: the parameter {name} occurs in neither the source, the entry, the args nor the "
                    "launch, so it may change nothing; check its spelling"
                )
        return found

    def _redefined(self) -> dict[str, str]:
        """The spec's macros that the source defines too, whether or not they are defined, each with the place."""
        names = [self.spec.macro_prefix + name for name in (*self.spec.params, *(self.spec.shapes or [{}])[0])]
        texts = [self.sources.main, *self.sources.files.values()]
        return {name: place for text in texts for name, place in unguarded_definitions(text, names).items()}

    def blamed(self) -> contextlib.AbstractContextManager[None]:
        """Put the kernel's label before the message of any error."""
        return blaming(self.label)

    def shapes(self, wanted: Shape | None) -> list[Shape]:
        """The shapes to tune: the spec's, or those of them that `wanted` picks, or `wanted` itself."""
        listed = list({digest(shape): shape for shape in self.spec.shapes}.values()) or [{}]
        shapes: list[Shape] = list(listed)
        if wanted is not None and self.spec.shapes:
            variables = list(listed[0])
            if unknown := [name for name in wanted if name not in variables]:
                raise FarmError(
                    f"--shape names {unknown[0]}, but the shapes of {self.label} have {', '.join(variables)}"
                )
            shapes = [shape for shape in listed if wanted.items() <= shape.items()]
            if not shapes and (missing := [name for name in variables if name not in wanted]):
                raise FarmError(f"--shape {assignments(wanted)} lacks {', '.join(missing)}, which {self.label} needs")
            shapes = shapes or [{name: wanted[name] for name in variables}]
        elif wanted is not None:
            shapes = [wanted]
        with self.blamed():
            self._require_names(list(shapes[0]))
        return shapes

    def _require_fit(self, has_source: bool) -> None:
        if has_source == (self.generator is not None):
            raise FarmError("a kernel needs either a source or an operator")
        try:
            if has_source:
                self.spec.check_written()
            else:
                self.spec.check_generated(has_schedule=not self.has_derived_space)
        except ValueError as error:
            raise FarmError(str(error)) from None
        takers = [
            arg.name for arg in self.spec.args if arg.shape is not None and arg.role != "out" and arg.fill is None
        ]
        if stray := [name for name in self.data if name not in takers]:
            raise FarmError(f"data: {stray[0]} is not an input array without a `fill`")

    def _parse_formulas(self) -> None:
        spec = self.spec
        self.constraints = [Formula(f"constraints[{index}]", text) for index, text in enumerate(spec.constraints)]
        self.amounts = {key: Formula(key, text) for key in ("flops", "bytes") if (text := getattr(spec, key))}
        self.dimensions = {
            arg.name: [Formula(f"args.{arg.name}.shape", text) for text in arg.shape]
            for arg in spec.args
            if arg.shape is not None
        }
        self.values = {
            arg.name: Formula(f"args.{arg.name}.value", arg.value) for arg in spec.args if arg.value is not None
        }
        self.launch: Mapping[str, list[Formula]] = {
            key: [Formula(f"launch.{key}", text) for text in (texts if isinstance(texts, list) else [texts])]
            for key, texts in (spec.launch or ())
        }

    def _require_names(self, variables: list[str]) -> None:
        params = list(self.spec.params)
        for name in [*variables, *params]:
            if (name in variables and name in params) or name in self.limit_names:
                raise FarmError(f"{name} is more than one of a parameter, a shape variable and a device limit")
        for formula in [
            *(() if self.has_derived_space else self.constraints),  # its parameters are known only with a device
            *(each for formulas in self.launch.values() for each in formulas),
        ]:
            formula.require_names([*params, *variables, *self.limit_names])
        for formula in self.values.values():
            formula.require_names([*params, *variables])
        for formula in [*self.amounts.values(), *(each for formulas in self.dimensions.values() for each in formulas)]:
            if used := sorted(formula.expression.names.intersection(params)):
                raise FarmError(
                    f"{formula.key}: {formula.expression} uses the parameter {used[0]}, but all configs must "
                    "solve the same problem; use shape variables alone"
                )
            formula.require_names(variables)

    def _require_entry(self) -> None:
        """Otherwise a misspelt entry would show only after every config had failed to build."""
        spec, sources = self.spec, self.sources
        name = re.split(r"\W+", spec.entry.partition("<")[0].strip())[-1].encode()
        texts = [
            sources.main,
            *sources.files.values(),
            *(text.encode() for text in (*spec.macro_texts, *sources.flags)),
        ]
        spelt = re.compile(rb"^(?!#line ).*(?<![A-Za-z0-9_])%s(?!\w)|##" % re.escape(name), re.MULTILINE)
        if not any(spelt.search(text) for text in texts):
            raise FarmError(f"entry: the source and its includes do not mention {spec.entry!r}; check its spelling")

    def _version(self) -> str:
        """A key of all that a result depends on, but for the shape, the device and the toolchain.

        The parameters' values and the constraints are left out: they only say which results are wanted.
        """
        spec, data = self.spec, {name: _data_key(name, each) for name, each in self.data.items()}
        # Defaults are left out, so that a key that a later release adds does not orphan stored results.
        return digest(
            METHOD_VERSION,
            [spec.target, spec.entry, spec.macro_prefix],
            [self.sources.main, self.sources.files, self.sources.flags],
            [arg.model_dump(exclude_defaults=True, exclude={"file"}) for arg in spec.args],
            data,
            spec.launch and spec.launch.model_dump(exclude_defaults=True),
            spec.measure.model_dump(exclude_defaults=True, exclude={"timeout_s", "build_timeout_s"}),
            self.reference and self.reference.key,
            *([self.generator.key] if self.generator else []),
            *sorted(self._redefined()),  # the release of store format 3 built these with the source's values
        )
