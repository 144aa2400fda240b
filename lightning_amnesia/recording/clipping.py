"""How much gradient clipping shrank a step, which a recomputed gradient must know."""

from collections.abc import Callable

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_amnesia.internals.frameworks import overrides
from lightning_amnesia.internals.tensors import local_part
from lightning_amnesia.internals.trainers import patch_clipping


class ClippingObserver:
    """Measures one gradient just before and just after: later in the step, foreach SGD adds momentum to it."""

    def __init__(self, trainer: Trainer) -> None:
        module, self._factors = trainer.lightning_module, dict[Optimizer, Tensor]()
        own = overrides(module, "configure_gradient_clipping")
        clips = own or trainer.gradient_clip_val or not module.automatic_optimization
        self._patch = patch_clipping(trainer, self._clip) if clips else None

    def _clip(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        given = next(value for value in (*args, *kwargs.values()) if isinstance(value, Optimizer))
        optimizer = getattr(given, "optimizer", given)  # Lightning's wrapper, under manual optimisation
        gradients = (p.grad for group in reversed(optimizer.param_groups) for p in reversed(group["params"]))
        gradient = next((local_part(g) for g in gradients if g is not None), None)
        before = None if gradient is None else gradient.norm()
        original(*args, **kwargs)
        if gradient is not None:
            self._factors[optimizer] = (gradient.norm() / before).nan_to_num(1.0).clamp(max=1)

    def take(self, optimizer: Optimizer) -> float:
        return float(self._factors.pop(optimizer, 1.0))

    def close(self) -> None:
        if self._patch:
            self._patch.undo()
