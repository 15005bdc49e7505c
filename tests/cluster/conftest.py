import pytest

from tests.support import tools
from tests.support.cluster import postgres
from tests.support.cluster.hosts import Host, connect


@pytest.fixture(scope="module")
def hosts():
    """A head, with Postgres, and a second machine."""
    tools.require_hosts()
    with Host("head", "10.77.0.1") as head, Host("second", "10.77.0.2") as second:
        connect(head, second)
        head.path("/tmp/setup.sh").write_text(postgres.setup_script("/tmp/postgres", head.address, 5432))
        head.run("install -d -o postgres /tmp/postgres && setpriv --reuid postgres sh /tmp/setup.sh > /dev/null")
        head.db = f"postgresql://farm:{postgres.PASSWORD}@{head.address}/postgres"
        yield head, second
