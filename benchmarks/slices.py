"""Runs whole training jobs side by side, in time slices, so that all of them meet the same noise of the machine.

Each rival is a process group. They start and warm up together. Then only one runs at a time, with its threads and its
workers, while the others are stopped. A rival's clock is the sum of its slices, so it counts whatever it waits for.
"""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil
import torch

from benchmarks.harness import quiet_folder

SLICE_SECONDS = 0.05


class Result(NamedTuple):
    """For each rival: the seconds per unit of work in each round, and the peak memory of its main process in GB."""

    seconds: dict[str, list[float]]
    memory: dict[str, float]


def logging_hooks(after_step, save_every):
    """pimm's default hooks, which log every step, with `after_step(trainer)` and a checkpoint every so many steps."""
    from pimm import HookBase

    class Clock(HookBase):
        def after_step(self):
            after_step(self.trainer)

    saver = [dict(type="CheckpointSaver", every_n_steps=save_every)] if save_every else []
    return [dict(type="IterationTimer"), dict(type="InformationWriter"), dict(type=Clock), *saver]


def _serve(train, warmup, parent):
    os.setpgrp()
    multiprocessing.set_start_method("fork", force=True)  # For loader workers.
    torch.set_num_threads(1)
    numbers = itertools.count(1)

    def end_step(work=1):
        if (number := next(numbers)) == warmup:
            os.killpg(0, signal.SIGSTOP)
        elif number > warmup:
            parent.send((time.monotonic(), work, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20))

    with quiet_folder() as folder:
        parent.send(folder)
        try:
            train(folder, end_step)
        finally:
            parent.send(traceback.format_exc())


class _Rival:
    def __init__(self, train, warmup, context):
        self.pipe, end = context.Pipe()
        self.process = context.Process(target=_serve, args=(train, warmup, end))
        self.process.start()
        end.close()
        self.folder = self.pipe.recv()
        self.clock, self.ends, self.work, self.memory = 0.0, [0.0], [0], 0.0

    def wait_until_warm(self):
        while psutil.Process(self.process.pid).status() != psutil.STATUS_STOPPED:
            if self.pipe.poll(0.1):
                self._receive()

    def _receive(self):
        if isinstance(message := self.pipe.recv(), str):
            raise RuntimeError(f"A rival has ended before its last round.\n{message}")
        return message

    def _pin(self):
        """The cores of a shared machine differ in speed, so all rivals' main threads get the same one."""
        cores = os.sched_getaffinity(0)
        for thread in map(int, os.listdir(f"/proc/{self.process.pid}/task")):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, {max(cores)} if thread == self.process.pid else cores)

    def run_slice(self):
        self._pin()
        start = time.monotonic()
        os.killpg(self.process.pid, signal.SIGCONT)
        time.sleep(SLICE_SECONDS)
        os.killpg(self.process.pid, signal.SIGSTOP)
        length = time.monotonic() - start
        while self.pipe.poll():
            moment, work, self.memory = self._receive()
            self.ends.append(self.clock + min(max(moment - start, 0), length))
            self.work.append(work)
        self.clock += length

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        shutil.rmtree(self.folder, ignore_errors=True)


def race(rivals: Mapping[str, Callable[..., None]], rounds: int, steps: int, warmup: int = 2) -> Result:
    """Each rival is `train(folder, end_step)`, which calls `end_step(work=1)` after each step and does not end.

    A round has `steps` steps. All rivals finish `warmup` steps before any begins its first round.
    """
    context, running = multiprocessing.get_context("spawn"), {}
    on_term = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A stopped rival cannot end by itself.
    try:
        for name, train in rivals.items():
            running[name] = _Rival(train, warmup, context)
        for rival in running.values():
            rival.wait_until_warm()
        while behind := [rival for rival in running.values() if len(rival.ends) <= rounds * steps]:
            for rival in behind:
                rival.run_slice()
    finally:
        for rival in running.values():
            rival.close()
        signal.signal(signal.SIGTERM, on_term)
    edges, seconds = steps * np.arange(rounds + 1), {}
    for name, rival in running.items():
        seconds[name] = (np.diff(np.array(rival.ends)[edges]) / np.diff(np.cumsum(rival.work)[edges])).tolist()
    return Result(seconds, {name: rival.memory for name, rival in running.items()})
