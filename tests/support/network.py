"""Skips tests that need hosts of their own, where those cannot be made."""

from benchmarks import hosts
from tests.support import tools


def require(*programs):
    if reason := hosts.lacking(*programs):
        tools.lacking(reason)
