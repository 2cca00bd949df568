"""The worker processes: pinning, closing, and where an error points."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch

from pimm import HookBase
from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.workers import Reader, Workers
from tests.support import Points, hooks, train


def test_the_receiving_thread_pins_every_tensor_of_a_step_in_its_layout(monkeypatch):
    pinned = []
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda own: pinned.append(threading.current_thread()) or own.clone()
    )
    images = torch.zeros(2, 3, 4, 4).to(memory_format=torch.channels_last)
    reader = Reader.map(lambda _: Step([MicroBatch({"a": images, "b": [images]}, [0], 1)]), [0], Workers(1, None, True))
    assert [step.micro_batches[0].data["a"].stride() for step in reader] == [images.stride()]
    reader.close()
    assert len(pinned) == 2 and threading.main_thread() not in pinned


def test_closing_in_the_middle_of_large_messages_leaves_nothing_running():
    for delay in (0, 0.01, 0.03, 0.06):
        reader = Reader.map(lambda _: bytes(10**8), range(9), Workers(2, None, True))
        time.sleep(delay)
        reader.close()
        assert multiprocessing.active_children() == []
        assert "pimm-receiver" not in [thread.name for thread in threading.enumerate()]


def test_a_worker_knows_its_number():
    reader = Reader.map(lambda _: [torch.utils.data.get_worker_info().id], range(4), Workers(2))
    assert list(reader) == [[0], [1], [0], [1]]
    reader.close()


class Dies(Points):
    def __getitem__(self, index):
        if index == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


class Slow(HookBase):
    def after_step(self):
        time.sleep(0.1)


def test_a_dead_worker_is_not_blamed_on_a_hook(tmp_path):
    with pytest.raises(RuntimeError, match="loader worker .* was killed by SIGKILL") as caught:
        train(tmp_path, data=dict(train=dict(type=Dies)), num_worker=2, batch_size=2, hooks=hooks(dict(type=Slow)))
    assert not hasattr(caught.value, "__notes__")


class Stalls(Points):
    def sample_id(self, index):
        return f"scan-{index}"

    def wait_for_disk(self):
        while "scan-3" not in open("run/train.log").read():  # noqa: SIM115
            time.sleep(0.02)

    def __getitem__(self, index):
        if index == 3:
            self.wait_for_disk()
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stall_names_the_sample_and_the_frame(tmp_path, workers):
    train("run", data=dict(train=dict(type=Stalls)), num_worker=workers, epoch=1, watchdog=dict(warning_threshold=0.3))
    log = (tmp_path / "run/train.log").read_text()
    assert "loading sample 3 (scan-3)" in log and "in wait_for_disk" in log
