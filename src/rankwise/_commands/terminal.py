"""Speak to the user, and hear Ctrl-C."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from .._text import printable

INTERRUPTED = 130  # as a shell reports SIGINT


def say(message: object) -> None:
    print(f"rankwise: {printable(str(message))}", file=sys.stderr)


@contextmanager
def ending_at_ctrl_c(advice: Callable[[], str] = str) -> Iterator[None]:
    """Nothing is half written, so there is no need to wait for LAPACK, which cannot be stopped."""

    def end(*_: object) -> NoReturn:
        os.write(2, f"\nrankwise: interrupted{advice()}\n".encode())
        os._exit(INTERRUPTED)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
