"""A Python function of the user's, as a value that can travel to the sandbox that runs it."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class UserFunction:
    """The function `name` of the file `path`, or else the one that is `pickled`."""

    path: Path
    name: str
    key: str  # a digest of its code, and of the files that it is known to need
    files: tuple[Path, ...] = ()  # those files
    pickled: bytes | None = None
    import_path: tuple[str, ...] = ()  # where the modules are that the pickle names
