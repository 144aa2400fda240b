"""What a request does with the tensors that no optimiser wrote: a memory bank, prototypes, a threshold.

One rule serves all methods. It depends on when each tensor changed, which `recording/changes.py` has recorded.
"""

from collections.abc import Callable

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_amnesia.errors import Notice, RequestError
from lightning_amnesia.internals import trainers
from lightning_amnesia.internals.frameworks import evaluating
from lightning_amnesia.internals.tensors import version_of
from lightning_amnesia.recording import fit_state
from lightning_amnesia.recording.callback import AmnesiacCallback
from lightning_amnesia.store.fits import When
from lightning_amnesia.store.ids import listed
from lightning_amnesia.training.changes import Changes, RequestOptions
from lightning_amnesia.training.doubts import History, doubt, is_named
from lightning_amnesia.training.given import GivenModel
from lightning_amnesia.training.record import Record
from lightning_amnesia.weights import (
    EXTRA_STATE,
    is_blank,
    other_buffers,
    parameters_of,
    saved_buffers,
    tensor_digest,
    tensors_of,
)

Finish = Callable[[LightningModule], object]
_REMEDIES = (
    "Pass `finish`, a function that recomputes these values from the retained data. If they do not come from the data, "
    "name the tensors in `unrelated`."
)


def find_finish(given: Finish | None, model: LightningModule) -> Finish | None:
    """Return the request's `finish`, or else that of the AmnesiacCallback in the model's last Trainer."""
    last = trainers.attached_trainer(model)
    callbacks = trainers.callbacks_of(last) if last else []
    found = given or next((each.finish for each in callbacks if isinstance(each, AmnesiacCallback)), None)
    if found is not None and not callable(found):
        raise RequestError(f"`finish` is a {type(found).__name__}. Pass a function that takes the model.")
    return found


class OtherState:
    """Tracks the tensors that may hold the samples although no optimiser wrote them.

    Create it before the model changes.
    """

    def __init__(
        self, given: GivenModel, record: Record, options: RequestOptions, changes: Changes, exact: bool
    ) -> None:
        self.model = given.module
        self.record = record
        self.changes = changes
        self.exact = exact
        self._original = given.original
        self._unrelated = options.unrelated
        self._history = History(record.manifest, record.index, record.samples)
        self._trained = record.manifest.stepped()
        self._changed_in_fits = {name for fit in record.manifest.fits for name in fit.changed}  # unsaved buffers too

        late = self._set_after_the_last_step()
        given.set_after_training = late
        self._extra_state = fit_state.extra_state_of(self.model) if late else {}
        self._undated = self._changed_at_unknown_times()
        # The tensors that the method will not recompute. An exact one replays all that happened up to the last step.
        left = late if exact else late | self._undated | self._history.other_state()
        self._left = left & (parameters_of(self.model).keys() | saved_buffers(self.model).keys())
        self._to_drop_from_snapshots: set[str] = set()
        if options.commit and not exact:
            self._to_drop_from_snapshots = set(self._matrices(self._left | self._changed_in_fits))

    def _set_after_the_last_step(self) -> set[str]:
        """Return the buffers that have changed since the last step, and the parameters that an end hook changed."""
        start = self.record.start
        run = self.record.run
        digests = {name: tensor_digest(buffer) for name, buffer in saved_buffers(self.model).items()}
        late = self.record.manifest.edited_buffers(start.serial, digests)
        if start.serial == run.buffers_at:
            late |= digests.keys() - run.buffers.keys()
        last_fit = self._history.fits[-1][0] if self._history.fits else None
        if last_fit and start.serial == last_fit.last:
            at_the_end = {name for name, times in last_fit.changed.items() if When.AFTER in times} - digests.keys()
            between_steps = {name for name, times in last_fit.changed.items() if When.BETWEEN in times}
            if not start.altered:
                at_the_end -= self._trained
            late |= at_the_end - between_steps
        return {name for name in late if not run.self_updated.get(name)}

    def _changed_at_unknown_times(self) -> set[str]:
        """Return the buffers that differ from the store's oldest copy, where nothing recorded when they changed.

        That is so for an adopted model, and for a fit that an earlier release recorded.
        """
        record = self.record
        samples = record.samples
        buffers = other_buffers(self.model)
        if not buffers or all(fit.dates_changes for fit, _ in self._history.fits):
            return set()
        if samples.first_point and not samples.adoption:
            first = record.tensors_at(samples.first_point)
        elif samples.snapshots:
            first = record.read_snapshot(samples.snapshots[0]).buffers
            buffers = {name: buffer for name, buffer in buffers.items() if buffer.is_floating_point()}
        else:
            return set()
        return {
            name for name in buffers if name not in first or tensor_digest(first[name]) != tensor_digest(buffers[name])
        }

    def _related(self, names: set[str]) -> list[str]:
        """Return the names that the user has not declared `unrelated` to the data."""
        return sorted(name for name in names if not is_named(name, self._unrelated))

    def _matrices(self, names: set[str]) -> list[str]:
        """Return the related tensors that could hold rows of the data."""
        tensors = self._tensors()
        return [name for name in self._related(names) if name in tensors and _could_hold_rows(tensors[name])]

    def _tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.model) | saved_buffers(self.model)

    def refusals(self) -> list[Notice]:
        """Return a notice if tensors would be left that may hold the samples. It stops the request unless accepted."""
        if self.exact and (names := self._related(self._left)):
            text = f"Something set {listed(names)} after the last training step, which no replay repeats. {_REMEDIES}"
            return [Notice("other-state", text)]
        if matrices := self._matrices(self._left):
            text = (
                f"No optimiser wrote the values of {listed(matrices)}, which could hold rows. This method leaves them."
            )
            return [Notice("other-state", f"{text} {_REMEDIES}")]
        return []

    def finish(self, finish: Finish | None) -> None:
        """Run the user's `finish` after the method, and note for the receipt what became of each tensor."""
        finished = self._run_finish(finish) if finish else set()
        if self.exact:
            self._left |= (self._undated & saved_buffers(self.model).keys()) - self.changes.replayed
        self._left -= finished
        if self.exact:
            self._restore_users_values()
        unrelated = {name for name in self._left | self._changed_in_fits if is_named(name, self._unrelated)} - finished
        left = sorted(self._left - unrelated)
        outcomes = {"finished": sorted(finished), "unrelated": sorted(unrelated), "left": left}
        self.changes.other_state = {name: outcome for outcome, names in outcomes.items() for name in names}
        if self.exact and left:
            text = f"The values of {listed(left)} were set after the last step, and were not recomputed."
            self.changes.doubts.append(doubt(text))
        self.changes.notices += self.refusals()

    def _restore_users_values(self) -> None:
        """Give the tensors that the replay did not recompute the values that the user's model had.

        Trained parameters keep the replay's values, or nothing would be forgotten.
        """
        names = (self._left - self._trained) & self._original.keys()
        owners = {name.rpartition(EXTRA_STATE)[0].rstrip(".") for name in self._left if EXTRA_STATE in name}
        extra_state = {owner: state for owner, state in self._extra_state.items() if owner in owners}
        fit_state.load_weights(self.model, {name: self._original[name] for name in names}, extra_state)

    def drop_from_snapshots(self) -> None:
        """Remove buffers such as a memory bank from the store's old models, which then use the model's present ones."""
        dropped = self._to_drop_from_snapshots
        snapshots = self.record.manifest.snapshots
        for position, snapshot in enumerate(snapshots):
            if dropped.intersection(name for name, _ in snapshot.buffers):
                state = self.record.read_snapshot(snapshot)
                state.buffers = {name: buffer for name, buffer in state.buffers.items() if name not in dropped}
                snapshots[position] = self.record.transaction.write_snapshot(snapshot.serial, state)

    def _run_finish(self, finish: Finish) -> set[str]:
        """Call the user's function, and return the names of the tensors that it wrote."""
        tensors = self._tensors()  # kept alive, so that a new tensor cannot get the `id` of an old one
        before = {name: (version_of(each), tensor_digest(each)) for name, each in tensors.items()}
        with evaluating(self.model), torch.no_grad():
            finish(self.model)
        after = {name: (version_of(each), tensor_digest(each)) for name, each in self._tensors().items()}
        written = {name for name in after if after[name] != before.get(name)}
        if written & self._trained:
            self.record.transaction.altered = True
        return written


def _could_hold_rows(tensor: Tensor) -> bool:
    """Return whether the tensor is filled in, and has at least two dimensions that are longer than 1."""
    return sum(size > 1 for size in tensor.shape) > 1 and not is_blank(tensor)
