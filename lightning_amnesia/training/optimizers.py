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
_Group = dict[str, Any]  # one of an optimiser's `param_groups`, as torch types it


def set_modes(model: LightningModule, run: TrainingRun) -> None:
    """Put each submodule in the mode, train or eval, that it was trained in. Lightning leaves modes as they are."""
    evaluated = set(run.eval_mode)
    for name, module in model.named_modules():
        module.training = plain_name(name) not in evaluated


def unfreeze_trained(module: LightningModule, run: TrainingRun) -> None:
    """Unfreeze the parameters that the run trained, and freeze those that it always left frozen.

    Whatever did this in training, a callback for instance, may be gone.
    """
    trained = run.trained()
    frozen = set(run.frozen)
    for name, parameter in parameters_of(module).items():
        if name in trained:
            parameter.requires_grad_(True)
        elif name in frozen:
            parameter.requires_grad_(False)


def from_the_record(module: LightningModule, run: TrainingRun) -> list[Optimizer]:
    """Build the run's optimisers for a module without `configure_optimizers`, as LightningCLI allows."""
    return _recorded_optimizers([], parameters_of(module), run)


def match_the_run(trainer: Trainer, run: TrainingRun) -> None:
    """Give the Trainer's optimisers the recorded classes, groups and options, and the run's number of schedulers.

    Afterwards they hold every parameter that the run trained, and move no other.
    """
    module = trainer.lightning_module
    parameters = parameters_of(module)
    configured = list(trainer.optimizers)
    unfreeze_trained(module, run)
    matched = _recorded_optimizers(configured, parameters, run)

    held = {id(p) for optimizer in matched for group in optimizer.param_groups for p in group["params"]}
    trained = run.trained()
    for name, parameter in parameters.items():
        if id(parameter) in held and name not in trained:
            parameter.requires_grad_(False)

    if list(map(id, matched)) != list(map(id, configured)):
        trainer.optimizers = matched
        replacements = {id(old): new for old, new in zip(configured, matched, strict=False)}
        for config in trainer.lr_scheduler_configs:
            config.scheduler = copy.copy(config.scheduler)  # a closure may have handed over the user's own
            config.scheduler.optimizer = replacements.get(id(config.scheduler.optimizer), matched[0])
    for _ in range(run.schedulers - len(trainer.lr_scheduler_configs)):
        constant = torch.optim.lr_scheduler.ConstantLR(matched[0], 1.0)
        trainer.lr_scheduler_configs.append(namespace_of(module).utilities.types.LRSchedulerConfig(constant))


def _recorded_optimizers(
    configured: list[Optimizer], parameters: Mapping[str, Tensor], run: TrainingRun
) -> list[Optimizer]:
    """Return one optimiser for each of the run's. Those that the module has `configured` are reused where they fit."""
    matched = []
    for number, settings in enumerate(run.optimizers):
        own = configured[number] if number < len(configured) else None
        matched.append(_recorded_optimizer(own, settings, run.rates.get(str(number), {}), parameters))
    return matched


def _recorded_optimizer(
    own: Optimizer | None, settings: OptimizerSettings, rates: Mapping[str, float], parameters: Mapping[str, Tensor]
) -> Optimizer:
    """Return the module's `own` optimiser with the recorded groups and options, or else build a new one."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    if settings.kind is None:
        settings = _settings_of(own, names)
    assert settings.kind is not None
    from_torch = settings.kind.startswith(_TORCH)
    class_name = settings.kind.rpartition(".")[2]  # a script's own classes change their module when it is imported

    if own is not None:
        same_class = type(own).__name__ == class_name and kind_of(own).startswith(_TORCH) == from_torch
        # A closure may have returned the optimiser of the user's model, while this module is a copy.
        same_module = all(id(p) in names for group in own.param_groups for p in group["params"])
        if same_class and same_module:
            _set_groups(own, _param_groups(settings, rates, parameters, own.param_groups, from_torch))
            return own
    if not (from_torch and hasattr(torch.optim, class_name)):
        raise RequestError(
            f"The run trained with {settings.kind}, which configure_optimizers does not return and we cannot build. "
            "Load the model with the arguments or the config of that run, so that it makes the same optimiser."
        )
    groups = _param_groups(settings, rates, parameters, [], from_torch)
    return getattr(torch.optim, class_name)(groups, lr=max(rates.values(), default=0.0))


def _settings_of(own: Optimizer | None, names: Mapping[int, str]) -> OptimizerSettings:
    """Return the class and the groups of the module's `own` optimiser, for a store that has not recorded them."""
    if own is None:
        raise RequestError(
            "The module has no configure_optimizers, and this store does not say what the run used. Give the "
            "module the method, or pass the run's config to the command."
        )
    groups = []
    for group in own.param_groups:
        members = [names[id(p)] for p in group["params"] if id(p) in names]
        groups.append(ParameterGroup(members, {}))
    return OptimizerSettings(kind_of(own), groups)


def _param_groups(
    settings: OptimizerSettings,
    rates: Mapping[str, float],
    parameters: Mapping[str, Tensor],
    own_groups: list[_Group],
    from_torch: bool,
) -> list[_Group]:
    """Return `param_groups` as recorded. Options that the record lacks come from the module's `own_groups`."""
    recorded_groups = list(settings.groups)
    grouped = {name for group in settings.groups for name in group.parameters}
    ungrouped = [name for name in rates if name not in grouped]  # trained by an earlier fit, or unfrozen by a callback
    for rate in sorted({rates[name] for name in ungrouped}):
        recorded_groups.append(ParameterGroup([name for name in ungrouped if rates[name] == rate], {}))

    own_group_of = {id(p): group for group in own_groups for p in group["params"]}
    groups = []
    for recorded in recorded_groups:
        members = [parameters[name] for name in recorded.parameters if name in parameters]
        group: _Group = {}
        if highest_rate := max((rates.get(name, 0.0) for name in recorded.parameters), default=0.0):
            group["lr"] = highest_rate
        if members:
            group |= own_group_of.get(id(members[0]), {})
            group.pop("param_names", None)
        if from_torch:  # other optimisers keep state among their options
            for key, value in recorded.options.items():
                group[key] = tuple(value) if isinstance(value, list) else value  # JSON has made lists of tuples
        group["params"] = members
        groups.append(group)
    return groups


def _set_groups(optimizer: Optimizer, groups: list[_Group]) -> None:
    """Replace the optimiser's groups. If they hold the same parameters, only their options change."""

    def layout(groups: list[_Group]) -> list[list[int]]:
        return [[id(p) for p in group["params"]] for group in groups]

    if layout(groups) == layout(optimizer.param_groups):
        for old, new in zip(optimizer.param_groups, groups, strict=True):
            old.update(new | {"params": old["params"]})
    else:
        optimizer.param_groups.clear()
        for group in groups:
            optimizer.add_param_group(group)


@contextmanager
def keeping_options(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Restore each group's rate and other options afterwards. A module may keep its optimiser, and use it again."""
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
        self.trainer = trainer
        self._factor = 1.0
        names = {id(parameter): name for name, parameter in parameters_of(trainer.lightning_module).items()}
        self._base_rates: list[tuple[_Group, float]] = []
        for number, optimizer in enumerate(stepping_optimizers(trainer)):
            rates = recorded.get(str(number), {})
            for group in optimizer.param_groups:
                highest = max((rates.get(names.get(id(p), ""), 0.0) for p in group["params"]), default=0.0)
                if base := highest or float(group.get("lr") or 0):
                    self._base_rates.append((group, base))
            optimizer.register_step_pre_hook(lambda *_: self._apply())
        self.scale(1.0)

    def scale(self, factor: float) -> None:
        self._factor = factor
        self._apply()
        for config in self.trainer.lr_scheduler_configs:
            report_rates(config.scheduler)

    def _apply(self) -> None:
        for group, base in self._base_rates:
            if isinstance(group.get("lr"), Tensor):  # compiled and quantised optimisers need it to stay one
                group["lr"].fill_(base * self._factor)
            else:
                group["lr"] = base * self._factor
