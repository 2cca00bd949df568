"""The benchmarks that can be shrunk run to their last table. Their results are not judged here."""

import importlib

import psutil
import pytest
import torch

from benchmarks import gpu_report, segmentation_job
from tests.support import ROOT

CASES = {
    "step": ("--steps 3 --rounds 1 --no-peers", "Step, logged every 50 steps"),
    "loader": ("--epochs 1 --rounds 1", "Whole job: digits, 2 workers"),
    "checkpoint": ("--megabytes 1 --rounds 1", "Extra memory"),
    "clips": ("--height 72 --frames 20 --clips 1 --steps 1 --rounds 1", "steps a second"),
    "device_steps": ("video --device cpu --side 16 --width 32 --workers 0 --steps 1 --rounds 1", "A step of video"),
    "ema": ("--width 8 --rounds 1", "a transformer in bfloat16"),
    "packing": ("--size 100", "Growth: planning a pass"),
    "ptv3": ("--voxels 1500 --rounds 1", "forward and backward"),
    "sonata": ("--points 300 --rounds 1", "Peak memory"),
    "instances": ("--points 4000", "scattered"),
    "replay": ("--batches 2 --long 20 --rounds 1", "Replay: memory"),
    "report": ("--steps 20", "Growth: the report"),
}


@pytest.mark.parametrize("name", CASES)
def test_it_runs_to_its_end(name, capfd, monkeypatch):
    flags, last = CASES[name]
    monkeypatch.delenv("BENCH_RESULTS", raising=False)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr("gc.collect", lambda: 0)
    importlib.import_module(f"benchmarks.{name}").main(flags.split())
    assert last in capfd.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name, flags", [("segmentation_job", "--points 5000 --crop 300"), ("video_job", "--side 16")])
def test_a_race_ends_and_leaves_no_rival(name, flags, capfd, monkeypatch):
    monkeypatch.delenv("BENCH_RESULTS", raising=False)
    importlib.import_module(f"benchmarks.{name}").main([*flags.split(), "--steps", "1", "--rounds", "1"])
    assert "time a step" in capfd.readouterr().out
    assert psutil.STATUS_STOPPED not in [child.status() for child in psutil.Process().children(recursive=True)]


def test_the_hand_written_segmentation_loop_gets_pimm_s_batches(tmp_path):
    class Recorder(torch.nn.Linear):
        def forward(self, batch):
            seen.append(batch["coord"])
            return {"loss": super().forward(batch["coord"]).mean()}

    seen = []
    segmentation_job.write_rooms(tmp_path, 500)
    settings = segmentation_job.job(str(tmp_path), 100) | dict(model=dict(type=Recorder, in_features=3, out_features=1))
    segmentation_job.run_pimm(settings | dict(max_iter=2), 0, tmp_path, end_step=int)
    with pytest.raises(StopIteration):
        segmentation_job.run_loop(settings, tmp_path, end_step=iter([1]).__next__)
    assert len(seen) == 4 and all(map(torch.equal, seen[:2], seen[2:]))


@pytest.mark.slow
def test_the_gpu_report_ends_in_a_table(monkeypatch, capfd):
    """With the CPU standing in for the device, so this shows the table's making and nothing of CUDA."""

    def on_cpu(arguments, seconds, **variables):
        is_pytest = arguments[0] == "pytest"
        changed = [*arguments, "tests/engines/test_step.py"] if is_pytest else [*arguments, "--device", "cpu"]
        return run(changed, seconds, **variables)

    run = gpu_report.run
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(gpu_report, "run", on_cpu)
    monkeypatch.setattr(gpu_report, "BENCHMARKS", [f"step {CASES['step'][0]}"])
    for name, value in dict(is_available=True, device_count=1, get_device_name="Card").items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    with pytest.raises(SystemExit, match="False"):
        gpu_report.main()
    table = capfd.readouterr().out.partition("| What |")[2]
    assert "| GPUs | 1 x Card |" in table and " 0 failed" in table and "| Step, logged every step: pimm |" in table
