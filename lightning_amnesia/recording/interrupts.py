"""Holding signals back while the store's state is half updated."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

from lightning.pytorch import Trainer


class SignalShield:
    """Delays signal handlers between `hold` and `release`, or inside a `with` block.

    The handlers raise, or save a checkpoint for SLURM's requeue. A second Ctrl-C is not delayed.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._depth = 0
        self._held: dict[int, FrameType | None] = {}
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        if threading.current_thread() is not threading.main_thread():
            return
        numbers = {getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")}
        numbers.add(getattr(getattr(trainer.strategy, "cluster_environment", None), "requeue_signal", None))
        for number in filter(None, numbers):
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_second_interrupt = number == signal.SIGINT and number in self._held
        if self._depth and not is_second_interrupt:
            self._held[number] = frame
        else:
            self._held.pop(number, None)
            self._handlers[number](number, frame)

    def hold(self) -> None:
        self._depth += 1

    def release(self) -> None:
        self._depth -= 1
        while self._held and not self._depth:
            number, frame = self._held.popitem()
            self._handlers[number](number, frame)

    def __enter__(self) -> None:
        self.hold()

    def __exit__(self, *_: object) -> None:
        self.release()

    def remove(self) -> None:
        """Put the original handlers back."""
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)
