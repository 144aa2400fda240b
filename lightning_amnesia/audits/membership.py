"""How well a membership score tells the forget set from unseen samples."""

from dataclasses import dataclass, field

import numpy as np

from lightning_amnesia.evaluation.intervals import UNKNOWN, Estimate, all_finite, auc, proportion, tpr_at

LOW_FPRS = (0.001, 0.01, 0.1)


@dataclass(frozen=True, eq=False)
class Attack:
    """The result of one membership attack. A higher score means "this sample was trained on"."""

    name: str
    auc: Estimate
    tpr_at_fpr: dict[float, Estimate]  # only the rates that the number of unseen samples can resolve
    recall: Estimate  # the share of the forget set that the attack calls members
    false_positive_rate: Estimate  # the share of unseen samples that it calls members
    forget_scores: np.ndarray = field(repr=False)
    unseen_scores: np.ndarray = field(repr=False)


def rate_attack(name: str, forget: np.ndarray, unseen: np.ndarray, threshold: float, alpha: float) -> Attack:
    """Rate the attack that calls a sample a member when its score is above `threshold`."""
    if not all_finite([forget, unseen]):
        return Attack(name, UNKNOWN, {}, UNKNOWN, UNKNOWN, forget, unseen)
    recall, fpr = (proportion(int((scores > threshold).sum()), len(scores), alpha) for scores in (forget, unseen))
    rates = {rate: tpr_at(forget, unseen, rate, alpha) for rate in LOW_FPRS if rate * len(unseen) >= 1}
    return Attack(name, auc(forget, unseen, alpha), rates, recall, fpr, forget, unseen)
