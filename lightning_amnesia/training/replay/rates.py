"""The recorded rates, for a fit whose own code cannot choose them again."""

import math
from functools import partial

import numpy as np
from torch.optim import Optimizer

from lightning_amnesia.internals.tensors import stepping_optimizers
from lightning_amnesia.recording.batch_log import settings_of
from lightning_amnesia.training.fit import Fit


class RecordedRates:
    """`settings` is the index's table. Unless they are `imposed`, they are only if the first step's differ."""

    def __init__(self, fit: Fit, settings: np.ndarray, imposed: bool | None) -> None:
        self.settings, self.imposed = settings, imposed  # None until the first step; False if they never are
        self.differed = self._compared = False
        self._serials = np.ascontiguousarray(settings["serial"])
        self.serial = -1  # of the recorded step that the next one stands for
        for number, optimizer in enumerate(stepping_optimizers(fit.trainer)):
            fit.patches.callback(optimizer.register_step_pre_hook(partial(self._before_step, number)).remove)

    def _before_step(self, number: int, optimizer: Optimizer, *_: object) -> None:
        if self.imposed is False and self._compared:
            return
        self._compared = True
        later = self.settings[np.searchsorted(self._serials, self.serial) :][:1000]
        own = later[later["optimizer"] == number]
        rows = own[own["serial"] == own["serial"][0]].tolist() if len(own) else []
        pairs = [(group, row[3:]) for group, row in zip(optimizer.param_groups, rows, strict=False)]
        self.differed |= any(not np.allclose(settings_of(group), row, 1e-6, 0, True) for group, row in pairs)
        if self.imposed is None:
            self.imposed = self.differed
        for group, (rate, momentum, beta2, decay) in pairs if self.imposed else ():
            if "betas" in group and not math.isnan(momentum):
                group["betas"], momentum = (momentum, *group["betas"][1:-1], beta2), math.nan
            recorded = {"lr": rate, "momentum": momentum, "weight_decay": decay}
            group.update({key: value for key, value in recorded.items() if not math.isnan(value)})
