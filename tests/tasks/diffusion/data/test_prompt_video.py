from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from pimm.tasks.diffusion.data import clips
from pimm.tasks.diffusion.data.files import PromptVideoItemDataset
from pimm.utils.errors import ConfigError
from tests.tasks.diffusion.videos import pictures, write


def read(folder, height=24, width=40, frames=6):
    video = PromptVideoItemDataset(str(folder), height, width, frames)[0]["video"].numpy()
    assert video.dtype == np.uint8 and video.shape == (3, frames, height, width)
    return video.transpose(1, 2, 3, 0).astype(float)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("été 1.MOV", {}), ("a.mkv", dict(times=[0, 1, 9, 10, 50, 51])), ("a.avi", dict(codec="ffv1"))],
)
def test_frames_come_back_in_order(tmp_path, name, options):
    write(tmp_path / name, pictures(), **options)
    assert np.abs(read(tmp_path) - pictures()).mean() < 2


def test_odd_sizes_are_resized_and_cropped_as_pillow_does(tmp_path):
    frames = pictures(height=31, width=61)
    write(tmp_path / "a.mp4", frames)
    expected = [Image.fromarray(frame).resize((30, 15)).crop((8, 0, 21, 15)) for frame in frames[:3]]
    assert np.abs(read(tmp_path, 15, 13, 3) - np.stack(expected)).mean() < 2


def test_grey_becomes_three_equal_channels(tmp_path):
    frames = pictures()[..., :1].repeat(3, axis=-1)
    write(tmp_path / "a.mkv", frames, codec="ffv1", pix_fmt="gray")
    assert np.abs(read(tmp_path) - frames).mean() < 2


@pytest.mark.parametrize(("turns", "mirrored"), [(1, False), (2, False), (3, False), (0, True), (1, True)])
def test_phone_clips_come_upright(tmp_path, turns, mirrored):
    write(tmp_path / "a.mp4", pictures(), rotation=(90 * turns, mirrored))
    shown = np.rot90(pictures(), turns, axes=(1, 2))[:, :, :: -1 if mirrored else 1]
    assert np.abs(read(tmp_path, *shown.shape[1:3]) - shown).mean() < 2


def test_wide_pixels_are_made_square(tmp_path):
    write(tmp_path / "a.mp4", pictures(width=20), aspect=Fraction(2))
    assert np.abs(read(tmp_path) - pictures()).mean() < 3


def test_only_the_frames_needed_are_decoded(tmp_path, monkeypatch):
    write(tmp_path / "a.mp4", pictures(200))
    seen, fit = [], clips._fit
    monkeypatch.setattr(clips, "_fit", lambda *args: seen.append(1) or fit(*args))
    read(tmp_path, frames=4)
    assert len(seen) == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_and_the_range_of_files(tmp_path, encoding):
    for name in "cab":
        write(tmp_path / f"{name}.mp4", pictures(1), prompt=None)
        (tmp_path / f"{name}.TXT").write_text(f"\ncafé {name} \n\n", encoding=encoding, newline="\r\n")
    (tmp_path / "._a.mp4").touch()
    dataset = PromptVideoItemDataset(str(tmp_path), 8, 8, 1, start_index=1, end_index=32)
    assert [sample["prompt"] for sample in dataset] == ["café b", "café c"]


def test_sizes_default_to_the_models(tmp_path):
    write(tmp_path / "a.mp4", pictures())
    model = SimpleNamespace(
        get_video_height_width=lambda: (10, 12),
        get_num_video_latent_frames=lambda: 2,
        tokenizer=SimpleNamespace(get_pixel_num_frames=lambda latent: 4 * latent - 3),
    )
    dataset = PromptVideoItemDataset(str(tmp_path), width=16)
    dataset.bind_run(None, model)
    assert dataset[0]["video"].shape == (3, 5, 10, 16)
    with pytest.raises(ConfigError, match="needs height, num_video_frames"):
        PromptVideoItemDataset(str(tmp_path), width=16).bind_run(None, object())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: write(file, pictures(5)), "holiday.mp4 is too short.* 5 frames"),
        (lambda file: file.write_bytes(b""), "holiday.mp4 is damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:900]), "holiday.mp4 is damaged"),
        (lambda file: file.with_suffix(".txt").unlink(), "holiday.mp4 has no prompt"),
        (lambda file: file.with_suffix(".txt").write_text(" \n"), "holiday.txt is empty"),
        (lambda file: file.with_suffix(".txt").write_bytes(b"caf\xe9"), "holiday.txt is not UTF-8"),
        (lambda file: file.unlink(), "holds no video"),
    ],
)
def test_a_bad_clip_is_named(tmp_path, spoil, message):
    write(tmp_path / "holiday.mp4", np.random.default_rng(0).integers(256, size=(6, 24, 40, 3), dtype=np.uint8))
    spoil(tmp_path / "holiday.mp4")
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


def test_a_prompt_without_a_video_is_reported(tmp_path, caplog):
    write(tmp_path / "a.mp4", pictures())
    write(tmp_path / "b.nut", pictures())
    assert len(PromptVideoItemDataset(str(tmp_path))) == 1
    assert "1 of the .txt files" in caplog.text and "b.txt" in caplog.text
