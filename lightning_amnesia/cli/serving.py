"""The commands that may need the model and its data. Only they import Lightning and torch, and only then."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_amnesia.cli.answer import Answer
from lightning_amnesia.cli.config import read_config
from lightning_amnesia.cli.id_files import read_ids, read_text, typed
from lightning_amnesia.errors import (
    AmnesiaError,
    RequestError,
)
from lightning_amnesia.methods.table import options_of
from lightning_amnesia.requests import entries
from lightning_amnesia.requests.names import resolve
from lightning_amnesia.requests.tickets import FIELDS, Tickets
from lightning_amnesia.store.ids import Id, listed
from lightning_amnesia.store.reader import DeltaStore
from lightning_amnesia.store.receipt import Receipt, Subject
from lightning_amnesia.text import counted, printable
from lightning_amnesia.unlearner import Unlearner

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

    from lightning_amnesia.audits.report import AuditReport


class NotConfirmed(AmnesiaError):
    """The operator did not say yes."""


def _subject(args: Namespace, store: DeltaStore) -> tuple[Subject, Tickets]:
    registry, typed_in = store.registry, {name: value for name in FIELDS if (value := getattr(args, name, None))}
    read = partial(read_ids, column=args.column, unknown_too=args.record_unknown)
    ids = [(typed(text, registry), dict[str, str]()) for text in args.ids]
    ids += [row for path in args.ids_file for row in read(path, registry)]
    groups = [(typed(text, registry.groups), dict[str, str]()) for text in args.group]
    groups += [row for path in args.groups_file for row in read(path, registry.groups, of_groups=True)]
    subject, rows = (
        Subject([key for key, _ in ids], [label for label, _ in groups]),
        defaultdict[Id, list[dict[str, str]]](list),
    )
    for name, fields in (*ids, *groups):
        if (fields := typed_in | fields) and fields not in rows[name]:
            rows[name].append(fields)
    tickets = {  # somebody may have asked twice
        name: {field: " and ".join(row[field] for row in own if field in row) for field in FIELDS}
        for name, own in rows.items()
    }
    if args.record_unknown:
        subject = entries.with_absent_apart(store, subject)
    if subject.samples or subject.groups or not (subject.absent_samples or subject.absent_groups):
        resolve(store, subject.samples, subject.groups)  # unknown ids are refused before the model is loaded
    return subject, tickets


def plan(args: Namespace) -> Answer:
    subject, lines, data = _subject(args, DeltaStore(args.store))[0], [], {}
    if subject.samples or subject.groups:
        plan = Unlearner(args.store).plan(subject.samples, groups=subject.groups, method=args.method, **_rows(args))
        lines, data = [str(plan)], plan.to_dict()
    if args.record_unknown:
        data |= {"absent_samples": subject.absent_samples, "absent_groups": subject.absent_groups}
    if absent := [*subject.absent_groups, *subject.absent_samples]:
        lines.append(f"Not in the recorded data: {listed(absent)}")
    return Answer("\n".join(lines), data)


def _rows(args: Namespace) -> dict[str, Any]:
    """What `plan` needs to show the rows."""
    if not args.data and not args.config:
        return {}
    from lightning_amnesia.cli.loading import Project

    store = DeltaStore(args.store)
    ids, how = _ids(args, store.registry)
    return {
        "data": Project(None, args.config, store.manifest.training.project).data(args.data),
        "sample_ids": ids,
        "ids_from_batch": how,
    }


def _ids(args: Namespace, known: Container[Id]) -> tuple[Any, Any]:
    from lightning_amnesia.cli.loading import imported

    how, ids = args.ids_from_batch, args.sample_ids
    if how is not None:
        how = int(how) if how.lstrip("-").isdecimal() else imported(how) if ":" in how or "." in how else how
    return _for_each_row(ids, known), how


def _for_each_row(given: str | None, known: Container[Id]) -> Any:
    """From a file with one a line, from MODULE:NAME, or else a column's name."""
    from lightning_amnesia.cli.loading import made

    if given is not None and Path(given).is_file():
        return [typed(line.strip(), known) for line in read_text(Path(given)).split("\n") if line.strip()]
    return made(given) if given and (":" in given or "." in given) else given


def adopt(args: Namespace) -> None:
    checkpoint = _required(args, None)
    from lightning_amnesia.cli.loading import Project

    project, (ids, how) = Project(args.model, args.config), _ids(args, ())
    Unlearner.adopt(
        args.store,
        project.trained(checkpoint),
        data=project.data(args.data),
        steps=args.steps,
        sample_ids=ids,
        groups=_for_each_row(args.groups, ()),
        checkpoints=[*args.earlier, checkpoint],
        model_factory=partial(project.untrained, checkpoint),
        ids_from_batch=how,
        deletions=args.deletions,
        trainer_kwargs=project.trainer_options(),
    )


def _training(args: Namespace, store: DeltaStore) -> tuple["LightningModule", Path, dict[str, Any]]:
    """The model, its checkpoint, and the arguments that `unlearn` and `rehearse` share."""
    checkpoint = _required(args, store)
    from lightning_amnesia.cli.loading import Project, imported, made

    project = Project(args.model, args.config, store.manifest.training.project)
    ids, how = _ids(args, store.registry)
    options = {name: getattr(args, name) for name in ("method", "repair", "strength", "tolerance")}
    score = imported(args.score) if args.score else None
    if args.score and not callable(score):
        raise RequestError(f"`score` is a {type(score).__name__}. Name a function of the model that returns a number.")
    model = project.trained(checkpoint)
    options |= {
        "score": score,
        "data": project.data(args.data),
        "check_data": not args.no_check_data,
        "validation": args.validation and made(args.validation),
        "sample_ids": ids,
        "ids_from_batch": how,
        "predict": args.predict and imported(args.predict),
        "model_factory": partial(project.untrained, checkpoint) if "model_factory" in options_of(args.method) else None,
        "finish": imported(args.finish) if args.finish else project.finish(),
        "unrelated": args.unrelated,
        "trainer_kwargs": {"accelerator": args.accelerator} if args.accelerator else {},
    }
    if options["model_factory"]:  # an exact method may run, and needs training's callbacks
        options["trainer_kwargs"]["callbacks"] = project.callbacks(type(model))
    return model, checkpoint, options


def forget(args: Namespace) -> Answer:
    store, unlearner = DeltaStore(args.store), Unlearner(args.store)
    subject, tickets = _subject(args, store)
    model, checkpoint, options = _training(args, store)
    if not args.yes and (subject.samples or subject.groups):
        shown = {name: options[name] for name in ("data", "validation", "sample_ids", "ids_from_batch", "check_data")}
        shown["method"] = args.method if args.method == "amnesiac" else "auto"
        print(unlearner.plan(subject.samples, groups=subject.groups, model=model, **shown))
    options |= {"loaded_from": checkpoint, "note": args.note, "record_unknown": args.record_unknown}
    options |= {"accept": args.accept, "tickets": tickets}
    ids, groups = subject.samples + subject.absent_samples, subject.groups + subject.absent_groups
    made: list[Receipt] = []

    def confirm(result: Receipt) -> bool:
        made.append(result)
        return args.yes or _confirm(result)

    try:
        receipt = unlearner.unlearn(model, ids, groups=groups, confirm=confirm, **options)
    except BaseException:  # whatever comes after the commit, Ctrl-C too, the request stands
        committed = DeltaStore(args.store).receipts()[len(store.manifest.requests) :]
        if not (own := [each for each in committed if made and each.weights_after == made[-1].weights_after]):
            raise
        receipt = own[0]
    return Answer(str(receipt), receipt.to_dict(), 3 if receipt.erasure.unfinished else 0)


def _required(args: Namespace, store: DeltaStore | None) -> Path:
    """The checkpoint, if there is one and a way to build its model. What the options leave open, the store may know."""
    parser: ArgumentParser = args.parser
    if not (checkpoint := args.checkpoint or (store and _newest_checkpoint(store))):
        parser.error("--checkpoint is needed: the newest weights")
    if not args.model and not args.config:
        if not (recorded := store and store.manifest.training.project.get("config")):
            parser.error("--model or --config is needed, to build the model")
        if not os.path.exists(recorded):
            raise RequestError(f"The last fit's config, {recorded}, is gone. Pass a copy of it as --config.")
        args.config = Path(recorded)
    if args.config:
        read_config(args.config)  # a broken one is refused before torch is loaded
    return checkpoint


def _newest_checkpoint(store: DeltaStore) -> Path | None:
    """If it is older than the last step, the request itself decides whether that does harm."""
    if store.checkpoint_is_newest:
        return store.checkpoint
    served = max(
        (known.serial for known in store.manifest.known_weights if known.request < len(store.manifest.requests)),
        default=-1,
    )
    saved = [(serial, path) for path, serial in store.manifest.checkpoints.items() if serial > served]
    found = [(serial, path) for serial, path in saved if serial in store.lineage and os.path.exists(path)]
    return Path(max(found)[1]) if found else None


def _confirm(result: Receipt) -> bool:
    """The request has run by now, and nothing is committed yet."""
    if result.validation:
        print("Validation loss: {before:.4g} before, {after:.4g} after.".format(**result.validation))
    for name, check in result.checks.items():
        print(f"Check {name}{' (accepted)' if name in result.accepted else ''}: {printable(check)}")
    for warning in result.warnings:
        print(f"Warning: {printable(warning)}")
    absent = [*result.absent_groups, *result.absent_samples]
    for name, ids in (("Groups", result.groups), ("Samples", result.samples), ("Not in the recorded data", absent)):
        if ids:
            print(f"{name}: {listed(ids)}")
    question = f"Commit --method {result.method} for {counted(len(result.samples), 'sample')} and erase their updates?"
    print(f"{question if result.samples else 'Record that?'} This cannot be undone. [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise NotConfirmed("Not confirmed, so nothing changed. Answer y, or pass --yes.")
    return True


def rehearse(args: Namespace) -> Answer:
    _check_reports(args)
    model, _, options = _training(args, DeltaStore(args.store))
    return _report(args, Unlearner(args.store).rehearse(model, count=args.count, size=args.size, **options))


def audit(args: Namespace) -> Answer:
    store, loaders = DeltaStore(args.store) if args.store else None, (args.forget, args.retain, args.unseen)
    if any(loaders) if store else not all(loaders):
        args.parser.error("name a store, or else give --forget, --retain and --unseen")
    checkpoint = _required(args, store)
    _check_reports(args)
    import torch

    from lightning_amnesia.audits import auditor
    from lightning_amnesia.cli.loading import Project, imported, made

    project = Project(args.model, args.config, store.manifest.training.project if store else None)
    model = project.trained(checkpoint)
    options: dict[str, Any] = {
        "reference": [project.trained(path) for path in args.reference] or None,
        "original": args.original and project.trained(args.original),
        "shadows": args.shadows and made(args.shadows),
        "predict": args.predict and imported(args.predict),
        "comeback": args.comeback,
        "device": args.device or ("cuda" if torch.cuda.is_available() else None),
        "datamodule": args.datamodule and made(args.datamodule),
        "precision": args.precision,
        "batch_size": args.batch_size,
    }
    if store:
        options["sample_ids"], options["ids_from_batch"] = _ids(args, store.registry)
        options |= {"data": project.data(args.data), "validation": args.validation and made(args.validation)}
        groups = [typed(text, store.registry.groups) for text in args.group]
        ids = [typed(text, store.registry) for text in args.ids]
        report = Unlearner(args.store).audit(model, ids, groups=groups, **options)
    else:
        report = auditor.audit(
            model, forget=made(args.forget), retain=made(args.retain), unseen=made(args.unseen), **options
        )
    if args.tensorboard:
        report.to_tensorboard(args.tensorboard)
    return _report(args, report)


def _check_reports(args: Namespace) -> None:
    if wrong := [path for path in args.out if path.suffix.lower() not in (".html", ".json")]:
        args.parser.error(f"--out {printable(wrong[0])} must end in .html or .json")


def _report(args: Namespace, report: "AuditReport") -> Answer:
    from lightning_amnesia.audits.verdict import Verdict

    for path in args.out:
        report.save(path)
    return Answer(str(report), report.to_dict(), 0 if report.verdict == Verdict.CONSISTENT else 6)
