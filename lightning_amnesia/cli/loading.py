"""The user's model and data, from import paths or a LightningCLI config."""

import copy
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim import Optimizer

from lightning_amnesia.cli.config import OPTIMIZATION, Section, read_config
from lightning_amnesia.errors import RequestError
from lightning_amnesia.internals.distributed import unsharded
from lightning_amnesia.internals.frameworks import NAMESPACES
from lightning_amnesia.internals.tensors import plain_name
from lightning_amnesia.recording.callbacks import shapes_training
from lightning_amnesia.store.checkpoints import read_users

if TYPE_CHECKING:
    from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

_OF_A_STEP = "precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"
_MODULES: tuple[type[LightningModule], ...] = tuple(space.LightningModule for space in NAMESPACES)


def imported(path: str) -> Any:
    """`package.module:name` or `package.module.name`, looked for in the current folder too."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except SystemExit as error:
        raise RequestError(
            f"Importing {path!r} ran its script. Put that under `if __name__ == '__main__':`."
        ) from error
    except Exception as error:
        raise RequestError(f"Could not import {path!r}: {error}. Give MODULE:NAME, from the code's folder.") from error


def made(path: str) -> Any:
    """The imported object, or what it returns if it is a function or a class."""
    found = imported(path)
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
    """How to build the model and its data."""

    def __init__(self, model: str | None, config: Path | None, recorded: Mapping[str, str] | None = None) -> None:
        """`recorded` names the run's classes, for sections without a class_path."""
        self.model, self.config, self._recorded = model, config, recorded or {}
        self._saved_arguments: Section = {}
        self.sections = read_config(config) if config else {}
        seed = self.sections.get("seed_everything")
        if type(seed) is int:  # the data's split may depend on it
            try:
                seed_everything(seed)
            except ValueError as error:
                raise RequestError(f"Could not use the seed_everything of {config}: {error}") from error

    def untrained(self, checkpoint: Path) -> LightningModule:
        kind = imported(self.model) if self.model else None
        if self.config and not inspect.isfunction(kind):
            model = self._from_config("model", self.model, self._saved_arguments)
        elif inspect.isclass(kind):
            saved = read_users(checkpoint).get("hyper_parameters", {})
            try:
                model = kind(**{name: value for name, value in saved.items() if not name.startswith("_")})
            except TypeError as error:
                raise RequestError(
                    f"{checkpoint} does not hold the arguments of {self.model} ({error}). Pass --config, or a "
                    "function that makes the model."
                ) from error
        else:
            model = made(self.model or "")
        if not isinstance(model, _MODULES):
            raise RequestError(f"{self.model or self.config} gave a {type(model).__name__}. Name a LightningModule.")
        if "optimizer" in self.sections:
            # LightningCLI's own method returns one optimiser for good, which copies and later fits would share.
            vars(model)["configure_optimizers"] = partial(self._configure_optimizers, model)
        return model

    def trained(self, checkpoint: Path) -> LightningModule:
        saved = read_users(checkpoint)
        self._saved_arguments = saved.get("hyper_parameters", {})
        model = self.untrained(checkpoint)
        with unsharded(model):
            model.configure_model()
        if "state_dict" in saved:
            model.on_load_checkpoint(saved)
        own = {plain_name(name): name for name in model.state_dict()}  # `setup` may have compiled a part
        state = copy.copy(saved.get("state_dict", saved))  # with its modules' versions
        for name in list(state):
            state[own.get(plain_name(str(name)), name)] = state.pop(name)
        try:
            model.load_state_dict(state, strict=getattr(model, "strict_loading", True))
        except RuntimeError as error:
            raise RequestError(f"{checkpoint} does not fit this model. {error}") from error
        return model

    def data(self, path: str | None) -> Any:
        """A DataModule, anything that a Trainer takes as a loader, or None."""
        if ("data" in self.sections or (self.config and "data" in self._recorded)) and (
            path is None or inspect.isclass(imported(path))
        ):
            return self._from_config("data", path)
        return made(path) if path else None

    def trainer_options(self) -> dict[str, Any]:
        """Those of the config that shape a step."""
        return {
            key: value for key, value in self._section("trainer").items() if key in _OF_A_STEP and value is not None
        }

    def finish(self) -> Any:
        """Return the function that the config's AmnesiacCallback has as `finish`, if any."""
        ours = (each for each in self._callback_sections() if _is_ours(each))
        path = next((each.get("init_args", {}).get("finish") for each in ours), None)
        return imported(path) if path else None

    def callbacks(self, kind: type) -> list[object]:
        """Return new ones of the config's callbacks that shape training. `kind` is the model's class."""
        sections = [each for each in self._callback_sections() if not _is_ours(each)]
        if not sections:
            return []
        cli = _cli_module(kind)
        parser = cli.LightningArgumentParser(exit_on_error=False)
        parser.add_argument("--callbacks", type=list[cli.Callback])  # type: ignore[name-defined]
        try:
            made = parser.instantiate_classes(parser.parse_object({"callbacks": sections})).callbacks
        except (Exception, SystemExit) as error:  # a wrong value can fail anywhere in the user's constructor
            raise RequestError(f"Could not build the callbacks of {self.config}: {error}") from error
        return list(filter(shapes_training, made))

    def _callback_sections(self) -> list[Section]:
        found = self._section("trainer").get("callbacks") or []
        sections = found if isinstance(found, list) else [found]
        return [each if isinstance(each, dict) else {"class_path": each} for each in sections]

    def _section(self, key: str) -> Section:
        section = self.sections.get(key, {})
        if not isinstance(section, dict):
            raise RequestError(
                f"The {key} of {self.config} is not a mapping. Pass the config.yaml that training saved."
            )
        return section

    def _from_config(self, key: str, path: str | None, saved: Section | None = None) -> Any:
        """An instance of the section's `class_path`, or of the class at `path` if the section has none.

        A config lacks the arguments that the user's CLI links to others, so those are taken as they were `saved`.
        """
        section, path = self._section(key), path or self._recorded.get(key)
        if "class_path" in section:
            path = str(section["class_path"])
            section = section | {"class_path": path.replace(":", ".")}
        if not path:
            raise RequestError(f"{self.config} has no {key}.class_path. Name the class with --{key}.")
        kind = imported(path)
        if not inspect.isclass(kind):
            raise RequestError(f"{path} is not a class, so the {key} section of {self.config} cannot build it.")
        arguments = inspect.signature(kind).parameters
        saved = {name: value for name, value in (saved or {}).items() if name in arguments}
        if "class_path" not in section:
            section = saved | section
        elif isinstance(given := section.get("init_args") or {}, dict):
            section = section | {"init_args": saved | given}
        return self._run_cli(kind, {key: section}).config_init[key]

    def _configure_optimizers(self, model: LightningModule) -> OptimizerLRScheduler:
        sections = {key: self._section(key) for key in OPTIMIZATION if key in self.sections}
        for key, section in sections.items():
            if "class_path" not in section:
                raise RequestError(f"{self.config} has no {key}.class_path. Add it, with the rest under init_args.")
        cli, instantiate = self._run_cli(type(model), sections), _cli_module(type(model)).instantiate_class
        try:
            optimizer = instantiate(model.parameters(), cli.config_init["optimizer"])
            scheduler = instantiate(optimizer, cli.config_init["lr_scheduler"]) if "lr_scheduler" in sections else None
        except (TypeError, ValueError) as error:
            raise RequestError(f"Could not build the {' and '.join(sections)} of {self.config}: {error}") from error
        return cli.configure_optimizers(model, optimizer, scheduler)

    def _run_cli(self, kind: type, sections: dict[str, Section]) -> "LightningCLI":
        """Have LightningCLI parse and instantiate just these sections. `kind` is the model's class, or the data's."""
        module = _cli_module(kind)

        class SectionsCLI(module.LightningCLI):  # type: ignore[name-defined]
            def add_core_arguments_to_parser(self, parser: "LightningArgumentParser") -> None:
                for key, section in sections.items():
                    if key == "optimizer":
                        parser.add_optimizer_args((Optimizer,))
                    elif key == "lr_scheduler":
                        parser.add_lr_scheduler_args()
                    elif "class_path" in section:
                        parser.add_subclass_arguments(kind, key, fail_untyped=False)
                    else:
                        parser.add_class_arguments(kind, key, fail_untyped=False)

            def parse_arguments(self, parser: "LightningArgumentParser", args: dict[str, Section]) -> None:
                self.config = parser.parse_object(args)  # without the warning that sys.argv has arguments too

            def instantiate_trainer(self) -> None:
                """Requests make their own Trainers."""

        try:
            return SectionsCLI(
                **{"datamodule_class" if "data" in sections else "model_class": kind},
                args=sections,
                run=False,
                seed_everything_default=False,
                auto_configure_optimizers=False,
                parser_kwargs={"exit_on_error": False},
            )
        except (Exception, SystemExit) as error:  # a wrong value can fail anywhere in the user's constructor
            raise RequestError(f"Could not build the {' and '.join(sections)} of {self.config}: {error}") from error


def _is_ours(callback: Section) -> bool:
    return str(callback.get("class_path")).rpartition(".")[2] in ("AmnesiacCallback", "ForgettingMetrics")


def _cli_module(kind: type) -> ModuleType:
    """The `cli` of the class's own namespace: only that one saves the hyperparameters as training did."""
    if not importlib.util.find_spec("jsonargparse"):
        raise RequestError("--config needs jsonargparse. Install the package with its 'config' extra.")
    spaces = (space for space in NAMESPACES if issubclass(kind, (space.LightningModule, space.LightningDataModule)))
    return importlib.import_module(f"{next(spaces, NAMESPACES[0]).__name__}.cli")
