"""Checking the `tickets` of a request: each person's ticket number, and the date on which it was received."""

from collections.abc import Mapping

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.manifest import Ticket
from lightning_amnesia.store.receipt import Subject
from lightning_amnesia.text import now

FIELDS = "ticket", "received"
Tickets = Mapping[Id, Mapping[str, object]]
_LONGEST = 1000


def tickets_of(given: Tickets | None, named: Subject) -> list[Ticket]:
    """Return the user's tickets as the store keeps them. Raises for a name that the request does not have."""
    if given is None:
        return []
    if not isinstance(given, Mapping):
        raise RequestError("`tickets` must map each name to its ticket: {'ann': {'ticket': 'T-1', 'received': ...}}.")
    samples = set(named.samples)
    groups = set(named.groups)
    tickets = []
    for name, fields in given.items():
        shown = listed([name])
        if (name in samples) == (name in groups):
            raise RequestError(f"`tickets` has {shown}. The request must name it once, as a sample or a group.")
        if not isinstance(fields, Mapping) or fields.keys() - set(FIELDS):
            raise RequestError(f"The ticket of {shown} must be a dict with the keys {listed(FIELDS)}.")
        ticket = str(fields.get("ticket") or "")
        received = str(fields.get("received") or "")
        if max(len(ticket), len(received)) > _LONGEST:
            raise RequestError(f"The ticket of {shown} is over {_LONGEST:,} characters. Give just its number.")
        key = name if isinstance(name, str) else int(name)  # JSON cannot hold a NumPy integer
        tickets.append(Ticket(name=key, is_group=name in groups, ticket=ticket, received=received, time=now()))
    return tickets
