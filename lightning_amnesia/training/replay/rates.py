"""Setting the recorded learning rates, in a fit whose own code cannot choose them again."""

import math
from functools import partial

import numpy as np
from torch.optim import Optimizer

from lightning_amnesia.internals.tensors import stepping_optimizers
from lightning_amnesia.recording.batch_log import settings_of
from lightning_amnesia.training.fit import Fit

_ROWS_SEARCHED = 1000  # of the table, for an optimiser's next step


class RecordedRates:
    """Compares the optimisers' settings with the recorded ones before each step, and overwrites them if `imposed`."""

    def __init__(self, fit: Fit, settings: np.ndarray, imposed: bool | None) -> None:
        """`settings` is the index's table. With `imposed` at None, they are imposed if the first step's differ."""
        self.imposed = imposed
        self.differed = False
        self.serial = -1  # of the recorded step that the next step stands for
        self._settings = settings
        self._serials = np.ascontiguousarray(settings["serial"])
        self._has_compared = False
        for number, optimizer in enumerate(stepping_optimizers(fit.trainer)):
            fit.patches.callback(optimizer.register_step_pre_hook(partial(self._before_step, number)).remove)

    def _before_step(self, number: int, optimizer: Optimizer, *_: object) -> None:
        if self.imposed is False and self._has_compared:
            return
        self._has_compared = True
        pairs = list(zip(optimizer.param_groups, self._next_settings(number), strict=False))
        for group, recorded in pairs:
            if not np.allclose(settings_of(group), recorded, rtol=1e-6, atol=0, equal_nan=True):
                self.differed = True
        if self.imposed is None:
            self.imposed = self.differed
        if self.imposed:
            for group, recorded in pairs:
                _impose(group, *recorded)

    def _next_settings(self, optimizer: int) -> list[tuple[float, float, float, float]]:
        """Return the recorded settings of each parameter group, in an optimiser's first step from `serial` on."""
        first = np.searchsorted(self._serials, self.serial)
        rows = self._settings[first : first + _ROWS_SEARCHED]
        rows = rows[rows["optimizer"] == optimizer]
        if not len(rows):
            return []
        rows = rows[rows["serial"] == rows["serial"][0]]
        return rows[["lr", "momentum", "beta2", "weight_decay"]].tolist()


def _impose(group: dict, lr: float, momentum: float, beta2: float, weight_decay: float) -> None:
    """Write settings into a parameter group. NaN stands for one that the group did not have."""
    values = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
    if "betas" in group and not math.isnan(momentum):
        group["betas"] = (values.pop("momentum"), *group["betas"][1:-1], beta2)
    group.update({key: value for key, value in values.items() if not math.isnan(value)})
