import pytest
import torch
from torch import nn

from pimm.models import build_model
from pimm.models.diffusion import PreconditionedDenoiser, heun_sample
from pimm.tasks.diffusion.models.draws import SampleDraws
from pimm.tasks.diffusion.models.protocol import validation_sigmas
from pimm.utils.errors import ConfigError

TEXT = dict(text="t5_text_embeddings", text_mask="t5_text_mask")


class Spy(nn.Module):
    def forward(self, x, c_noise, **condition):
        self.seen = (x, c_noise, condition)
        return x.sin() + c_noise.reshape(-1, *[1] * (x.ndim - 1))


class ShiftedGaussian:
    """The ideal denoiser of Normal(condition, 0.5²). Without a condition the mean is 0."""

    def denoise(self, x, sigma, condition):
        return condition + (x - condition) * 0.25 / (0.25 + sigma[:, None] ** 2)

    def drop_condition(self, condition):
        return 0.0


def table(scaling, sigma):
    if scaling == "edm":
        total = sigma**2 + 0.25
        return 0.25 / total, sigma * 0.5 / total**0.5, total**-0.5, sigma.log() / 4, total / (sigma * 0.5) ** 2
    time = sigma / (1 + sigma)
    return 1 - time, -time, 1 - time, time, (1 + sigma) ** 2 / sigma**2


@pytest.mark.parametrize("scaling", ["edm", "rectified_flow"])
def test_the_loss_follows_the_papers_formulas(scaling):
    image = torch.arange(96, dtype=torch.uint8).reshape(6, 1, 4, 4) * 2
    torch.manual_seed(0)
    loss = PreconditionedDenoiser(Spy(), scaling)(dict(image=image))["loss"]
    torch.manual_seed(0)
    draws = SampleDraws(6)
    sigma = (draws.normal("noise level") * 1.2 - 1.2).exp().float().reshape(6, 1, 1, 1)
    x0 = image / 127.5 - 1
    x = x0 + sigma * draws.noise(x0)
    c_skip, c_out, c_in, c_noise, weight = table(scaling, sigma)
    torch.testing.assert_close(loss, (weight * (c_skip * x + c_out * ((c_in * x).sin() + c_noise) - x0) ** 2).mean())


def test_validation_levels():
    assert validation_sigmas(object(), 4) == pytest.approx([0.02828, 0.4, 5.65685, 80], abs=1e-5)


def test_heun_solves_the_gaussian_case_to_second_order():
    noise = torch.linspace(-2, 2, 9, dtype=torch.float64)[:, None]
    at_sigma_min = 3 + (80 * noise - 3) * ((0.25 + 0.002**2) / (0.25 + 80**2)) ** 0.5
    exact = ShiftedGaussian().denoise(at_sigma_min, torch.full((9,), 0.002), 3.0)
    coarse, fine = ((heun_sample(ShiftedGaussian(), noise, 3.0, 0, steps) - exact).abs().max() for steps in (35, 70))
    assert coarse < 0.02 and 3.5 < coarse / fine < 4.5


def test_guidance_moves_away_from_the_unconditional_model():
    noise = torch.linspace(-2, 2, 9, dtype=torch.float64)[:, None]
    guided = heun_sample(ShiftedGaussian(), noise, 1.0, guidance=3)
    torch.testing.assert_close(guided, heun_sample(ShiftedGaussian(), noise, 4.0))


def test_conditions_are_dropped_per_sample_and_only_in_training():
    torch.manual_seed(0)
    encoder = dict(type="HashedWordEncoder", dim=4)
    condition = TEXT | dict(label="category")
    model = PreconditionedDenoiser(Spy(), condition=condition, num_classes=7, text_encoder=encoder)
    batch = dict(image=torch.zeros(2000, 1, 1, 1), category=torch.ones(2000, dtype=torch.long), prompt=["a b"] * 2000)
    model(batch)
    seen = model.backbone.seen[2]
    dropped = seen["label"] == 7
    assert dropped.float().mean() == pytest.approx(0.1, abs=0.02)
    assert torch.equal(seen["text"].flatten(1).any(dim=1), ~dropped) and torch.equal(seen["text_mask"][:, 1], ~dropped)
    model.eval()(batch)
    assert (model.backbone.seen[2]["label"] == 1).all()


def test_prompts_captions_and_stored_embeddings_give_one_result():
    model = build_model(
        dict(
            type="PreconditionedDenoiser",
            backbone=dict(type="SmallDiffusionUNet", in_channels=3, channels=(8, 16), text_dim=4, temporal=True),
            text_encoder=dict(type="HashedWordEncoder", dim=4),
            condition=TEXT,
        )
    )
    video, captions = torch.randn(2, 3, 3, 7, 5), ["A cat.", "two dogs at play"]
    embeddings, mask = model.text_encoder(captions)

    def estimate(**batch):
        x0, condition = model.get_x0_and_condition(batch)
        return model.denoise(x0, torch.ones(len(x0)), condition)

    expected = estimate(video=video, ai_caption=captions)
    assert torch.equal(estimate(video=video, prompt=captions), expected)
    assert torch.equal(estimate(video=video, t5_text_embeddings=embeddings, t5_text_mask=mask), expected)
    torch.testing.assert_close(estimate(video=video[:1], prompt=["a cat"]), expected[:1])
    assert not torch.allclose(estimate(video=video[:1], prompt=["a dog"]), expected[:1])
    with pytest.raises(ConfigError, match="no 'ai_caption'"):
        estimate(video=video)


def test_a_tokenizer_is_frozen_and_works_in_latents():
    class Tokenizer(nn.Sequential):
        def encode(self, video):
            return self(video[:, :, ::2])

        def decode(self, latent):
            return latent.repeat_interleave(2, dim=2)

    model = PreconditionedDenoiser(Spy(), tokenizer=Tokenizer(nn.Conv3d(3, 3, 1), nn.Dropout())).train()
    x0, _ = model.get_x0_and_condition(dict(video=torch.ones(1, 3, 4, 2, 2)))
    assert x0.shape[2] == 2 and x0.all() and not x0.requires_grad and model.decode(x0).shape[2] == 4


def test_captions_are_no_condition_without_an_encoder():
    model = PreconditionedDenoiser(Spy(), condition=dict(text="prompt"))
    with pytest.raises(ConfigError, match="'prompt' is a list.*text_encoder"):
        model(dict(image=torch.ones(1, 3, 2, 2), prompt=["a cat"]))
