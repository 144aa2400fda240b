"""Noting when something other than an optimiser changes a trained parameter."""

import warnings
from collections.abc import Collection, Mapping

from torch import Tensor

from lightning_amnesia.errors import AmnesiaWarning, SetupError
from lightning_amnesia.recording.changes import ChangeWatch
from lightning_amnesia.recording.guard import Guard
from lightning_amnesia.store.fits import When
from lightning_amnesia.store.transaction import Transaction

# Steps' worth of batches that may move the weights with no step. One could be a data-dependent initialisation.
_PATIENCE = 3


class EditTracker:
    """Marks the transaction as `altered` when a trained parameter is edited between two steps.

    After such an edit, the stored updates no longer add up to the weights. The `watch` is told of each edit, and
    follows all other tensors by itself.
    """

    def __init__(self, transaction: Transaction, watch: ChangeWatch | None) -> None:
        self.guard = Guard()
        self.trained = transaction.manifest.stepped()  # grows with this fit's steps
        self.has_stepped = False  # in this fit
        self._transaction = transaction
        self._watch = watch
        self._moves_without_step = 0

    def check(
        self, parameters: Mapping[str, Tensor], *, inside_step: bool = False, wait: bool = True, warn: bool = True
    ) -> None:
        """Note any edit since the last check. `inside_step` and `wait` are as for `Guard.changes`."""
        for change in self.guard.changes(parameters, inside_step=inside_step, wait=wait):
            edited = self.trained.intersection(change.names)
            if self._watch:
                # An optimiser may hold a parameter that never gets a gradient, such as a codebook of moving averages.
                unfrozen = {name for name in change.names if self.has_stepped and parameters[name].requires_grad}
                self._watch.note(edited | unfrozen, When.STEP if change.inside_step else When.AFTER)
            if change.inside_step:
                continue
            if edited:
                self.note_alteration(warn)
            elif not self.trained:  # before the first step, any parameter may be a trained one
                self._transaction.altered = True

    def note_alteration(self, warn: bool = True) -> None:
        """Mark the transaction as `altered`. Only the first edit in a store gives a warning."""
        if warn and not self._transaction.altered and not self._transaction.manifest.altered:
            message = (
                "Something other than the Trainer's optimisers changed the weights (averaging, clamping, pruning?). "
                "Subtraction will be refused for weights from here on. Remove it, or plan on method='retrain'."
            )
            warnings.warn(AmnesiaWarning(message, "altered"), stacklevel=2)
        self._transaction.altered = True

    def expect_a_step(self, parameters: Mapping[str, Tensor], held: Collection[str], window: int, last: bool) -> None:
        """Raise if the weights keep moving although no optimiser has stepped. Call this after each batch until one has.

        The optimisers train the parameters named in `held`, and should step every `window` batches.
        """
        moved = {name for change in self.guard.changes(parameters) for name in change.names}
        if moved.intersection(held or parameters):
            self._moves_without_step += 1
            self._transaction.altered = True
        if self._moves_without_step >= (1 if last else _PATIENCE * window):
            raise SetupError(
                "The weights are changing, but no step of the Trainer's optimisers has run, so nothing could ever be "
                "subtracted. Update them through the step() of an optimiser that configure_optimizers returns. For a "
                "wrapper with methods of its own, such as SAM, call those from its step(closure)."
            )
