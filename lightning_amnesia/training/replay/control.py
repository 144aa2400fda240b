"""The control: a short replay with the samples left in, on objects that are thrown away. It must repeat the record."""

from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from lightning_amnesia.evaluation.steps import training_losses
from lightning_amnesia.internals import fit_loop, trainers
from lightning_amnesia.internals.attributes import muted
from lightning_amnesia.samples.indexed import Indexed
from lightning_amnesia.samples.reader import fetch_batch
from lightning_amnesia.store.format import SAMPLE_MASK
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.replay.batches import RecordedBatches, Window
from lightning_amnesia.training.replay.comparison import Comparison
from lightning_amnesia.training.replay.recorded import Replay
from lightning_amnesia.training.replay.rerun import FitStart, Outcome
from lightning_amnesia.weights import parameters_of

_STEPS_PAST_THE_EPOCH = 2  # they show what the hooks between two epochs did
_SHORT_SIZES_TRIED = 3


class Control(Replay):
    """Replays until just after the first epoch, or for `max_steps` if that is sooner.

    It replays the whole fit if `max_steps` is None, or if one of the recorded callbacks is missing.
    """

    title = "Verifying"
    trains_on_samples = True
    gives_result = False

    def __init__(
        self, recorded: RecordedBatches, start: FitStart, comparison: Comparison, max_steps: int | None, noise: float
    ) -> None:
        """`noise` is the share by which each weight is changed at random before the first step, as rounding would."""
        super().__init__(recorded, start, comparison, fills_batches=False)
        self.max_steps = max_steps
        self.noise = noise

    @torch.no_grad()
    def load_restore_point(self, fit: Fit, with_optimizers: bool) -> None:
        super().load_restore_point(fit, with_optimizers)
        generator = torch.Generator().manual_seed(0)
        for parameter in parameters_of(fit.module).values():
            if self.noise and parameter.requires_grad:
                signs = 2 * torch.randint(2, parameter.shape, generator=generator) - 1
                parameter.mul_(1 + self.noise * signs.to(parameter.device))

    def samples_to_drop(self, fit: Fit) -> set[int]:
        return fit.excluded - set(fit.record.samples.numbers.tolist())

    def imposes_rates(self) -> bool | None:
        """Never impose the rates if a callback is missing. They would hide that this callback had set them."""
        return False if self.outcome.missing_callbacks else super().imposes_rates()

    def before_fetch(self, fit: Fit) -> None:
        super().before_fetch(fit)
        if self.comparison.ended or self._has_compared_enough():
            raise fit_loop.StopFit

    def _has_compared_enough(self) -> bool:
        if self.max_steps is None or self.outcome.missing_callbacks:
            return False
        enough = self.steps_to_replay(self._epochs[0]) + _STEPS_PAST_THE_EPOCH
        return self.comparison.steps >= min(enough, self.max_steps)

    def on_end(self, fit: Fit) -> Outcome:
        super().on_end(fit)
        if self.steps:
            self.outcome.needs_full_batches = any(fit.ranks.gather(self._needs_full_batches(fit)))
        return self.outcome

    def _needs_full_batches(self, fit: Fit) -> bool:
        """Return whether `training_step` may fail on a batch that has lost samples."""
        if len(fit.sources) > 1 or any(loader.drop_last for loader in self._epochs[0].stage.loaders):
            return True
        keys = [key for item, key in self._keys[0].items() if item & SAMPLE_MASK not in fit.excluded]
        if not keys:
            return False
        source = fit.sources[0]
        fetch = source.reader.batch if isinstance(source, Indexed) else partial(fetch_batch, source.original)  # type: ignore[arg-type]

        def works(*sizes: int) -> bool:
            try:
                for batch_idx, size in enumerate(sizes):
                    batch = fetch(list(islice(cycle(keys), size)))
                    with muted(fit.module), fit.trainer.precision_plugin.train_step_context():
                        training_losses(fit.module, trainers.prepare_batch(fit.trainer, batch), batch_idx)
            except Exception:  # the user's step may fail on a wrong size in any way
                return False
            return True

        # A short batch is tried between two full ones, since a step may carry a state on to the next.
        full, short_sizes = _batch_sizes(self.recorded.windows, fit.excluded)
        return not all(works(full, short, full) for short in short_sizes) and works(full, full)


def _batch_sizes(windows: list[Window], excluded: set[int]) -> tuple[int, list[int]]:
    """Return the size of a full batch, and a few shorter sizes that the replay would have.

    The size 1 is not among those, since a replay never gives BatchNorm a single sample.
    """
    batches = [batch[0] for window in windows for batch in window.batches]
    sizes = [len(batch) for batch in batches]
    full = max(sizes)
    is_retained = ~np.isin(np.concatenate(batches) & SAMPLE_MASK, list(excluded))
    retained_so_far = np.cumsum(is_retained)[np.cumsum(sizes) - 1]  # at the end of each batch
    retained_sizes = np.diff(retained_so_far, prepend=0).tolist()
    short = {full - 1, *retained_sizes} - {0, 1, full}
    return full, sorted(short, key=lambda size: (size != full - 1, size))[:_SHORT_SIZES_TRIED]
