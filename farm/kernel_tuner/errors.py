"""Errors that are also of the types that a Kernel Tuner script may catch."""

from farm.records.errors import FarmError, NoResultError


class ArgumentError(FarmError, ValueError):
    """An argument is wrong, or cannot be honoured. The message starts with its name."""


class KernelError(NoResultError, RuntimeError):
    """No config builds, runs and gives the right answer."""
