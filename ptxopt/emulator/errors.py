"""How an emulation can fail."""


class UnsupportedError(Exception):
    """The PTX uses something that the emulator lacks. Nothing of the kernel was run."""


class LaunchError(Exception):
    """A GPU would refuse this launch."""


class KernelFaultError(Exception):
    """The kernel did something that it must not. The message names the thread and the line."""

    @property
    def is_unwritten_read(self) -> bool:
        return "never written" in str(self)

    @property
    def silent_on_a_gpu(self) -> bool:
        """Whether a GPU would have gone on, with a result that cannot be relied on."""
        return self.is_unwritten_read or "shared-memory race" in str(self)
