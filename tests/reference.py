"""Writes the last part of docs/reference.md from the docstrings and the command's parser: make reference"""

import argparse
import dataclasses
import enum
import inspect
import re
from pathlib import Path

import lightning as L

import lightning_amnesia
from lightning_amnesia.cli.arguments import build_parser
from lightning_amnesia.methods.table import METHODS

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
FIRST = ["AmnesiacCallback", "Unlearner", "Plan", "Receipt", "DeltaStore", "ForgettingMetrics", "audit", "invert"]
INTERNAL = {  # members that only the package's other modules call
    "AmnesiacCallback": {"before_checkpoint", "checkpoint_removed"},
    "DeltaStore": {"retrying", "check_files", "lineage", "registry"},
    "Receipt": {"note_unfinished_erasure", "to_bytes"},
    "Check": {"unknown"},
    "Session": {"close"},
    "ShadowModels": {"holds", "prepare", "lira_scores", "shadow_scores"},
}
HEAD = "## Classes and functions\n"
NOTE = "`make reference` writes the rest of this page from the source, and a test checks that it is current."


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def call(name, function):
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name not in ("self", "cls")
    ]
    return f"`{name}{inspect.Signature(bare)}`"


def described(name, thing):
    """A docstring, with its Args as a table."""
    assert thing.__doc__, f"{name} needs a docstring"
    text, _, arguments = inspect.cleandoc(thing.__doc__).partition("\n\nArgs:\n")
    text = re.sub(r"docs/reference\.md", "[Requests](#requests)", text)
    rows = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE)
    unknown = rows and {argument for argument, _ in rows} - set(inspect.signature(thing).parameters)
    assert not unknown, f"{name} has no argument {unknown}"
    rows = [[f"`{argument}`", " ".join(meaning.split())] for argument, meaning in rows]
    return [text, table(["Argument", "Meaning"], rows)] if rows else [text]


def fields(kind):
    comments = dict(re.findall(r"^    (\w+): .*  # (.*)", inspect.getsource(kind), re.MULTILINE))
    names = [each.name for each in dataclasses.fields(kind) if each.compare]
    rows = [[f"`{name}`", comments[name]] for name in names if name in comments]
    if "describes each field" in kind.__doc__:
        rows = []
    plain = ", ".join(f"`{name}`" for name in names if not rows or name not in comments)
    if not rows:
        return [f"Fields: {plain}."]
    described_fields = table(["Field", "Meaning"], rows)
    return [f"Fields: {plain}, and:", described_fields] if plain else [described_fields]


def members(name, kind):
    parts, rows = [], []
    for key, member in vars(kind).items():
        member = member.__func__ if isinstance(member, classmethod) else member
        if key.startswith("_") or key in INTERNAL.get(name, ()) or hasattr(L.Callback, key):
            continue
        if inspect.isfunction(member) and "Args:" in (member.__doc__ or ""):
            parts += [f"### `{name}.{key}`", call(key, member), *described(key, member)]
        elif inspect.isfunction(member) or hasattr(member, "__get__"):
            title = call(key, member) if inspect.isfunction(member) else f"`{key}`"
            rows.append([title, " ".join(described(f"{name}.{key}", member)[0].split())])
    return [table(["Member", "Meaning"], rows), *parts] if rows else parts


def section(name):
    thing = getattr(lightning_amnesia, name)
    if inspect.isfunction(thing):
        return [call(name, thing), *described(name, thing)]
    if issubclass(thing, enum.Enum):
        return [*described(name, thing), table(["Member", "Text"], [[f"`{e.name}`", e.value] for e in thing])]
    if name in ("Method", "Session"):  # users call neither
        return [*described(name, thing), *members(name, thing)]
    if dataclasses.is_dataclass(thing):
        return [*described(name, thing), *fields(thing), *members(name, thing)]
    return [call(name, thing), *described(name, thing), *members(name, thing)]


def methods():
    rows, options = [], {}
    for name, kind in METHODS.items():
        rows.append([f'`"{name}"`', kind.__doc__, ", ".join(f"`{each.name}`" for each in dataclasses.fields(kind))])
        options = dict(re.findall(r"^    (\w+): .*  # (.*)", inspect.getsource(kind), re.MULTILINE)) | options
    meanings = [[f"`{name}`", meaning] for name, meaning in sorted(options.items())]
    return ["## Methods", table(["`method`", "What it does", "Options"], rows), table(["Option", "Meaning"], meanings)]


def command_line():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    options = {}
    for command, parser in commands.choices.items():
        for action in parser._actions[1:]:
            assert action.help, f"{action.dest} of {command} needs a help text"
            value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
            usage = " ".join([", ".join(action.option_strings), value * (action.nargs != 0)]).strip()
            meaning = action.help + " (required)" * bool(action.required and action.option_strings)
            meaning += f"; default: {action.default}" if action.default else ""
            options.setdefault((f"`{usage}`", meaning), []).append(command)
    rows = [
        [usage, "all" if len(takers) == len(commands.choices) else ", ".join(takers), meaning]
        for (usage, meaning), takers in options.items()
    ]
    return [
        "## The `amnesia` command",
        "[Its own page](cli.md) has examples and the exit codes.",
        table(["Command", "What it does"], [[f"`{name}`", p.description] for name, p in commands.choices.items()]),
        table(["Option", "Commands", "Meaning"], rows),
    ]


def page():
    public = {name: getattr(lightning_amnesia, name) for name in FIRST + lightning_amnesia.__all__}
    errors = {name: kind for name, kind in public.items() if inspect.isclass(kind) and issubclass(kind, Exception)}
    parts = [PAGE.read_text(encoding="utf-8").partition(HEAD)[0] + HEAD.strip(), NOTE]
    parts += [*(part for name in public if name not in errors for part in (f"## `{name}`", *section(name)))]
    rows = [[f"`{name}`", f"`{kind.__base__.__name__}`", kind.__doc__] for name, kind in errors.items()]
    parts += [*methods(), "## Errors and warnings", table(["Class", "Base", "Meaning"], rows), *command_line()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
