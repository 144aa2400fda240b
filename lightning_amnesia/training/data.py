"""Finding the data that a request trains and validates on."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeGuard, cast

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals import request_fit, trainers
from lightning_amnesia.internals.frameworks import NAMESPACES, namespace_of, overrides
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.recording.callback import AmnesiacCallback
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import SampleIds
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.run import TrainingRun


def sample_ids(model: LightningModule | None, data: Data | None, ids: SampleIds, store: DeltaStore) -> SampleIds:
    """Return how to identify the samples: as the user's `ids` say, or else as the training run did."""
    if ids.keyed:
        return ids
    run = store.manifest.training
    trainer = None if model is None else trainers.attached_trainer(model)
    if trainer:
        for callback in trainers.callbacks_of(trainer):
            if isinstance(callback, AmnesiacCallback) and callback.path == store.path:
                # The callback's ids go by position, so they may not fit other data.
                same_data = data is None or data is trainers.given_training_data(trainer)
                given = callback.ids.sample_ids if same_data else run.id_column
                return replace(ids, sample_ids=given, ids_from_batch=callback.ids.ids_from_batch)
    if isinstance(run.ids_from_batch, dict):
        raise RequestError("Training read its ids with a function. Pass the same one as `ids_from_batch`.")
    return replace(ids, sample_ids=run.id_column, ids_from_batch=run.ids_from_batch)


def is_datamodule(data: object) -> TypeGuard[LightningDataModule]:
    return isinstance(data, tuple(space.LightningDataModule for space in NAMESPACES))


def _is_loader(data: Data | None) -> bool:
    return data is not None and not is_datamodule(data)


def _data_or_last(model: LightningModule, data: Data | None) -> Data | None:
    """Return `data`, or else the loaders or the DataModule that the model's last Trainer was given."""
    if data is not None:
        return data
    trainer = trainers.attached_trainer(model)
    given = trainers.given_training_data(trainer) if trainer else None
    return None if isinstance(given, nn.Module) else given


def brings_data(model: LightningModule) -> bool:
    """Return whether the module has loaders of its own, or a Trainer that may have some."""
    has_loaders = any(overrides(model, hook) for hook in ("train_dataloader", "val_dataloader"))
    return has_loaders or trainers.attached_trainer(model) is not None


def training_data(model: LightningModule, data: Data | None, ids: SampleIds) -> Data | None:
    """Return `data`, or else what the model's last Trainer was given. None means that the module makes the loader.

    A loader is put into a copy of the last Trainer's DataModule, if that has hooks which prepare each batch.
    """
    lightning = namespace_of(model)
    if isinstance(data, Dataset) and ids.ids_from_batch is None:  # with it, anything iterable can be recorded
        raise RequestError("`data` is a Dataset. Pass the training DataLoader or LightningDataModule.")
    if is_datamodule(data) and not isinstance(data, lightning.LightningDataModule):
        raise RequestError(
            f"The model is from {lightning.__name__} and the DataModule from Lightning's other package, and a Trainer "
            f"cannot mix them. Derive the DataModule from {lightning.__name__}.LightningDataModule."
        )
    data = _data_or_last(model, data)
    if data is None and not overrides(model, "train_dataloader"):
        raise RequestError(
            "This request needs the training data, and the model has none. Pass the training DataLoader or "
            "LightningDataModule as `data`, or set `repair` to 0 to subtract recorded steps without a repair."
        )
    datamodule = _datamodule_with_hooks(model, data)
    if datamodule is None:
        return data
    datamodule = copy.copy(datamodule)
    vars(datamodule)["train_dataloader"] = partial(_identity, data)  # a lambda would not pickle
    return datamodule


def _identity(loader: Data | None) -> Data | None:
    return loader


def _datamodule_with_hooks(model: LightningModule, data: Data | None) -> LightningDataModule | None:
    """Return the last Trainer's DataModule, if `data` is a loader whose batches would miss its transfer hooks."""
    trainer = trainers.attached_trainer(model)
    given = trainers.given_training_data(trainer) if trainer else None
    if _is_loader(data) and is_datamodule(given) and trainers.transfer_hooks(given):
        return given
    return None


def check_hooks(model: LightningModule, data: Data | None, ids: SampleIds, run: TrainingRun) -> None:
    """Raise if a DataModule's hooks prepared the run's batches, and would not run for the loader `data`."""
    if run.data_hooks and ids.check_data and _is_loader(data) and _datamodule_with_hooks(model, data) is None:
        raise RequestError(
            f"In training, {listed(run.data_hooks)} prepared each batch, and a loader alone does not. Pass the "
            "DataModule as `data`. If this loader's batches are prepared already, pass check_data=False "
            "(--no-check-data)."
        )


def prepared(datamodule: LightningDataModule) -> LightningDataModule:
    """Return the DataModule, set up for a fit unless a Trainer has done that."""
    if datamodule.trainer is None:
        datamodule.prepare_data()
        datamodule.setup("fit")
    return datamodule


def validation_loaders(model: LightningModule) -> Data | None:
    """Return the validation loaders that were passed to the model's last Trainer. Lightning finds any others."""
    trainer = trainers.attached_trainer(model)
    return trainers.given_validation_loaders(trainer) if trainer else None


def is_set_up(model: LightningModule, data: Data | None) -> bool:
    """Return whether the training data is the DataModule of the model's last Trainer, and has no `teardown`."""
    trainer = trainers.attached_trainer(model)
    data = _datamodule_with_hooks(model, data) or _data_or_last(model, data)
    return bool(trainer and trainers.datamodule_of(trainer) is data and stays_set_up(data))


def stays_set_up(data: Data | None) -> bool:
    """Return whether `data` is a DataModule without a `teardown`."""
    return is_datamodule(data) and not overrides(data, "teardown")


@contextmanager
def borrowing_datamodule(data: Data | None, is_set_up: bool) -> Iterator[None]:
    """Let a fit use the user's DataModule, and give that its own Trainer back afterwards.

    If it `is_set_up`, the fit does not call `setup` again.
    """
    with ExitStack() as stack:
        if is_datamodule(data):
            stack.callback(setattr, data, "trainer", data.trainer)
            if is_set_up:
                stack.enter_context(request_fit.skipping_setup(data))
        yield


def as_combined(loaders: Data, model: LightningModule | None) -> CombinedLoader:
    """Return one or several training loaders as the CombinedLoader that a fit would make of them."""
    if isinstance(loaders, tuple(space.utilities.CombinedLoader for space in NAMESPACES)):
        return cast(CombinedLoader, loaders)
    return namespace_of(model).utilities.CombinedLoader(loaders, "max_size_cycle")


def check_validation(validation: object) -> None:
    """Raise unless `validation` is None, a DataModule, or batches that can be read more than once."""
    if isinstance(validation, Iterator):
        raise RequestError("`validation` can be read only once. Pass a DataLoader or a list of batches.")
    if validation is None or is_datamodule(validation):
        return
    gives_batches = isinstance(validation, Iterable) and not isinstance(validation, (Tensor, str, bytes))
    is_map_style = isinstance(validation, Dataset) and not isinstance(validation, IterableDataset)
    if is_map_style or not gives_batches:
        raise RequestError(
            f"`validation` is a {type(validation).__name__}. Pass a DataLoader, a list of batches or a DataModule."
        )


def validation_loader(
    given: Data | None, owners: Iterable[object], last: Data | None, module: LightningModule | None
) -> Iterable[Batch] | None:
    """Return the first loader of `given`, or else of a DataModule in `owners`, the `last` Trainer or the module."""
    if _is_loader(given):
        return _first_loader(given)
    for owner in (given, *owners):
        if is_datamodule(owner) and overrides(owner, "val_dataloader"):
            return _first_loader(prepared(owner).val_dataloader())
    if last is not None:
        return _first_loader(last)
    if module and overrides(module, "val_dataloader"):
        return _first_loader(module.val_dataloader())
    return None


def _first_loader(loaders: object) -> Iterable[Batch] | None:
    """Return the first of several loaders. A single one, or a list of batches, is returned as it is."""
    parts = list(loaders.values()) if isinstance(loaders, dict) else getattr(loaders, "flattened", loaders)
    if isinstance(parts, (list, tuple)) and all(isinstance(part, DataLoader) for part in parts):
        return parts[0] if parts else None
    return cast(Iterable[Batch] | None, loaders)
