"""PTX from nvcc, which takes seconds over a file's headers. So a node shares each compile among all that it can serve.

A compile is found again by its sources, macros and flags, or failing that by its preprocessed text. Where configs
differ only in their entries, one compile instantiates several.
"""

import contextlib
import dataclasses
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.records.digest import FileDigests, digest, file_digests
from farm.records.job import BuildJob
from farm.records.kernel import Launch
from farm.records.measurement import CandidateError, WorkerError
from farm.targets.cuda import elision, nvcc, nvcc_source, toolkit
from farm.targets.cuda.extraction import extracted
from farm.targets.cuda.nvrtc import SOURCE
from farm.workers.building import dependencies
from farm.workers.building.macros import is_tested, mentions
from farm.workers.building.source import write_files
from farm.workers.sandbox import child
from farm.workers.version import code_key
from ptxopt.file_cache import FileCache

TIMEOUT_S = 600.0  # of one compile, unless the spec sets its own

_LIGHT_BYTES = 100_000  # a kernel with less PTX costs little beside the headers
_ERROR = re.compile(r"\): (?:catastrophic )?error.*")
_OF_ANY_TEXT = re.compile(r"static assertion failed|is undefined|has no member")  # errors that no elision brings about
_AMBIGUOUS = (
    "\nThe entry names no kernel, or several that `args` does not tell apart. Give all of its template arguments."
)


@dataclass(frozen=True)
class Compiled:
    """What one compile gave: PTX, or else its errors."""

    compiler: str
    reads: FileDigests
    ptx: str = ""
    names: Sequence[str] = ()  # in the PTX, of the entries and then of the symbols
    error: str | None = None


class _Compiler:
    def __init__(self, job: BuildJob, files: Mapping[str, bytes], options: Sequence[str], folder: Path) -> None:
        self._job, self._files, self._options, self._folder = job, files, options, folder
        self.cache = FileCache()
        setting = [str(toolkit.nvcc().path), list(map(str, toolkit.library_folders()))]
        self._setting = digest(code_key(), setting, [os.environ.get(name) for name in nvcc.VARIABLES], options)
        self.key = digest(self._setting, files)

    def _kept(self, key: str) -> Compiled | None:
        kept: Compiled | None = pickle.loads(body) if (body := self.cache.get(key)) else None
        return kept if kept and file_digests(kept.reads) == kept.reads else None

    def _key_of(self, launches: Sequence[Launch]) -> str:
        return digest(self.key, nvcc_source.markers(launches, self._job.args))

    def known(self, launches: Sequence[Launch]) -> Compiled | None:
        return self._kept(self._key_of(launches))

    def compiled(self, launches: Sequence[Launch]) -> Compiled:
        with contextlib.ExitStack() as stack:
            with child.paused():
                stack.enter_context(self.cache.making(key := self._key_of(launches)))
            if not (result := self._kept(key)):
                result = self._compile(launches)
                self.cache.put(key, pickle.dumps(result))
        return result

    def _compile(self, launches: Sequence[Launch]) -> Compiled:
        markers = nvcc_source.markers(launches, self._job.args)
        job, texts = self._job, [self._job.sources.main, *self._job.sources.files.values()]
        # A macro that the source does not use is meant for a header.
        hidden = [name for name in job.macros if any(mentions(text, name) for text in [*texts, markers])]
        while True:
            result, needed = self._attempt(launches, hidden)
            if result and not needed:
                return result
            hidden = [name for name in hidden if name not in needed]

    def _attempt(self, launches: Sequence[Launch], hidden: Sequence[str]) -> tuple[Compiled | None, list[str]]:
        """With those of the hidden macros that a header turns out to want."""
        files = nvcc_source.shielded(self._files, hidden)
        write_files({**files, SOURCE: files[SOURCE] + nvcc_source.markers(launches, self._job.args)}, self._folder)
        steps = nvcc.steps(self._options, self._folder)
        try:
            headers = steps.preprocess()
        except CandidateError as error:
            if needed := [name for name in hidden if "#error" in error.message and name in error.message]:
                return None, needed
            raise
        contents = (Path(header).read_bytes() for header in headers if hidden)
        if needed := [name for text in contents for name in hidden if is_tested(text, name)]:
            return None, needed
        shown = {name: value for name, value in self._job.macros.items() if name not in hidden}
        dependencies.refuse_redefinitions(steps.preprocessor, self._folder, reads := file_digests(headers), shown)
        programs = file_digests(steps.programs)
        whole = steps.preprocessed.read_bytes()
        kernels = [word for each in launches for word in re.findall(r"\w+", each.function.partition("<")[0])[-1:]]
        # The time that other configs' entries take is not this one's fault.
        is_patient = not self._job.has_own_timeout or len(launches) > len(self._job.launches)
        result = self._translated(steps, programs, elision.elided(whole, kernels), is_patient)
        if elision.MARK in result.ptx or not all(map(_OF_ANY_TEXT.search, _ERROR.findall(result.error or ""))):
            result = self._translated(steps, programs, whole, is_patient)
        result = dataclasses.replace(result, reads={**dependencies.shadows(self._folder), **reads, **programs})
        undefined = re.findall(r'identifier "(\w+)" is undefined', result.error or "")
        return result, [name for name in hidden if name in undefined]

    def _translated(self, steps: nvcc.Steps, programs: FileDigests, text: bytes, is_patient: bool) -> Compiled:
        if kept := self._kept(key := digest(self._setting, programs, text.replace(bytes(self._folder), b""))):
            return kept
        steps.preprocessed.write_bytes(text)
        try:
            with child.paused() if is_patient else contextlib.nullcontext():
                ptx = steps.compile(max(TIMEOUT_S, self._job.timeout_s) if is_patient else None)
        except CandidateError as error:
            if not _ERROR.search(error.message):
                raise  # it ran out of time or memory, which another try may not
            is_ambiguous = f'overloaded function "{nvcc_source.PICK}' in error.message
            message = error.message.partition("entry(1): error: no instance")[0] if is_ambiguous else error.message
            result = Compiled(steps.name, {}, error=(message + _AMBIGUOUS * is_ambiguous).strip())
        else:
            names = nvcc_source.marked_names(ptx)
            result = Compiled(steps.name, {}, extracted(ptx, names), names)
        self.cache.put(key, pickle.dumps(result))
        return result


def compile_to_ptx(
    job: BuildJob, files: Mapping[str, bytes], options: Sequence[str], folder: Path
) -> tuple[bytes, list[str], str]:
    """The PTX of the job's kernels alone, its name for each launch's entry and each symbol, and the compiler's name."""
    for library in (Path(flag[2:]) for flag in job.sources.flags if flag.startswith("-I/")):
        if not library.is_dir():
            raise WorkerError(f"{library} is too large to be sent to the workers, so each node must have it")
    compiler, launches = _Compiler(job, files, options, folder), list(job.launches)
    result = compiler.known(launches)
    # Instantiating the others pays once a second config wants the same text, if the first one's kernels were small.
    if not result and job.siblings and compiler.cache.get(compiler.key):
        with contextlib.suppress(CandidateError):
            together = compiler.compiled([each for config in job.siblings for each in config])
            if not together.error:
                functions = [(each.function, each.arguments) for config in job.siblings for each in config]
                entries = [together.names[functions.index((each.function, each.arguments))] for each in launches]
                names = [*entries, *together.names[len(functions) :]]
                result = dataclasses.replace(together, ptx=extracted(together.ptx, names), names=names)
    result = result or compiler.compiled(launches)
    if result.error:
        raise CandidateError("compile_error", result.error)
    if job.siblings and len(result.ptx) < _LIGHT_BYTES:
        compiler.cache.put(compiler.key, b"light")
    dependencies.record(result.reads)
    return result.ptx.encode(), list(result.names), result.compiler
