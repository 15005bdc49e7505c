"""Shell commands for a throw-away Postgres server, whose user is `farm`."""

import shutil
from pathlib import Path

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
