"""Folders, captions and colours as people have them."""

import io
import json
import logging
import os
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from pimm.models.diffusion import DiffusersDenoiser
from pimm.tasks.diffusion.data.clips import read_clip
from pimm.tasks.diffusion.data.files import ImageFiles, VideoFiles
from pimm.utils.errors import ConfigError
from tests.tasks.diffusion.videos import numbered, numbers, pictures, write


def make(files):
    """An image for each name with None, and a text file for each with a text."""
    for name, text in files.items():
        path = Path("files", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(path) if text is None else path.write_text(text, encoding="utf-8")


def prompts(path="files", **options):
    dataset = ImageFiles(path, 4, 4, **options)
    return {
        os.path.relpath(dataset.sample_id(index), "files"): dataset[index]["prompt"] for index in range(len(dataset))
    }


def test_train_and_val_folders_are_respected():
    make(dict.fromkeys(["train/a.png", "train/b/c.png", "Validation/d.png", "test/e.png"]))
    assert list(prompts(split="train", caption="")) == ["train/a.png", "train/b/c.png"]
    assert list(prompts(split="val", caption="")) == ["Validation/d.png"]
    assert len(prompts(split="all", caption="")) == 4 and len(prompts("files/train", caption="")) == 2
    with pytest.raises(ConfigError, match="Set split="):
        prompts(caption="")


def test_otherwise_whole_files_are_held_out_and_stay_so_when_the_folder_moves():
    make(dict.fromkeys(f"{number}.png" for number in range(20)))
    training, held_out = (set(prompts(split=split, caption="")) for split in ("train", "val"))
    assert (len(training), len(held_out), len(training | held_out)) == (18, 2, 20)
    assert held_out < set(prompts(split="val", holdout=5, caption=""))
    assert len(prompts(split="train", holdout=0, caption="")) == 20
    with pytest.raises(ConfigError, match="leaves none of the 1 files.*holdout=0"):
        prompts("files/1.png", split="train", caption="")
    os.rename("files", "moved")
    assert {Path(name).name for name in prompts("moved", split="val", caption="")} == held_out


CAPTIONS = {"a.png": "about a", "b.png": "about b"}
LAYOUTS = {
    "endings": {"a.caption": "about a", "b.png.txt": "about b"},
    "table and file": {"metadata.csv": "file_name,caption\na.png,about a\nb.png,old", "b.txt": "about b"},
    "file outside the table": {"metadata.jsonl": '{"file_name": "a.png", "text": "about a"}', "b.TXT": "about b"},
    "any table": {"labels.tsv": "Image\tDescription\na.png\tabout a\nb.png\tabout b", "notes.csv": "x,y\n1,2"},
    "json": {"a.json": json.dumps({"caption": "about a"}), "b.json": json.dumps({"tags": ["about b"]})},
    "folder of captions": {"metas/a.txt": "about a", "metas/b.txt": "about b"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_captions_are_found_wherever_people_keep_them(layout):
    make(dict.fromkeys(CAPTIONS) | LAYOUTS[layout])
    assert prompts(caption="") == CAPTIONS


def test_each_split_s_folder_has_its_table():
    make({f"{split}/metadata.csv": f"file_name,text\na.png,{split}" for split in ("train", "val")})
    make(dict.fromkeys(["train/a.png", "val/a.png"]))
    assert prompts(split="val") == {"val/a.png": "val"}


def test_a_table_whose_captions_would_go_unread_is_refused():
    make({"a.png": None, "metadata.csv": "file_name,words\na.png,about a"})
    with pytest.raises(ConfigError, match="no column of captions, only words"):
        prompts(caption="")
    assert prompts(caption_key="words") == {"a.png": "about a"} and prompts(caption="one") == {"a.png": "one"}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "captions",
    [
        ["a dog", '"a cat, sitting', "a cow"],
        ['"Stop is on a wall', "a cow", 'a 12" record'],
        ['"Stop" is on a "wall"', "a dog, video, hd", "trees; path"],
    ],
)
def test_quotes_and_tags_are_read_as_they_were_typed(delimiter, captions):
    lines = [f"file{delimiter}caption", *(f"{number}.png{delimiter}{text}" for number, text in enumerate(captions))]
    make({"list.csv": "\n".join(lines)} | dict.fromkeys(["0.png", "1.png", "2.png"]))
    assert list(prompts("files/list.csv").values()) == captions


def test_a_quoted_caption_may_have_several_lines():
    make({"list.csv": 'file,caption\na.png,"A cat.\nIt sits, ""still""."\nb.png,x', "a.png": None, "b.png": None})
    assert prompts("files/list.csv") == {"a.png": 'A cat.\nIt sits, "still".', "b.png": "x"}


@pytest.mark.parametrize(("family", "limit"), [("sd", 16), ("flux", 512), ("cosmos-2.5", 495)])
def test_a_caption_that_the_encoder_cuts_is_counted_and_named(family, limit, saved, caplog):
    make({"a.png": None, "a.txt": "cat " * limit, "b.png": None, "b.txt": "cat " * (limit - 1)})
    model = DiffusersDenoiser(saved(family))
    ImageFiles("files", 16, 16, cache="auto").bind_run(None, model)
    (warning,) = [
        record.message for record in caplog.records if record.name == "pimm" and record.levelno > logging.INFO
    ]
    assert f"1 of 2 captions are longer than the {limit} tokens" in warning and warning.endswith("a.png.")
    model.encoders.text(["dog " * 600])
    assert "'dog dog" in caplog.text and "so far: 2" in caplog.text


def test_random_flip_mirrors_pictures_and_a_transform_of_clouds_is_refused():
    write(Path("a.mp4"), pictures())
    plain, flipped = (VideoFiles("a.mp4", 24, 40, 6, transform=[dict(type="RandomFlip", p=p)])[0] for p in (0, 1))
    assert torch.equal(flipped["video"], plain["video"].flip(-1)) and plain["video"][0, 0, 0, 0] < 30
    with pytest.raises(ConfigError, match="RandomRotate works on point clouds"):
        VideoFiles("a.mp4", transform=[dict(type="RandomRotate")])


def adobe_rgb():
    """A matrix profile of ICC version 2."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    white, curve = xyz(0.9642, 1, 0.8249), b"curv" + struct.pack(">IIHH", 0, 1, 563, 0)
    tags = {b"wtpt": white, b"rTRC": curve, b"gTRC": curve, b"bTRC": curve, b"rXYZ": xyz(0.6097, 0.3111, 0.0195)}
    tags |= {b"gXYZ": xyz(0.2053, 0.6257, 0.0609), b"bXYZ": xyz(0.1492, 0.0632, 0.7446)}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table, body = table + name + struct.pack(">II", start + len(body), len(data)), body + data
    header = struct.pack(">III", start + len(body), 0, 0x02100000) + b"mntrRGB XYZ " + bytes(12) + b"acsp" + bytes(28)
    return (header + white[8:]).ljust(128, b"\0") + table + body


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied_and_a_damaged_one_ignored(mode):
    red = Image.new("RGB", (8, 8), (220, 40, 40))
    stored = ImageCms.profileToProfile(red, ImageCms.createProfile("sRGB"), io.BytesIO(adobe_rgb()))
    for profile, expected in ((adobe_rgb(), red), (b"junk", stored)):
        stored.convert(mode, palette=Image.Palette.ADAPTIVE).save("a.png", icc_profile=profile)
        pixel = ImageFiles("a.png", 4, 4, caption="")[0]["image"][:, 0, 0].tolist()
        assert pixel == pytest.approx(expected.getpixel((0, 0)), abs=2)


def write_hdr(name, transfer, nits):
    """One colour in 10 bits, from its light in BT.709's primaries, by the formulas of BT.2087 and BT.2100."""
    luma = np.array([0.2627, 0.6780, 0.0593])
    light = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]) @ nits
    if transfer == "pq":
        power = (light / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        scene = light / 1000 * (luma @ light / 1000) ** (-1 / 6)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    y = luma @ signal
    codes = 64 + 876 * y, 512 + 896 * (signal[2] - y) / 1.8814, 512 + 896 * (signal[0] - y) / 1.4746
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", rate=10, options={"qp": "0"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 32, 32, "yuv420p10le"
        codec.colorspace, codec.color_primaries, codec.color_trc = 9, 9, {"pq": 16, "hlg": 18}[transfer]
        frame = av.VideoFrame(32, 32, "yuv420p10le")
        for plane, code in zip(frame.planes, codes, strict=True):
            plane.update(np.full(plane.buffer_size // 2, round(code), np.uint16).tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])


@pytest.mark.parametrize("transfer", ["pq", "hlg"])
def test_hdr_video_is_mapped_to_srgb(transfer):
    def shown(*light):
        write_hdr("a.mp4", transfer, 203 * np.array(light))
        return read_clip("a.mp4", 1, 16, 16)[:, 0, 8, 8].tolist()

    assert shown(0.18, 0.18, 0.18) == pytest.approx([118] * 3, abs=3)
    assert shown(0.578, 0.051, 0.051) == pytest.approx([200, 64, 64], abs=4)
    assert 230 < shown(1, 1, 1)[0] < shown(4, 4, 4)[0] <= 255


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mkv", {}), ("a.avi", dict(codec="ffv1")), ("a.mp4", dict(container={"movflags": "faststart"}))],
)
def test_a_cut_off_file_is_named_and_its_clips_are_spread_over_what_is_left(name, options, caplog):
    grain = np.random.default_rng(0).integers(2, size=(100, 64, 64, 1), dtype=np.uint8)
    grain[:, :32] = 0
    write(Path(name), numbered(100, 64) + 40 * grain, pix_fmt="yuv420p", g="10", **options)

    def starts():
        dataset = VideoFiles(name, 16, 16, 2, random_start=False, clips_per_video=5)
        dataset.bind_run(None, None)
        return [numbers(sample["video"][:, :, :4])[0] for sample in dataset]

    assert starts() == pytest.approx([0, 24, 49, 74, 98], abs=2) and "cut off" not in caplog.text
    os.truncate(name, os.path.getsize(name) // 2)
    last = (found := starts())[-1]
    assert 25 < last < 55 and found == pytest.approx(np.linspace(0, last, 5), abs=2)
    assert f"{name} is cut off after" in caplog.text and "of the 4.0 s" in caplog.text


def test_sound_that_outlasts_the_video_does_not_lengthen_it(caplog):
    with av.open("a.mkv", "w") as container:
        video, sound = (
            container.add_stream("ffv1", rate=25),
            container.add_stream("pcm_s16le", rate=8000, layout="mono"),
        )
        video.width, video.height, video.pix_fmt = 16, 16, "yuv444p"
        for picture in numbered(20):
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(video.encode())
        for second in range(9):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), format="s16", layout="mono")
            silence.sample_rate, silence.pts = 8000, 8000 * second
            container.mux(sound.encode(silence))
    dataset = VideoFiles("a.mkv", 16, 16, 2, random_start=False, clips_per_video=3, caption="")
    dataset.bind_run(None, None)
    assert [numbers(sample["video"])[0] for sample in dataset] == pytest.approx(
        [0, 9, 18], abs=1
    ) and "cut off" not in caplog.text
