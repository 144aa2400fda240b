"""How much an inversion looks like real examples of its class. It uses no network, which noise could fool."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from lightning_amnesia.audits.observation import hold
from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.intervals import Estimate, proportion
from lightning_amnesia.samples.batches import Batch

_SHIFT = 2  # pixels each way
_OUTSIDE = 0.1  # of the bounds' width; examples that are further outside on average have another scale
_CALIBRATION = 300  # examples of the class, and as many of the others, that are compared with the class


class Examples:
    """Real, labelled inputs, and how near they are to those of class `target`."""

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
        self.members = torch.cat([batch[1].flatten().cpu() for batch in held]) == target
        if self.members.sum() < 10 or self.members.all():
            raise AmnesiaError(
                f"`examples` holds {int(self.members.sum())} inputs of class {target} among {len(inputs)}. "
                "Pass at least 10 of that class, and some of the others."
            )
        if not inputs.isfinite().all():
            raise AmnesiaError("`examples` holds NaN or infinite inputs. Leave those out.")
        if (inputs - inputs.clamp(*bounds)).abs().mean() > _OUTSIDE * (bounds[1] - bounds[0]):
            raise AmnesiaError(
                f"`examples` range from {inputs.min():.3g} to {inputs.max():.3g}, far outside {bounds=}. Pass them as "
                "the model takes them, and their range as `bounds`."
            )
        if (inputs[self.members] == inputs[self.members][0]).all():
            raise AmnesiaError(f"All `examples` of class {target} are the same input. Pass different ones.")
        self.background = float(inputs.median())
        self._average = functional.normalize(_centred(inputs).mean(0), dim=0)
        self._units = self._views(inputs)
        own = self._units[:, self.members]
        among = self._correlations(inputs[self.members][:_CALIBRATION], own)
        nearest = among.masked_fill(among > 1 - 1e-4, -1).amax(1)  # not itself, nor a copy
        self.typical = float(nearest.mean())
        others = (~self.members).nonzero()[:, 0]
        others = others[:: math.ceil(len(others) / _CALIBRATION)]  # spread out, since they may be sorted by class
        # Even noise is nearest to some class, so a lookalike must also be as near as the other classes typically are.
        self._least = float(self._correlations(inputs[others], own).amax(1).median())

    def compare(self, inputs: Tensor) -> tuple[float, Estimate]:
        """The mean correlation with the nearest example of the class, and the share of inputs that resemble one."""
        correlations = self._correlations(inputs, self._units)
        own, other = correlations[:, self.members].amax(1), correlations[:, ~self.members].amax(1)
        return float(own.mean()), proportion(int(((own > other) & (own >= self._least)).sum()), len(inputs))

    def _views(self, inputs: Tensor) -> Tensor:
        """Unit vectors of the inputs as they are, and without the part that all classes share.

        By the first alone, any bright blob would be like a digit; by the second alone, so would the blotches where it
        differs from other digits.
        """
        flat = _centred(inputs)
        return functional.normalize(torch.stack([flat, flat - torch.outer(flat @ self._average, self._average)]), dim=2)

    def _correlations(self, inputs: Tensor, units: Tensor) -> Tensor:
        """Of each input with each example: the lower of the two views', at an image's best small shift."""
        shifted = [inputs]
        if inputs.ndim > 2:
            height, width = inputs.shape[-2:]
            padded = functional.pad(inputs, (_SHIFT,) * 4, "replicate")
            corners = product(range(2 * _SHIFT + 1), repeat=2)
            shifted = [padded[..., top : top + height, left : left + width] for top, left in corners]
        return reduce(torch.maximum, ((self._views(each) @ units.mT).amin(0) for each in shifted))


def _is_labelled(batch: Batch, shape: Sequence[int]) -> bool:
    if not isinstance(batch, (tuple, list)) or len(batch) < 2 or not all(isinstance(x, Tensor) for x in batch[:2]):
        return False
    return batch[0].shape[1:] == tuple(shape) and batch[1].numel() == len(batch[0])


def _centred(inputs: Tensor) -> Tensor:
    return inputs.flatten(1) - inputs.flatten(1).mean(1, keepdim=True)
