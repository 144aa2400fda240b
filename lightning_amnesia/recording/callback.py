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
from lightning_amnesia.recording.checkpoints import update_current
from lightning_amnesia.recording.fit_log import FitLog, has_callback
from lightning_amnesia.recording.forecast import Forecast, forecast, schedule_of
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.recorder import Recorder, loss_of
from lightning_amnesia.recording.tracker import SampleTracker
from lightning_amnesia.samples import retaining
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.samples.ids import IdsFromBatch, SampleIds, check_unique, ids_or_column, labels_or_column
from lightning_amnesia.samples.reader import Reader
from lightning_amnesia.samples.sample_map import has_ids
from lightning_amnesia.samples.tracked import Item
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
        ids_from_batch: the key, index or function that gives a batch's ids, for loaders whose indices are hidden.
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
            sample_ids=ids_or_column(sample_ids),
            ids_from_batch=ids_from_batch,
            groups=labels_or_column(groups, sample_ids),
            watch=None if watch is None else as_selection(watch, "watch"),
            check_data=check_data,
        )
        if isinstance(self.ids.sample_ids, list):
            check_unique(self.ids.sample_ids)
        if self.ids.watch == []:
            raise SetupError("watch is empty, so no update would be kept. Pass some samples, or None for all.")
        if not isinstance(restore_points, int) or restore_points < 0:
            raise SetupError(
                f"restore_points={restore_points!r} is not a count. Pass a number such as 8, or 0 for none."
            )
        self.restore_points = _RESTORE_POINTS if restore_points is True else int(restore_points)
        self.check_disk = check_disk
        self.skip_forgotten = skip_forgotten
        self.model_name = model_name
        self.controller = controller
        self.start = start and check_start(start, SetupError)
        self.unrelated = [unrelated] if isinstance(unrelated, str) else list(unrelated)
        self.finish = finish
        self.deletions = None if deletions is None else local_path(deletions, SetupError)
        if self.deletions and not self._store_has_list():
            Deletions.start(self.deletions)  # now, since a DataModule's `setup` may read the list before any hook
        self._tuned = False  # a Tuner has run with this callback, or a LearningRateFinder beside it
        self._fit_log: FitLog | None = None
        self._patches: ExitStack | None = None
        self._loader_hook: LoaderHook | None = None
        self._writer: StoreWriter | None = None
        self._recorder: Recorder | None = None
        self._tracker: SampleTracker | None = None
        self._before_trial: dict[str, Tensor] = {}  # the model's tensors before a fast_dev_run that is not recorded
        self._start_time = 0.0
        self._next_commit = 0.0  # the time from which an epoch's end commits
        self._first_serial: int | None = None  # of the run's first step, if this fit takes it
        self._logger_offset = 0  # steps before this fit's first, on the loggers' axis

    def __getstate__(self) -> dict[str, object]:
        """Leave out the objects of a running fit, and `finish`, which a spawned process does not need."""
        running = "_loader_hook", "_writer", "_recorder", "_fit_log", "_patches", "_tracker"
        return vars(self) | dict.fromkeys((*running, "finish"))

    @property
    def state_key(self) -> str:
        return f"AmnesiacCallback({self.path})"

    def retained(self, dataset: Dataset[Item]) -> Subset[Item]:
        """Return a Subset of `dataset` without the forgotten samples, and without new ones of forgotten groups.

        The samples are named by `track`, or by this callback's `sample_ids` and `groups`. Before the first request it
        holds them all.
        """
        return retaining.Barred(self.ids, self.path, self.deletions).retained(dataset)

    def _store_has_list(self) -> bool:
        return (self.path / manifest.NAME).exists() and bool(manifest.load(self.path).deletions)

    def _reader(self, loader: DataLoader) -> Reader:
        """Return a loader's Reader, with the rows that no item may mix in. Workers start before the store opens."""
        reader = Reader(loader, takes_fingerprints=self.ids.check_data)
        if reader.pipeline.wrapped:
            with suppress(AmnesiaError):  # the start of training will say why
                reader.barred = retaining.Barred(self.ids, self.path, self.deletions).rows(reader.pipeline)
        return reader

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._close()
        make_reader = self._reader if self.ids.ids_from_batch is None else None
        self._loader_hook = LoaderHook.join(trainer, self, make_reader)  # no later hook precedes the first iterator
        self._tuned |= has_callback(trainer, "LearningRateFinder")
        self._fit_log = FitLog(trainer, tuned=self._tuned)
        self._patches = ExitStack()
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
        """Open the store, raise for every problem with the set-up, and start recording."""
        if self._loader_hook is None:
            raise SetupError("AmnesiacCallback was added after the fit began. Pass it in Trainer(callbacks=[...]).")
        ranks = Ranks(trainer.world_size > 1)
        reshard(pl_module)
        problems = list(checks.problems_of(trainer, pl_module, self.options["keep"]))
        parameters = parameters_of(pl_module)
        hashed, parts = hashes_of(parameters)
        find = partial(find_known, parameters=parameters, hashed=hashed, parts=parts)
        keyed = self._has_ids(trainer, self._loader_hook)
        try:
            transaction = ranks.from_first(lambda: self._open(trainer, find, keyed))
        except SetupError as error:
            checks.refuse([*problems, str(error)])

        standing = ranks.from_first(lambda: opening.standing_for(transaction, trainer, self.deletions))
        tracker = self._tracker = SampleTracker(self.ids, transaction, self._loader_hook, ranks, set())
        tracker.standing = standing
        problems += _start_tracking(tracker, is_refused=bool(problems))
        size = self._choose_mode(trainer, transaction, ranks)
        if size.problem and self.check_disk:
            problems.append(size.problem)
        checks.refuse([problem for part in ranks.gather(problems) for problem in part])

        # A fast_dev_run is checked as any fit, but it is recorded only in a store of its own.
        if is_fast_dev_run(trainer) and not transaction.manifest.trial:
            trainer.print(f"Amnesia: this trial changes neither the store {self.path} nor the model's weights.")
            tensors = tensors_of(pl_module)
            self._before_trial = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
            return
        trainer.print(size.message)
        self._describe_run(trainer, transaction)
        self._recorder = Recorder(
            trainer,
            transaction,
            tracker,
            ranks,
            watched=None if self.ids.watch is None else transaction.registry.watched,
            schedule=schedule_of(trainer),
            fit_log=self._fit_log,
            resumes=trainer.ckpt_path is not None and trainer.global_step > 0,
            parts=parts,
        )
        start = find(transaction.manifest)
        self._logger_offset = start.logger_step - trainer.global_step if start else 0
        self._commit()
        ranks.from_first(lambda: opening.enter_in_list(transaction))
        self._next_commit = 0.0
        self._start_time = time.monotonic()
        self._first_serial = transaction.next_serial if transaction.manifest.head < 0 else None

    def _has_ids(self, trainer: Trainer, hook: LoaderHook) -> bool:
        """Return whether the samples have ids of their own, from this callback's arguments or from `track`."""
        loaders = (each for each in training_loaders(trainer) if isinstance(each, DataLoader) and not why_opaque(each))
        readers = (hook.reader_of(loader) for loader in loaders)
        return self.ids.keyed or has_ids([reader.pipeline for reader in readers if isinstance(reader, Reader)])

    def _open(self, trainer: Trainer, find: opening.Finder, keyed: bool) -> Transaction:
        self._writer = StoreWriter.for_recording(self.path)
        return opening.open_transaction(self._writer, trainer, find, self.options, keyed, self.deletions)

    def _choose_mode(self, trainer: Trainer, transaction: Transaction, ranks: Ranks) -> Forecast:
        """Forecast the store's size, and settle keep="auto" by it."""
        manifest = transaction.manifest
        manifest.training.restore_points = self.restore_points
        needs_steps = self.ids.watch is not None or self.options["attribution"] == "step"
        may_choose = (
            self.options["keep"] == "auto"
            and not needs_steps
            and opening.is_first_recorded_fit(manifest)
            and not any(checks.problems_of(trainer, trainer.lightning_module, "snapshots"))
        )
        watched = None if self.ids.watch is None else len(set(self.ids.watch))
        size = ranks.from_first(lambda: forecast(trainer, transaction, watched, may_choose))
        manifest.keep = size.keep
        return size

    def _describe_run(self, trainer: Trainer, transaction: Transaction) -> None:
        """Enter the Trainer's settings and this callback's in the manifest. One that is left out keeps its value."""
        manifest = transaction.manifest
        run = manifest.training = description.describe_fit(trainer, manifest.training)
        run.note_ids(self.ids.ids_from_batch, self.ids.sample_ids, self.ids.groups)
        run.project = description.describe_project(trainer)
        run.start = self.start or run.start
        run.unrelated = self.unrelated or run.unrelated
        run.model_name = self.model_name or run.model_name or type(trainer.lightning_module).__name__
        run.controller = self.controller or run.controller
        manifest.dataset.unchecked = not self.ids.check_data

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
        if not self._recorder:
            return
        self._recorder.end_batch()
        manifest = self._recorder.transaction.manifest
        is_first_step = self._first_serial is not None and manifest.head <= self._first_serial
        if is_first_step and manifest.training.first_loss is None:
            loss = loss_of(trainer, outputs)
            if loss is not None and loss.isfinite():
                manifest.training.first_loss = float(loss)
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
        """Commit before a checkpoint is saved. The loader hook calls this, for weights-only checkpoints too."""
        if self._recorder and self._recorder.steps:
            self._note_weights()
            self._recorder.checkpoints.note_saving(path)
            self._commit()

    def checkpoint_removed(self, path: str | Path) -> None:
        """Take a checkpoint that ModelCheckpoint has deleted off the store's list."""
        if self._recorder:
            self._recorder.checkpoints.note_removal(path)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            assert self._tracker and self._fit_log
            self._recorder.transaction.manifest.unfinished = False
            self._recorder.finish()
            self._tracker.finish()
            self._fit_log.note_stop()
            self._fit_log.end_training()
            self._note_weights(final=True)
            self._commit()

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
            if self._recorder:
                self._commit_last(self._recorder)
            self._end_trial(pl_module)
            self._close()

    def _commit_last(self, recorder: Recorder) -> None:
        """Commit once more after the fit's last hooks, which may have changed the model or saved a checkpoint."""
        if self._fit_log and not recorder.sharded:
            watch = self._fit_log.watch
            watch.look_at_end()
            self._note_weights(final=any(name in recorder.parameters for name in watch.found))
        recorder.checkpoints.note_digests()
        self._commit()
        if recorder.steps:
            with recorder.ranks.sharing_errors():
                update_current(recorder.trainer, recorder.transaction, self._writer)

    def _end_trial(self, pl_module: LightningModule) -> None:
        """After a fast_dev_run, put back the weights that the store knows, so that the real fit can go on from them."""
        load_tensors(pl_module, self._before_trial)
        self._before_trial = {}

    def _note_weights(self, with_average: bool = True, final: bool = False) -> None:
        assert self._recorder
        with self._recorder.shield:
            self._recorder.note_weights(self._logger_offset, with_average, final)

    def _commit(self) -> None:
        assert self._recorder
        with self._recorder.shield, self._recorder.ranks.sharing_errors():
            self._seal_and_commit(self._recorder)

    def _seal_and_commit(self, recorder: Recorder) -> None:
        start = time.monotonic()
        manifest = recorder.transaction.manifest
        try:
            if recorder.steps:
                description.note_progress(recorder.trainer, manifest.training)
                manifest.training.seconds_per_step = (start - self._start_time) / recorder.steps
            recorder.checkpoints.note_copies()
            recorder.seal()
            if self._writer:
                self._writer.commit(manifest)
                self._writer.delete(recorder.transaction.dropped)
        except BaseException:
            self._close()  # the transaction is half sealed: it must never be committed
            raise
        self._next_commit = start + (time.monotonic() - start) / _COMMIT_FRACTION

    def _close(self) -> None:
        """Remove all hooks and patches, and release the store."""
        recorder = self._recorder
        writer = self._writer
        loader_hook = self._loader_hook
        self._recorder = self._writer = self._loader_hook = self._tracker = None  # first, in case a `close` raises
        if recorder:
            recorder.close()
        if writer:
            writer.close()
        if loader_hook:
            loader_hook.leave(self)
        if self._patches:
            self._patches.close()
        self._patches = self._fit_log = None


def _start_tracking(tracker: SampleTracker, is_refused: bool) -> list[str]:
    """Enrol the loaders' samples, bar the forgotten ones, and return the problems with the data.

    If the fit `is_refused` already, it does not look ahead for forgotten samples that the loaders would draw.
    """
    transaction = tracker.transaction
    known_samples = transaction.registry.size
    problems = tracker.start()
    tracker.bar(tracker.barred())
    _, barred_groups = barred_names(transaction.manifest, tracker.standing)
    if not problems and not is_refused:
        problems += tracker.foreseen()
    if barred_groups and not tracker.labelled and transaction.registry.size > known_samples:
        problems.append("Groups have been forgotten, and new samples without a group might be theirs. Give `groups`.")
    return problems
