"""Recording a table with sparse gradients, in time and space that follow the rows which a step moves."""

import torch
from torch import Tensor, nn

from lightning_amnesia.internals.tensors import sparse_rows
from lightning_amnesia.recording.encoder import copy_to_host
from lightning_amnesia.store import codecs
from lightning_amnesia.store.format import BLOCK, ROW_NUMBER, SPARSE, blocks
from lightning_amnesia.store.segments import BufferPool, UpdateWriter
from lightning_amnesia.weights import is_sharded

_FEWEST = 16  # rows in an update


def sparse_tables(module: nn.Module) -> set[int]:
    """The ids of the weights that get sparse gradients."""
    tables = (part for part in module.modules() if isinstance(part, (nn.Embedding, nn.EmbeddingBag)))
    return {id(table.weight) for table in tables if table.sparse and not is_sharded(table.weight)}


class SparseTable:
    """Holds a copy of the table as it was before the step. An update has room for a power of two of rows."""

    def __init__(self, optimizer: int, name: str, table: Tensor, writer: UpdateWriter) -> None:
        self.optimizer, self.name, self.writer = optimizer, name, writer
        self._parameter, self._before = table, table.detach().clone()
        self._pools: dict[int, BufferPool] = {}

    def retire(self) -> None:
        for pool in self._pools.values():
            self.writer.retire(pool)

    def after_step(self, serial: int, wanted: bool) -> None:
        table, gradient = self._parameter.detach(), self._parameter.grad
        if gradient is None or not gradient.is_sparse:
            rows = torch.arange(0 if gradient is None else len(table), device=table.device)
        else:
            rows = sparse_rows(gradient)
        now = table.index_select(0, rows)
        if wanted:
            self._write(serial, rows, now.float() - self._before.index_select(0, rows))
        self._before.index_copy_(0, rows, now)

    def _write(self, serial: int, rows: Tensor, diffs: Tensor) -> None:
        room, width = max(_FEWEST, 1 << (len(rows) - 1).bit_length()), diffs.shape[1]
        if room not in self._pools:
            layout = ((self.optimizer, self.name, SPARSE, room * width),)
            self._pools[room] = self.writer.open_pool(layout, rows.is_cuda, extra=room * ROW_NUMBER.itemsize)
        pool = self._pools[room]
        target = self.writer.next_update(pool)
        update = target if rows.is_cpu else torch.empty_like(target, device=rows.device)
        values, scratch = diffs.new_zeros(2, blocks(room * width), BLOCK)
        values.view(-1)[: diffs.numel()] = diffs.view(-1)
        numbers = update[-room * ROW_NUMBER.itemsize :].view(torch.int32).zero_()
        numbers[: len(rows)] = rows
        codecs.encode(values, scratch, update[: -room * ROW_NUMBER.itemsize], 0, self.writer.codec)
        self.writer.add(pool, serial, None if rows.is_cpu else copy_to_host(update, target))
