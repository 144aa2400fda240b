"""The commands for a list of deletions."""

import json
from argparse import Namespace
from datetime import datetime, timezone

from lightning_amnesia.cli.answer import Answer
from lightning_amnesia.errors import RequestError, SetupError, StoreError
from lightning_amnesia.requests.certificate import not_removed
from lightning_amnesia.store.deletions import Deletions
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.standing import Event, Standing, barred_samples
from lightning_amnesia.text import counted, printable


def export(args: Namespace) -> Answer:
    standing = Deletions(local_path(args.folder)).standing
    lines = [_line("group", label, event) for label, event in standing.groups.barred.values()]
    lines += [_line("sample", key, event) for key, event in standing.ids.barred.values()]
    lines += [_line("position", each.place, event) | {"rows": each.rows} for each, event in standing.positions.items()]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    if not args.out:
        return Answer(text.rstrip(), lines)
    try:
        args.out.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RequestError(f"Cannot write {args.out}: {error.strerror}. Choose another path.") from error
    return Answer(f"Wrote {counted(len(lines), 'name')} to {printable(args.out)}", lines)


def _line(kind: str, name: Id, event: Event) -> dict[str, object]:
    return {"kind": kind, "id": name, "since": datetime.fromtimestamp(event.time // 10**9, timezone.utc).isoformat()}


def identify(args: Namespace) -> Answer:
    rows = Deletions(local_path(args.folder)).identify(args.ids)
    return Answer(f"The list now has {counted(len(args.ids), 'id')} for {counted(rows, 'position')}.", args.ids)


def owing(args: Namespace) -> Answer:
    shared, lines, found = Deletions(local_path(args.folder)), [], []
    for path in shared.stores():
        entry: dict[str, object] = {"store": str(path), "samples": [], "groups": [], "error": None}
        try:
            store = DeltaStore(path)
            Deletions.of(store.manifest, shared.folder)  # the store may know of parts that the list has lost
            samples, groups = _owed(store, shared.standing)
            entry |= {"samples": samples, "groups": groups}
            kinds = {"groups": groups, "samples": samples}
            named = [f"{kind} {listed(names, len(names))}" for kind, names in kinds.items() if names]
            text = f"owes a request for {' and '.join(named)}" if named else "owes nothing"
            shared.standing.check(store.registry, store.manifest)
        except (StoreError, SetupError) as error:
            entry["error"], text = str(error), f"cannot tell. {error}"
        lines.append(printable(f"{path}: {text}"))
        found.append(entry)
    code = 3 if any(each["error"] for each in found) else 0
    return Answer("\n".join(lines) or "No store uses this list.", found, code)


def _owed(store: DeltaStore, standing: Standing) -> tuple[list[Id], list[Id]]:
    """Return the barred samples and groups that the store's model still holds."""
    registry = store.registry
    held = not_removed(store, barred_samples(store.manifest, registry, standing))
    groups = [label for label in standing.groups.among(registry.groups.labels) if registry.groups[label] & held]
    return registry.ids(sorted(held.difference(*(registry.groups[label] for label in groups)))), groups
