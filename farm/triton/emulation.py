"""Makes Triton launch on the emulator."""


def activate(arch: str) -> None:
    """From now on, in this process."""


def activate_if_wanted(device: str) -> None:
    """If `device` names an emulator, and none is active yet."""
