"""The loss on data that the model has never seen, by the module's own steps."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from inspect import signature
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.data import extract_batch_size
from lightning_utilities import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import evaluating, isolate_rng, namespace_of
from lightning_amnesia.internals.request_fit import capturing_logs
from lightning_amnesia.internals.request_trainer import RequestTrainer, Timeline
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.samples.batches import Batch, copy_tensors
from lightning_amnesia.training.data import is_datamodule, prepared
from lightning_amnesia.training.job import Data, Job
from lightning_amnesia.training.loss import training_loss, without_trace

_MOST_BATCHES = 100  # enough for a mean, and a bound on the cost of a large or endless validation set


@contextmanager
def measuring(trainer: RequestTrainer, job: Job) -> Iterator[None]:
    """Eval mode, fixed random numbers and no trace. The counters stand at the last step before the request."""
    module, run, start = trainer.lightning_module, job.run, job.start
    step = max(start.global_step - 1, 0)
    timeline = Timeline(start.epoch, step, run.max_epochs, run.max_steps, run.estimated_steps or step + 1, step)
    with ExitStack() as stack:
        stack.enter_context(isolate_rng(0))
        stack.enter_context(evaluating(module))
        stack.enter_context(without_trace(module, run))
        stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
        stack.callback(setattr, trainer, "timeline", trainer.timeline)
        trainer.timeline, trainer.validating = timeline, True  # DataModules read that to decide whether to augment
        yield


class Validator:
    """Every measurement is on the same batches, with the same random numbers."""

    def __init__(self, trainer: RequestTrainer, job: Job, loader: Iterable[Batch], ranks: Ranks) -> None:
        self.trainer, self.job, self.loader, self.ranks = trainer, job, loader, ranks
        self._step = self._validation_loss

    def loss(self, batches: int = _MOST_BATCHES) -> float:
        """The mean over the first `batches`, in eval mode."""
        trainer, total, count = self.trainer, 0.0, 0
        with isolate_rng(0, self.loader), measuring(trainer, self.job):
            for batch in islice((batch for batch in self.loader if batch is not None), batches):
                loss = self._step(trainers.prepare_batch(trainer, copy_tensors(batch)))
                if loss is not None:
                    size = _size_of(batch)
                    total, count = total + size * float(loss.detach()), count + size
        totals, counts = zip(*self.ranks.gather((total, count)), strict=True)
        return sum(totals) / sum(counts) if sum(counts) else math.nan

    def choose_step(self) -> None:
        """`validation_step` if it gives something called a loss, or else `training_step`. Raises if neither works."""
        with suppress(Exception):
            if math.isfinite(self.loss(1)):
                return
        self._step = self._training_loss
        if not math.isfinite(self.loss(1)):
            raise ValueError("it gave no batch, or no step gave a finite loss")

    def _training_loss(self, batch: Batch) -> Tensor | None:
        return training_loss(self.trainer.lightning_module, batch, gradients=False)

    def _validation_loss(self, batch: Batch) -> Tensor | None:
        module = self.trainer.lightning_module
        if not is_overridden("validation_step", module, namespace_of(module).LightningModule):
            return None
        indices = [0] * min(2, len(signature(module.validation_step).parameters) - 1)  # the batch's and the loader's
        precision = self.trainer.precision_plugin.val_step_context()
        with capturing_logs(module) as logged, torch.no_grad(), precision:
            output = module.validation_step(batch, *indices)
        found = logged | (dict(output) if isinstance(output, Mapping) else {})
        losses = [name for name, value in found.items() if "loss" in str(name).lower() and _is_number(value)]
        # "val_loss" is the whole, where "val_kl_loss" is a part.
        return torch.as_tensor(found[min(losses, key=len)]) if losses else None


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)


def _size_of(batch: Batch) -> int:
    try:
        return extract_batch_size(batch)
    except Exception:  # Lightning cannot see into this batch
        return 1


def check_validation(validation: object) -> None:
    if isinstance(validation, Iterator):
        raise RequestError("`validation` can be read only once. Pass a DataLoader or a list of batches.")
    batches = isinstance(validation, Iterable) and not isinstance(validation, (Tensor, str, bytes))
    map_style = isinstance(validation, Dataset) and not isinstance(validation, IterableDataset)
    if validation is not None and not is_datamodule(validation) and (map_style or not batches):
        raise RequestError(
            f"`validation` is a {type(validation).__name__}. Pass a DataLoader, a list of batches or a DataModule."
        )


def open_validator(trainer: RequestTrainer, job: Job, ranks: Ranks) -> Validator | None:
    """On the request's validation data, or else the DataModule's, the module's or the last Trainer's."""
    settings = job.settings
    try:
        owners = trainers.datamodule_of(trainer), settings.data
        loader = first_loader(
            validation_data(settings.validation, owners, job.last_validation, trainer.lightning_module)
        )
        if loader is not None:
            validator = Validator(trainer, job, loader, ranks)
            validator.choose_step()
            return validator
        cause = "there is none"
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if settings.validation is not None:
            raise RequestError(
                f"Cannot measure a loss on `validation` ({cause}). Pass batches that validation_step or "
                "training_step takes."
            ) from error
    if settings.tolerance is not None:
        raise RequestError(
            f"`tolerance` needs a loss on validation data ({cause}). Pass a loader of unseen samples as `validation`."
        )
    return None


def validation_data(
    given: Data | None, owners: Iterable[object], last: Data | None, module: LightningModule
) -> Data | None:
    """`given`, or else that of a DataModule among `owners`, the `last` Trainer's, or the module's own."""
    if given is not None and not is_datamodule(given):
        return given
    lightning = namespace_of(module)
    for owner in (given, *owners):
        if is_datamodule(owner) and is_overridden("val_dataloader", owner, lightning.LightningDataModule):
            return prepared(owner).val_dataloader()
    if last is not None:
        return last
    return module.val_dataloader() if is_overridden("val_dataloader", module, lightning.LightningModule) else None


def first_loader(found: Any) -> Iterable[Batch] | None:
    parts = getattr(found, "flattened", None) or (list(found.values()) if isinstance(found, dict) else found)
    if isinstance(parts, (list, tuple)) and all(isinstance(part, DataLoader) for part in parts):
        return parts[0] if parts else None
    return found
