"""Kills a run and a request at every third write, fsync, rename or unlink. test_crashes.py checks what is left."""

import os
import shutil
import signal
import sys
from itertools import count

from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_amnesia import Unlearner
from lightning_amnesia.requests import checkpoint
from lightning_amnesia.store import disk, segments, writer
from tests.kit import Net, exact, fit, loader


class Killing:
    def __init__(self, at):
        self.left = at

    def __getattr__(self, name):
        if name in ("write", "fsync", "replace", "unlink"):
            self.left -= 1
            if not self.left:
                os.kill(os.getpid(), signal.SIGKILL)
        return getattr(os, name)


def record(at):
    saver = ModelCheckpoint(f"run-{at}", "{step:02d}", save_top_k=-1)
    fit(Net(), loader(), exact(f"run-{at}/store"), saver, enable_checkpointing=True)


def forget(at):
    shutil.copytree("store", f"request-{at}")
    Unlearner(f"request-{at}").unlearn(Net.load_from_checkpoint("store/" + sys.argv[1]), 1, data=loader(), repair=0.2)


fit(Net(), loader())  # loads what is loaded lazily, once for all the children
for work in (record, forget):
    for at in count(1, 3):
        if not os.fork():
            disk.os = segments.os = writer.os = checkpoint.os = Killing(at)
            work(at)
            os._exit(0)
        status = os.wait()[1]
        if not os.WIFSIGNALED(status):
            assert status == 0
            break
