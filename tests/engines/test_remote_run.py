"""Runs whose folder is in object storage."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch

from pimm import HookBase
from pimm.checkpoint.remote_store import RemoteStore
from pimm.checkpoint.weights import find_checkpoint, read_weights
from pimm.engines.train import build_trainer
from pimm.utils import comm, fs
from pimm.utils.errors import CheckpointError, ConfigError, StorageError
from pimm.utils.fs import remote
from pimm.utils.fs.lease import Lease
from tests.storage import download, upload
from tests.support import assert_same, config, hooks, rows, run_ranks, scalars, train, train_until, weights


@pytest.fixture
def url(bucket):
    return f"{bucket}/my runs/é"


def new_machine():
    shutil.rmtree(os.environ["PIMM_CACHE"], ignore_errors=True)


def store_of(url):
    return RemoteStore(fs.as_path(url) / "model")


def step_of(url):
    return torch.load(fs.open_file(find_checkpoint(url)))["global_step"]


class Diary(HookBase):
    """Appends to a file in the run's folder, as a user's hook may."""

    def after_step(self):
        with open(Path(self.trainer.cfg.save_path, "diary.txt"), "a") as file:
            file.write(f"{self.trainer.global_step} ")


class Call(HookBase):
    def __init__(self, step, function):
        self.step, self.function = step, function

    def after_step(self):
        if self.trainer.global_step == self.step:
            self.function(self.trainer)


def test_a_stopped_run_resumes_on_an_empty_machine_to_the_same_weights_and_logs(url):
    listed = [dict(type="InformationWriter"), dict(type="CheckpointSaver", save_freq=1), dict(type=Diary)]
    straight = train("straight", hooks=listed)
    train_until(4, url, hooks=listed)
    new_machine()
    resumed = train(url, hooks=listed, resume=True)
    assert_same(resumed, straight)
    assert resumed.cfg.save_path == url and not Path("s3:").exists() and not list(Path(".cache/runs").glob("*/*"))
    copy = download(url, "copy")
    assert rows(copy) == rows("straight") and scalars(copy) == scalars("straight")
    assert (copy / "diary.txt").read_text() == "1 2 3 4 5 6 " and "Finished" in (copy / "train.log").read_text()
    assert sorted(store_of(url).names()) == ["epoch_1", "epoch_2", "model_last", "step_4", "step_6"]
    assert len(list((copy / "model").glob("*.pth"))) == 3  # Steps 3, 4 and 6, each once.
    assert_same(read_weights(f"{url}/model/epoch_1.pth"), read_weights("straight/model/epoch_1.pth"))
    secrets = [os.environ[name] for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not [path for path in files for secret in secrets if secret.encode() in path.read_bytes()]


def sharded_job(url, step):
    os.environ.update(PIMM_CACHE=os.path.abspath(f"machine-{step}-{comm.get_rank()}"), LOCAL_RANK="0")
    changes = dict(parallel=dict(strategy="fsdp2"), hooks=hooks(every_n_steps=1), resume="auto")
    return weights(train_until(step, url, **changes) if step else train(url, **changes))


@pytest.mark.slow
def test_sharded_ranks_need_no_shared_folder(url):
    straight = run_ranks(2, sharded_job, "straight", None)[0]
    run_ranks(2, sharded_job, url, 4)
    assert_same(run_ranks(2, sharded_job, url, None)[0], straight)
    names = [path.name for path in find_checkpoint(url).iterdir()]
    assert names == [".metadata", "__0_0.distcp", "__1_0.distcp", "state.pth"]
    assert_same(read_weights(url), straight)


def test_a_folder_that_holds_a_run_is_refused_or_overwritten_and_other_files_stay(url):
    remote.write(f"{url}/notes.txt", b"mine")
    train(url, epoch=3)
    with pytest.raises(ConfigError, match=f"save_path='{url}' already holds a run"):
        train(url)
    with pytest.raises(ConfigError, match="would delete weight"):
        train(url, overwrite=True, weight=f"{url}/model/model_last.pth")
    train(url, overwrite=True, epoch=1)
    copy = download(url, "copy")
    assert (copy / "notes.txt").exists() and len(rows(copy)) == 3 and len(list(copy.glob("events*"))) == 1
    assert [path.name.split(".")[0] for path in copy.glob("model/*.pth")] == ["step_3"]


def test_a_damaged_checkpoint_is_passed_over_and_kept(url):
    straight = train("straight")
    train_until(4, url)
    damaged = find_checkpoint(url)
    remote.write(damaged.url, damaged.read_bytes().replace(b"data.pkl", b"data.pkk"))
    assert_same(train(url, resume=True), straight)
    assert damaged.exists() and damaged not in store_of(url).entries()


def test_runs_and_checkpoints_move_between_disk_and_storage(bucket):
    straight = train("straight")
    train_until(4, "local")
    assert_same(train(upload("local", f"{bucket}/copied"), resume=True), straight)
    assert_same(train(f"{bucket}/there", weight="local", resume=True), straight)
    assert_same(train("here", weight=f"{bucket}/copied/model/step_4.pth", resume=True), straight)
    assert_same(train("tuned", weight=f"{bucket}/there"), train("tuned here", weight="straight"))
    with pytest.raises(ConfigError, match="Did you mean 'model_last'"):
        read_weights(f"{bucket}/there/model/model_lats")


def test_a_lasting_failure_is_named_and_loses_no_checkpoint(url, proxy):
    def fail(trainer):
        trainer.wait_for_checkpoints()
        proxy.fault = lambda request: "503" if request.method == "PUT" and "manifest" in request.path else None

    with pytest.raises(CheckpointError, match=f"step 6 was not saved in {url}/model: StorageError"):
        train(url, hooks=hooks(dict(type=Call, step=4, function=fail)))
    assert step_of(url) == 3 and len(fs.list_files(f"{url}/model")) == 3
    new_machine()
    proxy.fault = lambda request: "503" if request.range else None
    with pytest.raises(StorageError):  # Not "damaged", which would pass over the checkpoint.
        train(url, resume="auto")
    proxy.reset()
    assert_same(train(url, resume=True), train("straight"))
    assert len(fs.list_files(f"{url}/model")) == 3  # The one that was never listed is gone.


def test_a_save_does_not_wait_for_an_upload(url, proxy):
    gate = threading.Event()
    proxy.fault = lambda request: ".pth" in request.path and gate.wait(60) and None

    def open_gate(trainer):
        assert not store_of(url).names()
        gate.set()

    trainer = train(url, hooks=hooks(dict(type=Call, step=6, function=open_gate), every_n_steps=1, save_freq=1))
    assert trainer.checkpointer.destination.saver.passed_over >= 1
    assert step_of(url) == 6 and {"epoch_1", "epoch_2"} <= set(store_of(url).names())


def test_a_second_live_job_is_refused(url, monkeypatch):
    monkeypatch.setenv("PIMM_LEASE_SECONDS", "3")
    first = build_trainer(config(url))
    with pytest.raises(ConfigError, match=f"in use by a job that is still running .pid {os.getpid()}"):
        train(url, resume="auto")
    first.train()
    assert step_of(url) == 6


def test_a_job_that_was_cut_off_and_replaced_writes_nothing_more(url):
    def be_replaced(trainer):
        trainer.wait_for_checkpoints()
        remote.write(f"{url}/.lease/2", json.dumps(dict(job="the next", renewed=time.time(), seconds=30)).encode())

    with pytest.raises((CheckpointError, StorageError), match=r"Another job \(the next\) has taken over"):
        train(url, hooks=hooks(dict(type=Call, step=4, function=be_replaced)))
    assert step_of(url) == 3 and json.loads(remote.read(f"{url}/run.json"))["status"] == "running"


def test_one_of_several_rivals_gets_the_lease_even_if_its_answer_is_lost(url, proxy, monkeypatch):
    monkeypatch.setenv("PIMM_LEASE_SECONDS", "3")
    faults = ["lose"]
    proxy.fault = lambda request: faults.pop() if faults and request.method == "PUT" else None

    def take(_):
        try:
            return Lease(fs.as_path(url))
        except ConfigError:
            return None

    (lease,) = filter(None, list(remote.concurrently(take, range(4))))
    lease.release()
    assert not fs.list_files(url, recursive=True)


@pytest.mark.skipif("PIMM_TEST_WEED" in os.environ, reason="SeaweedFS makes a bucket at the first write to it")
def test_a_missing_bucket_is_named_before_training(bucket):
    with pytest.raises(StorageError, match=f"{bucket}-not/run.* could not be written"):
        train(f"{bucket}-not/run")


def test_a_missing_manifest_deletes_no_checkpoint(url):
    straight = train("straight")
    train_until(4, url)
    remote.delete(f"{url}/model/manifest.json")
    new_machine()
    resumed = train(url, resume="auto")
    assert resumed.start_epoch == 1
    assert_same(resumed, straight)


def test_a_checkpoint_that_could_not_be_uploaded_is_uploaded_by_the_next_job(url, monkeypatch):
    upload_file = remote.upload

    def refuse_checkpoints(path, target):
        if target.endswith(".pth"):
            raise StorageError("the bucket is down")
        upload_file(path, target)

    with monkeypatch.context() as outage:
        outage.setattr(remote, "upload", refuse_checkpoints)
        with pytest.raises(CheckpointError, match="the bucket is down"):
            train(url, epoch=1)
    resumed = train(url, resume="auto")
    assert resumed.start_epoch == 1
    assert_same(resumed, train("straight"))
