"""Running recorded fits one after another on the same fresh objects, each with a Trainer of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from lightning_amnesia.recording import fit_state
from lightning_amnesia.training.launch import Launcher
from lightning_amnesia.training.replay.recipe import Objects, Recipe
from lightning_amnesia.training.replay.rerun import Entry, Outcome, Rerun
from lightning_amnesia.training.replay.script import Script


@dataclass
class Fits:
    launcher: Launcher
    recipe: Recipe
    objects: Objects
    scripts: Sequence[Script]
    entry: Entry  # the first one's

    def run(self, hooks_for: Callable[[Script, Entry], Rerun]) -> Iterator[Outcome]:
        launcher, objects, entry = self.launcher, self.objects, self.entry
        for number, script in enumerate(self.scripts):
            following = self.scripts[number + 1 : number + 2]
            if number:
                self.recipe.begin_fit(objects, script.setup)
            fit_state.set_modes(objects.module, script.setup.eval_mode, script.setup.frozen)
            hooks = hooks_for(script, entry)
            hooks.seed_offset, hooks.hands_on = number, any(each.fit.resumes for each in following)
            hooks.gives_result = hooks.gives_result and not following
            if len(self.scripts) > 1:
                hooks.title += f" fit {number + 1} of {len(self.scripts)}"
            setup = replace(script.setup, trainer=hooks.trainer_options())
            callbacks = self.recipe.callbacks(objects, script.setup)
            trainer = launcher.trainers.for_replay(objects.module, launcher.record.run, setup, callbacks)
            outcome = launcher.fit(trainer, objects.module, objects.data, hooks)
            entry = Entry(carried=outcome.state, own_settings=entry.own_settings)
            outcome.state = None
            yield outcome
