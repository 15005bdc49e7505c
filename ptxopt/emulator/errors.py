"""How an emulation can fail."""


class UnsupportedError(Exception):
    """The module needs something that the emulator lacks, or a thread has reached such an instruction."""


class LaunchError(Exception):
    """A GPU would refuse this launch."""


class KernelFaultError(Exception):
    """The kernel did something that it must not. The message names the thread and the line."""

    @property
    def is_doubtful_read(self) -> bool:
        """Whether it read a value that cannot be relied on, which does no harm if the value is thrown away."""
        return "never written" in str(self) or "global-memory race: it reads" in str(self)

    @property
    def silent_on_a_gpu(self) -> bool:
        """Whether a GPU would have gone on, with a result that cannot be relied on."""
        return self.is_doubtful_read or any(
            words in str(self) for words in ("-memory race", "register race", "missing fence")
        )
