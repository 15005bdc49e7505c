"""Skips the tests that need a program which is not installed. Under CI, which installs them all, they fail."""

import os
import shutil

import pytest


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        lacking(f"needs {', '.join(missing)}")
