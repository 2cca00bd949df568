"""Files of any shape: their buckets, and runs on them."""

import logging
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pimm.models.diffusion import DiffusersDenoiser
from pimm.tasks.diffusion.data import headers
from pimm.tasks.diffusion.data.buckets import Buckets, ClipShape
from pimm.tasks.diffusion.data.clips import read_clip
from pimm.tasks.diffusion.data.files import ImageFiles, VideoFiles
from pimm.tasks.diffusion.models.protocol import ClipRules
from pimm.utils.errors import ConfigError
from tests.support import assert_resumes_everywhere, assert_same, hooks, rows, train
from tests.tasks.diffusion.videos import numbered, pictures, write

WAN = ClipRules(frame_step=4, side_step=16)


@given(st.integers(1, 120), st.integers(600, 2400), st.integers(600, 2400))
def test_a_file_keeps_its_aspect_ratio_within_the_area_and_takes_the_most_frames_that_it_fills(frames, height, width):
    shape = Buckets(True, ClipShape(81, 480, 832), WAN).shape_for(frames, height, width)
    assert WAN.problem_with(*shape) is None
    assert 0.9 * 480 * 832 < shape.height * shape.width <= 480 * 832
    assert abs(math.log(shape.width / shape.height * height / width)) < 0.16
    assert min(frames, 81) - 4 < shape.frames <= min(frames, 81)


def test_the_usual_formats_get_the_usual_sizes():
    buckets = Buckets(True, ClipShape(17, 480, 832), WAN)
    assert buckets.shape_for(99, 1080, 1920) == (17, 480, 832) and buckets.shape_for(6, 1920, 1080) == (5, 832, 480)
    assert Buckets(True, ClipShape(1, 1024, 1024), ClipRules(side_step=8)).shape_for(1, 900, 900) == (1, 1024, 1024)


def test_listed_shapes_are_chosen_by_ratio_then_frames_then_area():
    buckets = Buckets([(9, 32, 32), (5, 32, 32), (5, 64, 64), (16, 64)], ClipShape(5, 32, 32), WAN)
    sizes = [(20, 70, 70), (8, 70, 70), (8, 30, 30), (20, 10, 50), (1, 70, 70)]
    assert [buckets.shape_for(*size) for size in sizes] == [
        (9, 32, 32),
        (5, 64, 64),
        (5, 32, 32),
        (5, 16, 64),
        (1, 16, 64),
    ]
    assert Buckets([(5, 32, 32)], ClipShape(5, 32, 32), WAN).shape_for(4, 32, 32) is None


@pytest.fixture
def folder():
    """Two wide clips, a short one, one that a phone held upright, and two pictures."""
    for name, count in (("a", 12), ("b", 10), ("short", 7)):
        write(Path(f"files/{name}.mp4"), pictures(count, 16, 64), prompt=f"the cat {name}")
    write(Path("files/phone.mp4"), pictures(9, 16, 64), rotation=(90, False))
    Image.new("RGB", (50, 50), "red").save("files/square.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 16), "blue").save("files/turned.jpg", exif=exif)
    Image.new("RGB", (8, 8)).save("files/a.jpg")  # A thumbnail.
    return dict(path="files", height=32, width=32, num_video_frames=9, buckets=True, caption="a dog")


def test_videos_and_images_are_mixed_and_the_buckets_are_printed(folder, saved, caplog):
    dataset = VideoFiles(**folder)
    with caplog.at_level(logging.INFO, "pimm"):
        dataset.bind_run(None, DiffusersDenoiser(saved("wan")))
    expected = [(9, 16, 64), (9, 16, 64), (9, 64, 16), (5, 16, 64), (1, 32, 32), (1, 64, 16)]
    assert [sample["video"].shape[1:] for sample in dataset] == dataset.sample_shapes() == expected
    assert "9 x 16 x 64: 2, 9 x 64 x 16: 1, 5 x 16 x 64: 1, 32 x 32: 1, 64 x 16: 1" in caplog.text
    images = ImageFiles("files", buckets=[(16, 16), (32, 8)], caption="")
    assert [sample["image"].shape[1:] for sample in images] == [(16, 16), (16, 16), (32, 8)]


@pytest.mark.parametrize("pace", [dict(), dict(stride=3), dict(fps=10), dict(fps=16), dict(fps=60)], ids=str)
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_the_header_tells_the_longest_clip_that_can_be_read(name, pace):
    write(Path(name), numbered(11), times=[0, 1, 2, 3, 9, 10, 11, 12, 13, 14, 15] if name == "a.mkv" else None)
    (sample,) = VideoFiles(name, 16, 16, 99, buckets=True, **pace)
    with pytest.raises(ValueError, match="too short"):
        read_clip(name, sample["video"].shape[1] + 1, 16, 16, **pace)


def test_headers_are_read_once_and_again_after_a_change(folder, monkeypatch):
    VideoFiles(**folder).sample_shapes()
    read, read_header = [], headers._read_header
    monkeypatch.setattr(headers, "_read_header", lambda item, *args: read.append(item.name) or read_header(item, *args))
    write(Path("files/b.mp4"), pictures(3, 16, 16))
    assert VideoFiles(**folder).sample_shapes()[1] == (3, 32, 32) and [Path(name).name for name in read] == ["b.mp4"]
    (cached,) = Path(".cache/headers").iterdir()
    cached.write_bytes(cached.read_bytes()[:40])
    assert VideoFiles(**folder).sample_shapes()[1] == (3, 32, 32)


def test_a_bucketed_run_is_the_same_with_cached_latents_and_after_a_resume(folder, saved):
    def settings(cache):
        clips = dict(folder, type="VideoFiles", random_start=False, cache=cache)
        watch = dict(type="ValLossComputation", every_n=4, batch_size=2, n_sigmas_for_x0_prediction=1)
        return dict(
            model=dict(type="DiffusersDenoiser", pretrained=saved("wan"), lora=dict(r=2)),
            data=dict(train=clips | dict(split="train", holdout=2), val=clips | dict(split="val", holdout=2)),
            hooks=hooks(watch),
            batch_size=2,
            epoch=1,
        )

    cached = assert_resumes_everywhere(".", [2], **settings(["text", "latents"]))
    assert_same(cached, train("fresh", **settings([])), 1e-6)
    assert rows("straight")[-1]["val_samples/reg"] == 2


def test_clips_that_run_out_of_memory_are_trained_validated_and_drawn_in_halves(folder, saved, monkeypatch):
    def run(name):
        clips = dict(folder, type="VideoFiles", end_index=4, clips_per_video=2)
        watch = dict(type="ValLossComputation", every_n=9, batch_size=2, n_sigmas_for_x0_prediction=1)
        return train(
            name,
            model=dict(type="DiffusersDenoiser", pretrained=saved("wan"), lora=dict(r=2), condition_dropout=0.5),
            data=dict(train=clips, val=clips | dict(end_index=2, clips_per_video=1), allow_overlap=True),
            hooks=hooks(watch | dict(guidance=[0], num_sampling_step=1)),
            epoch=1,
        )

    undisturbed = run("whole")
    predict = type(undisturbed.module.family).predict

    def cramped(family, network, x, *arguments):
        if len(x) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return predict(family, network, x, *arguments)

    monkeypatch.setattr(type(undisturbed.module.family), "predict", cramped)
    assert_same(run("halves"), undisturbed, 1e-6)
    assert rows("halves")[-1]["val_loss/reg"] == pytest.approx(rows("whole")[-1]["val_loss/reg"], rel=1e-5)
    whole, halves = (np.array(Image.open(*Path(name).glob("samples/*generated*.png"))) for name in ("whole", "halves"))
    assert np.abs(whole.astype(int) - halves).max() <= 1


class Idle(torch.nn.Linear):
    def forward(self, batch):
        return {"loss": self.weight.sum()}


@pytest.mark.parametrize("buckets", [False, [(5, 8, 8)]])
def test_bad_files_are_named_before_training_and_count_once(buckets):
    for name, count in (("a", 9), ("short", 2)):
        write(Path(f"files/{name}.mp4"), numbered(count))
    Path("files/noise.mp4").write_bytes(np.random.default_rng(0).bytes(999))
    clips = dict(type="VideoFiles", path="files", height=8, width=8, num_video_frames=5, clips_per_video=6, caption="")
    run = dict(model=dict(type=Idle, in_features=1, out_features=1), batch_size=2)
    with pytest.raises(ConfigError, match=r"(?s)max_bad_samples=2.*noise.mp4 is damaged.*short.mp4 is too short"):
        train("refused", data=dict(train=clips | dict(buckets=buckets), max_bad_samples=1), **run)
    train("run", data=dict(train=clips | dict(buckets=buckets), max_bad_samples=2), **run)
    assert rows("run")[-1]["data/bad_samples"] == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(buckets=[(32,)]), "must be True, False, or a list of shapes"),
        (dict(buckets=[(32, 40)]), "multiples of 16, not 32 x 40"),
        (dict(num_video_frames=8), "5 or 9 frames"),
    ],
)
def test_shapes_that_the_model_does_not_take_are_refused_at_once(folder, changes, message):
    model = Idle(1, 1)
    model.clip_rules = lambda: WAN
    with pytest.raises(ConfigError, match=message):
        VideoFiles(**folder | changes).bind_run(None, model)
