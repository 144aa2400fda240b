"""Kills a run and a request at every seventh write, fsync, rename or unlink. test_crashes.py checks what is left."""

import gc
import os
import shutil
import sys
from itertools import count

from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_amnesia import Unlearner
from lightning_amnesia.store import disk, writer
from tests.kit import Net, dataset, exact, fit, loader
from tests.store.failures import KillingOS


def record(folder):
    saver = ModelCheckpoint(folder, "{step:02d}", save_top_k=-1)
    fit(Net(), loader(), exact(f"{folder}/store"), saver, enable_checkpointing=True)


def forget(folder):
    shutil.copytree("store", folder)
    model = Net.load_from_checkpoint("store/" + sys.argv[1])
    Unlearner(folder).unlearn(model, 1, data=loader(dataset(16), batch_size=4), repair=0.3)


for name, work in (("run", record), ("request", forget)):
    work(f"whole-{name}")  # loads what is loaded lazily, once for all the children
    gc.freeze()
    for at in count(1, 7):
        if not os.fork():
            disk.os = writer.os = KillingOS(at)
            work(f"{name}-{at}")
            os._exit(0)
        status = os.wait()[1]
        if not os.WIFSIGNALED(status):
            assert status == 0
            break
