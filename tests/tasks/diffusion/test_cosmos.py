"""Code that was written for NVIDIA Cosmos or NeMo."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from pimm import HOOKS, HookBase
from pimm.datasets import replay
from pimm.datasets.multimodal import CaptioningSample
from pimm.datasets.replay.copies import Copier, PassKey
from pimm.datasets.replay.storage import bytes_of
from pimm.models import build_model
from pimm.utils.errors import ConfigError
from tests.support import hooks, rows, run_ranks, train
from tests.tasks.diffusion.denoising import denoising
from tests.tasks.language.language import byte_encoder, picture

SIZES = dict(output_height=2, output_width=2)
THREE = [
    partial(replay.duplicate_batches, n=3),
    partial(replay.duplicate_batches_random, n=3.0),
    partial(replay.generate_multiple_image_batches, nh=3, nw=1, **SIZES),
    partial(replay.generate_multiple_video_batches, nt=1, nh=1, nw=3, output_length=2, **SIZES),
]


def zeros():
    return {"images": torch.zeros(1, 1, 2, 2), "video": torch.zeros(1, 1, 2, 2, 2), "label": torch.zeros(1)}


@pytest.mark.parametrize("function", THREE, ids=lambda function: function.func.__name__)
def test_copies_can_be_changed_in_place(function):
    def augment(batch):
        copies = function(batch)
        for amount, copy in enumerate(copies, 1):
            for tensor in copy.values():
                tensor += amount
        return copies

    served = list(replay.CachedReplayDataLoader([zeros()], 4, augment))
    for key in zeros():
        assert sorted(batch[key].mean().item() for batch in served) == [1, 2, 3]
    assert bytes_of(Copier(function)(zeros(), PassKey(0, 0, 0), 0, 1)) == bytes_of(
        [zeros()]
    )  # Left alone, they cost nothing.


class CosmosModel(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = build_model(inner)
        self.sde = SimpleNamespace(sigma_min=self.inner.sigma_min, sigma_max=self.inner.sigma_max)

    def get_data_and_condition(self, batch):
        return batch["image"], *self.inner.get_x0_and_condition(batch)

    def denoise(self, x, sigma, condition):
        return SimpleNamespace(x0=self.inner.denoise(x, sigma, condition))

    def forward(self, batch):
        return self.inner(batch)


def test_a_cosmos_model_is_scored_and_drawn_as_ours_is(tmp_path):
    hook = dict(type="ValLossComputation", every_n=2, guidance=[0], num_sampling_step=2, n_sample_to_save=128)
    settings = denoising(hooks=hooks(hook | dict(save_s3=False, use_negative_prompt=False, prompt_type="t5_xxl")))
    settings["model"] |= dict(sigma_min=0.01, sigma_max=100.0)
    train("ours", **settings)
    train("theirs", **settings | dict(model=dict(type=CosmosModel, inner=settings["model"])))
    assert rows("ours") == rows("theirs") and "val_mse_reg/Sigma100.00000" in rows("theirs")[-1]
    grid = "samples/step_00000002_val_generated_reg.png"
    assert (tmp_path / "ours" / grid).read_bytes() == (tmp_path / "theirs" / grid).read_bytes()


def draw(count):
    hook = dict(type="EveryNDrawSample", every_n=2, n_viz_sample=2, guidance=[], n_sample_to_save=count)
    train(f"run{count}", **denoising(hooks=hooks(hook)))


@pytest.mark.parametrize(("count", "ends"), [(0, []), (64, ["reg", "reg_rank1"])])
def test_n_sample_to_save_counts_the_ranks_that_write_grids(tmp_path, count, ends):
    run_ranks(2, draw, count)
    files = sorted(tmp_path.glob(f"run{count}/samples/*"))
    assert [file.name for file in files] == [f"step_00000002_x0_pred_{end}.png" for end in ends]
    assert len({file.read_bytes() for file in files}) == len(ends)


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [({"save_s3": True}, "save_path="), ({"use_negative_prompt": True}, "model.negative_prompt")]
    + [({"prompt_type": "umt5_xxl"}, "text_encoder")],
)
def test_other_settings_say_what_replaces_them(setting, remedy):
    with pytest.raises(ConfigError, match=remedy):
        HOOKS.build(dict(type="ValLossComputation", every_n=1, **setting))


def test_nemo_s_names():
    encoder = byte_encoder(image_tag_type="nvlm")
    sample = CaptioningSample(__key__="a", image=picture(), caption="cat")
    batch = encoder.batch([encoder.encode_sample(sample)])
    tokens = encoder.encode_batch(batch_data=batch)["tokens"]
    assert encoder.image_tag_type == "nvlm" and torch.equal(tokens, encoder.encode_batch(batch=batch)["tokens"])
    assert "<Image></Image>" in encoder.tokenizer.decode([token for token in tokens[0].tolist() if token >= 0])


class ReadsDataTime(HookBase):
    def before_step(self):
        self.trainer.log({"gap": self.trainer.storage.history("data_time").val - self.trainer.data_time})


def test_data_time_is_stored_before_the_step():
    train("run", hooks=hooks(dict(type=ReadsDataTime)))
    assert [row["gap"] for row in rows("run")] == [0] * 6
