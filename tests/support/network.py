"""Skips tests that need hosts of their own, where those cannot be made."""

from tests.support import tools
from tests.support.cluster import hosts


def require(*programs):
    if reason := hosts.lacking(*programs):
        tools.lacking(reason)
