"""Skips the tests that need a program which is not installed. Under CI, which installs them all, they fail."""

import os
import shutil

import pytest

WASM = ("clang", "wasm-ld")
NVCC = ("gcc", "g++")  # which it calls


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def has(*programs):
    return all(map(shutil.which, programs))


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        lacking(f"needs {', '.join(missing)}")
