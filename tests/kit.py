"""Small real models and data, and a witness that records a run the slow, plain way."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_amnesia import AmnesiacCallback, DeltaStore

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}

# For tests of the arithmetic, whose unrepaired results may well fail a check. They only report it.
reports_checks = pytest.mark.filterwarnings("ignore:The check '")


def dataset(size=48, seed=0, first=0):
    """(inputs, label, id): the id is there for the witness, and the library does not read it unless told to."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 8, generator=generator)
    return TensorDataset(inputs, torch.randint(3, (size,), generator=generator), first + torch.arange(size))


def loader(data=None, **options):
    return DataLoader(dataset() if data is None else data, **{"batch_size": 8, "shuffle": True} | options)


class Net(L.LightningModule):
    def __init__(self, optimizer="Adam", options=None, width=12, seed=0):
        super().__init__()
        self.save_hyperparameters()
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.layers = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 3))

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self(batch[0]), batch[1])
        if batch_idx == 0 or self.loggers:  # it takes as long as the step
            self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        options = {"lr": 0.02} | (self.hparams.options or {})
        return getattr(torch.optim, self.hparams.optimizer)(self.parameters(), **options)


def weights(model):
    lazy = nn.parameter.is_lazy
    named = ((name.replace("_orig_mod.", ""), p) for name, p in model.named_parameters() if not lazy(p))
    return {name: p.detach().to("cpu", torch.float64, copy=True) for name, p in named}


def ids_of(batch):
    if isinstance(batch, dict):
        return [key for part in batch.values() if part is not None for key in ids_of(part)]
    return batch[2].reshape(-1).tolist()


class Witness(L.Callback):
    """Clones the weights around every optimiser step, and reads the ids out of the batches themselves."""

    def __init__(self, read=ids_of):
        self.read, self.steps, self.window, self.gradients = read, [], [], []

    def on_train_start(self, trainer, module):
        self.hooks = [
            optimizer.register_step_post_hook(lambda *_: self.after(module)) for optimizer in trainer.optimizers
        ]
        self.before = None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batch = self.read(batch)
        self.window = (self.window if module.automatic_optimization else []) + self.batch

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.window = self.batch

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.before = self.before or weights(module)

    def after(self, module):
        now = weights(module)
        self.steps.append((list(self.window), {name: now[name] - self.before[name] for name in now}))
        self.gradients.append(
            {name: p.grad.double().clone() for name, p in module.named_parameters() if p.grad is not None}
        )
        self.before = None

    def on_train_end(self, trainer, module):
        for hook in self.hooks:
            hook.remove()

    def without(self, model, samples, steps=None):
        """The paper's formula, by brute force."""
        result = weights(model)
        for held, delta in self.steps if steps is None else steps:
            if set(held) & set(samples):
                result = {name: result[name] - delta.get(name, 0) for name in result}
        return result


def exact(path, **options):
    return AmnesiacCallback(path, **{"attribution": "step", "codec": "float32"} | options)


def fit(model, data, *callbacks, seed=0, ckpt_path=None, **options):
    torch.manual_seed(seed)
    trainer = L.Trainer(callbacks=list(callbacks), **QUIET | {"max_epochs": 2} | options)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return trainer


def assert_close(found, expected, tolerance=1e-6):
    found = weights(found) if isinstance(found, nn.Module) else found
    assert found.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(found[name].double(), expected[name].double(), rtol=0, atol=tolerance)


def assert_same(found, expected):
    assert_close(found, expected, 0)


def assert_witnessed(path, steps):
    """The store holds exactly these (samples, diff) steps."""
    with DeltaStore(path) as store:
        store.verify()
        assert len(store) == len(steps) > 0
        for step, (held, delta) in enumerate(steps):
            assert store.samples_of(step) == held
            stored = store.delta(step)
            assert_close({name: stored.get(name, 0 * delta[name]) for name in delta}, delta)


def check_exact(path, make_model, make_data, *, read=ids_of, extra=list, callback=None, **options):
    """Train with and without the callback: the weights must be identical, and the store must match the witness."""
    plain, model, witness = make_model(), make_model(), Witness(read)
    fit(plain, make_data(), *extra(), **options)
    state = torch.get_rng_state()
    fit(model, make_data(), exact(path, **callback or {}), witness, *extra(), **options)
    assert torch.equal(state, torch.get_rng_state())
    assert_same(model, weights(plain))
    assert_witnessed(path, witness.steps)
    return model, witness


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != "writer.lock"}


class Seen(L.Callback):
    """The ids and labels that a request's Trainer trains on."""

    def __init__(self, read=ids_of):
        self.read, self.ids = read, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.ids += self.read(batch)


class At(L.Callback):
    """Calls `action(trainer, module)` at the end of the batch that makes `global_step` equal `step`."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.action(trainer, module)


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.layers[0], optimizer)


def throw(error):
    def action(*_, **__):
        raise error

    return action


def reloaded(model):
    """As a new process would have it: the weights, and no Trainer."""
    new = type(model)(**model.hparams)
    new.load_state_dict(model.state_dict())
    return new
