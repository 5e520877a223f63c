"""Keeping Ctrl-C and requests to end the process out of a step that must finish."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_ENDING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """They take effect after the block. Only the main thread can arrange that."""
    arrived: list[int] = []

    def deliver() -> None:
        for number in arrived:
            signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        stack.callback(deliver)
        for number in _ENDING if threading.current_thread() is threading.main_thread() else ():
            if (handler := signal.getsignal(number)) is not None:  # one from C cannot be put back
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, frame: arrived.append(number))
        yield
