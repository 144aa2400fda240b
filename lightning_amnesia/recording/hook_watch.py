"""What the user's hooks change outside the steps, and whether they read data to do so.

A hook that sets a buffer to the dataset's mean learns from every sample, though no batch held it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_amnesia.internals import fit_loop, trainers
from lightning_amnesia.internals.tensors import storage_of, version_of
from lightning_amnesia.recording import values
from lightning_amnesia.recording.attributes import Attributes, Digest, is_constant, objects_of, tensor_digest
from lightning_amnesia.samples.batches import leaves, parts_of
from lightning_amnesia.store.fits import START_HOOKS

_HOOKS = (
    *START_HOOKS,
    *("train_dataloader", "val_dataloader", "on_sanity_check_start", "on_sanity_check_end", "on_train_end"),
    *("on_train_epoch_start", "on_train_epoch_end", "on_validation_start", "on_validation_end"),
    *("on_validation_epoch_start", "on_validation_epoch_end"),
)
EPOCH_HOOKS = "on_train_epoch_start", "on_train_epoch_end"
_READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__", "__setitem__"}
_MAKERS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def is_users(owner: object, hook: str) -> bool:
    package = str(getattr(getattr(owner, hook, None), "__module__", "lightning")).partition(".")[0]
    return package not in ("lightning", "pytorch_lightning", "lightning_amnesia")


def users_hooks(trainer: Trainer) -> Iterator[tuple[str, str]]:
    """Each with the name under which Lightning profiles it, and ours."""
    for key, owner in objects_of(trainer).items():
        if key == "module" or "#" in key:
            title = f"[LightningModule]{type(owner).__name__}"
            title = f"[Callback]{getattr(owner, 'state_key', '')}" if "#" in key else title
            yield from ((f"{title}.{hook}", f"{key}.{hook}") for hook in _HOOKS if is_users(owner, hook))


class _Reads(TorchFunctionMode):
    """Notices a tensor that is neither among `own` storages, nor made from those, from numbers or at random."""

    def __init__(self, own: set[int]) -> None:
        super().__init__()
        self.own, self.foreign = own, False

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: dict | None = None
    ) -> object:
        result = func(*args, **kwargs or {})
        if not self.foreign and not torch.compiler.is_compiling():
            name, made = getattr(func, "__name__", ""), _tensors(result)
            if (made or name in _READS) and not name.endswith("_like"):
                given = _tensors([args, kwargs])
                self.foreign = any(t.ndim and storage_of(t) not in self.own for t in given)
                self.foreign |= name in _MAKERS and not given and _has_fractions(made[0])
            self.own.update(map(storage_of, made))
        return result


def _tensors(thing: object) -> list[Tensor]:
    def opened(part: object) -> list[object] | None:
        return None if isinstance(part, (list, tuple, dict)) and len(part) > values.MOST_LEAVES else parts_of(part)

    return [leaf for leaf in leaves(thing, opened, 4) if isinstance(leaf, Tensor)]


def _has_fractions(tensor: Tensor) -> bool:
    """Numbers that came from outside torch, such as a table's means."""
    return tensor.is_floating_point() and not is_constant(tensor)


class HookWatch:
    """Hooks go by names such as "module.on_train_start", and the module's tensors by paths that start "weights."."""

    def __init__(self, trainer: Trainer, traces: bool) -> None:
        """Only a replay `traces` what hooks read: that slows them, and could change how they compute."""
        self.trainer, self.traces = trainer, traces
        self.edits: dict[str, list[str]] = {}  # by hook; without copies of other tensors, and zeros
        self.made: dict[str, list[str]] = {}
        self.written: dict[str, list[str]] = {}  # all of those, and what got the value that it had
        self.read_data: set[str] = set()
        self._calls, self._acted = Counter[str](), Counter[tuple[str, str]]()
        self._actions = dict(users_hooks(trainer))
        self._active = False
        given = Attributes({"module": trainer.lightning_module}).found.values()
        self._given = {id(t): tensor_digest(t) for value in given for t in _tensors(value) if t.numel() > 1}
        self.patch = fit_loop.around_hooks(trainer, self._actions, self._watching)

    @contextmanager
    def _watching(self, action: str) -> Iterator[None]:
        if self._active:
            yield
            return
        hook, view = self._actions[action], Attributes(objects_of(self.trainer))
        before, versions = self._digests(view, hook), {name: version_of(t) for name, t in view.weights.items()}
        reads, self._active = _Reads(self._own(view) if self.traces else set()), True
        try:
            with reads if self.traces else nullcontext():
                yield
        finally:
            self._active = False
        view = Attributes(objects_of(self.trainer))
        after, known = self._digests(view, hook), {digest.value for digest in before.values()}
        changed = [path for path, digest in after.items() if digest.holds and digest != before.get(path)]
        touched = [f"weights.{name}" for name, t in view.weights.items() if version_of(t) != versions.get(name)]
        novel = [path for path in changed if not path.startswith("weights.") or _is_novel(view, path, after, known)]
        _extend(self.edits, hook, [path for path in novel if path in before])
        _extend(self.made, hook, [path for path in novel if path not in before])
        _extend(self.written, hook, [*changed, *touched], always=True)
        if hook.endswith(EPOCH_HOOKS):
            self._calls[hook] += 1
            self._acted.update((hook, path) for path, digest in after.items() if digest != before.get(path))
        if reads.foreign or any(after[path].holds == "array" for path in changed):
            self.read_data.add(hook)

    def occasional(self) -> dict[str, list[str]]:
        """By epoch hook, what it has not changed in every epoch. After a single one, all that changed at its start."""
        found: dict[str, list[str]] = {}
        for (hook, path), times in self._acted.items():
            if times < self._calls[hook] or (times == 1 and hook.endswith("start")):
                found.setdefault(hook, []).append(path)
        return found

    def _digests(self, view: Attributes, hook: str) -> dict[str, Digest]:
        """Of all that shapes training. A callback's own tensors do so only if it can change a batch."""
        key = hook.partition(".")[0]
        counted = {"module", key} if is_users(objects_of(self.trainer).get(key), "on_train_batch_start") else {"module"}
        found = {path: digest for path, digest in view.digests().items() if path.partition(".")[0] in counted}
        found |= {f"weights.{name}": Digest(tensor_digest(tensor), "tensor") for name, tensor in view.weights.items()}
        rates = [float(group.get("lr") or 0) for each in self.trainer.optimizers for group in each.param_groups]
        return found | {"rates": Digest(hash(tuple(rates)), "float")}

    def _own(self, view: Attributes) -> set[int]:
        """The storages of all that training has computed."""
        optimizers = self.trainer.optimizers
        held = [value for path, value in view.found.items() if not path.startswith("data.")]
        found = [tensor for value in held for tensor in _tensors(value) if not self._may_be_data(tensor)]
        found += [*view.weights.values(), *(t.grad for t in view.weights.values() if t.is_leaf and t.grad is not None)]
        found += [tensor for each in optimizers for state in each.state.values() for tensor in _tensors(state)]
        return set(map(storage_of, [*found, *trainers.finished_metrics(self.trainer).values()]))

    def _may_be_data(self, tensor: Tensor) -> bool:
        """The module came with it, does not register it, and has not changed it."""
        return (
            id(tensor) in self._given and self._given[id(tensor)] == tensor_digest(tensor) and not is_constant(tensor)
        )


def _is_novel(view: Attributes, path: str, after: Mapping[str, Digest], known: set[int]) -> bool:
    tensor = view.weights[path.removeprefix("weights.")]
    return after[path].value not in known and not (type(tensor.data) is Tensor and (tensor.is_meta or not tensor.any()))


def _extend(by_hook: dict[str, list[str]], hook: str, paths: list[str], always: bool = False) -> None:
    if paths or always:
        by_hook[hook] = list(dict.fromkeys([*by_hook.get(hook, ()), *paths]))
