"""Compares ids and labels. Unicode forms are the same name; another case or outer spaces may mean somebody else."""

import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from lightning_amnesia.store.keys import Id, Keys, encode, starts_of

# A random number for each byte. Their sum over an ASCII name is a quick hash that ignores case and white space.
_BYTE_HASHES = np.random.default_rng(0).integers(1, 1 << 31, 256, np.uint32)
_BYTE_HASHES[list(b" \t\n\r\x0b\x0c\x1c\x1d\x1e\x1f")] = 0
_BYTE_HASHES[ord("A") : ord("Z") + 1] = _BYTE_HASHES[ord("a") : ord("z") + 1]


def composed(key: Id) -> Id:
    """Return a name in Unicode's form NFC."""
    return unicodedata.normalize("NFC", key) if isinstance(key, str) else key


def folded(key: Id) -> Id:
    """Return a name in a form that ignores Unicode forms, case and outer spaces."""
    if not isinstance(key, str):
        return key
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", key).casefold()).strip()


def alike(keys: Keys, names: Iterable[Id]) -> list[Id]:
    """Return the `keys` that equal one of the `names`, apart from Unicode form, case and outer spaces."""
    wanted = {folded(name) for name in names}
    found: list[Id] = [name for name in wanted if isinstance(name, int) and name in keys]
    if texts := [name for name in wanted if isinstance(name, str)]:
        found += [key for key in _candidates(keys, texts) if folded(key) in wanted]
    return found


def _candidates(keys: Keys, texts: list[str]) -> Iterator[Id]:
    """Yield the keys that may be like one of the `texts`, without decoding a table's millions of ids one by one."""
    hashes = [_BYTE_HASHES[list(encode(text))].sum(dtype=np.uint32) for text in texts if text.isascii()]
    for first, part in keys.parts():
        if isinstance(part, list):
            yield from (key for key in part if isinstance(key, str))
        elif len(part["ends"]):
            text = np.asarray(part["text"])
            starts = starts_of(part)
            same_hash = np.isin(np.add.reduceat(_BYTE_HASHES[text], starts, dtype=np.uint32), hashes)
            not_ascii = np.maximum.reduceat(text, starts) > 127
            yield from (keys[first + place] for place in np.flatnonzero(same_hash | not_ascii).tolist())
