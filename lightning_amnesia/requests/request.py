"""The arguments of a request, apart from its method's options."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning.pytorch import LightningModule

from lightning_amnesia.evaluation.metrics import ForgettingMetrics
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.methods.options import check_share
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.training.trainer import TrainerKwargs


@dataclass(frozen=True, kw_only=True)
class Request:
    """The checked arguments of `Unlearner.unlearn`, which describes them."""

    model: LightningModule
    subject: Subject
    data: Data | None
    validation: Data | None
    ids: SampleIds
    tolerance: float | None
    score: Callable[[LightningModule], float] | None
    accept: list[str]
    finish: Callable[[LightningModule], object] | None
    unrelated: list[str]
    metrics: ForgettingMetrics | None
    trainer_kwargs: TrainerKwargs
    commit: bool
    confirm: Callable[[Receipt], bool] | None
    loaded_from: str | None
    seed: int | None
    progress: bool

    def __post_init__(self) -> None:
        check_share("tolerance", self.tolerance)
