"""The errors that a user sees. Their messages stand alone: no traceback goes with them."""

import contextlib
from collections.abc import Iterator


class FarmError(Exception):
    """Bad input, or a missing tool, device, store or cluster. The command exits with status 2."""


class NoResultError(FarmError):
    """Nothing usable was found. The command exits with status 1."""


class PassingError(FarmError):
    """The machine is at fault, as with a full disk, so it may be worth trying again."""


@contextlib.contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Put the subject, such as a spec's path, before the message of any `FarmError`."""
    try:
        yield
    except FarmError as error:
        raise type(error)(f"{subject}: {error}") from None
