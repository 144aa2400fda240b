"""Giving the user's model the state of the fresh one that was trained in its place."""

from collections.abc import Callable, Collection

from torch import nn

from lightning_amnesia.internals.tensors import buffer_slots
from lightning_amnesia.recording import fit_state
from lightning_amnesia.recording.attributes import Attributes
from lightning_amnesia.weights import tensors_of


def hand_over(fresh: nn.Module, model: nn.Module, learnt: Collection[str]) -> Callable[[], None]:
    """Its tensors and extra state, and the attributes that training changes. Returns what undoes all but the values."""
    source, target = Attributes({"module": fresh}), Attributes({"module": model})
    slots = [(buffer_slots(part), dict(buffer_slots(part))) for part in model.modules()]
    extra_state, put_back = fit_state.extra_state_of(model), target.keep(learnt)
    target.take(source, learnt)
    fit_state.load_weights(model, tensors_of(fresh), fit_state.extra_state_of(fresh))

    def undo() -> None:
        for buffers, before in slots:
            buffers.update(before)
        fit_state.load_weights(model, {}, extra_state)
        put_back()

    return undo
