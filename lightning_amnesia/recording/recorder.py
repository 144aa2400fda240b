"""Recording one fit's optimiser steps in a transaction."""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_amnesia.errors import SetupError
from lightning_amnesia.internals.averaging import averaging_callbacks
from lightning_amnesia.internals.distributed import reshard
from lightning_amnesia.internals.tensors import parameter_layout, step_was_skipped, stepping_optimizers
from lightning_amnesia.recording import checks
from lightning_amnesia.recording.attribution import Terms
from lightning_amnesia.recording.batch_log import BatchLog
from lightning_amnesia.recording.checkpoints import CheckpointLog
from lightning_amnesia.recording.description import describe_optimizer
from lightning_amnesia.recording.edits import EditTracker
from lightning_amnesia.recording.encoder import sparse_tables
from lightning_amnesia.recording.fit_log import FitLog
from lightning_amnesia.recording.interrupts import SignalShield
from lightning_amnesia.recording.observers import AveragingObserver, ClippingObserver
from lightning_amnesia.recording.optimizer import OptimizerRecorder
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.restore_points import RestorePoints
from lightning_amnesia.recording.schedule import SnapshotSchedule, SnapshotTaker
from lightning_amnesia.recording.start import trained_matrix
from lightning_amnesia.recording.tracker import BatchSamples
from lightning_amnesia.recording.witness import Witnesses
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.format import REPAIR, TRAINING
from lightning_amnesia.store.segments import UpdateWriter
from lightning_amnesia.store.transaction import Progress, Term, Transaction
from lightning_amnesia.weights import (
    Hasher,
    buffers_of,
    for_writing,
    is_sharded,
    other_buffers,
    parameters_of,
    trained_names,
    weights_hash,
)

_MOST_PENDING_STEPS = 4096  # that wait in memory to be sealed
_MOST_PENDING_PAIRS = 1 << 20  # of a step and a sample
_NO_MOVE = Terms(beta=0.0, lead=0.0, carry=0.0, intake=0.0, rate=0.0)
_ROWS_MOVED = (
    "A hook chose which rows to train on, and may have gone by the samples. A loader that is reloaded can do so again."
)


@dataclass
class _OptimizerState:
    """An optimiser, and the batches whose gradients its next step will use."""

    recorder: OptimizerRecorder
    hooks: list[RemovableHandle] = field(default_factory=list)
    batches: list[np.ndarray] = field(default_factory=list)
    stepped: bool = False  # in the present batch
    depth: int = 0  # of calls to `step`: a subclass that calls super().step() runs the hooks twice
    peak_rates: dict[int, float] = field(default_factory=dict)  # each group's highest learning rate, by its id

    def remove_hooks(self) -> None:
        for hook in self.hooks:
            hook.remove()


def loss_of(trainer: Trainer, outputs: STEP_OUTPUT) -> Tensor | None:
    """Return the loss that `training_step` gave, undoing Lightning's division by the number of accumulated batches."""
    loss = outputs.get("loss") if isinstance(outputs, dict) else None
    return loss.detach() * trainer.accumulate_grad_batches if isinstance(loss, Tensor) and loss.numel() == 1 else None


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.cpu()


def _has_scaler(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


class Recorder:
    """Adds a fit's steps to a transaction, which its owner commits.

    A callback calls its batch hooks, and it registers torch's step hooks by itself.

    Args:
        watched: only steps that hold one of these samples keep their update. None is any sample.
        fit_log: the log of a fit that can be replayed. A repair has none.
        withheld: steps that hold one of these samples keep no update.
        resumes: whether the fit has the optimiser state of the steps before it.
        continues: whether the fit is the rest of the last recorded one.
        parts: each parameter's digest from `hashes_of`, if the caller has them.
    """

    def __init__(
        self,
        trainer: Trainer,
        transaction: Transaction,
        tracker: BatchSamples,
        ranks: Ranks,
        *,
        watched: Collection[int] | None,
        schedule: SnapshotSchedule,
        fit_log: FitLog | None = None,
        withheld: Collection[int] = (),
        resumes: bool = False,
        continues: bool = False,
        parts: dict[str, bytes] | None = None,
    ) -> None:
        manifest = transaction.manifest
        self.trainer = trainer
        self.transaction = transaction
        self.ranks = ranks
        self.steps = 0  # of the first optimiser
        self._module = trainer.lightning_module
        self._tracker = tracker
        self._fit_log = fit_log
        self._watched = None if watched is None else set(watched)
        self._withheld = set(withheld)
        self._resumes = resumes
        self._continues = continues
        self._keeps_updates = manifest.keep == "steps"

        self._has_begun = False
        self._in_batch = False
        self._closure_ran = False  # in the present batch
        self._in_update = False  # between an optimiser's two hooks, where signals wait
        self._epoch = trainer.current_epoch  # of the last batch
        self._optimizers: list[_OptimizerState] = []
        self._awaits_lazy_weights: _OptimizerState | None = None

        self._writer = UpdateWriter(transaction.folder, manifest.codec)
        self._batch_log = BatchLog(trainer, transaction, resumes)
        self.old_models = SnapshotTaker(transaction, schedule, self._snapshot_state, writes=ranks.rank == 0)
        self.checkpoints = CheckpointLog(trainer, manifest)
        self._restore_points = RestorePoints(fit_log, transaction, ranks, schedule) if fit_log else None
        self._witnesses = Witnesses(trainer) if fit_log and manifest.training.restore_points else None
        self._witness_serials: deque[int] = deque()  # of the steps whose witnesses have not been collected
        self.shield = SignalShield(trainer)
        self.edits = EditTracker(transaction, fit_log.watch if fit_log else None)
        self._clipping = ClippingObserver(trainer) if manifest.keeps_snapshots else None

        self.parameters: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}  # by the id of the parameter
        self._sparse: set[int] = set()  # the ids of tables with sparse gradients
        self._layout: list[int] = []  # from which those three were made
        self._refresh_parameters()
        self.edits.guard.remember(self.parameters)
        self._hasher = Hasher(manifest.training, self.parameters, parts or {})
        self.sharded = any(map(is_sharded, self.parameters.values()))
        self._follow_optimizers()
        averagers = averaging_callbacks(trainer)
        self._averaging = AveragingObserver(averagers[0], transaction, self._overwriting) if averagers else None

    def close(self) -> None:
        for state in self._optimizers:
            state.remove_hooks()
        self._optimizers = []  # they hold copies on the device
        self._awaits_lazy_weights = None
        self._writer.close()
        self.shield.remove()
        if self._averaging:
            self._averaging.close()
        if self._clipping:
            self._clipping.close()
        if self._witnesses:
            self._witnesses.patch.undo()

    def _reshard(self) -> None:
        """Shard the parameters again between batches, where a hook may have run the model."""
        if self.sharded and not self._in_batch:
            reshard(self._module)

    def before_fetch(self) -> None:
        """Note the fit's state before a batch is loaded, and take a restore point if one is due."""
        if not self._fit_log or not self._restore_points:
            return
        self._reshard()
        with self.shield:
            if not self._has_begun:
                self._has_begun = True
                self._fit_log.begin(self.transaction, self._resumes, self._continues)
                run = self.transaction.manifest.training
                if self.transaction.manifest.head < 0 and not (run.start or run.trained_start or run.start_loss_tested):
                    run.trained_start = trained_matrix(parameters_of(self._module))
            self._fit_log.before_fetch()
            if self._batch_log.is_between_steps:
                self._restore_points.before_fetch(self.steps)

    def start_batch(self, batch: Batch, batch_idx: int) -> None:
        """Note the batch's samples for the next step of each optimiser."""
        self._writer.check()
        self._end_update()  # the user's code may have caught an error of the last step
        self._follow_optimizers()
        with self.shield:
            numbers = self._tracker.numbers(batch)
            if self._fit_log and self._restore_points:
                self._batch_log.add_batch(self._tracker.parts, batch_idx, self._fit_log.stage)
                self._restore_points.after_fetch(numbers)
                if self._witnesses:
                    self._fit_log.after_fetch(batch_idx, self._tracker.loader_hook, self.ranks)
        if _has_scaler(self.trainer):  # with one, training_step runs before the optimiser's hooks
            self._check_for_edits()
        # Lightning zeroes the gradients in a window's first batch. If that batch was None it does not, nor do we.
        starts_window = batch_idx % self.trainer.accumulate_grad_batches == 0
        for state in self._optimizers:
            gradients_are_zeroed = starts_window if self._module.automatic_optimization else state.stepped
            if gradients_are_zeroed:
                state.batches = []
            state.batches.append(numbers)
            state.stepped = False
            state.depth = 0
        self._in_batch = True
        self._closure_ran = False
        self._epoch = self.trainer.current_epoch

    def before_clipping(self) -> None:
        """Call this in `on_before_optimizer_step`, when gradients are ready and lazy modules have their weights."""
        if self._module.automatic_optimization and not self._closure_ran:  # LBFGS moves the weights between closures
            self._closure_ran = True
            self._check_for_edits(inside_step=True)
        if state := self._awaits_lazy_weights:
            self._awaits_lazy_weights = None
            self._begin_update(state)

    def end_batch(self) -> None:
        """Call this in `on_train_batch_end`, which Lightning also runs when the loader gave None."""
        if not self._in_batch:
            self._tracker.skip_batch()
        self._in_batch = False
        if not self._fit_log:
            return
        trainer = self.trainer
        is_last = trainer.is_last_batch or trainer.global_step == trainer.max_steps
        if not self.edits.has_stepped:
            held = trained_names(self.parameters, trainer.optimizers)
            self.edits.expect_a_step(self.parameters, held, trainer.accumulate_grad_batches, is_last)
        elif is_last:
            self.edits.guard.compare_fully(self.parameters, self._hasher.may_have_changed(self.parameters))

    def finish(self) -> None:
        """Call this once the fit has taken its last step."""
        if self._restore_points:
            self._restore_points.drop_unused()

    def _follow_optimizers(self) -> None:
        """Register step hooks on each of the Trainer's optimisers that is new, or has replaced another."""
        manifest = self.transaction.manifest
        for number, optimizer in enumerate(stepping_optimizers(self.trainer)):
            is_new = number >= len(self._optimizers)
            if not is_new and self._optimizers[number].recorder.optimizer is optimizer:
                continue
            checks.refuse(list(checks.optimizer_problems(optimizer, self._module, manifest.keep)))
            plain = self._keeps_updates and manifest.attribution == "step"
            if self._fit_log and not plain:
                checks.warn_if_unreadable(optimizer)
            state = _OptimizerState(OptimizerRecorder(number, optimizer, plain, self._writer, self.ranks.rank))
            state.hooks = [
                optimizer.register_step_pre_hook(partial(self._before_step, state)),
                optimizer.register_step_post_hook(partial(self._after_step, state)),
            ]
            if is_new:
                self._optimizers.append(state)
            else:
                self._optimizers[number].remove_hooks()
                self._optimizers[number] = state

    def _before_step(
        self, state: _OptimizerState, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        state.depth += 1
        if state.depth > 1:
            return
        has_closure = len(args) > 1 or kwargs.get("closure") is not None
        if has_closure and any(is_lazy(p) for group in optimizer.param_groups for p in group["params"]):
            self._awaits_lazy_weights = state  # the closure's forward pass will make them
        else:
            self._begin_update(state)

    def _begin_update(self, state: _OptimizerState) -> None:
        self._refresh_parameters()
        self._check_for_edits()
        if not self._in_update:
            self._in_update = True
            self.shield.hold()
        recorder = state.recorder
        earlier_members = recorder.members
        recorder.begin(self._names, self._sparse, wanted=self._keeps_updates and self._is_wanted(state.batches))
        if self._restore_points and recorder.members is not earlier_members:
            self._restore_points.keep_first_values({name: parameter for name, parameter, _ in recorder.members})

    def _is_wanted(self, batches: list[np.ndarray]) -> bool:
        """Return whether the step on these batches keeps its update."""
        if self._watched is None and not self._withheld:
            return True
        samples = [number for batch in batches for number in batch.tolist()]
        return self._withheld.isdisjoint(samples) and (self._watched is None or not self._watched.isdisjoint(samples))

    def _after_step(self, state: _OptimizerState, *_: object) -> None:
        state.depth -= 1
        if state.depth:
            return
        if not step_was_skipped(state.recorder.optimizer):
            self._add_step(state)
        self._end_update()

    def _add_step(self, state: _OptimizerState) -> None:
        recorder = state.recorder
        serial = self.transaction.next_serial
        terms = recorder.finish(serial)
        self.edits.has_stepped = True
        self.edits.trained.update(member.name for member, term in zip(recorder.members, terms, strict=True) if term)
        entries = self._term_entries(recorder, terms)
        if self._fit_log:
            self._batch_log.enter_step(recorder.number, recorder.optimizer)
            self.edits.guard.remember(self.parameters)
        if self._witnesses:
            self._witness_serials.append(serial)
            self._witnesses.take(self._layout, self.edits.guard.seen)
        samples = np.concatenate([np.arange(0), *state.batches])
        self.transaction.add_step(samples, len(state.batches), TRAINING if self._fit_log else REPAIR, entries)
        state.stepped = True
        if recorder.number == 0:
            self.steps += 1
        for group in recorder.optimizer.param_groups:
            state.peak_rates[id(group)] = max(state.peak_rates.get(id(group), 0.0), float(group.get("lr") or 0))
        self.old_models.after_step(self.steps)

    def _end_update(self) -> None:
        if self._in_update:
            self._in_update = False
            self.shield.release()

    def _term_entries(self, recorder: OptimizerRecorder, terms: list[Terms | None]) -> list[Term]:
        """Return a step's entries for the store's table of terms. Neighbouring slots with equal terms share one."""
        runs: list[tuple[int, int, Terms | None]] = [(-1, 0, None)]  # first slot, count, terms
        for member, term in zip(recorder.members, terms, strict=True):
            slot = self.transaction.slot(recorder.number, member.name)
            first, count, previous = runs[-1]
            if first + count == slot and (previous is term or previous == term):
                runs[-1] = first, count + 1, previous
            else:
                runs.append((slot, 1, term))
        clipped = self._clipping.pop_factor(recorder.optimizer) if self._clipping else 1.0
        entries: list[Term] = [
            (first, count, *term._replace(intake=term.intake * clipped)) for first, count, term in runs if term
        ]
        # A step that moved nothing still needs an entry, so that readers find its reach to be zero.
        return entries or [(0, 0, *_NO_MOVE)]

    @contextmanager
    def _overwriting(self) -> Iterator[None]:
        """Let WeightAveraging replace the model's weights, without that counting as an edit."""
        with self.shield:
            self._check_for_edits(wait=True)
            with self._fit_log.watch.ignoring() if self._fit_log else nullcontext():
                yield
            self.edits.guard.remember(self.parameters)

    def _refresh_parameters(self) -> None:
        """Read the module's parameters again if any was added, removed or replaced. Raise if one changed its shape."""
        layout = parameter_layout(self._module)
        if layout == self._layout:
            return
        self._layout = layout
        self._sparse = sparse_tables(self._module) if self._keeps_updates else set()
        now = parameters_of(self._module)
        if list(map(id, now.values())) == list(self._names) and now.keys() == self.parameters.keys():
            return
        for name, parameter in now.items():
            if self.transaction.manifest.parameters.setdefault(name, list(parameter.shape)) != list(parameter.shape):
                raise SetupError(f"{name} changed its shape during training. Record the new model in a new store.")
        if self.parameters.keys() - now.keys():
            self.edits.note_alteration()
        self.parameters = now
        self._names = {id(parameter): name for name, parameter in now.items()}

    def _check_for_edits(self, inside_step: bool = False, wait: bool = False) -> None:
        if self._fit_log:
            self.edits.check(self.parameters, inside_step=inside_step, wait=wait)

    def _snapshot_state(self) -> snapshots.State:
        trained = {name for _, name in self.transaction.manifest.slots}
        return snapshots.State(
            weights={name: for_writing(parameter) for name, parameter in self.parameters.items() if name in trained},
            buffers={name: buffer for name, buffer in self._changing_buffers().items() if buffer.is_floating_point()},
            denominators={
                self.transaction.slot(state.recorder.number, name): _on_host(for_writing(denominator))
                for state in self._optimizers
                for name, denominator in state.recorder.denominators()
            },
        )

    def _changing_buffers(self) -> dict[str, Tensor]:
        """Return the buffers without those that no fit has changed, such as a frozen base's tables."""
        fits = self.transaction.manifest.fits
        buffers = buffers_of(self._module)
        if not all(fit.dates_changes for fit in fits):
            return buffers
        changed = {name for fit in fits for name in fit.changed}
        if self._fit_log:
            changed.update(self._fit_log.watch.found)
        constant = other_buffers(self._module).keys() - changed
        return {name: buffer for name, buffer in buffers.items() if name not in constant}

    @property
    def is_full(self) -> bool:
        """Whether so much waits in memory that it should be sealed now."""
        transaction = self.transaction
        return transaction.pending_steps >= _MOST_PENDING_STEPS or transaction.pending_pairs >= _MOST_PENDING_PAIRS

    def note_weights(self, logger_offset: int, with_average: bool, final: bool) -> None:
        """Enter the hash of the present weights, so that the store will recognise them. If sharded, on every rank.

        `logger_offset` counts the loggers' steps before this fit's first. `final` is as for `Hasher.hash`.
        """
        if not self.steps or not (self.sharded or self.ranks.rank == 0):
            return
        self._reshard()
        self.old_models.ensure(self.steps)
        self._refresh_parameters()
        self.edits.check(self.parameters, warn=not self._in_update)  # an error may have cut an update short
        progress = Progress(logger_offset + self.trainer.global_step, self.trainer.global_step, self._epoch)
        hashed = self._hasher.hash(self.parameters, final)
        swapped = bool(self._averaging and self._averaging.swapped)
        if self._averaging and with_average:
            self.transaction.add_known_weights(weights_hash(self._averaging.other_weights()), progress, not swapped)
        self.transaction.add_known_weights(hashed, progress, swapped)

    def seal(self) -> None:
        """Make the steps so far durable and enter them in the transaction. If sharded, call this on every rank."""
        self._batch_log.enter_waiting()
        if self._witnesses:
            for witness in self._witnesses.finished():
                self.transaction.witnesses.append((self._witness_serials.popleft(), *witness))
        if self._fit_log:
            self._fit_log.update()
            if self._tracker.rows_moved and _ROWS_MOVED not in self._fit_log.record.doubts:
                self._fit_log.record.doubts.append(_ROWS_MOVED)
        segments = self._writer.flush()
        if self.sharded:
            segments = [segment for part in self.ranks.gather(segments) for segment in part]
        if self.ranks.rank:
            self.transaction.drop_pending()
            return
        if self._fit_log:
            self._describe_optimizers()
        self.transaction.seal(segments)

    def _describe_optimizers(self) -> None:
        """Enter what a repair needs of the optimisers: their settings, peak learning rates and loss scale."""
        run = self.transaction.manifest.training
        for state in self._optimizers:
            rates = run.rates.setdefault(str(state.recorder.number), {})
            for name, _, group in state.recorder.members:
                rates[name] = max(rates.get(name, 0.0), state.peak_rates.get(id(group), 0.0))
        run.without_gradient = sorted({name for _, name in self.transaction.manifest.slots} - self.edits.trained)
        if self.edits.has_stepped:
            run.loss_scale = self.trainer.precision_plugin.state_dict() if _has_scaler(self.trainer) else {}
            run.optimizers = [describe_optimizer(optimizer, self._names) for optimizer in self.trainer.optimizers]
            run.frozen = [name for name, parameter in self.parameters.items() if not parameter.requires_grad]
