"""The errors that a user sees. Their messages stand alone: no traceback goes with them."""


class FarmError(Exception):
    """Bad input, or a missing tool, device, store or cluster. The command exits with status 2."""


class NoResultError(FarmError):
    """Nothing usable was found. The command exits with status 1."""
