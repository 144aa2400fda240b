"""The callback that turns a plain fit into a request: it swaps in the retained data, calls the hooks, and records."""

import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer
from tqdm.auto import tqdm

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.internals import fit_loop, request_fit
from lightning_amnesia.internals.averaging import averaging_callbacks
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import Callback
from lightning_amnesia.internals.loader_hook import LoaderHook
from lightning_amnesia.internals.tensors import SampleGradients
from lightning_amnesia.internals.trainers import Data
from lightning_amnesia.recording import checks, fit_state
from lightning_amnesia.recording.description import note_new_metrics
from lightning_amnesia.recording.fit_log import FitLog
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.recorder import Recorder, loss_of
from lightning_amnesia.recording.tracker import BatchSamples
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.state import DataState
from lightning_amnesia.store.format import REPAIR, TRAINING
from lightning_amnesia.store.transaction import Progress, Transaction
from lightning_amnesia.training.changes import Changes
from lightning_amnesia.training.fit import Fit, Hooks, Report
from lightning_amnesia.weights import tensors_of


@dataclass
class FitOutcome(Generic[Report]):
    """What a finished fit sends back from the process that trained."""

    transaction: Transaction
    changes: Changes
    report: Report


class RequestLoop(Callback, Generic[Report]):
    """The first callback of a request's fit.

    It leaves its `outcome` on itself, and in the file `handover` if the strategy spawned this process.
    """

    def __init__(
        self,
        fit: Fit,
        hooks: Hooks[Report],
        changeable: set[str],
        set_after_training: set[str],
        scratch: str,
        handover: Path | None,
    ) -> None:
        """`Launcher` describes the two sets of tensors."""
        self.fit = fit
        self.hooks = hooks
        self.outcome: FitOutcome[Report] | None = None
        self.exception: BaseException | None = None
        self._changeable = changeable
        self._set_after_training = set_after_training
        self._scratch = scratch
        self._handover = handover
        self._recorder: Recorder | None = None
        self._refusal: AmnesiaError | None = None
        self._epoch: int | None = None  # of the last batch, once training has started
        self._result: dict[str, Tensor] = {}  # copies of the tensors that no later hook may change
        self._from_the_start = hooks.kind == TRAINING and fit.record.manifest.head < 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enclose the whole fit, the module's first and last hooks included."""
        guard = FileGuard(self._scratch, self.fit.record.folder)
        with self.fit.patches, guard.all_files():
            yield
        if self.outcome:
            self.outcome.changes.notices += guard.notices()
            self._load_result()
            self._result = {}
            self._recorder = None
            if self._handover and self.fit.trainer.is_global_zero:
                self._handover.write_bytes(pickle.dumps(self.outcome))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        fit, patches = self.fit, self.fit.patches
        self._loader_hook = LoaderHook.join(trainer, self, None)
        patches.callback(self._loader_hook.leave, self)
        patches.enter_context(request_fit.changing_loaders(trainer, self._retained_loaders))
        patches.enter_context(request_fit.before_strategy_setup(trainer, lambda: self.hooks.before_optimizers(fit)))
        if self.hooks.changes_batches:
            patches.enter_context(request_fit.changing_batches(trainer, self._changed_batch))
        self.hooks.setup(fit)
        patches.enter_context(fit_loop.before_fetch(trainer, self._before_fetch))
        if self.hooks.kind == TRAINING:
            fit.log = FitLog(trainer, replays=True)
            patches.callback(fit.log.close)
        patches.enter_context(fit_loop.after_training(trainer, self._finish))

    def _retained_loaders(self, given: Data) -> Data:
        fit = self.fit
        try:
            fit.open_data(given, self._restore_datasets_at_the_end)
            if self.hooks.trains_on_samples:
                for source in fit.sources:
                    source.allow_reading(fit.record.samples.numbers)
            return fit.combine(self.hooks.loaders(fit))
        except AmnesiaError as error:  # raised here, it would leave Lightning's patches on DataLoader for good
            self._refusal = error
            return given

    def _restore_datasets_at_the_end(self) -> None:
        self.fit.patches.callback(DataState(self.fit.datasets).restore)

    def _changed_batch(self, batch: Batch) -> Batch:
        with self.fit.trainer.precision_plugin.forward_context():
            return self.hooks.on_batch(self.fit, batch, self._tracker.local)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._refusal:
            raise self._refusal
        fit, hooks, transaction = self.fit, self.hooks, self.fit.record.transaction
        fit.ranks = Ranks(trainer.world_size > 1)
        self._sample_gradients = SampleGradients(pl_module)
        self._sample_gradients.collect(False)
        fit.patches.callback(self._sample_gradients.collect)
        admitted = set(fit.samples) if hooks.trains_on_samples else set()
        self._tracker = BatchSamples(fit.data.ids, transaction, self._loader_hook, fit.ranks, fit.excluded - admitted)
        fit.skip_batch = self._tracker.skip_batch
        hooks.on_start(fit)
        checks.refuse(list(checks.problems_of(trainer, pl_module, transaction.manifest.keep)))
        self._epoch = trainer.current_epoch
        if not hooks.steps:
            trainer.should_stop = True
            return

        if fit.options.commit:
            registry = transaction.registry
            self._recorder = Recorder(
                trainer,
                transaction,
                self._tracker,
                fit.ranks,
                watched=None if registry.watch_all else registry.watched,
                schedule=hooks.snapshot_schedule(fit),
                fit_log=fit.log,
                withheld=admitted,
                resumes=hooks.resumes,
                continues=hooks.continues,
            )
            fit.patches.callback(self._recorder.close)
        hidden = not fit.options.progress or fit.ranks.rank > 0
        self._bar = tqdm(total=hooks.steps, desc=hooks.title, unit="step", delay=1, disable=hidden)
        fit.patches.callback(self._bar.close)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._refusal:  # of a reloaded loader
            raise self._refusal
        source = self.fit.sources[0]
        self._tracker.samples = source.samples if isinstance(source, Indexed) else None
        self.hooks.before_epoch(self.fit)

    def _before_fetch(self) -> None:
        self.hooks.before_fetch(self.fit)
        if self._recorder:
            self._recorder.before_fetch()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        self.hooks.before_batch(self.fit, batch, batch_idx)
        if self._recorder:
            self._recorder.start_batch(batch, batch_idx)
        else:
            self._tracker.numbers(batch)
        self._epoch = trainer.current_epoch
        if not batch_idx % trainer.accumulate_grad_batches:
            self._begin_step()
        self._sample_gradients.collect()

    def _begin_step(self) -> None:
        step = self.fit.steps
        self.fit.steps += 1
        self._bar.total = self.hooks.steps
        self._bar.update()
        self.fit.log_curves(step, self.hooks.steps)
        self.hooks.before_step(self.fit, step)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._recorder:
            self._recorder.before_clipping()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Batch, batch_idx: int
    ) -> None:
        fit = self.fit
        self._sample_gradients.collect(False)
        if self._recorder:
            if self._from_the_start and fit.steps == 1 and fit.run.first_loss is None:
                loss = loss_of(trainer, outputs)
                if loss is not None and loss.isfinite():
                    fit.run.first_loss = float(loss)
            self._recorder.end_batch()
            if self._recorder.is_full:
                self._recorder.seal()
        else:
            self._tracker.skip_batch()
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self.hooks.after_step(fit)
        self.hooks.after_batch(fit)
        if fit.log:
            self._keep_as_result(self._set_after_training)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.hooks.after_epoch(self.fit)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Copy the result before the other end hooks run, since they may read all of the data or load old weights."""
        if self.fit.log:
            with self.fit.log.watch.ignoring():
                for callback in averaging_callbacks(trainer):  # but Lightning's average is the result
                    callback.on_train_end(trainer, pl_module)
            self.fit.log.end_training()
        self._keep_as_result(self._changeable - self._result.keys())

    def _finish(self) -> None:
        """End the recording and make the `outcome`, after the last `on_train_end`."""
        if self._epoch is None:
            return
        fit, changes, recorder = self.fit, self.fit.changes, self._recorder
        if fit.log:
            fit.log.watch.look_at_end()
        self._load_result()
        report = self.hooks.on_end(fit)
        fit.sources[0].confirm()
        if recorder:
            recorder.old_models.ensure(recorder.steps)
            recorder.finish()
            if fit.log:
                recorder.edits.check(recorder.parameters, warn=False)
            recorder.seal()
            if fit.log:
                note_new_metrics(fit.trainer, fit.run)
        step = fit.trainer.global_step
        if self.hooks.kind == REPAIR:  # it may have repeated the run's last steps
            step = max(step, changes.progress.global_step)
        changes.progress = Progress(changes.progress.logger_step + fit.steps, step, self._epoch)
        changes.steps += fit.steps
        changes.notices += fit.sources[0].notices
        self.outcome = FitOutcome(fit.record.transaction, changes, report)
        self._keep_as_result(self._changeable)

    def _keep_as_result(self, names: Iterable[str]) -> None:
        tensors = tensors_of(self.fit.module)
        for name in tensors.keys() & self._changeable.intersection(names):
            self._result[name] = tensors[name].detach().to("cpu", copy=True)

    def _load_result(self) -> None:
        fit_state.load_weights(self.fit.module, self._result, {})

    def before_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Ignore a checkpoint that the LoaderHook reports. The store never knows weights from within a request."""

    checkpoint_removed = before_checkpoint

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.exception = exception
