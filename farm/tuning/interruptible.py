"""An event loop in a thread of its own.

There a run is never cut in the middle of a commit by Ctrl-C, and it works where the caller has an event loop
already, as in a notebook.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Any


class Interruptible:
    """An event loop that Ctrl-C cancels between two commits."""

    def __init__(self) -> None:
        self.interrupted = False
        self._main: asyncio.Task[Any] | None = None

    def run(self, main: Callable[[], Awaitable[None]]) -> None:
        """Raises what `main` raises. Ctrl-C cancels it, and a second one stops waiting for that."""
        over, crashes = threading.Event(), list[BaseException]()

        async def start() -> None:
            self._main = asyncio.current_task()
            if not self.interrupted:
                await main()

        def serve() -> None:
            try:
                asyncio.run(start())
            except asyncio.CancelledError:
                pass
            except BaseException as error:
                crashes.append(error)
            finally:
                over.set()

        # The caller's context says how messages name options, and in a notebook, which cell gets the output.
        threading.Thread(target=contextvars.copy_context().run, args=[serve], name="coordinator", daemon=True).start()
        try:
            over.wait()
        except KeyboardInterrupt:
            self.interrupted = True
            if self._main is not None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._main.get_loop().call_soon_threadsafe(self._main.cancel)
            over.wait()
        if crashes:
            raise crashes[0]
