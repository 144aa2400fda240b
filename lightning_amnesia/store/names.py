"""Ids and labels that look alike. Unicode forms are one name; another case or outer spaces may be somebody else."""

import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from lightning_amnesia.store.keys import Id, Keys

_BYTES = np.random.default_rng(0).integers(1, 1 << 31, 256, np.uint32)  # summed, for a quick first comparison
_BYTES[list(b" \t\n\r\x0b\x0c\x1c\x1d\x1e\x1f")] = 0
_BYTES[list(range(ord("A"), ord("Z") + 1))] = _BYTES[list(range(ord("a"), ord("z") + 1))]


def composed(key: Id) -> Id:
    return unicodedata.normalize("NFC", key) if isinstance(key, str) else key


def folded(key: Id) -> Id:
    return (
        unicodedata.normalize("NFC", unicodedata.normalize("NFD", key).casefold()).strip()
        if isinstance(key, str)
        else key
    )


def alike(keys: Keys, names: Iterable[Id]) -> list[Id]:
    """Those of `keys` that are one of the names, apart from form, case and outer spaces."""
    wanted = {folded(name) for name in names}
    found = [name for name in wanted if isinstance(name, int) and name in keys]
    texts = [name for name in wanted if isinstance(name, str)]
    return [*found, *(key for key in _candidates(keys, texts) if folded(key) in wanted)] if texts else list(found)


def _candidates(keys: Keys, texts: list[str]) -> Iterator[Id]:
    """Millions of ids are not decoded one by one."""
    sums = [_BYTES[list(b"s" + text.encode())].sum(dtype=np.uint32) for text in texts if text.isascii()]
    for first, part in keys.parts():
        if isinstance(part, list):
            yield from (key for key in part if isinstance(key, str))
        elif len(part["ends"]):
            text, starts = np.asarray(part["text"]), np.concatenate([[0], part["ends"][:-1]]).astype(np.int64)
            like = np.isin(np.add.reduceat(_BYTES[text], starts, dtype=np.uint32), sums)
            like |= np.maximum.reduceat(text, starts) > 127
            yield from (keys[first + place] for place in np.flatnonzero(like).tolist())
