"""What it means for later requests when something other than an optimiser changes a parameter."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping

from torch import Tensor

from lightning_amnesia.errors import AmnesiaWarning, SetupError
from lightning_amnesia.recording.guard import Change, Guard
from lightning_amnesia.store.ids import listed
from lightning_amnesia.store.transaction import Transaction

_ATTEMPTS = 20  # to find the parameter that a self-updated one follows
_PATIENCE = (
    3  # steps' worth of batches that move the weights with no step; one could be a data-dependent initialisation
)


class EditTracker:
    """An edit of a trained parameter between steps breaks the sum of the updates, and sets `altered`.

    Any other edit, such as a teacher's moving average, is part of how the module trains, and is noted by name.
    """

    def __init__(self, transaction: Transaction) -> None:
        self.transaction, self.guard = transaction, Guard()
        self.trained = transaction.manifest.training.trained()  # grows with this fit's steps
        self._attempts: Counter[str] = Counter()
        self._moves_without_step = 0

    def check(
        self, parameters: Mapping[str, Tensor], *, inside_step: bool = False, wait: bool = True, warn: bool = True
    ) -> None:
        for change in self.guard.changes(parameters, inside_step=inside_step, wait=wait):
            if not change.inside_step and not self.trained.isdisjoint(change.names):
                self.note_alteration(warn)
            elif self.trained:  # before the first step we cannot tell which is which, and it does not matter
                self._note_self_updates(change, parameters, warn)
            elif not change.inside_step:
                self.transaction.altered = True

    def _note_self_updates(self, change: Change, parameters: Mapping[str, Tensor], warn: bool) -> None:
        known = self.transaction.manifest.training.self_updated
        if warn and not known and not change.inside_step:
            message = (
                f"Something other than the Trainer's optimisers changes {listed(change.names)}. Requests reset a "
                "moving average of a trained parameter to that parameter; anything else may keep the samples, and is "
                "named on the receipt."
            )
            warnings.warn(AmnesiaWarning(message, "self-updated"), stacklevel=2)
        for name in change.names:
            if not known.setdefault(name, None) and name not in self.trained and self._attempts[name] < _ATTEMPTS:
                self._attempts[name] += 1
                alike = [
                    other
                    for other, p in parameters.items()
                    if other in self.trained and p.shape == parameters[name].shape
                ]
                known[name] = change.averaged_from(name, alike)

    def note_alteration(self, warn: bool = True) -> None:
        if warn and not self.transaction.altered and not self.transaction.manifest.altered:
            message = (
                "Something other than the Trainer's optimisers changed the weights (averaging, clamping, pruning?). "
                "Subtraction will be refused for weights from here on. Remove it, or plan on method='retrain'."
            )
            warnings.warn(AmnesiaWarning(message, "altered"), stacklevel=2)
        self.transaction.altered = True

    def expect_a_step(self, parameters: Mapping[str, Tensor], held: Collection[str], window: int, last: bool) -> None:
        """After each batch until the first step. The optimisers have `held`, and step every `window` batches."""
        moved = {name for change in self.guard.changes(parameters) for name in change.names}
        if moved.intersection(held or parameters):
            self._moves_without_step += 1
            self.transaction.altered = True
        if self._moves_without_step >= (1 if last else _PATIENCE * window):
            raise SetupError(
                "The weights are changing, but no step of the Trainer's optimisers has run, so nothing could ever be "
                "subtracted. Update them through the step() of an optimiser that configure_optimizers returns. For a "
                "wrapper with methods of its own, such as SAM, call those from its step(closure)."
            )
