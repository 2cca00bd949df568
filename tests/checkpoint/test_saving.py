"""What a checkpoint holds, when it is taken, and what a failure leaves."""

import errno
import shutil
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from threading import current_thread

import numpy as np
import pytest
import torch

from pimm import HookBase
from pimm.checkpoint import saver
from pimm.checkpoint.files import read_file, verify_file, write_file
from pimm.checkpoint.format import decode
from pimm.checkpoint.snapshot import Snapshotter
from pimm.engines.loop import sync
from pimm.utils.errors import CheckpointError
from tests.support import assert_same, hooks, train


def names(folder):
    return sorted(path.name for path in (folder / "model").iterdir())


class Figures(HookBase):
    def after_step(self):
        self.trainer.report_metric("error", abs(self.trainer.global_step - 4), higher_is_better=False)


def test_which_files_are_kept(tmp_path):
    trainer = train(tmp_path, epoch=4, hooks=hooks(dict(type=Figures), save_freq=2, every_n_steps=5, keep_last=3))
    kept = ["epoch_2", "epoch_4", "model_best", "model_last", "step_10", "step_12", "step_9"]
    assert names(tmp_path) == [f"{name}.pth" for name in kept]
    assert (tmp_path / "model/model_last.pth").samefile(tmp_path / "model/step_12.pth")
    last, best = (torch.load(tmp_path / f"model/model_{name}.pth", weights_only=True) for name in ("last", "best"))
    assert {"optimizer", "scheduler", "scaler"} < set(last)
    assert (last["epoch"], last["global_step"], last["format_version"], last["best_metric_value"]) == (4, 12, 3, 0)
    assert_same(last["state_dict"], trainer)
    assert_same(best["state_dict"], train(tmp_path / "short", max_iter=4))


def test_saving_by_the_clock(tmp_path, monkeypatch):
    class Minute(HookBase):
        now = 0

        def after_step(self):
            Minute.now += 60

    monkeypatch.setattr(sync, "perf_counter", lambda: Minute.now)
    train(tmp_path, batch_size=2, epoch=1, hooks=hooks(dict(type=Minute), every_n_minutes=2, keep_last=9))
    assert names(tmp_path) == ["model_last.pth", "step_2.pth", "step_4.pth", "step_6.pth"]


def test_training_goes_on_while_a_snapshot_is_written(tmp_path, monkeypatch):
    later = threading.Event()

    class Release(HookBase):
        def after_step(self):
            if self.trainer.global_step == 5:
                assert names(tmp_path / "a") == []
                later.set()

    monkeypatch.setattr(saver, "write_file", lambda *args: later.wait(30) and write_file(*args))
    train(tmp_path / "a", hooks=hooks(dict(type=Release)))
    assert_same(torch.load(tmp_path / "a/model/step_3.pth")["state_dict"], train(tmp_path / "b", epoch=1))


def test_a_full_disk_fails_the_run_and_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def write(path, content):
        if content["global_step"] == 6:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        write_file(path, content)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="step 6 was not saved.*No space"):
        patch.setattr(saver, "write_file", write)
        train(tmp_path / "a")
    assert names(tmp_path / "a") == ["model_last.pth", "step_3.pth"]
    assert '"status": "failed"' in (tmp_path / "a/run.json").read_text()
    assert_same(train(tmp_path / "a", resume=True), train(tmp_path / "b"))


def test_a_vanished_folder_fails_the_run(tmp_path):
    class Remove(HookBase):
        def before_train(self):
            shutil.rmtree(tmp_path / "run")

    with pytest.raises(CheckpointError, match="was not saved"):
        train(tmp_path / "run", hooks=hooks(dict(type=Remove)))


def test_state_that_cannot_be_saved_names_the_hook_and_the_key(tmp_path):
    class Hoarder(HookBase):
        def state_dict(self):
            return {"handles": [object()]}

    with pytest.raises(CheckpointError, match=r"hooks\['Hoarder'\]\['handles'\]\[0\] is a object"):
        train(tmp_path, hooks=hooks(dict(type=Hoarder)))


def test_values_come_back_as_they_were(tmp_path):
    state = {
        "numpy": [np.float16(1.5), np.arange(6, dtype=">u2").reshape(2, 3).T, np.array(["é"]), np.bool_(True)],
        "containers": (deque([1], 3), {2}, frozenset("a"), Counter("aab"), OrderedDict(b=1), b"\xff", {(1, 2): None}),
        "unsigned": [np.array([65535], np.uint16), np.uint64(2**64 - 1), torch.tensor([65535]).to(torch.uint16)],
        "counts": defaultdict(int, a=1),
        "numbers": [2**70, float("inf"), 1j, torch.bfloat16],
    }
    write_file(tmp_path / "file", Snapshotter().take(state)[0])
    assert repr(decode(torch.load(tmp_path / "file", weights_only=True))) == repr(state)


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    write_file(tmp_path / "file", {"weights": torch.arange(4.0)})
    whole = (tmp_path / "file").read_bytes()
    for index in range(len(whole)):
        (tmp_path / "file").write_bytes(whole[:index] + bytes([whole[index] ^ 4]) + whole[index + 1 :])
        try:
            verify_file(tmp_path / "file")
        except CheckpointError:
            continue
        assert index >= len(whole) - 19  # Only the seal itself, without which the archive's own CRCs vouch.
        assert torch.equal(read_file(tmp_path / "file")["weights"], torch.arange(4.0))


def test_a_snapshot_reuses_its_memory_and_copies_tied_weights_once():
    weight, snapshotter = torch.ones(8), Snapshotter()
    first = snapshotter.take({"a": weight, "b": weight.detach()})[0]
    weight += 1
    assert first["a"] is first["b"] and first["a"].sum() == 8
    assert snapshotter.take({"a": weight, "b": weight})[0]["a"] is first["a"]


def test_the_first_save_finds_its_memory_taken_by_another_thread(monkeypatch):
    from pimm.checkpoint.snapshot import _Form

    allocate, threads = _Form.allocate, []
    monkeypatch.setattr(_Form, "allocate", lambda form: threads.append(current_thread().name) or allocate(form))
    train("run", optimizer=dict(type="AdamW"), hooks=hooks(dict(type="ModelEMA")))
    assert threads == ["pimm-reserve"] * 4 * 5  # Of each parameter: itself, its average, two moments and a step.
