"""`pimm predict` and `pimm.load_predictor`, from a run and from its export."""

import os
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import pimm
from pimm.cli import main
from pimm.tasks.diffusion.prompts import read_prompts
from tests.support import hooks, train
from tests.tasks.diffusion.videos import pictures, write

QUICK = ["--steps", "1"]


def train_on_files(model, **dataset):
    write(Path("files/a.mp4"), pictures(6, 16, 64), prompt="the cat")
    Image.new("RGB", (16, 64), "blue").save("files/upright.png")
    data = dict(train=dict(path="files", height=32, width=32, caption="a dog", **dataset))
    train("run", model=model, data=data, hooks=hooks(), max_iter=1, batch_size=1, optimizer=dict(type="SGD", lr=1.0))


def pipeline(folder, **options):
    return dict(type="DiffusersDenoiser", pretrained=folder, lora=dict(r=2, init_lora_weights=False), **options)


def results(folder):
    return {file.name: np.array(Image.open(file)).astype(int) for file in sorted(Path(folder).glob("*.png"))}


def test_a_run_and_its_export_make_the_same_pictures_from_another_folder(saved, monkeypatch, capsys):
    train_on_files(pipeline(saved("sd3"), negative_prompt="blur", shift=2), type="ImageFiles", split="all")
    os.rename("files", "gone")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("prompts.txt").write_text("\ufeffa dog\r\n\r\n../the cat\r\na dog", encoding="utf-8")
    assert main(["export", "../run", "tuned"]) == 0
    for model, output in (("../run", "one"), ("tuned", "two")):
        assert main(["predict", model, "prompts.txt", "--output", output, *QUICK]) == 0
    first, second = results("one"), results("two")
    assert list(first) == ["prompts_0001_a-dog.png", "prompts_0002_the-cat.png", "prompts_0003_a-dog.png"]
    assert len({picture.tobytes() for picture in first.values()}) == 3
    assert all(first[name].shape == (32, 32, 3) and np.abs(first[name] - second[name]).max() <= 1 for name in first)
    assert np.array_equal(pimm.load_predictor("../run")("a dog", steps=1), first["prompts_0001_a-dog.png"])

    capsys.readouterr()
    assert main(["predict", "../run", "prompts.txt", "--output", "one", *QUICK]) == 0
    assert capsys.readouterr().out.count("is there already") == 3
    assert main(["predict", "../run", "prompts.txt", "--output", "one", "--width", "16", *QUICK]) == 0
    assert results("one")["prompts_0001_a-dog.png"].shape == (32, 16, 3)
    Path("one/prompts_0002_the-cat.png").write_text("mine")
    assert main(["predict", "../run", "prompts.txt", "--output", "one", *QUICK]) == 2


def test_a_clip_continues_its_first_frame_in_that_frame_s_bucket(saved, capsys):
    clips = dict(type="VideoFiles", num_video_frames=5, fps=20, buckets=True, end_index=1)
    train_on_files(pipeline(saved("wan-channels")), **clips)
    Path("prompts.csv").write_text("prompt,image\na dog,files/upright.png")
    assert main(["predict", "run", "prompts.csv", "--output", "made", *QUICK]) == 0
    with av.open("made/prompts_0001_a-dog.mp4") as file:
        stream = file.streams.video[0]
        assert (stream.frames, stream.height, stream.width, stream.average_rate) == (5, 64, 16, 20)
    Path("prompts.txt").write_text("a dog")
    for words, message in [(["prompts.txt"], "continues a first frame"), (["prompts.csv", "--frames", "7"], "5 or 9")]:
        assert main(["predict", "run", *words, "--output", "refused"]) == 2
        assert message in capsys.readouterr().err and not Path("refused").exists()


def test_a_network_from_scratch_is_exported_in_pimm_s_format():
    backbone = dict(type="SmallDiffusionUNet", in_channels=3, channels=(8,), text_dim=32)
    text = dict(text_encoder=dict(type="HashedWordEncoder"), condition=dict(text="t5_text_embeddings"))
    train_on_files(
        dict(type="PreconditionedDenoiser", backbone=backbone, **text), type="VideoFiles", num_video_frames=3
    )
    assert main(["export", "run", "model"]) == 0
    from_run, from_export = (pimm.load_predictor(path)("a dog", steps=2) for path in ("run", "model"))
    assert from_run.shape == (3, 32, 32, 3) and np.array_equal(from_run, from_export)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", " a dog, running \n"), ("a.csv", "Prompt\na dog, running"), ("a.jsonl", '{"prompt": "a dog, running"}')],
)
def test_prompts_come_from_lines_and_tables(name, text):
    Path(name).write_text(text)
    assert read_prompts(name) == [("a dog, running", None)]
