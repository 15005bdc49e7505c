"""A throw-away Postgres server, whose user is `farm`, and the shell commands that make one on another host."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import Self

PASSWORD = "s3cret-Pa55"


def programs() -> Path | None:
    found = [
        *map(Path, filter(None, [shutil.which("initdb")])),
        *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")),
    ]
    return found[-1].parent if found else None


def control(command: str) -> str:
    """To be run in the server's folder."""
    return f"{programs()}/pg_ctl -D data -l log -w {command}"


def setup_script(folder: str, address: str, port: int) -> str:
    return (
        f"cd {folder} && echo {PASSWORD} > password && "
        f"{programs()}/initdb -D data -U farm -A scram-sha-256 --pwfile password -E UTF8 --no-sync && "
        "echo 'host all all samenet scram-sha-256' >> data/pg_hba.conf && "
        f"printf \"listen_addresses='{address}'\\nport={port}\\nunix_socket_directories=''\\n\" "
        f">> data/postgresql.conf && {control('start')}"
    )


class Server:
    def __enter__(self) -> Self:
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self._folder = tempfile.mkdtemp(dir="/tmp")
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._shell(setup_script(self._folder, "127.0.0.1", self.port))
        return self

    def __exit__(self, *_: object) -> None:
        self.control("-m immediate stop")
        shutil.rmtree(self._folder)

    def control(self, command: str) -> None:
        self._shell(control(command))

    def url(self, database: str, password: str = PASSWORD) -> str:
        return f"postgresql://farm:{password}@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        import psycopg  # a GPU host, which runs only some tests, need not have it

        name = f"farm_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _shell(self, script: str) -> None:
        subprocess.run(script, shell=True, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)
