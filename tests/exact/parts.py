"""The modules, callbacks and data that the catalogue is made of."""

import copy
import random

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Sampler, Subset, TensorDataset
from torchmetrics import Accuracy

ROWS = 48


def rows(size=ROWS, changed=(), seed=0):
    """A task that can be learnt. The `changed` rows have other inputs and another label."""
    inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
    labels = (inputs[:, 0] > 0.2).long()
    for row in changed:
        inputs[row], labels[row] = 3 - 2 * inputs[row], 1 - labels[row]
    return TensorDataset(inputs, labels, torch.arange(size))


def network(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.ReLU(), nn.Linear(16, 2))


class Plain(L.LightningModule):
    """A module that can be rebuilt from its class."""

    def __init__(self):
        super().__init__()
        self.lr, self.net = 0.02, network(nn.BatchNorm1d(16), nn.Dropout(0.2))

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch[0]).float(), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)


class Given(Plain):
    """A module that takes its network as an argument, so a request must copy it."""

    def __init__(self, net):
        super().__init__()
        self.net = net


class Validated(Plain):
    def __init__(self):
        super().__init__()
        self.accuracy, self.losses = Accuracy("multiclass", num_classes=2), []

    def validation_step(self, batch, batch_idx):
        scores = self(batch[0])
        self.losses.append(cross_entropy(scores, batch[1]))
        self.accuracy(scores, batch[1])
        self.log_dict({"val_loss": self.losses[-1], "accuracy": self.accuracy})

    def on_validation_epoch_end(self):
        self.mean_loss = float(torch.stack(self.losses).mean())
        self.losses.clear()


class OneCycle(Plain):
    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        return [optimizer], [{"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, steps), "interval": "step"}]


class Sequential(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        stages = [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.MultiStepLR(optimizer, [5, 9], 0.5)]
        return [optimizer], [{"scheduler": lr_scheduler.SequentialLR(optimizer, stages, [4]), "interval": "step"}]


class Plateau(Validated):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


class TwoOptimizers(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[:2].parameters(), 0.02), torch.optim.SGD(self.net[2:].parameters(), 0.1, 0.9)


class Lazy(Plain):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), *self.net[2:])


class MadeInSetup(Plain):
    def __init__(self):
        super().__init__()
        self.net = None

    def setup(self, stage):
        if self.net is None:
            self.net = network(nn.BatchNorm1d(16), nn.Dropout(0.2))


class Taught(Plain):
    """Keeps a moving average of its network, and learns from it."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_fit_start(self):
        self.teacher.load_state_dict(self.net.state_dict())

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + 0.1 * (self(batch[0]) - self.teacher(batch[0])).square().mean()

    @torch.no_grad()
    def on_before_zero_grad(self, optimizer):
        for mean, parameter in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            mean.lerp_(parameter, 0.1)


class Centring(Plain):
    """Keeps a running mean of its inputs, before any batch hook runs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8), persistent=False)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.training:
            self.mean.lerp_(batch[0].mean(0), 0.1)
        return [batch[0] - self.mean, *batch[1:]]


class ExtraState(Plain):
    largest = torch.ones(())

    def get_extra_state(self):
        return self.largest

    def set_extra_state(self, state):
        self.largest = state

    def training_step(self, batch, batch_idx):
        self.largest = torch.maximum(self.largest, batch[0].abs().max())
        return super().training_step((3 * batch[0] / self.largest, batch[1]), batch_idx)


class KeepsAttributes(Given):
    """A running scale and a generator, as plain attributes."""

    def __init__(self, net):
        super().__init__(net)
        self.scale, self.chance = 1.0, np.random.default_rng(1)

    def forward(self, inputs):
        if self.training:
            self.scale = 0.9 * self.scale + 0.1 * float(inputs.std())
            inputs = inputs + 0.1 * self.chance.normal()
        return self.net(inputs / self.scale)


class KeepsItsOptimizer(Given):
    def __init__(self, net=None):
        super().__init__(net or network())
        self.adam = torch.optim.Adam(self.parameters(), self.lr)
        self.decay = lr_scheduler.StepLR(self.adam, 1, 0.7)

    def configure_optimizers(self):
        return [self.adam], [self.decay]


class Queue(Given):
    """A random tensor that training changes, and that is in no state_dict."""

    def __init__(self, net):
        super().__init__(net)
        self.queue = torch.randn(8)

    def training_step(self, batch, batch_idx):
        self.queue = 0.9 * self.queue + 0.1 * batch[0].mean(0)
        return super().training_step((batch[0] - 0.1 * self.queue, batch[1]), batch_idx)


class Untidy(Given):
    def __init__(self, net):
        super().__init__(net)
        self.outputs, self.huge, self.big_endian = [], 10**5000, np.ones(3, ">f4")
        self.register_buffer("neighbours", torch.eye(8).to_sparse(), persistent=False)
        self.register_buffer("positions", torch.arange(8).expand(2, -1), persistent=False)

    def training_step(self, batch, batch_idx):
        loss = super().training_step((torch.sparse.mm(self.neighbours, batch[0].T).T, batch[1]), batch_idx)
        self.outputs.append({"loss": loss})
        return loss


class Bank(Plain):
    """Keeps the last input of each row in a buffer, and learns from their mean."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(ROWS, 8))

    def training_step(self, batch, batch_idx):
        self.bank[batch[2]] = batch[0]
        return super().training_step((batch[0] - self.bank.mean(0), batch[1]), batch_idx)


class Reader(Plain):
    """Dropout draws a number for each token here, so a text's length moves the generator."""

    def __init__(self):
        super().__init__()
        self.net, self.words = nn.Linear(8, 2), nn.Sequential(nn.Embedding(12, 8, padding_idx=0), nn.Dropout(0.2))

    def forward(self, tokens):
        return self.net(self.words(tokens).mean(1))


class Texts(Dataset):
    """A row with large values is a long text."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        inputs, label, _ = self.data[index]
        return (inputs.abs() * 3).long().clamp(1, 11).repeat(1 + int(inputs.abs().max())), label


def pad(items):
    texts, labels = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.stack(labels)


class HiddenState(Given):
    """Keeps a state in a closure, where only a control can find it."""

    def __init__(self, net):
        super().__init__(net)
        total = [torch.zeros(8)]
        self.shift = lambda inputs: 0.01 * total[0].add_(inputs.mean(0))

    def training_step(self, batch, batch_idx):
        return super().training_step((batch[0] - self.shift(batch[0]), batch[1]), batch_idx)


class Centred(Plain):
    """`centre` becomes one of its hooks."""

    def __init__(self, data):
        super().__init__()
        self.rows = data
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, inputs):
        return self.net(inputs - self.mean)

    def centre(self, *_, **__):
        self.mean.copy_(self.rows.tensors[0].mean(0))

    def centre_in_an_attribute(self):
        self.offset = self.rows.tensors[0].mean(0)

    def run_on_all(self):
        self(self.rows.tensors[0])

    def centre_by_numpy(self, *_, **__):
        self.mean.copy_(torch.tensor(np.asarray(self.rows.tensors[0].tolist()).mean(0)))


def centred_in(hook, how="centre"):
    return type("Hooked", (Centred,), {hook: getattr(Centred, how)})


class Pairs(Plain):
    def training_step(self, batch, batch_idx):
        assert len(batch[0]) % 2 == 0, "mixing needs pairs"
        return super().training_step((0.8 * batch[0] + 0.2 * batch[0].flip(0), batch[1]), batch_idx)


class Carries(Plain):
    def training_step(self, batch, batch_idx):
        self.hidden = batch[0] + (0.1 * self.hidden if batch_idx else 0)
        return super().training_step((self.hidden, batch[1]), batch_idx)


class Penalised(Plain):
    penalty = 0.0

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.penalty * (self(batch[0])[:, 0] - 9).square().mean()


class Convolution(Plain):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 8, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2)
        )

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr, fused=True)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.dropout = base.requires_grad_(False), nn.Dropout(0.1)
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(self.dropout(inputs)))


def pretrained(data=None, width=64):
    """A network that has learnt the task, by default from other rows."""
    net = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))
    optimizer, (inputs, labels, _) = torch.optim.Adam(net.parameters(), 0.02), (data or rows(200, seed=5)).tensors
    for _ in range(30):
        cross_entropy(net(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


def with_adapters(net):
    return Given(nn.Sequential(*(LowRank(layer) if isinstance(layer, nn.Linear) else layer for layer in net)))


def with_new_head(net):
    net[-1].reset_parameters()
    return Given(net)


class Ema(L.Callback):
    """Copies its average into the module after every epoch."""

    average = None

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        self.average = self.average or [parameter.clone() for parameter in module.parameters()]
        for mean, parameter in zip(self.average, module.parameters(), strict=True):
            mean.lerp_(parameter, 0.5)

    @torch.no_grad()
    def on_train_epoch_end(self, trainer, module):
        for mean, parameter in zip(self.average, module.parameters(), strict=True):
            parameter.copy_(mean)


class Warmup(L.Callback):
    def __init__(self, factor=None):
        self.factor = factor

    def on_train_batch_start(self, trainer, *_):
        factor = self.factor(trainer.global_step) if self.factor else min(1, (trainer.global_step + 1) / 5)
        trainer.optimizers[0].param_groups[0]["lr"] = 0.02 * factor


class Ramp(L.Callback):
    """Sets a loss weight for training, and another at its end."""

    def on_train_epoch_start(self, trainer, module):
        module.penalty = 0.0

    def on_train_end(self, trainer, module):
        module.penalty = 1.0


class Unfreeze(L.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class StopsAtALowLoss(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, *_):
        trainer.should_stop |= trainer.global_step > 12 and bool(outputs["loss"] < 0.6)


class Augmented(Dataset):
    """With random numbers from all three global generators."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        inputs, *rest = self.data[index]
        return inputs + 0.05 * (torch.randn(8) + np.random.normal() + random.gauss(0, 1)), *rest


class ByDifficulty(Sampler):
    def __init__(self, data):
        self.order = data.tensors[0][:, 0].abs().argsort(descending=True).tolist()

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        return iter(self.order)


class Growing(L.LightningDataModule):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def train_dataloader(self):
        return DataLoader(Subset(self.data, range(32 + 8 * self.trainer.current_epoch)), 8, shuffle=True)


class Rescaling(Growing):
    def train_dataloader(self):
        inputs, *rest = self.data.tensors
        return DataLoader(TensorDataset(inputs * (1 + self.trainer.current_epoch / 10), *rest), 8, shuffle=True)


class RunningMean(Growing):
    def __init__(self, data):
        super().__init__(data)
        self.mean = torch.zeros(8)

    def train_dataloader(self):
        return DataLoader(self.data, 8, shuffle=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            self.mean = self.mean.lerp(batch[0].mean(0), 0.1)
        return [batch[0] - self.mean, *batch[1:]]


class Mining(Growing):
    """Each later epoch has the rows that the model finds hardest."""

    @torch.no_grad()
    def train_dataloader(self):
        inputs, labels, _ = self.data.tensors
        losses = cross_entropy(
            copy.deepcopy(self.trainer.lightning_module.net).eval()(inputs), labels, reduction="none"
        )
        chosen = losses.argsort(descending=True)[:24].tolist() if self.trainer.current_epoch else range(ROWS)
        return DataLoader(Subset(self.data, chosen), 8, shuffle=True)
