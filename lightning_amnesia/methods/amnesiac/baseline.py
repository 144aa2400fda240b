"""What the model scores before a request changes it, and what it would give the samples if it had not seen them."""

from dataclasses import replace
from itertools import chain

import numpy as np

from lightning_amnesia.evaluation.expectation import (
    Expectation,
    of_lost_classes,
    with_wrong_labels,
)
from lightning_amnesia.evaluation.predictions import Predictions
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.training.checker import Checker
from lightning_amnesia.training.comparison import Comparison
from lightning_amnesia.training.passes import Group

WATCHED_GROUPS = 2  # of retained samples, where no correction follows
_OUTLIERS = 0.1  # of the probes; a sample that is as hard as these may have a wrong label


class Baseline:
    """Measures retained samples, probes and the forgotten samples. Make it before the weights change."""

    def __init__(self, subtraction: Subtraction, checker: Checker) -> None:
        self.passes = passes = subtraction.passes
        # A correction needs the samples themselves, and an early model that says how hard they are.
        self.can_correct = (
            passes.record.samples.early is not None and len(passes.sources) == 1 and not len(passes.missing)
        )
        count = passes.budget.corrections(1) + 1 if self.can_correct else WATCHED_GROUPS
        measured = (
            (group, passes.measure(group).predictions) for group in passes.retained(count, passes.options.seed + 2)
        )
        self.retained = [(group, found) for group, found in measured if found]
        self.all_retained = Predictions.joined(found for _, found in self.retained)

        self.validates = passes.scores_validation and not passes.validation_was_trained
        stand_in_probes = [group for group, _ in self.retained[: passes.budget.checks // 2 + 1]]
        self._probes = list(chain(*(passes.probes[::2] if self.validates else stand_in_probes)))
        self.on_probes = passes.predictions(self._probes)

        self.own: list[Group] = passes.groups_of(passes.forgotten()) if self.can_correct else []
        self._comparisons: list[Comparison] = []  # that of the goals, and any of the check
        if self.own:
            self.on_own = [passes.predictions(group) for group in self.own]
            subtraction.own_rows.reset(passes.early)  # they would make the samples look easy
            goals = Comparison(passes, list(chain(*self.own)), self._probes, len(passes.trained_samples))
            self._comparisons = [goals, *filter(None, [checker.comparison_if_any()])]
            cleaned = subtraction.cleaned_early_model()
            for comparison in self._comparisons:
                comparison.look_for_shared_trait(cleaned)

    def note_hardness(self) -> None:
        """Measure the samples and the probes under an old model's weights, which the module has for the moment."""
        for comparison in self._comparisons:
            comparison.note_hardness()

    def expected(self) -> Expectation:
        """Return the samples' margins as they would be unseen, by their mean hardness under the old models so far."""
        own, matching = Predictions.joined(self.on_own), self._comparisons[0].matching()
        hardness, probes, expected = matching.hardness, matching.probes, matching.expected(self.on_probes)
        mean = expected.mean
        if not self.validates:  # the probes were trained on, so aim no higher than the old models knew the samples
            mean = np.minimum(mean, hardness)
        elif np.array_equal(own.swapped, own.margin):  # only a loss is known, so no probe stands for a wrong label
            mean = np.where(hardness < np.quantile(probes, _OUTLIERS), np.minimum(mean, hardness), mean)
        if len(own) == len(self.passes.trained_samples):
            lost = of_lost_classes(own, self.all_retained, len(self.all_retained) / self.passes.record.seen.sum())
            mean = with_wrong_labels(mean, lost, self.on_probes)
        return replace(expected, mean=np.minimum(mean, own.margin))  # never teach the model a sample
