"""Following one optimiser through its steps."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_amnesia.internals.tensors import local_part
from lightning_amnesia.recording.attribution import Level, Terms, rule_for
from lightning_amnesia.recording.encoder import UpdateEncoder
from lightning_amnesia.store.segments import Lane, UpdateWriter
from lightning_amnesia.weights import is_first_copy, shard_start


class Member(NamedTuple):
    name: str
    parameter: Tensor
    group: dict[str, Any]


class OptimizerRecorder:
    """Makes a step's terms, and its row if it is wanted. Frozen parameters are in neither."""

    def __init__(self, number: int, optimizer: Optimizer, plain: bool, writer: UpdateWriter, rank: int) -> None:
        self.number, self.optimizer, self.writer, self.rank = number, optimizer, writer, rank
        self.rule = rule_for(optimizer, plain)
        self.members: list[Member] = []
        self._momenta: list[Tensor | None] = []  # of each member, before this step
        self._mine: list[int] = []  # the members of which this rank writes a piece
        self._output: tuple[Lane, UpdateEncoder] | None = None
        self._current: list[Tensor | None] | None = None  # the momenta whose levels the encoder holds
        self._wanted = False

    def begin(self, names: Mapping[int, str], wanted: bool) -> None:
        """Just before the update. `names` is by the id of the parameter."""
        members = [
            Member(names[id(parameter)], parameter, group)
            for group in self.optimizer.param_groups
            for parameter in group["params"]
            if id(parameter) in names and (parameter.requires_grad or parameter.grad is not None)
        ]
        if [id(member.parameter) for member in members] != [id(member.parameter) for member in self.members]:
            if self._output:
                self.writer.retire(self._output[0])
            self._output = self._current = None
            self._mine = [
                place
                for place, (_, parameter, _) in enumerate(members)
                if is_first_copy(parameter, self.rank) and local_part(parameter).numel()
            ]
        self.members, self._wanted = members, wanted and bool(self._mine)
        self._momenta = [self.rule.momentum(member.parameter) for member in members]
        current, self._current = self._current, None
        if not self._wanted:
            return
        self._output = self._output or self._make_output()
        stale = {}
        for piece, place in enumerate(self._mine):
            _, parameter, group = members[place]
            if current is None or current[place] is not self._momenta[place] or self.rule.follows_weights(group):
                stale[piece] = self.rule.level(parameter, group)
        self._output[1].read_before(stale)

    def finish(self, serial: int) -> list[Terms | None]:
        """Just after the update: each member's terms."""
        terms = [
            self.rule.terms(parameter, group, momentum is not None)
            for (_, parameter, group), momentum in zip(self.members, self._momenta, strict=True)
        ]
        if self._wanted and self._output:
            lane, encoder = self._output
            levels = [self._level_after(self.members[place], terms[place]) for place in self._mine]
            self.writer.add(lane, serial, encoder.write_update(levels, self.writer.next_update(lane)))
            self._current = [self.rule.momentum(member.parameter) for member in self.members]
        return terms

    def denominators(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter, group in self.members:
            if (denominator := self.rule.denominator(parameter, group)) is not None:
                yield name, denominator

    def _level_after(self, member: Member, terms: Terms | None) -> tuple[Level, float] | None:
        level = self.rule.level(member.parameter, member.group) if terms else None
        if level is None or terms is None:
            return None
        return level, 1.0 if self.rule.follows_weights(member.group) else terms.beta

    def _make_output(self) -> tuple[Lane, UpdateEncoder]:
        mine = [self.members[place] for place in self._mine]
        layout = tuple((self.number, name, shard_start(p), local_part(p).numel()) for name, p, _ in mine)
        device = mine[0].parameter.device
        encoder = UpdateEncoder([piece[3] for piece in layout], self.writer.codec, device)
        return self.writer.lane(layout, pinned=device.type == "cuda"), encoder
