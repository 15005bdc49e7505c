"""A spec with its files read and its expressions parsed: all that can be checked before a shape is chosen."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from farm.files.reading import locate
from farm.records.candidate import Shape, assignments
from farm.records.device import LIMITS
from farm.records.digest import digest, file_digest, file_digests
from farm.records.errors import FarmError
from farm.records.job import Sources
from farm.records.kernel import Method
from farm.spec.formulas import Formula
from farm.spec.reading import read_spec
from farm.spec.reference import find_reference
from farm.spec.schema import Spec
from farm.spec.sources import gather, split_flags
from farm.targets import TARGETS
from farm.workers.building.macros import mentions, unguarded_definitions

if TYPE_CHECKING:
    from farm.spec.generator import Generator

# Raise this when a change to checking or timing makes earlier results incomparable with new ones.
METHOD_VERSION = 1


def _generator(spec: Spec, folder: Path, operator: str | None) -> "Generator":
    from farm.spec.generator import Generator  # only here, so that a hand-written kernel need not load the compiler

    return Generator(spec, folder, operator)


class Kernel:
    """That of the spec at `path`, or else a model's `operator`, as JSON, with a `spec` that stands in no file."""

    def __init__(self, path: Path, spec: Spec | None = None, operator: str | None = None) -> None:
        self.path = path
        is_in_a_file = spec is None
        self.spec = spec = spec or read_spec(path)
        self.device_kind = TARGETS[spec.target].device_kind
        self.searches_transforms = spec.transforms and self.device_kind == "cuda"
        self.limit_names = [f"device_{name}" for name in LIMITS[self.device_kind]]
        self.method = Method(**spec.measure.model_dump(exclude={"build_timeout_s"}))
        self.build_timeout_s = spec.measure.build_timeout_s or max(20.0, 6 * spec.measure.timeout_s)
        folder = path.absolute().parent
        with self.blamed():
            self._parse_formulas()
            strings = [value for values in spec.params.values() for value in values if isinstance(value, str)]
            self.generator = _generator(spec, folder, operator) if spec.op else None
            if self.generator:
                self.sources = Sources(b"", flags=tuple(split_flags(spec.flags)))
                paths = list(self.generator.files)
            else:
                self.sources, paths = gather(folder, spec.source, spec.flags, strings)
                self._require_entry(strings)
            self.reference = find_reference(folder, spec.reference) if spec.reference else None
            self.has_reference = bool(self.reference or self.generator)  # or else the default is the judge
            self.data_files = {arg.name: locate(folder, arg.file) for arg in spec.args if arg.file}
            self.version = self._version()
        paths += [path, *self.data_files.values(), *(self.reference.files if self.reference else ())]
        self.files = file_digests(each.resolve() for each in paths if is_in_a_file)

    @property
    def warnings(self) -> list[str]:
        """Of parameters and shape variables that may not do what their author expects."""
        spec, found = self.spec, []
        for name, place in self._redefined().items():
            found.append(f"{self.path}: {place} defines {name}; the spec's value takes the place of that")
        formulas = [*self.values.values(), *(each for formulas in self.launch.values() for each in formulas)]
        used = {name for formula in formulas for name in formula.expression.names}
        values = [value for values in spec.params.values() for value in values if isinstance(value, str)]
        texts = [self.sources.main, *self.sources.files.values(), " ".join([spec.entry, *spec.flags, *values]).encode()]
        for name in spec.params if not self.generator else ():
            if name not in used and not any(mentions(text, spec.macro_prefix + name) for text in texts):
                found.append(
                    f"{self.path}: the parameter {name} occurs in neither the source, the entry, the args nor the "
                    "launch, so it may change nothing; check its spelling"
                )
        return found

    def _redefined(self) -> dict[str, str]:
        """The spec's macros that the source defines too, whether or not they are defined, each with the place."""
        names = [self.spec.macro_prefix + name for name in (*self.spec.params, *(self.spec.shapes or [{}])[0])]
        texts = [self.sources.main, *self.sources.files.values()]
        return {name: place for text in texts for name, place in unguarded_definitions(text, names).items()}

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Put the spec's path before the message of any error."""
        try:
            yield
        except FarmError as error:
            raise type(error)(f"{self.path}: {error}") from None

    def shapes(self, wanted: Shape | None) -> list[Shape]:
        """The shapes to tune: the spec's, or those of them that `wanted` picks, or `wanted` itself."""
        listed = list({digest(shape): shape for shape in self.spec.shapes}.values()) or [{}]
        shapes: list[Shape] = list(listed)
        if wanted is not None and self.spec.shapes:
            variables = list(listed[0])
            if unknown := [name for name in wanted if name not in variables]:
                raise FarmError(
                    f"--shape names {unknown[0]}, but the shapes of {self.path} have {', '.join(variables)}"
                )
            shapes = [shape for shape in listed if wanted.items() <= shape.items()]
            if not shapes and (missing := [name for name in variables if name not in wanted]):
                raise FarmError(f"--shape {assignments(wanted)} lacks {', '.join(missing)}, which {self.path} needs")
            shapes = shapes or [{name: wanted[name] for name in variables}]
        elif wanted is not None:
            shapes = [wanted]
        with self.blamed():
            self._require_names(list(shapes[0]))
        return shapes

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
        is_derived = self.generator and not self.spec.schedule  # its parameters are known only with a device
        for formula in [
            *(() if is_derived else self.constraints),
            *(each for formulas in self.launch.values() for each in formulas),
        ]:
            formula.require_names([*params, *variables, *self.limit_names])
        for formula in self.values.values():
            formula.require_names([*params, *variables])
        for formula in [
            *self.amounts.values(),
            *(each for formulas in self.dimensions.values() for each in formulas),
        ]:
            if used := sorted(formula.expression.names.intersection(params)):
                raise FarmError(
                    f"{formula.key}: {formula.expression} uses the parameter {used[0]}, but all configs must "
                    "solve the same problem; use shape variables alone"
                )
            formula.require_names(variables)

    def _require_entry(self, macro_texts: list[str]) -> None:
        """Otherwise a misspelt entry would show only after every config had failed to build."""
        spec, sources = self.spec, self.sources
        name = re.split(r"\W+", spec.entry.partition("<")[0].strip())[-1].encode()
        texts = [
            sources.main,
            *sources.files.values(),
            *(text.encode() for text in (*macro_texts, *sources.flags)),
        ]
        spelt = re.compile(rb"^(?!#line ).*(?<![A-Za-z0-9_])%s(?!\w)|##" % re.escape(name), re.MULTILINE)
        if not any(spelt.search(text) for text in texts):
            raise FarmError(f"entry: {spec.source} and its includes do not mention {spec.entry!r}; check its spelling")

    def _version(self) -> str:
        """A key of all that a result depends on, but for the shape, the device and the toolchain.

        The parameters' values and the constraints are left out: they only say which results are wanted.
        """
        spec, data = self.spec, {}
        for name, path in self.data_files.items():
            if not path.is_file():
                raise FarmError(f"args.{name}.file: {path} does not exist")
            try:
                data[name] = file_digest(path)
            except OSError as error:
                raise FarmError(f"args.{name}.file: cannot read {path}: {error.strerror}") from None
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
