"""A Trainer whose counters can stand anywhere in a recorded run, while its loops start from zero."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import lightning.pytorch

from lightning_amnesia.internals.distributed import unsharded
from lightning_amnesia.internals.frameworks import namespace_of, pytorch_lightning


@dataclass
class Timeline:
    """What the module's hooks read from the Trainer."""

    epoch: int
    first_step: int  # `global_step` before this Trainer's first step
    max_epochs: int
    max_steps: int
    estimated_steps: int
    last_step: float = math.inf  # `global_step` never passes it


class _TimelineMixin(lightning.pytorch.Trainer if TYPE_CHECKING else object):  # type: ignore[misc]
    timeline: Timeline | None = None
    around_run: Callable[[], AbstractContextManager[None]] | None = None  # runs in the process that trains

    @property
    def global_step(self) -> int:
        own = super().global_step
        return int(min(self.timeline.first_step + own, self.timeline.last_step)) if self.timeline else own

    @property
    def current_epoch(self) -> int:
        return self.timeline.epoch if self.timeline else super().current_epoch

    @property
    def max_epochs(self) -> int | None:
        return self.timeline.max_epochs if self.timeline else super().max_epochs

    @property
    def max_steps(self) -> int:
        return self.timeline.max_steps if self.timeline else super().max_steps

    @property
    def estimated_stepping_batches(self) -> int | float:
        own = super().estimated_stepping_batches  # it also loads the data, which modules count on
        return self.timeline.estimated_steps if self.timeline else own

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with unsharded(args[0]), (self.around_run or nullcontext)():
            return super()._run(*args, **kwargs)


class RequestTrainer(_TimelineMixin, lightning.pytorch.Trainer):
    """For modules of `lightning.pytorch`."""


class _ClassicRequestTrainer(_TimelineMixin, pytorch_lightning.Trainer):
    """For modules of `pytorch_lightning`."""


def request_trainer(model: lightning.pytorch.LightningModule, options: Mapping[str, object]) -> RequestTrainer:
    kind: type = _ClassicRequestTrainer if namespace_of(model) is pytorch_lightning else RequestTrainer
    return kind(**options)
