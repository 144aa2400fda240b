"""New processes that need not import torch and Lightning: they are forks of a server that has done only that.

They inherit nothing from the tests' process but its folder and environment, and import lightning_amnesia themselves.
"""

import multiprocessing
import os
import runpy
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from tests import shortcuts

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
PATIENCE = 150


def context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["tests.preload"])
    return server


@contextmanager
def _watching(processes):
    """Kills those that hang, or that outlive the block."""

    def kill():
        for process in processes:
            process.kill()

    timer = threading.Timer(PATIENCE, kill)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        kill()


def _call(environment, function, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    shortcuts.remember_frames_without_a_file()
    function(*arguments)


def _script(command, out, err):
    for descriptor, file in ((1, out), (2, err)):
        with open(file, "a") as opened:
            os.dup2(opened.fileno(), descriptor)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def run(*command, environments=({},)):
    """`python *command`, once in each environment and all at once. They must succeed. Returns what they printed."""
    command, out, err, processes = list(map(str, command)), Path("stdout.txt"), Path("stderr.txt"), []
    with mock.patch.dict(os.environ, ENVIRONMENT), _watching(processes):
        for extra in environments:
            process = context().Process(target=_call, args=(os.environ | extra, _script, command, out, err))
            process.start()
            processes.append(process)
        for process in processes:
            process.join()
    assert not any(process.exitcode for process in processes), err.read_text()
    return out.read_text()


@contextmanager
def spawning():
    """Strategies that spawn get their processes here. As ever, all that they are given is pickled."""
    start, processes = torch.multiprocessing.start_processes, []

    def start_warm(function, **options):
        options["start_method"] = context().get_start_method()
        started = start(partial(_call, dict(os.environ), function), **options)
        processes.extend(started.processes)
        return started

    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch.object(torch.multiprocessing, "start_processes", start_warm),
        _watching(processes),
    ):
        yield
