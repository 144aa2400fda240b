"""What the server in warm.py imports: other people's libraries, and nothing of lightning_amnesia."""

import gc
from importlib import import_module

gc.disable()
for name in ("lightning", "pytorch_lightning", "h5py", "pytest", "torch.distributed.fsdp"):
    import_module(name)
import_module("tests.shortcuts").remember_entry_points()
import_module("torch").set_num_threads(1)  # a fork of a process that has used OpenMP's threads hangs
gc.freeze()
gc.enable()
