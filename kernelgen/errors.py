"""What the compiler refuses."""


class CompilerError(ValueError):
    """The compiler refuses its input. `place` is the file and line to blame, where no traceback shows them."""

    def __init__(self, message: str, place: tuple[str, int] | None = None) -> None:
        super().__init__(message)
        self.place = place


class DefinitionError(CompilerError):
    """The operator is ill-formed."""


class ScheduleError(CompilerError):
    """A step is illegal, alone or together with others."""
