"""A repair runs under the last epoch's number, and what a hook did once in that epoch must not happen again."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from lightning_amnesia.internals import fit_loop, request_fit
from lightning_amnesia.internals.attributes import keeping_values
from lightning_amnesia.internals.tensors import keeping_layers
from lightning_amnesia.recording.attributes import Attributes, objects_of
from lightning_amnesia.recording.hook_watch import EPOCH_HOOKS, users_hooks
from lightning_amnesia.samples.state import DataState
from lightning_amnesia.training.fit import Fit


def undoing_repeats(fit: Fit) -> AbstractContextManager[None]:
    """The hooks still run, since a model from a checkpoint needs what they set."""
    hooks = {action: hook for action, hook in users_hooks(fit.trainer) if hook.endswith(EPOCH_HOOKS)}
    return fit_loop.around_hooks(fit.trainer, hooks, lambda action: _undoing(fit, hooks[action]))


@contextmanager
def _undoing(fit: Fit, hook: str) -> Iterator[None]:
    manifest, view = fit.job.manifest, Attributes(objects_of(fit.trainer))
    paths = {path for each in manifest.fits[-1:] for path in each.occasional.get(hook, ())}
    paths -= {
        path for each in manifest.fits[-1:] for other in each.edits if other != hook for path in each.edits[other]
    }
    first = manifest.setups[manifest.fits[-1].setup].attributes if manifest.fits else {}
    now = view.settings() if paths else {}
    acted = view.state([path for path in paths if path in now and now[path] != first.get(path)], None)
    names = {path.removeprefix("weights.") for path in paths} - fit.run.self_updated.keys()
    with ExitStack() as stack:
        stack.callback(DataState(fit.datasets).restore, only_trained=True)
        stack.callback(lambda: Attributes(objects_of(fit.trainer)).restore(acted))
        stack.enter_context(keeping_values([tensor for name, tensor in view.weights.items() if name in names]))
        if any(path.startswith("weights.") for path in paths):
            stack.enter_context(keeping_layers(fit.module))
        for optimizer in fit.trainer.optimizers:
            stack.enter_context(request_fit.adding_only_new_parameters(optimizer))
        yield
