"""Giving a request the optimisers that the run ended with, whatever `configure_optimizers` makes today."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.frameworks import namespace_of
from lightning_amnesia.internals.tensors import plain_name, report_rates, stepping_optimizers
from lightning_amnesia.recording.description import kind_of
from lightning_amnesia.store.run import OptimizerSettings, ParameterGroup, TrainingRun
from lightning_amnesia.weights import parameters_of

_TORCH = "torch.optim."


def set_modes(model: LightningModule, run: TrainingRun) -> None:
    """Lightning leaves modes as it finds them, so put each submodule in the one that it was trained in."""
    evaluated = set(run.eval_mode)
    for name, module in model.named_modules():
        module.training = plain_name(name) not in evaluated


def freeze_untrained(module: LightningModule, run: TrainingRun) -> None:
    """Whatever froze these in training, a callback for instance, may be gone."""
    frozen = set(run.frozen) - run.trained()
    for name, parameter in parameters_of(module).items():
        if name in frozen:
            parameter.requires_grad_(False)


def unfreeze_trained(module: LightningModule, run: TrainingRun) -> None:
    freeze_untrained(module, run)
    trained = run.trained()
    for name, parameter in parameters_of(module).items():
        if name in trained:
            parameter.requires_grad_(True)


def from_the_record(module: LightningModule, run: TrainingRun) -> list[Optimizer]:
    """For a module without `configure_optimizers`, as LightningCLI allows."""
    parameters = parameters_of(module)
    return [
        _matched(None, settings, run.rates.get(str(n), {}), parameters) for n, settings in enumerate(run.optimizers)
    ]


def match_the_run(trainer: Trainer, run: TrainingRun) -> None:
    """The recorded kinds, groups and options, holding every parameter that the run trained and moving no other."""
    module, built = trainer.lightning_module, list(trainer.optimizers)
    parameters, trained = parameters_of(module), run.trained()
    unfreeze_trained(module, run)
    matched = [
        _matched(built[number] if number < len(built) else None, settings, run.rates.get(str(number), {}), parameters)
        for number, settings in enumerate(run.optimizers)
    ]
    held = {id(p) for optimizer in matched for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in parameters.items():
        if id(parameter) in held and name not in trained:
            parameter.requires_grad_(False)
    if list(map(id, matched)) != list(map(id, built)):
        trainer.optimizers = matched
        replaced = {id(old): new for old, new in zip(built, matched, strict=False)}
        for config in trainer.lr_scheduler_configs:
            config.scheduler = copy.copy(config.scheduler)  # a closure may have handed over the user's own
            config.scheduler.optimizer = replaced.get(id(config.scheduler.optimizer), matched[0])
    for _ in range(run.schedulers - len(trainer.lr_scheduler_configs)):
        constant = torch.optim.lr_scheduler.ConstantLR(matched[0], 1.0)
        trainer.lr_scheduler_configs.append(namespace_of(module).utilities.types.LRSchedulerConfig(constant))


def _matched(
    built: Optimizer | None,
    settings: OptimizerSettings,
    rates: Mapping[str, float],
    parameters: Mapping[str, Tensor],
) -> Optimizer:
    names = {id(parameter): name for name, parameter in parameters.items()}
    if settings.kind is None:
        if built is None:
            raise RequestError(
                "The module has no configure_optimizers, and this store does not say what the run used. Give the "
                "module the method, or pass the run's config to the command."
            )
        layout = [[names[id(p)] for p in group["params"] if id(p) in names] for group in built.param_groups]
        own_settings = OptimizerSettings(kind_of(built), [ParameterGroup(members, {}) for members in layout])
        return _matched(built, own_settings, rates, parameters)
    from_torch = settings.kind.startswith(_TORCH)
    class_name = settings.kind.rpartition(".")[2]  # a script's own classes change their module when it is imported
    if built and (type(built).__name__, kind_of(built).startswith(_TORCH)) != (class_name, from_torch):
        built = None
    if built and any(id(p) not in names for group in built.param_groups for p in group["params"]):
        built = None  # a closure has returned the optimiser of the user's model, and this is a copy
    if built is None and not (from_torch and hasattr(torch.optim, class_name)):
        raise RequestError(
            f"The run trained with {settings.kind}, which configure_optimizers does not return and we cannot build. "
            "Load the model with the arguments or the config of that run, so that it makes the same optimiser."
        )
    placed = {name for group in settings.groups for name in group.parameters}
    late = [name for name in rates if name not in placed]  # trained by an earlier fit, or unfrozen by a callback
    extra = [
        ParameterGroup([name for name in late if rates[name] == rate], {}) for rate in sorted({rates[n] for n in late})
    ]
    own = {id(p): group for group in (built.param_groups if built else ()) for p in group["params"]}
    groups: list[dict[str, Any]] = []
    for recorded in (*settings.groups, *extra):
        members = [parameters[name] for name in recorded.parameters if name in parameters]
        group = (
            {key: value for key, value in own.get(id(members[0]), {}).items() if key != "param_names"}
            if members
            else {}
        )
        if from_torch:  # other optimisers keep state among their options
            group |= {
                key: tuple(value) if isinstance(value, list) else value for key, value in recorded.options.items()
            }
        peak = max((rates.get(name, 0.0) for name in recorded.parameters), default=0.0)
        groups.append(({"lr": peak} if peak else {}) | group | {"params": members})
    if built is None:
        return getattr(torch.optim, class_name)(groups, lr=max(rates.values(), default=0.0))
    if [list(map(id, group["params"])) for group in groups] == [list(map(id, g["params"])) for g in built.param_groups]:
        for old, new in zip(built.param_groups, groups, strict=True):
            old.update(new | {"params": old["params"]})
    else:
        built.param_groups.clear()
        for group in groups:
            built.add_param_group(group)
    return built


@contextmanager
def keeping_options(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Put back each group's rate and other options. A module may hold on to its optimiser, and use it again."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    saved = [
        {key: each.clone() if isinstance(each, Tensor) else each for key, each in group.items()} for group in groups
    ]
    try:
        yield
    finally:
        for group, options in zip(groups, saved, strict=True):
            group.update(options)


class Rates:
    """Sets each group's rate to a multiple of its recorded one, whatever the module's own code does to it."""

    def __init__(self, trainer: Trainer, recorded: Mapping[str, Mapping[str, float]]) -> None:
        self.trainer, self._factor = trainer, 1.0
        names = {id(parameter): name for name, parameter in parameters_of(trainer.lightning_module).items()}
        self._bases: list[tuple[dict[str, Any], float]] = []
        for number, optimizer in enumerate(stepping_optimizers(trainer)):
            rates = recorded.get(str(number), {})
            for group in optimizer.param_groups:
                found = max((rates.get(names.get(id(p), ""), 0.0) for p in group["params"]), default=0.0)
                if base := found or float(group.get("lr") or 0):
                    self._bases.append((group, base))
            optimizer.register_step_pre_hook(lambda *_: self._apply())
        self.scale(1.0)

    def scale(self, factor: float) -> None:
        self._factor = factor
        self._apply()
        for config in self.trainer.lr_scheduler_configs:
            report_rates(config.scheduler)

    def _apply(self) -> None:
        for group, base in self._bases:
            if isinstance(group.get("lr"), Tensor):  # compiled and quantised optimisers need it to stay one
                group["lr"].fill_(base * self._factor)
            else:
                group["lr"] = base * self._factor
