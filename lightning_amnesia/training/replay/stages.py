"""Giving a replay's Trainer and optimisers the settings that each recorded step had."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from torch.optim import Optimizer

from lightning_amnesia.internals.request_fit import holding_schedulers
from lightning_amnesia.internals.tensors import report_rates
from lightning_amnesia.store.manifest import Manifest
from lightning_amnesia.store.run import TrainingRun
from lightning_amnesia.training import optimizers
from lightning_amnesia.training.fit import Fit
from lightning_amnesia.training.replay.script import Window
from lightning_amnesia.weights import parameters_of


def run_at(manifest: Manifest, stage: int) -> TrainingRun:
    """The recorded run as it stood at a stage."""
    run = TrainingRun.from_stored(asdict(manifest.training) | manifest.stages[stage])
    frozen = set(run.frozen)
    run.rates = {
        str(number): {
            name: run.rates.get(str(number), {}).get(name, 0.0)
            for group in settings.groups
            for name in group.parameters
            if name not in frozen
        }
        for number, settings in enumerate(run.optimizers)
    }
    return run


class StepSettings:
    """It acts just before a window's first batch, so that it has the last word over the module's own hooks."""

    def __init__(self, fit: Fit, runs: dict[int, TrainingRun]) -> None:
        self.fit, self.trainer, self.runs = fit, fit.trainer, runs
        self._stage = -1
        self._values: dict[tuple[int, int], list[float]] = {}  # by optimiser and group
        self._followed: list[object] = []  # optimisers and schedulers
        self._follow()

    def before(self, window: Window) -> None:
        trainer, run = self.trainer, self.runs[window.stage]
        if window.stage != self._stage:
            self._stage = window.stage
            optimizers.match_the_run(trainer, run)
            optimizers.set_modes(self.fit.module, run)
            if "gradient_clip_val" not in self.fit.job.settings.trainer_kwargs:
                trainer.gradient_clip_val = run.gradient_clip_val
            self._follow()
        assert trainer.timeline
        trainer.timeline.first_step += window.global_step - trainer.global_step
        assert window.settings is not None
        self._values |= {(number, group): values for _, number, group, *values in window.settings[::-1].tolist()}
        self._apply()
        for config in trainer.lr_scheduler_configs:
            report_rates(config.scheduler)

    def load(self, states: Sequence[Mapping[str, Mapping[str, object]]]) -> None:
        """Each optimiser's state, by parameter name."""
        names = {id(parameter): name for name, parameter in parameters_of(self.fit.module).items()}
        for optimizer, state in zip(self.trainer.optimizers, states, strict=False):
            held = [names.get(id(p), "") for group in optimizer.param_groups for p in group["params"]]
            if by_place := {place: state[name] for place, name in enumerate(held) if name in state}:
                optimizer.load_state_dict(optimizer.state_dict() | {"state": by_place})

    def _follow(self) -> None:
        known = set(map(id, self._followed))
        configs = [config for config in self.trainer.lr_scheduler_configs if id(config) not in known]
        new: list[Optimizer] = [optimizer for optimizer in self.trainer.optimizers if id(optimizer) not in known]
        self.fit.patches.enter_context(holding_schedulers(configs))
        for optimizer in new:
            optimizer.register_step_pre_hook(lambda *_: self._apply())
        self._followed += [*configs, *new]

    def _apply(self) -> None:
        for number, optimizer in enumerate(self.trainer.optimizers):
            for place, group in enumerate(optimizer.param_groups):
                rate, momentum, beta2, decay = self._values.get((number, place), [math.nan] * 4)
                if "betas" in group and not math.isnan(momentum):
                    group["betas"], momentum = (momentum, *group["betas"][1:-1], beta2), math.nan
                recorded = {"lr": rate, "momentum": momentum, "weight_decay": decay}
                group.update({key: value for key, value in recorded.items() if not math.isnan(value)})
