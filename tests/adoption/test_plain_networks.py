"""Adopting a network that never met Lightning."""

import copy
import os
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_amnesia import DeltaStore, RequestError, Unlearner
from tests.adoption.test_adopt import EPOCHS, PEOPLE, STEPS, batches, loss_on, rows, unseen
from tests.kit import assert_same, reports_checks, weights

OPTIMIZER = partial(torch.optim.Adam, lr=0.02)
ANY = "forgetting", "retained", "validation"


def fresh():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 3))


def loss(network, batch):
    return cross_entropy(network(batch[0]), batch[1])


def train(data):
    optimizer = OPTIMIZER((network := fresh()).parameters())
    for batch in (batch for _ in range(EPOCHS) for batch in batches(data)):
        optimizer.zero_grad()
        loss(network, batch).backward()
        optimizer.step()
    return network


@pytest.fixture(scope="module")
def trained():
    return train(rows())


def test_a_person_is_forgotten_from_a_plain_network_in_place(path, trained):
    network, oracle = copy.deepcopy(trained), train(torch.utils.data.Subset(rows(), range(8, 320)))
    options = {"loss": loss, "steps": STEPS, "groups": PEOPLE, "model_factory": fresh, "optimizer": OPTIMIZER}
    unlearner = Unlearner.adopt(path, network, data=batches(), **options)
    assert_same(network, weights(trained))
    request = {"groups": "p0", "data": batches(), "validation": unseen()}
    with pytest.raises(RequestError, match="pass `loss`"):
        unlearner.unlearn(network, **request)
    with pytest.raises(RequestError, match="This method trains"):
        unlearner.unlearn(network, loss=loss, method="finetune", **request)
    assert unlearner.rehearse(network, data=batches(), validation=unseen(), loss=loss, count=8).verdict
    assert [choice.method for choice in unlearner.plan(range(200)).choices] == ["amnesiac"]
    scored = []
    receipt = unlearner.unlearn(network, loss=loss, score=lambda model: scored.append(model) or 1, **request)
    assert receipt.checks["forgetting"].passed and scored == [network] * 2
    controls = rows(300, seed=2, mislabelled=300)  # models differ in confidence
    before, after, wanted = (
        loss_on(each, rows()) / loss_on(each, controls, slice(None)) for each in (trained, network, oracle)
    )
    assert abs(wanted - after) < 0.6 * (wanted - before)
    (loaded := fresh()).load_state_dict(torch.load(receipt.checkpoint)["state_dict"])
    assert_same(loaded, weights(network))
    assert "Sequential" in unlearner.certificate("page.html", group="p0").read_text()


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({}, "pass `loss`"), ({"loss": loss}, "`model_factory`"), ({"loss": loss, "model_factory": fresh}, "`optimizer`")],
)
def test_what_an_adoption_lacks_is_named(path, trained, options, remedy):
    with pytest.raises(RequestError, match=remedy):
        Unlearner.adopt(path, trained, data=batches(), steps=STEPS, **options)
    assert os.listdir(path) == ["writer.lock"]


class Wrapper(L.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.inner = nn.ModuleDict({"network": network})

    def training_step(self, batch, batch_idx):
        return self.inner["network"](**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


TEXTS = torch.randint(50, (48, 8), generator=torch.Generator().manual_seed(0))
ITEMS = [{"input_ids": tokens, "labels": tokens} for tokens in TEXTS]


def fine_tuned(adapters):
    """A language model with tied weights, from Hugging Face's Trainer. It has saved every 4th of 40 steps."""
    transformers = pytest.importorskip("transformers")
    if not transformers.is_torch_available():
        pytest.skip("transformers needs a newer torch")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=64, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    if adapters:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    options = {"max_steps": 40, "save_steps": 4, "learning_rate": 3e-3, "report_to": "none", "use_cpu": True}
    transformers.Trainer(model, transformers.TrainingArguments("run", **options), train_dataset=ITEMS[:32]).train()
    return model


@reports_checks
@pytest.mark.parametrize("adapters", [False, True])
def test_a_model_from_hugging_faces_trainer_needs_only_its_checkpoints(path, adapters):
    model, data = fine_tuned(adapters), DataLoader(ITEMS[:32], 8)
    unlearner = Unlearner.adopt(path, model, data=data, checkpoints=["run/checkpoint-4", "run/checkpoint-36"])
    store = DeltaStore(path)
    assert (len(store), store.manifest.snapshots[0].serial) == (40, 3)
    before = copy.deepcopy(model)
    receipt = unlearner.unlearn(model, [3], data=data, validation=DataLoader(ITEMS[32:], 8), accept=ANY)
    assert adapters or receipt.checks["forgetting"].after < receipt.checks["forgetting"].before
    changed = {name for name, p in model.named_parameters() if not torch.equal(p, before.get_parameter(name))}
    assert changed == {name for name, p in model.named_parameters() if p.requires_grad}
    sizes = {file.stat().st_ino: file.stat().st_size for file in path.iterdir()}
    assert sum(sizes.values()) < (1.5 if adapters else 4) * sum(p.nbytes for p in model.parameters())
    assert len(unlearner.record_deletion(remove=True).checked) == 2
    assert not os.path.exists("run/checkpoint-4") and os.path.exists("run/checkpoint-8")


@pytest.mark.parametrize("adapters", [False, True])
def test_each_kind_of_checkpoint_is_read_for_a_network_inside_a_wrapper(adapters):
    model, data = Wrapper(network := fine_tuned(adapters)), DataLoader(ITEMS[:32], 8)
    (weights_file,) = Path("run/checkpoint-40").glob("*.safetensors")
    torch.save(network.state_dict(), "network.pt")
    network.save_pretrained("final", **{} if adapters else {"max_shard_size": "200KB"})
    kinds = {"run/checkpoint-40": None, weights_file: None, "network.pt": 40, "final": 40}
    if not adapters:
        kinds["copy.safetensors"] = 40
        Path("copy.safetensors").write_bytes(weights_file.read_bytes())
    for number, (checkpoint, steps) in enumerate(kinds.items()):
        Unlearner.adopt(f"store-{number}", model, data=data, checkpoints=[checkpoint], steps=steps)
        assert DeltaStore(f"store-{number}").manifest.checkpoints == {os.path.abspath(checkpoint): 39}
    weights_file.write_bytes(b"cut short")
    with pytest.raises(RequestError, match="Could not read the checkpoint"):
        Unlearner.adopt("other", model, data=data, checkpoints=["run/checkpoint-40"])


@reports_checks
@pytest.mark.parametrize("place", ["final", "final/model.safetensors", "run/checkpoint-40"])
def test_a_model_that_is_deployed_in_an_old_checkpoints_place_is_not_deleted(path, place, monkeypatch):
    monkeypatch.setattr("lightning_amnesia.store.saved._END", 64)  # as if its ends were frozen
    model, data = fine_tuned(adapters=False), DataLoader(ITEMS[:32], 8)
    model.requires_grad_(False).transformer.h[1].mlp.requires_grad_()
    model.save_pretrained("final")
    unlearner = Unlearner.adopt(path, model, data=data, checkpoints=["run/checkpoint-4", place], steps=40)
    unlearner.unlearn(model, [3], data=data, validation=DataLoader(ITEMS[32:], 8), accept=ANY)
    model.save_pretrained(place.removesuffix("/model.safetensors"))
    os.remove("run/checkpoint-4/optimizer.pt")
    assert unlearner.record_deletion(remove=True).checked == [os.path.abspath("run/checkpoint-4")]
    assert os.path.exists(place) and not os.path.exists("run/checkpoint-4")
