"""Recording a run that keeps a moving average of its weights."""

from collections.abc import Callable

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from lightning_amnesia.internals.averaging import average_of, patch_averaging
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.weights import parameters_of


class AveragingObserver:
    """The steps are recorded on the raw weights. This adds how much of each has entered the average."""

    def __init__(
        self, callback: Callback, transaction: Transaction, overwrite: Callable[[Callable[[], None]], None]
    ) -> None:
        """`overwrite(action)` runs an action that replaces the model's weights, which must not count as an edit."""
        self.average, self.transaction, self.overwrite = average_of(callback), transaction, overwrite
        self.swapped = False  # during validation the model holds the average, and the callback the raw weights
        self._count = int(self.average.n_averaged)
        self._patches = patch_averaging(callback, self._update, self._swap, self._adopt)

    def close(self) -> None:
        for patch in self._patches:
            patch.undo()

    def other_weights(self) -> dict[str, Tensor]:
        """The average, or the raw weights while the model holds the average."""
        return parameters_of(self.average.module)

    def _update(self, original: Callable[[nn.Module], None], model: nn.Module) -> None:
        original(model)
        self.transaction.add_averaging(_newest_fraction(self.average, self._count))
        self._count += 1

    def _swap(self, original: Callable[[nn.Module], None], model: nn.Module) -> None:
        self.overwrite(lambda: original(model))
        self.swapped = not self.swapped

    def _adopt(self, original: Callable[[nn.Module], None], model: nn.Module) -> None:
        self.overwrite(lambda: original(model))
        self.transaction.averaged = True


def _newest_fraction(average: AveragedModel, count: int) -> float:
    """How far an update moves the average towards the raw weights, found by averaging a 0 with a 1."""
    zero, one, earlier = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64), torch.tensor(count)
    if count and average.multi_avg_fn:
        average.multi_avg_fn([zero], [one], earlier)
        return float(zero)
    return float(average.avg_fn(zero, one, earlier)) if count and average.avg_fn else 1 / (count + 1)
