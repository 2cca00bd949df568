"""Cached text embeddings and latents: the same as fresh ones, and never stale."""

import os
from pathlib import Path

import pytest
import torch

from pimm.cli import main
from pimm.models.diffusion import DiffusersDenoiser
from pimm.tasks.diffusion.data.files import VideoFiles
from pimm.utils.errors import ConfigError
from tests.support import assert_same, hooks, rows, run_ranks, train, weights
from tests.tasks.diffusion import pipelines
from tests.tasks.diffusion.videos import numbered, pictures, write

CLIPS = dict(path="videos", height=16, width=16, num_video_frames=5, random_start=False, clips_per_video=2)
BOTH = ["text", "latents"]


@pytest.fixture(autouse=True)
def files(isolated):
    pipelines.save("wan", "wan")
    write(Path("videos/a.mp4"), pictures(12), prompt="the cat")
    write(Path("videos/b.mp4"), numbered(12), prompt="a dog")
    write(Path("held/c.mp4"), pictures(5), prompt="a dog")


def run(name, cache, bad=0, batch_size=1):
    clips = dict(type="VideoFiles", **CLIPS, cache=cache)
    return train(
        name,
        model=dict(type="DiffusersDenoiser", pretrained="wan", lora=dict(r=2), condition_dropout=0.5),
        data=dict(train=clips, val=clips | dict(path="held"), max_bad_samples=bad),
        hooks=hooks(dict(type="ValLossComputation", every_n=4, n_sigmas_for_x0_prediction=1)),
        epoch=1,
        batch_size=batch_size,
        evaluate=not bad,
    )


def test_a_cached_run_is_the_same_run_and_calls_no_encoder(monkeypatch):
    fresh, cold = run("fresh", []), run("cold", BOTH)
    family, captions = type(cold.module.family), []
    encode_text = family.encode_text
    monkeypatch.setattr(family, "encode", None)
    monkeypatch.setattr(family, "encode_text", lambda *args: captions.extend(args[1]) or encode_text(*args))
    assert_same(fresh, cold)
    assert_same(fresh, run("warm", BOTH))
    assert rows("fresh") == rows("warm") and captions == [""]


def test_encoders_leave_the_device_unless_a_batch_needs_them(monkeypatch):
    """The meta device stands for the host and the CPU for a GPU. Moves are noted, and not made."""
    model = DiffusersDenoiser("wan")
    encoders, moves = model.encoders, []
    encoders._places = encoders._places | dict.fromkeys(BOTH, torch.device("meta"))
    for kind in BOTH:
        (module,) = encoders.modules[kind]
        monkeypatch.setattr(module, "to", lambda device, kind=kind: moves.append((kind, device.type)), raising=False)
    dataset = VideoFiles(**CLIPS, cache=BOTH)
    dataset.bind_run(None, model)
    batch = torch.utils.data.default_collate([dataset[0]])
    model(batch)
    model.decode(batch["latents"])
    assert dict(moves) == dict.fromkeys(BOTH, "meta") and ("text", "cpu") in moves and ("latents", "cpu") in moves


def bound(model, **changes):
    dataset = VideoFiles(**CLIPS | changes, cache=BOTH)
    dataset.bind_run(None, model)
    return dataset


def retrain(part):
    pipeline = pipelines.load("wan", "wan")
    for parameter in getattr(pipeline, part).parameters():
        parameter.data = 1.1 * parameter.data
    pipeline.save_pretrained("other")
    return {"pretrained": "other"}


def replace_in(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


CHANGES = {
    "caption": lambda: replace_in("videos/a.txt", "cat", "dog"),
    "video": lambda: write(Path("videos/a.mp4"), pictures(12)[::-1], prompt=None),
    "stride": lambda: {"stride": 2},
    "clips": lambda: {"clips_per_video": 3},
    "vae": lambda: retrain("vae"),
    "text encoder": lambda: retrain("text_encoder"),
    "latent mean": lambda: replace_in("wan/vae/config.json", "-0.2", "-0.7"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_stale_entry_is_not_used(change):
    before = bound(DiffusersDenoiser("wan"))[2]
    changes = CHANGES[change]() or {}
    model = DiffusersDenoiser(changes.pop("pretrained", "wan"))
    samples = before, bound(model, **changes)[2], VideoFiles(**CLIPS | changes)[2]
    old, cached, fresh = (model.get_x0_and_condition(torch.utils.data.default_collate([one])) for one in samples)
    torch.testing.assert_close(cached, fresh, rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(cached, old, rtol=0, atol=0)


def test_what_cannot_be_cached_is_refused():
    for changes, message in [(dict(random_start=True), "start at random"), (dict(transform=[dict]), "freeze")]:
        with pytest.raises(ConfigError, match=message):
            VideoFiles(**CLIPS | changes, cache=BOTH)
    with pytest.raises(ConfigError, match="Linear has no frozen encoder of text"):
        bound(torch.nn.Linear(1, 1))
    dataset = bound(DiffusersDenoiser("wan"))
    os.utime("videos/a.mp4", (1, 1))
    with pytest.raises(ConfigError, match="no latents for .*a.mp4.* changed"):
        dataset[0]


def test_a_damaged_file_is_a_bad_sample_as_without_a_cache():
    Path("videos/b.mp4").write_bytes(b"no video")
    assert run("run", BOTH, bad=1).metrics.counters.bad_samples[0].endswith("b.mp4 failed to load.")


def test_a_damaged_entry_is_made_again():
    model = DiffusersDenoiser("wan")
    expected = list(bound(model))
    for number, file in enumerate(Path(".cache/encodings").rglob("*.safetensors")):
        file.write_bytes(file.read_bytes()[: -5 if number % 2 else 0])
    dataset = bound(model)
    torch.testing.assert_close([sample["latents"] for sample in dataset], [sample["latents"] for sample in expected])
    for file in Path(".cache/encodings").rglob("text*/*/*"):
        file.write_bytes(file.read_bytes()[:-5] + b"wrong")
    with pytest.raises(ConfigError, match="Start the job again"):
        dataset[0]
    torch.testing.assert_close(bound(model)[0]["text_embeddings"], expected[0]["text_embeddings"])


def test_wan_s_first_frame_is_cached_with_the_latents(saved):
    model = DiffusersDenoiser(saved("wan-channels"))
    samples = bound(model)[1], VideoFiles(**CLIPS)[1]
    cached, fresh = (model.get_x0_and_condition(torch.utils.data.default_collate([one])) for one in samples)
    assert len(cached[1].given) == 2
    torch.testing.assert_close(cached, fresh, rtol=0, atol=0)


def on_ranks(name, cache):
    return weights(run(name, cache, batch_size=2))


@pytest.mark.slow
def test_ranks_share_the_work():
    assert_same(run_ranks(2, on_ranks, "cached", BOTH)[0], run_ranks(2, on_ranks, "fresh", [])[0])
    assert len(list(Path(".cache/encodings").rglob("*.safetensors"))) == 2 + 4 + 2


def test_the_starter_fine_tunes_a_pipeline_and_exports_it():
    assert main(["init", ".", "--task", "video"]) == 0
    options = "save_path=run videos=videos pretrained=wan frames=5 resolution=(16,16) max_iter=2 num_worker=0"
    assert main(["train", "--config-file", "config.py", "--options", *options.split()]) == 0
    assert main(["export", "run", "tuned", "--ema"]) == 0
    assert type(pipelines.load("wan", "tuned")).__name__ == "WanPipeline"
