"""The learning rates of a repair."""

from typing import Any

from lightning_amnesia.recording.weights import parameters_of

_WARM_UP = 10  # steps
_DECAY = 0.65  # the last share of the repair, over which the rate falls to zero


def rate_factor(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / min(_WARM_UP, 1 + steps / 4), (1 - step / steps) / _DECAY)


class Rates:
    """Runs the module's fresh optimisers from the highest rates that training reached, whatever its schedulers say."""

    def __init__(self, trainer: Any, recorded: dict[str, dict[str, float]]) -> None:
        module = trainer.lightning_module
        parameters = parameters_of(module)
        names = {id(parameter): name for name, parameter in parameters.items()}
        self.factor = 1.0
        if module.automatic_optimization:
            trainer.strategy.lr_scheduler_configs = []
        for number, optimizer in enumerate(trainer.optimizers):
            peaks = recorded.get(str(number), {})
            present = {names.get(id(p)) for group in optimizer.param_groups for p in group["params"]}
            late = [name for name in peaks if name in parameters and name not in present]
            for rate in sorted({peaks[name] for name in late}):  # a callback unfroze these in mid-run
                optimizer.add_param_group({"params": [parameters[name] for name in late if peaks[name] == rate]})
            for name in peaks.keys() & parameters.keys():
                parameters[name].requires_grad_(True)
            bases = [
                max(peaks.get(names.get(id(p), ""), 0.0) for p in group["params"]) or group.get("lr")
                for group in optimizer.param_groups
                if group["params"]
            ]
            optimizer.register_step_pre_hook(lambda optimizer, *_, bases=bases: self._apply(optimizer, bases))

    def _apply(self, optimizer: Any, bases: list[Any]) -> None:
        for group, base in zip((group for group in optimizer.param_groups if group["params"]), bases, strict=False):
            if base:
                group["lr"] = base * self.factor
