"""The commands that may need the model and its data.

They import Lightning and torch, through `loading`, only once the arguments have been checked.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_amnesia.cli.answer import Answer, ExitCode
from lightning_amnesia.cli.config import read_config
from lightning_amnesia.cli.id_files import IdWithTicket, parse_id, read_ids, read_text
from lightning_amnesia.errors import AmnesiaError, RequestError
from lightning_amnesia.methods.table import options_of
from lightning_amnesia.requests import entries
from lightning_amnesia.requests.names import resolve
from lightning_amnesia.requests.tickets import FIELDS, Tickets
from lightning_amnesia.store.ids import Id, Ids, listed
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.text import counted, printable
from lightning_amnesia.unlearner import Unlearner

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

    from lightning_amnesia.audits.report import AuditReport

Options = dict[str, Any]  # keyword arguments for a method of Unlearner


class NotConfirmed(AmnesiaError):
    """The operator did not say yes."""


def plan(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    subject, _ = _read_request(args, store)
    lines = []
    data = {}
    if subject.samples or subject.groups:
        options = {}
        if args.data or args.config:  # the plan then shows the rows
            from lightning_amnesia.cli.loading import Project

            options = _id_options(args, store.registry)
            options["data"] = Project(None, args.config, store.manifest.training.project).data(args.data)
        found = Unlearner(args.store).plan(subject.samples, groups=subject.groups, method=args.method, **options)
        lines.append(str(found))
        data = found.to_dict()
    if args.record_unknown:
        data |= {"absent_samples": subject.absent_samples, "absent_groups": subject.absent_groups}
    if absent := [*subject.absent_groups, *subject.absent_samples]:
        lines.append(f"Not in the recorded data: {listed(absent)}")
    return Answer("\n".join(lines), data)


def adopt(args: Namespace) -> None:
    checkpoint = _find_checkpoint_and_config(args, None)
    from lightning_amnesia.cli.loading import Project

    project = Project(args.model, args.config)
    id_options = _id_options(args, known=())
    Unlearner.adopt(
        args.store,
        project.trained(checkpoint),
        data=project.data(args.data),
        steps=args.steps,
        groups=_ids_of_rows(args.groups, known=()),
        checkpoints=[*args.earlier, checkpoint],
        model_factory=project.untrained,
        deletions=args.deletions,
        trainer_kwargs=project.trainer_options(),
        **id_options,
    )


def forget(args: Namespace) -> Answer:
    store = DeltaStore(args.store)
    unlearner = Unlearner(args.store)
    subject, tickets = _read_request(args, store)
    checkpoint = _find_checkpoint_and_config(args, store)
    model, options = _load_model_and_options(args, store, checkpoint)
    if not args.yes and (subject.samples or subject.groups):
        shared = {name: options[name] for name in ("data", "validation", "sample_ids", "ids_from_batch", "check_data")}
        method = "amnesiac" if args.method == "amnesiac" else "auto"
        print(unlearner.plan(subject.samples, groups=subject.groups, model=model, method=method, **shared))
    offered: Receipt | None = None

    def confirm(result: Receipt) -> bool:
        nonlocal offered
        offered = result
        if not args.yes:
            _ask_to_commit(result)
        return True

    try:
        receipt = unlearner.unlearn(
            model,
            subject.samples + subject.absent_samples,
            groups=subject.groups + subject.absent_groups,
            accept=args.accept,
            confirm=confirm,
            note=args.note,
            tickets=tickets,
            record_unknown=args.record_unknown,
            loaded_from=checkpoint,
            **options,
        )
    except BaseException:  # if the commit came first, the request stands, even after Ctrl-C
        new_receipts = DeltaStore(args.store).receipts()[len(store.manifest.requests) :]
        committed = [new for new in new_receipts if offered and new.weights_after == offered.weights_after]
        if not committed:
            raise
        receipt = committed[0]
    code = ExitCode.STORE_FAULT if receipt.erasure.unfinished else ExitCode.DONE
    return Answer(str(receipt), receipt.to_dict(), code)


def _ask_to_commit(result: Receipt) -> None:
    """Print a result that is not committed yet, and raise NotConfirmed unless the operator answers yes."""
    if result.validation:
        print("Validation loss: {before:.4g} before, {after:.4g} after.".format(**result.validation))
    for name, check in result.checks.items():
        print(f"Check {name}{' (accepted)' if name in result.accepted else ''}: {printable(check)}")
    for warning in result.warnings:
        print(f"Warning: {printable(warning)}")
    absent = [*result.absent_groups, *result.absent_samples]
    for title, ids in (("Groups", result.groups), ("Samples", result.samples), ("Not in the recorded data", absent)):
        if ids:
            print(f"{title}: {listed(ids)}")
    question = f"Commit --method {result.method} for {counted(len(result.samples), 'sample')} and erase their updates?"
    print(f"{question if result.samples else 'Record that?'} This cannot be undone. [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise NotConfirmed("Not confirmed, so nothing changed. Answer y, or pass --yes.")


def rehearse(args: Namespace) -> Answer:
    _check_report_paths(args)
    store = DeltaStore(args.store)
    model, options = _load_model_and_options(args, store, _find_checkpoint_and_config(args, store))
    return _save_report(args, Unlearner(args.store).rehearse(model, count=args.count, size=args.size, **options))


def audit(args: Namespace) -> Answer:
    store = DeltaStore(args.store) if args.store else None
    loaders = args.forget, args.retain, args.unseen
    if (store and any(loaders)) or (not store and not all(loaders)):
        args.parser.error("name a store, or else give --forget, --retain and --unseen")
    checkpoint = _find_checkpoint_and_config(args, store)
    _check_report_paths(args)
    import torch

    from lightning_amnesia.audits import auditor
    from lightning_amnesia.cli.loading import Project, build_object, import_object

    project = Project(args.model, args.config, store.manifest.training.project if store else None)
    model = project.trained(checkpoint)
    options: Options = {
        "reference": [project.trained(path) for path in args.reference] or None,
        "original": args.original and project.trained(args.original),
        "shadows": args.shadows and build_object(args.shadows),
        "predict": args.predict and import_object(args.predict),
        "comeback": args.comeback,
        "device": args.device or ("cuda" if torch.cuda.is_available() else None),
        "datamodule": args.datamodule and build_object(args.datamodule),
        "precision": args.precision,
        "batch_size": args.batch_size,
    }
    if store:
        options |= _id_options(args, store.registry)
        options["data"] = project.data(args.data)
        options["validation"] = args.validation and build_object(args.validation)
        groups = [parse_id(text, store.registry.groups) for text in args.group]
        ids = [parse_id(text, store.registry) for text in args.ids]
        report = Unlearner(args.store).audit(model, ids, groups=groups, **options)
    else:
        options |= {name: build_object(getattr(args, name)) for name in ("forget", "retain", "unseen")}
        report = auditor.audit(model, **options)
    if args.tensorboard:
        report.to_tensorboard(args.tensorboard)
    return _save_report(args, report)


def _check_report_paths(args: Namespace) -> None:
    for path in args.out:
        if path.suffix.lower() not in (".html", ".json"):
            args.parser.error(f"--out {printable(path)} must end in .html or .json")


def _save_report(args: Namespace, report: "AuditReport") -> Answer:
    from lightning_amnesia.audits.verdict import Verdict

    for path in args.out:
        report.save(path)
    code = ExitCode.DONE if report.verdict == Verdict.CONSISTENT else ExitCode.AUDIT_FAILED
    return Answer(str(report), report.to_dict(), code)


def _read_request(args: Namespace, store: DeltaStore) -> tuple[Subject, Tickets]:
    """Return the samples and groups that the arguments and their files name, and each one's ticket."""
    registry = store.registry
    read = partial(read_ids, column=args.column, allow_unknown=args.record_unknown)
    ids: list[IdWithTicket] = [(parse_id(text, registry), {}) for text in args.ids]
    ids += [row for path in args.ids_file for row in read(path, registry)]
    groups: list[IdWithTicket] = [(parse_id(text, registry.groups), {}) for text in args.group]
    groups += [row for path in args.groups_file for row in read(path, registry.groups, of_groups=True)]
    subject = Subject([key for key, _ in ids], [label for label, _ in groups])
    if args.record_unknown:
        subject = entries.with_absent_apart(store, subject)
    if subject.samples or subject.groups or not (subject.absent_samples or subject.absent_groups):
        resolve(store, subject.samples, subject.groups)  # refuses unknown ids, or none, before the model is loaded
    return subject, _join_tickets(args, ids + groups)


def _join_tickets(args: Namespace, rows: list[IdWithTicket]) -> Tickets:
    """Return one ticket for each name, joining those of somebody who asked twice. Options fill what a row lacks."""
    from_options = {field: value for field in FIELDS if (value := getattr(args, field, None))}
    by_name: dict[Id, list[dict[str, str]]] = defaultdict(list)
    for name, from_row in rows:
        ticket = from_options | from_row
        if ticket and ticket not in by_name[name]:
            by_name[name].append(ticket)
    return {
        name: {field: " and ".join(ticket[field] for ticket in tickets if field in ticket) for field in FIELDS}
        for name, tickets in by_name.items()
    }


def _find_checkpoint_and_config(args: Namespace, store: DeltaStore | None) -> Path:
    """Return --checkpoint or the store's newest. Without --model or --config, set `args.config` to the last fit's."""
    parser: ArgumentParser = args.parser
    checkpoint = args.checkpoint or (store and _newest_checkpoint(store))
    if not checkpoint:
        parser.error("--checkpoint is needed: the newest weights")
    if not args.model and not args.config:
        recorded = store.manifest.training.project.get("config") if store else None
        if not recorded:
            parser.error("--model or --config is needed, to build the model")
        if not os.path.exists(recorded):
            raise RequestError(f"The last fit's config, {recorded}, is gone. Pass a copy of it as --config.")
        args.config = Path(recorded)
    if args.config:
        read_config(args.config)  # refuses a broken one before torch is loaded
    return checkpoint


def _newest_checkpoint(store: DeltaStore) -> Path | None:
    """Return the store's own checkpoint if it is current, or else the newest that a fit saved since the last request.

    That one may be older than the last step. The request itself decides whether that does harm.
    """
    if store.checkpoint_is_newest:
        return store.checkpoint
    content = store.manifest
    before_last_request = [known.serial for known in content.known_weights if known.request < len(content.requests)]
    last_outdated = max(before_last_request, default=-1)
    candidates = [
        (serial, path)
        for path, serial in content.checkpoints.items()
        if serial > last_outdated and serial in store.lineage and os.path.exists(path)
    ]
    return Path(max(candidates)[1]) if candidates else None


def _load_model_and_options(args: Namespace, store: DeltaStore, checkpoint: Path) -> tuple["LightningModule", Options]:
    """Return the trained model, and the arguments that `unlearn` and `rehearse` share."""
    from lightning_amnesia.cli.loading import Project, build_object, import_object

    project = Project(args.model, args.config, store.manifest.training.project)
    options = _id_options(args, store.registry)
    score = import_object(args.score) if args.score else None
    if args.score and not callable(score):
        raise RequestError(f"`score` is a {type(score).__name__}. Name a function of the model that returns a number.")
    model = project.trained(checkpoint)
    options |= {
        "method": args.method,
        "repair": args.repair,
        "strength": args.strength,
        "tolerance": args.tolerance,
        "score": score,
        "data": project.data(args.data),
        "check_data": not args.no_check_data,
        "validation": args.validation and build_object(args.validation),
        "predict": args.predict and import_object(args.predict),
        "finish": import_object(args.finish) if args.finish else project.finish(),
        "unrelated": args.unrelated,
        "trainer_kwargs": {"accelerator": args.accelerator} if args.accelerator else {},
    }
    if "model_factory" in options_of(args.method):  # an exact method may run, which needs training's callbacks too
        options["model_factory"] = project.untrained
        options["trainer_kwargs"]["callbacks"] = project.callbacks(type(model))
    return model, options


def _id_options(args: Namespace, known: Container[Id]) -> Options:
    """Return `sample_ids` and `ids_from_batch`. The second is an index, an imported function or a key."""
    from lightning_amnesia.cli.loading import import_object

    from_batch = args.ids_from_batch
    if from_batch and from_batch.lstrip("-").isdecimal():
        from_batch = int(from_batch)
    elif from_batch and _is_import_path(from_batch):
        from_batch = import_object(from_batch)
    return {"sample_ids": _ids_of_rows(args.sample_ids, known), "ids_from_batch": from_batch}


def _ids_of_rows(option: str | None, known: Container[Id]) -> Ids | None:
    """Return an id or label for each row, from a file or an import path. Any other text names a column, and stays."""
    from lightning_amnesia.cli.loading import build_object

    if option and Path(option).is_file():
        return [parse_id(line.strip(), known) for line in read_text(Path(option)).split("\n") if line.strip()]
    return build_object(option) if option and _is_import_path(option) else option


def _is_import_path(text: str) -> bool:
    return ":" in text or "." in text
