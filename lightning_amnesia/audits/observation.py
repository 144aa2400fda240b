"""Reading a set of samples once, and scoring it with several models."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import Predict
from lightning_amnesia.evaluation.sets import scoring
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.evaluation.terms import Kind
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.trainers import attached_trainer
from lightning_amnesia.samples.batches import Batch, copy_tensors, leaves
from lightning_amnesia.samples.rebatching import Held

SKETCH_SIZE = 256
_Columns = tuple[Tensor | None, ...]  # one batch's part of each field of Samples or Outputs


@dataclass(frozen=True)
class Samples:
    """What is known of the samples whatever the model. Each field is None where the batches do not give it."""

    keys: np.ndarray | None  # a hash of each sample's content
    labels: np.ndarray | None  # one class per sample
    sketches: np.ndarray | None  # the inputs, averaged down to a short vector
    values: np.ndarray | None  # the mean of each sample's floating-point targets


@dataclass(frozen=True)
class Outputs:
    """One model's results, a row per sample."""

    loss: np.ndarray
    margin: np.ndarray
    correct: np.ndarray | None
    softmax: np.ndarray | None


def check_batches(name: str, batches: object) -> None:
    if isinstance(batches, (Dataset, Tensor, Mapping, str)) or not isinstance(batches, Iterable):
        raise AmnesiaError(f"`{name}` is a {type(batches).__name__}. Pass a DataLoader or a list of batches.")


def check_model(name: str, model: object) -> None:
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise AmnesiaError(f"`{name}` is a {type(model).__name__}. Pass a loaded torch module that has parameters.")


def device_for(model: nn.Module, given: str | torch.device | None) -> torch.device | None:
    """`given`, or else the accelerator that last trained `model`: Lightning has moved it back to the CPU since."""
    if given is None:
        trainer = attached_trainer(model)
        device = trainer.strategy.root_device if trainer and next(model.parameters()).is_cpu else None
        return device if device and device.type != "cpu" else None
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise AmnesiaError(f"Cannot use the device {given!r}: {error}. Pass one such as 'cuda:0' or 'cpu'.") from error


def hold(name: str, batches: Iterable[Batch]) -> list[Batch]:
    """The batches in memory, so that later passes see the same samples in the same order."""
    check_batches(name, batches)
    with isolate_rng(0, batches):
        return [copy_tensors(batch) for batch in batches]


def observe(
    name: str,
    batches: Iterable[Batch],
    models: Sequence[nn.Module],
    predict: Predict | None = None,
    *,
    softmax: bool = False,
    progress: bool = False,
    setup: Setup | None = None,
) -> tuple[Samples, list[Outputs]]:
    """One pass, in which every model sees every batch in eval mode. `setup` defaults to their last Trainer's."""
    check_batches(name, batches)
    described: list[_Columns] = []
    results: list[list[_Columns]] = [[] for _ in models]
    with ExitStack() as stack:
        stack.enter_context(isolate_rng(0, batches))
        setup = setup or Setup.of(*models)
        scorers = [stack.enter_context(scoring(model, predict, setup)) for model in models]
        for item in tqdm(batches, f"Scoring {name}", disable=not progress, delay=2, leave=False):
            held = item if isinstance(item, Held) else Held(item)
            for scorer, batch_results in zip(scorers, results, strict=True):
                scores = scorer(held.batch)
                term = scores.term
                has_classes = term is not None and term.kind is not Kind.VALUES
                probabilities = _softmax(term.logits()) if softmax and term and has_classes else None
                loss, margin = scores.loss.cpu().double(), scores.margin.cpu().double()
                batch_results.append(_cut((loss, margin, scores.correct, probabilities), held.own))
            size, labels, values = len(scores.loss), None, None
            if term and has_classes:
                labels = term.labels().reshape(size)
            elif term:
                values = term.targets.reshape(size, -1).mean(1)
            facts = keys_of(held.batch, size), labels, _sketch(held.batch, size), values
            described.append(_cut(facts, held.own))
    if not described:
        raise AmnesiaError(f"`{name}` gave no batch. Give it at least one sample.")
    outputs = []
    for batch_results in results:
        losses, margins, correct, softmaxes = _joined(batch_results)
        assert losses is not None and margins is not None
        outputs.append(Outputs(losses, margins, correct, softmaxes))
    return Samples(*_joined(described)), outputs


def _cut(columns: _Columns, count: int | None) -> _Columns:
    return tuple(None if column is None else column[:count] for column in columns)


def keys_of(batch: Batch, size: int) -> Tensor | None:
    """A hash of each sample's tensors, the same in any batch: padding under an attention mask is left out."""
    tensors = [tensor.cpu() for tensor in _per_sample_tensors(batch, size)]
    if not tensors:
        return None
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    digests = [xxhash.xxh3_64() for _ in range(size)]
    for tensor in tensors:
        rows = (tensor.detach().float() if tensor.is_floating_point() else tensor.long()).numpy()
        real = mask.cpu().bool().numpy() if isinstance(mask, Tensor) and mask.shape == tensor.shape else None
        for index, digest in enumerate(digests):
            digest.update((rows[index] if real is None else rows[index][real[index]]).tobytes())
    return torch.tensor([digest.intdigest() >> 1 for digest in digests])


def _per_sample_tensors(batch: Batch, size: int) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == size]


def _sketch(batch: Batch, size: int) -> Tensor | None:
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if key not in ("label", "labels")}
    elif isinstance(batch, (tuple, list)):
        batch = batch[0]
    inputs = [tensor for tensor in _per_sample_tensors(batch, size) if tensor.is_floating_point()]
    if not inputs:
        return None
    flat = max(inputs, key=Tensor.numel).reshape(size, 1, -1).float().cpu()
    return functional.adaptive_avg_pool1d(flat, min(SKETCH_SIZE, flat.shape[-1]))[:, 0]


def _softmax(logits: Tensor) -> Tensor:
    logits = logits.float().reshape(len(logits), -1)
    return (functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits).softmax(1)


def _joined(batches: list[_Columns]) -> Iterator[np.ndarray | None]:
    """Each column over all batches, or None if a batch lacks it or gives it another shape."""
    for column in zip(*batches, strict=True):
        whole = all(part is not None and part.shape[1:] == column[0].shape[1:] for part in column)
        yield torch.cat([part.cpu() for part in column]).numpy() if whole else None
