"""The ways to serve a request. Importing them loads neither torch nor Lightning: `amnesia plan` needs this table."""

from lightning_amnesia.methods.amnesiac import Amnesiac
from lightning_amnesia.methods.base import Method
from lightning_amnesia.methods.finetune import Finetune
from lightning_amnesia.methods.relabel import Relabel
from lightning_amnesia.methods.retrain import Retrain
from lightning_amnesia.methods.rewind import Rewind

METHODS: dict[str, Method] = {
    method.name: method for method in (Amnesiac(), Relabel(), Finetune(), Retrain(), Rewind())
}
