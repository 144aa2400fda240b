"""Making an adopted model's store, from a fit of an untrained copy that ends as soon as it has an early model."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.utils.data import DataLoader

from lightning_amnesia.errors import RequestError, SetupError, StoreError
from lightning_amnesia.evaluation.scorer import Scorer
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals import fit_loop, request_fit, trainers
from lightning_amnesia.internals.copying import copy_of
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import Callback, evaluating, isolate_rng, overrides, quiet_lightning
from lightning_amnesia.internals.loaders import why_opaque
from lightning_amnesia.internals.tensors import stepping_optimizers
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.recording import description
from lightning_amnesia.recording.skipping import skipping
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import SampleIds, ids_in
from lightning_amnesia.samples.order import describe_loader, drawn_rows
from lightning_amnesia.samples.reader import Reader, Reads
from lightning_amnesia.samples.retaining import Barred
from lightning_amnesia.samples.row_checks import RowChecks
from lightning_amnesia.samples.sample_map import SampleMap, has_ids
from lightning_amnesia.samples.source import draws_lists, loader_like
from lightning_amnesia.samples.stream import label_stream
from lightning_amnesia.store import manifest, saved, snapshots
from lightning_amnesia.store.deletions import Deletions, standing_of
from lightning_amnesia.store.fits import FitSetup, RecordedFit, Stage
from lightning_amnesia.store.manifest import Adoption, Manifest
from lightning_amnesia.store.restore_points import State
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.store.transaction import Progress, Transaction
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.training import data as finding
from lightning_amnesia.training.adoption import early, evidence, history
from lightning_amnesia.training.adoption.evidence import Checkpoint
from lightning_amnesia.training.adoption.history import Slot
from lightning_amnesia.training.plain import PlainNetwork
from lightning_amnesia.training.scratch import scratch_folder
from lightning_amnesia.training.trainer import make_trainer, on_one_device
from lightning_amnesia.training.updates.own_rows import has_grown_from, tables_of
from lightning_amnesia.weights import buffers_of, load_tensors, parameters_of, weights_hash

_BATCHES = 4  # on which a pretrained base is tried
_MOST_STEPS = 10**7


@dataclass(eq=False)
class Adopter(Callback):
    """`Unlearner.adopt` describes these."""

    path: Path
    model: LightningModule
    ids: SampleIds
    checkpoints: list[Checkpoint]
    steps: int
    model_factory: Callable[[], nn.Module] | None
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None
    deletions: Path | None

    @property
    def _last(self) -> Checkpoint | None:
        return next((each for each in reversed(self.checkpoints) if each.groups), None)

    def run(self, data: Data | None, trainer_kwargs: dict) -> None:
        if (self.path / manifest.NAME).exists():
            raise StoreError(f"{self.path} is a store already. Adopt the model into a new folder.")
        if self.deletions:
            Deletions.start(self.deletions)
        data, validation = finding.training_data(self.model, data, self.ids), finding.validation_loaders(self.model)
        last = trainers.attached_trainer(self.model)
        run = description.describe_setup(last, TrainingRun()) if last else TrainingRun(device=self.model.device.type)
        with ExitStack() as stack:
            scratch = stack.enter_context(scratch_folder())
            writer = stack.enter_context(closing(StoreWriter.for_recording(self.path)))
            writer.mark_as_unfinished()
            module = copy_of(self.model, {id(last): None} if last else {}).train()
            for own, part in zip(self.model.modules(), module.modules(), strict=True):
                part.training = own.training or not self.model.training  # a loaded model may be in eval mode as a whole
            first = next((checkpoint for checkpoint in self.checkpoints if not checkpoint.step), None)
            self._start = first.tensors(module) if first else evidence.untrained(module, self.model_factory)
            load_tensors(module, self._start)
            setup = FitSetup({"max_steps": self.steps, "max_epochs": -1, "num_sanity_val_steps": 0})
            trainer = make_trainer(module, trainer_kwargs | on_one_device(trainer_kwargs, run), run, scratch, setup)
            trainers.callbacks_of(trainer).insert(0, self)
            for context in (quiet_lightning(), isolate_rng(0), FileGuard(scratch, self.path).all_files()):
                stack.enter_context(context)
            stack.enter_context(fit_loop.after_training(trainer, lambda: None))
            stack.enter_context(finding.borrowing_datamodule(data, finding.is_set_up(self.model, data)))
            if not overrides(module, "configure_optimizers"):
                made = [self._make_optimizer(module)]
                stack.enter_context(request_fit.making_optimizers(module, partial(_given, made)))
            stack.enter_context(request_fit.changing_loaders(trainer, self._without_the_barred))
            self._writer, self._is_complete = writer, False
            stack.callback(self._clean_up)
            trainer.fit(module, data, None if finding.is_datamodule(data) else validation)

    def _without_the_barred(self, loaders: Data) -> Data:
        """Return the loader that may train an early model. The store still gets all rows, since the model had them."""
        self._given = loaders
        with suppress(SetupError):  # `_refuse_barred` says why, if an early model must be trained
            if self.deletions and isinstance(loaders, DataLoader):
                barred = Barred(self.ids, self.path, self.deletions)
                return skipping(lambda dataset: barred.retained(dataset).indices, loaders)
        return loaders

    def _refuse_barred(self, is_filtered: bool) -> None:
        registry, content = self._transaction.registry, self._transaction.manifest
        if not is_filtered and (standing := standing_of(None, self.deletions)):
            standing.check(registry, content)
            if standing.samples_in(registry, content):
                raise RequestError(
                    "An early model must be trained, and we cannot leave the list's people out of this loader. Pass a "
                    "plain DataLoader, or a checkpoint from 1% to 10% of the run."
                )

    def _make_optimizer(self, module: LightningModule) -> Optimizer:
        """Return the run's optimiser. A plain network never trains in a request, so it may need none."""
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trained:
            raise RequestError("All of the model's parameters are frozen. Unfreeze those that were trained.")
        if self.optimizer:
            return self.optimizer(trained)
        if self._last:
            return evidence.optimizer_like(self._last.groups[0], module)
        if isinstance(module, PlainNetwork):
            return AdamW(trained)
        raise RequestError(
            "The module has no configure_optimizers. Pass `optimizer`, or a checkpoint with its optimiser."
        )

    def _require(self, is_there: object, what: str) -> None:
        """Refuse to guess how a plain network began or trained."""
        if isinstance(self.model, PlainNetwork) and not is_there:
            raise RequestError(
                f"Adopting needs an early model. Pass a checkpoint from 1% to 10% of the run, or else {what}."
            )

    def _clean_up(self) -> None:
        if not self._is_complete:
            with suppress(StoreError):
                self._writer.sweep(Manifest("", "", "", "", ""))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = trainers.training_loaders(trainer)
        if len(loaders) != 1:
            raise RequestError("Adopting takes each sample's own gradient, and so a single loader. Pass one as `data`.")
        is_filtered = False
        if self.deletions and isinstance(self._given, DataLoader) and loaders[0] is not self._given:
            loaders, is_filtered = [self._given], True
        reader = self._reader(loaders[0])
        numbering = "key" if self.ids.keyed or (reader and has_ids([reader.pipeline])) else "position"
        transaction = Transaction(self.path, Manifest(uuid4().hex, "momentum", "steps", "int8", numbering))
        samples, batches = self._read_samples(transaction, loaders[0], reader), list(islice(loaders[0], _BATCHES))
        if not len(samples):
            raise RequestError("`data` is empty. Pass all that the model was trained on.")
        if isinstance(pl_module, PlainNetwork):  # a missing `loss` should show now, and not at the first request
            with torch.no_grad(), evaluating(pl_module):
                pl_module.training_step(trainers.prepare_batch(trainer, batches[0]), 0)
        slots = self._describe(trainer, transaction, len(samples))
        self._write_history(transaction, slots, samples)
        self._transaction = transaction
        if checkpoint := early.early_checkpoint(self.checkpoints, self.steps):
            load_tensors(pl_module, checkpoint.tensors(pl_module))
            self._finish(pl_module, checkpoint.step)
        is_lora = any(map(evidence.is_lora_output, self._start))
        has_start = self.model_factory or is_lora or any(not each.step for each in self.checkpoints)
        self._require(has_start, "`model_factory`, which makes the network as it was before training")
        scorer = Scorer(pl_module, Setup(trainer, trainers.datamodule_of(trainer)))
        if early.knows_the_task(scorer, [batch for batch in batches if batch is not None]):
            self._finish(pl_module, 1)
        self._require(self.optimizer or self._last, "`optimizer`, a function of the parameters, to train one")
        self._refuse_barred(is_filtered)
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # the metric that it watches may need validation data that we lack

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        steps = early.early_steps(self.steps)
        if trainer.global_step >= steps * len(trainer.optimizers):
            self._finish(pl_module, steps)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Something has ended the fit sooner."""
        self._finish(pl_module, early.early_steps(self.steps))

    def _finish(self, module: LightningModule, step: int) -> None:
        """Keep the module's weights as the early model, from after so many steps. Commit, and end the fit."""
        transaction, parameters = self._transaction, parameters_of(module)
        content = transaction.manifest
        state = snapshots.State(
            {name: parameters[name] for _, name in content.slots},
            {name: buffer for name, buffer in buffers_of(module).items() if buffer.is_floating_point()},
            {},
        )
        content.snapshots = [transaction.write_snapshot(step * len(content.training.optimizers) - 1, state)]
        if shared := Deletions.of(None, self.deletions):
            shared.join(content, transaction.registry)
        self._writer.commit(content)
        self._is_complete = True
        self._writer.sweep(content)
        if shared:
            shared.add_store(self.path)
        raise fit_loop.StopFit

    def _reader(self, loader: Iterable[Batch]) -> Reader | None:
        if self.ids.ids_from_batch is not None:
            return None
        if reason := why_opaque(loader):
            raise RequestError(
                f"Cannot see into `data`: {reason}. Put an id in each sample, and pass `ids_from_batch`."
            )
        assert isinstance(loader, DataLoader)
        return Reader(loader, takes_prints=self.ids.check_data)

    def _read_samples(self, transaction: Transaction, loader: Iterable[Batch], reader: Reader | None) -> np.ndarray:
        """One pass over the data, for their ids and fingerprints."""
        registry, found, self._sizes = transaction.registry, [np.arange(0)], list[int]()
        registry.watch(None)
        if reader is None:
            assert self.ids.ids_from_batch is not None
            found += (
                registry.enrol(ids_in(batch, self.ids.ids_from_batch))
                for batch in islice(loader, 100 * self.steps)
                if batch is not None
            )
            label_stream(self.ids, registry)
            self._sizes = list(map(len, found[1:]))
            return np.unique(np.concatenate(found))
        assert isinstance(loader, DataLoader)
        samples = SampleMap([reader.pipeline], self.ids, registry, transaction.manifest.dataset, RequestError)
        samples.label()

        def note(reads: Reads) -> None:
            found.extend([samples.of_rows(0, reads.rows), samples.of_indices(0, reads.indices)])
            transaction.manifest.dataset.mixes |= len(reads.rows) > len(reads.indices)
            transaction.fingerprints.update(samples.of_rows(0, reads.printed), reads.prints)

        transaction.fingerprints.reserve(registry.size)
        indices, settings, reader.listener = drawn_rows(loader).tolist(), describe_loader(loader), note
        size = settings.batch_size or (max(1, round(len(indices) / len(loader))) if draws_lists(loader) else 1)
        draws = [indices[at : at + size] for at in range(0, len(indices), size)]
        for _ in loader_like(loader, draws if draws_lists(loader) else indices, reader):
            pass
        self._sizes = [size] if settings.drop_last else list(map(len, draws))
        numbers = np.unique(np.concatenate(found))
        if self.ids.check_data:
            RowChecks(samples, transaction).after_fit(numbers[numbers >= 0])
        return numbers[numbers >= 0]

    def _describe(self, trainer: Trainer, transaction: Transaction, samples: int) -> list[Slot]:
        module, content, last = trainer.lightning_module, transaction.manifest, self._last
        parameters, slots = parameters_of(module), []
        names, per_epoch = {id(p): name for name, p in parameters.items()}, math.ceil(samples / max(self._sizes))
        run = content.training = description.describe_fit(trainer, content.training)
        run.epochs = run.max_epochs = math.ceil(self.steps * trainer.accumulate_grad_batches / per_epoch)
        run.loggers, run.tensorboard, run.schedulers = [], None, len(trainer.lr_scheduler_configs)
        run.frozen, run.checkpointing = [name for name, p in parameters.items() if not p.requires_grad], None
        run.note_ids(self.ids.ids_from_batch, self.ids.sample_ids, self.ids.groups)
        run.model_name = type(module.network if isinstance(module, PlainNetwork) else module).__name__
        content.dataset.unchecked = not self.ids.check_data
        for number, optimizer in enumerate(stepping_optimizers(trainer)):
            own_rates = [group["lr"] for group in optimizer.param_groups]
            if groups := last and last.groups[number : number + 1]:
                evidence.take_options(optimizer, groups[0])
            run.optimizers.append(description.describe_optimizer(trainer.optimizers[number], names))
            for group, own_rate in zip(optimizer.param_groups, own_rates, strict=True):
                peak = float(max(group.get(key) or 0 for key in ("lr", "initial_lr", "max_lr"))) or 1e-3
                final = float(group["lr"]) if groups else 0.0 if run.schedulers else peak
                group["lr"] = own_rate if run.schedulers else peak  # for the early model
                for name in (names[id(p)] for p in group["params"] if id(p) in names and p.requires_grad):
                    slots.append(Slot(name, (peak + 2 * final) / 3))
                    run.rates.setdefault(str(number), {})[name] = peak
                    transaction.slot(number, name)
        content.parameters = {name: list(p.shape) for name, p in parameters.items()}
        options = {name: getattr(run, name) for name in ("precision", "accumulate_grad_batches", "gradient_clip_val")}
        content.setups = [
            FitSetup(
                options | {"max_epochs": run.epochs, "max_steps": self.steps},
                eval_mode=run.eval_mode,
                frozen=run.frozen,
            )
        ]
        loader = replace(describe_loader(trainers.training_loaders(trainer)[0]), rows=samples)
        content.stages = [Stage(trainer.accumulate_grad_batches, None, [loader])]
        steering = ["EarlyStopping"] if any(each.stops_early for each in self.checkpoints) else []
        about = {"validated": run.validated, "stages": [0], "steering": steering, "complete": False}
        content.fits = [RecordedFit(0, self.steps * len(run.optimizers) - 1, 0, **about)]  # type: ignore[arg-type]
        return slots

    def _write_history(self, transaction: Transaction, slots: list[Slot], samples: np.ndarray) -> None:
        content, given = transaction.manifest, parameters_of(self.model)
        each, size = len(content.training.optimizers), max(self._sizes) * content.training.accumulate_grad_batches
        history.add_steps(transaction, slots, samples, self.steps * each, size)
        transaction.seal([])
        tables = tables_of(self.model, content.training).items()
        start = {name: self._start[name] for name, now in tables if has_grown_from(now, self._start[name])}
        file = transaction.write_restore_point(State(state_dict=start), -1) if start else None
        content.adoption = Adoption(
            self.steps * each, sorted(set(self._sizes)), file, isinstance(self.model, PlainNetwork)
        )
        content.checkpoints = {c.path: min(c.step * each, content.steps) - 1 for c in self.checkpoints if c.step}
        for path in content.checkpoints:
            saved.note_digest(content, path)
        transaction.add_known_weights(
            weights_hash(given), Progress(self.steps, self.steps * each, content.training.epochs - 1)
        )


def _given(optimizers: list) -> list:
    return optimizers


def steps_of(model: LightningModule, steps: int | None, checkpoints: list[Checkpoint]) -> int:
    """As given, or as the model's own checkpoint or Trainer says."""
    last = trainers.attached_trainer(model)
    said = [each.step for each in checkpoints if each.is_final]
    said += [last.global_step // max(len(last.optimizers), 1)] if last and last.global_step else []
    said += [each.steps for each in checkpoints if each.steps]
    if steps is None and not said:
        raise RequestError("How long was the model trained? Pass `steps`, or its own checkpoint among `checkpoints`.")
    steps = said[0] if steps is None else steps
    if isinstance(steps, bool) or not isinstance(steps, (int, np.integer)) or not 0 < steps <= _MOST_STEPS:
        raise RequestError(f"`steps` is {steps!r}. Pass the training's optimiser steps, from 1 to {_MOST_STEPS:,}.")
    return int(steps)
