"""A throw-away Postgres server."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid

from tests.support import tools
from tests.support.cluster.postgres import PASSWORD, control, programs, setup_script


def require():
    if programs() is None:
        tools.lacking("Postgres is not installed")


class Server:
    def __enter__(self):
        require()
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
        self._shell(control(command))

    def url(self, database, password=PASSWORD):
        return f"postgresql://farm:{password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        import psycopg  # a GPU host, which runs only some tests, need not have it

        name = f"farm_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _shell(self, script):
        subprocess.run(script, shell=True, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)
