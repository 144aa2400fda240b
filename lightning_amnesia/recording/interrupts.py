"""Holding Ctrl-C back for the moment in which the weights have moved but the step is not recorded yet."""

import signal
import threading
from typing import Any


class InterruptShield:
    """A second Ctrl-C goes through at once. Lightning itself holds SIGTERM back until a batch ends."""

    def __init__(self) -> None:
        self.raised = False
        self._held: tuple[int, Any] | None = None
        self._previous: Any = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and callable(self._previous):
            signal.signal(signal.SIGINT, self._handle)

    def _handle(self, number: int, frame: Any) -> None:
        if self.raised and not self._held:
            self._held = number, frame
        else:
            self._held = None
            self._previous(number, frame)

    def lower(self) -> None:
        held, self._held, self.raised = self._held, None, False
        if held:
            self._previous(*held)

    def remove(self) -> None:
        if signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._previous)
