"""The benchmarks that can be shrunk run to their last table. Their figures are not judged here."""

import importlib

import pytest
import torch

CASES = {
    "step": ("--steps 3 --rounds 1 --no-peers", "Step, logged every 50 steps"),
    "loader": ("--epochs 1 --rounds 1", "Whole job: digits, 2 workers"),
    "checkpoint": ("--megabytes 1 --rounds 1", "Extra memory"),
    "ema": ("--width 8 --rounds 1", "a transformer in bfloat16"),
    "packing": ("--size 100", "Growth: planning a pass"),
    "ptv3": ("--voxels 1500 --rounds 1", "forward and backward"),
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
