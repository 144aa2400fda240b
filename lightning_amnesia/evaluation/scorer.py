"""The one object through which requests, checks, audits and ForgettingMetrics read a model."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
    default_predict,
    guess_kind,
    possible_terms,
    scores_of,
    with_row_per_sample,
)
from lightning_amnesia.evaluation.predictions import Measurement, Predictions, margins_of
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.evaluation.steps import Loss
from lightning_amnesia.evaluation.terms import Kind, LossReader, Term, per_sample_losses, reduction_weights
from lightning_amnesia.internals.attributes import keeping_values
from lightning_amnesia.internals.frameworks import is_lightning_module, isolate_rng, overrides
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch, copy_tensors, map_tensors
from lightning_amnesia.samples.rebatching import Held, size_of
from lightning_amnesia.weights import borrowing, parameters_of

Gradients = dict[str, Tensor]  # by parameter name
_LOSS_TOLERANCE = 0.25  # the share by which a loss from `forward` may differ from that of `training_step`


class Source(Enum):
    """Where a module's margins come from. The first batch decides."""

    LOSS_FUNCTIONS = auto()  # the arguments that `training_step` passes to torch's loss functions
    FORWARD = auto()  # `predict`, or `forward` and the labels
    REDUCTIONS = auto()  # each sample's part of a hand-written loss
    BATCH = auto()  # the whole batch has one margin, minus its loss


class Scorer:
    """Runs a model on batches as its loader gives them, with the run's hooks and precision, and leaves no trace.

    Every pass has dropout off and the same random numbers, so that two passes differ only by the weights. A request
    calls `choose_source` first. Audits and ForgettingMetrics call only `scores`, through `sets.scoring`.

    Args:
        self_updated: the parameters that a step may change by itself. They are restored after each pass.
        predict: the user's replacement for `forward`.
    """

    def __init__(
        self, model: nn.Module, setup: Setup, self_updated: Iterable[Tensor] = (), predict: Predict | None = None
    ) -> None:
        self.model = model
        self.module = cast(LightningModule, model)  # only `scores` also takes a plain nn.Module
        self.setup = setup
        self.source: Source | None = None
        self.cleanup = ExitStack()  # restores the frozen parameters, if `scores` had to run `training_step`
        self._self_updated = list(self_updated)
        self._predict = predict
        self._forward_kind: Kind | None = None
        self._reduction_weights: dict[int, float] = {}
        self._needs_train_mode = False  # the module gives no loss in eval mode, as torchvision's detectors
        self._needs_validation_hooks: bool | None = None  # None until `validation_step` has been tried
        scaler = getattr(setup.trainer.precision_plugin, "scaler", None) if setup.trainer else None
        self._loss_scale = float(scaler.get_scale()) if scaler else 1.0  # small float16 gradients vanish without it

    def measure(self, held: Held) -> Measurement:
        """Return the step's loss and the batch's predictions, without those of samples that only fill it up."""
        with self._pass():
            losses, terms = self._losses_and_terms(held)
        predictions = Predictions.joined(map(Predictions.of, terms)) if terms else None
        return Measurement(steps.total_of(losses), predictions)

    def margins(self, held: Held) -> Tensor:
        """Return the batch's margins on the CPU, without those of samples that only fill it up."""
        with self._pass():
            return self._margins(held).detach().cpu()

    def add_margin_gradients(self, held: Held, slopes: Callable[[Tensor], Tensor], total: Gradients) -> Tensor:
        """Add the gradient of `(margins * slopes(margins)).sum()` to `total`, and return the margins.

        The slopes count as constants.
        """
        detached = torch.zeros(0)

        def objective() -> list[Loss]:
            nonlocal detached
            margins = self._margins(held)
            detached = margins.detach().cpu()
            return [Loss((margins * slopes(detached).to(margins)).sum())]

        self._add_gradients(objective, total)
        return detached

    def loss_gradients(self, held: Held) -> Gradients:
        """Return the gradient of the step's loss. For a batch that was filled up, use its own samples' mean loss."""

        def objective() -> list[Loss]:
            if held.own is None:
                return steps.training_losses(self.module, self._transfer(held.batch))
            _, terms = self._losses_and_terms(held)
            return [Loss(torch.cat([term.losses() for term in terms]).mean())]

        total: Gradients = {}
        self._add_gradients(objective, total)
        return total

    def loss(self, batch: Batch) -> float:
        """Return the loss of `training_step`, or NaN if it gives none."""
        with self._pass():
            return steps.total_of(steps.training_losses(self.module, self._transfer(batch)))

    def watch(self, batch: Batch, mode: TorchFunctionMode, seed: int = 0) -> None:
        """Run `training_step` under a mode that notes torch's calls, with random numbers from `seed`."""
        with self._pass(seed):
            moved = self._transfer(batch)
            with mode:
                steps.training_losses(self.module, moved)

    def validation_loss(self, batch: Batch) -> float | None:
        """Return the loss of `validation_step`: NaN if it gives none, and None if the module has no such step.

        If the first call fails, the step may need what hooks such as `on_validation_start` set up. From then on those
        hooks run too.
        """
        if not overrides(self.model, "validation_step"):
            return None
        if self._needs_validation_hooks is None:
            try:
                self._needs_validation_hooks = False
                return self._validation_step(batch)
            except Exception:  # an error that has another cause is raised again below
                self._needs_validation_hooks = True
        if not self._needs_validation_hooks:
            return self._validation_step(batch)
        with borrowing(self.model, parameters_of(self.model)):  # a hook may swap the weights for their average
            return self._validation_step(batch)

    def _validation_step(self, batch: Batch) -> float:
        with torch.no_grad(), self._pass(validating=True):
            moved = self._transfer(batch)
            if self._needs_validation_hooks:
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
                    steps.training_losses(self.module, self._transfer(batch))
                    renewed = [(each, each.clone()) for layer in layers for each in layer.buffers() if each.ndim]
                for buffer, values in renewed:  # the pass has put the old values back
                    buffer.copy_(values)
        finally:
            for layer, momentum in zip(layers, momenta, strict=True):
                vars(layer)["momentum"] = momentum

    def scores(self, batch: Batch) -> Scores:
        """Return one loss and one margin for each sample, also where a sample has many targets."""
        if self.source is None:
            self._choose_source_for_scores(batch)
        with self._pass():
            moved = self._transfer(batch)
            if self.source is Source.FORWARD:
                with torch.no_grad():
                    terms = [self._forward_term(moved)]
            else:
                _, step_terms = self._run_step(copy_tensors(moved))
                folded = (with_row_per_sample(term, moved) for term in step_terms)
                terms = [term for term in folded if term is not None]
        if not terms:
            raise AmnesiaError("The loss of `training_step` does not give each sample a score. Pass `predict`.")
        return scores_of(terms, moved)

    def choose_source(self, batch: Batch) -> None:
        """Set `source` by running `training_step` on a full batch. Raise if it gives no loss in eval or train mode."""
        try:
            self._choose_source_from_step(batch)
        except Exception as error_in_eval_mode:
            self._needs_train_mode = True
            try:
                self._choose_source_from_step(batch)
            except Exception:
                self._needs_train_mode = False
                raise error_in_eval_mode from None

    def _choose_source_from_step(self, batch: Batch) -> None:
        with self._pass():
            moved = self._transfer(batch)
            with LossReader(with_reductions=True) as reader:
                losses = steps.training_losses(self.module, copy_tensors(moved))
            if not losses:
                raise AmnesiaError("`training_step` gave no loss.")
            if reader.terms:
                self.source = Source.LOSS_FUNCTIONS
                return
            self._forward_kind = self._kind_with_loss(steps.total_of(losses), moved)
            if self._forward_kind is not None:
                self.source = Source.FORWARD
                return
            self._reduction_weights = reduction_weights(losses[0].value, reader.reductions, size_of(moved) or 0)
            self.source = Source.REDUCTIONS if self._reduction_weights else Source.BATCH

    def _kind_with_loss(self, loss: float, moved: Batch) -> Kind | None:
        """Return the kind of outputs under which `forward` has about this loss, or None if there is no such kind."""
        try:
            with torch.no_grad():
                losses = {term.kind: float(term.losses().mean()) for term in possible_terms(self._forward(moved))}
        except Exception:  # a module needs no `forward`, and one that expects other arguments may raise anything
            return None
        nearest = min(losses, key=lambda kind: abs(losses[kind] - loss))
        return nearest if math.isclose(losses[nearest], loss, rel_tol=_LOSS_TOLERANCE) else None

    def _choose_source_for_scores(self, batch: Batch) -> None:
        """Set `source` for an audit, whose model and batches need not suit `training_step`.

        The order is: `predict`; a `forward` that gives logits over classes; `training_step`; any other `forward`.
        """
        try:
            with self._pass(), torch.no_grad():
                predicted = self._forward(self._transfer(batch))
                kinds = [term.kind for term in possible_terms(predicted)]
        except (AmnesiaError, RuntimeError, ValueError, IndexError):
            if self._predict is None and self._try_step_as_source(batch):
                return
            raise
        if self._predict is None and kinds != [Kind.CLASSES] and self._try_step_as_source(batch):
            return
        self.source = Source.FORWARD
        if len(kinds) == 1:
            self._forward_kind = kinds[0]
        else:
            outputs, targets = predicted
            self._forward_kind = self._kind_from_step(batch) or guess_kind(outputs, targets, self._predict is not None)

    def _try_step_as_source(self, batch: Batch) -> bool:
        """Take the source from `training_step` if that gives each sample a score, and return whether it does."""
        if not self._prepare_for_step():
            return False
        try:
            self.choose_source(batch)
            self.scores(batch)
        except Exception:  # the user's step may raise anything on an audit's batches; the caller turns to `forward`
            self.source = None
            self._needs_train_mode = False
            return False
        return True

    def _kind_from_step(self, batch: Batch) -> Kind | None:
        """Return the kind of outputs under which `forward` has the loss of `training_step`, if that step runs."""
        if not self._prepare_for_step():
            return None
        try:
            loss = self.loss(batch)
        except Exception:  # as above; the caller guesses the kind from the values
            return None
        with self._pass():
            return self._kind_with_loss(loss, self._transfer(batch))

    def _prepare_for_step(self) -> bool:
        """Return whether an audit may run `training_step`, and if so, save the frozen parameters until `cleanup`.

        An audit has no store to tell it which parameters the step changes by itself.
        """
        if not is_lightning_module(self.model) or not self.module.automatic_optimization:
            return False
        self.cleanup.enter_context(keeping_values(p for p in self.model.parameters() if not p.requires_grad))
        return True

    def _transfer(self, batch: Batch) -> Batch:
        return self.setup.transferred(self.model, batch)

    def _forward(self, moved: Batch) -> Prediction:
        dtype = typical_weight(self.model).dtype
        batch = map_tensors(moved, lambda each: each.to(dtype, copy=True) if each.is_floating_point() else each)
        predict = self._predict or default_predict
        return predict(self.model, batch)

    def _forward_term(self, moved: Batch) -> Term:
        terms = possible_terms(self._forward(moved))
        return next((term for term in terms if term.kind is self._forward_kind), terms[0])

    def _margins(self, held: Held) -> Tensor:
        _, terms = self._losses_and_terms(held)
        return torch.cat([margins_of(term) for term in terms]) if terms else torch.zeros(0)

    def _losses_and_terms(self, held: Held) -> tuple[list[Loss], list[Term]]:
        """Return the whole batch's losses, and terms without the rows of samples that only fill it up."""
        moved = self._transfer(held.batch)
        if self.source is Source.FORWARD:
            with torch.enable_grad():
                terms = [self._forward_term(moved)]
            losses = [Loss(terms[0].losses().mean())]
        else:
            losses, terms = self._run_step(moved)
        if self.source is Source.BATCH and losses:
            total = torch.stack([loss.value.float().sum() for loss in losses]).sum(0, keepdim=True)
            terms = [Term.of_losses(total)]
        elif held.own is not None:
            terms = [term.first_rows(held.own, size_of(held.batch) or len(term)) for term in terms]
        return losses, terms

    def _run_step(self, moved: Batch) -> tuple[list[Loss], list[Term]]:
        """Run `training_step`, and return its losses and the terms that `source` reads from it."""
        with LossReader(with_reductions=self.source is Source.REDUCTIONS) as reader:
            losses = steps.training_losses(self.module, moved)
        if self.source is Source.LOSS_FUNCTIONS:
            return losses, reader.terms
        if self.source is Source.REDUCTIONS and losses:
            return losses, [per_sample_losses(reader.reductions, self._reduction_weights)]
        return losses, []

    def _add_gradients(self, objective: Callable[[], list[Loss]], total: Gradients) -> None:
        """Add the objective's gradients to `total`. If float16 gradients overflow, retry with a smaller loss scale."""
        scaled = self._scaled_gradients(objective)
        while self._loss_scale > 1 and not all(each.isfinite().all() for each in scaled.values()):
            self._loss_scale = max(1.0, self._loss_scale / 16)
            scaled = self._scaled_gradients(objective)
        for name in list(scaled):
            gradient = scaled.pop(name).float().div_(self._loss_scale)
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
    def _pass(self, seed: int = 0, validating: bool = False) -> Iterator[None]:
        """Set the random numbers, precision and modes for one call of the model, and undo its side effects."""
        with ExitStack() as stack:
            stack.enter_context(isolate_rng(seed))
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))  # a hook may switch it
            if is_lightning_module(self.model):
                stack.enter_context(steps.without_trace(self.module, self._self_updated))
            stack.enter_context(self.setup.running(self.model))
            stack.enter_context(steps.step_modes(self.model, train_mode=self._needs_train_mode and not validating))
            yield
