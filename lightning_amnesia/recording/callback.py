"""AmnesiacCallback: records a fit, and commits the store whenever there are weights worth keeping."""

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_amnesia.errors import AmnesiaError, AmnesiaWarning, SetupError
from lightning_amnesia.internals import fit_loop
from lightning_amnesia.internals.distributed import reshard
from lightning_amnesia.internals.frameworks import Callback
from lightning_amnesia.internals.loader_hook import LoaderHook
from lightning_amnesia.internals.loaders import why_opaque
from lightning_amnesia.internals.trainers import is_fast_dev_run, training_loaders
from lightning_amnesia.recording import checks, description, opening, skipping
from lightning_amnesia.recording.current import keep_current
from lightning_amnesia.recording.fit_log import FitLog, has_tuner
from lightning_amnesia.recording.forecast import forecast, schedule_of
from lightning_amnesia.recording.project import describe_project
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.recorder import Recorder, loss_of
from lightning_amnesia.recording.tracker import SampleTracker
from lightning_amnesia.samples import filtering, retaining
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import IdsFromBatch, SampleIds, check_unique, ids_or_column, labels_or_column
from lightning_amnesia.samples.reader import Reader
from lightning_amnesia.samples.sample_map import has_ids
from lightning_amnesia.store import manifest
from lightning_amnesia.store.deletions import Deletions
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.fits import check_start
from lightning_amnesia.store.format import BLOCK_BYTES
from lightning_amnesia.store.ids import Id, Ids, as_selection
from lightning_amnesia.store.standing import barred_names
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.store.writer import StoreWriter
from lightning_amnesia.weights import find_known, hashes_of, load_tensors, parameters_of, tensors_of

_CHOICES = {"attribution": ("momentum", "step"), "keep": ("auto", "steps", "snapshots"), "codec": tuple(BLOCK_BYTES)}
_RESTORE_POINTS = 8
_COMMIT_FRACTION = 0.005  # of the training time, at most, goes on commits that no checkpoint asked for


class AmnesiacCallback(Callback):
    """Records what each optimiser step did and which samples it saw, so that `Unlearner` can take samples out.

    Args:
        path: the store's folder.
        watch: only the steps of these samples keep an update; None is all. Snapshots serve any sample.
        groups: a label per sample (person, tenant), a column's name, or a dict from id to label. Or use `track`.
        sample_ids: a stable int or str per sample, or a column's name, for data whose order changes. Or use `track`.
        attribution: "momentum" follows a batch's gradient into later steps; "step" is the paper's plain diff.
        keep: "snapshots" keeps a few old models, so requests need the rows. "steps" also keeps an update per step.
            "auto" is "steps" while those stay small. An existing store keeps its mode.
        codec: how updates are stored: "int8", "int4" or "float32".
        ids_from_batch: the key, index or function that gives a batch's ids, for loaders that we cannot see into.
        check_disk: False lets a run start although its forecast exceeds the free space.
        check_data: False takes no fingerprints of the rows, and compares none.
        restore_points: the most copies of earlier weights that are kept for method="rewind"; 0 or False is none.
        start: "unrelated" declares that the first weights never met this data, as with a public base model.
        unrelated: as for `unlearn`, for every request.
        finish: as for `unlearn`, for requests that have this callback: through the model's Trainer, or the config.
        deletions: a folder that several stores share, so that nobody who is forgotten in one is trained on in another.
        skip_forgotten: True leaves forgotten people out of the training and validation loaders.
        model_name: for certificates; by default the module's class.
        controller: for certificates: who answers for the data.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        *,
        watch: Ids | None = None,
        groups: Ids | Mapping[Id, Id] | None = None,
        sample_ids: Ids | None = None,
        attribution: str = "momentum",
        keep: str = "auto",
        codec: str = "int8",
        ids_from_batch: IdsFromBatch | None = None,
        check_disk: bool = True,
        check_data: bool = True,
        restore_points: int = _RESTORE_POINTS,
        start: str | None = None,
        unrelated: str | Sequence[str] = (),
        finish: Callable[[LightningModule], object] | None = None,
        deletions: str | os.PathLike | None = None,
        skip_forgotten: bool = False,
        model_name: str | None = None,
        controller: str | None = None,
    ) -> None:
        self.path = local_path(path, SetupError)
        self.options = {"attribution": attribution, "keep": keep, "codec": codec}
        for name, value in self.options.items():
            if value not in _CHOICES[name]:
                raise SetupError(f"{name}={value!r} is unknown. Choose from {', '.join(map(repr, _CHOICES[name]))}.")
        self.ids = SampleIds(
            ids_or_column(sample_ids),
            ids_from_batch,
            labels_or_column(groups, sample_ids),
            None if watch is None else as_selection(watch, "watch"),
            check_data,
        )
        check_unique(self.ids.sample_ids if isinstance(self.ids.sample_ids, list) else [])
        if self.ids.watch == []:
            raise SetupError("watch is empty, so no update would be kept. Pass some samples, or None for all.")
        if not isinstance(restore_points, int) or restore_points < 0:
            raise SetupError(
                f"restore_points={restore_points!r} is not a count. Pass a number such as 8, or 0 for none."
            )
        self.restore_points = _RESTORE_POINTS if restore_points is True else int(restore_points)
        self.check_disk, self.skip_forgotten = check_disk, skip_forgotten
        self.model_name, self.controller = model_name, controller
        self.start = start and check_start(start, SetupError)
        self.unrelated, self.finish = [unrelated] if isinstance(unrelated, str) else list(unrelated), finish
        self.deletions = None if deletions is None else local_path(deletions, SetupError)
        if self.deletions and not self._has_a_list():  # now, since a DataModule's `setup` may read it before any hook
            Deletions.start(self.deletions)
        self._began, self._first_serial = 0.0, -2
        self._tuned = False  # a Tuner has run with this callback, or a LearningRateFinder beside it
        self._fit_log: FitLog | None = None
        self._patches: ExitStack | None = None
        self._loader_hook: LoaderHook | None = None
        self._writer: StoreWriter | None = None
        self._recorder: Recorder | None = None
        self._tracker: SampleTracker | None = None
        self._before_trial: dict[str, Tensor] = {}
        self._next_commit = 0.0
        self._logger_offset = 0  # steps before this fit's first, on the loggers' axis

    def __getstate__(self) -> dict[str, object]:
        running = "_loader_hook", "_writer", "_recorder", "_fit_log", "_patches", "_tracker"
        return vars(self) | dict.fromkeys((*running, "finish"))  # a spawned process needs no `finish`

    @property
    def state_key(self) -> str:
        return f"AmnesiacCallback({self.path})"

    def retained(self, dataset: Dataset[filtering.Item]) -> Subset[filtering.Item]:
        """A Subset of `dataset` without the forgotten samples, and without new ones of forgotten groups.

        The samples are named by `track`, or by this callback's `sample_ids` and `groups`. Before the first request it
        holds them all.
        """
        return retaining.Barred(self.ids, self.path, self.deletions).retained(dataset)

    def _has_a_list(self) -> bool:
        return (self.path / manifest.NAME).exists() and bool(manifest.load(self.path).deletions)

    def _reader(self, loader: DataLoader) -> Reader:
        """Workers start before the store is opened, so they learn here which rows an item must not mix in."""
        reader = Reader(loader, takes_prints=self.ids.check_data)
        if reader.pipeline.wrapped:
            with suppress(AmnesiaError):  # the start of training will say why
                reader.barred = retaining.Barred(self.ids, self.path, self.deletions).rows(reader.pipeline)
        return reader

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # the first iterator is made before any later hook
            self._close()
            self._loader_hook = LoaderHook.join(
                trainer, self, self._reader if self.ids.ids_from_batch is None else None
            )
            self._tuned |= has_tuner(trainer)
            self._fit_log, self._patches = FitLog(trainer, tuned=self._tuned), ExitStack()
            self._patches.callback(self._fit_log.close)
            self._patches.enter_context(fit_loop.before_fetch(trainer, self._before_fetch))
            if self.skip_forgotten:
                self._patches.enter_context(skipping.skip_forgotten(trainer, self.ids, self.path, self.deletions))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit_log:
            self._fit_log.watch.after_setup()

    def _before_fetch(self) -> None:
        if self._recorder:
            self._recorder.before_fetch()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loader_hook is None:
            raise SetupError("AmnesiacCallback was added after the fit began. Pass it in Trainer(callbacks=[...]).")
        ranks = Ranks(trainer.world_size > 1)
        reshard(pl_module)
        problems = list(checks.problems_of(trainer, pl_module, self.options["keep"]))
        parameters = parameters_of(pl_module)
        weights, parts = hashes_of(parameters)
        find = partial(find_known, parameters=parameters, hashed=weights, parts=parts)
        loaders = (each for each in training_loaders(trainer) if isinstance(each, DataLoader) and not why_opaque(each))
        readers = (self._loader_hook.reader_of(loader) for loader in loaders)
        keyed = self.ids.keyed or has_ids([reader.pipeline for reader in readers if isinstance(reader, Reader)])
        try:
            transaction = ranks.from_first(lambda: self._open(trainer, find, keyed))
        except SetupError as error:
            checks.refuse([*problems, str(error)])
        # A fast_dev_run is checked as any fit, but it is recorded only in a store of its own.
        is_trial = is_fast_dev_run(trainer) and not transaction.manifest.trial
        standing = ranks.from_first(lambda: opening.standing_for(transaction, trainer, self.deletions))
        tracker = self._tracker = SampleTracker(self.ids, transaction, self._loader_hook, ranks, set())
        known, tracker.standing = transaction.registry.size, standing
        problems += tracker.start()
        tracker.bar(tracker.barred())
        barred_groups = barred_names(transaction.manifest, standing)[1]
        problems += [] if problems else tracker.foreseen()
        if barred_groups and not tracker.labelled and transaction.registry.size > known:
            problems.append("Groups have been forgotten, and we cannot tell if new samples are theirs. Give `groups`.")
        watch, transaction.manifest.training.restore_points = self.ids.watch, self.restore_points
        watched_count, may_choose = None if watch is None else len(set(watch)), self._may_choose(trainer, transaction)
        size = ranks.from_first(lambda: forecast(trainer, transaction, watched_count, may_choose))
        transaction.manifest.keep = size.keep
        if size.problem and self.check_disk:
            problems.append(size.problem)
        checks.refuse([problem for part in ranks.gather(problems) for problem in part])
        if is_trial:
            trainer.print(f"Amnesia: this trial changes neither the store {self.path} nor the model's weights.")
            self._before_trial = {
                name: each.detach().to("cpu", copy=True) for name, each in tensors_of(pl_module).items()
            }
            return
        trainer.print(size.message)
        run = transaction.manifest.training = description.describe_fit(trainer, transaction.manifest.training)
        run.note_ids(self.ids.ids_from_batch, self.ids.sample_ids, self.ids.groups)
        run.start, run.project = self.start or run.start, describe_project(trainer)
        run.unrelated = self.unrelated or run.unrelated
        run.model_name = self.model_name or run.model_name or type(pl_module).__name__
        run.controller, transaction.manifest.dataset.unchecked = (
            self.controller or run.controller,
            not self.ids.check_data,
        )
        watched = None if watch is None else transaction.registry.watched
        schedule, resumes = schedule_of(trainer), trainer.ckpt_path is not None and trainer.global_step > 0
        self._recorder = Recorder(
            trainer,
            transaction,
            tracker,
            ranks,
            watched=watched,
            schedule=schedule,
            fit_log=self._fit_log,
            resumes=resumes,
            parts=parts,
        )
        start = find(transaction.manifest)
        self._logger_offset = start.logger_step - trainer.global_step if start else 0
        self._commit()
        ranks.from_first(lambda: opening.enter_in_list(transaction))
        self._next_commit, self._began = 0.0, time.monotonic()
        self._first_serial = transaction.next_serial if transaction.manifest.head < 0 else -2

    def _may_choose(self, trainer: Trainer, transaction: Transaction) -> bool:
        """Return whether this fit may make the store one of snapshots."""
        wants_steps = self.ids.watch is not None or self.options["attribution"] == "step"
        if self.options["keep"] != "auto" or wants_steps or not opening.is_first_recorded_fit(transaction.manifest):
            return False
        return not any(checks.problems_of(trainer, trainer.lightning_module, "snapshots"))

    def _open(self, trainer: Trainer, find: opening.Finder, keyed: bool) -> Transaction:
        self._writer = StoreWriter.for_recording(self.path)
        transaction = opening.open_transaction(self._writer, trainer, find, self.options, keyed)
        content = transaction.manifest
        has_history = bool(content.steps or content.entries)
        if self.deletions and has_history and not content.deletions and not is_fast_dev_run(trainer):
            opening.join_list(self._writer, self.deletions)
            return opening.open_transaction(self._writer, trainer, find, self.options, keyed)
        return transaction

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        if self._recorder:
            self._recorder.start_batch(batch, batch_idx)
        elif self._tracker:  # a trial must not learn from forgotten samples either
            self._tracker.numbers(batch)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._recorder:
            self._recorder.before_clipping()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, *_: object
    ) -> None:
        if self._recorder:
            self._recorder.end_batch()
            run = self._recorder.transaction.manifest.training
            first = run.first_loss is None and self._recorder.transaction.manifest.head <= self._first_serial
            if first and (loss := loss_of(trainer, outputs)) is not None and loss.isfinite():
                run.first_loss = float(loss)
            if self._recorder.is_full:
                self._commit()

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        if self._fit_log and hasattr(trainer.strategy, "device_mesh"):
            reshard(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.transaction.manifest.training.epochs += 1
            self._note_weights(with_average=False)
            if self._recorder.ranks.from_first(lambda: time.monotonic() >= self._next_commit):
                self._commit()

    def before_checkpoint(self, path: str | Path) -> None:
        """Called by the loader hook, which also sees weights-only checkpoints."""
        if self._recorder and self._recorder.steps:
            self._note_weights()
            self._recorder.checkpoints.saving(path)
            self._commit()

    def checkpoint_removed(self, path: str | Path) -> None:
        """ModelCheckpoint deletes the ones that it replaces."""
        if self._recorder:
            self._recorder.checkpoints.removed(path)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.transaction.manifest.unfinished = False
            self._recorder.finish()
            if self._tracker:
                self._tracker.finish()
            if self._fit_log:
                self._fit_log.note_stop()
                self._fit_log.end_training()
            self._note_weights(final=True)
            self._commit()

    def _after_last_hooks(self) -> None:
        recorder, log = self._recorder, self._fit_log
        if recorder and log and not recorder.sharded:  # they may have changed the model once more
            log.watch.look_at_end()
            self._note_weights(final=not log.watch.found.keys().isdisjoint(recorder.parameters))
        if recorder:
            recorder.checkpoints.note_digests()
            self._commit()
        if recorder and recorder.steps:
            with recorder.ranks.sharing_errors():
                keep_current(recorder, self._writer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            # Shards can only be committed together, and the other ranks may be gone. A failed write is not retried.
            if self._recorder and not self._recorder.sharded:
                self._note_weights()
                with self._recorder.shield:
                    self._seal_and_commit(self._recorder)
        except AmnesiaError as error:
            if error is not exception:
                warnings.warn(
                    AmnesiaWarning(f"The steps since the last commit are lost: {error}", "steps-lost"), stacklevel=2
                )
        finally:
            self._end_trial(pl_module)
            self._close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._after_last_hooks()
            self._end_trial(pl_module)
            self._close()

    def _end_trial(self, pl_module: LightningModule) -> None:
        """Put back the weights that the store knows, so that the real fit can go on from them."""
        load_tensors(pl_module, self._before_trial)
        self._before_trial = {}

    def _note_weights(self, with_average: bool = True, final: bool = False) -> None:
        assert self._recorder
        with self._recorder.shield:
            self._recorder.note_weights(self._recorder.progress(self._logger_offset), with_average, final)

    def _commit(self) -> None:
        assert self._recorder
        with self._recorder.shield, self._recorder.ranks.sharing_errors():
            self._seal_and_commit(self._recorder)

    def _seal_and_commit(self, recorder: Recorder) -> None:
        start = time.monotonic()
        try:
            if recorder.steps:
                description.note_progress(recorder.trainer, recorder.transaction.manifest.training)
                recorder.transaction.manifest.training.seconds_per_step = (start - self._began) / recorder.steps
            recorder.checkpoints.note_copies()
            recorder.seal()
            if self._writer:
                self._writer.commit(recorder.transaction.manifest)
                self._writer.delete(recorder.transaction.dropped)
        except BaseException:
            self._close()  # the transaction is half sealed: it must never be committed
            raise
        self._next_commit = start + (time.monotonic() - start) / _COMMIT_FRACTION

    def _close(self) -> None:
        recorder, writer, loader_hook = self._recorder, self._writer, self._loader_hook
        self._recorder = self._writer = self._loader_hook = self._tracker = None
        if recorder:
            recorder.close()
        if writer:
            writer.close()
        if loader_hook:
            loader_hook.leave(self)
        if self._patches:
            self._patches.close()
        self._patches = self._fit_log = None
