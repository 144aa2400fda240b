"""Reading a LightningCLI config file, with limits on its size."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lightning_amnesia.errors import RequestError

MAX_BYTES = 1 << 20
MAX_VALUES = 1_000_000
MAX_DEPTH = 100
OPTIMIZER_SECTIONS: tuple[str, ...] = ("optimizer", "lr_scheduler")
Section = dict[str, Any]
_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


class _Size(NamedTuple):
    values: int  # with all aliases expanded
    aliases: int  # only those of a list or a mapping


def read_config(path: Path) -> Section:
    """Return the sections that a request uses. Keys that only the user's own CLI knows are left out."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        _check_size(text)
        config = yaml.load(text, _LOADER)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise RequestError(f"Could not read the config {path}: {error}") from error
    if isinstance(config, dict):
        config = config.get("fit", config)
    if not isinstance(config, dict):
        raise RequestError(f"{path} is not a LightningCLI config. Pass the config.yaml of the training run.")
    sections = {key: config[key] for key in ("model", "data", "trainer", *OPTIMIZER_SECTIONS) if config.get(key)}
    return sections | {"seed_everything": config.get("seed_everything")}


def _check_size(text: bytes) -> None:
    """Raise ValueError if the YAML is too long, too deep, or too large once its aliases are expanded.

    This reads only the parser's events and builds nothing, since aliases of aliases multiply without bound.
    """
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB. Keep data in files of its own.")
    values = 0
    aliases = 0
    open_collections: list[tuple[str | None, _Size]] = []  # each one's anchor, and the counts where it began
    size_by_anchor: dict[str | None, _Size] = {}
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            target = size_by_anchor.get(event.anchor, _Size(values=1, aliases=0))
            is_recursive = any(anchor == event.anchor for anchor, _ in open_collections)
            if target.aliases or is_recursive:
                raise ValueError(f"*{event.anchor} is an alias of something that holds aliases. Write it out.")
            values += target.values
            if target.values > 1:
                aliases += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, _Size(values, aliases)))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, at_start = open_collections.pop()
            size_by_anchor[anchor] = _Size(values - at_start.values, aliases - at_start.aliases)
        values += 1
        if len(open_collections) > MAX_DEPTH or values > MAX_VALUES:
            raise ValueError(f"it is over {MAX_DEPTH} levels deep, or its aliases expand past {MAX_VALUES:,} values.")
