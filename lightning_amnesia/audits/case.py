"""From the models' scores on the three sets to a report: the attacks, their controls, and the caveats."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import numpy as np
from torch import nn

from lightning_amnesia.audits import validity
from lightning_amnesia.audits.intervals import Estimate, auc, proportion, ratio_of_means
from lightning_amnesia.audits.membership import OFFLINE_THRESHOLD, rate_attack
from lightning_amnesia.audits.observation import Results, Samples
from lightning_amnesia.audits.report import AuditReport
from lightning_amnesia.audits.shadows import ShadowModels
from lightning_amnesia.audits.shift import class_weights, find_shift
from lightning_amnesia.audits.verdict import Evidence, Verdict, decide
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.text import now
from lightning_amnesia.weights import parameters_of, weights_hash

_CLASS_SLACK = 0.05  # a model may beat the references' accuracy on a removed class by this much, by chance
_UNEVEN_BATCHES = (
    "A sample's score depends on its batch, and the sets' batches differ in size and cannot be rebatched. Pass plain "
    "DataLoaders, or batches that all have one size."
)


class Case:
    """The measurements of one audit, and the attacks on them.

    An attack's *control* is its AUC on samples that are known to be trained on: the forget set under the original
    model, or else the retained samples. It shows whether the attack could find anything.

    Args:
        samples: by set: "forget", "retain" and "unseen".
        results: by model: "model", and as available "original", "after comeback", "reference 1" and so on.
        alpha: the rate of false alarms.
        comparable: whether the sets' scores can be compared.
    """

    def __init__(
        self, samples: dict[str, Samples], results: dict[str, Results], alpha: float, comparable: bool
    ) -> None:
        self.samples = samples
        self.results = results
        self.alpha = alpha
        self.comparable = comparable
        self.model = results["model"]
        self.original = results.get("original")
        self.references = [each for name, each in results.items() if name.startswith("reference")]
        self._reference_margins = None  # their means on the forget set and on the unseen samples
        if self.references:
            self._reference_margins = (
                np.mean([each["forget"].margin for each in self.references], 0),
                np.mean([each["unseen"].margin for each in self.references], 0),
            )
        self.shift = find_shift(samples["forget"], samples["retain"], samples["unseen"], self._reference_margins)
        self.evidence = list(self._margin_attacks())
        self.notes = list(self._notes())

    def _margin_attacks(self) -> Iterator[Evidence]:
        """Yield the attacks that need nothing but margins."""
        model, original = self.model, self.original
        if original is None:
            control = self._retain_control(model["retain"].margin, model["unseen"].margin)
        else:
            control = self._control(*_margins(original))
        yield Evidence("loss", *_margins(model), control, threshold=_loss_threshold(model))
        if self.references:
            control = None if original is None else self._control(*self._calibrated(original))
            yield Evidence("reference", *self._calibrated(model), control, calibrated=True)
        if (comeback := self.results.get("after comeback")) is not None:
            if self.references:
                yield Evidence("comeback", *self._calibrated(comeback), calibrated=True, alarm_only=True)
            else:
                yield Evidence("comeback", *_margins(comeback), alarm_only=True, threshold=_loss_threshold(comeback))

    def _notes(self) -> Iterator[str]:
        if self.shift.unseen_weights is not None:
            yield "The sets have different mixes of classes. The verdict weights `unseen` to match; the table does not."
        if not self.references:
            yield "Without `reference`, the verdict assumes that forget and unseen samples come from one distribution."
        elif self.shift.unlike:
            yield "The forget set is unlike the unseen samples, so the verdict rests on the references."

    def add_shadow_attacks(self, shadows: ShadowModels, batches: list[Batch]) -> None:
        """Add LiRA, and for classifiers the paper's attack. `batches` are those of `forget` and then of `unseen`."""
        model = self.model
        forget, retain, unseen = self.samples["forget"], self.samples["retain"], self.samples["unseen"]
        keys = shadows.prepare(batches, [forget, unseen])
        size = len(model["forget"].margin)
        in_pool = shadows.holds(keys)
        online = bool(in_pool.all())
        if not online:
            self.notes.append(
                f"LiRA ran in its weaker, offline form: the shadows' pool holds {in_pool[:size].mean():.0%} of "
                f"`forget` and {in_pool[size:].mean():.0%} of `unseen`."
            )

        def lira_scores(results: Results) -> tuple[np.ndarray, np.ndarray]:
            scores = shadows.lira_scores(keys, np.concatenate(_margins(results)), online)
            return scores[:size], scores[size:]

        control = None
        if self.original is not None:
            control = self._control(*lira_scores(self.original))
        elif retain.keys is not None and (rows := shadows.holds(retain.keys)).any():
            margins = np.concatenate([model["retain"].margin[rows], model["unseen"].margin])
            scores = shadows.lira_scores(np.concatenate([retain.keys[rows], keys[size:]]), margins, online)
            control = self._retain_control(scores[: rows.sum()], scores[rows.sum() :], rows)
        threshold = 0.0 if online else OFFLINE_THRESHOLD
        self.evidence.append(Evidence("lira", *lira_scores(model), control, threshold=threshold))
        if forget.labels is not None:
            forget_scores = shadows.shadow_scores(forget, model["forget"])
            unseen_scores = shadows.shadow_scores(unseen, model["unseen"])
            self.evidence.append(Evidence("shadow", forget_scores, unseen_scores, monotone=False))

    def report(
        self,
        model: nn.Module,
        title: str,
        *,
        tolerance: float = 0.1,
        unused: Sequence[str] = (),
        failures: Sequence[str] = (),
    ) -> AuditReport:
        """Decide the verdict and return the report. `unused` is as for `decide`; `failures` rule out "consistent"."""
        residual, distance = self._residual_and_distance(lambda results: results["forget"].margin)
        standardised_residual, standardised_distance = self._residual_and_distance(_standardised_margins)
        caveats = [*failures, *self._caveats(tolerance), *validity.about_residual(residual)]
        if self.comparable:
            verdict, reasons = decide(
                self.evidence,
                self.shift,
                caveats=caveats,
                remembered=list(self._remembered_classes()),
                tolerance=tolerance,
                alpha=self.alpha,
                unused=unused,
            )
        else:
            verdict = Verdict.CANNOT_TELL
            reasons = [_UNEVEN_BATCHES, *caveats]
        return AuditReport(
            title=title,
            verdict=verdict,
            reasons=reasons,
            notes=self.notes,
            attacks={e.name: rate_attack(e.name, e.forget, e.unseen, e.threshold, self.alpha) for e in self.evidence},
            controls={e.name: e.control for e in self.evidence if e.control is not None},
            residual=residual,
            distance=distance,
            standardised_residual=standardised_residual,
            standardised_distance=standardised_distance,
            sizes={name: len(outputs.loss) for name, outputs in self.model.items()},
            performance={name: _performance(results) for name, results in self.results.items()},
            inversions={},
            tolerance=tolerance,
            confidence=1 - self.alpha,
            weights_hash=weights_hash(parameters_of(model)),
            time=now(),
        )

    def _caveats(self, tolerance: float) -> Iterator[str]:
        """Yield the reasons to distrust attacks that find nothing."""
        others = self.references if self.original is None else [self.original, *self.references]
        yield from validity.about_samples(self.samples)
        yield from validity.about_model(self.model, others, self.samples["retain"].labels)
        if self.original is not None:
            yield from validity.about_harm(self.model, self.original, self.references)
        if self.references:
            margin = self.model["forget"].margin
            references = np.stack([each["forget"].margin for each in self.references])
            if any(np.array_equal(margin, row) for row in references):
                yield "A reference gives the model's own outputs. Retrain it from a seed of its own."
            if self.shift.unlike or self.shift.removed_classes:
                yield from validity.about_margins(margin, references, tolerance, self.alpha)

    def _residual_and_distance(
        self, margins_of: Callable[[Results], np.ndarray]
    ) -> tuple[Estimate | None, Estimate | None]:
        """Return two measures of how near the model's margins on the forget set are to the references'.

        The residual needs an original: 1 is nothing forgotten, 0 is the references, and below 0 is over-forgetting.
        The distance needs two references: 1 is as close to a reference as another reference is.
        """
        if not self.references:
            return None, None
        model = margins_of(self.model)
        references = np.stack([margins_of(each) for each in self.references])
        residual = distance = None
        if self.original is not None:
            mean = references.mean(0)
            residual = ratio_of_means(model - mean, margins_of(self.original) - mean, self.alpha)
        if len(references) > 1:
            between = np.mean([np.abs(first - second) for first, second in combinations(references, 2)], 0)
            distance = ratio_of_means(np.abs(model - references).mean(0), between, self.alpha)
        return residual, distance

    def _remembered_classes(self) -> Iterator[str]:
        """Yield an alarm if removed classes are still recognised, which can happen though no one sample stands out."""
        labels = self.samples["forget"].labels
        removed = list(self.shift.removed_classes)
        if labels is None or not removed:
            return
        rows = np.isin(labels, removed)
        total = int(rows.sum())
        hits = {}
        for name, results in self.results.items():
            if (correct := results["forget"].correct) is not None:
                hits[name] = int(correct[rows].sum())
        expected = max((count for name, count in hits.items() if name.startswith("reference")), default=0) / total
        for name in ("model", "after comeback"):
            if name in hits and proportion(hits[name], total, self.alpha).low > expected + _CLASS_SLACK:
                yield (
                    f"{name}: classes {removed} are absent from `retain`, yet {hits[name] / total:.0%} of their "
                    "forget samples are still classified correctly."
                )

    def _calibrated(self, results: Results) -> tuple[np.ndarray, np.ndarray]:
        """Return a model's margins on the forget and unseen samples, minus the references' mean margins."""
        assert self._reference_margins is not None
        forget, unseen = self._reference_margins
        with np.errstate(invalid="ignore"):
            return results["forget"].margin - forget, results["unseen"].margin - unseen

    def _control(self, forget: np.ndarray, unseen: np.ndarray) -> Estimate:
        return auc(forget, unseen, self.alpha, other_weights=self.shift.unseen_weights)

    def _retain_control(
        self, retain: np.ndarray, unseen: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> Estimate | None:
        """Return the AUC of retained against unseen scores, with both weighted to one mix of classes.

        That mix is the forget set's if the verdict weights `unseen` too. `rows` are the retained samples with a score.
        """
        forget_labels = self.samples["forget"].labels
        retain_labels = self.samples["retain"].labels
        unseen_labels = self.samples["unseen"].labels
        if forget_labels is None or retain_labels is None or unseen_labels is None:
            return auc(retain, unseen, self.alpha)
        retain_labels = retain_labels[rows]
        mix = retain_labels if self.shift.unseen_weights is None else forget_labels
        mix = mix[np.isin(mix, retain_labels) & np.isin(mix, unseen_labels)]
        if not len(mix):
            return None
        retain_weights = class_weights(retain_labels, like=mix)
        unseen_weights = class_weights(unseen_labels, like=mix)
        return auc(retain, unseen, self.alpha, member_weights=retain_weights, other_weights=unseen_weights)


def _margins(results: Results) -> tuple[np.ndarray, np.ndarray]:
    return results["forget"].margin, results["unseen"].margin


def _standardised_margins(results: Results) -> np.ndarray:
    """Return the forget set's margins as z-scores among the unseen ones. Raw margins mostly show overall confidence."""
    forget, unseen = _margins(results)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (forget - unseen.mean()) / unseen.std()


def _loss_threshold(results: Results) -> float:
    """Return the mean loss on retained samples, as a margin. The loss attack calls samples above it members."""
    retain = results["retain"]
    loss = float(retain.loss.mean())
    if np.array_equal(retain.margin, -retain.loss):
        return -loss
    return -loss - float(np.log(-np.expm1(-max(loss, 1e-12))))  # the logit of the probability exp(-loss)


def _performance(results: Results) -> dict[str, float]:
    values = {f"{name}_loss": float(outputs.loss.mean()) for name, outputs in results.items()}
    for name, outputs in results.items():
        if outputs.correct is not None:
            values[f"{name}_accuracy"] = float(outputs.correct.mean())
    return values
