"""Finding the data that a request validates on."""

from collections.abc import Iterable, Iterator
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.frameworks import overrides
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.training.data import is_datamodule, prepared
from lightning_amnesia.training.job import Data


def check_validation(validation: object) -> None:
    if isinstance(validation, Iterator):
        raise RequestError("`validation` can be read only once. Pass a DataLoader or a list of batches.")
    batches = isinstance(validation, Iterable) and not isinstance(validation, (Tensor, str, bytes))
    map_style = isinstance(validation, Dataset) and not isinstance(validation, IterableDataset)
    if validation is not None and not is_datamodule(validation) and (map_style or not batches):
        raise RequestError(
            f"`validation` is a {type(validation).__name__}. Pass a DataLoader, a list of batches or a DataModule."
        )


def validation_data(
    given: Data | None, owners: Iterable[object], last: Data | None, module: LightningModule | None
) -> Data | None:
    """`given`, or else that of a DataModule among `owners`, the `last` Trainer's, or the module's own."""
    if given is not None and not is_datamodule(given):
        return given
    for owner in (given, *owners):
        if is_datamodule(owner) and overrides(owner, "val_dataloader"):
            return prepared(owner).val_dataloader()
    if last is not None:
        return last
    return module.val_dataloader() if module and overrides(module, "val_dataloader") else None


def first_loader(found: Any) -> Iterable[Batch] | None:
    parts = getattr(found, "flattened", None) or (list(found.values()) if isinstance(found, dict) else found)
    if isinstance(parts, (list, tuple)) and all(isinstance(part, DataLoader) for part in parts):
        return parts[0] if parts else None
    return found
