"""The callback that turns a plain fit into a request: it swaps in the retained data, calls the hooks, and records."""

import math
import pickle
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from tqdm.auto import tqdm

from lightning_amnesia.errors import AmnesiaError, Notice
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.files import FileGuard
from lightning_amnesia.internals.frameworks import Callback, isolate_rng, namespace_of, seed_device
from lightning_amnesia.internals.loader_hook import LoaderHook
from lightning_amnesia.internals.patch import MethodPatch
from lightning_amnesia.internals.request_trainer import RequestTrainer
from lightning_amnesia.recording import checks
from lightning_amnesia.recording.description import note_new_metrics
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.recorder import Recorder, loss_of
from lightning_amnesia.recording.tracker import SampleTracker
from lightning_amnesia.requests.context import Outcome
from lightning_amnesia.samples import loaders as retained
from lightning_amnesia.store.format import TRAINING
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.transaction import Progress
from lightning_amnesia.training.fitted_start import started_fitted
from lightning_amnesia.training.hooks import Hooks
from lightning_amnesia.training.stand_ins import save_best_stand_in
from lightning_amnesia.training.validation import Validator, open_validator
from lightning_amnesia.weights import checksums, load_tensors, parameters_of, tensors_of

_MEASUREMENTS = 4  # of the user's ForgettingMetrics during a fit, besides those before and after it


class RequestLoop(Callback):
    """Leaves its `outcome` on itself, and in the file `handover` if the strategy spawned this process."""

    def __init__(self, trainer: RequestTrainer, hooks: Hooks, handover: Path | None) -> None:
        self.trainer, self.hooks, self.context, self.handover = trainer, hooks, hooks.context, handover
        self.closing = _Closing(self)
        self.outcome: Outcome | None = None
        self.exception: BaseException | None = None
        self.steps = 0  # begun so far
        self.losses: deque[Tensor] = deque(maxlen=9)  # of the last batches
        self.patches: list[MethodPatch] = []  # undone when the fit ends
        self.sources: list[retained.Source] = []
        self._loader_hook: LoaderHook | None = None
        self._recorder: Recorder | None = None
        self._bar: Any = None
        self._refusal: AmnesiaError | None = None
        self._result: dict[str, Tensor] = {}
        self._epoch = 0
        self._from_the_start = hooks.kind == TRAINING and self.context.transaction.manifest.head < 0
        self.validator: Validator | None = None
        self.validation_before = math.nan

    @property
    def module(self) -> LightningModule:
        return self.trainer.lightning_module

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the whole fit, the module's first and last hooks included."""
        guard = FileGuard(self.context.scratch, self.context.transaction.folder)
        try:
            with guard.active():
                yield
        finally:
            self._close()
        if self.outcome:
            self.outcome.notices += [*kept_files(guard), *self._undo_late_edits()]
            if self.handover and self.trainer.is_global_zero:
                self.handover.write_bytes(pickle.dumps(self.outcome))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loader_hook = LoaderHook.join(
            trainer, self, follow_loaders=self.context.request.ids.ids_from_batch is None
        )
        self.patches.append(MethodPatch(trainers.training_source(trainer), "dataloader", self._swap_loaders))
        self.patches.append(MethodPatch(trainer.strategy, "setup", self._set_up_strategy))
        if self.hooks.changes_batches:
            self.patches.append(MethodPatch(trainer.strategy, "training_step", self._changed_step))

    def _set_up_strategy(self, original: Callable[[Trainer], None], trainer: Trainer) -> None:
        self.hooks.before_optimizers(self.module)
        self._restore_metrics()
        original(trainer)

    def _restore_metrics(self) -> None:
        """Hooks may read a metric before this fit has logged it."""
        found = trainers.finished_metrics(self.trainer)
        for name, value in self.hooks.run.metrics.items():
            found.setdefault(name, torch.tensor(value))

    def _swap_loaders(self, original: Callable[[], Any]) -> Any:
        given = original()
        try:
            combine = namespace_of(self.trainer).utilities.CombinedLoader
            combined = self._combined = given if isinstance(given, combine) else combine(given, "max_size_cycle")
            self.sources = retained.open_sources(combined, self.context.selection)
            return retained.recombine(combined, self.sources, self.hooks.loaders(self.sources, self.trainer))
        except AmnesiaError as error:  # raised here, it would leave Lightning's patches on DataLoader for good
            self._refusal = error
            return given

    def _changed_step(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        with self.trainer.precision_plugin.forward_context():
            batch = self.hooks.on_batch(self.module, batch, self._tracker.local)
        return original(batch, *args, **kwargs)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        context, hooks, transaction = self.context, self.hooks, self.context.transaction
        if self._refusal:
            raise self._refusal
        assert self._loader_hook
        self._restore_metrics()  # the sanity check drops them
        self.ranks = Ranks(trainer.world_size > 1)
        torch.default_generator.manual_seed(context.seed + trainer.global_rank)
        seed_device(trainer.strategy.root_device, context.seed + trainer.global_rank)
        forgotten = context.excluded - hooks.admitted
        self._tracker = SampleTracker(context.request.ids, transaction, self._loader_hook, self.ranks, forgotten)
        problems = self._tracker.start(trainers.training_loaders(trainer), trusted=True)
        checks.refuse([*problems, *checks.problems_of(trainer, pl_module, transaction.manifest.keep)])
        self.validator = open_validator(trainer, context, self.ranks)
        if self.validator and hooks.measures:
            with hooks.given_weights(pl_module):
                self.validation_before = self.validator.loss()
        hooks.on_start(self)
        self._epoch = trainer.current_epoch
        if not hooks.steps:
            trainer.should_stop = True
            return
        if context.request.commit:
            registry = transaction.registry
            self._recorder = Recorder(
                trainer,
                transaction,
                self._tracker,
                self.ranks,
                watched=None if registry.watch_all else registry.watched,
                schedule=hooks.snapshot_schedule(self.trainer),
                kind=hooks.kind,
                withheld=hooks.admitted,
                resumes=hooks.resumes,
            )
        hidden = not context.request.progress or self.ranks.rank > 0
        self._bar = tqdm(total=hooks.steps, desc=hooks.title, unit="step", delay=1, disable=hidden)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.hooks.before_epoch(self)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.hooks.before_batch(self, batch_idx)
        self._recorder.start_batch(batch, batch_idx) if self._recorder else self._tracker.numbers(batch)
        self._epoch = trainer.current_epoch
        if batch_idx % trainer.accumulate_grad_batches:
            return
        step, self.steps = self.steps, self.steps + 1
        self._bar.update()
        metrics, loggers = self.context.request.metrics, self.context.loggers
        if metrics and loggers and step:
            every = metrics.every_n_steps or max(1, round(min(self.hooks.steps, 10**4) / _MEASUREMENTS))
            if step % every == 0:
                with trainer.precision_plugin.forward_context():
                    metrics.log_to(loggers, pl_module, self.context.start.logger_step + step)
        self.hooks.before_step(self, step)

    def extend(self, steps: int) -> None:
        self._bar.total += steps

    def running_loss(self) -> float:
        """The mean loss of the last three batches on all ranks, or NaN."""
        losses = [loss for part in self.ranks.gather([float(loss) for loss in [*self.losses][-3:]]) for loss in part]
        return statistics.fmean(losses) if losses else math.nan

    def retained_batches(self, count: int) -> list[Any]:
        """Some of this rank's, ready for `training_step`, without advancing the fit's own loaders."""
        place = self.trainer.global_rank, self.trainer.world_size
        with isolate_rng(self.context.seed):
            loaders = [source.loader(count, *place, self.context.seed + 1) for source in self.sources]
            batches = retained.whole_batches(retained.recombine(self._combined, self.sources, loaders))
            return [
                trainers.prepare_batch(self.trainer, batch) for batch in islice(batches, count) if batch is not None
            ]

    def every_retained_batch(self) -> Iterator[Any]:
        """One pass over all retained samples, whatever the user's sampler would draw, as the loaders give them."""
        count = max(source.pass_length() or int(self.context.step_sizes["batches"].sum()) for source in self.sources)
        loaders = [source.whole_pass(count) for source in self.sources]
        batches = retained.whole_batches(retained.recombine(self._combined, self.sources, loaders))
        return (batch for batch in batches if batch is not None)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._recorder:
            self._recorder.before_clipping()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (loss := loss_of(trainer, outputs)) is not None:
            self.losses.append(loss)
            if self._from_the_start and self.steps == 1 and self.context.run.first_loss is None and loss.isfinite():
                self.context.run.first_loss = float(loss)
        if self._recorder:
            self._recorder.end_batch()
            if self._recorder.is_full:
                self._recorder.seal()
        else:
            self._tracker.pass_over()
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self.hooks.after_step(self)

    def before_checkpoint(self, path: Any) -> None:
        """Weights in the middle of a request are never recognised."""

    checkpoint_removed = before_checkpoint

    def finish(self) -> None:
        """After the other callbacks' `on_train_end`, and before the module's."""
        self.hooks.on_end(self)
        self.sources[0].confirm()
        if self._recorder:
            self._recorder.old_models.ensure(self._recorder.steps)
            self._recorder.finish()
            self._recorder.seal()
        context = self.context
        if self.hooks.kind == TRAINING and self.steps:
            note_new_metrics(self.trainer, context.run)
        if self.hooks.measures and context.run.fitted_start is None:
            context.run.fitted_start = started_fitted(self.module, context.run, lambda: self.retained_batches(1))
        progress = Progress(context.start.logger_step + self.steps, self.trainer.global_step, self._epoch)
        if context.within_run:
            progress = context.progress._replace(logger_step=progress.logger_step)
        if self.validator and self.hooks.measures:
            self.hooks.details["validation"] = {"before": self.validation_before, "after": self.validator.loss()}
        notices = [*self.sources[0].notices, *self.hooks.notices]
        self.outcome = Outcome(context.transaction, progress, self.steps, notices, self.hooks.details)
        tensors = tensors_of(self.module)
        self._result = {
            name: tensors[name].detach().to("cpu", copy=True) for name in tensors if name in context.original
        }
        save_best_stand_in(self.trainer)

    def _undo_late_edits(self) -> Iterator[Notice]:
        """A hook that loads a file or its own average at the end of training would bring the samples back."""
        now = {name: parameter for name, parameter in parameters_of(self.module).items() if name in self._result}
        if checksums(now.values()) != checksums(self._result[name] for name in now):
            load_tensors(self.module, self._result)
            yield Notice("hook-undone", "A hook changed the weights after the request's last step. That was undone.")
        self._result = {}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.exception = exception

    def _close(self) -> None:
        if self._recorder:
            self._recorder.close()
        while self.patches:
            self.patches.pop().undo()
        if self._loader_hook:
            self._loader_hook.leave(self)
        if self._bar is not None:
            self._bar.close()
        self._recorder = self._loader_hook = None


class _Closing(Callback):
    """The loop comes first among the callbacks, and this last."""

    def __init__(self, loop: RequestLoop) -> None:
        self.loop = loop

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.loop.finish()


def kept_files(guard: FileGuard) -> Iterator[Notice]:
    if guard.diverted:
        yield Notice(
            "files-kept",
            f"Hooks tried to overwrite {listed(guard.diverted, longest=None)}. The files were left as they were, "
            "so any weights in them still hold the samples.",
        )
