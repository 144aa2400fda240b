"""Reading a LightningCLI config, within limits."""

from pathlib import Path
from typing import Any

import yaml

from lightning_amnesia.errors import RequestError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 20, 1_000_000, 100
OPTIMIZATION: tuple[str, ...] = ("optimizer", "lr_scheduler")
Section = dict[str, Any]
_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


def read_config(path: Path) -> Section:
    """The sections that a request uses. Keys that only the user's own CLI knows are left out."""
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
    sections = {key: config[key] for key in ("model", "data", "trainer", *OPTIMIZATION) if config.get(key)}
    return sections | {"seed_everything": config.get("seed_everything")}


def _check_size(text: bytes) -> None:
    """Before anything is built: aliases of aliases multiply without bound."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB. Keep data in files of its own.")
    values, aliases = 0, 0
    opened: list[tuple[str | None, int, int]] = []  # each collection's anchor, and the two counts at its start
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            size, inner = anchored.get(event.anchor, (1, 0))
            if inner or any(anchor == event.anchor for anchor, _, _ in opened):
                raise ValueError(f"*{event.anchor} is an alias of something that holds aliases. Write it out.")
            values, aliases = values + size, aliases + (size > 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, aliases))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, *before = opened.pop()
            anchored[anchor] = values - before[0], aliases - before[1]
        values += 1
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            raise ValueError(f"it is over {MAX_DEPTH} levels deep, or its aliases expand past {MAX_VALUES:,} values.")
