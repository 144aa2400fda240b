"""Every snippet in the README and docs/ runs, and every link between the pages leads somewhere."""

import dataclasses
import re
import shlex
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import Subset

import lightning_amnesia
from examples.benchmarks import summary
from lightning_amnesia.cli import commands
from tests import kit, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "ARCHITECTURE.md", ROOT / "CHANGELOG.md"]
GUIDES = [page for page in PAGES if page.parent.name == "docs" and page.stem not in ("reference", "format")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def sets():
    rows = kit.dataset(200)
    parts = {"forget": Subset(rows, range(60)), "retain": Subset(rows, range(60, 200)), "unseen": kit.dataset(100, 1)}
    return rows, {name: kit.loader(part, batch_size=32) for name, part in parts.items()}


def language_names():
    transformers = pytest.importorskip("transformers")
    if not transformers.is_torch_available():
        pytest.skip("transformers needs a newer torch")
    tiny = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(tiny).save_pretrained("base")
    texts = [{"input_ids": torch.randint(50, (8,)), "author": author} for author in ["Alder", "Birch", "Cedar"] * 8]
    return {"BASE": "base", "texts": texts}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_snippets(page, tmp_path):
    (rows, loaders), model = sets(), kit.Net()
    kit.fit(model, kit.loader(rows))
    names = {name: getattr(lightning_amnesia, name) for name in lightning_amnesia.__all__} if page != PAGES[0] else {}
    names |= {"L": L, "torch": torch, "model": model, "make_model": kit.Net, "dataset": rows}
    names |= {"train_loader": kit.loader(rows)} | {f"{name}_loader": loader for name, loader in loaders.items()}
    names |= language_names() if page.stem == "language" else {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    if (tmp_path / "amnesia").exists():
        lightning_amnesia.DeltaStore("amnesia").verify()
    assert any(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore")
def test_command_lines(desk):
    page = ROOT / "docs/cli.md"
    assert blocks(page, "yaml")[0].removeprefix("trainer:\n") in Path("config.yaml").read_text()
    desk("python make_loans.py")
    for line in "".join(blocks(page, "console")).splitlines():
        assert desk(line.removeprefix("$ ")) == (6 if "audit" in line or "rehearse" in line else 0), line
    assert lightning_amnesia.DeltaStore("amnesia").forgotten_groups == ["C1", "C2", "C8"]


def test_the_tables_of_results_are_those_of_the_recorded_figures(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    results = ROOT / "docs/benchmarks.md"
    monkeypatch.setattr(sys, "argv", shlex.split(blocks(results, "console")[0])[3:])
    summary.main()
    printed, text = capsys.readouterr().out.splitlines(), results.read_text(encoding="utf-8")
    for page in (text, (ROOT / "README.md").read_text(encoding="utf-8")):
        rows = [
            line for line in page.splitlines() if line.startswith(tuple(f"| {n} |" for n in summary.NAMES.values()))
        ]
        assert rows and [row for row in rows if row not in printed or row not in text] == []


def test_the_guides_are_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in GUIDES) < 10_000


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "Run `make reference`."


def test_the_pages_explain_every_field_and_command():
    requests, cli = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("reference.md", "cli.md"))
    kinds = lightning_amnesia.Plan, lightning_amnesia.Receipt
    names = {field.name for kind in kinds for field in dataclasses.fields(kind) if field.repr}
    assert [name for name in names if not re.search(f"`{name}[`=]", requests.partition(reference.HEAD)[0])] == []
    assert [name for name in commands._COMMANDS if f"$ amnesia {name} " not in cli] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
