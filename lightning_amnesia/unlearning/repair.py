"""The callback that turns a plain fit into a request: retained data, gradual subtraction, and recording."""

import copy
import math
import pickle
import statistics
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from lightning_amnesia.errors import AmnesiaError, RequestError
from lightning_amnesia.frameworks import Callback, namespace_of
from lightning_amnesia.recording import checks, internals
from lightning_amnesia.recording.forecast import schedule_of
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.recorder import Recorder, loss_of
from lightning_amnesia.recording.samples import SampleTracker
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.recording.weights import parameters_of, weights_hash
from lightning_amnesia.store.format import REPAIR, TRAINING
from lightning_amnesia.store.registry import listed
from lightning_amnesia.unlearning import retained
from lightning_amnesia.unlearning.context import Context, Outcome
from lightning_amnesia.unlearning.loss import probe_loss
from lightning_amnesia.unlearning.rates import Rates, rate_factor
from lightning_amnesia.unlearning.relabel import Relabeller
from lightning_amnesia.unlearning.subtraction import Subtraction, prepare

_WRECKED = 3  # times the first batch's loss, which is noisy
_MEASUREMENTS = 4  # during a repair, besides those before and after it


class Repair(Callback):
    """Leaves its `outcome` on itself, and in the file `handover` if the strategy spawned this process."""

    def __init__(self, context: Context, handover: Path | None = None) -> None:
        self.context, self.handover = context, handover
        self.outcome: Outcome | None = None
        self.exception: BaseException | None = None
        self._patches: list[internals.MethodPatch] = []
        self._sources: list[retained.Source] = []
        self._loader_hook: internals.LoaderHook | None = None
        self._recorder: Recorder | None = None
        self._subtraction: Subtraction | None = None
        self._relabeller = Relabeller(context.plan.numbers, context.predict) if context.method == "relabel" else None
        self._bar: Any = None
        self._step = -1
        self._losses: deque[torch.Tensor] = deque(maxlen=9)
        self._refusal: AmnesiaError | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._trainer = trainer
        self._loader_hook = internals.LoaderHook.join(
            trainer, self, follow_loaders=self.context.ids.ids_from_batch is None
        )
        self._patches.append(
            internals.MethodPatch(internals.training_source(trainer), "dataloader", self._swap_loaders)
        )
        if self._relabeller:
            self._patches.append(internals.MethodPatch(trainer.strategy, "training_step", self._relabelled_step))

    def _swap_loaders(self, original: Any) -> Any:
        given = original()
        try:
            return self._without_the_forgotten(given)
        except AmnesiaError as error:  # raised here, it would leave Lightning's patches on DataLoader for good
            self._refusal = error
            return given

    def _without_the_forgotten(self, given: Any) -> Any:
        context, trainer = self.context, self._trainer
        combine = namespace_of(trainer).utilities.CombinedLoader
        combined = copy.copy(given) if isinstance(given, combine) else combine(given, "max_size_cycle")
        self._sources = retained.open_sources(
            combined.flattened, context.ids, context.transaction, context.excluded, context.untrained
        )
        if self._relabeller:
            if len(self._sources) > 1:
                raise RequestError("method='relabel' needs a single loader. Use 'amnesiac' or 'retrain'.")
            self._sources[0].admit(context.plan.numbers, context.copies)
        batches = None if context.method == "retrain" else max(context.steps, 1) * trainer.accumulate_grad_batches
        if context.steps or batches is None:
            place = trainer.global_rank, trainer.world_size
            combined.flattened = [
                source.loader(batches, *place, context.seed + n) for n, source in enumerate(self._sources)
            ]
        return combined

    def _relabelled_step(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        assert self._relabeller
        with self._trainer.precision_plugin.forward_context():
            batch = self._relabeller(self._trainer.lightning_module, batch, self._tracker.local)
        return original(batch, *args, **kwargs)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        context, retraining = self.context, self.context.method == "retrain"
        if self._refusal:
            raise self._refusal
        assert self._loader_hook
        self._ranks = Ranks(trainer.world_size > 1)
        if not retraining and weights_hash(parameters_of(pl_module)) != context.weights:
            raise RequestError(
                "Starting a fit changed the model's weights. Make its setup() and configure_model() leave existing "
                "layers alone, and repair in the precision of the training run."
            )
        torch.default_generator.manual_seed(context.seed + trainer.global_rank)
        relabelled = set(context.plan.numbers.tolist()) if self._relabeller else set()
        self._tracker = SampleTracker(
            context.ids, context.transaction, self._loader_hook, self._ranks, context.excluded - relabelled
        )
        problems = self._tracker.start(internals.training_loaders(trainer), trusted=True)
        checks.refuse([*problems, *checks.problems_of(trainer, pl_module, context.transaction.manifest.keep)])
        if not retraining:
            self._rates = Rates(trainer, context.transaction.manifest.training.get("rates", {}))
        if context.method == "amnesiac":
            self._subtraction = prepare(context, pl_module, self._sources[0], self._ranks.rank)
            if not context.steps:
                self._subtraction.all_at_once()
                trainer.should_stop = True
                return
        schedule = schedule_of(trainer) if retraining else SnapshotSchedule(math.inf, math.inf)
        self._total = schedule.total if retraining else context.steps
        if context.commit:
            registry = context.transaction.registry
            self._recorder = Recorder(
                trainer,
                context.transaction,
                self._tracker,
                self._ranks,
                watched=None if registry.watch_all else registry.watched,
                schedule=schedule,
                kind=TRAINING if retraining else REPAIR,
                withheld=relabelled,
            )
            if not retraining:
                self._recorder.snapshot_due = max(1, context.steps // 2)
        title = "Repairing" if context.method == "amnesiac" else f"Training ({context.method})"
        hidden = not context.progress or self._ranks.rank > 0
        self._bar = tqdm(total=self._total, desc=title, unit="step", delay=1, disable=hidden)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._recorder.start_batch(batch, batch_idx) if self._recorder else self._tracker.numbers(batch)
        if batch_idx % trainer.accumulate_grad_batches:
            return
        context = self.context
        self._step += 1
        self._bar.update()
        if context.metrics and context.loggers and self._step and self._is_measured(self._step):
            with trainer.precision_plugin.forward_context():
                context.metrics.log_to(context.loggers, pl_module, context.logger_step + self._step)
        if context.method != "retrain":
            self._rates.factor = rate_factor(self._step, context.steps)
        if self._subtraction:
            loss = partial(self._loss_on, batch)
            if not self._step:
                self._subtraction.begin(loss, isinstance(trainer.optimizers[0], (torch.optim.Adam, torch.optim.AdamW)))
            self._subtraction.before_step(self._step, loss)
            self._rates.factor *= self._subtraction.pace

    def _loss_on(self, batch: Any) -> float:
        return statistics.fmean(self._ranks.gather(probe_loss(self._trainer.lightning_module, batch)))

    def _is_measured(self, step: int) -> bool:
        every = self.context.metrics and self.context.metrics.every_n_steps
        return step % (every or max(1, round(min(self._total, 10**4) / _MEASUREMENTS))) == 0

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._recorder:
            self._recorder.before_clipping()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        if (loss := loss_of(outputs)) is not None:
            self._losses.append(loss)
        if self._recorder:
            self._recorder.end_batch()
            if self._recorder.is_full:
                self._recorder.seal()
        else:
            self._tracker.pass_over()

    def before_checkpoint(self, path: Any) -> None:
        """Weights in the middle of a request are never recognised."""

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        context, subtraction = self.context, self._subtraction
        if subtraction and not subtraction.done:
            raise RequestError(
                f"The repair stopped after {self._step + 1} of {context.steps} steps, before all was subtracted. "
                "Remove whatever ends it early."
            )
        if self._relabeller and (unmet := set.intersection(*self._ranks.gather(self._relabeller.unmet))):
            raise RequestError(
                f"Training did not meet samples {listed(context.transaction.registry.ids(sorted(unmet)))}, so they were not "
                "relabelled. Raise repair=..., or put them back in the data."
            )
        self._sources[0].confirm()
        if subtraction and subtraction.auto_strength:
            self._refuse_a_wreck()
        if self._recorder:
            self._recorder.ensure_snapshot()
            self._recorder.seal()
        self.outcome = Outcome(
            context.transaction, self._step + 1, warnings=list(filter(None, [self._sources[0].doubt]))
        )
        if subtraction:
            subtraction.report(self.outcome)
        if self.handover and trainer.is_global_zero:
            self.handover.write_bytes(pickle.dumps(self.outcome))

    def _refuse_a_wreck(self) -> None:
        """A commit cannot be undone, so our own strength must not commit a model far worse than an untrained one."""
        untrained = self.context.transaction.manifest.training.get("first_loss", 0)
        losses = [loss for part in self._ranks.gather([float(loss) for loss in self._losses]) for loss in part]
        if untrained > 0 and losses and (final := statistics.median(losses)) > _WRECKED * untrained:
            raise RequestError(
                f"The repair ended at a training loss of {final:.3g}, against {untrained:.3g} before any training, so "
                "the request was undone. Pass a lower strength or a longer repair, or use method='retrain'."
            )

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.exception = exception
        self.close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.close()

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()
        while self._patches:
            self._patches.pop().undo()
        if self._loader_hook:
            self._loader_hook.leave(self)
        if self._bar is not None:
            self._bar.close()
        self._recorder = self._loader_hook = self._subtraction = None
