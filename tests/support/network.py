"""Skips tests that need hosts of their own, where those cannot be made."""

import os

import pytest

from benchmarks import hosts


def require(*programs):
    if reason := hosts.lacking(*programs):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
