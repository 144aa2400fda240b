"""Replaying the recorded fits, one Trainer each."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import isolate_rng, seed_generators
from lightning_amnesia.internals.request_trainer import RequestTrainer, Timeline
from lightning_amnesia.internals.tensors import is_batch_norm
from lightning_amnesia.methods.restoring import missing_notices, restore
from lightning_amnesia.methods.rewind.script import Dealer, Epoch, Window, read_fits
from lightning_amnesia.methods.rewind.stages import Stager, run_at
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.requests.context import Context, Outcome
from lightning_amnesia.samples.positions import fetch_batch
from lightning_amnesia.samples.source import Source, draws_lists, filled, loader_like
from lightning_amnesia.store import restore_points
from lightning_amnesia.store.format import TRAINING, Starts
from lightning_amnesia.store.history import Index
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.fit import fit
from lightning_amnesia.training.hooks import Hooks, require_weights
from lightning_amnesia.training.loop import RequestLoop
from lightning_amnesia.training.loss import training_loss, without_trace
from lightning_amnesia.training.repair import timeline_at
from lightning_amnesia.training.trainer import make_trainer
from lightning_amnesia.weights import borrowing, parameters_of, weights_hash

_VALIDATION_BATCHES = 2  # each epoch: the validation loop only runs for the hooks' sake


def rewind(context: Context) -> Outcome:
    request, route, transaction = context.request, context.plan.route, context.transaction
    fits = read_fits(Index(transaction.folder, transaction.manifest), route.replayed) or [[]]
    notices = [*route.doubts, *_caveats(context)]
    if route.point:
        notices += restore(context, route.point)
    else:
        transaction.drop_abandoned_models()
        if len(route.kept) < transaction.manifest.steps:  # they may be from an abandoned branch
            transaction.drop_metrics({})
    steps, skipped = 0, set[int]()
    for number, windows in enumerate(fits):
        replay = Replay(context, windows, number, len(fits))
        outcome = fit(make_trainer(request, replay.run, False, context.scratch), request.model, replay)
        steps, notices = steps + outcome.steps, notices + outcome.notices
        skipped.update(outcome.details.pop("skipped"))
        start = replace(context.start, logger_step=outcome.progress.logger_step)
        context = replace(context, transaction=outcome.transaction, start=start)
    details = outcome.details | {"rewound_to": len(route.kept), "skipped_samples": len(skipped)}
    return Outcome(outcome.transaction, outcome.progress, steps, list(dict.fromkeys(notices)), details)


def _caveats(context: Context) -> Iterator[Notice]:
    route, manifest = context.plan.route, context.transaction.manifest
    if route.point is None:
        text = "None of the recorded steps that led to these weights held the samples, so there was nothing to replay."
        yield Notice("never-trained", text)
        return
    if context.start.averaged or np.isin(manifest.averaged, route.replayed).any():
        yield Notice("not-carried-over", "Training averaged its weights, and the replay did not.")
    if context.start.altered or np.isin(manifest.altered, route.replayed).any():
        text = (
            "Something other than the optimiser changed the weights in training. If that was a callback, pass it in "
            "trainer_kwargs, so that the replay does the same."
        )
        yield Notice("not-carried-over", text)


class _Draws:
    """One loader's part of the epoch that is being replayed."""

    def __init__(self, replay: "Replay", loader: int, source: Source) -> None:
        self.replay, self.loader, self.lists = replay, loader, draws_lists(source.original)

    def __len__(self) -> int:
        return sum(self.loader in batch for batch in self.replay.epoch.batches)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.replay.epoch.batches:
            if self.loader in batch:
                keys = self.replay.keys(self.loader, batch[self.loader])
                if not self.lists and len(keys) > 1:
                    raise RequestError("These batches cannot be merged. Replay on as many devices as trained.")
                yield keys if self.lists else keys[0]


class Replay(Hooks):
    """One recorded fit, or what is left of it after the restore point."""

    kind = TRAINING

    def __init__(self, context: Context, windows: list[Window], number: int, count: int) -> None:
        super().__init__(context)
        self.windows, self.number, self.measures = windows, number, number == count - 1
        self.title = f"Replaying fit {number + 1} of {count}" if count > 1 else "Replaying"
        self.runs = {stage: run_at(context.transaction.manifest, stage) for stage in {w.stage for w in windows}}
        if windows:
            self.run, self.resumes = self.runs[windows[0].stage], windows[0].starts < Starts.FIT
        self._weights = weights_hash(parameters_of(context.request.model))
        self._epochs: list[Epoch] = []
        self._begun = 0  # epochs
        self._fills = False  # a batch that lost samples repeats its others
        self._states_due = self.resumes
        self.details["skipped"] = []

    @property
    def epoch(self) -> Epoch:
        return self._epochs[max(self._begun - 1, 0)]

    def keys(self, loader: int, numbers: np.ndarray) -> list[Any]:
        """The dataset's indices of those that are left."""
        known = self._keys[loader]
        kept = [known[number] for number in numbers.tolist() if number in known]
        return filled(kept, (number in known for number in numbers.tolist())) if self._fills else kept

    def configure(self, trainer: RequestTrainer) -> None:
        trainer.timeline = self._timeline(self.windows[0]) if self.windows else timeline_at(self.context, 0)
        trainer.steered_by = sorted({name for run in self.runs.values() for name in run.adaptive})
        if "limit_val_batches" not in self.context.request.trainer_kwargs:
            trainer.limit_val_batches = _VALIDATION_BATCHES * self.run.validated

    def _timeline(self, window: Window, own_steps: int = 0) -> Timeline:
        run = self.runs[window.stage]
        lengths = run.max_epochs or -1, run.max_steps, run.estimated_steps or len(self.windows)
        return Timeline(window.epoch, window.global_step - own_steps, *lengths)

    def before_optimizers(self, module: LightningModule) -> None:
        optimizers.unfreeze_trained(module, self.run)

    def loaders(self, sources: list[Source], trainer: RequestTrainer) -> list[Any]:
        if self.windows:
            self._find_samples(sources)
            module = trainer.lightning_module
            fewest = 1 + any(is_batch_norm(part) and part.training for part in module.modules())

            def usable(loader: int, numbers: np.ndarray) -> bool:
                return len(self.keys(loader, numbers)) >= max(1, min(fewest, len(numbers)))

            accumulate = {stage: run.accumulate_grad_batches for stage, run in self.runs.items()}
            place = trainer.global_rank, trainer.world_size
            dealer = Dealer(*place, module.automatic_optimization, accumulate.__getitem__, usable)
            self._epochs = list(dealer.epochs(self.windows))
        self.steps = sum(len(epoch.windows) for epoch in self._epochs)
        if not self.steps:
            return [source.original for source in sources]
        self._draws = [_Draws(self, number, source) for number, source in enumerate(sources)]
        return [loader_like(source.original, draws) for source, draws in zip(sources, self._draws, strict=True)]

    def _find_samples(self, sources: list[Source]) -> None:
        batches = [batch for window in self.windows for batch in window.batches]
        if (count := 1 + max(map(max, batches))) != len(sources):
            raise RequestError(
                f"A fit to replay drew from {count} loaders, and `data` has {len(sources)}. Pass data of the same "
                "form, or use method='retrain'."
            )
        self._keys: list[dict[int, Any]] = []
        needed, missing = 0, set[int]()
        for loader, source in enumerate(sources):
            held = np.concatenate([batch[loader] for batch in batches if loader in batch])
            numbers = np.setdiff1d(held, list(self.context.excluded))
            self._keys.append(source.keys_of(numbers))
            needed, missing = needed + len(numbers), missing | (set(numbers.tolist()) - self._keys[-1].keys())
        self.details["skipped"] = sorted(missing)
        self.notices += missing_notices(self.context, len(missing), needed, "a fit to replay")

    def given_weights(self, module: LightningModule) -> AbstractContextManager[None]:
        return borrowing(module, self.context.original)

    def on_start(self, loop: RequestLoop) -> None:
        require_weights(loop.module, self._weights)
        if not self.steps:
            return
        loop.trainer.fit_loop.max_epochs = loop.trainer.fit_loop.min_epochs = len(self._epochs)
        self._fills = self.context.fixed_batches and self._needs_full_batches(loop)
        self._stager = Stager(loop, self.runs)
        seed_generators(self.context.seed + self.number * loop.trainer.world_size + loop.trainer.global_rank)

    def _needs_full_batches(self, loop: RequestLoop) -> bool:
        """If the user has asked for that with `drop_last`, or the module fails on a shorter one after a full one."""
        loader = loop.sources[0].original
        if len(loop.sources) > 1 or getattr(loader.batch_sampler or loader.sampler, "drop_last", False):
            return True
        size = len(self.windows[0].batches[0][0])
        full = list(np.resize(np.array([*self._keys[0].values()][:size], dtype=object), size))
        try:
            with isolate_rng(), without_trace(loop.module, self.context.run):
                for keys in (full, full[:-1]) if size > 1 else ():
                    batch = trainers.prepare_batch(loop.trainer, fetch_batch(loader, keys))
                    training_loss(loop.module, batch, gradients=False)
        except Exception:
            return True
        return False

    def snapshot_schedule(self, trainer: RequestTrainer) -> SnapshotSchedule:
        return SnapshotSchedule(self.steps, max(len(epoch.windows) for epoch in self._epochs))

    def before_epoch(self, loop: RequestLoop) -> None:
        self._begun += 1
        trainer = loop.trainer
        trainer.timeline = self._timeline(self.epoch.windows[0], trainer.fit_loop.epoch_loop.global_step)
        trainer.accumulate_grad_batches = self.epoch.accumulate
        trainers.begin_epoch(trainer, [len(draws) for draws in self._draws])

    def before_batch(self, loop: RequestLoop, batch_idx: int) -> None:
        self._stager.before(self.epoch.windows[batch_idx // self.epoch.accumulate])
        if self._states_due and (point := self.context.plan.route.point):
            self._states_due = False
            self._stager.load(restore_points.read(self.context.transaction.folder, point).optimizers)

    def on_end(self, loop: RequestLoop) -> None:
        if self._begun < len(self._epochs):
            raise RequestError("The replay stopped before its last epoch. Remove whatever ends it early.")
