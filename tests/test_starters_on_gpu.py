"""Each starter on a real GPU, with the settings that it chooses there, from `init` to its deliverable."""

from pathlib import Path

import pytest
from PIL import Image

from pimm.cli import main
from tests.support import rows

pytestmark = pytest.mark.gpu


def pimm(*words):
    assert main([str(word) for word in words]) == 0


def check_and_train(task, *options):
    """With deterministic kernels, `check` demands that a resumed run ends with the same weights."""
    pimm("init", "job", "--task", task)
    pimm("train", "job/config.py", "--options", "save_path=run", *options)
    assert any("train_batch/loss" in row for row in rows("run"))
    pimm("check", "job/config.py", "--options", "deterministic=True", *options)


def test_classification():
    check_and_train("classification", "epoch=2")
    pimm("test", "run")


@pytest.mark.parametrize("task", ["segmentation", "instances", "pretraining"])
def test_point_clouds(task):
    from tests.tasks.points.scans import forest, read_scan, write_scan

    write_scan(Path("scans/a.npz"), forest(6, 6))
    check_and_train(task, "data_root=scans", "max_iter=8", "tile_points=1000", "num_worker=2", "holdout=0.2")
    if task != "pretraining":
        pimm("export", "run", "exported")
        pimm("predict", "exported", "scans", "--output", "out")
        assert "prediction" in read_scan(Path("out/a.npz"))


@pytest.mark.parametrize(
    ("task", "family", "option"),
    [
        ("chat", "llama", "quantize=None"),
        ("chat", "llama", "quantize=4bit"),
        ("chat", "llama", "quantize=8bit"),
        ("chat", "llama", "lora=None"),
        ("preference", "llama", "quantize=None"),
        ("vision-language", "idefics3", "image_size=16"),
    ],
)
def test_language(task, family, option):
    from tests.tasks.language.pretrained import save_tiny

    pretrained = Path(save_tiny("base", family)).resolve()
    check_and_train(task, f"pretrained={pretrained}", option, "min_capacity=256", "max_iter=6")
    pimm("export", "run", "tuned")
    Path("job/few.jsonl").write_text("\n".join(Path("job/train.jsonl").read_text().splitlines()[:3]))
    for model in ("run", "tuned"):
        pimm("predict", model, "job/few.jsonl", "--output", f"from-{model}", "--max-new-tokens", 4)
        assert len(next(Path(f"from-{model}").glob("*.jsonl")).read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("task", "family", "more"),
    [
        ("image", None, []),
        ("image", "sdxl", []),
        ("image", "sd3", []),
        ("image", "flux", ["model.quantize=4bit"]),
        ("video", None, []),
        ("video", "wan", []),
        ("video", "wan", ["model.dtype=float16"]),
        ("video", "wan-channels", []),
        ("video", "cosmos-2.5", []),
    ],
)
def test_diffusion(task, family, more):
    from tests.tasks.diffusion import pipelines
    from tests.tasks.diffusion.videos import pictures, write

    Path("files").mkdir()
    for number, (height, width) in enumerate([(32, 64), (40, 40), (64, 32), (32, 64)]):
        if task == "video":
            write(Path(f"files/{number}.mp4"), pictures(24, height, width), prompt="the cat")
        else:
            Image.fromarray(pictures(1, height, width)[0]).save(f"files/{number}.png")
    options = [f"{task}s=files", "max_iter=8", "num_worker=1", "hooks.EveryNDrawSample.num_sampling_step=2", *more]
    if family:
        sizes = ["resolution=(32,32)", "frames=5"] if task == "video" else ["resolution=(16,16)"]
        options += [f"pretrained={pipelines.save(family, Path('base').resolve())}", *sizes]
    check_and_train(task, *options)
    if family:
        pimm("export", "run", "adapter", "--adapter")
    if family != "wan-channels":  # It needs a first frame.
        Path("prompts.txt").write_text("a dog\n")
        pimm("predict", "run", "prompts.txt", "--output", "out", "--steps", 2)
        assert list(Path("out").glob("*.mp4" if task == "video" else "*.png"))
