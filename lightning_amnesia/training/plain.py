"""Serving a network that is no LightningModule."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.tensors import typical_weight
from lightning_amnesia.samples.batches import Batch

T = TypeVar("T")
Loss = Callable[[nn.Module, Batch], Tensor]
CANNOT_TRAIN = (
    "This method trains, and the model is no LightningModule. Use the default method, or train a new model yourself "
    "on retained(dataset, store)."
)


class PlainNetwork(LightningModule):
    """Wraps a network in a LightningModule with a `training_step`. Its tensors keep the network's own names."""

    def __init__(self, network: nn.Module, loss: Loss | None) -> None:
        super().__init__()
        self.to(typical_weight(network).device)  # while it is empty, so that only `self.device` changes
        self._plain_network = network
        self.training = network.training
        self._loss = (loss,)  # in a tuple, so that a loss which is a module does not become a layer

    @property
    def network(self) -> nn.Module:
        return self._plain_network

    @staticmethod
    def passing_network(function: Callable[..., T] | None) -> Callable[..., T] | None:
        """Wrap the user's `function` of a network, so that it can be called with a PlainNetwork."""
        return None if function is None else lambda module: function(module.network)

    def forward(self, *args: object, **kwargs: object) -> object:
        return self._plain_network(*args, **kwargs)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        (loss_function,) = self._loss
        if loss_function is not None:
            return loss_function(self._plain_network, batch)
        loss = None
        if isinstance(batch, Mapping):
            loss = getattr(self._plain_network(**batch), "loss", None)
        if not isinstance(loss, Tensor):
            raise RequestError(
                "The model is no LightningModule, and model(**batch).loss gives no loss. Put `labels` in the batch, or "
                "pass `loss`, a function of the model and a batch."
            )
        return loss

    def state_dict(self, *args: object, **kwargs: object) -> dict[str, Tensor]:  # type: ignore[override]
        return self._plain_network.state_dict(*args, **kwargs)  # type: ignore[call-overload]
