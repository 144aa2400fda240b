"""A short replay with the samples left in, on objects that are thrown away. It must repeat the record."""

from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from lightning_amnesia.evaluation.steps import training_losses
from lightning_amnesia.internals import fit_loop, trainers
from lightning_amnesia.internals.attributes import muted
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.reader import fetch_batch
from lightning_amnesia.store.format import NUMBER
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.replay.comparison import Comparison
from lightning_amnesia.training.replay.recorded import Replay
from lightning_amnesia.training.replay.rerun import Entry, Outcome
from lightning_amnesia.training.replay.script import Epoch, Script
from lightning_amnesia.weights import parameters_of

_PAST_THE_EPOCH = 2  # steps, which show what the hooks between two epochs did
_MOST_SIZES = 3


class Control(Replay):
    """It ends after the first epoch, or after `most` steps. With None, or without one of its callbacks, it goes on."""

    title = "Verifying"
    trains_on_samples = True
    gives_result = False

    def __init__(self, script: Script, entry: Entry, comparison: Comparison, most: int | None, nudge: float) -> None:
        """`nudge` is the share by which each weight is changed at random before the first step, as rounding would."""
        super().__init__(script, entry, comparison, fills=False)
        self.most, self.nudge = most, nudge

    @torch.no_grad()
    def take_over(self, fit: Fit, with_optimizers: bool) -> None:
        super().take_over(fit, with_optimizers)
        chance = torch.Generator().manual_seed(0)
        for parameter in parameters_of(fit.module).values():
            if self.nudge and parameter.requires_grad:
                signs = 2 * torch.randint(2, parameter.shape, generator=chance) - 1
                parameter.mul_(1 + self.nudge * signs.to(parameter.device))

    def left_out(self, fit: Fit) -> set[int]:
        return fit.excluded - set(fit.record.samples.numbers.tolist())

    def imposes_rates(self) -> bool | None:
        """The recorded rates would hide that a callback which is left out had set them."""
        return False if self.outcome.left_out else super().imposes_rates()

    def before_fetch(self, fit: Fit) -> None:
        super().before_fetch(fit)
        first = self._epochs[0]
        enough = sum(turn.opens for turn in first.turns[self.resumed_at(first) :]) + _PAST_THE_EPOCH
        is_long = self.most is None or self.outcome.left_out
        if self.comparison.over or (not is_long and self.comparison.steps >= min(enough, self.most or 0)):
            raise fit_loop.StopFit

    def on_end(self, fit: Fit) -> Outcome:
        super().on_end(fit)
        self.outcome.needs_full_batches = bool(self.steps) and any(fit.ranks.gather(self._fails_on_short_batches(fit)))
        return self.outcome

    def _fails_on_short_batches(self, fit: Fit) -> bool:
        """Each is tried between two full ones, since a step may carry a state on."""
        stage, source = self._epochs[0].stage, fit.sources[0]
        fetch = source.reader.batch if isinstance(source, Indexed) else partial(fetch_batch, source.original)  # type: ignore[arg-type]
        if len(fit.sources) > 1 or any(each.drop_last for each in stage.loaders):
            return True
        keys = [key for number, key in self._keys[0].items() if number & NUMBER not in fit.excluded]
        full, sizes = _sizes(self._epochs[0], self.script, fit.excluded)

        def works(*counts: int) -> bool:
            try:
                for index, count in enumerate(counts):
                    batch = fetch(list(islice(cycle(keys), count)))
                    with muted(fit.module), fit.trainer.precision_plugin.train_step_context():
                        training_losses(fit.module, trainers.prepare_batch(fit.trainer, batch), index)
            except Exception:
                return False
            return True

        return bool(keys) and not all(works(full, size, full) for size in sizes) and works(full, full)


def _sizes(epoch: Epoch, script: Script, excluded: set[int]) -> tuple[int, list[int]]:
    """The usual size of a batch, and some that only the replay would have. BatchNorm never gets a single sample."""
    batches = [batch[0] for window in script.windows for batch in window.batches]
    full, ends = max(map(len, batches)), np.cumsum(list(map(len, batches)))
    kept = np.diff(np.cumsum(~np.isin(np.concatenate(batches) & NUMBER, list(excluded)))[ends - 1], prepend=0)
    new = {full - 1, *kept.tolist()} - {0, 1, full}
    return full, sorted(new, key=lambda size: (size != full - 1, size))[:_MOST_SIZES]
