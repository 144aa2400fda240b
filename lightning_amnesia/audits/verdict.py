"""From membership scores to a verdict in plain words.

An alarm needs one significant test. "Consistent" needs far more: no alarm, no reason to distrust the test, every
interval inside the band, and proof that the test would have noticed samples that the model does remember.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import numpy as np

from lightning_amnesia.audits.intervals import Estimate, all_finite, auc, spread_auc, tail_excess
from lightning_amnesia.audits.shift import DistributionShift

_TAILS = (0.02, 0.1)  # the shares of the most extreme scores in which a few exposed samples are looked for


class Verdict(str, Enum):
    """What an audit found. Each member equals its text."""

    REMEMBERED = "still remembered"
    CONSISTENT = "consistent with never seen"
    OVER_FORGOTTEN = "over-forgotten"
    TOO_FEW = "too few samples to tell"
    CANNOT_TELL = "cannot tell"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Evidence:
    """One attack's scores, as the verdict weighs them."""

    name: str
    forget: np.ndarray
    unseen: np.ndarray
    control: Estimate | None = None  # the same attack's AUC on samples that are known to be remembered
    threshold: float = 0.0  # the attack calls a sample with a higher score a member
    calibrated: bool = False  # measured against references, so fair to samples unlike the unseen ones
    alarm_only: bool = False  # it can lead to "still remembered", and to no other verdict
    monotone: bool = True  # whether a lower margin always gives a lower score, so that the direction can be trusted


def decide(
    evidence: Sequence[Evidence],
    shift: DistributionShift,
    *,
    caveats: Sequence[str] = (),
    remembered: Sequence[str] = (),
    tolerance: float = 0.1,
    alpha: float = 0.05,
    unused: Sequence[str] = (),
) -> tuple[Verdict, list[str]]:
    """Return the verdict and its reasons.

    Args:
        caveats: reasons to distrust the attacks. Any of them rules out "consistent".
        remembered: alarms that were found elsewhere.
        unused: the arguments of `audit` that would make the test stronger, and were not given.
    """
    if broken := [item.name for item in evidence if not all_finite([item.forget, item.unseen])]:
        return Verdict.CANNOT_TELL, [
            f"Some scores are NaN or infinite ({', '.join(broken)}). Check the models' weights and the inputs."
        ]
    high, low = _alarms([item for item in evidence if item.monotone], shift, alpha / len(evidence))
    if not high and not low and not shift.unlike:
        high, low = _alarms([item for item in evidence if not item.monotone], shift, alpha / len(evidence))
    if remembered or high:
        return Verdict.REMEMBERED, [*remembered, *high, *low, *caveats]
    if low and not shift.unseen_is_retained:
        return Verdict.OVER_FORGOTTEN, [*low, "Scores this low reveal that the samples were deleted.", *caveats]

    fair = [item for item in evidence if not item.alarm_only and (item.calibrated or not shift.unlike)]
    calibrated = any(item.calibrated for item in fair)
    weights = shift.unseen_weights
    caveats = list(caveats)
    if not calibrated and (shift_caveat := _shift_caveat(shift, unused)):
        caveats.append(shift_caveat)
    for item in fair:
        spread = spread_auc(item.forget, item.unseen, alpha / 5 / len(fair), weights)
        if spread.low > 0.5 or spread.high < 0.5:
            caveats.append(
                f"{item.name}: the forget set's scores are spread {'more' if spread.value > 0.5 else 'less'} widely "
                f"than the unseen ones (spread AUC {spread.value:.3f}). The AUC alone would hide this."
            )
    if caveats:
        return Verdict.CANNOT_TELL, caveats

    band = f"the band {0.5 - tolerance:.2f} to {0.5 + tolerance:.2f}"
    aucs = {item.name: auc(item.forget, item.unseen, alpha, other_weights=weights) for item in fair}
    checks = {f"{name}: AUC": estimate for name, estimate in aucs.items()}
    checks |= {f"{item.name}: spread AUC": spread_auc(item.forget, item.unseen, alpha, weights) for item in fair}
    outside = [
        f"{label} {estimate} does not fit inside {band}."
        for label, estimate in checks.items()
        if not 0.5 - tolerance <= estimate.low <= estimate.high <= 0.5 + tolerance
    ]
    if outside:
        return Verdict.TOO_FEW, [*outside, "More forget or unseen samples would narrow the intervals."]

    reasons = [f"{name}: AUC {estimate} lies inside {band}." for name, estimate in aucs.items()]
    controls = {item.name: item.control for item in fair if item.control is not None}
    for name, control in controls.items():
        if control.low > max(aucs[name].high, 0.5):
            return Verdict.CONSISTENT, [*reasons, f"{name}: remembered samples would show, with AUC {control}."]
    if calibrated and (shift.removed_classes or (shift.harder and not controls)):
        return Verdict.CONSISTENT, [*reasons, "The model treats these unusual samples as the references do."]
    options = ", ".join(f"`{name}`" for name in unused)
    for name, control in controls.items():
        if control.low > 0.5:
            also = f", and so would {options}" if unused else ""
            return Verdict.TOO_FEW, [
                f"{name}: AUC {aucs[name]} cannot be told from that of remembered samples, {control}. "
                f"More samples would sharpen the test{also}."
            ]
    reason = "The attacks miss even samples that are known to be trained on, so finding nothing proves nothing."
    if unused:
        reason += f" For a stronger test, pass {options}."
    return Verdict.CANNOT_TELL, [reason]


def _alarms(evidence: Sequence[Evidence], shift: DistributionShift, alpha: float) -> tuple[list[str], list[str]]:
    """Return the alarms for scores that are too high, and those for scores that are too low.

    Without references, an easy forget set may score high and a hard one low, as they would if never trained on.
    """
    high: list[str] = []
    low: list[str] = []
    for item in evidence:
        if item.calibrated or not shift.easier:
            high += _alarm(item, shift, alpha, "high")
        if not item.alarm_only and (item.calibrated or not shift.harder):
            low += _alarm(item, shift, alpha, "low")
    return high, low


def _alarm(item: Evidence, shift: DistributionShift, alpha: float, side: Literal["high", "low"]) -> Iterator[str]:
    """Yield an alarm if the forget set scores too far to one side. The AUC spends 60% of `alpha`, and the tails 40%."""
    weights = shift.unseen_weights
    estimate = auc(item.forget, item.unseen, 0.6 * alpha, other_weights=weights)
    is_significant = estimate.low > 0.5 if side == "high" else estimate.high < 0.5
    if is_significant:
        yield f"{item.name}: the forget set scores {side}er than unseen samples (AUC {estimate.value:.3f})."
    elif not shift.unlike:
        sign = 1 if side == "high" else -1
        tails = [tail_excess(sign * item.forget, sign * item.unseen, fraction, weights) for fraction in _TAILS]
        tail = min(tails, key=lambda each: each.p_value)
        if tail.p_value < 0.2 * alpha / len(_TAILS):
            yield (
                f"{item.name}: {tail.members:.1%} of the forget set has the very {side}est scores, "
                f"against {tail.others:.1%} of unseen samples."
            )


def _shift_caveat(shift: DistributionShift, unused: Sequence[str]) -> str | None:
    """Return why the unseen samples are no fair comparison for the forget set, or None if they are."""
    remedy = "Use unseen samples that were drawn as the forget set was."
    if "reference" in unused:
        remedy = "Pass `reference`, a model retrained without the forget set."
    if shift.removed_classes:
        return f"Classes {list(shift.removed_classes)} are removed whole, which unseen samples cannot judge. {remedy}"
    if shift.unmatched_classes:
        return f"`unseen` has no sample of classes {list(shift.unmatched_classes)}. Add some. Or: {remedy}"
    if shift.unlike:
        kind = "mislabelled or unusual" if shift.harder else "unusually easy"
        return f"The forget set looks {kind} beside the unseen samples, so they are no fair comparison. {remedy}"
    return None
