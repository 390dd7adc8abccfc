"""Keep Ctrl-C from landing in the middle of work that must be done whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Deliver a Ctrl-C at the end of the block. A second one is delivered at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # no exception can come from it here
        return
    pending: list[Any] = []

    def hold(*arguments: Any) -> None:
        if pending:
            handler(*pending.pop())
        else:
            pending.append(arguments)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending.pop())
