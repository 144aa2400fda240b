"""Running recorded fits one after another on the same fresh objects, each with a Trainer of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from lightning_amnesia.recording import fit_state
from lightning_amnesia.training.job import Job
from lightning_amnesia.training.launch import run_fit
from lightning_amnesia.training.replay.recipe import Objects, Recipe
from lightning_amnesia.training.replay.rerun import Entry, Outcome, Rerun
from lightning_amnesia.training.replay.script import Script
from lightning_amnesia.training.trainer import make_trainer


@dataclass
class Fits:
    job: Job
    recipe: Recipe
    objects: Objects
    scripts: Sequence[Script]
    entry: Entry  # the first one's

    def run(self, hooks_for: Callable[[Script, Entry], Rerun]) -> Iterator[Outcome]:
        job, objects, entry = self.job, self.objects, self.entry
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
            given = job.settings.trainer_kwargs | {"callbacks": self.recipe.callbacks(objects, script.setup)}
            trainer = make_trainer(
                objects.module, given, job.run, job.scratch, replace(script.setup, trainer=hooks.trainer_options())
            )
            outcome = run_fit(job, trainer, objects.module, objects.data, hooks)
            entry = Entry(carried=outcome.state, own_settings=entry.own_settings)
            outcome.state = None
            yield outcome
