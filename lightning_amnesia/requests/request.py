"""A request's arguments, and the checks that do not depend on its method."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

from lightning_amnesia.errors import RequestError

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

    from lightning_amnesia.evaluation.batches import Predict
    from lightning_amnesia.evaluation.metrics import ForgettingMetrics
    from lightning_amnesia.samples.ids import SampleIds
    from lightning_amnesia.store.receipt import Receipt

_LONGEST_REPAIR = 10  # times the training
_LONGEST_NOTE = 10_000


@dataclass(frozen=True)
class Request:
    """The arguments of `Unlearner.unlearn`, which describes them."""

    model: LightningModule
    samples: Any
    groups: Any
    data: Any
    ids: SampleIds
    repair: float | None
    strength: float | None
    fade: float | None
    model_factory: Callable[[], LightningModule] | None
    copies: int | None
    predict: Predict | None
    metrics: ForgettingMetrics | None
    trainer_kwargs: dict[str, Any]
    commit: bool
    seed: int | None
    progress: bool
    loaded_from: str | None
    validation: Any
    tolerance: float | None
    confirm: Callable[[Receipt], bool] | None
    note: str | None
    absent_samples: list[Any] = field(default_factory=list)  # named by the user, and not in the training data
    absent_groups: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_note(self.note)
        for name in ("repair", "strength", "tolerance"):
            if not _is_below(getattr(self, name), math.inf):
                raise RequestError(
                    f"{name}={getattr(self, name)!r} is not a share. Pass a number such as 0.1, or None for our choice."
                )
        if not _is_below(self.fade, 1):
            raise RequestError(
                f"fade={self.fade!r} is not a share below 1. Pass a number such as 0.3, or None for our choice."
            )
        if self.repair is not None and self.repair > _LONGEST_REPAIR:
            raise RequestError(
                f"repair={self.repair} is a share of the training steps, not a count; 0.1 is a tenth. "
                f"The limit is {_LONGEST_REPAIR}."
            )
        if self.copies is not None and self.copies < 1:
            raise RequestError(f"copies={self.copies} would relabel nothing. Pass 1 or more.")

    def __getstate__(self) -> dict[str, Any]:
        """A spawned process gets the model and the data from Lightning. The rest is used up, and may not pickle."""
        return (
            vars(self)
            | dict.fromkeys(("model", "samples", "groups", "data", "model_factory", "confirm"))
            | {"trainer_kwargs": {}}
        )


def check_note(note: Any) -> None:
    if note is not None and (not isinstance(note, str) or len(note) > _LONGEST_NOTE):
        raise RequestError(f"A note is text of at most {_LONGEST_NOTE:,} characters, such as a ticket's number.")


def _is_below(value: Any, limit: float) -> bool:
    return value is None or (isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < limit)
