"""Signal delivery through a pipe, for event loops."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable
from contextlib import suppress


class SignalPipe:
    """Writes each signal's number to a pipe, so that an event loop can poll signals like any file descriptor."""

    def __init__(self, signal_numbers: Iterable[int]) -> None:
        self._read_fd, self._write_fd = os.pipe()
        self._signal_numbers = list(signal_numbers)
        for descriptor in (self._read_fd, self._write_fd):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(self._write_fd, warn_on_full_buffer=False)
        for signal_number in self._signal_numbers:
            signal.signal(signal_number, lambda signal_number, frame: None)

    def fileno(self) -> int:
        return self._read_fd

    def read_signals(self) -> set[int]:
        """Return the signals received since the last call, without blocking."""
        with suppress(BlockingIOError):
            return set(os.read(self._read_fd, 4096))
        return set()

    def close(self) -> None:
        """Close the pipe and restore the default handlers."""
        signal.set_wakeup_fd(-1)
        for signal_number in self._signal_numbers:
            signal.signal(
                signal_number, signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
            )
        os.close(self._read_fd)
        os.close(self._write_fd)
