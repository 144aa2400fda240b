"""Comparing the forgotten samples with unseen probes that old models find as hard as they are."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.evaluation.expectation import Hardness, Matching, both_margins
from lightning_amnesia.training.passes import Group, Passes
from lightning_amnesia.weights import borrowing


class Comparison:
    """Some batches of the samples and of probes, and how hard they are. The goals have one, and the check another."""

    def __init__(self, passes: Passes, own: Group, probes: Group, samples: int) -> None:
        self.passes, self.own, self.probes, self.samples = passes, own, probes, samples
        self._share_a_trait = False
        with passes.early_weights():
            self.hardness = [self._measure()]

    def _measure(self) -> Hardness:
        return Hardness(self.passes.predictions(self.own).margin, both_margins(self.passes.predictions(self.probes)))

    def look_for_shared_trait(self, cleaned: Mapping[str, Tensor]) -> None:
        """Go by the `cleaned` early model alone if it finds the samples far harder than the early model does.

        Samples with a trait of their own, such as a backdoor's trigger, teach it to every old model within a few steps.
        """
        with borrowing(self.passes.module, self.passes.early | dict(cleaned)):
            early, blind = self.hardness[0], self._measure()
        plain = slice(len(early.probes) // 2)  # without the swapped ones
        probes_fall = (early.probes - blind.probes)[plain]
        fall = (early.own - blind.own).mean() - probes_fall.mean()
        if fall > max(defaults.SHARED_TRAIT * early.probes[plain].std(), defaults.SURE * probes_fall.std()):
            self.hardness[:], self._share_a_trait = [blind], True

    def note_hardness(self) -> None:
        """Measure under the weights of a further old model, which the module has for the moment."""
        if not self._share_a_trait:
            self.hardness.append(self._measure())

    def matching(self) -> Matching:
        """Match the samples with probes by their mean hardness under the old models so far."""
        own, probes = (np.mean(each, 0) for each in zip(*self.hardness, strict=True))
        return Matching(own, probes, self.samples)
