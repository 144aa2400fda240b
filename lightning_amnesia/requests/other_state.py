"""What a request does with the tensors that no optimiser wrote: a memory bank, prototypes, a threshold.

One rule serves all methods. It goes by when each tensor changed, which `recording/changes.py` has noted.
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
_WAYS_ON = (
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
    """Make it before the model changes."""

    def __init__(
        self, given: GivenModel, record: Record, options: RequestOptions, changes: Changes, exact: bool
    ) -> None:
        self.model = model = given.module
        self.given = given
        self.record = record
        self.options = options
        self.changes = changes
        self.exact = exact
        self._history = History(record.manifest, record.index, record.samples)
        self._trained = record.manifest.stepped()
        late = given.set_after_training = self._set_after_the_last_step()
        self._extra_state = fit_state.extra_state_of(model) if late else {}
        self._undated = self._changed_at_any_time()
        names = late if exact else late | self._undated | self._history.other_state()
        self._names = names & (parameters_of(model).keys() | saved_buffers(model).keys())
        changed = self._names.union(*(fit.changed for fit in record.manifest.fits))  # unsaved buffers too
        self._in_snapshots = set(self._matrices(changed) if self.options.commit and not exact else ())

    def _set_after_the_last_step(self) -> set[str]:
        """Return the buffers that are not as that step left them, and the parameters that an end hook has changed."""
        record, fits = self.record, self._history.fits
        digests = {name: tensor_digest(buffer) for name, buffer in saved_buffers(self.model).items()}
        late = record.manifest.edited_buffers(record.start.serial, digests)
        if record.start.serial == record.run.buffers_at:
            late |= digests.keys() - record.run.buffers.keys()
        if fits and record.start.serial == fits[-1][0].last:
            ended = {name for name, times in fits[-1][0].changed.items() if When.AFTER in times} - digests.keys()
            each_epoch = {name for name, times in fits[-1][0].changed.items() if When.BETWEEN in times}
            late |= (ended if record.start.altered else ended - self._trained) - each_epoch
        return {name for name in late if not record.run.self_updated.get(name)}

    def _changed_at_any_time(self) -> set[str]:
        """Return the buffers that differ from the store's oldest copy, where nothing recorded when they changed.

        That is so for an adopted model, and for a fit that an earlier release recorded.
        """
        record, samples = self.record, self.record.samples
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

    def _suspects(self, names: set[str]) -> list[str]:
        return sorted(name for name in names if not is_named(name, self.options.unrelated))

    def _matrices(self, names: set[str]) -> list[str]:
        """Return those that could hold rows."""
        tensors = self._tensors()
        found = {name: tensors[name] for name in self._suspects(names) if name in tensors}
        return [name for name, each in found.items() if sum(size > 1 for size in each.shape) > 1 and not is_blank(each)]

    def _tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.model) | saved_buffers(self.model)

    def refusals(self) -> list[Notice]:
        """Return what stops the request, unless `finish` mends it."""
        if self.exact and (names := self._suspects(self._names)):
            text = f"Something set {listed(names)} after the last training step, which no replay repeats. {_WAYS_ON}"
            return [Notice("other-state", text)]
        if matrices := self._matrices(self._names):
            text = (
                f"No optimiser wrote the values of {listed(matrices)}, which could hold rows. This method leaves them."
            )
            return [Notice("other-state", f"{text} {_WAYS_ON}")]
        return []

    def finish(self, finish: Finish | None) -> None:
        """Run the user's function after the method, and enter what became of each tensor in the request's changes."""
        finished = self._run(finish) if finish else set()
        if self.exact:
            self._names |= (self._undated & saved_buffers(self.model).keys()) - self.changes.replayed
        self._names -= finished
        if self.exact:  # but trained parameters keep the replay's values, or nothing would be forgotten
            kept = (self._names - self._trained) & self.given.original.keys()
            owners = {name.rpartition(EXTRA_STATE)[0].rstrip(".") for name in self._names if EXTRA_STATE in name}
            extra_state = {owner: state for owner, state in self._extra_state.items() if owner in owners}
            fit_state.load_weights(self.model, {name: self.given.original[name] for name in kept}, extra_state)
        changed = {name for fit in self.record.manifest.fits for name in fit.changed}
        unrelated = {name for name in self._names | changed if is_named(name, self.options.unrelated)} - finished
        left = sorted(self._names - unrelated)
        outcomes = {"finished": sorted(finished), "unrelated": sorted(unrelated), "left": left}
        self.changes.other_state = {name: outcome for outcome, names in outcomes.items() for name in names}
        if self.exact and left:
            text = f"The values of {listed(left)} were set after the last step, and were not made anew."
            self.changes.doubts.append(doubt(text))
        self.changes.notices += self.refusals()

    def drop_from_snapshots(self) -> None:
        """The old models' copies of a memory bank hold the samples too. They use the present one from now on."""
        record, names, kept = self.record, self._in_snapshots, self.record.manifest.snapshots
        for place, snapshot in enumerate(kept):
            if names.intersection(name for name, _ in snapshot.buffers):
                state = record.read_snapshot(snapshot)
                state.buffers = {name: buffer for name, buffer in state.buffers.items() if name not in names}
                kept[place] = record.transaction.write_snapshot(snapshot.serial, state)

    def _run(self, finish: Finish) -> set[str]:
        """Return the tensors that it wrote."""
        before = {name: (each, version_of(each), tensor_digest(each)) for name, each in self._tensors().items()}
        with evaluating(self.model), torch.no_grad():
            finish(self.model)
        now = {name: (version_of(each), tensor_digest(each)) for name, each in self._tensors().items()}
        written = {name for name in now if name not in before or now[name] != before[name][1:]}
        if written & self._trained:
            self.record.transaction.altered = True
        return written
