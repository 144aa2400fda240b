"""Reads ids and group labels from a dataset that the store may never have numbered, such as the validation data."""

from collections.abc import Collection

import numpy as np

from lightning_amnesia.samples.pipeline import Base, Pipeline
from lightning_amnesia.store.ids import Id
from lightning_amnesia.store.names import folded


def names_in(pipeline: Pipeline, id_column: str | None, group_column: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's id and each item's group label, in the form of `as_texts`. Unknown ones are ""."""
    ids = np.full(pipeline.size + 1, "", object)  # the extra entry is for items whose row is -1
    labels = ids.copy()
    for base in pipeline.bases:
        if (base_ids := base.ids(id_column)) is not None:
            ids[base.span] = as_texts(base_ids)
        if (base_labels := _labels_of(base, group_column)) is not None:
            labels[base.span] = as_texts(base_labels)
    return ids[pipeline.rows], labels[pipeline.rows]


def _labels_of(base: Base, column: str | None) -> list[Id] | None:
    groups = base.tracked_groups
    if isinstance(groups, dict):
        return [groups.get(key, "") for key in base.tracked_ids or range(base.size)]
    return base.column(column) if groups is None else groups


def as_texts(names: Collection[Id]) -> list[Id]:
    """Return ids or labels as strings that compare equal whatever their case and outer spaces."""
    return [folded(str(name)) for name in names]


def named(texts: np.ndarray, names: Collection[Id]) -> np.ndarray:
    """Return a mask of the `texts`, as `names_in` returns them, that are among `names`."""
    wanted = set(as_texts(names)) - {""}
    return np.fromiter((text in wanted for text in texts.tolist()), bool, len(texts))
