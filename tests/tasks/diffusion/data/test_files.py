"""`VideoFiles` and `ImageFiles`: where files and captions come from, and which clips a run sees."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pimm.cli import main
from pimm.tasks.diffusion.data.files import ImageFiles, PromptVideoItemDataset, VideoFiles
from pimm.utils.errors import ConfigError
from tests.storage import upload
from tests.support import assert_resumes_everywhere, assert_same, hooks, rows, train
from tests.tasks.diffusion.denoising import Call
from tests.tasks.diffusion.videos import numbered, numbers, pictures, write

CAPTIONS = {"a.mp4": 'a "cat", café', "deep/er/b c.MP4": "a dog; running"}


@pytest.fixture
def folder(tmp_path):
    for shade, (name, caption) in enumerate(CAPTIONS.items()):
        write(tmp_path / "videos" / name, numbered(40) + 100 * shade, prompt=caption, g="10")
    return tmp_path / "videos"


def contents(path, **options):
    dataset = VideoFiles(path, 8, 8, 1, random_start=False, **options)
    return [(numbers(sample["video"])[0], sample["prompt"]) for sample in dataset]


EXPECTED = list(zip((0, 50), CAPTIONS.values(), strict=True))
RECORDS = [{"video": name, "Text": caption} for name, caption in CAPTIONS.items()]
LISTS = {
    "list.csv": 'file_name,caption\na.mp4,"a ""cat"", café"\ndeep/er/b c.MP4,a dog; running\n',
    "excel.CSV": '\ufeffMy clips\r\n\r\nPrompt;File Name;\r\n"a ""cat"", café";a.mp4;\r\n;;\r\n'
    '"a dog; running";deep/er/b c.MP4;',
    "list.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=1),
}


def test_nested_folders(folder):
    write(folder / ".trash/c.mp4", numbered(1))
    assert contents(folder) == EXPECTED and contents(folder / "a.mp4") == EXPECTED[:1]
    assert len(PromptVideoItemDataset(folder)) == len(PromptVideoItemDataset(folder / "deep")) == 1
    (folder / "a.txt").unlink()
    assert contents(folder, caption="a video") == [(0, "a video"), EXPECTED[1]]


@pytest.mark.parametrize("name", LISTS)
def test_lists(folder, name):
    (folder / name).write_bytes(LISTS[name].encode())
    assert contents(folder / name) == EXPECTED


def test_a_folder_s_metadata_file(folder, caplog):
    for file in list(folder.rglob("*.txt")):
        file.unlink()
    (folder / "metadata.csv").write_text("clip,caption,long\na.mp4,short,a long one\n")
    assert contents(folder, file_key="clip", caption_key="long") == [(0, "a long one")]
    assert "1 files are not in" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "clip,caption\na.mp4,x", "no header has a column.*file_key"),
        ("a.csv", "caption,file\nred, round,a.mp4", "line 2 has more cells"),
        ("a.csv", "file,caption\nvideos/a.mp4,x", "does not exist. Paths start"),
        ("a.csv", "file,words\nlist.mp4,x\na.mp4,x", "list.mp4 has no prompt"),
        ("a.jsonl", '{"file": "a.mp4", "text": "x"}\n{"file": ', "line 2 is not JSON"),
        ("a.jsonl", '{"file": "a.mp4", "text": ["x"]}', "line 1 is a list"),
    ],
)
def test_a_bad_list_is_explained(folder, name, text, message):
    (folder / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        contents(folder / name)


def write_shards(folder):
    Path("shards").mkdir()
    Path("b.json").write_text(json.dumps({"caption": EXPECTED[1][1]}))
    parts = [(folder / "a.mp4", folder / "a.txt"), (folder / "deep/er/b c.MP4", Path("b.json"))]
    for number, files in enumerate(parts):
        with tarfile.open(f"shards/{number}.tar", "w") as shard:
            for file in files:
                shard.add(file, f"clip{number}{file.suffix}")


def test_tar_shards(folder):
    write_shards(folder)
    assert contents("shards") == contents("shards/{0..1}.tar") == EXPECTED
    dataset = VideoFiles("shards/*.tar", 8, 8, 2, random_start=False, clips_per_video=2)
    assert numbers(dataset[2]["video"]) == [38, 39] and dataset.sample_id(3).endswith("1.tar/clip1")


def test_urls(folder, bucket):
    (folder / "list.csv").write_text(LISTS["list.csv"], encoding="utf-8")
    Image.new("RGB", (4, 4), "red").save(folder / "a.png")
    upload(folder, f"{bucket}/videos")
    assert contents(f"{bucket}/videos") == contents(f"{bucket}/videos/list.csv") == EXPECTED
    assert contents(f"{bucket}/videos", clips_per_video=2)[2][0] == 39
    write_shards(folder)
    upload(Path("shards"), f"{bucket}/shards")
    assert contents(f"{bucket}/shards") == contents(f"{bucket}/shards/{{0..1}}.tar") == EXPECTED
    for place, name in (("videos", "a.mp4"), ("shards", "0.tar")):
        assert VideoFiles(f"{bucket}/{place}").remote_spans(0)[0].url == f"{bucket}/{place}/{name}"
    assert ImageFiles(f"{bucket}/videos", 2, 2)[0]["image"][:, 0, 0].tolist() == [255, 0, 0]


def test_images_are_upright_scaled_and_cropped():
    Path("images/more").mkdir(parents=True)
    picture, exif = Image.fromarray(pictures(1, 20, 60)[0]), Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save("images/more/a.PNG", exif=exif)
    Path("images/more/a.txt").write_text("a ramp")
    (sample,) = ImageFiles("images", 10, 10)
    expected = np.array(picture.resize((30, 10)).crop((10, 0, 20, 10)))
    assert sample["prompt"] == "a ramp" and np.abs(sample["image"].permute(1, 2, 0).numpy() - 1.0 * expected).max() <= 2


def test_fixed_clips_are_spread_over_the_file(folder):
    dataset = VideoFiles(folder, 8, 8, 2, stride=3, random_start=False, clips_per_video=3, end_index=1)
    assert [numbers(sample["video"]) for sample in dataset] == [[0, 3], [18, 21], [36, 39]]


def test_random_starts_follow_the_position_alone(folder):
    data = dict(
        train=dict(type="VideoFiles", path=str(folder), height=4, width=4, num_video_frames=2, clips_per_video=4)
    )
    model = dict(type="PreconditionedDenoiser", backbone=dict(type="SmallDiffusionUNet", in_channels=3, channels=(8,)))
    settings = dict(data=data, model=model, optimizer=dict(type="AdamW", lr=0.01))
    straight = assert_resumes_everywhere(".", [1, 3], **settings)
    watch = dict(
        type=Call, function=lambda trainer: [numbers(clip) for clip in trainer.comm_info["input_dict"]["video"]]
    )
    other = train("workers", **settings, num_worker=2, hooks=hooks(watch))
    assert_same(straight, other)
    assert len({clip[0] for step in other.hooks[-1].results for clip in step}) > 10


def test_the_starter_trains_on_a_folder_without_captions(folder, monkeypatch):
    (folder / "a.txt").unlink()
    assert main(["init", "project", "--task", "video"]) == 0
    monkeypatch.chdir("project")
    options = ["save_path=run", f"videos={folder}", "max_iter=2", "num_worker=0", "batch_size=2"]
    assert main(["train", "--config-file", "config.py", "--options", *options]) == 0
    assert torch.isfinite(torch.tensor(rows("run")[0]["val_loss/ema"]))
