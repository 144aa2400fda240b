"""Whose the items of a dataset are, as far as it says so itself. It need not be one that the store has numbered."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from lightning_amnesia.errors import AmnesiaError
from lightning_amnesia.samples.pipeline import Base, Pipeline
from lightning_amnesia.samples.tracked import column_of
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.names import folded


def _names(base: Base, own: object, column: str | None) -> list[Id] | None:
    if isinstance(own, list):
        return own
    if isinstance(own, dict) and base.tracked is not None:
        return [own.get(key, "") for key in base.tracked.tracked_ids or range(base.size)]
    with suppress(AmnesiaError):
        return None if column is None else column_of(base.dataset, column)
    return None


def names_in(pipeline: Pipeline, id_column: str | None, group_column: str | None) -> tuple[np.ndarray, np.ndarray]:
    """By index, each item's id and its label, as `as_texts` gives them. They are empty where they are not known."""
    ids, labels = (np.full(pipeline.size + 1, "", object) for _ in range(2))
    for base in pipeline.bases:
        span, tracked = slice(base.first, base.first + base.size), base.tracked
        own = (None, None) if tracked is None else (tracked.tracked_ids, tracked.tracked_groups)
        for target, given, column in zip((ids, labels), own, (id_column, group_column), strict=True):
            if (found := _names(base, given, column)) is not None:
                target[span] = as_texts(found)
    return ids[pipeline.rows], labels[pipeline.rows]


def as_texts(names: Collection[Id]) -> list[Id]:
    return [folded(str(name)) for name in names]


def named(texts: np.ndarray, names: Collection[Id]) -> np.ndarray:
    """Which of the texts are among the names."""
    wanted = set(as_texts(names)) - {""}
    return np.fromiter((text in wanted for text in texts.tolist()), bool, len(texts))
