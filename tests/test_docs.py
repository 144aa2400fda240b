"""Every snippet in the README and docs/ runs, and every link between the pages leads somewhere."""

import dataclasses
import re
import shlex
import sys
import types
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import Subset

import lightning_amnesia
from lightning_amnesia.cli import commands, main
from tests import kit, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def sets():
    rows = kit.dataset(200)
    parts = {"forget": Subset(rows, range(60)), "retain": Subset(rows, range(60, 200)), "unseen": kit.dataset(100, 1)}
    return rows, {name: kit.loader(part, batch_size=32) for name, part in parts.items()}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_snippets(page, tmp_path):
    (rows, loaders), model = sets(), kit.Net()
    kit.fit(model, kit.loader(rows))
    names = {name: getattr(lightning_amnesia, name) for name in lightning_amnesia.__all__} if page != PAGES[0] else {}
    names |= {"L": L, "torch": torch, "model": model, "make_model": kit.Net, "dataset": rows}
    names |= {"train_loader": kit.loader(rows)} | {f"{name}_loader": loader for name, loader in loaders.items()}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    if (tmp_path / "amnesia").exists():
        lightning_amnesia.DeltaStore("amnesia").verify()
    assert any(tmp_path.iterdir())


def test_command_lines(tmp_path, monkeypatch):
    project = types.ModuleType("project")
    vars(project).update(Net=kit.Net, loader=kit.loader(), **sets()[1])
    monkeypatch.setitem(sys.modules, "project", project)
    people = [f"person-{row // 2}" for row in range(48)]
    kit.fit(kit.Net(), kit.loader(), lightning_amnesia.AmnesiacCallback("amnesia", groups=people)).save_checkpoint(
        "last.ckpt"
    )
    (tmp_path / "people.csv").write_text("Person\nperson-1\nnobody\n")
    (tmp_path / "config.yaml").write_text("model: {class_path: tests.kit.Net}")
    for line in blocks(ROOT / "docs/cli.md", "console")[0].splitlines():
        if "deleted" in line:
            (tmp_path / "last.ckpt").unlink()
        assert main(shlex.split(line)[2:]) == (6 if "audit" in line or "rehearse" in line else 0)
    assert lightning_amnesia.DeltaStore("amnesia").forgotten == [2, 3, 17, 42]


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "Run `make reference`."


def test_the_pages_explain_every_field_and_command():
    requests, cli = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("requests.md", "cli.md"))
    kinds = lightning_amnesia.Plan, lightning_amnesia.Receipt
    names = {field.name for kind in kinds for field in dataclasses.fields(kind) if field.repr}
    assert [name for name in names if not re.search(f"`{name}[`=]", requests)] == []
    assert [name for name in commands._COMMANDS if f"$ amnesia {name} " not in cli] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
