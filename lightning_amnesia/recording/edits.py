"""What it means for later requests when something other than an optimiser changes a trained parameter."""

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
    """An edit of a trained parameter between steps breaks the sum of the updates, and sets `altered`."""

    def __init__(self, transaction: Transaction, watch: ChangeWatch | None) -> None:
        """`watch` is told of each edit. It sees to all other tensors itself."""
        self.transaction, self.watch, self.guard = transaction, watch, Guard()
        self.trained = transaction.manifest.stepped()  # grows with this fit's steps
        self.has_stepped = False  # in this fit
        self._moves_without_step = 0

    def check(
        self, parameters: Mapping[str, Tensor], *, inside_step: bool = False, wait: bool = True, warn: bool = True
    ) -> None:
        for change in self.guard.changes(parameters, inside_step=inside_step, wait=wait):
            names = self.trained.intersection(change.names)
            if self.watch:
                # An optimiser may hold a parameter that never gets a gradient, such as a codebook of moving averages.
                held = {name for name in change.names if self.has_stepped and parameters[name].requires_grad}
                self.watch.note(names | held, When.STEP if change.inside_step else When.AFTER)
            if names and not change.inside_step:
                self.note_alteration(warn)
            elif not self.trained and not change.inside_step:  # before the first step, any may be a trained one
                self.transaction.altered = True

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
