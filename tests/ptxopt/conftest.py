import pytest

from tests import corpus
from tests.support import tools


@pytest.fixture(autouse=True)
def _skip_where_nvcc_cannot_run(monkeypatch):
    if not tools.has(*tools.NVCC):
        monkeypatch.setattr(corpus, "nvcc", lambda *_: tools.require(*tools.NVCC))
