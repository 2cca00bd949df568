"""The diffusion, video, segmentation and classification examples, shortened."""

import json
from pathlib import Path

import pytest

from benchmarks import digit_samples
from pimm.cli import main
from tests.support import ROOT, rows


def train(config, *options):
    assert main(["train", "--config-file", str(ROOT / "configs" / config), "--options", "save_path=run", *options]) == 0
    return rows("run")


def run_tester():
    assert main(["test", "--config-file", "run/config.py"]) == 0
    return json.loads(Path("run/result/metrics.json").read_text())


def validation_losses(logged):
    return [row["val_loss/ema"] for row in logged if "val_loss/ema" in row]


@pytest.mark.slow
def test_the_digits_denoiser_learns_to_write():
    first, last = validation_losses(train("digits/diffusion.py", "max_iter=200", "hooks.EveryNDrawSample.every_n=0"))
    assert last < first / 3
    assert min(digit_samples.score("run", per_class=4).values()) >= 0.8


def test_the_video_model_trains_from_its_own_files():
    pytest.importorskip("av")
    drawing = ["hooks.EveryNDrawSample.every_n=30", "hooks.EveryNDrawSample.num_sampling_step=1"]
    logged = train("video/moving_squares.py", "max_iter=30", "hooks.ValLossComputation.every_n=30", *drawing)
    first, last = validation_losses(logged)
    assert last < first / 2 and Path("run/samples/step_00000030_generated_ema.mp4").is_file()


def test_the_rooms_are_segmented_and_tested():
    figure = train("segmentation/rooms.py", "epoch=4", "eval_epoch=1")[-1]["test/mIoU"]
    assert figure > 0.6 and run_tester()["mIoU"] == figure


def test_the_digit_classifier_is_tested_at_its_best():
    logged = train("digits/point_cls.py", "epoch=2")
    assert run_tester()["allAcc"] == max(row["val/allAcc"] for row in logged if "val/allAcc" in row)
