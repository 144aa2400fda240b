"""Finding the tensors that a module keeps as moving averages of its trained parameters, as a teacher's are."""

from collections.abc import Collection, Iterable, Mapping
from difflib import SequenceMatcher

from torch import Tensor

from lightning_amnesia.recording.guard import Probe

_PARALLEL = 0.99  # the cosine above which a change points at another parameter, allowing for rounding
_MOST_LOOKS = 100  # steps for which a tensor is followed


class AverageFinder:
    """Follows each tensor that it is given for some steps, to see whether it moves towards a trained parameter."""

    def __init__(self) -> None:
        self.leaders: dict[str, str] = {}  # by average, the parameter that it follows
        self.looks_left: dict[str, int] = {}
        self._probe, self._last = Probe(), dict[str, Tensor]()

    @property
    def is_busy(self) -> bool:
        return any(self.looks_left.values())

    def follow(self, names: Iterable[str]) -> None:
        for name in names:
            self.looks_left.setdefault(name, _MOST_LOOKS)

    def look(self, tensors: Mapping[str, Tensor], trained: Collection[str]) -> None:
        """Call this once a step."""
        values = self._probe(tensors)
        assert values is not None
        sizes = [len(view) for view in self._probe.views.values()]
        now = dict(zip(tensors, values.cpu().split(sizes), strict=True))
        for name in [name for name, left in self.looks_left.items() if left]:
            alike = [other for other in trained if name in tensors and tensors[other].shape == tensors[name].shape]
            leaders = [other for other in alike if self._moved_towards(name, other, now)]
            self.looks_left[name] = self.looks_left[name] - 1 if alike and not leaders else 0
            if leaders:  # tensors of one value are all parallel, so the name decides: "teacher.bias" follows "net.bias"
                self.leaders[name] = max(leaders, key=lambda other: SequenceMatcher(None, other, name).ratio())
        self._last = now

    def _moved_towards(self, name: str, leader: str, now: Mapping[str, Tensor]) -> bool:
        """The average may have been updated before the optimiser's step, or after it."""
        if not self._last.keys() >= {name, leader} or self._last[name].shape != now[leader].shape:
            return False
        move = now[name] - self._last[name]
        gaps = (values[leader] - self._last[name] for values in (self._last, now))
        return any(
            move @ gap > _PARALLEL * move.norm() * gap.norm() > 0 and move.norm() <= gap.norm() / _PARALLEL
            for gap in gaps
        )
