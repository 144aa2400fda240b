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
    from lightning_amnesia.requests.context import Context, Outcome
    from lightning_amnesia.requests.plan import Plan
    from lightning_amnesia.requests.request import Request
    from lightning_amnesia.store.manifest import File, Manifest
    from lightning_amnesia.store.reader import DeltaStore

_OPTIONS = ("repair", "strength", "fade", "model_factory", "copies", "predict")


def stored_updates(store: DeltaStore) -> np.ndarray:
    """The serials, on any branch, that still have one."""
    return np.setdiff1d(store.index.updates(np.arange(store.manifest.steps))["serial"], store.manifest.erased)


@dataclass(frozen=True)
class Method(ABC):
    name: ClassVar[str]
    description: ClassVar[str]  # for a certificate's reader
    options: ClassVar[tuple[str, ...]]  # those of _OPTIONS that it reads
    subtracts: ClassVar[bool] = False
    weak: ClassVar[bool] = False  # it leaves most of a sample
    exact: ClassVar[bool] = False  # it trains from weights that never met the samples
    from_scratch: ClassVar[bool] = False  # it runs the whole recipe once more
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

    def require(self, plan: Plan, request: Request | None) -> None:  # noqa: B027
        """Raises if the store cannot serve these samples this way. There is no request if it is only planned."""

    def ignored(self, request: Request, manifest: Manifest) -> Iterator[Notice]:
        for name in _OPTIONS:
            if getattr(request, name) is not None and name not in self.options:
                yield Notice("ignored-option", f"method={self.name!r} does not use {name}=, so it was ignored.")

    def adds_to(self, earlier: Method) -> bool:
        """Whether it does anything for samples that `earlier` has served."""
        return earlier != self and not earlier.exact

    def trains(self, request: Request, manifest: Manifest) -> bool:
        """Whether it needs a Trainer and the data."""
        return True

    def erases(self, store: DeltaStore, plan: Plan) -> np.ndarray:
        """The serials whose stored updates go when the request is committed."""
        return plan.held

    def discards(self, store: DeltaStore, plan: Plan) -> set[str]:
        """The files that it removes without reading them. It does no harm if those are missing or damaged."""
        content, kept = store.manifest, plan.route.kept[: 0 if self.from_scratch else None]
        files: list[File] = [point for point in content.restore_points if point not in plan.route.points]
        files += [content.checkpoint] if content.checkpoint else []
        if self.exact:
            needed = set(store.index.updates(kept)["segment"].tolist())
            files += [segment for number, segment in enumerate(content.segments) if number not in needed]
            files += [snapshot for snapshot in content.snapshots if snapshot.serial not in kept]
        return {file.name for file in files}

    @abstractmethod
    def run(self, context: Context, trainer: RequestTrainer | None) -> Outcome:
        """Change `context.request.model`. The caller rolls it back on any failure."""
