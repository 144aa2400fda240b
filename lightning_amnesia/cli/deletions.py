"""The commands that work on a shared list of deletions."""

import json
from argparse import Namespace
from datetime import datetime, timezone

from lightning_amnesia.cli.answer import Answer, ExitCode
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
    records = [_record("group", label, event) for label, event in standing.groups.barred.values()]
    records += [_record("sample", key, event) for key, event in standing.ids.barred.values()]
    for position, event in standing.positions.items():
        records.append(_record("position", position.place, event) | {"rows": position.rows})
    text = "".join(json.dumps(record) + "\n" for record in records)
    if not args.out:
        return Answer(text.rstrip(), records)
    try:
        args.out.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RequestError(f"Cannot write {args.out}: {error.strerror}. Choose another path.") from error
    return Answer(f"Wrote {counted(len(records), 'name')} to {printable(args.out)}", records)


def _record(kind: str, name: Id, event: Event) -> dict[str, object]:
    since = datetime.fromtimestamp(event.time // 10**9, timezone.utc)
    return {"kind": kind, "id": name, "since": since.isoformat()}


def identify(args: Namespace) -> Answer:
    rows = Deletions(local_path(args.folder)).identify(args.ids)
    return Answer(f"The list now has {counted(len(args.ids), 'id')} for {counted(rows, 'position')}.", args.ids)


def owed(args: Namespace) -> Answer:
    deletions = Deletions(local_path(args.folder))
    lines = []
    records = []
    code = ExitCode.DONE
    for path in deletions.stores():
        record: dict[str, object] = {"store": str(path), "samples": [], "groups": [], "error": None}
        try:
            store = DeltaStore(path)
            Deletions.of(store.manifest, deletions.folder)  # raises if the list has lost parts that the store knows
            samples, groups = _still_in_model(store, deletions.standing)
            record |= {"samples": samples, "groups": groups}
            text = _describe_debt(samples, groups)
            deletions.standing.check(store.registry, store.manifest)
        except (StoreError, SetupError) as error:
            record["error"] = str(error)
            text = f"cannot tell. {error}"
            code = ExitCode.STORE_FAULT
        lines.append(printable(f"{path}: {text}"))
        records.append(record)
    return Answer("\n".join(lines) or "No store uses this list.", records, code)


def _still_in_model(store: DeltaStore, standing: Standing) -> tuple[list[Id], list[Id]]:
    """Return the barred samples and groups that the store's model still holds. A group stands for its samples."""
    registry = store.registry
    held = not_removed(store, barred_samples(store.manifest, registry, standing))
    groups = [label for label in standing.groups.among(registry.groups.labels) if registry.groups[label] & held]
    outside_groups = held.difference(*(registry.groups[label] for label in groups))
    return registry.ids(sorted(outside_groups)), groups


def _describe_debt(samples: list[Id], groups: list[Id]) -> str:
    by_kind = {"groups": groups, "samples": samples}
    parts = [f"{kind} {listed(names, len(names))}" for kind, names in by_kind.items() if names]
    return f"owes a request for {' and '.join(parts)}" if parts else "owes nothing"
