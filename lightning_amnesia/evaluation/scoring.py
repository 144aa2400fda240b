"""Scoring a model's samples as its run would: for audits, rehearsals and ForgettingMetrics alike."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import cast

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning_utilities import is_overridden
from torch import Tensor, nn

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import IGNORED, Scores, prediction, scores_from
from lightning_amnesia.evaluation.predictions import LossReader, Pair
from lightning_amnesia.evaluation.targets import Predict, Prediction
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.attributes import keeping_attributes, keeping_buffers, keeping_values, muted
from lightning_amnesia.internals.frameworks import (
    NAMESPACES,
    evaluating,
    is_lightning_module,
    isolate_rng,
    namespace_of,
    quiet_lightning,
)
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch, copy_tensors, leaves, map_tensors, select_samples
from lightning_amnesia.samples.rebatching import pool_of, size_of

_BATCH_EFFECT = 0.01  # of the margins' size; less is rounding
_MOST_RETAINED = 10_000  # samples that are held in new batches
_TRANSFER_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


@dataclass(frozen=True)
class Setup:
    """What the run put between a loader and the model."""

    trainer: Trainer | None = None  # for its precision, and for hooks and steps that read it
    datamodule: LightningDataModule | None = None
    batch_size: int | None = None
    device: torch.device | None = None  # None leaves each model where it is

    @classmethod
    def of(
        cls,
        *models: nn.Module,
        datamodule: LightningDataModule | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        device: torch.device | None = None,
    ) -> "Setup":
        """What is not given comes from the last Trainer of the first model that has one."""
        trainer = next(filter(None, map(trainers.attached_trainer, models)), None)
        if trainer:
            datamodule = trainers.datamodule_of(trainer) if datamodule is None else datamodule
            batch_size = batch_size or trainers.batch_size_of(trainer)
            if precision not in (None, trainer.precision):
                trainer = None
        if trainer is None and (precision is not None or is_lightning_module(models[0])):
            trainer = _idle_trainer(models[0], precision, device)
        return cls(trainer, datamodule, batch_size, device)

    def datamodule_hooks(self) -> list[str]:
        """The transfer hooks that the DataModule has. Lightning prefers them to the module's."""
        bases = [space.LightningDataModule for space in NAMESPACES]
        owned = [base for base in bases if isinstance(self.datamodule, base)]
        return [name for name in _TRANSFER_HOOKS if any(is_overridden(name, self.datamodule, base) for base in owned)]


def _idle_trainer(model: nn.Module, precision: str | None, device: torch.device | None) -> Trainer:
    accelerator = "cuda" if (device or typical_weight(model).device).type == "cuda" else "cpu"
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    try:
        with quiet_lightning():
            return namespace_of(model).Trainer(accelerator=accelerator, devices=1, precision=precision, **quiet)
    except ValueError as error:
        raise AmnesiaError(f"Cannot score with `precision` {precision!r}: {error}") from error


@dataclass(frozen=True)
class Scored:
    """A batch's scores, and the outputs and targets behind them as far as those describe single samples."""

    scores: Scores
    pair: Pair | None = None
    in_batch: bool = False  # each sample had to be told from the others of its batch


@contextmanager
def scoring(model: nn.Module, predict: Predict | None, setup: Setup) -> Iterator["Scorer"]:
    """Inside it the model is in eval mode on the set-up's device, and its Trainer says that it is validating."""
    home = typical_weight(model).device
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(evaluating(model))
        if setup.device not in (None, home):
            stack.callback(model.to, home)
            model.to(setup.device)
        if setup.trainer:
            stack.enter_context(trainers.validating(setup.trainer, model, setup.datamodule))
        yield Scorer(model, predict, setup, stack)


class Scorer:
    """By `predict`; or else by `forward` and the labels; or else by the loss function that `training_step` calls."""

    def __init__(self, model: nn.Module, predict: Predict | None, setup: Setup, cleanup: ExitStack) -> None:
        self.model, self.predict, self.setup, self._cleanup = model, predict, setup, cleanup
        self._has_step = predict is None and is_lightning_module(model) and model.automatic_optimization
        self._by_step: bool | None = None if self._has_step else False  # the first batch decides
        self._guarded = False

    def __call__(self, batch: Batch) -> Scored:
        """`batch` is as its loader gives it, and stays so."""
        batch, trainer = self._transferred(copy_tensors(batch)), self.setup.trainer
        with ExitStack() as stack:
            if trainer:
                stack.enter_context(trainers.precision_context(trainer, typical_weight(self.model).dtype))
            if self._by_step is None:
                return self._first(batch)
            return self._from_step(batch) if self._by_step else self._from_forward(batch)

    def depends_on_batch(self, batch: Batch) -> bool:
        """Whether samples score otherwise in half of their batch, as with in-batch negatives."""
        size = size_of(batch) or 0
        try:
            whole = self(batch)
            half = select_samples(batch, list(range(size // 2)), size) if size > 1 else None
            if whole.in_batch or half is None:
                return whole.in_batch
            ours, theirs = whole.scores.margin[: size // 2], self(half).scores.margin
            return bool((ours - theirs).abs().mean() > _BATCH_EFFECT * ours.abs().mean())
        except (RuntimeError, ValueError, IndexError, AssertionError):  # it may take only the run's size
            return True

    def _transferred(self, batch: Batch) -> Batch:
        model, setup, weight = self.model, self.setup, typical_weight(self.model)
        owners = dict.fromkeys(_TRANSFER_HOOKS, model) if is_lightning_module(model) else {}
        hooks = {name: getattr(owner, name) for name, owner in owners.items()}
        hooks |= {name: getattr(setup.datamodule, name) for name in setup.datamodule_hooks()}
        before, transfer, after = map(hooks.get, _TRANSFER_HOOKS)
        if setup.trainer and weight.dtype != torch.float32:
            batch = setup.trainer.precision_plugin.convert_input(batch)
        batch = before(batch, 0) if before else batch
        batch = transfer(batch, weight.device, 0) if transfer else move_data_to_device(batch, weight.device)
        return after(batch, 0) if after else batch

    def _first(self, batch: Batch) -> Scored:
        found: Scored | Exception
        try:
            found = self._from_forward(copy_tensors(batch))
        except (AmnesiaError, RuntimeError, ValueError, IndexError) as error:
            found = error
        if isinstance(found, Exception) or found.scores.correct is None:
            with suppress(Exception):
                read = self._from_step(batch)
                if isinstance(found, Exception) or read.in_batch:  # an encoder and pairs only look like a regression
                    self._by_step = True
                    return read
        if isinstance(found, Exception):
            raise found
        self._by_step = False
        return found

    def _from_forward(self, batch: Batch) -> Scored:
        return _scored(prediction(self.model, batch, self.predict), batch)

    def _from_step(self, batch: Batch) -> Scored:
        model = cast(LightningModule, self.model)
        if not self._guarded:  # a step may update a moving average of the weights
            self._cleanup.enter_context(keeping_values([p for p in model.parameters() if not p.requires_grad]))
            self._guarded = True
        dtype, indices = typical_weight(model).dtype, [0] if trainers.takes_batch_idx(model.training_step) else []
        batch = map_tensors(batch, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        with keeping_attributes(model), keeping_buffers(model), muted(model), torch.enable_grad():
            with LossReader() as reader:
                model.training_step(copy_tensors(batch), *indices)
            pairs = [_by_sample((outputs.detach(), targets.detach()), batch) for outputs, targets in reader.pairs]
        parts = [_scored(pair, batch) for pair in pairs if pair is not None]
        if not parts:
            raise AmnesiaError("The loss of `training_step` does not give each sample a score. Pass `predict`.")
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((part.scores.loss, part.scores.margin, part.scores.correct) for part in parts), strict=True)
        loss, margin, correct = ([each for each in column if each is not None] for column in columns)
        means = Scores(_mean(loss), _mean(margin), _mean(correct) if correct else None)
        return Scored(means, None, any(part.in_batch for part in parts))


def _mean(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).mean(0)


def _scored(predicted: Prediction, batch: Batch) -> Scored:
    scores = scores_from(predicted)
    if isinstance(predicted, Tensor):
        return Scored(scores)
    return Scored(scores, in_batch=True) if _are_places(predicted[1], batch) else Scored(scores, predicted)


def _are_places(targets: Tensor, batch: Batch) -> bool:
    """Targets that count up, and that the batch did not bring, name its samples and not classes."""
    places = list(range(len(targets)))
    if targets.ndim != 1 or targets.is_floating_point() or targets.tolist() != places:
        return False
    columns = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.numel() == len(places))
    return not any(column.flatten().tolist() == places for column in columns)


def _by_sample(pair: Pair, batch: Batch) -> Pair | None:
    """With a row for each sample. Flattened tokens are folded back only if their rows are found in the batch."""
    (outputs, targets), size = pair, size_of(batch)
    if size is None or len(targets) == size:
        return pair
    if targets.ndim != 1 or outputs.ndim != 2 or len(targets) % size:
        return None
    rows = targets.reshape(size, -1)
    for tokens in (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim > 1 and len(leaf) == size):
        for shift in (0, 1):
            theirs = tokens.flatten(1)[:, shift : shift + rows.shape[1]]
            ours = rows[:, : theirs.shape[1]]
            if ours.numel() and bool(((ours == theirs) | (ours == IGNORED)).all()):
                return outputs.reshape(size, -1, outputs.shape[1]).transpose(1, 2), rows
    return None


def batched_alike(
    sets: Mapping[str, Iterable[Batch]], model: nn.Module, predict: Predict | None, setup: Setup
) -> tuple[dict[str, Iterable[Batch]], bool]:
    """The sets, and whether their scores can be compared. Where a score depends on the batch, they are batched anew.

    The size is the run's, or else that of `retain`, and at most that of the smallest set.
    """
    firsts = {}
    for name, batches in sets.items():
        if not isinstance(batches, Iterator):
            with isolate_rng(0, batches):
                firsts[name] = next(iter(batches), None)
    if any(batch is None for batch in firsts.values()):  # the caller names the empty set
        return dict(sets), True
    if not depends_on_batch(firsts.values(), model, predict, setup):
        return dict(sets), True
    kept = {name: list(batches) if isinstance(batches, Iterator) else batches for name, batches in sets.items()}
    pools = {}
    for name, batches in kept.items():
        with isolate_rng(0, batches):
            if pool := pool_of(batches, _MOST_RETAINED) if name == "retain" else pool_of(batches):
                pools[name] = pool
    if len(pools) < len(kept):
        with isolate_rng(0, kept["retain"]):
            return kept, len({size_of(batch) for batches in kept.values() for batch in batches}) == 1
    wanted = setup.batch_size or size_of(firsts.get("retain", firsts["forget"])) or 1
    size = min(wanted, *(pool.count for pool in pools.values()))
    with isolate_rng(0):
        return {name: list(pool.batches(size)) for name, pool in pools.items()}, True


def depends_on_batch(batches: Iterable[Batch], model: nn.Module, predict: Predict | None, setup: Setup) -> bool:
    with isolate_rng(0), scoring(model, predict, setup) as scorer:
        return any(map(scorer.depends_on_batch, batches))
