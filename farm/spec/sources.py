"""Gathers a kernel's source and all that it includes, so that it can travel to a node and into an export.

Each header gets a name of its own in one folder, and each `#include` of it is rewritten to that name. So
no include path is needed afterwards, and moving the user's folder changes no key. Every branch of an `#if`
is followed, since which one counts depends on the config.

A large library stays where it is, with all that it includes. Only its folders, and a digest of its headers, travel.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from farm.files.reading import locate, read_text, read_utf8
from farm.records.digest import file_digest
from farm.records.errors import FarmError
from farm.records.job import Sources
from farm.spec.includes import DIRECTIVE, INCLUDE, Includes
from farm.workers.building.source import CPP_SUFFIXES

MAX_BYTES = 64 << 20
MAX_FILES = 10_000
MAX_RESPONSE_FILES = 100

_COMPUTED_INCLUDE = re.compile(DIRECTIVE + rb"(?<=[ \t/])[A-Za-z_]", re.MULTILINE)
_FILE_NAME = re.compile(rb"[\w./+-]+")
_FOLDER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter", "--include-path", "--system-include")
_FILE_FLAGS = ("-include", "-imacros", "--pre-include")
_COMPILED, _LINKED = (".c", ".S", ".s", *CPP_SUFFIXES), (".o", ".a")
_CPP, _CPP_FLAG = (".cpp", ".cc", ".cxx", ".c++", ".hpp", ".hh", ".hxx"), re.compile(r"(^| )-(x ?c|std=(c|gnu))\+\+")
_RESERVED = re.compile(
    r"kernel\.(c|cpp|cu|cl|metal|ptx|cubin|so|wasm|json|i)|(timer|check)\.so|options\.txt"
    r"|farm_(threads\.c|entry\d*\.c(pp)?|call\.hpp|exports\.map)"
)


def split_flags(flags: Sequence[str]) -> Iterator[str]:
    """`"-O2 -g"` is two flags, but `"-DNAME=a b"` and `"-Imy headers"` are one each."""
    for flag in flags:
        try:
            several = re.search(r"\s-[-A-Za-z]", flag) or re.match(r"-[-\w]+\s", flag)
            yield from shlex.split(flag) if several else [flag.strip()]
        except ValueError as error:
            raise FarmError(f"flags: {flag!r}: {error}") from None


def _expanded(folder: Path, words: Iterable[str], read: list[Path]) -> Iterator[str]:
    """With each response file's words in its place. `read` gets those files."""
    for word in words:
        if not word.startswith("@"):
            yield word
            continue
        read.append(path := locate(folder, word[1:]))
        if len(read) > MAX_RESPONSE_FILES:
            raise FarmError(f"flags: {path}: there are over {MAX_RESPONSE_FILES} response files; does one name itself?")
        try:
            its = shlex.split(read_text(path, MAX_BYTES))
        except (FarmError, ValueError) as error:
            raise FarmError(f"flags: {word}: {error}") from None
        yield from _expanded(folder, its, read)


def _argument(word: str, options: Sequence[str], rest: Iterator[str]) -> str | None:
    """The value of one of these options, joined to it or in the next word."""
    for option in options:
        if word.startswith(option):
            return word.removeprefix(option).removeprefix("=") or next(rest, "")
    return None


class _Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.includes = Includes()
        self.files: dict[str, bytes] = {}
        self._names: dict[Path, str] = {}
        self._unread: list[tuple[str, Path]] = []
        self._bytes = 0
        self._computed_in: list[Path] = []

    @property
    def paths(self) -> list[Path]:
        return list(self._names)

    def name_of(self, path: Path, suffix: str | None = None) -> str:
        """The file's name in the bundle, to which it is added."""
        if (real := path.resolve()) not in self._names:
            # The prefix keeps a header from standing in for a system one. An included .c file must not look
            # like one to compile.
            stem = "_" + re.sub(r"[^\w.+-]", "_", path.stem, flags=re.ASCII)[:100]
            suffix = suffix or (path.suffix if path.suffix in (".h", ".cuh", ".hpp", ".inc") else ".inc")
            name, taken = stem + suffix, set(self._names.values())
            while name in taken:
                name = f"{(stem := stem + '_')}{suffix}"
            self._names[real] = name
            self._unread.append((name, path))
        return self._names[real]

    def spelling(self, found: Path) -> str:
        """What includes the file in a build's folder."""
        return str(found.resolve()) if self.includes.stays(found) else self.name_of(found)

    def rewritten(self, path: Path, code: str | None = None) -> bytes:
        def redirect(match: re.Match[bytes]) -> bytes:
            if (found := self.includes.target(match, path)) is None:
                return match[0]
            return b'%s"%s"' % (match[1].replace(b"include_next", b"include"), os.fsencode(self.spelling(found)))

        text = read_utf8(path, MAX_BYTES) if code is None else code.encode()
        self._bytes += len(text)
        if self._bytes > MAX_BYTES or len(self._names) > MAX_FILES:
            raise FarmError(f"with its includes it exceeds the limit of {MAX_BYTES >> 20} MiB or {MAX_FILES} files")
        if _COMPUTED_INCLUDE.search(text):
            self._computed_in.append(path.parent)
            if re.search(DIRECTIVE + b"__FILE__", text, re.MULTILINE):
                self._add_spelt(path.name)
        if path.suffix == ".s":
            return text
        # Errors and debuggers then speak of the user's file and line.
        shown = re.sub(r'["\\\n]', "_", path.name).encode(errors="replace")
        return b'#line 1 "%s"\n%s\n' % (shown, INCLUDE.sub(redirect, text))

    def complete(self, main: bytes, macro_texts: Iterable[str]) -> None:
        """Read all that is included. For `#include MACRO`, that is each file whose name is spelt anywhere."""
        unscanned = [main, *(f"{text} {text}.h {text}.cuh".encode() for text in macro_texts)]
        while self._unread or (self._computed_in and unscanned):
            while self._unread:
                name, path = self._unread.pop()
                self.files[name] = path.read_bytes() if name.endswith(_LINKED) else self.rewritten(path)
                unscanned += [] if name.endswith(_LINKED) else [self.files[name]]
            if self._computed_in:
                texts = (re.sub(rb"(?m)^#line .*", b"", text) for text in unscanned)
                for word in sorted({word for text in texts for word in _FILE_NAME.findall(text) if b"." in word}):
                    self._add_spelt(word.decode())
                unscanned = []

    def _add_spelt(self, written: str) -> None:
        found = next(filter(None, (self.includes.find(written, beside) for beside in self._computed_in)), None)
        if found is None or written in self.files or _RESERVED.fullmatch(written) or found.suffix in (".py", ".toml"):
            return
        spelt = PurePosixPath(written)
        if self.includes.stays(found) and found == self.includes.find(written, None):
            return  # the compiler finds it by itself
        if spelt.is_absolute() or ".." in spelt.parts:
            raise FarmError(f"an #include through a macro cannot name {written}; add its folder to `flags` with -I")
        self.files[str(spelt)] = os.fsencode(
            f'#include "{Path("../" * (len(spelt.parts) - 1), self.spelling(found))}"\n'
        )


def _library_keys(flags: Sequence[str]) -> bytes:
    """Comments that change with the libraries that -L and -l name, so that rebuilding one makes results stale."""
    folders, names = ([flag[2:] for flag in flags if flag.startswith(option)] for option in ("-L", "-l"))
    paths = [Path(folder, f"lib{name}{suffix}") for folder in folders for name in names for suffix in (".a", ".so")]
    return "".join(f"/* linked with {file_digest(path)} */\n" for path in paths if path.is_file()).encode()


def gather(
    folder: Path, source: str, flags: Sequence[str], macro_texts: Iterable[str], code: str | None = None
) -> tuple[Sources, list[Path]]:
    """With the files that it has read. `macro_texts` are the parameters' strings, any of which may name a header.

    `code` stands for the text of the file `source`, which then need not exist or be named.
    """
    bundle, kept, forced = _Bundle(folder), [], []
    responses: list[Path] = []
    words = _expanded(folder, split_flags(flags), responses)
    for word in words:
        if (written := _argument(word, _FILE_FLAGS, words)) is not None:
            forced.append(written)
        elif (written := _argument(word, _FOLDER_FLAGS, words)) is not None:
            if not (path := locate(folder, written)).is_dir():
                raise FarmError(f"flags: the include folder {path} does not exist")
            bundle.includes.folders.append(path)
        elif (written := _argument(word, ["-L"], words)) is not None:
            if not Path(written).is_absolute():
                raise FarmError(f"flags: -L{written} would not reach the workers; name the .a or .o file itself")
            kept.append(f"-L{written}")
        elif not word.startswith("-") and word.endswith(_COMPILED + _LINKED):
            if not (path := locate(folder, word)).is_file():
                raise FarmError(f"flags: {path} does not exist")
            kept.append(bundle.name_of(path, path.suffix))
        else:
            kept.append(word)
    path, found = locate(folder, source or "code"), [bundle.includes.find(written, folder) for written in forced]
    try:
        libraries, key = bundle.includes.leave_libraries(path, code, [*filter(None, found), *bundle.paths])
        main = _library_keys(kept) + f"/* with the headers {key} */\n".encode() * bool(libraries)
        kept += [f"-I{library}" for library in libraries]
        for written, header in zip(forced, found, strict=True):
            main += f'#include "{bundle.spelling(header) if header else written}"\n'.encode()
        main += bundle.rewritten(path, code)
        bundle.complete(main, [*macro_texts, *kept])
    except (FarmError, OSError) as error:
        raise FarmError(f"source: {error}") from None
    is_cpp = path.suffix.lower() in _CPP or path.suffix == ".C" or bool(_CPP_FLAG.search(" ".join(kept)))
    if path.suffix == ".c" and any(each.endswith(CPP_SUFFIXES) for each in kept):
        is_cpp = False  # a -std=c++ is for those files
    return Sources(main, bundle.files, tuple(kept), is_cpp), [*[path] * (code is None), *bundle.paths, *responses]
