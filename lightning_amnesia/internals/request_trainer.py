"""The Trainer of a request."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import lightning.pytorch

from lightning_amnesia.internals.distributed import unsharded
from lightning_amnesia.internals.frameworks import namespace_of, pytorch_lightning
from lightning_amnesia.internals.patch import private


class _RequestMixin(lightning.pytorch.Trainer if TYPE_CHECKING else object):  # type: ignore[misc]
    estimated_steps: int | None = None  # the recorded run's length, for schedules that go by the Trainer's estimate
    around_run: Callable[[], AbstractContextManager[None]] | None = None  # encloses a fit, in the process that trains

    @property
    def estimated_stepping_batches(self) -> int | float:
        own = super().estimated_stepping_batches  # it also loads the data, which modules count on
        return self.estimated_steps or own

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with unsharded(args[0]), (self.around_run or nullcontext)():
            return super()._run(*args, **kwargs)


class RequestTrainer(_RequestMixin, lightning.pytorch.Trainer):
    """A request's Trainer for modules of `lightning.pytorch`."""


class _ClassicRequestTrainer(_RequestMixin, pytorch_lightning.Trainer):
    """A request's Trainer for modules of `pytorch_lightning`."""


def request_trainer(model: lightning.pytorch.LightningModule, options: Mapping[str, object]) -> RequestTrainer:
    private(namespace_of(model).Trainer, "_run")  # if Lightning had renamed it, ours would never be called
    kind: type = _ClassicRequestTrainer if namespace_of(model) is pytorch_lightning else RequestTrainer
    return kind(**options)
