"""What every method says of itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from lightning_amnesia.errors import Notice, RequestError

if TYPE_CHECKING:
    from lightning_amnesia.internals.request_trainer import RequestTrainer
    from lightning_amnesia.store.manifest import Manifest
    from lightning_amnesia.store.reader import DeltaStore
    from lightning_amnesia.unlearning.context import Context, Outcome
    from lightning_amnesia.unlearning.plan import Plan
    from lightning_amnesia.unlearning.request import Request

_OPTIONS = ("repair", "strength", "fade", "model_factory", "copies", "predict")


@dataclass(frozen=True)
class Method(ABC):
    name: ClassVar[str]
    options: ClassVar[tuple[str, ...]]  # those of _OPTIONS that it reads
    subtracts: ClassVar[bool] = False
    from_scratch: ClassVar[bool] = False  # it keeps nothing of the weights that it is given
    blocks_subtraction: ClassVar[bool] = False  # afterwards, the samples' recorded updates are not all there is to them

    def check(self, request: Request) -> None:
        """Raises if the options contradict the method."""
        if request.strength is not None and "strength" not in self.options:
            raise RequestError(f"method={self.name!r} subtracts nothing, so it has no strength. Leave strength out.")
        if request.fade and ("fade" not in self.options or request.repair == 0):
            raise RequestError("Only the repair after a subtraction pulls towards the anchor. Leave fade out.")
        if request.repair == 0 and "repair" in self.options and not self.subtracts:
            raise RequestError(
                f"method={self.name!r} works by training, so repair=0 would do nothing. Leave repair out."
            )

    def ignored(self, request: Request, manifest: Manifest) -> Iterator[Notice]:
        for name in _OPTIONS:
            if getattr(request, name) is not None and name not in self.options:
                yield Notice("ignored-option", f"method={self.name!r} does not use {name}=, so it was ignored.")

    def adds_to(self, earlier: Method) -> bool:
        """Whether it does anything for samples that `earlier` has served."""
        return earlier != self and not earlier.from_scratch

    def trains(self, request: Request, manifest: Manifest) -> bool:
        """Whether it needs a Trainer and the data."""
        return True

    def erases(self, store: DeltaStore, plan: Plan) -> np.ndarray:
        """The serials whose stored updates go when the request is committed."""
        return plan.held

    @abstractmethod
    def run(self, context: Context, trainer: RequestTrainer | None) -> Outcome:
        """Change `context.request.model`. The caller rolls it back on any failure."""
