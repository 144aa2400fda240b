"""Each person's ticket, as a privacy desk has it."""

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
    if not isinstance(given, Mapping | None):
        raise RequestError("`tickets` goes from a name to its ticket: {'ann': {'ticket': 'T-1', 'received': ...}}.")
    samples, groups, found = set(named.samples), set(named.groups), list[Ticket]()
    for name, fields in (given or {}).items():
        if (name in samples) == (name in groups):
            raise RequestError(
                f"`tickets` has {listed([name])}. The request must name it once, as a sample or a group."
            )
        if not isinstance(fields, Mapping) or fields.keys() - set(FIELDS):
            raise RequestError(f"The ticket of {listed([name])} must be a dict with the keys {listed(FIELDS)}.")
        ticket, received = (str(fields.get(field) or "") for field in FIELDS)
        if max(len(ticket), len(received)) > _LONGEST:
            raise RequestError(f"The ticket of {listed([name])} is over {_LONGEST:,} characters. Give just its number.")
        name = name if isinstance(name, str) else int(name)
        found.append({"name": name, "is_group": name in groups, "ticket": ticket, "received": received, "time": now()})
    return found
