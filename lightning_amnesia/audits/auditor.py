"""`audit()`: check the arguments, score the three sets with every model, and return the report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace

import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_amnesia.audits.case import Case
from lightning_amnesia.audits.fitting import fine_tuned_copy
from lightning_amnesia.audits.inversion import Inversion
from lightning_amnesia.audits.observation import check_batches, check_model, device_for, hold, observe_sets
from lightning_amnesia.audits.report import AuditReport
from lightning_amnesia.audits.shadows import ShadowModels
from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.evaluation.sets import comparable_sets
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals.frameworks import NAMESPACES, isolate_rng
from lightning_amnesia.samples.batches import Batch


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
        trainer_kwargs: arguments for the comeback's Trainer.
        inversions: results of `invert()` to show, by caption. They do not affect the verdict.
        tolerance: "consistent" needs each AUC's interval within this of 0.5.
        confidence: the intervals' level. A model that never saw the samples is accused at most 1 − confidence of
            the time.
        seed: the seed for the comeback's training.
        device: where the models are scored; by default where `model` was last trained, or else where each one is.
        datamodule: the run's DataModule, for its transfer hooks. This and the next two default to those of the
            models' last Trainer.
        precision: the run's precision, such as "bf16-mixed".
        batch_size: the run's batch size, for scores that depend on the batch, as with in-batch negatives.
    """
    models = _models_by_name(model, original, reference)
    inversions = _inversions_by_caption(inversions)
    _check_options(tolerance, confidence, comeback, shadows)
    _check_setup(datamodule, batch_size)
    check_batches("retain", retain)
    if comeback and isinstance(retain, Iterator):
        raise AmnesiaError("`retain` can be read only once, and the comeback test needs more. Pass a DataLoader.")
    device = device_for(model, device)
    setup = Setup.of(*models.values(), datamodule=datamodule, precision=precision, batch_size=batch_size, device=device)
    if predict is None and shadows is not None:
        predict = shadows.predict

    sets = {"forget": hold("forget", forget), "retain": retain, "unseen": hold("unseen", unseen)}
    # A DataLoader can be rebatched to any size, which held batches with their own padding cannot.
    loaders = {name: each for name, each in (("forget", forget), ("unseen", unseen)) if isinstance(each, DataLoader)}
    rebatched, comparable = comparable_sets(sets | loaders, model, predict, setup)
    sets |= {name: batches for name, batches in rebatched.items() if batches is not loaders.get(name)}
    samples, results = observe_sets(sets, models, predict, setup, softmax=shadows is not None, progress=progress)
    if comeback:
        options = {"enable_progress_bar": progress, **(trainer_kwargs or {})}
        with isolate_rng(seed, retain), torch.enable_grad():
            copy = fine_tuned_copy(model, retain, comeback, options, setup)
        _, after_comeback = observe_sets(sets, {"after comeback": copy}, predict, setup, progress=progress)
        results |= after_comeback

    case = Case(samples, results, alpha=1 - confidence, comparable=comparable)
    if shadows is not None:
        case.add_shadow_attacks(shadows, [*sets["forget"], *sets["unseen"]])
    given = {"reference": bool(case.references), "original": original is not None, "shadows": shadows is not None}
    unused = [name for name, is_given in given.items() if not is_given]
    report = case.report(model, title, tolerance=tolerance, unused=unused)
    notes = [*_about_dropped_samples(forget, report.sizes["forget"]), *report.notes]
    return replace(report, notes=notes, inversions=inversions, confidence=confidence)


def _models_by_name(
    model: nn.Module, original: nn.Module | None, reference: nn.Module | Sequence[nn.Module] | None
) -> dict[str, nn.Module]:
    models = {"model": model}
    if original is not None:
        models["original"] = original
    if isinstance(reference, Sequence) and not isinstance(reference, str):
        models |= {f"reference {number}": each for number, each in enumerate(reference, 1)}
    elif reference is not None:
        models["reference 1"] = reference
    for name, each in models.items():
        check_model(name, each)
    return models


def _inversions_by_caption(inversions: Inversion | Mapping[str, Inversion] | None) -> dict[str, Inversion]:
    if isinstance(inversions, Inversion):
        return {"model": inversions}
    inversions = inversions or {}
    if not isinstance(inversions, Mapping) or not all(isinstance(each, Inversion) for each in inversions.values()):
        raise AmnesiaError(
            "`inversions` holds something that is not an Inversion. Pass a result of invert(), or a dict of them by "
            "caption."
        )
    return dict(inversions)


def _check_options(tolerance: float, confidence: float, comeback: object, shadows: object) -> None:
    if not 0 < tolerance < 0.5:
        raise AmnesiaError(f"`tolerance` is {tolerance}. Pass a distance from an AUC of 0.5, between 0 and 0.5.")
    if not 0.5 <= confidence < 1:
        raise AmnesiaError(f"`confidence` is {confidence}. Pass a share from 0.5 up to 1, such as 0.95.")
    if not isinstance(comeback, int) or comeback < 0:
        raise AmnesiaError(f"`comeback` is {comeback!r}. Pass a whole number of epochs, or 0 for no comeback test.")
    if shadows is not None and not isinstance(shadows, ShadowModels):
        raise AmnesiaError(f"`shadows` is a {type(shadows).__name__}. Pass a ShadowModels.")


def _check_setup(datamodule: object, batch_size: object) -> None:
    if datamodule is not None and not isinstance(datamodule, tuple(space.LightningDataModule for space in NAMESPACES)):
        raise AmnesiaError(f"`datamodule` is a {type(datamodule).__name__}. Pass the run's LightningDataModule.")
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise AmnesiaError(f"`batch_size` is {batch_size!r}. Pass the number of samples in the run's batches.")


def _about_dropped_samples(forget: Iterable[Batch], scored: int) -> Iterator[str]:
    dataset = getattr(forget, "dataset", None)
    if isinstance(dataset, Sized) and getattr(forget, "drop_last", False) and scored < len(dataset):
        yield f"`forget` has drop_last=True: only {scored} of its dataset's {len(dataset)} samples were audited."
