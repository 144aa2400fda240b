"""Recording what Lightning does around an optimiser's step: gradient clipping, and averaging of the weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from lightning_amnesia.internals.averaging import average_of, patch_averaging
from lightning_amnesia.internals.frameworks import overrides
from lightning_amnesia.internals.tensors import local_part
from lightning_amnesia.internals.trainers import patch_clipping
from lightning_amnesia.store.transaction import Transaction
from lightning_amnesia.weights import parameters_of


class ClippingObserver:
    """Measures the factor by which clipping shrank a step's gradients. A recomputed gradient needs the same factor.

    It reads one gradient just before and just after the clipping: later in the step, foreach SGD adds momentum to it.
    """

    def __init__(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        has_own_clipping = overrides(module, "configure_gradient_clipping") or not module.automatic_optimization
        self._patch = patch_clipping(trainer, self._clip) if has_own_clipping or trainer.gradient_clip_val else None
        self._factors: dict[Optimizer, Tensor] = {}

    def _clip(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        given = next(value for value in (*args, *kwargs.values()) if isinstance(value, Optimizer))
        optimizer = getattr(given, "optimizer", given)  # Lightning's wrapper, under manual optimisation
        gradients = (p.grad for group in reversed(optimizer.param_groups) for p in reversed(group["params"]))
        gradient = next((local_part(each) for each in gradients if each is not None), None)
        before = None if gradient is None else gradient.norm()
        original(*args, **kwargs)
        if gradient is not None:
            self._factors[optimizer] = (gradient.norm() / before).nan_to_num(1.0).clamp(max=1)

    def pop_factor(self, optimizer: Optimizer) -> float:
        """Return the factor of the optimiser's last step, which is 1 if nothing was clipped."""
        return float(self._factors.pop(optimizer, 1.0))

    def close(self) -> None:
        if self._patch:
            self._patch.undo()


class AveragingObserver:
    """Records how much of each step has entered a WeightAveraging callback's average.

    The steps themselves are recorded on the raw weights. `overwriting()` gives a context in which the model's weights
    can be replaced without that counting as an edit.
    """

    def __init__(
        self, callback: Callback, transaction: Transaction, overwriting: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.swapped = False  # during validation the model holds the average, and the callback the raw weights
        self._average = average_of(callback)
        self._transaction = transaction
        self._overwriting = overwriting
        self._updates = int(self._average.n_averaged)
        self._patches = patch_averaging(callback, self._update, self._swap, self._adopt)

    def close(self) -> None:
        for patch in self._patches:
            patch.undo()

    def other_weights(self) -> dict[str, Tensor]:
        """Return the average, or the raw weights while the model holds the average."""
        return parameters_of(self._average.module)

    def _update(self, original: Callable[[nn.Module], None], model: nn.Module) -> None:
        original(model)
        self._transaction.add_averaging(_newest_fraction(self._average, self._updates))
        self._updates += 1

    def _swap(self, original: Callable[[nn.Module], None], model: nn.Module) -> None:
        with self._overwriting():
            original(model)
        self.swapped = not self.swapped

    def _adopt(self, original: Callable[[nn.Module], None], model: nn.Module) -> None:
        with self._overwriting():
            original(model)
        self._transaction.averaged = True


def _newest_fraction(average: AveragedModel, earlier_updates: int) -> float:
    """Return how far an update moves the average towards the raw weights, found by averaging a 0 with a 1."""
    if not earlier_updates:
        return 1.0
    zero = torch.zeros(1, dtype=torch.float64)
    one = torch.ones(1, dtype=torch.float64)
    if average.multi_avg_fn:
        average.multi_avg_fn([zero], [one], torch.tensor(earlier_updates))
        return float(zero)
    if average.avg_fn:
        return float(average.avg_fn(zero, one, torch.tensor(earlier_updates)))
    return 1 / (earlier_updates + 1)
