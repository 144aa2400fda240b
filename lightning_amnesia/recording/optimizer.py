"""Following one optimiser through its steps."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_amnesia.internals.tensors import local_part
from lightning_amnesia.recording.attribution import AdamRule, Group, Level, Terms, moves_only_looked_up_rows, rule_for
from lightning_amnesia.recording.encoder import UpdateEncoder
from lightning_amnesia.recording.sparse import SparseTable
from lightning_amnesia.store.segments import BufferPool, UpdateWriter
from lightning_amnesia.weights import is_first_copy, shard_start


class Member(NamedTuple):
    name: str
    parameter: Tensor
    group: Group


class OptimizerRecorder:
    """Makes a step's terms, and its update if it is wanted. Frozen parameters are in neither."""

    def __init__(self, number: int, optimizer: Optimizer, plain: bool, writer: UpdateWriter, rank: int) -> None:
        self.number, self.optimizer, self.writer, self.rank = number, optimizer, writer, rank
        self.rule = rule_for(optimizer, plain)
        self.members: list[Member] = []
        self._momenta: list[Tensor | None] = []  # of each member, before this step
        self._local: list[int] = []  # the members of which this rank writes a piece
        self._output: tuple[BufferPool, UpdateEncoder] | None = None
        self._current: list[Tensor | None] | None = None  # the momenta whose levels the encoder holds
        self._wanted = False
        self._tables: list[SparseTable] = []  # the members whose updates are written separately
        self._key: tuple[list[int], list[tuple[int, int]], list[bool]] = [], [], []  # what `members` was made from

    def begin(self, names: Mapping[int, str], sparse: Collection[int], wanted: bool) -> None:
        """Just before the update. `names` is by the id of the parameter, and `sparse` has the ids of sparse tables."""
        self.rule.begin()
        groups = self.optimizer.param_groups
        members = [
            (parameter, group)
            for group in groups
            for parameter in group["params"]
            if id(parameter) in names and (parameter.requires_grad or parameter.grad is not None)
        ]
        lazy = [moves_only_looked_up_rows(self.optimizer, group) for group in groups] if sparse else []
        key = [id(parameter) for parameter, _ in members], [(id(group), len(group["params"])) for group in groups], lazy
        if key != self._key:
            changed, self._key = (key[0], key[2]) != (self._key[0], self._key[2]), key
            self.members = [Member(names[id(parameter)], parameter, group) for parameter, group in members]
            if changed:
                self._lay_out(sparse)
        self._wanted, momentum = wanted, self.rule.momentum
        self._momenta = [momentum(parameter) for parameter, _ in members]
        current, self._current = self._current, None
        if not wanted or not self._local:
            return
        self._output = self._output or self._make_output()
        stale = {}
        for piece, place in enumerate(self._local):
            parameter, group = members[place]
            if current is None or current[place] is not self._momenta[place] or self.rule.follows_weights(group):
                stale[piece] = self.rule.level(parameter, group)
        self._output[1].read_before(stale)

    def _lay_out(self, sparse: Collection[int]) -> None:
        if self._output:
            self.writer.retire(self._output[0])
        for table in self._tables:
            table.retire()
        self._output, self._current, self._local, self._tables = None, None, [], []
        for place, (name, parameter, group) in enumerate(self.members):
            if not is_first_copy(parameter, self.rank) or not local_part(parameter).numel():
                continue
            if id(parameter) in sparse and moves_only_looked_up_rows(self.optimizer, group):
                self._tables.append(SparseTable(self.number, name, parameter, self.writer))
            else:
                self._local.append(place)

    def finish(self, serial: int) -> list[Terms | None]:
        """Just after the update: each member's terms."""
        rule, members = self.rule, self.members
        rule.begin()
        terms = [
            rule.terms(parameter, group, momentum is not None)
            for (_, parameter, group), momentum in zip(members, self._momenta, strict=True)
        ]
        for table in self._tables:
            table.after_step(serial, self._wanted)
        if self._wanted and self._output:
            pool, encoder = self._output
            levels = [self._level_after(members[place], terms[place]) for place in self._local]
            self.writer.add(pool, serial, encoder.write_update(levels, self.writer.next_update(pool)))
            self._current = [
                rule.momentum(member.parameter) if momentum is None else momentum
                for member, momentum in zip(members, self._momenta, strict=True)
            ]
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

    def _make_output(self) -> tuple[BufferPool, UpdateEncoder]:
        local = [self.members[place] for place in self._local]
        layout = tuple((self.number, name, shard_start(p), local_part(p).numel()) for name, p, _ in local)
        device = local[0].parameter.device
        shapes = [local_part(p).shape for _, p, _ in local]
        encoder = UpdateEncoder(shapes, self.writer.codec, device, isinstance(self.rule, AdamRule))
        return self.writer.open_pool(layout, pinned=device.type == "cuda"), encoder
