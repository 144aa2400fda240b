"""Scoring sets of samples so that their scores can be compared, for audits, rehearsals and ForgettingMetrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn

from lightning_amnesia.evaluation.batches import Predict, Scores
from lightning_amnesia.evaluation.scorer import Scorer
from lightning_amnesia.evaluation.setup import Setup
from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch, select_samples
from lightning_amnesia.samples.rebatching import pool_of, size_of

_BATCH_EFFECT = 0.01  # of the margins' size; less is rounding
_MOST_RETAINED = 10_000  # samples that are held in new batches


@contextmanager
def scoring(model: nn.Module, predict: Predict | None, setup: Setup) -> Iterator[Callable[[Batch], Scores]]:
    """Move the model to the set-up's device for a while, and yield a function that scores a batch's samples."""
    home = typical_weight(model).device
    with ExitStack() as stack:
        if setup.device not in (None, home):
            stack.callback(model.to, home)
            model.to(setup.device)
        scorer = Scorer(model, setup)
        stack.enter_context(scorer.cleanup)
        yield partial(scorer.scores, predict=predict)


def batched_alike(
    sets: Mapping[str, Iterable[Batch]], model: nn.Module, predict: Predict | None, setup: Setup
) -> tuple[dict[str, Iterable[Batch]], bool]:
    """The sets, and whether their scores can be compared. Where a score depends on the batch, they are batched anew.

    The size is the run's, or else that of `retain`, and at most that of the smallest set.
    """
    firsts = {}
    for name, batches in sets.items():
        if not isinstance(batches, Iterator):
            with isolate_rng(0, batches):
                firsts[name] = next(iter(batches), None)
    if any(batch is None for batch in firsts.values()):  # the caller names the empty set
        return dict(sets), True
    if not depends_on_batch(firsts.values(), model, predict, setup):
        return dict(sets), True
    kept = {name: list(batches) if isinstance(batches, Iterator) else batches for name, batches in sets.items()}
    pools = {}
    for name, batches in kept.items():
        with isolate_rng(0, batches):
            if pool := pool_of(batches, _MOST_RETAINED) if name == "retain" else pool_of(batches):
                pools[name] = pool
    if len(pools) < len(kept):
        with isolate_rng(0, kept["retain"]):
            return kept, len({size_of(batch) for batches in kept.values() for batch in batches}) == 1
    wanted = setup.batch_size or size_of(firsts.get("retain", firsts["forget"])) or 1
    size = min(wanted, *(pool.count for pool in pools.values()))
    with isolate_rng(0):
        return {name: list(pool.batches(size)) for name, pool in pools.items()}, True


def depends_on_batch(batches: Iterable[Batch], model: nn.Module, predict: Predict | None, setup: Setup) -> bool:
    """Return whether samples score otherwise in half of their batch, as with in-batch negatives."""

    def differs(batch: Batch) -> bool:
        size = size_of(batch) or 0
        try:
            whole = score(batch)
            half = select_samples(batch, list(range(size // 2)), size) if size > 1 else None
            if whole.in_batch or half is None:
                return whole.in_batch
            ours, theirs = whole.margin[: size // 2], score(half).margin
            return bool((ours - theirs).abs().mean() > _BATCH_EFFECT * ours.abs().mean())
        except (RuntimeError, ValueError, IndexError, AssertionError):  # it may take only the run's size
            return True

    with isolate_rng(0), scoring(model, predict, setup) as score:
        return any(map(differs, batches))
