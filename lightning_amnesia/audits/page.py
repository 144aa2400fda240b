"""The HTML report: the geometry of its plots, and the template that draws them as inline SVG."""

from base64 import b64encode
from collections.abc import Mapping
from importlib.resources import files

import numpy as np
from jinja2 import Environment, StrictUndefined

from lightning_amnesia.audits.intervals import all_finite
from lightning_amnesia.audits.inversion import Inversion
from lightning_amnesia.audits.membership import Attack

WIDTH, HEIGHT = 340, 170  # of a plot's inner area, in pixels
BINS = 30


def render(report: object, attacks: Mapping[str, Attack], inversions: Mapping[str, Inversion]) -> str:
    """Return an AuditReport as a self-contained page. Only the template reads `report`, and it escapes all text."""
    source = files("lightning_amnesia.audits").joinpath("page.html.jinja").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    plots = {
        name: {"histogram": _histogram(attack), "roc": _roc(attack)}
        for name, attack in attacks.items()
        if all_finite([attack.forget_scores, attack.unseen_scores])
    }
    return template.render(
        report=report,
        width=WIDTH,
        height=HEIGHT,
        plots=plots,
        rates=sorted({rate for attack in attacks.values() for rate in attack.tpr_at_fpr}),
        images={caption: b64encode(inversion.png()).decode() for caption, inversion in inversions.items()},
    )


def _histogram(attack: Attack) -> dict[str, object]:
    """Return the outlines of both sets' histograms, and the ticks of the axes."""
    sets = {"unseen": attack.unseen_scores, "forget": attack.forget_scores}
    ends = np.array([np.quantile(scores, [0.005, 0.995]) for scores in sets.values()])
    low, high = ends.min(), ends.max()
    if high - low <= 1e-9 * max(1, abs(high)):  # all scores are equal
        low -= max(1, abs(low))
        high += max(1, abs(high))
    fractions = {name: np.histogram(s.clip(low, high), BINS, (low, high))[0] / len(s) for name, s in sets.items()}
    top = max(values.max() for values in fractions.values()) * 1.05
    xs = np.repeat(np.linspace(0, 1, BINS + 1), 2)
    return {
        "shapes": {name: _points(xs, np.pad(np.repeat(values / top, 2), 1)) for name, values in fractions.items()},
        "x": [(place, f"{low + place * (high - low):.3g}") for place in (0, 0.25, 0.5, 0.75, 1)],
        "y": [(place, f"{place * top:.0%}") for place in (0, 0.5, 1)],
    }


def _roc(attack: Attack) -> dict[str, object]:
    """Return the ROC curve and its ticks. Logarithmic axes show the few samples that an attack is sure of."""
    decades = max(1, min(4, int(np.ceil(np.log10(len(attack.unseen_scores))))))
    thresholds = np.unique(np.concatenate([attack.forget_scores, attack.unseen_scores, [np.inf]]))[::-1]

    def coordinates(scores: np.ndarray) -> np.ndarray:
        rates = 1 - np.searchsorted(np.sort(scores), thresholds) / len(scores)
        return 1 + np.log10(np.maximum(rates, 10.0**-decades)) / decades

    ticks = [(1 - power / decades, f"{100 / 10**power:g}%") for power in range(decades + 1)]
    return {
        "line": _points(coordinates(attack.unseen_scores), coordinates(attack.forget_scores)),
        "x": ticks,
        "y": ticks,
    }


def _points(xs: np.ndarray, ys: np.ndarray) -> str:
    """Return SVG's `points` for coordinates from 0 to 1, without repeated pixels."""
    return " ".join(dict.fromkeys(f"{x * WIDTH:.0f},{(1 - y) * HEIGHT:.0f}" for x, y in zip(xs, ys, strict=True)))
