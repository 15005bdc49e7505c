"""The errors that a user sees. Their messages stand alone: no traceback goes with them."""


class FarmError(Exception):
    """Bad input, or a missing tool, device, store or cluster. The command exits with status 2."""


class NoResultError(FarmError):
    """Nothing usable was found. The command exits with status 1."""


class PassingError(FarmError):
    """The machine is at fault, as with a full disk, so it may be worth trying again."""
