"""Building the user's model and data from import paths or a LightningCLI config."""

import copy
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim import Optimizer

from lightning_amnesia.cli.config import OPTIMIZER_SECTIONS, Section, read_config
from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.distributed import unsharded
from lightning_amnesia.internals.frameworks import NAMESPACES
from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.recording.callbacks import shapes_training
from lightning_amnesia.store.checkpoints import read_user_checkpoint

if TYPE_CHECKING:
    from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

    from lightning_amnesia.internals.trainers import Data

_STEP_OPTIONS = "precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"
_MODULE_CLASSES: tuple[type[LightningModule], ...] = tuple(space.LightningModule for space in NAMESPACES)


def import_object(path: str) -> Any:
    """Import `package.module:name` or `package.module.name`, looking in the current folder too."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except SystemExit as error:
        raise RequestError(
            f"Importing {path!r} ran its script. Put that under `if __name__ == '__main__':`."
        ) from error
    except Exception as error:  # the user's module may raise anything
        raise RequestError(f"Could not import {path!r}: {error}. Give MODULE:NAME, from the code's folder.") from error


def build_object(path: str) -> Any:
    """Return the object at an import path, or the result of calling it if it is a function or a class."""
    found = import_object(path)
    if not callable(found):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise RequestError(
            f"{path} needs arguments ({error}). Name a function that takes none, or use --config."
        ) from None
    return found()


class Project:
    """Builds the user's model, data and callbacks from --model, --config or both."""

    def __init__(self, model: str | None, config: Path | None, recorded: Mapping[str, str] | None = None) -> None:
        """`recorded` has the import paths of the run's classes, for sections without a class_path."""
        self.model = model
        self.config = config
        self.sections = read_config(config) if config else {}
        self._recorded = recorded or {}
        self._hyperparameters: Section = {}  # of the checkpoint that `trained` last loaded
        seed = self.sections.get("seed_everything")
        if type(seed) is int:  # the data's split may depend on it
            try:
                seed_everything(seed)
            except ValueError as error:
                raise RequestError(f"Could not use the seed_everything of {config}: {error}") from error

    def untrained(self) -> LightningModule:
        """Return a new model. Arguments that no config gives come from the checkpoint that `trained` last loaded."""
        source = import_object(self.model) if self.model else None
        saved = copy.deepcopy(self._hyperparameters)
        if self.config and not inspect.isfunction(source):
            model = self._from_config("model", self.model, saved)
        elif inspect.isclass(source):
            try:
                model = source(**{name: value for name, value in saved.items() if not name.startswith("_")})
            except TypeError as error:
                raise RequestError(
                    f"The checkpoint does not hold the arguments of {self.model} ({error}). Pass --config, or a "
                    "function that makes the model."
                ) from error
        else:
            model = build_object(self.model or "")
        if not isinstance(model, _MODULE_CLASSES):
            raise RequestError(f"{self.model or self.config} gave a {type(model).__name__}. Name a LightningModule.")
        if "optimizer" in self.sections:
            # LightningCLI's own method always returns the same optimiser, which copies and later fits would share.
            vars(model)["configure_optimizers"] = partial(self._configure_optimizers, model)
        return model

    def trained(self, checkpoint: Path) -> LightningModule:
        """Return a new model with the weights of a Lightning checkpoint or a saved state_dict."""
        import_object(self.model or self._class_path("model", None))  # its module may call add_safe_globals
        saved = read_user_checkpoint(checkpoint)
        self._hyperparameters = saved.get("hyper_parameters", {})
        model = self.untrained()
        with unsharded(model):
            model.configure_model()
        if "state_dict" in saved:
            model.on_load_checkpoint(saved)
        # `setup` may have compiled a part of the model, which changes the names of its tensors.
        model_names = {plain_name(name): name for name in model.state_dict()}
        state = copy.copy(saved.get("state_dict", saved))  # a new dict would lose the modules' versions
        for name in list(state):
            state[model_names.get(plain_name(str(name)), name)] = state.pop(name)
        try:
            model.load_state_dict(state, strict=getattr(model, "strict_loading", True))
        except RuntimeError as error:
            raise RequestError(f"{checkpoint} does not fit this model. {error}") from error
        return model

    def data(self, path: str | None) -> "Data | None":
        """Return the training data, from the config or from the import path `path`."""
        config_has_data = "data" in self.sections or (self.config and "data" in self._recorded)
        if config_has_data and (path is None or inspect.isclass(import_object(path))):
            return self._from_config("data", path)
        return build_object(path) if path else None

    def trainer_options(self) -> Section:
        """Return the config's Trainer options that change what an optimiser step does."""
        trainer = self._section("trainer")
        return {key: trainer[key] for key in _STEP_OPTIONS if trainer.get(key) is not None}

    def finish(self) -> Callable[[LightningModule], object] | None:
        """Return the function that the config's AmnesiacCallback has as `finish`, if any."""
        for section in filter(_is_our_callback, self._callback_sections()):
            if path := section.get("init_args", {}).get("finish"):
                return import_object(path)
        return None

    def callbacks(self, model_class: type) -> list[object]:
        """Return new instances of the config's callbacks that affect training."""
        sections = [section for section in self._callback_sections() if not _is_our_callback(section)]
        if not sections:
            return []
        cli = _cli_module(model_class)
        parser = cli.LightningArgumentParser(exit_on_error=False)
        parser.add_argument("--callbacks", type=list[cli.Callback])  # type: ignore[name-defined]
        try:
            callbacks = parser.instantiate(parser.parse_object({"callbacks": sections})).callbacks
        except (Exception, SystemExit) as error:  # a wrong value can fail anywhere in the user's constructor
            raise RequestError(f"Could not build the callbacks of {self.config}: {error}") from error
        return list(filter(shapes_training, callbacks))

    def _callback_sections(self) -> list[Section]:
        callbacks = self._section("trainer").get("callbacks") or []
        if not isinstance(callbacks, list):
            callbacks = [callbacks]
        return [callback if isinstance(callback, dict) else {"class_path": callback} for callback in callbacks]

    def _section(self, key: str) -> Section:
        section = self.sections.get(key, {})
        if not isinstance(section, dict):
            raise RequestError(
                f"The {key} of {self.config} is not a mapping. Pass the config.yaml that training saved."
            )
        return section

    def _class_path(self, key: str, from_option: str | None) -> str:
        """Return the import path of a section's class: its own `class_path`, the option's, or the recorded one."""
        path = self._section(key).get("class_path", from_option or self._recorded.get(key))
        if not path:
            raise RequestError(f"{self.config} has no {key}.class_path. Name the class with --{key}.")
        return str(path)

    def _from_config(self, key: str, from_option: str | None, saved: Section | None = None) -> Any:
        """Return the model or the data, as the config's section `key` describes it.

        A config lacks the arguments that the user's CLI links to others, so those come from `saved`.
        """
        path = self._class_path(key, from_option)
        cls = import_object(path)
        if not inspect.isclass(cls):
            raise RequestError(f"{path} is not a class, so the {key} section of {self.config} cannot build it.")
        parameters = inspect.signature(cls).parameters
        saved = {name: value for name, value in (saved or {}).items() if name in parameters}
        section = self._section(key)
        if "class_path" in section:
            section = section | {"class_path": path.replace(":", ".")}
            init_args = section.get("init_args") or {}
            if isinstance(init_args, dict):  # LightningCLI refuses anything else
                section["init_args"] = saved | init_args
        else:
            section = saved | section
        return self._run_cli(cls, {key: section}).config_init[key]

    def _configure_optimizers(self, model: LightningModule) -> OptimizerLRScheduler:
        """Return a new optimiser and scheduler for the model, as the config describes them."""
        sections = {key: self._section(key) for key in OPTIMIZER_SECTIONS if key in self.sections}
        for key, section in sections.items():
            if "class_path" not in section:
                raise RequestError(f"{self.config} has no {key}.class_path. Add it, with the rest under init_args.")
        cli = self._run_cli(type(model), sections)
        instantiate = _cli_module(type(model)).instantiate_class
        try:
            optimizer = instantiate(model.parameters(), cli.config_init["optimizer"])
            scheduler = instantiate(optimizer, cli.config_init["lr_scheduler"]) if "lr_scheduler" in sections else None
        except (TypeError, ValueError) as error:
            raise RequestError(f"Could not build the {' and '.join(sections)} of {self.config}: {error}") from error
        return cli.configure_optimizers(model, optimizer, scheduler)

    def _run_cli(self, cls: type, sections: dict[str, Section]) -> "LightningCLI":
        """Have LightningCLI parse and instantiate just these sections. `cls` is the model's class, or the data's."""
        module = _cli_module(cls)

        class SectionsCLI(module.LightningCLI):  # type: ignore[name-defined]
            def add_core_arguments_to_parser(self, parser: "LightningArgumentParser") -> None:
                for key, section in sections.items():
                    if key == "optimizer":
                        parser.add_optimizer_args((Optimizer,))
                    elif key == "lr_scheduler":
                        parser.add_lr_scheduler_args()
                    elif "class_path" in section:
                        parser.add_subclass_arguments(cls, key, fail_untyped=False)
                    else:
                        parser.add_class_arguments(cls, key, fail_untyped=False)

            def parse_arguments(self, parser: "LightningArgumentParser", args: dict[str, Section]) -> None:
                self.config = parser.parse_object(args)  # without the warning that sys.argv has arguments too

            def instantiate_trainer(self) -> None:
                """Requests make their own Trainers."""

        try:
            return SectionsCLI(
                **{"datamodule_class" if "data" in sections else "model_class": cls},
                args=sections,
                run=False,
                seed_everything_default=False,
                auto_configure_optimizers=False,
                parser_kwargs={"exit_on_error": False},
            )
        except (Exception, SystemExit) as error:  # a wrong value can fail anywhere in the user's constructor
            raise RequestError(f"Could not build the {' and '.join(sections)} of {self.config}: {error}") from error


def _is_our_callback(callback: Section) -> bool:
    return str(callback.get("class_path")).rpartition(".")[2] in ("AmnesiacCallback", "ForgettingMetrics")


def _cli_module(cls: type) -> ModuleType:
    """Return `lightning.pytorch.cli` or `pytorch_lightning.cli`, whichever package the class derives from.

    Only that one saves the hyperparameters as training did.
    """
    if not importlib.util.find_spec("jsonargparse"):
        raise RequestError("--config needs jsonargparse. Install the package with its 'config' extra.")
    matching = (space for space in NAMESPACES if issubclass(cls, (space.LightningModule, space.LightningDataModule)))
    package = next(matching, NAMESPACES[0])
    return importlib.import_module(f"{package.__name__}.cli")
