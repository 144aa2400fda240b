"""Following one optimiser through its steps."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_amnesia.internals.tensors import local_part
from lightning_amnesia.recording.attribution import AdamRule, Group, Level, Terms, moves_only_looked_up_rows, rule_for
from lightning_amnesia.recording.encoder import SparseTable, UpdateEncoder
from lightning_amnesia.store.segments import BufferPool, UpdateWriter
from lightning_amnesia.weights import is_first_copy, shard_start


class Member(NamedTuple):
    """A parameter that the optimiser trains."""

    name: str
    parameter: Tensor
    group: Group


class _Output(NamedTuple):
    pool: BufferPool
    encoder: UpdateEncoder


class OptimizerRecorder:
    """Computes the `Terms` of each step, and writes its update if that is wanted. Frozen parameters are in neither."""

    def __init__(self, number: int, optimizer: Optimizer, plain: bool, writer: UpdateWriter, rank: int) -> None:
        self.number = number
        self.optimizer = optimizer
        self.members: list[Member] = []
        self._writer = writer
        self._rank = rank
        self._rule = rule_for(optimizer, plain)
        self._wanted = False
        self._momenta: list[Tensor | None] = []  # of each member, before this step
        self._encoded_momenta: list[Tensor | None] | None = None  # those whose levels the encoder holds
        self._pieces: list[int] = []  # the indices of the members of which this rank encodes a piece
        self._tables: list[SparseTable] = []  # the members whose updates are written separately
        self._output: _Output | None = None
        # The ids of the members, with which groups move only looked-up rows; and each group's id and length.
        self._members_key: tuple[list[int], list[bool]] = [], []
        self._groups_key: list[tuple[int, int]] = []

    def begin(self, names: Mapping[int, str], sparse: Collection[int], wanted: bool) -> None:
        """Read the state just before a step. `names` is by a parameter's id, and `sparse` has sparse tables' ids."""
        rule = self._rule
        rule.begin()
        self._refresh_members(names, sparse)
        self._wanted = wanted
        momenta = self._momenta = [rule.momentum(parameter) for _, parameter, _ in self.members]
        encoded = self._encoded_momenta
        self._encoded_momenta = None
        if not wanted or not self._pieces:
            return
        self._output = self._output or self._make_output()
        stale = {}
        for piece, index in enumerate(self._pieces):
            _, parameter, group = self.members[index]
            if encoded is None or encoded[index] is not momenta[index] or rule.follows_weights(group):
                stale[piece] = rule.level(parameter, group)
        self._output.encoder.read_before(stale)

    def _refresh_members(self, names: Mapping[int, str], sparse: Collection[int]) -> None:
        """Make `members` anew if a parameter was added, frozen or unfrozen, or a group was replaced."""
        groups = self.optimizer.param_groups
        members = [
            (parameter, group)
            for group in groups
            for parameter in group["params"]
            if id(parameter) in names and (parameter.requires_grad or parameter.grad is not None)
        ]
        by_rows = [moves_only_looked_up_rows(self.optimizer, group) for group in groups] if sparse else []
        members_key = [id(parameter) for parameter, _ in members], by_rows
        groups_key = [(id(group), len(group["params"])) for group in groups]
        if members_key == self._members_key and groups_key == self._groups_key:
            return
        self.members = [Member(names[id(parameter)], parameter, group) for parameter, group in members]
        if members_key != self._members_key:
            self._lay_out(sparse)
        self._members_key = members_key
        self._groups_key = groups_key

    def _lay_out(self, sparse: Collection[int]) -> None:
        """Divide the members that this rank writes into the encoder's pieces and sparse tables."""
        if self._output:
            self._writer.retire(self._output.pool)
        for table in self._tables:
            table.retire()
        self._output = None
        self._encoded_momenta = None
        self._pieces = []
        self._tables = []
        for index, (name, parameter, group) in enumerate(self.members):
            if not is_first_copy(parameter, self._rank) or not local_part(parameter).numel():
                continue
            if id(parameter) in sparse and moves_only_looked_up_rows(self.optimizer, group):
                self._tables.append(SparseTable(self.number, name, parameter, self._writer))
            else:
                self._pieces.append(index)

    def finish(self, serial: int) -> list[Terms | None]:
        """Write the update just after a step, and return each member's terms: None for one that was skipped."""
        rule = self._rule
        rule.begin()
        terms = [
            rule.terms(parameter, group, momentum is not None)
            for (_, parameter, group), momentum in zip(self.members, self._momenta, strict=True)
        ]
        for table in self._tables:
            table.after_step(serial, self._wanted)
        if self._wanted and self._output:
            pool, encoder = self._output
            levels = [self._level_after(self.members[index], terms[index]) for index in self._pieces]
            self._writer.add(pool, serial, encoder.write_update(levels, self._writer.next_update(pool)))
            self._encoded_momenta = [
                rule.momentum(member.parameter) if momentum is None else momentum
                for member, momentum in zip(self.members, self._momenta, strict=True)
            ]
        return terms

    def denominators(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each member's name with what the optimiser divides its gradient by, if anything."""
        for name, parameter, group in self.members:
            if (denominator := self._rule.denominator(parameter, group)) is not None:
                yield name, denominator

    def _level_after(self, member: Member, terms: Terms | None) -> tuple[Level, float] | None:
        """Return a member's new level and the factor for its old one, or None if it did not step."""
        if terms is None or (level := self._rule.level(member.parameter, member.group)) is None:
            return None
        return level, 1.0 if self._rule.follows_weights(member.group) else terms.beta

    def _make_output(self) -> _Output:
        members = [self.members[index] for index in self._pieces]
        layout = tuple((self.number, name, shard_start(p), local_part(p).numel()) for name, p, _ in members)
        device = members[0].parameter.device
        shapes = [local_part(member.parameter).shape for member in members]
        encoder = UpdateEncoder(shapes, self._writer.codec, device, bounded=isinstance(self._rule, AdamRule))
        return _Output(self._writer.open_pool(layout, pinned=device.type == "cuda"), encoder)
