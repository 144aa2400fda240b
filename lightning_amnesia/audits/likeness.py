"""How much an inversion looks like real examples of its class. It uses no network, which noise could fool."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from lightning_amnesia.audits.intervals import Estimate, proportion
from lightning_amnesia.audits.observation import hold
from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.samples.batches import Batch

_SHIFT = 2  # images are compared at shifts of up to this many pixels each way
_MOST_OUTSIDE = 0.1  # examples whose mean distance from the bounds exceeds this share of their width are refused
_CALIBRATION = 300  # this many examples of the class, and of the other classes, set the bars for likeness


class Examples:
    """Real, labelled inputs, with which an inversion of class `target` is compared.

    `background` is their median value. `likeness` is what real examples of the class reach among themselves.
    """

    def __init__(
        self, batches: Iterable[Batch], target: int, shape: Sequence[int], bounds: tuple[float, float]
    ) -> None:
        held = hold("examples", batches)
        if not held or not all(_is_labelled(batch, shape) for batch in held):
            raise AmnesiaError(
                f"`examples` must give batches of (inputs, labels), with inputs of shape {tuple(shape)} and one class "
                "number each. Pass such a DataLoader, or a list of batches."
            )
        inputs = torch.cat([batch[0].float().cpu() for batch in held])
        self._in_class = torch.cat([batch[1].flatten().cpu() for batch in held]) == target
        if self._in_class.sum() < 10 or self._in_class.all():
            raise AmnesiaError(
                f"`examples` holds {int(self._in_class.sum())} inputs of class {target} among {len(inputs)}. "
                "Pass at least 10 of that class, and some of the others."
            )
        if not inputs.isfinite().all():
            raise AmnesiaError("`examples` holds NaN or infinite inputs. Leave those out.")
        if (inputs - inputs.clamp(*bounds)).abs().mean() > _MOST_OUTSIDE * (bounds[1] - bounds[0]):
            raise AmnesiaError(
                f"`examples` range from {inputs.min():.3g} to {inputs.max():.3g}, far outside {bounds=}. Pass them as "
                "the model takes them, and their range as `bounds`."
            )
        if (inputs[self._in_class] == inputs[self._in_class][0]).all():
            raise AmnesiaError(f"All `examples` of class {target} are the same input. Pass different ones.")
        self.background = float(inputs.median())
        self._average = functional.normalize(_centred(inputs).mean(0), dim=0)
        self._example_views = self._views(inputs)
        class_views = self._example_views[:, self._in_class]
        within_class = self._correlations(inputs[self._in_class][:_CALIBRATION], class_views)
        nearest = within_class.masked_fill(within_class > 1 - 1e-4, -1).amax(1)  # other than itself or a copy
        self.likeness = float(nearest.mean())
        others = (~self._in_class).nonzero()[:, 0]
        others = others[:: math.ceil(len(others) / _CALIBRATION)]  # spread out, since they may be sorted by class
        # Even noise is nearest to some class, so a lookalike must also be as near as the other classes typically are.
        self._lookalike_bar = float(self._correlations(inputs[others], class_views).amax(1).median())

    def compare(self, inputs: Tensor) -> tuple[float, Estimate]:
        """Return the inputs' mean correlation with the nearest example of the class, and their share of lookalikes."""
        correlations = self._correlations(inputs, self._example_views)
        own = correlations[:, self._in_class].amax(1)
        other = correlations[:, ~self._in_class].amax(1)
        is_lookalike = (own > other) & (own >= self._lookalike_bar)
        return float(own.mean()), proportion(int(is_lookalike.sum()), len(inputs))

    def _views(self, inputs: Tensor) -> Tensor:
        """Return two unit vectors for each input: as it is, and without the part that all classes share.

        By the first alone, any bright blob would be like a digit; by the second alone, so would the blotches where it
        differs from other digits.
        """
        flat = _centred(inputs)
        return functional.normalize(torch.stack([flat, flat - torch.outer(flat @ self._average, self._average)]), dim=2)

    def _correlations(self, inputs: Tensor, example_views: Tensor) -> Tensor:
        """Return each input's correlation with each example: the lower of the two views', at the best small shift."""
        shifted = [inputs]
        if inputs.ndim > 2:
            height, width = inputs.shape[-2:]
            padded = functional.pad(inputs, (_SHIFT,) * 4, "replicate")
            corners = product(range(2 * _SHIFT + 1), repeat=2)
            shifted = [padded[..., top : top + height, left : left + width] for top, left in corners]
        return reduce(torch.maximum, ((self._views(each) @ example_views.mT).amin(0) for each in shifted))


def _is_labelled(batch: Batch, shape: Sequence[int]) -> bool:
    if not isinstance(batch, (tuple, list)) or len(batch) < 2 or not all(isinstance(x, Tensor) for x in batch[:2]):
        return False
    return batch[0].shape[1:] == tuple(shape) and batch[1].numel() == len(batch[0])


def _centred(inputs: Tensor) -> Tensor:
    return inputs.flatten(1) - inputs.flatten(1).mean(1, keepdim=True)
