"""Where a store is, and how to speak of it without its password."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from farm.records.errors import FarmError
from farm.records.spelling import option

DEFAULT = "farm.db"
_FORMS = "give a file's path, sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE"


@dataclass(frozen=True)
class Location:
    """Where a store is: the URL of an SQLite file or of a Postgres database."""

    url: URL

    @classmethod
    def parse(cls, given: "str | os.PathLike[str] | Location | None") -> "Location":
        """From `--db`, or else FARM_DB, or else the default. No error repeats text that may hold a password."""
        if isinstance(given, Location):
            return given
        text = os.fspath(given) if given is not None else os.environ.get("FARM_DB") or DEFAULT
        if not text.strip():
            raise FarmError(f"{option('db')} is empty; {_FORMS}")
        if "://" not in text:
            # Taken as a path, a mistyped URL would put its password into a file name.
            if re.search(r"^postgres\w*[:+]|password\s*=|:[^/]*@", text, re.IGNORECASE):
                raise FarmError(f"{option('db')} looks like a database's address, but is not a URL; {_FORMS}")
            return cls._of_file(text)
        scheme, _, rest = text.strip().partition("://")
        backend = scheme.lower().partition("+")[0]
        if backend not in ("sqlite", "postgres", "postgresql"):
            named = f" {scheme!r}" if scheme.replace("+", "").isalnum() else ""
            raise FarmError(f"{option('db')} has the unsupported scheme{named}; {_FORMS}")
        # A password may hold @ or / unescaped: it runs to the last @ before the query.
        if backend != "sqlite" and (login := re.match(r"([^:/@]*):(?!\d+/[^@]*\?[^@]*=)(.*)@([^@]*)$", rest)):
            rest = f"{login[1]}:{quote(unquote(login[2]), safe='')}@{login[3]}"
        try:
            url = make_url(f"{'sqlite' if backend == 'sqlite' else 'postgresql+psycopg'}://{rest}")
        except (ArgumentError, ValueError):
            raise FarmError(f"{option('db')} is not a valid URL; {_FORMS}") from None
        if backend == "sqlite" and (url.host or not url.database):
            raise FarmError(f"{option('db')} names no SQLite file; {_FORMS}")
        return cls._of_file(url.database or "") if backend == "sqlite" else cls(url)

    @classmethod
    def _of_file(cls, path: str) -> "Location":
        if path == ":memory:":
            raise FarmError(f"a store in memory would lose every result; {_FORMS}")
        return cls(URL.create("sqlite", database=str(Path(path).expanduser().absolute())))

    @property
    def path(self) -> Path | None:
        """The file of an SQLite store."""
        return Path(self.url.database or "") if self.url.drivername == "sqlite" else None

    def owns(self, path: Path) -> bool:
        """Whether that is the store, or one of the files that are kept beside it."""
        suffixes = ("", "-wal", "-shm", "-journal", "-sweeps.lock")
        return self.path is not None and str(path.resolve()) in [f"{self.path.resolve()}{end}" for end in suffixes]

    def __str__(self) -> str:
        if self.path is not None:
            return str(self.path)
        public = {key: value for key, value in self.url.query.items() if key in ("host", "port")}
        return unquote(self.url.set(drivername="postgresql", query=public).render_as_string(hide_password=True))

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def scrub(self, message: str) -> str:
        secrets = [self.url.password, *(value for key, value in self.url.query.items() if "password" in key)]
        for secret in secrets:
            if isinstance(secret, str) and secret:
                message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
        return message
