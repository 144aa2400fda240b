"""The one object through which requests, checks, audits and ForgettingMetrics read a model."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from typing import cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation import steps
from lightning_amnesia.evaluation.batches import (
    Predict,
    Prediction,
    Scores,
    by_sample,
    default_predict,
    guess_kind,
    readings_of,
    scores_of,
)
from lightning_amnesia.evaluation.predictions import Measurement, Predictions, margins_of
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.evaluation.steps import Loss
from lightning_amnesia.evaluation.terms import Kind, LossReader, Term, parts_of_loss, weights_in
from lightning_amnesia.internals.attributes import keeping_values
from lightning_amnesia.internals.frameworks import is_lightning_module, isolate_rng, overrides
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch, copy_tensors, map_tensors
from lightning_amnesia.samples.rebatching import Held, size_of
from lightning_amnesia.weights import borrowing, parameters_of

Gradients = dict[str, Tensor]  # by parameter name
_SAME_LOSS = 0.25  # the share by which a loss from `forward` may differ from the step's


class Source(Enum):
    """Where a module's margins come from. The first batch decides."""

    LOSS_FUNCTIONS = auto()  # torch's own, as `training_step` calls them
    FORWARD = auto()  # `predict`, or `forward` and the labels
    REDUCTIONS = auto()  # each sample's part of a hand-written loss
    BATCH = auto()  # the whole batch has one margin, minus its loss


class Scorer:
    """Runs a model on batches as its loader gives them, with the run's hooks and precision, and leaves no trace.

    Every pass has dropout off and the same random numbers, so that two passes differ only by the weights.
    """

    def __init__(self, model: nn.Module, setup: Setup, self_updated: Iterable[Tensor] = ()) -> None:
        """`self_updated` are the parameters that a step may change by itself."""
        self.model, self.setup, self._self_updated = model, setup, list(self_updated)
        self.module = cast(LightningModule, model)
        self.source: Source | None = None
        self.cleanup = ExitStack()  # for an audit, which does not know the parameters that a step changes
        self._predict: Predict = default_predict
        self._kind: Kind | None = None  # of the outputs of `forward`
        self._weights: dict[int, float] = {}  # of the reductions
        self._train_mode = False  # the module gives its loss in no other
        self._starts_validation: bool | None = None  # whether `validation_step` needs the hooks before it
        scaler = getattr(setup.trainer.precision_plugin, "scaler", None) if setup.trainer else None
        self._loss_scale = float(scaler.get_scale()) if scaler else 1.0  # small float16 gradients vanish without it

    def measure(self, held: Held) -> Measurement:
        """Return the step's loss, and the predictions for the samples that count."""
        with self._pass():
            losses, terms = self._read(held)
        return Measurement(steps.total_of(losses), Predictions.joined(map(Predictions.of, terms)) if terms else None)

    def margins(self, held: Held) -> Tensor:
        """Return the margins of the samples that count, on the host."""
        with self._pass():
            return _margins(self._read(held)[1]).detach().cpu()

    def add_margin_gradients(self, held: Held, slopes: Callable[[Tensor], Tensor], total: Gradients) -> Tensor:
        """Add each margin's gradient, times its slope, to `total`. `slopes` gets the margins that this returns."""
        found = torch.zeros(0)

        def objective() -> list[Loss]:
            nonlocal found
            margins = _margins(self._read(held)[1])
            found = margins.detach().cpu()
            return [Loss((margins * slopes(found).to(margins)).sum())]

        self._add_gradients(objective, total)
        return found

    def loss_gradients(self, held: Held) -> Gradients:
        """Return the gradient of the step's loss. In a batch that was filled up, that of its own samples' mean loss."""

        def objective() -> list[Loss]:
            if held.own is None:
                return steps.training_losses(self.module, self.setup.transferred(self.model, held.batch))
            return [Loss(torch.cat([term.losses() for term in self._read(held)[1]]).mean())]

        total: Gradients = {}
        self._add_gradients(objective, total)
        return total

    def loss(self, batch: Batch) -> float:
        """Return the loss of `training_step`, or NaN if it gives none."""
        with self._pass():
            return steps.total_of(steps.training_losses(self.module, self.setup.transferred(self.model, batch)))

    def watch(self, batch: Batch, mode: TorchFunctionMode, seed: int = 0) -> None:
        """Run `training_step` under a mode that notes torch's calls, with random numbers from `seed`."""
        with self._pass(seed):
            moved = self.setup.transferred(self.model, batch)
            with mode:
                steps.training_losses(self.module, moved)

    def validation_loss(self, batch: Batch) -> float | None:
        """Return the loss of `validation_step`: NaN if it gives none, and None if the module has no such step.

        If its first call fails, it may need what the hooks before it set up. So from then on they run too.
        """
        if not overrides(self.model, "validation_step"):
            return None
        if self._starts_validation is None:
            try:
                self._starts_validation = False
                return self._validation_step(batch)
            except Exception:  # a fault of another kind happens again below
                self._starts_validation = True
        if not self._starts_validation:
            return self._validation_step(batch)
        with borrowing(self.model, parameters_of(self.model)):  # a hook may swap the weights for their average
            return self._validation_step(batch)

    def _validation_step(self, batch: Batch) -> float:
        with torch.no_grad(), self._pass(train_mode=False):
            moved = self.setup.transferred(self.model, batch)
            if self._starts_validation:
                steps.start_validation(self.module, moved)
            return steps.validation_loss(self.module, moved)

    def renew_statistics(self, layers: list[nn.Module], batches: Iterable[Batch]) -> None:
        """Replace these BatchNorm layers' running statistics with their means over the batches."""
        momenta = [layer.momentum for layer in layers]
        try:
            for count, batch in enumerate(batches, 1):
                with self._pass():
                    for layer in layers:
                        vars(layer).update(training=True, momentum=1 / count)
                    steps.training_losses(self.module, self.setup.transferred(self.model, batch))
                    renewed = [(each, each.clone()) for layer in layers for each in layer.buffers() if each.ndim]
                for buffer, values in renewed:  # the pass has put the old ones back
                    buffer.copy_(values)
        finally:
            for layer, momentum in zip(layers, momenta, strict=True):
                vars(layer)["momentum"] = momentum

    def scores(self, batch: Batch, predict: Predict | None = None) -> Scores:
        """Return one score for each sample, as audits need."""
        if self.source is None:
            self._choose_for_samples(batch, predict)
        with self._pass():
            moved = self.setup.transferred(self.model, batch)
            if self.source is Source.FORWARD:
                with torch.no_grad():
                    terms = [self._forward_term(moved)]
            else:
                terms = _by_sample(self._step(copy_tensors(moved))[1], moved)
        if not terms:
            raise AmnesiaError("The loss of `training_step` does not give each sample a score. Pass `predict`.")
        return scores_of(terms, moved)

    def choose_source(self, batch: Batch) -> None:
        """Find out from a whole batch how the module's `training_step` gives margins. Raises if it gives no loss."""
        try:
            self._choose_from_step(batch)
        except Exception as in_eval_mode:
            self._train_mode = True
            try:
                self._choose_from_step(batch)
            except Exception:
                self._train_mode = False
                raise in_eval_mode from None

    def _choose_from_step(self, batch: Batch) -> None:
        with self._pass():
            moved = self.setup.transferred(self.model, batch)
            with LossReader(with_reductions=True) as reader:
                losses = steps.training_losses(self.module, copy_tensors(moved))
            if not losses:
                raise AmnesiaError("`training_step` gave no loss.")
            if reader.terms:
                self.source = Source.LOSS_FUNCTIONS
            elif self._forward_gives(steps.total_of(losses), moved):
                self.source = Source.FORWARD
            else:
                self._weights = weights_in(losses[0].value, reader.reductions, size_of(moved) or 0)
                self.source = Source.REDUCTIONS if self._weights else Source.BATCH

    def _forward_gives(self, loss: float, moved: Batch) -> bool:
        """Return whether some reading of `forward` has about this loss, and if so, keep the nearest."""
        try:
            with torch.no_grad():
                losses = {term.kind: float(term.losses().mean()) for term in readings_of(self._predicted(moved))}
        except Exception:  # a module needs no `forward`, and its own may take anything
            return False
        nearest = min(losses, key=lambda kind: abs(losses[kind] - loss))
        self._kind = nearest if math.isclose(losses[nearest], loss, rel_tol=_SAME_LOSS) else None
        return self._kind is not None

    def _choose_for_samples(self, batch: Batch, predict: Predict | None) -> None:
        """Take `predict` or `forward` if its reading is plain. Otherwise ask the step, and failing that, guess."""
        self._predict = predict or default_predict
        found: Prediction | None = None
        try:
            with self._pass(), torch.no_grad():
                found = self._predicted(self.setup.transferred(self.model, batch))
                readings = readings_of(found)
        except (AmnesiaError, RuntimeError, ValueError, IndexError):
            if predict or not self._step_scores_samples(batch):
                raise
            return
        is_plain = len(readings) == 1 and (predict is not None or readings[0].kind is Kind.CLASSES)
        if not is_plain and predict is None and self._step_scores_samples(batch):
            return
        self.source = Source.FORWARD
        self._kind = readings[0].kind if len(readings) == 1 else self._kind_by_the_step(batch)
        if self._kind is None:
            self._kind = guess_kind(cast(tuple[Tensor, Tensor], found), is_given=predict is not None)

    def _allow_step(self) -> bool:
        """Return whether an audit may run `training_step`, and if so, guard the frozen parameters against it."""
        if not is_lightning_module(self.model) or not self.module.automatic_optimization:
            return False
        self.cleanup.enter_context(keeping_values(p for p in self.model.parameters() if not p.requires_grad))
        return True

    def _step_scores_samples(self, batch: Batch) -> bool:
        with suppress(Exception):  # an audit's batches need not suit the step
            if self._allow_step():
                self.choose_source(batch)
                self.scores(batch)
                return True
        self.source, self._train_mode = None, False
        return False

    def _kind_by_the_step(self, batch: Batch) -> Kind | None:
        with suppress(Exception):
            if self._allow_step():
                loss = self.loss(batch)
                with self._pass():
                    self._forward_gives(loss, self.setup.transferred(self.model, batch))
                    return self._kind
        return None

    def _predicted(self, moved: Batch) -> Prediction:
        dtype = typical_weight(self.model).dtype
        batch = map_tensors(moved, lambda each: each.to(dtype, copy=True) if each.is_floating_point() else each)
        return self._predict(self.model, batch)

    def _forward_term(self, moved: Batch) -> Term:
        readings = readings_of(self._predicted(moved))
        return next((term for term in readings if term.kind is self._kind), readings[0])

    def _read(self, held: Held) -> tuple[list[Loss], list[Term]]:
        moved = self.setup.transferred(self.model, held.batch)
        if self.source is Source.FORWARD:
            with torch.enable_grad():
                terms = [self._forward_term(moved)]
            losses = [Loss(terms[0].losses().mean())]
        else:
            losses, terms = self._step(moved)
        if self.source is Source.BATCH and losses:
            terms = [Term.of_losses(torch.stack([loss.value.float().sum() for loss in losses]).sum(0, True))]
        elif held.own is not None:
            terms = [term.first_rows(held.own, size_of(held.batch) or len(term)) for term in terms]
        return losses, terms

    def _step(self, moved: Batch) -> tuple[list[Loss], list[Term]]:
        with LossReader(with_reductions=self.source is Source.REDUCTIONS) as reader:
            losses = steps.training_losses(self.module, moved)
        if self.source is Source.REDUCTIONS and losses:
            return losses, [parts_of_loss(reader.reductions, self._weights)]
        return losses, reader.terms if self.source is Source.LOSS_FUNCTIONS else []

    def _add_gradients(self, objective: Callable[[], list[Loss]], total: Gradients) -> None:
        """Under float16, a pass whose gradients overflow is repeated with a smaller loss scale."""
        found = self._scaled_gradients(objective)
        while self._loss_scale > 1 and not all(each.isfinite().all() for each in found.values()):
            self._loss_scale = max(1.0, self._loss_scale / 16)
            found = self._scaled_gradients(objective)
        for name in list(found):
            gradient = found.pop(name).float().div_(self._loss_scale)
            total[name] = total[name].add_(gradient) if name in total else gradient

    def _scaled_gradients(self, objective: Callable[[], list[Loss]]) -> Gradients:
        try:
            with self._pass(), torch.enable_grad():
                losses = [loss for loss in objective() if loss.value.requires_grad]
                with torch.autocast(typical_weight(self.model).device.type, enabled=False):
                    for loss in losses:
                        inputs = loss.parameters and [each for each in loss.parameters if each.requires_grad]
                        scaled = loss.value.float().sum() * self._loss_scale
                        scaled.backward(inputs=inputs, retain_graph=loss is not losses[-1])
            return {name: p.grad.to_dense() for name, p in parameters_of(self.model).items() if p.grad is not None}
        finally:
            self.model.zero_grad()

    @contextmanager
    def _pass(self, seed: int = 0, train_mode: bool | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(isolate_rng(seed))
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))  # a hook may switch it
            if is_lightning_module(self.model):
                stack.enter_context(steps.without_trace(self.module, self._self_updated))
            stack.enter_context(self.setup.running(self.model))
            stack.enter_context(steps.step_modes(self.model, self._train_mode if train_mode is None else train_mode))
            yield


def _margins(terms: list[Term]) -> Tensor:
    return torch.cat([margins_of(term) for term in terms]) if terms else torch.zeros(0)


def _by_sample(terms: list[Term], moved: Batch) -> list[Term]:
    folded = (by_sample(term, moved, size_of(moved)) for term in terms)
    return [term for term in folded if term is not None]
