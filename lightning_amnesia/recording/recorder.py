"""Recording one fit's optimiser steps in a transaction."""

from collections import deque
from collections.abc import Callable, Collection
from contextlib import nullcontext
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
from lightning_amnesia.recording.averaging import AveragingObserver
from lightning_amnesia.recording.batch_log import BatchLog
from lightning_amnesia.recording.checkpoints import CheckpointLog
from lightning_amnesia.recording.clipping import ClippingObserver
from lightning_amnesia.recording.description import describe_optimizer
from lightning_amnesia.recording.edits import EditTracker
from lightning_amnesia.recording.fit_log import FitLog
from lightning_amnesia.recording.hasher import Hasher
from lightning_amnesia.recording.interrupts import SignalShield
from lightning_amnesia.recording.old_models import OldModels
from lightning_amnesia.recording.optimizer import OptimizerRecorder
from lightning_amnesia.recording.ranks import Ranks
from lightning_amnesia.recording.restore_points import RestorePoints
from lightning_amnesia.recording.schedule import SnapshotSchedule
from lightning_amnesia.recording.sparse import sparse_tables
from lightning_amnesia.recording.start import trained_matrix
from lightning_amnesia.recording.tracker import BatchSamples
from lightning_amnesia.recording.witness import Witnesses
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.format import REPAIR, TRAINING
from lightning_amnesia.store.segments import UpdateWriter
from lightning_amnesia.store.transaction import Progress, Term, Transaction
from lightning_amnesia.weights import buffers_of, for_writing, is_sharded, other_buffers, parameters_of, weights_hash

_PENDING_STEPS, _PENDING_PAIRS = 4096, 1 << 20  # the most that waits in memory to be sealed
_ROWS_MOVED = (
    "A hook chose which rows to train on, and may have gone by the samples. A loader that is reloaded can do so again."
)


@dataclass
class _OptimizerState:
    """An optimiser, and the batches whose gradients its next step will use."""

    recorder: OptimizerRecorder
    hooks: list[RemovableHandle] = field(default_factory=list)
    batches: list[np.ndarray] = field(default_factory=list)
    stepped: bool = False
    depth: int = 0  # a subclass that calls super().step() runs the hooks twice
    peaks: dict[int, float] = field(default_factory=dict)  # the highest rate of each group, by the group's id


def loss_of(trainer: Trainer, outputs: STEP_OUTPUT) -> Tensor | None:
    """The loss that `training_step` returned. Lightning passes it on divided by the number of accumulated batches."""
    loss = outputs.get("loss") if isinstance(outputs, dict) else None
    return loss.detach() * trainer.accumulate_grad_batches if isinstance(loss, Tensor) and loss.numel() == 1 else None


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.cpu()


def _has_scaler(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


class Recorder:
    """Driven by a callback's batch hooks and by torch's optimiser hooks. It commits nothing."""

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
        """Steps keep their update if they hold a `watched` sample (None is any) and no `withheld` one.

        A repair has no `fit_log`. A fit that `resumes` has the optimiser state of the steps before it, and one that
        `continues` is the rest of the last recorded one. `parts` are as for Hasher.
        """
        self.trainer, self.module, self.transaction = trainer, trainer.lightning_module, transaction
        self.tracker, self.ranks, self.kind = tracker, ranks, TRAINING if fit_log else REPAIR
        self.watched = None if watched is None else set(watched)
        self.withheld = set(withheld)
        self.keeps_updates = transaction.manifest.keep == "steps"
        self.writer = UpdateWriter(transaction.folder, transaction.manifest.codec)
        self.parameters: dict[str, Tensor] = {}
        self.steps = 0
        self.old_models = OldModels(transaction, schedule, ranks.rank == 0, self._capture)
        self.log, self.fit_log = BatchLog(trainer, transaction, resumes), fit_log
        self.checkpoints = CheckpointLog(trainer, transaction.manifest)
        self.restore_points = fit_log and RestorePoints(fit_log, transaction, ranks, schedule)
        self._witnesses = Witnesses(trainer) if fit_log and transaction.manifest.training.restore_points else None
        self._witnessed: deque[int] = deque()  # the serials of those that are still on their way
        self._continues, self._begun = continues, False
        self._optimizers: list[_OptimizerState] = []
        self._names: dict[int, str] = {}
        self._sparse: set[int] = set()  # the ids of tables with sparse gradients
        self._layout: list[int] = []  # what `parameters` was made from
        self.shield = SignalShield(trainer)
        self.edits = EditTracker(transaction, fit_log.watch if fit_log else None)
        self._updating = False
        self._deferred: _OptimizerState | None = None
        self._clipping = ClippingObserver(trainer) if transaction.manifest.keeps_snapshots else None
        self._in_batch = self._closure_ran = self._stepped = False
        self._epoch = trainer.current_epoch  # of the last batch
        self.hasher = Hasher(transaction.manifest.training, parts or {})
        self._refresh_parameters()
        self.edits.guard.remember(self.parameters)
        self.hasher.remember(self.parameters)
        self.sharded = any(map(is_sharded, self.parameters.values()))
        self._follow_optimizers()
        observers = (
            AveragingObserver(callback, transaction, self._overwrite) for callback in averaging_callbacks(trainer)
        )
        self._averaging = next(observers, None)

    def close(self) -> None:
        for hook in (hook for state in self._optimizers for hook in state.hooks):
            hook.remove()
        self._optimizers, self._deferred = [], None  # they hold copies on the device
        self.writer.close()
        self.shield.remove()
        if self._averaging:
            self._averaging.close()
        if self._clipping:
            self._clipping.close()
        if self._witnesses:
            self._witnesses.patch.undo()

    def reshard(self) -> None:
        """Between steps, where a hook may have run the model."""
        if self.sharded and not self._in_batch:
            reshard(self.module)

    def before_fetch(self) -> None:
        if not self.fit_log or not self.restore_points:
            return
        self.reshard()
        with self.shield:
            if not self._begun:
                self._begun = True
                self.fit_log.begin(self.transaction, self.log.resumes, self._continues)
                run = self.transaction.manifest.training
                if self.transaction.manifest.head < 0 and not (run.start or run.trained_start or run.start_loss_tested):
                    run.trained_start = trained_matrix(parameters_of(self.module))
            self.fit_log.before_fetch()
            if self.log.is_between_steps:
                self.restore_points.before_fetch(self.steps)

    def start_batch(self, batch: Batch, batch_idx: int) -> None:
        self.writer.check()
        self._end_update()  # the user's code may have caught an error of the last step
        self._follow_optimizers()
        with self.shield:
            numbers = self.tracker.numbers(batch)
            if self.fit_log and self.restore_points:
                self.log.add_batch(self.tracker.parts, batch_idx, self.fit_log.stage)
                self.restore_points.after_fetch(numbers)
                if self._witnesses:
                    self.fit_log.after_fetch(batch_idx, self.tracker.loader_hook, self.ranks)
        if _has_scaler(self.trainer):  # it runs training_step before the step's hooks
            self._check_for_edits()
        # Lightning zeroes the gradients in a window's first batch. If that batch was None it does not, nor do we.
        zeroed = batch_idx % self.trainer.accumulate_grad_batches == 0
        for state in self._optimizers:
            if zeroed if self.module.automatic_optimization else state.stepped:
                state.batches = []
            state.batches.append(numbers)
            state.stepped, state.depth = False, 0
        self._in_batch, self._closure_ran, self._epoch = True, False, self.trainer.current_epoch

    def finish(self) -> None:
        """The fit has taken its last step."""
        if self.restore_points:
            self.restore_points.finish()

    def end_batch(self) -> None:
        if not self._in_batch:
            self.tracker.pass_over()
        self._in_batch = False
        trainer = self.trainer
        last = trainer.is_last_batch or trainer.global_step == trainer.max_steps
        if self.kind == TRAINING and not self._stepped:
            held = {
                id(p) for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]
            }
            names = [name for name, p in self.parameters.items() if id(p) in held and p.requires_grad]
            self.edits.expect_a_step(self.parameters, names, trainer.accumulate_grad_batches, last)
        elif self.kind == TRAINING and last:
            self.edits.guard.compare_fully(self.parameters, self.hasher.changing(self.parameters))

    def before_clipping(self) -> None:
        """Lightning's `on_before_optimizer_step`: the gradients are ready and lazy modules have their weights."""
        if self.module.automatic_optimization and not self._closure_ran:  # LBFGS moves the weights between closures
            self._closure_ran = True
            self._check_for_edits(inside_step=True)
        if self._deferred:
            state, self._deferred = self._deferred, None
            self._begin(state)

    def _follow_optimizers(self) -> None:
        for number, optimizer in enumerate(stepping_optimizers(self.trainer)):
            if number < len(self._optimizers) and self._optimizers[number].recorder.optimizer is optimizer:
                continue
            checks.refuse(list(checks.optimizer_problems(optimizer, self.module, self.transaction.manifest.keep)))
            plain = self.keeps_updates and self.transaction.manifest.attribution == "step"
            if not plain and self.kind == TRAINING:
                checks.warn_if_unreadable(optimizer)
            state = _OptimizerState(OptimizerRecorder(number, optimizer, plain, self.writer, self.ranks.rank))
            state.hooks = [
                optimizer.register_step_pre_hook(partial(self._pre, state)),
                optimizer.register_step_post_hook(partial(self._post, state)),
            ]
            for hook in self._optimizers[number].hooks if number < len(self._optimizers) else ():
                hook.remove()
            self._optimizers[number : number + 1] = [state]

    def _pre(self, state: _OptimizerState, _: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        state.depth += 1
        if state.depth > 1:
            return
        has_closure = len(args) > 1 or kwargs.get("closure") is not None
        if has_closure and any(is_lazy(p) for group in state.recorder.optimizer.param_groups for p in group["params"]):
            self._deferred = state
        else:
            self._begin(state)

    def _begin(self, state: _OptimizerState) -> None:
        self._refresh_parameters()
        self._check_for_edits()
        if not self._updating:
            self._updating = True
            self.shield.hold()
        members = state.recorder.members
        state.recorder.begin(self._names, self._sparse, self.keeps_updates and self._is_wanted(state.batches))
        if self.restore_points and state.recorder.members is not members:
            self.restore_points.before_update({name: parameter for name, parameter, _ in state.recorder.members})

    def _is_wanted(self, batches: list[np.ndarray]) -> bool:
        if self.watched is None and not self.withheld:
            return True
        held = [number for batch in batches for number in batch.tolist()]
        return self.withheld.isdisjoint(held) and (self.watched is None or not self.watched.isdisjoint(held))

    def _post(self, state: _OptimizerState, *_: object) -> None:
        state.depth -= 1
        if state.depth:
            return
        recorder = state.recorder
        if not step_was_skipped(recorder.optimizer):
            terms = self._runs(recorder, recorder.finish(self.transaction.next_serial))
            samples = np.concatenate([np.arange(0), *state.batches])
            if self.kind == TRAINING:
                self.log.before_step_is_added(recorder.number, recorder.optimizer)
                self.edits.guard.remember(self.parameters)
            if self._witnesses:
                self._witnessed.append(self.transaction.next_serial)
                self._witnesses.take(self._layout, self.edits.guard.seen)
            self.transaction.add_step(samples, len(state.batches), self.kind, terms)
            state.stepped = self._stepped = True
            self.steps += recorder.number == 0
            for group in recorder.optimizer.param_groups:
                state.peaks[id(group)] = max(state.peaks.get(id(group), 0.0), float(group.get("lr") or 0))
            self.old_models.after_step(self.steps)
        self._end_update()

    def _end_update(self) -> None:
        if self._updating:
            self._updating = False
            self.shield.release()

    def _overwrite(self, action: Callable[[], None]) -> None:
        with self.shield:
            self._check_for_edits(wait=True)
            with self.fit_log.watch.ignoring() if self.fit_log else nullcontext():
                action()
            self.edits.guard.remember(self.parameters)

    def _runs(self, recorder: OptimizerRecorder, terms: list[Terms | None]) -> list[Term]:
        """Neighbouring slots with equal terms share one entry."""
        clipped = self._clipping.take(recorder.optimizer) if self._clipping else 1.0
        runs: list[tuple[int, int, Terms | None]] = [(-1, 0, None)]  # first slot, count, terms
        self.edits.has_stepped = True
        self.edits.trained.update(member.name for member, term in zip(recorder.members, terms, strict=True) if term)
        for member, term in zip(recorder.members, terms, strict=True):
            slot, (first, count, last) = self.transaction.slot(recorder.number, member.name), runs[-1]
            if first + count == slot and (last is term or last == term):
                runs[-1] = first, count + 1, last
            else:
                runs.append((slot, 1, term))
        # A step that moved nothing still needs an entry, so that readers find its reach to be zero.
        found: list[Term] = [(first, count, *t._replace(intake=t.intake * clipped)) for first, count, t in runs if t]
        return found or [(0, 0, *Terms(0.0, 0.0, 0.0, 0.0, 0.0))]

    def _refresh_parameters(self) -> None:
        layout = parameter_layout(self.module)
        if layout == self._layout:
            return
        self._layout, now = layout, parameters_of(self.module)
        self._sparse = sparse_tables(self.module) if self.keeps_updates else set()
        if list(map(id, now.values())) == list(self._names) and now.keys() == self.parameters.keys():
            return
        for name, parameter in now.items():
            if self.transaction.manifest.parameters.setdefault(name, list(parameter.shape)) != list(parameter.shape):
                raise SetupError(f"{name} changed its shape during training. Record the new model in a new store.")
        if self.parameters.keys() - now.keys():
            self.edits.note_alteration()
        self.parameters, self._names = now, {id(parameter): name for name, parameter in now.items()}

    def _check_for_edits(self, inside_step: bool = False, wait: bool = False) -> None:
        if self.kind == TRAINING:
            self.edits.check(self.parameters, inside_step=inside_step, wait=wait)

    def _capture(self) -> snapshots.State:
        transaction = self.transaction
        trained = {name for _, name in transaction.manifest.slots}
        return snapshots.State(
            {name: for_writing(parameter) for name, parameter in self.parameters.items() if name in trained},
            {name: buffer for name, buffer in self._changing_buffers().items() if buffer.is_floating_point()},
            {
                transaction.slot(state.recorder.number, name): _on_host(for_writing(denominator))
                for state in self._optimizers
                for name, denominator in state.recorder.denominators()
            },
        )

    def _changing_buffers(self) -> dict[str, Tensor]:
        """Return the buffers without those that no fit has changed, such as a frozen base's tables."""
        fits, buffers = self.transaction.manifest.fits, buffers_of(self.module)
        if not all(fit.dates_changes for fit in fits):
            return buffers
        changed = set(self.fit_log.watch.found if self.fit_log else ()).union(*(fit.changed for fit in fits))
        constant = other_buffers(self.module).keys() - changed
        return {name: buffer for name, buffer in buffers.items() if name not in constant}

    @property
    def is_full(self) -> bool:
        return self.transaction.pending_steps >= _PENDING_STEPS or self.transaction.pending_pairs >= _PENDING_PAIRS

    def progress(self, logger_offset: int) -> Progress:
        return Progress(logger_offset + self.trainer.global_step, self.trainer.global_step, self._epoch)

    def note_weights(self, progress: Progress, with_average: bool = False, final: bool = False) -> None:
        """Let the store recognise the present weights. With sharded parameters every rank must call this."""
        if not self.steps or not (self.sharded or self.ranks.rank == 0):
            return
        self.reshard()
        self.old_models.ensure(self.steps)
        self._refresh_parameters()
        self.edits.check(self.parameters, warn=not self._updating)  # an error may have cut an update short
        hashed = self.hasher.hash(self.parameters, final)
        swapped = bool(self._averaging and self._averaging.swapped)
        if self._averaging and with_average:
            self.transaction.add_known_weights(weights_hash(self._averaging.other_weights()), progress, not swapped)
        self.transaction.add_known_weights(hashed, progress, swapped)

    def seal(self) -> None:
        """Make the steps so far durable and enter them in the transaction. With sharded parameters, on every rank."""
        self.log.note_waiting()
        if self._witnesses:
            self.transaction.witnesses += [(self._witnessed.popleft(), *each) for each in self._witnesses.finished()]
        if self.fit_log:
            self.fit_log.update()
            if self.tracker.rows_moved and _ROWS_MOVED not in self.fit_log.record.doubts:
                self.fit_log.record.doubts.append(_ROWS_MOVED)
        segments = self.writer.flush()
        if self.sharded:
            segments = [segment for part in self.ranks.gather(segments) for segment in part]
        if self.ranks.rank:
            self.transaction.drop_pending()
            return
        if self.kind == TRAINING:
            run = self.transaction.manifest.training
            for state in self._optimizers:
                known = run.rates.setdefault(str(state.recorder.number), {})
                for name, _, group in state.recorder.members:
                    known[name] = max(known.get(name, 0.0), state.peaks.get(id(group), 0.0))
            run.without_gradient = sorted({name for _, name in self.transaction.manifest.slots} - self.edits.trained)
            if self._stepped:
                run.loss_scale = self.trainer.precision_plugin.state_dict() if _has_scaler(self.trainer) else {}
                run.optimizers = [describe_optimizer(optimizer, self._names) for optimizer in self.trainer.optimizers]
                run.frozen = [name for name, parameter in self.parameters.items() if not parameter.requires_grad]
        self.transaction.seal(segments)
