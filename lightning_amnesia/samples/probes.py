"""Noticing that ids or positions no longer mean the rows that they meant in training.

A few training batches leave a short checksum of each row's fields. Later those rows are fetched again and compared.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.internals.tensors import fields_of
from lightning_amnesia.samples.positions import fetch_batch
from lightning_amnesia.store.disk import checksum

ROWS = 128  # probed at the start of the first epoch, besides its last batch
_DEPTH = 6  # of objects within objects
_ATTEMPTS = 8  # to see an augmented field vary
Field = dict[str, list[int]] | None  # a row's shape, and each row's checksum


def fingerprint(batch: Any, drawn: Any) -> list[Field]:
    """None for fields that are not dense tensors with a row per sample."""
    fields: list[Field] = []
    for leaf in fields_of(batch):
        rows = leaf.detach() if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel() else None
        if rows is not None and np.ndim(drawn) == 0:
            rows = rows[None]
        if rows is None or rows.shape[:1] != (np.size(drawn),):
            fields.append(None)
            continue
        flat = rows[:ROWS].cpu().reshape(-1).clone().view(torch.uint8).view(len(rows[:ROWS]), -1).numpy()
        fields.append({"shape": list(rows.shape[1:]), "rows": [checksum(row) & 0xFFFF for row in flat]})
    return fields


def noted(batch: Any, drawn: Any) -> dict[str, Any]:
    """`whole` has a checksum for each field that cannot be split into rows, such as a graph's nodes or some texts."""
    fields, whole = fingerprint(batch, drawn), list[int]()
    if np.size(drawn) <= ROWS:
        others = [leaf for leaf, field in zip(fields_of(batch), fields, strict=True) if field is None]
        values = list(_values_in(others, _DEPTH))
        plain = repr([value for value in values if not isinstance(value, np.ndarray)]).encode()
        arrays = [value.tobytes() for value in values if isinstance(value, np.ndarray)]
        whole = [checksum(data) & 0xFFFF for data in (*arrays, *[plain] * (len(arrays) < len(values)))]
    return {"fields": fields, "whole": whole}


def _values_in(thing: Any, depth: int) -> Iterator[Any]:
    """The arrays, strings and numbers in containers and objects."""
    if isinstance(thing, Tensor):
        dense = thing.layout == torch.strided and not thing.is_nested
        yield from [thing.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy()] if dense else ()
    elif isinstance(thing, np.ndarray) and thing.dtype != object:
        yield thing
    elif isinstance(thing, (str, bytes, int, float, np.generic)):
        yield thing.item() if isinstance(thing, np.generic) else thing
    elif depth and not isinstance(thing, type) and not callable(getattr(thing, "forward", None)):
        if isinstance(thing, Mapping):
            parts = [thing[key] for key in sorted(thing, key=str)]
        elif isinstance(thing, (list, tuple, np.ndarray)):
            parts = list(thing)
        else:
            slots = [name for kind in type(thing).__mro__ for name in vars(kind).get("__slots__", ())]
            parts = [getattr(thing, name, None) for name in sorted([*getattr(thing, "__dict__", ()), *slots])]
        for part in parts:
            yield from _values_in(part, depth - 1)


def drop_samples(probes: list[dict[str, Any]], numbers: set[int]) -> None:
    """Even a short checksum says something about a forgotten sample."""
    for probe in probes:
        kept = [row for row, number in enumerate(probe["numbers"]) if number not in numbers]
        probe["whole"] = probe.get("whole", []) if len(kept) == len(probe["numbers"]) else []
        probe["numbers"] = [probe["numbers"][row] for row in kept]
        for field in filter(None, probe["fields"]):
            field["rows"] = [field["rows"][row] for row in kept]


def compare(
    probes: list[dict[str, Any]], loaders: Sequence[Any], numbers: Sequence[np.ndarray], skip: set[int]
) -> tuple[int, int]:
    """How many probed rows could be compared, and how many of them differ. `numbers` is by each loader's index."""
    compared = differing = 0
    for probe in (probe for probe in probes if probe["loader"] < len(loaders)):
        known = numbers[probe["loader"]]
        places = np.flatnonzero(np.isin(known, probe["numbers"]))
        index_of = dict(zip(known[places].tolist(), places.tolist(), strict=True))
        rows = [row for row, number in enumerate(probe["numbers"]) if number in index_of and number not in skip]
        if rows:
            with isolate_rng():
                same = _same_samples(
                    probe, rows, loaders[probe["loader"]], [index_of[probe["numbers"][r]] for r in rows]
                )
            compared, differing = compared + len(same), differing + int((~same).sum())
    return compared, differing


def _same_samples(probe: dict[str, Any], rows: list[int], loader: Any, indices: list[int]) -> np.ndarray:
    """Empty if no field can tell. One that varies from one attempt to the next is augmented, and cannot."""
    drawn = indices[0] if probe["single"] and loader.batch_sampler is None else indices

    whole = probe.get("whole", []) if len(rows) == len(probe["numbers"]) else []

    def attempt() -> list[Any]:
        found = noted(fetch_batch(loader, drawn), drawn)
        return [*found["fields"], *found["whole"][::-1]]

    try:
        now = attempt()
    except Exception:  # the dataset may work only inside a worker; if it is broken, training will say so
        return np.zeros(0, dtype=bool)
    matches = {
        place: np.array(field["rows"]) == np.array(old["rows"])[rows]
        for place, (field, old) in enumerate(zip(now, probe["fields"], strict=False))
        if isinstance(field, dict) and old and field["shape"] == old["shape"]  # padding may differ
    }
    if len(now) == len(probe["fields"]) + len(whole):
        matches |= {-place: np.full(len(rows), now[-place] == old) for place, old in enumerate(whole, 1)}
    for _ in range(_ATTEMPTS):
        if not all(match.all() for match in matches.values()):
            again = attempt()
            matches = {place: match for place, match in matches.items() if again[place] == now[place]}
    return np.logical_and.reduce(list(matches.values())) if matches else np.zeros(0, dtype=bool)


def why_changed(compared: int, differing: int, by_id: bool) -> str | None:
    """Under stable ids a few rows may have been edited; under positions any difference may be a shift."""
    if differing > (compared // 10 if by_id else 0):
        return f"{differing} of {compared} rows that we checked are not those that were trained on"
    return None


def why_resized(recorded: dict[str, Any], size: int) -> str | None:
    if "size" not in recorded:
        return "the store has only seen it through sample_ids"
    if size != recorded["size"]:
        return f"it had {recorded['size']:,} rows when it was recorded and has {size:,} now"
    return None
