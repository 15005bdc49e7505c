"""Finds a function that a spec names, and keys it by its code, without running any of it."""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from farm.files.reading import locate
from farm.records.digest import digest, file_digest
from farm.records.errors import FarmError
from farm.records.user_function import UserFunction

_WRITING_MODES = {mode + rest for mode in "wax" for rest in ("", "b", "t", "+", "b+")}


def _parse(path: Path, key: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes(), path.name)
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        raise FarmError(f"{key}: cannot read {path}: {error}") from None


def _imported_files(tree: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            base, modules = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = path.joinpath(*[".."] * node.level).resolve() if node.level else root
            modules = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (module.split(".") for module in modules):
            for stem in (base.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)):
                yield from filter(Path.is_file, (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"))


def _named_files(tree: ast.Module, root: Path) -> Iterator[tuple[str, Path]]:
    texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    # A file that it writes, such as a log, must not make each run a new version.
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        words = {node.value for node in ast.walk(call) if isinstance(node, ast.Constant)}
        if words & _WRITING_MODES or re.search(r"write|save|dump|tofile|touch", ast.unparse(call.func)):
            texts -= words
    for text in texts:
        if (
            re.fullmatch(r"[\w./ -]{1,200}\.\w+", text)
            and os.path.isfile(root / text)
            and os.access(root / text, os.R_OK)
        ):
            yield text, root / text


def find_reference(folder: Path, written: str, key: str = "reference") -> UserFunction:
    file, _, function = (part.strip() for part in written.rpartition(":"))
    if not file.endswith(".py") or not function.isidentifier():
        raise FarmError(f'{key}: {written!r} is not of the form "FILE.py:FUNCTION"')
    if not (path := locate(folder, file).resolve()).is_file():
        raise FarmError(f"{key}: {path} does not exist")
    texts: dict[Path, bytes] = {}
    data: dict[str, Path] = {}
    unread = [path]
    while unread:
        if (current := unread.pop()) not in texts:
            tree = _parse(current, key)
            texts[current] = current.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
            unread += _imported_files(tree, current, path.parent)
            data |= dict(_named_files(tree, path.parent))
    contents = {name: file_digest(file) for name, file in data.items()}
    return UserFunction(path, function, digest(function, list(texts.values()), contents), (*texts, *data.values()))
