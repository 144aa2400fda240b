"""Reading a set of samples once, and scoring it with several models."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.evaluation.batches import Predict, Scores
from lightning_amnesia.evaluation.predictions import class_logits
from lightning_amnesia.evaluation.sets import as_held, scoring
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.evaluation.terms import Kind
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.trainers import attached_trainer
from lightning_amnesia.samples.batches import Batch, copy_tensors, leaves

_SKETCH_SIZE = 256
_Columns = dict[str, Tensor | None]  # one batch's part of each field of Samples or Outputs


@dataclass(frozen=True)
class Samples:
    """What a set's batches say about its samples, a row per sample. A field is None if the batches do not give it."""

    keys: np.ndarray | None = None  # a hash of each sample's content
    labels: np.ndarray | None = None  # one class per sample
    sketches: np.ndarray | None = None  # the inputs, averaged down to a short vector
    values: np.ndarray | None = None  # the mean of each sample's floating-point targets


@dataclass(frozen=True)
class Outputs:
    """One model's results on a set, a row per sample. The last two are None for a task without classes."""

    loss: np.ndarray
    margin: np.ndarray
    correct: np.ndarray | None = None
    softmax: np.ndarray | None = None


Results = dict[str, Outputs]  # one model's, by the name of the set: "forget", "retain" or "unseen"


def check_batches(name: str, batches: object) -> None:
    if isinstance(batches, (Dataset, Tensor, Mapping, str)) or not isinstance(batches, Iterable):
        raise AmnesiaError(f"`{name}` is a {type(batches).__name__}. Pass a DataLoader or a list of batches.")


def check_model(name: str, model: object) -> None:
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise AmnesiaError(f"`{name}` is a {type(model).__name__}. Pass a loaded torch module that has parameters.")


def device_for(model: nn.Module, given: str | torch.device | None) -> torch.device | None:
    """Return the device on which to score `model`, or None to leave it where it is.

    The default is the accelerator that last trained it, since Lightning moves a model to the CPU after a fit.
    """
    if given is None:
        trainer = attached_trainer(model)
        if trainer and next(model.parameters()).is_cpu and trainer.strategy.root_device.type != "cpu":
            return trainer.strategy.root_device
        return None
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise AmnesiaError(f"Cannot use the device {given!r}: {error}. Pass one such as 'cuda:0' or 'cpu'.") from error


def hold(name: str, batches: Iterable[Batch]) -> list[Batch]:
    """Return copies of the batches, so that later passes see the same samples in the same order."""
    check_batches(name, batches)
    with isolate_rng(0, batches):
        return [copy_tensors(batch) for batch in batches]


def observe_sets(
    sets: Mapping[str, Iterable[Batch]],
    models: Mapping[str, nn.Module],
    predict: Predict | None,
    setup: Setup,
    *,
    softmax: bool = False,
    progress: bool = False,
) -> tuple[dict[str, Samples], dict[str, Results]]:
    """Score every set with every model. Return the samples by the set's name, and the results by the model's name.

    With `softmax`, the probabilities that the paper's attack reads are kept: those of "model", except on "retain".
    """
    samples: dict[str, Samples] = {}
    results: dict[str, Results] = {model_name: {} for model_name in models}
    for name, batches in sets.items():
        with_softmax = softmax and name != "retain"
        samples[name], by_model = observe(
            name, batches, list(models.values()), predict, softmax=with_softmax, progress=progress, setup=setup
        )
        for model_name, outputs in zip(models, by_model, strict=True):
            results[model_name][name] = outputs if model_name == "model" else replace(outputs, softmax=None)
    return samples, results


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
    """Read the batches once, and return their samples and each model's outputs on them.

    `name` is the set's, for messages. `setup` defaults to that of the models' last Trainer.
    """
    check_batches(name, batches)
    sample_columns: list[_Columns] = []
    output_columns: list[list[_Columns]] = [[] for _ in models]
    with ExitStack() as stack:
        stack.enter_context(isolate_rng(0, batches))
        setup = setup or Setup.of(*models)
        scorers = [stack.enter_context(scoring(model, predict, setup)) for model in models]
        for held in map(as_held, tqdm(batches, f"Scoring {name}", disable=not progress, delay=2, leave=False)):
            for score, columns in zip(scorers, output_columns, strict=True):
                scores = score(held.batch)
                columns.append(_first_rows(_output_columns(scores, softmax), held.own))
            sample_columns.append(_first_rows(_sample_columns(held.batch, scores), held.own))
    if not sample_columns:
        raise AmnesiaError(f"`{name}` gave no batch. Give it at least one sample.")
    return Samples(**_joined(sample_columns)), [Outputs(**_joined(columns)) for columns in output_columns]


def _output_columns(scores: Scores, softmax: bool) -> _Columns:
    probabilities = None
    if softmax and scores.term and scores.term.kind is not Kind.VALUES:
        probabilities = class_logits(scores.term.logits()).softmax(1)
    return {
        "loss": scores.loss.cpu().double(),
        "margin": scores.margin.cpu().double(),
        "correct": scores.correct,
        "softmax": probabilities,
    }


def _sample_columns(batch: Batch, scores: Scores) -> _Columns:
    size = len(scores.loss)
    columns = {"keys": keys_of(batch, size), "sketches": _sketch(batch, size), "labels": None, "values": None}
    if scores.term and scores.term.kind is Kind.VALUES:
        columns["values"] = scores.term.targets.reshape(size, -1).mean(1)
    elif scores.term:
        columns["labels"] = scores.term.labels().reshape(size)
    return columns


def _first_rows(columns: _Columns, count: int | None) -> _Columns:
    return {name: None if column is None else column[:count] for name, column in columns.items()}


def _joined(batches: list[_Columns]) -> dict[str, np.ndarray]:
    """Concatenate each column over the batches. Leave it out if some batch lacks it, or gives it another shape."""
    joined = {}
    for name in batches[0]:
        parts = [part for columns in batches if (part := columns[name]) is not None]
        if len(parts) == len(batches) and len({part.shape[1:] for part in parts}) == 1:
            joined[name] = torch.cat([part.cpu() for part in parts]).numpy()
    return joined


def keys_of(batch: Batch, size: int) -> Tensor | None:
    """Return a hash of each sample's tensors, without the padding that an attention mask shows."""
    tensors = [tensor.cpu() for tensor in _per_sample_tensors(batch, size)]
    if not tensors:
        return None
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    digests = [xxhash.xxh3_64() for _ in range(size)]
    for tensor in tensors:
        rows = list((tensor.detach().float() if tensor.is_floating_point() else tensor.long()).numpy())
        if isinstance(mask, Tensor) and mask.shape == tensor.shape:
            rows = [row[attended] for row, attended in zip(rows, mask.cpu().bool().numpy(), strict=True)]
        for digest, row in zip(digests, rows, strict=True):
            digest.update(row.tobytes())
    return torch.tensor([digest.intdigest() >> 1 for digest in digests])  # the shift fits them into int64


def _per_sample_tensors(batch: Batch, size: int) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == size]


def _sketch(batch: Batch, size: int) -> Tensor | None:
    """Return the batch's largest floating-point input, averaged down to a short vector for each sample."""
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if key not in ("label", "labels")}
    elif isinstance(batch, (tuple, list)):
        batch = batch[0]
    inputs = [tensor for tensor in _per_sample_tensors(batch, size) if tensor.is_floating_point()]
    if not inputs:
        return None
    flat = max(inputs, key=Tensor.numel).reshape(size, 1, -1).float().cpu()
    return functional.adaptive_avg_pool1d(flat, min(_SKETCH_SIZE, flat.shape[-1]))[:, 0]
