"""The model's margins before a request changes it, and those it would give the samples had it never seen them."""

from dataclasses import replace
from itertools import chain

import numpy as np

from lightning_amnesia.evaluation.expectation import Expectation, lost_class_mask, with_wrong_labels
from lightning_amnesia.evaluation.predictions import Predictions
from lightning_amnesia.methods.amnesiac.subtraction import Subtraction
from lightning_amnesia.training.checker import Checker
from lightning_amnesia.training.comparison import Comparison
from lightning_amnesia.training.passes import Group

WATCHED_GROUPS = 2  # groups of retained samples that are measured to limit the strength
_OUTLIERS = 0.1  # a sample that is as hard as this share of the hardest probes may have a wrong label


class Baseline:
    """Measures retained samples, probes and the forgotten samples. Create it before the weights change."""

    def __init__(self, subtraction: Subtraction, checker: Checker) -> None:
        self.passes = passes = subtraction.passes
        # A correction needs the samples themselves, and an early model that says how hard they are.
        self.can_correct = (
            passes.record.samples.early is not None and len(passes.sources) == 1 and not len(passes.missing)
        )
        group_count = passes.budget.corrections(1) + 1 if self.can_correct else WATCHED_GROUPS
        self.retained: list[tuple[Group, Predictions]] = []
        for group in passes.retained(group_count, passes.options.seed + 2):
            if predictions := passes.measure(group).predictions:
                self.retained.append((group, predictions))
        self.all_retained = Predictions.joined(predictions for _, predictions in self.retained)

        self.has_unseen_probes = passes.scores_validation and not passes.validation_was_trained
        if self.has_unseen_probes:
            probe_groups = passes.probes[::2]
        else:
            probe_groups = [group for group, _ in self.retained[: passes.budget.checks // 2 + 1]]
        probes = list(chain(*probe_groups))
        self.on_probes = passes.predictions(probes)

        self.forgotten: list[Group] = passes.groups_of(passes.forgotten()) if self.can_correct else []
        self.on_forgotten = [passes.predictions(group) for group in self.forgotten]
        self._comparisons: list[Comparison] = []  # the first gives the correction's goals; a second is the check's
        if self.forgotten:
            subtraction.own_rows.reset(passes.early)  # their own embedding rows would make the samples look easy
            batches = list(chain(*self.forgotten))
            self._comparisons.append(Comparison(passes, batches, probes, len(passes.trained_samples)))
            if for_the_check := checker.comparison_if_any():
                self._comparisons.append(for_the_check)
            cleaned = subtraction.cleaned_early_model()
            for comparison in self._comparisons:
                comparison.look_for_shared_trait(cleaned)

    def note_hardness(self) -> None:
        """Measure the samples and the probes. Call this while the module holds an old model's weights."""
        for comparison in self._comparisons:
            comparison.note_hardness()

    def expected(self) -> Expectation:
        """Return the margins that the samples would have if unseen, from their mean hardness under the old models."""
        own = Predictions.joined(self.on_forgotten)
        matching = self._comparisons[0].matching()
        hardness = matching.hardness
        expected = matching.expected(self.on_probes)
        mean = expected.mean
        if not self.has_unseen_probes:
            # The probes were trained on, so aim no higher than the old models knew the samples.
            mean = np.minimum(mean, hardness)
        elif np.array_equal(own.swapped, own.margin):  # only a loss is known, so no probe stands for a wrong label
            is_outlier = hardness < np.quantile(matching.probes, _OUTLIERS)
            mean = np.where(is_outlier, np.minimum(mean, hardness), mean)
        if len(own) == len(self.passes.trained_samples):
            measured_share = len(self.all_retained) / self.passes.record.seen.sum()
            lost = lost_class_mask(own, self.all_retained, measured_share)
            mean = with_wrong_labels(mean, lost, self.on_probes)
        return replace(expected, mean=np.minimum(mean, own.margin))  # a goal above the present margin would teach it
