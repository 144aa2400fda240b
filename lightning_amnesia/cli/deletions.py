"""The commands for a list of deletions."""

import json
from argparse import Namespace
from datetime import datetime, timezone

from lightning_amnesia.cli.answer import Answer
from lightning_amnesia.errors import RequestError, SetupError, StoreError
from lightning_amnesia.store.deletions import Deletions, Event, owed
from lightning_amnesia.store.disk import local_path
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.text import counted, printable


def export(args: Namespace) -> Answer:
    standing = Deletions(local_path(args.folder)).standing
    lines = [_line("group", label, event) for label, event in standing.groups]
    lines += [_line("sample" if event.rows is None else "position", key, event) for key, event in standing.samples]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    if not args.out:
        return Answer(text.rstrip(), lines)
    try:
        args.out.write_text(text, encoding="utf-8")
    except OSError as error:
        raise RequestError(f"Cannot write {args.out}: {error.strerror}. Choose another path.") from error
    return Answer(f"Wrote {counted(len(lines), 'name')} to {printable(args.out)}", lines)


def _line(kind: str, name: Id, event: Event) -> dict[str, object]:
    since = datetime.fromtimestamp(event.time // 10**9, timezone.utc).isoformat()
    return {"kind": kind, "id": name, "since": since} | ({"rows": event.rows} if kind == "position" else {})


def owing(args: Namespace) -> Answer:
    shared, lines, found = Deletions(local_path(args.folder)), [], []
    for path in shared.stores():
        entry: dict[str, object] = {"store": str(path), "samples": [], "groups": [], "error": None}
        try:
            store = DeltaStore(path)
            seen = store.index.seen(store.lineage, store.registry.size)
            samples, groups = owed(shared.standing, store.manifest, store.registry, seen)
            entry |= {"samples": samples, "groups": groups}
            named = [
                f"{kind} {listed(names, len(names))}"
                for kind, names in (("groups", groups), ("samples", samples))
                if names
            ]
            text = f"owes a request for {' and '.join(named)}" if named else "owes nothing"
            shared.standing.check(store.registry)
        except (StoreError, SetupError) as error:
            entry["error"], text = str(error), f"cannot tell. {error}"
        lines.append(printable(f"{path}: {text}"))
        found.append(entry)
    return Answer(
        "\n".join(lines) or "No store uses this list.", found, 3 if any(each["error"] for each in found) else 0
    )
