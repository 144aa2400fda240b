"""Training set-ups, and what an exact request must say of each."""

from collections.abc import Callable
from dataclasses import dataclass, field

import lightning as L
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.optim.swa_utils import get_ema_avg_fn, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, WeightedRandomSampler

from tests.exact import parts
from tests.exact.parts import ROWS, Given, Plain, Validated, network, rows
from tests.kit import QUIET

BOTH = "rewind", "retrain"


def shuffled(data, **options):
    return DataLoader(data, **{"batch_size": 8, "shuffle": True} | options)


def once(run):
    run.fit()


@dataclass
class Setup:
    module: Callable = lambda data: Plain()
    data: Callable = shuffled
    callbacks: Callable = lambda module: []
    trainer: dict = field(default_factory=dict)  # a value that is a function is called for each fit
    train: Callable = once
    recording: dict = field(default_factory=dict)
    validated: bool = False
    size: int = ROWS
    samples: tuple = (41,)
    methods: tuple = ("rewind",)
    passes_callbacks: bool = False  # the used ones, in `trainer_kwargs`
    doubt: str | None = None  # words of the reason why it is not exact
    portable: bool = True  # a new process, with the checkpoint and new callbacks of the user's, gets the same result
    refusal: str | None = None  # words of the reason why the default method does not serve it


class Run:
    """One training of a set-up, with or without the callback."""

    def __init__(self, setup, changed, recorder, folder):
        L.seed_everything(0, verbose=False)
        self.setup = setup
        self.recorder = recorder
        self.folder = folder
        self.rows = rows(setup.size, changed)
        self.model = setup.module(self.rows)
        self.data = setup.data(self.rows)
        self.callbacks = setup.callbacks(self.model)
        self.validation = DataLoader(rows(32, seed=1), 16) if setup.validated else None
        setup.train(self)

    def trainer(self, extra=(), **options):
        own = {name: value() if callable(value) else value for name, value in self.setup.trainer.items()}
        options = QUIET | {"max_epochs": 3, "default_root_dir": self.folder} | own | options
        return L.Trainer(callbacks=[*self.callbacks, *extra, *self.recorder()], **options)

    def fit(self, data=None, ckpt_path=None, extra=(), **options):
        self.trainer(extra, **options).fit(self.model, data or self.data, self.validation, ckpt_path=ckpt_path)


def weekly(run):
    for week in range(3):
        run.fit(shuffled(Subset(run.rows, range(16 * week, 16 * week + 16))), max_epochs=2)


def weekly_with_new_callbacks(run):
    for week in range(3):
        run.callbacks = run.setup.callbacks(run.model)
        run.fit(shuffled(Subset(run.rows, range(16 * week, 16 * week + 16))), max_epochs=2)


def then_at_a_low_rate(run):
    run.fit()
    run.model.lr = 1e-5
    run.fit(max_epochs=1)


def head_first(run):
    run.model.net[0].requires_grad_(False)
    run.fit(max_epochs=1)
    run.model.net[0].requires_grad_(True)
    run.fit(max_epochs=2)


def with_one_trainer(run):
    trainer = run.trainer(max_epochs=1)
    trainer.fit(run.model, shuffled(Subset(run.rows, range(32))))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(run.model, run.data)


def resumed(run):
    saver = callbacks.ModelCheckpoint(run.folder)
    run.fit(extra=[saver], max_epochs=1, enable_checkpointing=True)
    run.fit(ckpt_path=saver.best_model_path)


def from_the_best_checkpoint(run):
    saver = callbacks.ModelCheckpoint(run.folder, monitor="val_loss", mode="max")
    run.fit(extra=[saver], enable_checkpointing=True)
    run.model.load_state_dict(torch.load(saver.best_model_path)["state_dict"])


def compiled(run):
    run.model = torch.compile(run.model, backend="eager")
    run.fit()


def tuned(run):
    trainer = run.trainer()
    Tuner(trainer).lr_find(run.model, run.data, min_lr=3e-3, max_lr=0.05, num_training=25)
    trainer.fit(run.model, run.data)


def unrecorded_first(run):
    L.Trainer(max_epochs=8, **QUIET).fit(run.model, run.data)
    run.fit()


def weighted(weights):
    return lambda data: DataLoader(data, 8, sampler=WeightedRandomSampler(weights(*data.tensors[:2]), len(data)))


def ema(_):
    return [callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.5))]


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


class Combining(Plain):
    def training_step(self, batch, batch_idx):
        return sum(Plain.training_step(self, part, batch_idx) for part in batch.values() if part is not None)


def combined(mode):
    return lambda data: CombinedLoader(
        {"a": shuffled(Subset(data, range(32, ROWS))), "b": shuffled(Subset(data, range(32)))}, mode
    )


def of(kind, *arguments):
    return lambda _: kind(*(make() for make in arguments))


def each(*kinds):
    return lambda _: [kind() for kind in kinds]


ONE_PASS = {"size": 240, "samples": (235,), "trainer": {"max_epochs": 1}}
IN_ORDER = ONE_PASS | {"data": lambda data: DataLoader(data, 4)}
RELOADS = {"reload_dataloaders_every_n_epochs": 1}
FORKED = {"strategy": "ddp_fork", "devices": 2}

ORDINARY = {
    "dropout and BatchNorm": Setup(methods=BOTH),
    "a network as an argument": Setup(of(Given, network), methods=BOTH),
    "augmentation": Setup(data=lambda data: shuffled(parts.Augmented(data))),
    "augmentation in workers": Setup(data=lambda data: shuffled(parts.Augmented(data), num_workers=2)),
    "persistent workers with a generator": Setup(
        data=lambda data: shuffled(
            parts.Augmented(data), num_workers=1, persistent_workers=True, generator=torch.Generator().manual_seed(3)
        )
    ),
    "workers, in one pass": Setup(**ONE_PASS, data=lambda data: DataLoader(parts.Augmented(data), 4, num_workers=1)),
    "accumulation and clipping": Setup(trainer={"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}),
    "scheduled accumulation": Setup(
        callbacks=lambda _: [callbacks.GradientAccumulationScheduler({1: 2})], methods=BOTH
    ),
    "OneCycle": Setup(of(parts.OneCycle), methods=BOTH),
    "OneCycle, in one pass": Setup(of(parts.OneCycle), **IN_ORDER),
    "OneCycle, with emptied batches": Setup(
        of(parts.OneCycle), lambda data: DataLoader(data, 8), samples=(*range(16, 24), *range(40, 48))
    ),
    "a plateau": Setup(of(parts.Plateau), validated=True, methods=BOTH),
    "early stopping": Setup(
        of(Validated),
        callbacks=lambda _: [callbacks.EarlyStopping("val_loss", 0.03, 1)],
        trainer={"max_epochs": 12},
        validated=True,
        methods=BOTH,
    ),
    "validation within an epoch": Setup(of(Validated), validated=True, trainer={"val_check_interval": 0.5}),
    "max_steps": Setup(of(parts.OneCycle), trainer={"max_steps": 15, "max_epochs": None}),
    "limit_train_batches": Setup(of(parts.OneCycle), trainer={"limit_train_batches": 5}),
    "WeightAveraging": Setup(of(Validated), callbacks=ema, validated=True, methods=BOTH),
    "WeightAveraging, in one pass": Setup(callbacks=ema, **IN_ORDER),
    "WeightAveraging, week by week": Setup(callbacks=ema, train=weekly_with_new_callbacks, samples=(20,)),
    "WeightAveraging by multi_avg_fn": Setup(
        callbacks=lambda _: [callbacks.WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.5))]
    ),
    "sparse and expanded buffers, and outputs with their graphs": Setup(of(parts.Untidy, network)),
    "a teacher": Setup(of(parts.Taught), methods=BOTH),
    "bfloat16": Setup(trainer={"precision": "bf16-mixed"}),
    "a loss scale": Setup(
        **IN_ORDER | {"trainer": {"max_epochs": 1, "plugins": lambda: [MixedPrecision("16-mixed", "cpu")]}}
    ),
    "a compiled module": Setup(train=compiled),
    "a compiled copy": Setup(of(Given, network), train=compiled),
    "a compiled network": Setup(of(Given, lambda: torch.compile(network(), backend="eager"))),
    "LoRA": Setup(lambda _: parts.with_adapters(parts.pretrained()), recording={"start": "unrelated"}, methods=BOTH),
    "week by week": Setup(train=weekly, samples=(20,), methods=BOTH),
    "a whole week": Setup(train=weekly, samples=tuple(range(16, 32))),
    "the head first": Setup(train=head_first, methods=BOTH),
    "one Trainer, twice": Setup(train=with_one_trainer, samples=(3,), methods=BOTH),
    "resumed": Setup(train=resumed),
    "DDP": Setup(trainer=FORKED),
    "DDP, in one pass": Setup(
        of(parts.OneCycle),
        **ONE_PASS | {"data": lambda data: DataLoader(data, 2), "trainer": FORKED | {"max_epochs": 1}},
    ),
    "snapshots": Setup(recording={"keep": "snapshots"}),
    "ids from batches": Setup(recording={"ids_from_batch": 2}),
    "nothing watched": Setup(recording={"watch": [0]}),
    "two optimisers": Setup(of(parts.TwoOptimizers), methods=BOTH),
    "lazy layers": Setup(of(parts.Lazy), methods=BOTH),
    "layers that setup makes": Setup(of(parts.MadeInSetup), methods=BOTH, portable=False),
    "unfreezing": Setup(callbacks=each(parts.Unfreeze), methods=BOTH),
    "combined loaders": Setup(of(Combining), combined("max_size_cycle"), methods=BOTH),
    "loaders of two lengths": Setup(of(Combining), combined("max_size")),
    "a split by the sampler": Setup(
        data=lambda data: DataLoader(data, 8, sampler=SubsetRandomSampler(range(16, ROWS)))
    ),
    "class weights": Setup(data=weighted(lambda _, labels: 1 / labels.bincount()[labels]), methods=BOTH),
    "channels last, fused": Setup(lambda _: parts.Convolution().to(memory_format=torch.channels_last), **IN_ORDER),
    "pairs": Setup(of(parts.Pairs), lambda data: DataLoader(data, 10)),
    "a carried state": Setup(of(parts.Carries), lambda data: DataLoader(data, 8)),
    "a growing dataset": Setup(data=parts.Growing, trainer=RELOADS, samples=(35,), methods=BOTH),
    "preprocessing by epoch": Setup(data=parts.Rescaling, trainer=RELOADS),
    "weight norm": Setup(of(Given, lambda: network(nn.utils.weight_norm(nn.Linear(16, 16)))), methods=BOTH),
    "parametrised weight norm": Setup(of(Given, lambda: network(weight_norm(nn.Linear(16, 16))))),
    "spectral norm": Setup(of(Given, lambda: network(spectral_norm(nn.Linear(16, 16))))),
    "a warm-up, then steps": Setup(of(parts.Sequential), methods=BOTH),
    "a memory bank": Setup(of(parts.Bank), methods=BOTH, refusal="'bank'.*could hold rows"),
    "padded text": Setup(
        of(parts.Reader), lambda data: shuffled(parts.Texts(data), collate_fn=parts.pad), methods=BOTH
    ),
    "padded text, with the loader's own generator": Setup(
        of(parts.Reader),
        lambda data: shuffled(parts.Texts(data), collate_fn=parts.pad, generator=torch.Generator().manual_seed(3)),
    ),
    "extra state": Setup(of(parts.ExtraState)),
    "an optimiser from __init__": Setup(of(parts.KeepsItsOptimizer), methods=BOTH),
    "a used callback": Setup(callbacks=each(parts.Warmup), passes_callbacks=True, methods=BOTH),
    "a callback that sets the rate": Setup(callbacks=each(parts.Warmup)),
    "a callback with a lambda": Setup(callbacks=lambda _: [parts.Warmup(lambda step: 0.9**step)]),
    "a callback that sets a loss weight": Setup(of(parts.Penalised), callbacks=each(parts.Ramp)),
}

HOOKS = "setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_train_end"
SHAPED_BY_THE_SAMPLES = {
    **{f"a mean in {hook}": Setup(parts.centred_in(hook), doubt="changed 'mean'") for hook in HOOKS[:-1]},
    "a mean by numpy": Setup(parts.centred_in("on_train_epoch_end", "centre_by_numpy"), doubt="hook"),
    "a mean, in one pass": Setup(parts.centred_in("on_train_epoch_start"), **IN_ORDER, doubt="hook"),
    "a mean in an attribute": Setup(parts.centred_in("on_train_epoch_end", "centre_in_an_attribute"), doubt="'offset'"),
    "statistics by a hook": Setup(parts.centred_in("on_train_epoch_end", "run_on_all"), doubt="running_mean"),
    "a rate finder": Setup(
        callbacks=lambda _: [callbacks.LearningRateFinder(3e-3, 0.05, 25)], doubt="learning rate finder", methods=BOTH
    ),
    "a Tuner": Setup(train=tuned, doubt="learning rate finder"),
    "weights by the inputs": Setup(
        data=weighted(lambda inputs, _: 1 + inputs[:, 1].abs()), doubt="Weighted", methods=BOTH
    ),
    "an order by difficulty": Setup(
        data=lambda data: DataLoader(data, 8, sampler=parts.ByDifficulty(data)), doubt="ByDifficulty"
    ),
    "hard examples": Setup(data=parts.Mining, trainer=RELOADS, doubt="reloaded", methods=BOTH),
    "a hook that stops": Setup(callbacks=each(parts.StopsAtALowLoss), doubt="end the run early"),
    "the best checkpoint": Setup(
        of(Validated), validated=True, train=from_the_best_checkpoint, doubt="chosen by its score"
    ),
    "a random state outside state_dict": Setup(of(parts.Queue, network), doubt="module.queue", methods=BOTH),
    "a state in a closure": Setup(
        of(parts.HiddenState, network), doubt="differs from the record at step 0", methods=BOTH
    ),
    "unrecorded training": Setup(train=unrecorded_first, doubt="start='unrelated'", methods=BOTH),
    "a backbone under a new head": Setup(
        lambda data: parts.with_new_head(parts.pretrained(data)), doubt="start='unrelated'"
    ),
}
# These may well be exact, but nothing that the store keeps can show it.
RARE = {
    "a stream": Setup(
        data=lambda data: DataLoader(Stream(data), 8),
        recording={"ids_from_batch": 2},
        methods=("retrain",),
        doubt="No recorded step could be repeated",
    ),
    # A rewind that keeps the recorded order has the restore point's rate. Whether it does depends on torch's dropout.
    "then at a low rate": Setup(train=then_at_a_low_rate, methods=("retrain",), doubt="The rates come from the record"),
    "an average in a callback": Setup(
        callbacks=each(parts.Ema), methods=BOTH, doubt="such as a hook, changed 'net.", refusal="changed these weights"
    ),
    "a transfer hook": Setup(of(parts.Centring), **IN_ORDER, doubt="changed 'mean'"),
    "a DataModule with a state": Setup(data=parts.RunningMean, methods=BOTH, doubt="'data.mean'"),
    "plain attributes": Setup(of(parts.KeepsAttributes, network), methods=BOTH, doubt="'module.scale'"),
    "an optimiser from __init__, week by week": Setup(
        of(parts.KeepsItsOptimizer, lambda: network(nn.Tanh())), train=weekly, samples=(20,), doubt="'module.adam'"
    ),
}
CATALOGUE = ORDINARY | SHAPED_BY_THE_SAMPLES | RARE
NEEDS = {"WeightAveraging": hasattr(callbacks, "WeightAveraging"), "fused": torch.__version__ >= "2.4"}
