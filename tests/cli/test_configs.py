import copy
import pickle
import sys
import types
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from pytorch_lightning.cli import LightningCLI as ClassicCLI
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_amnesia import RequestError
from lightning_amnesia.cli import main
from lightning_amnesia.cli.loading import Project
from tests.kit import assert_same, dataset, loader, weights

SGD = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "momentum": 0.5}}
STEP_LR = {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 1, "gamma": 0.5}}


class Steps:
    def training_step(self, batch, batch_idx):
        return cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


class Model(Steps, L.LightningModule):
    def __init__(self, width: int = 4, activation: nn.Module | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(8, width), activation or nn.Tanh(), nn.Linear(width, 3))


class ClassicModel(Steps, pl.LightningModule):
    def __init__(self, width: int = 4, activation: nn.Module | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(8, width), activation or nn.Tanh(), nn.Linear(width, 3))


class LateModel(Steps, L.LightningModule):
    def configure_model(self):
        self.layers = nn.Linear(8, 3)


class Loaders:
    def __init__(self, batch_size: int):
        super().__init__()
        self.batch_size, self.order = batch_size, torch.randperm(48).tolist()

    def train_dataloader(self):
        return loader(batch_size=self.batch_size)

    def val_dataloader(self):
        return loader(dataset(seed=1), shuffle=False)


class Data(Loaders, L.LightningDataModule):
    pass


class ClassicData(Loaders, pl.LightningDataModule):
    pass


class Loader(DataLoader):
    def __init__(self, batch_size: int):
        super().__init__(dataset(), batch_size)


def wide_model():
    return Model(7)


def path_of(thing):
    return f"{__name__}.{thing.__name__}"


def recipe(config, model=None):
    Path("config.yaml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
    return Project(model and path_of(model), Path("config.yaml"))


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # seed_everything sets them; this removes them afterwards
        monkeypatch.setenv(name, "0")


@pytest.mark.parametrize("flat", [False, True], ids=["class_path", "flat"])
@pytest.mark.parametrize(
    ("base", "model", "data"), [(LightningCLI, Model, Data), (ClassicCLI, ClassicModel, ClassicData)]
)
def test_a_request_from_the_config_that_a_run_saved(tmp_path, base, model, data, flat):
    class CLI(base):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--experiment", default="first")

    def section(kind, **arguments):
        return arguments if flat else {"class_path": path_of(kind), "init_args": arguments}

    classes = (model, data) if flat else ()
    run = {
        "seed_everything": 3,
        "model": section(model, width=5, activation={"class_path": "torch.nn.ReLU"}),
        "data": section(data, batch_size=4),
        "optimizer": SGD,
        "lr_scheduler": STEP_LR,
        "trainer": {
            "max_epochs": 2,
            "accelerator": "cpu",
            "enable_progress_bar": False,
            "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}},
            "callbacks": [{"class_path": "lightning_amnesia.AmnesiacCallback", "init_args": {"path": "store"}}],
        },
    }
    cli = CLI(*classes, args={"fit": run})
    (config,), (trained,) = tmp_path.glob("logs/**/config.yaml"), tmp_path.glob("logs/**/*.ckpt")
    assert {"experiment", "ckpt_path", "trainer"} <= yaml.safe_load(config.read_text()).keys()
    model_path, data_path = (path_of(model), path_of(data)) if flat else (None, None)

    files = set(tmp_path.rglob("*"))
    built = Project(model_path, config)
    assert_same(built.trained(trained), weights(cli.model))
    assert built.data(data_path).order == cli.datamodule.order
    assert set(tmp_path.rglob("*")) == files

    flags = ["--model", model_path, "--data", data_path] if flat else []
    assert main(["forget", "store", "5", "--config", str(config), "--checkpoint", str(trained), "-y", *flags]) == 0
    unlearned = tmp_path / "store/unlearned-0001.ckpt"
    loaded = model.load_from_checkpoint(unlearned)
    assert (loaded.layers[0].out_features, type(loaded.layers[1])) == (5, nn.ReLU)
    assert torch.load(unlearned)["hyper_parameters"] == torch.load(trained)["hyper_parameters"]
    assert main(["forget", "store", "6", "--config", str(config), "--method", "retrain", "-y", *flags]) == 0
    assert {file for file in tmp_path.rglob("*") if "store" not in file.parts} <= files


def test_a_fit_section_and_a_new_model_each_time():
    built = recipe({"fit": {"seed_everything": 1, "model": {"class_path": f"{__name__}:Model"}}, "test": {}})
    first, second = built.untrained(), built.untrained()
    torch.manual_seed(1)
    assert_same(first, weights(Model()))
    assert_same(second, weights(Model()))
    assert built.data(None) is None


def test_a_config_beside_a_function_that_makes_the_model():
    built = recipe({"data": {"class_path": path_of(Data), "init_args": {"batch_size": 6}}}, wide_model)
    assert (built.untrained().hparams.width, built.data(None).batch_size) == (7, 6)
    assert built.data("tests.kit:loader").batch_size == 8
    model = recipe({"model": {"unused": 1}, "optimizer": SGD}, wide_model).untrained()
    assert model.configure_optimizers().defaults["momentum"] == 0.5


def test_the_data_may_be_a_loader_and_the_model_may_have_no_section():
    built = recipe({"data": {"batch_size": 6}}, Model)
    assert (built.untrained().hparams.width, built.data(path_of(Loader)).batch_size) == (4, 6)


def test_without_a_seed_the_generators_are_left_alone():
    state = torch.get_rng_state()
    recipe({"seed_everything": True}, LateModel).untrained()
    assert torch.equal(torch.get_rng_state(), state)


def test_every_fit_and_every_copy_gets_its_own_optimizer():
    model = recipe({"optimizer": SGD, "lr_scheduler": STEP_LR}, LateModel).untrained()
    model.configure_model()
    optimizers = []
    for each in (model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        (optimizer,), (scheduler,) = each.configure_optimizers()
        assert optimizer.param_groups[0]["params"][0] is each.layers.weight
        assert (optimizer.defaults["lr"], scheduler.gamma, scheduler.optimizer) == (0.1, 0.5, optimizer)
        optimizers.append(optimizer)
    assert len(set(optimizers)) == 4


@pytest.mark.parametrize("model", [Model, ClassicModel])
def test_short_class_names_and_a_scheduler_with_a_monitor(model):
    """Not Adam or SGD: those names are ambiguous once another test has imported bitsandbytes."""
    config = """
optimizer: {class_path: Adamax, init_args: {lr: 1e-2}}
lr_scheduler: {class_path: ReduceLROnPlateau, init_args: {monitor: val_loss}}
"""
    found = recipe(config, model).untrained().configure_optimizers()
    assert (found["optimizer"].defaults["lr"], found["lr_scheduler"]["monitor"]) == (0.01, "val_loss")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("model: [", "Could not read"),
        ("when: 2024-13-45", "Could not read"),
        pytest.param("model: " + "[" * 2000 + "]" * 2000, "Could not read", id="deep"),
        ("- model", "not a LightningCLI config"),
        ("fit: 3", "not a LightningCLI config"),
        ("model: 3", "model of config.yaml is not a mapping"),
        ("model: &a {width: *a}", "aliases"),
        ("model: {width: wide}", "width"),
        ("model: {depth: 2}", "depth"),
        ("model: {width: -1}", "model of config.yaml.*negative"),
        ("model: {class_path: nowhere.Net}", "Could not import"),
        ("model: {class_path: tests.kit.loader}", "not a class"),
        ("model: {class_path: torch.nn.Tanh}", "Name a LightningModule"),
        ("data: {batch_size: 4}", "no data.class_path"),
        (f"data: {{class_path: {__name__}.Data}}", "batch_size"),
        ("optimizer: {lr: 0.1}", "no optimizer.class_path"),
        ("optimizer: {class_path: torch.optim.Nothing}", "Nothing"),
        ("optimizer: {class_path: torch.optim.SGD, init_args: {lr: -1}}", "Invalid learning rate"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(config, message):
    with pytest.raises(RequestError, match=message):
        built = recipe(config, Model)
        built.data(None)
        built.untrained().configure_optimizers()


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs add_safe_globals")
@pytest.mark.parametrize("by_config", [False, True])
def test_the_models_module_may_allow_the_objects_in_its_checkpoint(tmp_path, monkeypatch, by_config):
    class_path = f"own_{by_config}.Own"
    (tmp_path / f"own_{by_config}.py").write_text(f"""
import torch
from {__name__} import Model

class Own(Model):
    pass

class Labels:
    pass

torch.serialization.add_safe_globals([Labels])
""")
    monkeypatch.setattr(sys, "path", list(sys.path))  # the command adds the current folder
    module, model = types.ModuleType(f"own_{by_config}"), Model()
    module.Labels = type("Labels", (), {"__module__": module.__name__})
    with mock.patch.dict(sys.modules, {module.__name__: module}):  # as in another process, which then ends
        torch.save({"state_dict": model.state_dict(), "labels": module.Labels()}, "own.ckpt")
    project = recipe({"model": {"class_path": class_path}}) if by_config else Project(class_path, None)
    assert_same(project.trained(Path("own.ckpt")), weights(model))


def test_a_bare_tensor_is_no_checkpoint():
    torch.save(torch.zeros(3), "tensor.ckpt")
    with pytest.raises(RequestError, match="holds a Tensor"):
        Project(path_of(Model), None).trained(Path("tensor.ckpt"))
