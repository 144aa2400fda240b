"""Noticing that ids or positions no longer mean the rows that they meant in training.

A few training batches leave a short checksum of each row's fields. Later those rows are fetched again and compared.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_amnesia.internals.frameworks import isolate_rng
from lightning_amnesia.samples.batches import Batch, leaves, parts_of, sorted_parts_of
from lightning_amnesia.samples.positions import fetch_batch
from lightning_amnesia.store.disk import checksum

ROWS = 128  # probed at the start of the first epoch, besides its last batch
_DEPTH = 6  # of objects within objects
_ATTEMPTS = 8  # to see an augmented field vary
_BUILTIN = (tuple, list, deque, dict, OrderedDict, defaultdict)
_SCALARS = (str, bytes, int, float, np.generic)


class Field(TypedDict):
    shape: list[int]  # of one row
    rows: list[int]  # each row's checksum


class Checksums(TypedDict):
    fields: list[Field | None]  # None for a field that is not a dense tensor with a row per sample
    whole: list[int]  # of the arrays in those other fields, such as a graph's, and then of all their scalars


class Probe(Checksums):
    """One batch's entry in the manifest."""

    loader: int
    single: bool  # the sampler drew one index, not a list
    numbers: list[int]


def checksums_of(batch: Batch, drawn: ArrayLike) -> Checksums:
    """Stores hold these, so the way in which the batch is split into fields is part of the format."""
    parts = list(leaves(dict(batch) if isinstance(batch, Mapping) else batch, _open_builtin))
    fields = [_field(part, drawn) for part in parts]
    others = [part for part, field in zip(parts, fields, strict=True) if field is None]
    return {"fields": fields, "whole": _whole_checksums(others) if np.size(drawn) <= ROWS else []}


def _open_builtin(batch: Batch) -> list[Batch] | None:
    named_tuple = isinstance(batch, tuple) and hasattr(batch, "_fields")
    return parts_of(batch) if named_tuple or type(batch) in _BUILTIN else None


def _open_any(thing: Batch) -> list[Batch] | None:
    """Also opens objects, such as graphs, by their attributes. Classes and networks hold no samples."""
    if isinstance(thing, (Tensor, type, *_SCALARS)) or callable(getattr(thing, "forward", None)):
        return None
    if isinstance(thing, np.ndarray):
        return list(thing) if thing.dtype == object else None
    if isinstance(thing, (Mapping, list, tuple)):
        return sorted_parts_of(thing)
    slots = [name for kind in type(thing).__mro__ for name in vars(kind).get("__slots__", ())]
    return [getattr(thing, name, None) for name in sorted([*getattr(thing, "__dict__", ()), *slots])]


def _field(part: Batch, drawn: ArrayLike) -> Field | None:
    if not isinstance(part, Tensor) or part.layout != torch.strided or not part.numel():
        return None
    rows = part[None] if np.ndim(drawn) == 0 else part
    if rows.shape[:1] != (np.size(drawn),):
        return None
    flat = _bytes_of(rows[:ROWS]).reshape(len(rows[:ROWS]), -1)
    return {"shape": list(rows.shape[1:]), "rows": [checksum(row) & 0xFFFF for row in flat]}


def _whole_checksums(parts: list[Batch]) -> list[int]:
    contents, scalars = [], []
    for leaf in leaves(parts, _open_any, _DEPTH):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            contents.append(_bytes_of(leaf).tobytes())
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            contents.append(leaf.tobytes())
        elif isinstance(leaf, _SCALARS):
            scalars.append(leaf.item() if isinstance(leaf, np.generic) else leaf)
    if scalars:
        contents.append(repr(scalars).encode())
    return [checksum(content) & 0xFFFF for content in contents]


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy()


def drop_samples(probes: list[Probe], numbers: set[int]) -> None:
    """Remove these samples' checksums: even a short one says something about a forgotten sample."""
    for probe in probes:
        kept = [row for row, number in enumerate(probe["numbers"]) if number not in numbers]
        if len(kept) < len(probe["numbers"]):
            probe["whole"] = []
        probe["numbers"] = [probe["numbers"][row] for row in kept]
        for field in filter(None, probe["fields"]):
            field["rows"] = [field["rows"][row] for row in kept]


def compare(
    probes: list[Probe], loaders: Sequence[DataLoader], numbers: Sequence[np.ndarray], skip: set[int]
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


def _same_samples(probe: Probe, rows: list[int], loader: DataLoader, indices: list[int]) -> np.ndarray:
    """Whether each row is unchanged; empty if no field can tell. Fields that vary between reads are left out."""
    drawn = indices[0] if probe["single"] and loader.batch_sampler is None else indices
    try:
        now = checksums_of(fetch_batch(loader, drawn), drawn)
    except Exception:  # the dataset may work only inside a worker; if it is broken, training will say so
        return np.zeros(0, dtype=bool)
    same_layout = len(now["fields"]) == len(probe["fields"])
    matches = {}
    for place, (field, old) in enumerate(zip(now["fields"], probe["fields"], strict=False)):
        if field and old and field["shape"] == old["shape"]:  # padding may differ
            matches[place] = np.array(field["rows"]) == np.array(old["rows"])[rows]
        elif not (field and old) and not same_layout:
            break  # this one may stand for several fields, such as texts, so later ones need not line up
    if same_layout and len(rows) == len(probe["numbers"]) and len(now["whole"]) == len(probe["whole"]):
        for place, (new, recorded) in enumerate(zip(now["whole"], probe["whole"], strict=True), 1):
            matches[-place] = np.full(len(rows), new == recorded)
    for _ in range(_ATTEMPTS):
        if not all(match.all() for match in matches.values()):
            first, again = _by_place(now), _by_place(checksums_of(fetch_batch(loader, drawn), drawn))
            matches = {place: match for place, match in matches.items() if again[place] == first[place]}
    return np.logical_and.reduce(list(matches.values())) if matches else np.zeros(0, dtype=bool)


def _by_place(found: Checksums) -> list[Field | int | None]:
    """The fields are at 0, 1 and so on, and the whole checksums at -1, -2 and so on."""
    return [*found["fields"], *reversed(found["whole"])]


def why_changed(compared: int, differing: int, by_id: bool) -> str | None:
    """With ids, a few rows may have been edited. With positions, any difference may mean that rows have shifted."""
    if differing > (compared // 10 if by_id else 0):
        return f"{differing} of {compared} rows that we checked are not those that were trained on"
    return None


def why_resized(recorded: Mapping[str, object], size: int) -> str | None:
    if "size" not in recorded:
        return "the store has only seen it through `sample_ids`"
    if size != recorded["size"]:
        return f"it had {recorded['size']:,} rows when it was recorded and has {size:,} now"
    return None
