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
    interval: float  # either way; a membership test cannot tell a smaller advantage from none

    @property
    def singles_out(self) -> bool:
        return self.value > self.interval


def advantage_of(own: Predictions, probes: Predictions, matching: Matching, lost: np.ndarray) -> Advantage:
    """Measure the advantage from one model's predictions. `lost` marks the targets whose whole class leaves."""
    expected = matching.expected(probes)
    lead = float((own.margin - with_wrong_labels(expected.mean, lost, probes)).mean())
    error = math.hypot(expected.error / expected.deviation, defaults.MATCHING_ERROR)
    return Advantage(lead / expected.deviation, defaults.SURE * error)


def forgetting_check(before: Advantage, after: Advantage, why_lower: str | None) -> Check:
    """Judge the change of the advantage. `why_lower` excuses samples that end below the unseen ones."""
    if not math.isfinite(before.value):
        return Check.unknown("the samples' margins before the request are not finite")
    whole = max(before.value, 0)
    clear_part = defaults.MOST_LEFT * whole + after.interval
    highest = max(after.interval, min(clear_part, whole / 2))
    lowest = min(before.value, 0) - clear_part
    passed, finding, text = _seen(before, after, highest, why_lower)
    if after.value < lowest and why_lower is None:
        passed, finding, text = False, "overshoot", "they now score so low that it marks them as deleted"
    reason = (
        f"their advantage over comparable unseen samples was {with_interval(*before)} standard deviations, and is "
        f"{with_interval(*after)}: {text}"
    )
    limit = lowest if finding == "overshoot" else highest
    intervals = {"interval_before": before.interval, "interval_after": after.interval}
    return Check(before.value, after.value, limit, passed, reason, finding=finding, **intervals)


def _seen(
    before: Advantage, after: Advantage, highest: float, why_lower: str | None
) -> tuple[bool | None, Finding, str]:
    """Return the verdict, the finding and its words, apart from any overshoot."""
    if not after.value <= highest:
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
