"""Scoring sets of samples so that their scores can be compared, for audits, rehearsals and ForgettingMetrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import nn

from lightning_amnesia.evaluation.batches import Predict, Scores
from lightning_amnesia.evaluation.scorer import Scorer
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch, select_samples
from lightning_amnesia.samples.rebatching import Held, pool_of, size_of

_ROUNDING = 0.01  # a margin that changes with its batch by less than this share is taken for unchanged
_MOST_RETAINED = 10_000  # samples that are held in memory when `retain` is rebatched


@contextmanager
def scoring(model: nn.Module, predict: Predict | None, setup: Setup) -> Iterator[Callable[[Batch], Scores]]:
    """Move the model to `setup.device` for a while, and yield a function that scores a batch's samples."""
    home = typical_weight(model).device
    with ExitStack() as stack:
        if setup.device not in (None, home):
            stack.callback(model.to, home)
            model.to(setup.device)
        scorer = Scorer(model, setup, predict=predict)
        stack.enter_context(scorer.cleanup)
        yield scorer.scores


def as_held(batch: Batch | Held) -> Held:
    """Wrap a loader's batch in a `Held`. The batches of a rebatched set are wrapped already."""
    return batch if isinstance(batch, Held) else Held(batch)


def comparable_sets(
    sets: Mapping[str, Iterable[Batch]], model: nn.Module, predict: Predict | None, setup: Setup
) -> tuple[dict[str, Iterable[Batch]], bool]:
    """Return the sets, rebatched to one size if a score depends on its batch, and whether their scores can be compared.

    That size is the run's, or else that of `retain`, and at most the number of samples in the smallest set.
    """
    first_batches = {}
    for name, batches in sets.items():
        if not isinstance(batches, Iterator):
            with isolate_rng(0, batches):
                first_batches[name] = next(iter(batches), None)
    has_empty_set = any(batch is None for batch in first_batches.values())  # the caller reports it
    if has_empty_set or not depends_on_batch(first_batches.values(), model, predict, setup):
        return dict(sets), True

    rereadable = {name: list(batches) if isinstance(batches, Iterator) else batches for name, batches in sets.items()}
    pools = {}
    for name, batches in rereadable.items():
        with isolate_rng(0, batches):
            pool = pool_of(batches, _MOST_RETAINED) if name == "retain" else pool_of(batches)
        if pool is not None:
            pools[name] = pool
    if len(pools) < len(sets):  # some batches cannot be taken apart, so all must have one size already
        with isolate_rng(0, rereadable["retain"]):
            sizes = {size_of(batch) for batches in rereadable.values() for batch in batches}
        return rereadable, len(sizes) == 1
    usual_size = setup.batch_size or size_of(first_batches.get("retain", first_batches["forget"])) or 1
    size = min(usual_size, *(pool.count for pool in pools.values()))
    with isolate_rng(0):
        return {name: list(pool.batches(size)) for name, pool in pools.items()}, True


def depends_on_batch(batches: Iterable[Batch], model: nn.Module, predict: Predict | None, setup: Setup) -> bool:
    """Return whether the samples' scores change when their batch is halved, as with in-batch negatives."""

    def changes_when_halved(batch: Batch) -> bool:
        size = size_of(batch) or 0
        try:
            whole = score(batch)
            if whole.in_batch:
                return True
            half = select_samples(batch, list(range(size // 2)), size) if size > 1 else None
            if half is None:
                return False
            in_whole = whole.margin[: size // 2]
            return bool((in_whole - score(half).margin).abs().mean() > _ROUNDING * in_whole.abs().mean())
        except (RuntimeError, ValueError, IndexError, AssertionError):  # the model may take only the run's batch size
            return True

    with isolate_rng(0), scoring(model, predict, setup) as score:
        return any(map(changes_when_halved, batches))
