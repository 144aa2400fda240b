"""The built-in methods by name, and making a method from a request's options."""

from collections.abc import Mapping
from dataclasses import fields

from lightning_amnesia.errors import RequestError
from lightning_amnesia.methods.amnesiac.method import Amnesiac
from lightning_amnesia.methods.auto import Auto
from lightning_amnesia.methods.base import Method
from lightning_amnesia.methods.finetune import Finetune
from lightning_amnesia.methods.relabel.method import Relabel
from lightning_amnesia.methods.retrain import Retrain
from lightning_amnesia.methods.rewind import Rewind
from lightning_amnesia.store.ids import listed

Kind = type[Method] | type[Auto]
METHODS: dict[str, Kind] = {kind.name: kind for kind in (Amnesiac, Relabel, Finetune, Retrain, Rewind)}
METHODS[Auto.name] = Auto


def kind_of(method: object) -> Kind:
    """Return the method's class, given its name or the class itself."""
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]
    if not isinstance(method, type) or not issubclass(method, Method):
        raise RequestError(f"The method {method!r} is unknown. Choose from {listed(METHODS)}, or a subclass of Method.")
    name = getattr(method, "name", None)
    if not name or not hasattr(method, "description") or METHODS.get(name, method) is not method:
        raise RequestError(f"Give {method.__name__} a `name` of its own and a `description`: receipts show both.")
    return method


def options_of(method: object) -> list[str]:
    """Return the names of the method's options."""
    return [field.name for field in fields(kind_of(method))]


def make_method(method: object, options: Mapping[str, object]) -> Method | Auto:
    """Return an instance of the method with these options. An option that is None counts as not given."""
    kind = kind_of(method)
    valid = options_of(method)
    given = {name: value for name, value in options.items() if value is not None}
    if unknown := [name for name in given if name not in valid]:
        known = f"Its options are {listed(valid, len(valid))}" if valid else "It takes no options"
        raise RequestError(f"The method {kind.name!r} has no option {listed(unknown)}. {known}.")
    return kind(**given)  # type: ignore[arg-type]
