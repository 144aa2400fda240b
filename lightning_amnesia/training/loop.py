"""The callback that turns a plain fit into a request: it swaps in the retained data, calls the hooks, and records."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Generic

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer
from tqdm.auto import tqdm

from lightning_amnesia.errors import AmnesiaError, Notice, RequestError
from lightning_amnesia.internals import fit_loop, request_fit, trainers
from lightning_amnesia.internals.averaging import averaging_callbacks
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import Callback, seed_device
from lightning_amnesia.internals.loader_hook import LoaderHook
from lightning_amnesia.internals.tensors import SampleGradients, keeping_layers
from lightning_amnesia.recording import checks, fit_state
from lightning_amnesia.recording.attributes import digests_of, hand_over
from lightning_amnesia.recording.description import note_new_metrics
from lightning_amnesia.recording.fit_log import FitLog
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.recorder import Recorder, loss_of
from lightning_amnesia.recording.tracker import BatchSamples
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.state import DataState
from lightning_amnesia.store.format import REPAIR, TRAINING
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.transaction import Progress
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.hooks import Hooks, Report
from lightning_amnesia.training.job import Changes, Data
from lightning_amnesia.training.stand_ins import save_best_stand_in
from lightning_amnesia.weights import borrowing, checksums, parameters_of, tensors_of


class RequestLoop(Callback, Generic[Report]):
    """Leaves its `outcome` on itself, and in the file `handover` if the strategy spawned this process."""

    def __init__(self, fit: Fit, hooks: Hooks[Report], model: LightningModule, handover: Path | None) -> None:
        self.fit, self.job, self.hooks, self.handover = fit, fit.job, hooks, handover
        self.closing = _Closing(self._finish if hooks.kind == REPAIR else partial(save_best_stand_in, fit.trainer))
        self.outcome: tuple[Changes, Report] | None = None
        self.exception: BaseException | None = None
        self._recorder: Recorder | None = None
        self._refusal: AmnesiaError | None = None
        self._given = _checksums_of(model) if hooks.keeps_weights else None
        self._epoch: int | None = None  # of the last batch, once training has started
        self._result: dict[str, Tensor] = {}  # the tensors that no later hook may change
        self._epoch_hooks = ExitStack()  # undoes what they do in a repair
        self._from_the_start = hooks.kind == TRAINING and self.job.manifest.head < 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the whole fit, the module's first and last hooks included."""
        guard = FileGuard(self.job.scratch, self.job.transaction.folder)
        with self.fit.patches, guard.active():
            yield
        if self.outcome:
            self.job.changes.notices += kept_files(guard)
            self._undo_last_hooks()
            self._result, self._recorder = {}, None
            if self.handover and self.fit.trainer.is_global_zero:
                self.handover.write_bytes(pickle.dumps(self.outcome))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        patches = self.fit.patches
        self._loader_hook = LoaderHook.join(trainer, self, None)
        patches.callback(self._loader_hook.leave, self)
        patches.enter_context(request_fit.changing_loaders(trainer, self._retained_loaders))
        patches.enter_context(request_fit.before_strategy_setup(trainer, self._before_optimizers))
        if self.hooks.changes_batches:
            patches.enter_context(request_fit.changing_batches(trainer, self._changed_batch))
        self.hooks.setup(self.fit)
        patches.enter_context(fit_loop.before_fetch(trainer, self._before_fetch))
        if self.hooks.kind == TRAINING:
            self.fit.log = FitLog(trainer, replays=True)
            patches.callback(self.fit.log.close)
            patches.enter_context(fit_loop.after_training(trainer, self._finish))

    def _before_fetch(self) -> None:
        self._epoch_hooks.close()
        self.hooks.before_fetch(self.fit)
        if self._recorder:
            self._recorder.before_fetch()

    def _before_optimizers(self) -> None:
        self.hooks.before_optimizers(self.fit)
        self._restore_metrics()

    def _restore_metrics(self) -> None:
        """Hooks may read a metric before a repair has logged it."""
        found = trainers.finished_metrics(self.fit.trainer)
        for name, value in self.job.run.metrics.items() if self.hooks.kind == REPAIR else ():
            found.setdefault(name, torch.tensor(value))

    def _retained_loaders(self, given: Data) -> Data:
        try:
            self.fit.open_data(given, self._keep_data)
            for source in self.fit.sources if self.hooks.trains_on_samples else ():
                source.allow_reading(self.job.samples.numbers)
            return self.fit.combine(self.hooks.loaders(self.fit))
        except AmnesiaError as error:  # raised here, it would leave Lightning's patches on DataLoader for good
            self._refusal = error
            return given

    def _keep_data(self) -> None:
        """The user's datasets end as they were found."""
        self.fit.patches.callback(DataState(self.fit.datasets).restore)

    def _changed_batch(self, batch: Batch) -> Batch:
        with self.fit.trainer.precision_plugin.forward_context():
            return self.hooks.on_batch(self.fit, batch, self._tracker.local)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit, job, hooks = self.fit, self.job, self.hooks
        if self._refusal:
            raise self._refusal
        if self._given is not None and self._given != _checksums_of(pl_module):
            raise RequestError(
                "Starting a fit changed the model's weights. Make its setup() and configure_model() leave existing "
                "layers alone, and use the precision of the training run."
            )
        self._restore_metrics()  # the sanity check drops them
        fit.ranks = Ranks(trainer.world_size > 1)
        self._sample_gradients = SampleGradients(pl_module)
        self._sample_gradients.collect(False)
        fit.patches.callback(self._sample_gradients.collect)
        admitted = set(job.samples.numbers.tolist()) if hooks.trains_on_samples else set()
        forgotten = job.excluded - admitted
        self._tracker = BatchSamples(job.settings.ids, job.transaction, self._loader_hook, fit.ranks, forgotten)
        fit.pass_over = self._tracker.pass_over
        checks.refuse(list(checks.problems_of(trainer, pl_module, job.manifest.keep)))
        if hooks.kind == REPAIR:
            torch.default_generator.manual_seed(job.seed + trainer.global_rank)
            seed_device(trainer.strategy.root_device, job.seed + trainer.global_rank)
        hooks.on_start(fit)
        self._epoch = trainer.current_epoch
        if not hooks.steps:
            trainer.should_stop = True
            return
        if job.settings.commit:
            registry = job.transaction.registry
            self._recorder = Recorder(
                trainer,
                job.transaction,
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
        hidden = not job.settings.progress or fit.ranks.rank > 0
        self._bar = tqdm(total=hooks.steps, desc=hooks.title, unit="step", delay=1, disable=hidden)
        fit.patches.callback(self._bar.close)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._refusal:  # of a reloaded loader
            raise self._refusal
        source = self.fit.sources[0]
        self._tracker.samples = source.samples if isinstance(source, Indexed) else None
        self.hooks.before_epoch(self.fit)
        if self.hooks.kind == REPAIR:  # it runs under the last epoch's number, and what that epoch did is done
            self._epoch_hooks.enter_context(borrowing(pl_module, self._own_tensors()))
            self._epoch_hooks.enter_context(keeping_layers(pl_module))
            self._epoch_hooks.callback(hand_over(pl_module, pl_module, self._attributes_that_training_set()))
            for optimizer in trainer.optimizers:
                self._epoch_hooks.enter_context(request_fit.adding_only_new_parameters(optimizer))

    def _attributes_that_training_set(self) -> list[str]:
        """Return those that are not as the last fit found them. A model from a checkpoint still needs its hooks."""
        manifest, now = self.job.manifest, digests_of({"module": self.fit.module})
        before = manifest.setups[manifest.fits[-1].setup].digests if manifest.fits else {}
        return [path for path in self.job.run.changing if path in now and before.get(path, now[path]) != now[path]]

    def _own_tensors(self) -> dict[str, Tensor]:
        """Return those of the module's tensors that the request may change."""
        return {name: each for name, each in tensors_of(self.fit.module).items() if name in self.job.original}

    def _keep(self, names: Iterable[str]) -> None:
        tensors = self._own_tensors()
        self._result |= {name: tensors[name].detach().to("cpu", copy=True) for name in names if name in tensors}

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        self.hooks.before_batch(self.fit, batch, batch_idx)
        if self._recorder:
            self._recorder.start_batch(batch, batch_idx)
        else:
            self._tracker.numbers(batch)
        self._epoch = trainer.current_epoch
        if not batch_idx % trainer.accumulate_grad_batches:
            self._begin_step(pl_module)
        self._sample_gradients.collect()

    def _begin_step(self, pl_module: LightningModule) -> None:
        step, self.fit.steps = self.fit.steps, self.fit.steps + 1
        self._bar.total = self.hooks.steps
        self._bar.update()
        self.job.log_curves(pl_module, step, self.hooks.steps)
        self.hooks.before_step(self.fit, step)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._recorder:
            self._recorder.before_clipping()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Batch, batch_idx: int
    ) -> None:
        self._sample_gradients.collect(False)
        first = self._from_the_start and self.fit.steps == 1 and self.job.run.first_loss is None
        if first and self._recorder and (loss := loss_of(trainer, outputs)) is not None and loss.isfinite():
            self.job.run.first_loss = float(loss)
        if self._recorder:
            self._recorder.end_batch()
            if self._recorder.is_full:
                self._recorder.seal()
        else:
            self._tracker.pass_over()
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self.hooks.after_step(self.fit)
        self.hooks.after_batch(self.fit)
        if self.fit.log:
            self._keep(self.job.late)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the result from the end hooks, which may read all of the data or load old weights."""
        if self.fit.log:
            with self.fit.log.watch.ignoring():
                for callback in averaging_callbacks(trainer):  # but Lightning's average is the result
                    callback.on_train_end(trainer, pl_module)
            self.fit.log.end_training()
        self._keep(self.job.original.keys() - self._result.keys())

    def before_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Weights in the middle of a request are never recognised."""

    checkpoint_removed = before_checkpoint

    def _finish(self) -> None:
        """After the other callbacks' `on_train_end`. In a repair that is before the module's, and else after it."""
        if self._epoch is None:
            return
        fit, job, changes = self.fit, self.job, self.job.changes
        if fit.log:
            fit.log.watch.look_at_end()
        self._undo_last_hooks()
        report = self.hooks.on_end(fit)
        fit.sources[0].confirm()
        if self._recorder:
            self._recorder.old_models.ensure(self._recorder.steps)
            self._recorder.finish()
            if fit.log:
                self._recorder.edits.check(self._recorder.parameters, warn=False)
            self._recorder.seal()
        if self.hooks.kind == TRAINING and self._recorder:
            note_new_metrics(fit.trainer, job.run)
        step = fit.trainer.global_step
        if self.hooks.kind == REPAIR:  # it may have repeated the run's last steps
            step = max(step, changes.progress.global_step)
        changes.progress = Progress(changes.progress.logger_step + fit.steps, step, self._epoch)
        changes.steps += fit.steps
        changes.notices += fit.sources[0].notices
        self.outcome = changes, report
        self._keep(job.original)
        if self.hooks.kind == REPAIR:
            save_best_stand_in(fit.trainer)

    def _undo_last_hooks(self) -> None:
        fit_state.load_weights(self.fit.module, self._result, {})

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.exception = exception


class _Closing(Callback):
    """The loop comes first among the callbacks, and this last."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self.finish = finish

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finish()


def _checksums_of(model: LightningModule) -> dict[str, int]:
    parameters = parameters_of(model)
    return dict(zip(parameters, checksums(parameters.values()), strict=True))


def kept_files(guard: FileGuard) -> Iterator[Notice]:
    if guard.diverted:
        yield Notice(
            "files-kept",
            f"Hooks tried to overwrite {listed(guard.diverted, longest=None)}. The files were left as they were, "
            "so any weights in them still hold the samples.",
        )
