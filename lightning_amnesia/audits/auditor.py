"""`audit()`: score the samples, run the attacks, and hand the evidence to the verdict."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_amnesia.audits import references, validity
from lightning_amnesia.audits.fitting import fine_tuned_copy
from lightning_amnesia.audits.inversion import Inversion
from lightning_amnesia.audits.membership import rate_attack
from lightning_amnesia.audits.observation import (
    Outputs,
    Samples,
    check_batches,
    check_model,
    device_for,
    hold,
    observe,
)
from lightning_amnesia.audits.report import AuditReport
from lightning_amnesia.audits.shadows import OFFLINE_THRESHOLD, ShadowModels
from lightning_amnesia.audits.shift import class_weights, compare
from lightning_amnesia.audits.verdict import Evidence, Verdict, decide
from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.evaluation.intervals import Estimate, auc, proportion
from lightning_amnesia.evaluation.sets import batched_alike
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals.frameworks import NAMESPACES, isolate_rng
from lightning_amnesia.samples.batches import Batch
from lightning_amnesia.text import now
from lightning_amnesia.weights import parameters_of, weights_hash

Results = dict[str, Outputs]  # of one model, by the name of the set
CLASS_SLACK = 0.05  # the accuracy on a removed class, above the references', that is put down to chance
_UNEVEN = (
    "A sample's score depends on its batch, and the sets' batches differ in size and cannot be made anew. Pass plain "
    "DataLoaders, or batches that all have one size."
)


def audit(
    model: nn.Module,
    *,
    forget: Iterable[Batch],
    retain: Iterable[Batch],
    unseen: Iterable[Batch],
    reference: nn.Module | Sequence[nn.Module] | None = None,
    original: nn.Module | None = None,
    predict: Predict | None = None,
    shadows: ShadowModels | None = None,
    comeback: int = 0,
    trainer_kwargs: Mapping[str, object] | None = None,
    inversions: Inversion | Mapping[str, Inversion] | None = None,
    tolerance: float = 0.1,
    confidence: float = 0.95,
    title: str = "Unlearning audit",
    seed: int = 0,
    progress: bool = True,
    device: str | torch.device | None = None,
    datamodule: LightningDataModule | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
) -> AuditReport:
    """Test whether `model` still knows the forget set. No model and no random generator is changed.

    Args:
        forget: batches of the samples that should be forgotten. They are held in memory.
        retain: batches of training samples that the model should keep.
        unseen: batches of samples like the forget set that no model trained on. They are held in memory.
        reference: a model, or several, retrained without the forget set. Two or more give the distance.
        original: the model before unlearning. It shows what the attacks can see and any harm, and gives the residual.
        predict: `predict(model, batch)` where neither `forward` nor `training_step` gives each sample a score.
        shadows: adds LiRA, and for classifiers the paper's shadow-model attack.
        comeback: epochs for which a copy is fine-tuned on `retain` before it is attacked again.
        trainer_kwargs: for the comeback's Trainer.
        inversions: results of `invert()` to show, by caption. They do not affect the verdict.
        tolerance: "consistent" needs each AUC's interval within this of 0.5.
        confidence: of all intervals. A model that never saw the samples is accused at most 1 − confidence of the time.
        seed: of the comeback's training.
        device: where the models are scored; by default where `model` was last trained, or else where each one is.
        datamodule: the run's, for its transfer hooks. This and the next two default to the models' last Trainer's.
        precision: the run's, such as "bf16-mixed".
        batch_size: the run's, for scores that depend on the batch, as with in-batch negatives.
    """
    if isinstance(reference, Sequence) and not isinstance(reference, str):
        retrained = list(reference)
    else:
        retrained = [] if reference is None else [reference]
    models = {"model": model} if original is None else {"model": model, "original": original}
    models |= {f"reference {number}": other for number, other in enumerate(retrained, 1)}
    inversions = {"model": inversions} if isinstance(inversions, Inversion) else inversions or {}
    _check(models, retain, shadows, comeback, inversions, tolerance, confidence)
    _check_setup(datamodule, batch_size)
    check_batches("retain", retain)
    alpha, device = 1 - confidence, device_for(model, device)
    setup = Setup.of(*models.values(), datamodule=datamodule, precision=precision, batch_size=batch_size, device=device)
    predict = predict or (shadows.predict if shadows else None)

    sets = {"forget": hold("forget", forget), "retain": retain, "unseen": hold("unseen", unseen)}
    # A DataLoader can make batches of any size, which held ones with their own padding cannot.
    loaders = {name: each for name, each in (("forget", forget), ("unseen", unseen)) if isinstance(each, DataLoader)}
    anew, comparable = batched_alike(sets | loaders, model, predict, setup)
    sets |= {name: batches for name, batches in anew.items() if batches is not loaders.get(name)}
    samples, results = score(sets, models, predict, shadows is not None, progress, setup)
    if comeback:
        options = {"enable_progress_bar": progress, **(trainer_kwargs or {})}
        with isolate_rng(seed, retain), torch.enable_grad():
            copy = fine_tuned_copy(model, retain, comeback, options, setup)
        results |= score(sets, {"after comeback": copy}, predict, False, progress, setup)[1]
    case = Case(samples, results, alpha, comparable)
    trials, notes = list(case.margin_trials()), list(_notes(case, forget))
    if shadows is not None:
        trials += case.shadow_trials(shadows, [*sets["forget"], *sets["unseen"]], notes)
    given = {"reference": retrained, "original": original is not None, "shadows": shadows is not None}
    report = conclude(case, trials, model, [name for name, value in given.items() if not value], tolerance)
    return replace(report, title=title, notes=notes, inversions=dict(inversions), confidence=confidence)


def conclude(
    case: "Case",
    trials: list[tuple[Evidence, float]],
    model: nn.Module,
    unused: list[str],
    tolerance: float = 0.1,
    failures: Sequence[str] = (),
) -> AuditReport:
    """A report without title or notes. `unused` is as for `decide`, and any of `failures` rules out "consistent"."""
    samples, results, alpha = case.samples, case.results, case.alpha
    margin = results["model"]["forget"].margin
    residual, distance = case.against_references(lambda found: found["forget"].margin)
    standardised = case.against_references(lambda found: references.standardised(*Case.margins(found)))
    others = [found for name, found in results.items() if name not in ("model", "after comeback")]
    caveats = [
        *failures,
        *validity.about_samples(samples),
        *validity.about_model(results["model"], others, samples["retain"].labels),
    ]
    if "original" in results:
        caveats += validity.about_harm(results["model"], results["original"], case.references)
    if case.references:
        theirs = np.stack([found["forget"].margin for found in case.references])
        if any(np.array_equal(margin, row) for row in theirs):
            caveats.append("A reference gives the model's own outputs. Retrain it from a seed of its own.")
        if case.shift.unlike or case.shift.removed_classes:
            caveats += validity.about_level(margin, theirs, tolerance, alpha)
        caveats += validity.about_residual(residual)

    verdict, reasons = decide(
        [evidence for evidence, _ in trials],
        case.shift,
        caveats=caveats,
        remembered=list(case.class_alarms()),
        tolerance=tolerance,
        alpha=alpha,
        unused=unused,
    )
    if not case.comparable:
        verdict, reasons = Verdict.CANNOT_TELL, [_UNEVEN, *caveats]
    return AuditReport(
        title="",
        verdict=verdict,
        reasons=reasons,
        notes=[],
        attacks={e.name: rate_attack(e.name, e.forget, e.unseen, threshold, alpha) for e, threshold in trials},
        controls={e.name: e.control for e, _ in trials if e.control is not None},
        residual=residual,
        distance=distance,
        standardised_residual=standardised[0],
        standardised_distance=standardised[1],
        sizes={name: len(outputs.loss) for name, outputs in results["model"].items()},
        performance={name: _performance(found) for name, found in results.items()},
        inversions={},
        tolerance=tolerance,
        confidence=1 - alpha,
        weights_hash=weights_hash(parameters_of(model)),
        time=now(),
    )


@dataclass
class Case:
    """Everything that was measured. A trial is an attack's evidence, with the score above which it says "member"."""

    samples: dict[str, Samples]
    results: dict[str, Results]
    alpha: float
    comparable: bool = True  # whether the sets' scores are

    def __post_init__(self) -> None:
        self.references = [found for name, found in self.results.items() if name.startswith("reference")]
        self.centre = None
        if self.references:
            forget, unseen = (np.mean([r[name].margin for r in self.references], 0) for name in ("forget", "unseen"))
            self.centre = forget, unseen
        self.shift = compare(self.samples["forget"], self.samples["retain"], self.samples["unseen"], self.centre)

    def margin_trials(self) -> Iterator[tuple[Evidence, float]]:
        """The attacks that need nothing but margins."""
        model, original = self.results["model"], self.results.get("original")
        if original is None:
            control = self._retain_control(model["retain"].margin, model["unseen"].margin)
        else:
            control = self._control(*self.margins(original))
        yield Evidence("loss", *self.margins(model), control), _loss_threshold(model)
        if self.references:
            control = None if original is None else self._control(*self._calibrated(original))
            yield Evidence("reference", *self._calibrated(model), control, calibrated=True), 0.0
        if (after := self.results.get("after comeback")) is not None:
            if self.references:
                yield Evidence("comeback", *self._calibrated(after), calibrated=True, alarm_only=True), 0.0
            else:
                yield Evidence("comeback", *self.margins(after), alarm_only=True), _loss_threshold(after)

    def shadow_trials(
        self, shadows: ShadowModels, batches: list[Batch], notes: list[str]
    ) -> list[tuple[Evidence, float]]:
        model, original = self.results["model"], self.results.get("original")
        forget, retain, unseen = (self.samples[name] for name in ("forget", "retain", "unseen"))
        keys, size = shadows.prepare(batches, [forget, unseen]), len(model["forget"].margin)
        inside = shadows.holds(keys)
        online = bool(inside.all())
        if not online:
            notes.append(
                f"LiRA ran in its weaker, offline form: the shadows' pool holds {inside[:size].mean():.0%} of `forget` "
                f"and {inside[size:].mean():.0%} of `unseen`."
            )

        def ratios(found: Results) -> list[np.ndarray]:
            return np.split(shadows.lira_scores(keys, np.concatenate(self.margins(found)), online), [size])

        control = None
        if original is not None:
            control = self._control(*ratios(original))
        elif retain.keys is not None and (pooled := shadows.holds(retain.keys)).any():
            margins = np.concatenate([model["retain"].margin[pooled], model["unseen"].margin])
            scores = shadows.lira_scores(np.concatenate([retain.keys[pooled], keys[size:]]), margins, online)
            control = self._retain_control(scores[: pooled.sum()], scores[pooled.sum() :], pooled)
        ours, theirs = ratios(model)
        trials = [(Evidence("lira", ours, theirs, control), 0.0 if online else OFFLINE_THRESHOLD)]
        if forget.labels is not None:
            ours, theirs = (
                shadows.shadow_scores(forget, model["forget"]),
                shadows.shadow_scores(unseen, model["unseen"]),
            )
            trials.append((Evidence("shadow", ours, theirs, monotone=False), 0.0))
        return trials

    def against_references(self, margins: Callable[[Results], np.ndarray]) -> tuple[Estimate | None, Estimate | None]:
        """The residual, if there are references and an original, and the distance, if there are several references."""
        if not self.references:
            return None, None
        ours, theirs = margins(self.results["model"]), np.stack([margins(found) for found in self.references])
        original = self.results.get("original")
        return (
            None if original is None else references.residual(ours, margins(original), theirs, self.alpha),
            references.distance(ours, theirs, self.alpha) if len(theirs) > 1 else None,
        )

    def class_alarms(self) -> Iterator[str]:
        """A class can be remembered although no one sample of it stands out."""
        labels, removed = self.samples["forget"].labels, self.shift.removed_classes
        if labels is None or not removed:
            return
        rows = np.isin(labels, removed)
        hits = {
            n: int(r["forget"].correct[rows].sum()) for n, r in self.results.items() if r["forget"].correct is not None
        }
        expected = max((count for name, count in hits.items() if name.startswith("reference")), default=0) / rows.sum()
        for name in ("model", "after comeback"):
            if name in hits and proportion(hits[name], int(rows.sum()), self.alpha).low > expected + CLASS_SLACK:
                yield (
                    f"{name}: classes {list(removed)} are absent from `retain`, yet {hits[name] / rows.sum():.0%} of "
                    "their forget samples are still classified correctly."
                )

    @staticmethod
    def margins(found: Results) -> tuple[np.ndarray, np.ndarray]:
        return found["forget"].margin, found["unseen"].margin

    def _calibrated(self, found: Results) -> tuple[np.ndarray, np.ndarray]:
        assert self.centre is not None
        with np.errstate(invalid="ignore"):
            return found["forget"].margin - self.centre[0], found["unseen"].margin - self.centre[1]

    def _control(self, forget: np.ndarray, unseen: np.ndarray) -> Estimate:
        return auc(forget, unseen, self.alpha, None, self.shift.unseen_weights)

    def _retain_control(
        self, retain: np.ndarray, unseen: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> Estimate | None:
        """Retained samples against unseen ones, both with the forget set's mix of classes."""
        forget_labels, retain_labels, unseen_labels = (self.samples[n].labels for n in ("forget", "retain", "unseen"))
        if forget_labels is None or retain_labels is None or unseen_labels is None:
            return auc(retain, unseen, self.alpha)
        mix = retain_labels[rows] if self.shift.unseen_weights is None else forget_labels
        mix = mix[np.isin(mix, retain_labels[rows]) & np.isin(mix, unseen_labels)]
        if not len(mix):
            return None
        return auc(
            retain, unseen, self.alpha, class_weights(retain_labels[rows], mix), class_weights(unseen_labels, mix)
        )


def _check(
    models: Mapping[str, object],
    retain: object,
    shadows: object,
    comeback: object,
    inversions: object,
    tolerance: float,
    confidence: float,
) -> None:
    for name, model in models.items():
        check_model(name, model)
    if not 0 < tolerance < 0.5:
        raise AmnesiaError(f"`tolerance` is {tolerance}. Pass a distance from an AUC of 0.5, between 0 and 0.5.")
    if not 0.5 <= confidence < 1:
        raise AmnesiaError(f"`confidence` is {confidence}. Pass a share from 0.5 up to 1, such as 0.95.")
    if not isinstance(comeback, int) or comeback < 0:
        raise AmnesiaError(f"`comeback` is {comeback!r}. Pass a whole number of epochs, or 0 for no comeback test.")
    if comeback and isinstance(retain, Iterator):
        raise AmnesiaError("`retain` can be read only once, and the comeback test needs more. Pass a DataLoader.")
    if shadows is not None and not isinstance(shadows, ShadowModels):
        raise AmnesiaError(f"`shadows` is a {type(shadows).__name__}. Pass a ShadowModels.")
    if not isinstance(inversions, Mapping) or not all(isinstance(one, Inversion) for one in inversions.values()):
        raise AmnesiaError(
            "`inversions` holds something else. Pass a result of invert(), or a dict of them by caption."
        )


def _check_setup(datamodule: object, batch_size: object) -> None:
    if datamodule is not None and not isinstance(datamodule, tuple(space.LightningDataModule for space in NAMESPACES)):
        raise AmnesiaError(f"`datamodule` is a {type(datamodule).__name__}. Pass the run's LightningDataModule.")
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise AmnesiaError(f"`batch_size` is {batch_size!r}. Pass the number of samples in the run's batches.")


def score(
    sets: Mapping[str, Iterable[Batch]],
    models: Mapping[str, nn.Module],
    predict: Predict | None,
    softmax: bool,
    progress: bool,
    setup: Setup,
) -> tuple[dict[str, Samples], dict[str, Results]]:
    samples: dict[str, Samples] = {}
    results: dict[str, Results] = {name: {} for name in models}
    for name, batches in sets.items():
        wanted = softmax and name != "retain"
        samples[name], outputs = observe(
            name, batches, [*models.values()], predict, softmax=wanted, progress=progress, setup=setup
        )
        for owner, found in zip(models, outputs, strict=True):
            results[owner][name] = found if owner == "model" else replace(found, softmax=None)
    return samples, results


def _loss_threshold(found: Results) -> float:
    """The loss attack says "member" below the mean loss on retained samples. This is that loss as a margin."""
    retain = found["retain"]
    loss = float(retain.loss.mean())
    if np.array_equal(retain.margin, -retain.loss):
        return -loss
    return -loss - float(np.log(-np.expm1(-max(loss, 1e-12))))


def _performance(found: Results) -> dict[str, float]:
    values = {f"{name}_loss": float(outputs.loss.mean()) for name, outputs in found.items()}
    return values | {f"{name}_accuracy": float(o.correct.mean()) for name, o in found.items() if o.correct is not None}


def _notes(case: Case, forget: Iterable[Batch]) -> Iterator[str]:
    dataset, scored = getattr(forget, "dataset", None), len(case.results["model"]["forget"].loss)
    if isinstance(dataset, Sized) and getattr(forget, "drop_last", False) and scored < len(dataset):
        yield f"`forget` has drop_last=True: only {scored} of its dataset's {len(dataset)} samples were audited."
    if case.shift.unseen_weights is not None:
        yield "The sets have different mixes of classes. The verdict weights `unseen` to match; the table does not."
    if not case.references:
        yield "Without `reference`, the verdict assumes that forget and unseen samples come from one distribution."
    elif case.shift.unlike:
        yield "The forget set is unlike the unseen samples, so the verdict rests on the references."
