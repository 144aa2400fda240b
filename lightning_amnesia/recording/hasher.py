"""Hashing the weights at every checkpoint, without reading a frozen base each time."""

from collections.abc import Mapping

from torch import Tensor

from lightning_amnesia.internals.tensors import Version, version_of
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.weights import checksums, hash_of_parts, hashes_of, is_sharded, weights_hash


class Hasher:
    """`parts` are the digests of the parameters as the fit starts. A model that is mostly frozen is hashed by parts."""

    def __init__(self, run: TrainingRun, parts: dict[str, bytes]) -> None:
        self.run, self._parts = run, dict(parts)
        self._versions: dict[str, Version] = {}  # of the frozen parameters, when their digests were made
        self._last: tuple[object, str] = None, ""  # the quick checksums at the last hash, and that hash

    def remember(self, parameters: Mapping[str, Tensor]) -> None:
        self._versions = {name: version_of(p) for name, p in parameters.items() if not p.requires_grad}

    def changing(self, parameters: Mapping[str, Tensor]) -> list[str]:
        """The parameters that have to be read again."""
        names = [
            name
            for name, p in parameters.items()
            if p.requires_grad
            or name in self.run.self_updated
            or name not in self._parts
            or self._versions.get(name) != version_of(p)
        ]
        mostly = 2 * sum(parameters[name].numel() for name in names) >= sum(p.numel() for p in parameters.values())
        return list(parameters) if mostly else names

    def hash(self, parameters: Mapping[str, Tensor], final: bool) -> str:
        """The `final` weights are read in full, in case something changed a frozen one unnoticed."""
        if any(map(is_sharded, parameters.values())):
            return weights_hash(parameters)
        names = self.changing(parameters)
        by_parts = len(names) < len(parameters)
        quick = names, checksums(parameters[name] for name in names)  # an epoch's end and its checkpoint need one hash
        if final and by_parts:
            whole, parts = hashes_of(parameters)
            for name in parts.keys() - names:
                if parts[name] != self._parts[name]:
                    self.run.self_updated.setdefault(name, None)
            self._last, self._parts = (quick, whole), parts
        elif quick != self._last[0] and by_parts:
            self._parts = {name: self._parts[name] for name in parameters.keys() - names}
            self._parts |= hashes_of({name: parameters[name] for name in names})[1]
            self._last = quick, hash_of_parts(self._parts)
        elif quick != self._last[0]:
            self._last = quick, weights_hash(parameters)
        return self._last[1]
