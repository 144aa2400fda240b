"""A request's arguments, apart from its method's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_amnesia.methods.options import check_share
from lightning_amnesia.store.receipt import Receipt, Subject

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

    from lightning_amnesia.training.job import Settings


@dataclass(frozen=True)
class Request:
    """`Unlearner.unlearn` describes them."""

    model: "LightningModule"
    subject: Subject
    settings: "Settings"
    score: "Callable[[LightningModule], float] | None"
    accept: list[str]
    seed: int | None
    loaded_from: str | None
    confirm: Callable[[Receipt], bool] | None

    def __post_init__(self) -> None:
        check_share("tolerance", self.settings.tolerance)

    finish: "Callable[[LightningModule], object] | None"
