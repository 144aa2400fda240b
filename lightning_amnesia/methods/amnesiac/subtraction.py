"""What a request takes out of the model, and out of the old models in the store."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lightning_amnesia import defaults
from lightning_amnesia.errors import RequestError
from lightning_amnesia.methods.amnesiac.cap import capped, limit_for
from lightning_amnesia.methods.amnesiac.own_rows import OwnRows
from lightning_amnesia.methods.amnesiac.sources import StoredUpdates, Sums, UpdateSource
from lightning_amnesia.recording.schedule import nearest_anchor
from lightning_amnesia.requests.context import Context
from lightning_amnesia.requests.plan import LOW_COVERAGE
from lightning_amnesia.store import snapshots
from lightning_amnesia.store.format import REPAIR
from lightning_amnesia.store.history import Index
from lightning_amnesia.store.manifest import Snapshot
from lightning_amnesia.weights import parameters_of

_REPAIR_SNAPSHOTS = 12  # the latest are kept, so that a request's cost stops growing
_UNVISITED = 1e-8  # Adam's denominator for a row that never had a gradient


class Subtraction:
    """Owns the strength. `amounts` is the sum at that strength, and `anchor` the anchor's weights without its part."""

    def __init__(self, context: Context, model: nn.Module, source: UpdateSource, own: OwnRows, rank: int = 0) -> None:
        self.own = own
        self.context, self.parameters = context, parameters_of(model)
        request, plan, manifest = context.request, context.plan, context.transaction.manifest
        self.auto_strength = request.strength is None and not plan.plain_diffs
        self.strength = float(request.strength or (defaults.STRENGTH if self.auto_strength else 1))
        self.reason = "as asked" if request.strength else "the paper's formula" if plan.plain_diffs else "the default"
        self.anchor: Sums = {}
        self._anchor = nearest_anchor(manifest.snapshots, plan.lineage, plan.training_steps)
        self._writes, self._progress = request.commit and not rank, request.progress and not rank
        self._limits: dict[str, float | None] = {}
        self._kept: list[Snapshot] = []
        earlier = (one for one in context.earlier if one.version and "old-models-untouched" not in one.warning_codes)
        self._scrubbed = {key for one in earlier for key in one.samples}.issuperset(plan.samples)  # by a weaker method
        total = source.total(self._scrub, self._progress)
        if gone := total.keys() - self.parameters.keys():
            raise RequestError(f"The recorded steps changed {min(gone)}, which this model no longer has. Retrain it.")
        kinds = context.step_sizes["kind"]
        repairs = [one for one in self._kept if kinds[np.searchsorted(plan.lineage, one.serial)] == REPAIR]
        manifest.snapshots = [
            one for one in self._kept if one not in repairs[:-_REPAIR_SNAPSHOTS]
        ]  # nor abandoned ones
        manifest.blanking = {name: rows.tolist() for name, rows in own.rows.items()}
        self.amounts = {name: self._amount(name, total.pop(name), self.strength) for name in list(total)}
        self.notices = [*source.notices, *own.notices]

    def _amount(self, name: str, update: Tensor, strength: float) -> Tensor:
        if not update.isfinite().all():
            raise RequestError(
                f"The samples' updates of {name} are not finite: training diverged. Use a checkpoint from before "
                "that, or method='retrain'."
            )
        if name in self.own.rows:
            self.own.reset({name: (update := update.clone())}, to=0)
        if self.auto_strength and not self._limits.get(name):
            self._limits[name] = limit_for(self.context.original[name], update, defaults.CAP)
        return capped(update, strength, self._limits.get(name))

    def _scrub(self, snapshot: Snapshot, state: snapshots.State, updates: Iterator[tuple[str, Tensor]]) -> None:
        is_anchor, changed = snapshot is self._anchor and self.context.request.repair != 0, False
        strength = self.strength * (defaults.SCRUB if self.auto_strength else 1)
        for name, update in updates if (self._writes or is_anchor) and not self._scrubbed else ():
            if name in state.weights and name in self.parameters:
                state.weights[name].sub_(self._amount(name, update, strength).view(-1).cpu())
                changed = True
        if self.own and (self._writes or is_anchor):
            self.own.reset(state.weights)
            slots = self.context.transaction.manifest.slots
            for slot, denominator in state.denominators.items():
                self.own.reset({slots[slot][1]: denominator}, to=_UNVISITED)
            changed = True
        if is_anchor:
            self.anchor = {name: flat.clone() for name, flat in state.weights.items() if name in self.parameters}
        if changed and self._writes:
            written = self.context.transaction.write_snapshot(snapshot.serial, state)
            snapshot = replace(written, gradient=snapshot.gradient)
        self._kept.append(snapshot)

    def rebuild_anchor(self) -> None:
        """For a store that kept none: the weights less all later updates, if it still has most of those."""
        context, plan, manifest = self.context, self.context.plan, self.context.transaction.manifest
        later = plan.lineage[max(1, round(defaults.ANCHOR * plan.training_steps)) :]
        stored = np.setdiff1d(Index(context.transaction.folder, manifest).updates(later)["serial"], manifest.erased)
        if len(stored) and len(stored) >= LOW_COVERAGE * len(later):
            early = np.setdiff1d(plan.visits[0], later)
            reader, where = StoredUpdates(context), (plan.lineage, context.start.averaged)
            own = reader.sum_of(early, *where)
            for name, moved in reader.sum_of(stored, *where, self._progress).items():
                moved += self._amount(name, own[name], self.strength * defaults.SCRUB) if name in own else 0
                self.anchor[name] = (context.original[name] - moved).float().reshape(-1)
            self.own.reset(self.anchor)

    @torch.no_grad()
    def all_at_once(self) -> None:
        for name, amount in self.amounts.items():
            parameter = self.parameters[name]
            parameter.copy_(parameter.to(amount.device) - amount)
