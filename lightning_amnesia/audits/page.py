"""The HTML report: the geometry of its plots, and the template that draws them as inline SVG."""

from base64 import b64encode
from collections.abc import Mapping
from importlib.resources import files

import numpy as np
from jinja2 import Environment, StrictUndefined

from lightning_amnesia.audits.inversion import Inversion
from lightning_amnesia.audits.membership import Attack
from lightning_amnesia.evaluation.intervals import all_finite

WIDTH, HEIGHT = 340, 170  # of a plot's inner area
BINS = 30


def render(report: object, attacks: Mapping[str, Attack], inversions: Mapping[str, Inversion]) -> str:
    """An AuditReport as one page that loads nothing. Only the template reads `report`, and it escapes all text."""
    source = files("lightning_amnesia.audits").joinpath("page.html.jinja").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    drawn = {n: a for n, a in attacks.items() if all_finite([a.forget_scores, a.unseen_scores])}
    return template.render(
        report=report,
        width=WIDTH,
        height=HEIGHT,
        plots={name: {"histogram": _histogram(attack), "roc": _roc(attack)} for name, attack in drawn.items()},
        rates=sorted({rate for attack in attacks.values() for rate in attack.tpr_at_fpr}),
        images={caption: b64encode(found.png()).decode() for caption, found in inversions.items()},
    )


def _histogram(attack: Attack) -> dict[str, object]:
    sets = {"unseen": attack.unseen_scores, "forget": attack.forget_scores}
    ends = np.array([np.quantile(scores, [0.005, 0.995]) for scores in sets.values()])
    low, high = ends.min(), ends.max()
    if high - low <= 1e-9 * max(1, abs(high)):
        low, high = low - max(1, abs(low)), high + max(1, abs(high))
    fractions = {name: np.histogram(s.clip(low, high), BINS, (low, high))[0] / len(s) for name, s in sets.items()}
    top = max(values.max() for values in fractions.values()) * 1.05
    xs = np.repeat(np.linspace(0, 1, BINS + 1), 2)
    return {
        "shapes": {name: _points(xs, np.pad(np.repeat(values / top, 2), 1)) for name, values in fractions.items()},
        "x": [(place, f"{low + place * (high - low):.3g}") for place in (0, 0.25, 0.5, 0.75, 1)],
        "y": [(place, f"{place * top:.0%}") for place in (0, 0.5, 1)],
    }


def _roc(attack: Attack) -> dict[str, object]:
    """On logarithmic axes, where the few samples that an attack is sure of can be seen."""
    decades = max(1, min(4, int(np.ceil(np.log10(len(attack.unseen_scores))))))
    thresholds = np.unique(np.concatenate([attack.forget_scores, attack.unseen_scores, [np.inf]]))[::-1]
    rates = [1 - np.searchsorted(np.sort(s), thresholds) / len(s) for s in (attack.unseen_scores, attack.forget_scores)]
    xs, ys = (1 + np.log10(np.maximum(rate, 10.0**-decades)) / decades for rate in rates)
    ticks = [(1 - power / decades, f"{100 / 10**power:g}%") for power in range(decades + 1)]
    return {"line": _points(xs, ys), "x": ticks, "y": ticks}


def _points(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(dict.fromkeys(f"{x * WIDTH:.0f},{(1 - y) * HEIGHT:.0f}" for x, y in zip(xs, ys, strict=True)))
