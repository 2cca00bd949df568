"""Each family against its pipeline's own loop, and the recipes against their sources' figures."""

import math

import diffusers
import pytest
import torch

from pimm.tasks.diffusion.models.draws import SampleDraws
from pimm.tasks.diffusion.models.pretrained import DiffusersDenoiser
from pimm.tasks.diffusion.models.schedules import schedule_of
from pimm.utils.errors import ConfigError
from tests.tasks.diffusion import pipelines
from tests.tasks.diffusion.pipelines import FAMILIES, batch_of, generate, record_inputs, unpacked

MANY = 4000


def denoiser(family, saved, **options):
    return DiffusersDenoiser(saved(family), **dict(recipe=FAMILIES[family].recipe) | options).eval()


def unreplaced(family, x0):
    """Without a first frame that the pipeline only puts right after its last step."""
    return x0[:, :, 1:] if family in ("wan-replacement", "cosmos-2.5") else x0


def assert_same_inputs(ours, theirs):
    assert ours[0] == theirs[0] and ours[1].keys() == theirs[1].keys()
    for name, value in ours[1].items():
        if name == "padding_mask":  # The network resizes it.
            assert not value.any() and not theirs[1][name].any()
        else:
            pair = torch.broadcast_tensors(*(torch.as_tensor(one).float() for one in (value, theirs[1][name])))
            torch.testing.assert_close(*pair, rtol=1e-5, atol=2e-5, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_network_gets_the_pipeline_s_inputs_and_latents_are_scaled_alike(family, saved):
    pipeline, model = pipelines.load(family, saved(family)), denoiser(family, saved)
    theirs, ours = record_inputs(pipeline), record_inputs(model.family.pipeline)
    batch = batch_of(family)
    x0, condition = model.get_x0_and_condition(batch)
    latents, steps = generate(family, pipeline, "latent")
    for step, call in zip(steps, theirs, strict=True):
        model.denoise(unpacked(family, step.x), step.sigma, condition)
        assert_same_inputs(ours[-1], call)
    assert len({name for name, _ in ours}) == 1 + (model.family.other_network is not None)
    if family == "ddpm":
        return
    latents = unpacked(family, latents).view_as(x0)
    pixels, decoded = generate(family, pipeline)[0], (model.decode(latents) / 2 + 0.5).clamp(0, 1)
    if family != "cosmos":
        pixels = pixels.transpose(1, 2) if pixels.ndim == 5 else pixels
    torch.testing.assert_close(decoded.view_as(pixels), pixels, rtol=0, atol=1 / 250)
    clean = (batch.get("video", batch.get("image")) / 127.5 - 1).view_as(decoded)
    torch.testing.assert_close(model.decode(x0), pipeline.vae(clean).sample, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "flux"])
@torch.no_grad()
def test_predictions_are_those_of_the_pipeline_with_its_guidance(family, saved):
    guided = {} if family == "ddpm" else dict(negative_prompt="blur")
    model = denoiser(family, saved, **guided)
    _, condition = model.get_x0_and_condition(batch_of(family))
    _, steps = generate(family, pipelines.load(family, saved(family)), **guided and dict(guided, guidance_scale=2.0))
    for x, sigma, expected in steps:
        kept, dropped = (model.denoise(x, sigma, one) for one in (condition, model.drop_condition(condition)))
        guidance = 2 if family.startswith("cosmos") else 1  # The others' guidance_scale counts from 1.
        estimate = kept + guidance * (kept - dropped)
        torch.testing.assert_close(unreplaced(family, estimate), unreplaced(family, expected), rtol=0, atol=1e-3)
        assert family == "ddpm" or not torch.equal(kept, dropped)


@torch.no_grad()
def test_flux_takes_its_guidance_as_an_input_and_shifts_by_size(saved):
    pipeline, model = pipelines.load("flux", saved("flux")), denoiser("flux", saved)
    _, condition = model.get_x0_and_condition(batch_of("flux"))
    step = generate("flux", pipeline, guidance_scale=3.5)[1][1]
    x, expected = (unpacked("flux", one) for one in (step.x, step.x0))
    torch.testing.assert_close(model.denoise(x, step.sigma, model.embed_guidance(condition, 2.5)), expected)
    # The pipeline's second of three steps is at t = 2/3 before the shift, where σ is 2.
    assert model.family.draw_sigma(SampleDraws(MANY), x.shape).median() == pytest.approx(
        step.sigma.item() / 2, rel=0.08
    )
    large = model.family.draw_sigma(SampleDraws(MANY), torch.Size([1, 4, 128, 128]))
    assert large.median() == pytest.approx(math.exp(1.15), rel=0.08)


@torch.no_grad()
def test_sdxl_without_a_negative_prompt_steers_away_from_zeros(saved):
    model = denoiser("sdxl", saved)
    _, condition = model.get_x0_and_condition(batch_of("sdxl"))
    x, sigma, expected = generate("sdxl", pipelines.load("sdxl", saved("sdxl")), guidance_scale=2.0)[1][1]
    kept, dropped = (model.denoise(x, sigma, one) for one in (condition, model.drop_condition(condition)))
    torch.testing.assert_close(2 * kept - dropped, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("given", "time"), [(0, 1e-4), (2, 1e-4), (2, -1)])
@torch.no_grad()
def test_predict_2_5_with_other_given_frames_and_their_time(given, time, saved):
    pipeline = pipelines.load("cosmos-2.5", saved("cosmos-2.5"))
    model = denoiser("cosmos-2.5", saved, recipe=dict(conditional_frame_timestep=time))
    theirs, ours = record_inputs(pipeline), record_inputs(model.family.pipeline)
    batch, noise = batch_of("cosmos-2.5"), torch.randn(1, 4, 3, 2, 4)
    video = batch["video"][:, :, :5] / 127.5 - 1 if given else None
    sizes = dict(height=16, width=32, num_frames=9, num_inference_steps=2, guidance_scale=1.0, output_type="latent")
    pipeline(video=video, prompt=pipelines.PROMPT, latents=noise, **sizes, **model.family.pipeline_arguments())
    t = pipeline.scheduler.sigmas[:1].double()
    _, condition = model.get_x0_and_condition(batch | {"num_conditional_frames": given})
    model.denoise((noise / (1 - t)).float(), (t / (1 - t)).float(), condition)
    assert_same_inputs(ours[0], theirs[0])


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux", "wan-channels", "cosmos-2.5"])
def test_attention_can_take_a_fused_kernel(family, saved, monkeypatch):
    """CUDA builds the whole matrix unless inputs have four dimensions and a dense last one. Masks rule out flash."""
    model, calls = denoiser(family, saved, dtype="bfloat16"), []
    batch = batch_of(family) | {"text_embeddings": model.encoders.text(["a dog"])}
    attend = torch.nn.functional.scaled_dot_product_attention

    def checked(query, key, value, attn_mask=None, **options):
        calls.append(attn_mask is None and all(one.ndim == 4 and one.stride(-1) == 1 for one in (query, key, value)))
        return attend(query, key, value, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", checked)
    model(batch)
    assert calls and all(calls)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def share(flags):
    return flags.double().mean().item()


def test_predict_2_draws_cosmos_s_noise(saved):
    family = denoiser("cosmos-video", saved).family
    video, image = (family.draw_sigma(SampleDraws(MANY), torch.Size([1, 4, frames, 2, 2])) for frames in (3, 1))
    assert video.median() == pytest.approx(5.2, rel=0.08) and image.median() == pytest.approx(1, rel=0.08)
    assert (share(video > 10), share(video > 80)) == pytest.approx((0.28, 0.052), abs=0.02)


def test_predict_2_5_draws_cosmos_s_noise(saved):
    plain = denoiser("cosmos-2.5", saved).family.draw_sigma(SampleDraws(MANY), None)
    high = denoiser("cosmos-2.5", saved, recipe=dict(high_sigma_ratio=0.05)).family.draw_sigma(SampleDraws(MANY), None)
    assert plain.median() == pytest.approx(5, rel=0.08) and len(plain.unique()) < 1000
    assert share(high >= 49) - share(plain >= 49) == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize(
    ("family", "chances", "dropped"),
    [("cosmos-video", [0, 0.5, 0.5], 0.2), ("cosmos-2.5", [0.5, 0.25, 0.25], 0.2), ("wan-replacement", [0, 1, 0], 0)],
)
@torch.no_grad()
def test_training_draws_given_frames_and_dropped_text_and_given_frames_add_no_loss(family, chances, dropped, saved):
    model, x0 = denoiser(family, saved).train(), torch.randn(1000, 4, 3, 2, 2)
    seen = {}

    def predict(network, x, timestep, condition):
        seen.update(condition, is_clean=(x == x0).all(dim=1)[..., 0, 0])
        time = timestep.view(len(x), 1, -1, 1, 1) / model.family.schedule.time_scale
        return torch.where((x == x0), 9.0, (x - x0) / time) + 1  # The true velocity plus 1, and nonsense where given.

    model.family.predict = predict
    text = {"encoder_hidden_states": torch.ones(1000, 512, 16 if family == "cosmos-2.5" else 8)}
    loss = model({"latents": x0, "text_embeddings": text})["loss"]
    counts = seen["is_clean"].sum(dim=1)
    assert [share(counts == count) for count in range(3)] == pytest.approx(chances, abs=0.05)
    assert share(~seen["encoder_hidden_states"].flatten(1).any(dim=1)) == pytest.approx(dropped, abs=0.04)
    scale = 10 if family == "cosmos-video" else 1
    assert loss.item() == pytest.approx(scale * share(~seen["is_clean"]), rel=1e-3)


def test_an_image_has_no_given_frame(saved):
    model = denoiser("cosmos-video", saved).train()
    calls = record_inputs(model.family.pipeline)
    assert model(batch_of("cosmos"))["loss"] > 0 and not calls[0][1]["condition_mask"].any()


@pytest.mark.parametrize("expert", ["high", "low"])
def test_an_expert_trains_and_is_validated_at_its_own_noise_levels(expert, saved):
    model = denoiser("wan-high", saved, recipe=dict(expert=expert))
    whole = 3 * torch.randn(10 * MANY).exp()
    expected = whole[whole >= 4] if expert == "high" else whole[whole < 4]
    sigmas = model.family.draw_sigma(SampleDraws(MANY), None)
    assert ((sigmas >= 4) == (expert == "high")).all() and sigmas.median() == pytest.approx(
        expected.median().item(), rel=0.05
    )
    assert model.trained_sigmas == pytest.approx((4, 240) if expert == "high" else (0.006, 4), rel=1e-3)
    assert len(list(model.parameters())) == len(list(model.family.pipeline.transformer.parameters()))


def test_a_flow_scheduler_s_shift_is_the_median_noise_level():
    unipc = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    for scheduler in (unipc, diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)):
        assert schedule_of(scheduler).draw(SampleDraws(MANY), None).median() == pytest.approx(3, rel=0.08)


@pytest.mark.parametrize(
    ("family", "recipe", "message"),
    [
        ("wan-high", {}, "Set model.recipe.expert"),
        ("wan", dict(expert="low"), "has one transformer"),
        ("wan", dict(given_frame_chances=[0, 1]), "for Wan 2.2 5B"),
        ("cosmos-2.5", dict(given_frame_chances=[0.5, 0.25]), "add up to 1"),
        ("cosmos-video", dict(state=16), "Did you mean 'state_t'"),
        ("sd", dict(expert="low"), "unknown argument 'expert'"),
    ],
)
def test_a_wrong_recipe_is_refused(family, recipe, message, saved):
    with pytest.raises(ConfigError, match=message):
        DiffusersDenoiser(saved(family), recipe=recipe)
