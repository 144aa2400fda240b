"""What the model scores before a request changes it, and what it would give the samples if it had not seen them."""

from itertools import chain

import numpy as np
from torch import Tensor

from lightning_amnesia import defaults
from lightning_amnesia.evaluation.expectation import Expectation, Matching, both_margins, of_lost_classes
from lightning_amnesia.evaluation.predictions import Predictions
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.training.passes import Group
from lightning_amnesia.weights import load_tensors

WATCHED_GROUPS = 2  # of retained samples, where no correction follows
_OUTLIERS = 0.1  # of the probes; a sample that is as hard as these may have a wrong label


class Baseline:
    """Measures retained samples, probes and the forgotten samples. Make it before the weights change."""

    def __init__(self, subtraction: Subtraction) -> None:
        self.passes = passes = subtraction.passes
        job = passes.job
        # A correction needs the samples themselves, and an early model that says how hard they are.
        self.can_correct = job.samples.early is not None and len(passes.sources) == 1 and not len(passes.missing)
        count = passes.budget.corrections(1) + 1 if self.can_correct else WATCHED_GROUPS
        measured = ((group, passes.measure(group).predictions) for group in passes.retained(count, job.seed + 2))
        self.retained = [(group, found) for group, found in measured if found]
        self.all_retained = Predictions.joined(found for _, found in self.retained)

        self.validates = passes.can_score_validation()
        stand_in_probes = [group for group, _ in self.retained[: passes.budget.checks // 2 + 1]]
        self._probes = list(chain(*(passes.probes[::2] if self.validates else stand_in_probes)))
        self.on_probes = passes.predictions(self._probes)

        self.own: list[Group] = passes.groups_of(passes.forgotten()) if self.can_correct else []
        self._hardness: list[tuple[np.ndarray, np.ndarray]] = []
        self._share_a_trait = False
        if self.own:
            self.on_own = [passes.predictions(group) for group in self.own]
            with passes.early_weights():
                self.note_hardness()
                self._look_for_shared_trait(subtraction.cleaned_early_model())

    def _look_for_shared_trait(self, cleaned: dict[str, Tensor]) -> None:
        """Go by the `cleaned` early model alone if it finds the samples far harder than the early model does.

        Samples with a trait of their own, such as a backdoor's trigger, teach it to every old model within a few steps.
        """
        load_tensors(self.passes.module, cleaned)
        (own, probes), (own_cleaned, probes_cleaned) = self._hardness[0], self._measure_hardness()
        plain = slice(len(probes) // 2)  # without the swapped ones
        probes_fall = (probes - probes_cleaned)[plain]
        fall = (own - own_cleaned).mean() - probes_fall.mean()
        if fall > max(defaults.SHARED_TRAIT * probes[plain].std(), defaults.SURE * probes_fall.std()):
            self._hardness, self._share_a_trait = [(own_cleaned, probes_cleaned)], True
            self.passes.early.update(cleaned)  # for the check `forgetting`

    def _measure_hardness(self) -> tuple[np.ndarray, np.ndarray]:
        own, probes = self.passes.predictions(chain(*self.own)), self.passes.predictions(self._probes)
        return own.margin, both_margins(probes)

    def note_hardness(self) -> None:
        """Measure the samples and the probes under an old model's weights, which the module has for the moment."""
        if not self._share_a_trait:
            self._hardness.append(self._measure_hardness())

    def expected(self) -> Expectation:
        """Return the samples' margins as they would be unseen, by their mean hardness under the old models so far."""
        job, own, samples = self.passes.job, Predictions.joined(self.on_own), len(self.passes.trained_samples)
        hardness, probes = (np.mean(each, 0) for each in zip(*self._hardness, strict=True))
        expected = Matching(hardness, probes, samples).expected(self.on_probes)
        mean = expected.mean
        if not self.validates:  # the probes were trained on, so aim no higher than the old models knew the samples
            mean = np.minimum(mean, hardness)
        elif np.array_equal(own.swapped, own.margin):  # only a loss is known, so no probe stands for a wrong label
            mean = np.where(hardness < np.quantile(probes, _OUTLIERS), np.minimum(mean, hardness), mean)
        if len(own) == samples:
            # A model knows a lost class's validation samples too, so that class gets the margin of a wrong label.
            lost = of_lost_classes(own, self.all_retained, len(self.all_retained) / job.seen.sum())
            wrong = self.on_probes.swapped[self.on_probes.swapped != self.on_probes.margin]
            mean = np.where(lost, wrong.mean(), mean) if len(wrong) else mean
        return Expectation(np.minimum(mean, own.margin), expected.error)  # never teach the model a sample
