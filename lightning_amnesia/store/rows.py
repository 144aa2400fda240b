"""Reading rows back: one at a time, checked, and summed in float64."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_amnesia.errors import RequestError
from lightning_amnesia.store import codecs, disk
from lightning_amnesia.store.format import BLOCK, blocks
from lightning_amnesia.store.manifest import Manifest

_CHUNK = 512  # blocks decoded at once: small enough for the cache


def sum_rows(
    folder: Path, manifest: Manifest, rows: np.ndarray, factors: Iterable[tuple[int, np.ndarray]]
) -> dict[str, Tensor]:
    """The sum over (serial, factor by slot) of factor times that step's row, by parameter name, in float64."""
    parts = defaultdict(list)
    for serial, *part in rows.tolist():
        parts[serial].append(part)
    total: dict[str, Tensor] = {}
    for serial, factor in factors:
        for number, place, checksum in parts[serial]:
            segment = manifest.segments[number]
            data = disk.read_span(
                folder / segment.name, segment.size, segment.offset(place), segment.row_bytes, checksum
            )
            row, first = torch.frombuffer(data, dtype=torch.uint8), 0
            for slot, start, count in manifest.layouts[segment.layout]:
                name = manifest.slots[slot][1]
                if name not in total:
                    total[name] = torch.zeros(math.prod(manifest.parameters[name]), dtype=torch.float64)
                for target in total[name][start : start + count].split(_CHUNK * BLOCK):
                    values = codecs.decode(row, first, blocks(len(target)), manifest.codec)
                    target.add_(values[: len(target)], alpha=float(factor[slot]))
                    first += blocks(len(target))
    for name, flat in total.items():
        if not flat.sum().isfinite():
            raise RequestError(
                f"The recorded updates of {name} are not finite: training diverged. "
                "Use a checkpoint from before that, or method='retrain'."
            )
    return {name: flat.view(manifest.parameters[name]) for name, flat in total.items()}
