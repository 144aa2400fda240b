"""The check `forgetting`: how much better a model does on some samples than on comparable unseen ones."""

import math
from typing import NamedTuple

import numpy as np

from lightning_amnesia import defaults
from lightning_amnesia.errors import Check, Finding
from lightning_amnesia.evaluation.expectation import Matching, with_wrong_labels
from lightning_amnesia.evaluation.predictions import Predictions
from lightning_amnesia.text import with_interval


class Advantage(NamedTuple):
    """The samples' mean margin above that of comparable unseen samples, in those samples' standard deviations."""

    value: float
    interval: float  # the half-width; a membership test cannot tell a smaller advantage from none

    @property
    def singles_out(self) -> bool:
        """Whether a membership test can tell the samples from unseen ones."""
        return self.value > self.interval


def advantage_of(own: Predictions, probes: Predictions, matching: Matching, lost: np.ndarray) -> Advantage:
    """Measure the advantage from one model's predictions. `lost` marks the targets whose whole class is removed."""
    expected = matching.expected(probes)
    lead = float((own.margin - with_wrong_labels(expected.mean, lost, probes)).mean())
    error = math.hypot(expected.error / expected.deviation, defaults.MATCHING_ERROR)
    return Advantage(lead / expected.deviation, defaults.SIGNIFICANT_ERRORS * error)


def forgetting_check(before: Advantage, after: Advantage, why_lower: str | None) -> Check:
    """Return the check `forgetting`. `why_lower` is a reason why the samples may end below the unseen ones."""
    if not math.isfinite(before.value):
        return Check.unknown("the samples' margins before the request are not finite")
    initial = max(before.value, 0)
    tolerance = defaults.MOST_LEFT * initial + after.interval
    highest = max(after.interval, min(tolerance, initial / 2))
    lowest = min(before.value, 0) - tolerance
    passed, finding, text = _judge(before, after, lowest, highest, why_lower)
    reason = (
        f"their advantage over comparable unseen samples was {with_interval(*before)} standard deviations, and is "
        f"{with_interval(*after)}: {text}"
    )
    return Check(
        before=before.value,
        after=after.value,
        limit=lowest if finding == "overshoot" else highest,
        passed=passed,
        reason=reason,
        finding=finding,
        interval_before=before.interval,
        interval_after=after.interval,
    )


def _judge(
    before: Advantage, after: Advantage, lowest: float, highest: float, why_lower: str | None
) -> tuple[bool | None, Finding, str]:
    """Return whether the check passes, its finding, and that finding in words."""
    if after.value < lowest and why_lower is None:
        return False, "overshoot", "they now score so low that it marks them as deleted"
    if not after.value <= highest:  # also if it is NaN
        return False, "left", "a membership test can still single them out"
    if after.singles_out:
        return True, "reduced", f"{after.value / before.value:.0%} of it is left, which a membership test could notice"
    if after.value < -after.interval:
        finding: Finding = "gone" if before.singles_out else "too-little"
        cause = f", as is to be expected since {why_lower}" if why_lower else ""
        return True, finding, f"none is left, and they score below the unseen ones{cause}"
    if not before.singles_out:
        bound = max(before.value, after.value, 0) + before.interval
        text = f"a membership test could not single them out before either, and any advantage was below {bound:.1f}"
        return True, "too-little", text
    if after.value > before.value / 2:
        return None, "too-little", "over half of it is left, which is too little to tell from chance"
    return True, "gone", "a membership test could single them out, and now cannot"
