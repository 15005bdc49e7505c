"""A throw-away Postgres server."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

PASSWORD = "s3cret-Pa55"


def programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if not found[-1]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Postgres is not installed")
    return Path(found[-1]).parent


def setup_script(folder, address, port):
    """Shell commands that make a server in `folder` and start it. Its user is `farm`."""
    tools = programs()
    return (
        f"cd {folder} && echo {PASSWORD} > password && "
        f"{tools}/initdb -D data -U farm -A scram-sha-256 --pwfile password -E UTF8 --no-sync && "
        "echo 'host all all samenet scram-sha-256' >> data/pg_hba.conf && "
        f"printf \"listen_addresses='{address}'\\nport={port}\\nunix_socket_directories=''\\n\" "
        ">> data/postgresql.conf && "
        f"{tools}/pg_ctl -D data -l log -w start"
    )


class Server:
    def __enter__(self):
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self._folder = tempfile.mkdtemp(dir="/tmp")
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._shell(setup_script(self._folder, "127.0.0.1", self.port))
        return self

    def __exit__(self, *_):
        self.control("-m immediate stop")
        shutil.rmtree(self._folder)

    def control(self, command):
        self._shell(f"{programs()}/pg_ctl -D data -l log -w {command}")

    def url(self, database, password=PASSWORD):
        return f"postgresql://farm:{password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"farm_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _shell(self, script):
        subprocess.run(script, shell=True, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)
