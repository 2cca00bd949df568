"""Whole jobs whose data and folder are on S3, behind a bad network, that are stopped and killed."""

import json
import multiprocessing
import os
import random
import sys
from pathlib import Path

import pytest

from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.utils import fs
from tests.storage import download, upload, write_point_shards
from tests.support import CONFIG, assert_same, hooks, rows, scalars, train
from tests.tasks.points.clouds import segmentation, write_clouds

SETTINGS = """
from tests.storage import Large, Linger, as_points

shards = "data"
seed, epoch, num_worker = 0, 3, 2
data = dict(train=dict(type="WebDatasetShards", shards=shards, transform=[as_points]), max_bad_samples=5)
hooks = [dict(type="InformationWriter"), dict(type="CheckpointSaver", every_n_steps=2), dict(type=Linger)]
"""


def _job(folder, environment, words):
    os.chdir(folder)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    sys.exit(main(words))


class Machines:
    """Runs each job of one run as a process with an empty disk."""

    def __init__(self, bucket, proxy, settings=""):
        Path("c.py").write_text(CONFIG + SETTINGS + settings)
        write_point_shards(Path("data"), padding=50_000)
        self.url, self.proxy, self.count = f"{bucket}/run", proxy, 0
        self.options = [f"shards={upload('data', f'{bucket}/data')}", f"save_path={self.url}", "resume=auto"]

    def run(self, ends_at=None, occurrence=1, how="kill"):
        """The exit status. The job is ended while the proxy holds that occurrence of a PUT to a path like `ends_at`."""
        self.count += 1
        (folder := Path(f"machine{self.count}").absolute()).mkdir()
        environment = dict(os.environ, PIMM_CACHE=str(folder), PIMM_LEASE_SECONDS="1", AWS_MAX_ATTEMPTS="10")
        words = ["train", "--config-file", os.path.abspath("c.py"), "--options", *self.options]
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pimm.engines.train"])
        process = context.Process(target=_job, args=(folder, environment, words))
        draws, seen = random.Random(self.count), []

        def fault(request):
            if ends_at and request.method == "PUT" and ends_at in request.path:
                seen.append(request)
                if len(seen) == occurrence:
                    getattr(process, how)()
                    return "drop"
            return draws.choice(["503", "drop", "cut", "lose"]) if draws.random() < 0.04 else None

        self.proxy.fault, self.proxy.delay = fault, 0.002
        process.start()
        process.join(200)
        process.kill()
        self.proxy.reset()
        return process.exitcode

    def assert_equals_a_local_run(self):
        assert main(["train", "--config-file", "c.py", "--options", "save_path=straight", "num_worker=0"]) == 0
        assert_same(read_weights(self.url), read_weights("straight"))
        copy = download(self.url, "copy")
        assert rows(copy) == rows("straight") and scalars(copy) == scalars("straight")
        listed = json.loads((copy / "model/manifest.json").read_text())["checkpoints"]
        assert sorted(os.listdir(copy / "model")) == sorted(["manifest.json", *(entry["file"] for entry in listed)])
        return (copy / "train.log").read_text()


def test_a_run_on_s3_is_stopped_and_killed_and_resumes_elsewhere_to_identical_weights(bucket, proxy):
    machines = Machines(bucket, proxy)
    assert machines.run(ends_at=".pth", how="terminate") == 143
    assert machines.run(ends_at="manifest.json", occurrence=2) == -9
    assert machines.run() == 0
    assert machines.assert_equals_a_local_run().count("Resuming from") == 2


@pytest.mark.slow
def test_a_kill_at_any_kind_of_upload_loses_no_checkpoint(bucket, proxy):
    machines = Machines(bucket, proxy, "epoch = 12")
    for ends_at in (".files.json", "manifest.json", ".pth", "metrics.jsonl", "tfevents", "run.json", ".lease"):
        assert machines.run(ends_at, occurrence=1 if ends_at == ".files.json" else 3) == -9, ends_at
    assert machines.run() == 0
    assert "Resuming from" in machines.assert_equals_a_local_run()


@pytest.mark.slow
def test_a_kill_between_the_parts_of_a_large_checkpoint(bucket, proxy):
    large = "epoch = 1\nmodel = dict(type=Large)\nhooks[1]['every_n_steps'] = 3"
    machines = Machines(bucket, proxy, large)
    assert machines.run(ends_at="partNumber=2", occurrence=2) == -9
    assert machines.run() == 0
    machines.assert_equals_a_local_run()


def test_the_commands_take_a_run_at_a_url(bucket, capsys):
    data, url = upload(write_clouds(Path("data")), f"{bucket}/data"), f"{bucket}/runs/first"
    trainer = train(url, **segmentation(data, hooks=hooks(dict(type="SemSegEvaluator"), dict(type="PreciseEvaluator"))))
    tested = json.loads(fs.as_path(f"{url}/result/metrics.json").read_bytes())
    assert main(["eval", url, "--all"]) == 0
    scores = [figures["val/mIoU"] for figures in json.loads(capsys.readouterr().out.splitlines()[-1])]
    assert max(scores) == pytest.approx(trainer.best_metric_value)
    assert main(["export", url, "weights.safetensors"]) == 0
    assert_same(read_weights("weights.safetensors"), trainer)
    assert main(["report", f"{bucket}/runs"]) == 0 and "first: finished, 4 steps" in capsys.readouterr().out
    assert main(["test", "--config-file", f"{url}/config.py", "--options", f"save_path={url}-test"]) == 0
    assert json.loads(fs.as_path(f"{url}-test/result/metrics.json").read_bytes()) == tested
    assert main(["export", url, f"{bucket}/out"]) == 2 and not Path("s3:").exists()
