"""`DiffusersDenoiser` against the pipelines' own code, and from pipeline to pipeline."""

import json
from pathlib import Path

import diffusers
import peft
import pytest
import torch

from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.models.diffusion import PIPELINE_FAMILIES, DiffusersDenoiser, PreconditionedDenoiser, heun_sample
from pimm.tasks.diffusion.models.schedules import schedule_of
from pimm.utils.errors import ConfigError
from tests.support import ROOT, assert_resumes_everywhere, assert_same, hooks, rows, run_ranks, train, weights
from tests.tasks.diffusion import pipelines
from tests.tasks.diffusion.denoising import Pictures
from tests.tasks.diffusion.pipelines import FAMILIES

PROMPT, LORA = "the cat sat", dict(r=2, lora_alpha=6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    return lambda family: str(root / family) if (root / family).exists() else pipelines.save(family, root / family)


class Captioned(Pictures):
    def __init__(self, family, size=4):
        frames, side = FAMILIES[family]
        super().__init__(size, (3, frames, side, side) if frames > 1 else (3, side, side))

    def __getitem__(self, index):
        return super().__getitem__(index) | {"prompt": [PROMPT, "a dog"][index % 2]}


def batch_of(family):
    return torch.utils.data.default_collate([Captioned(family)[0]])


def settings(family, folder, *more, **model):
    data = dict(train=dict(type=Captioned, family=family), val=dict(type=Captioned, family=family, size=2))
    own = hooks(dict(type="ModelEMA", decay=0.5), *more)
    model = dict(type="DiffusersDenoiser", pretrained=folder, **model)
    return dict(model=model, data=data, hooks=own, epoch=1, batch_size=2, optimizer=dict(type="AdamW", lr=0.05))


def generate(family, pipeline, output_type="pt", guidance=1.0):
    """Three steps of the pipeline itself. Gives its output, and (timestep, model output, sample) of each."""
    frames, side = FAMILIES[family]
    steps, step = [], pipeline.scheduler.step

    def record(output, timestep, sample, **options):
        if family == "wan":  # UniPC rounds the network's timesteps down. Give it the levels that those stand for.
            pipeline.scheduler.sigmas[:-1] = pipeline.scheduler.timesteps / 1000
        steps.append((timestep, output, sample))
        return step(output, timestep, sample, **options)

    pipeline.scheduler.step = record
    options = dict(num_inference_steps=3, generator=torch.Generator().manual_seed(0), output_type=output_type)
    if family != "ddpm":
        options |= dict(prompt=PROMPT, negative_prompt="blur", height=side, width=side, guidance_scale=guidance)
    if frames > 1:
        options |= dict(num_frames=frames)
    if family == "cosmos-video":
        options |= dict(image=batch_of(family)["video"][:, :, 0] / 255)
        pipeline.vae.quant_conv.bias.data[4:] = -60  # The pipeline samples the first frame's latents. Narrow them.
    result = pipeline(**options, return_dict=False)[0]
    del pipeline.scheduler.step
    return torch.as_tensor(result), steps


def implied(family, scheduler, number, timestep, output, sample):
    """x = x0 + σ·ε, σ, and the x0 that the scheduler makes of the network's output."""
    if family.startswith("cosmos"):
        return sample, scheduler.sigmas[number], sample - scheduler.sigmas[number] * output
    if family == "wan":
        scheduler._step_index, time = number, scheduler.sigmas[number]
        return sample / (1 - time), time / (1 - time), scheduler.convert_model_output(output, sample=sample)
    signal = scheduler.alphas_cumprod[timestep]
    x0 = scheduler.step(output, timestep, sample).pred_original_sample
    return sample / signal.sqrt(), ((1 - signal) / signal).sqrt(), x0


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_predictions_are_those_of_the_pipeline_with_its_guidance(family, saved):
    pipeline = pipelines.load(family, saved(family))
    model = DiffusersDenoiser(saved(family), negative_prompt="" if family == "ddpm" else "blur").eval()
    _, condition = model.get_x0_and_condition(batch_of(family))
    _, steps = generate(family, pipeline, guidance=2.0)
    for number, step in enumerate(steps):
        x, sigma, expected = implied(family, pipeline.scheduler, number, *step)
        own, dropped = (model.denoise(x, sigma[None], one) for one in (condition, model.drop_condition(condition)))
        guidance = 2 if family.startswith("cosmos") else 1  # The others' guidance_scale counts from 1.
        torch.testing.assert_close(own + guidance * (own - dropped), expected, rtol=0, atol=1e-3)
        assert family == "ddpm" or not torch.equal(own, dropped)


@torch.no_grad()
def test_wan_under_flow_matching_s_euler_scheduler_and_its_shift(saved):
    pipeline, model = pipelines.load("wan", saved("wan")), DiffusersDenoiser(saved("wan")).eval()
    x0, condition = model.get_x0_and_condition(batch_of("wan"))
    scheduler, noise = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), torch.randn(x0.shape)
    scheduler.set_timesteps(sigmas=[0.5])  # Shifted to 0.75, where σ is 3. Its one step ends at x0.
    noisy, text = (
        scheduler.scale_noise(x0, scheduler.timesteps, noise),
        pipeline.encode_prompt(PROMPT, None, False, 1, None, None, 512)[0],
    )
    expected = scheduler.step(
        pipeline.transformer(noisy, scheduler.timesteps, text).sample, scheduler.timesteps[0], noisy
    )
    torch.testing.assert_close(model.denoise(x0 + 3 * noise, torch.tensor([3.0]), condition), expected.prev_sample)
    for own in (pipeline.scheduler, scheduler):
        assert schedule_of(own).draw(20_000, "cpu").median().item() == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("family", ["sd", "wan", "cosmos-video"])
@torch.no_grad()
def test_latents_are_scaled_as_the_pipeline_scales_them(family, saved):
    pipeline, model = pipelines.load(family, saved(family)), DiffusersDenoiser(saved(family))
    latents, pixels = (generate(family, pipeline, kind)[0] for kind in ("latent", "pt"))
    own = (model.decode(latents) / 2 + 0.5).clamp(0, 1)
    torch.testing.assert_close(own, pixels.transpose(1, 2) if own.ndim == 5 else pixels, rtol=0, atol=1 / 250)
    batch = batch_of(family)
    clean = batch.get("video", batch.get("image")) / 127.5 - 1
    rebuilt = model.decode(model.get_x0_and_condition(batch)[0])
    torch.testing.assert_close(rebuilt, pipeline.vae(clean).sample, rtol=0, atol=1e-4)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_the_loss_is_that_of_diffusers_training_scripts(prediction_type):
    pipeline = pipelines.ddpm(prediction_type=prediction_type, rescale_betas_zero_snr=prediction_type == "v_prediction")
    pipeline.save_pretrained("pipeline")
    model, x0 = DiffusersDenoiser("pipeline"), torch.rand(16, 3, 8, 8) * 2 - 1
    torch.manual_seed(0)
    loss = model({"image": x0})["loss"]
    torch.manual_seed(0)
    times, noise, scheduler = torch.randint(1000, (16,)), torch.randn(x0.shape), pipeline.scheduler
    target = {"epsilon": noise, "v_prediction": scheduler.get_velocity(x0, noise, times), "sample": x0}[prediction_type]
    output = pipeline.unet(scheduler.add_noise(x0, noise, times), times).sample
    torch.testing.assert_close(loss, (output - target).square().mean())
    assert model({"image": x0})["loss"].isfinite() and model.sigma_max < 5000


def network_of(pipeline):
    return pipeline.unet if "unet" in pipeline.components else pipeline.transformer


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "sd-v"])
def test_from_pipeline_to_pipeline(family, saved):
    watch = dict(type="ValLossComputation", every_n=2, guidance=[1], num_sampling_step=1, n_sigmas_for_x0_prediction=1)
    trainer = train("run", **settings(family, saved(family), watch, lora=LORA))
    assert rows("run")[-1]["val_loss/ema"] > 0 and Path("run/samples/step_00000002_val_generated_ema.png").exists()
    assert all("lora_" in key or key == "pretrained_source" for key in read_weights("run"))
    assert all("lora_" in key for key in trainer.ema.state_dict()["ema_state_dict"])
    assert not any(module.training for own in trainer.module.encoders.modules.values() for module in own)

    assert main(["export", "run", "merged", "--ema"]) == main(["export", "run", "adapter", "--ema", "--adapter"]) == 0
    adapted = pipelines.load(family, saved(family))
    step = generate(family, adapted)[1][1]
    before = implied(family, adapted.scheduler, 1, *step)[2]
    if family == "ddpm":
        peft.PeftModel.from_pretrained(adapted.unet, "adapter")
    elif family.startswith("cosmos"):
        adapted.transformer.load_lora_adapter("adapter", weight_name="pytorch_lora_weights.safetensors")
    else:
        adapted.load_lora_weights("adapter")
    for pipeline in (adapted, pipelines.load(family, "merged")):
        step = generate(family, pipeline)[1][1]
        x, sigma, expected = implied(family, pipeline.scheduler, 1, *step)
        with trainer.evaluating(ema=True) as model:
            own = model.denoise(x, sigma[None], model.get_x0_and_condition(batch_of(family))[1])
        torch.testing.assert_close(own, expected, rtol=0, atol=1e-3)
        assert (expected - before).abs().max() > 1e-2


def test_all_weights_train_and_resume_and_are_exported(saved, capsys):
    trainer = assert_resumes_everywhere(".", [1], **settings("sd", saved("sd"), gradient_checkpointing=True))
    assert main(["export", "straight", "tuned"]) == 0
    assert_same(dict(pipelines.load("sd", "tuned").unet.state_dict()), dict(trainer.module.network.state_dict()))
    assert (
        main(["export", "straight", "other", "--adapter"]) == 2 and "needs a model with lora" in capsys.readouterr().err
    )


@pytest.mark.parametrize("family", ["sd", "wan", "cosmos-video"])
@pytest.mark.parametrize("lora", [None, LORA])
def test_bfloat16_trains_float32_weights(family, lora, saved):
    losses = []
    for dtype in ("float32", "bfloat16"):
        model = DiffusersDenoiser(saved(family), lora, dtype)
        torch.manual_seed(0)
        losses.append(model(batch_of(family))["loss"])
    losses[1].backward()
    assert {own.grad.dtype for own in model.parameters() if own.requires_grad} == {torch.float32}
    assert losses[0] != losses[1] and losses[1].item() == pytest.approx(losses[0].item(), rel=0.05)


def on_ranks(folder, strategy):
    watch = dict(type="ValLossComputation", every_n=2, guidance=[1], num_sampling_step=1, n_sigmas_for_x0_prediction=1)
    changes = dict(parallel=dict(strategy=strategy), optimizer=dict(type="SGD", lr=1.0))
    return weights(train(strategy, **settings("wan", folder, watch, lora=LORA) | changes))


@pytest.mark.slow
def test_ddp_and_fsdp2_agree(saved):
    assert_same(*(run_ranks(2, on_ranks, saved("wan"), strategy)[0] for strategy in ("ddp", "fsdp2")), 1e-6)


@torch.no_grad()
def test_the_family_in_the_docs(monkeypatch):
    monkeypatch.setattr(PIPELINE_FAMILIES, "_module_dict", dict(PIPELINE_FAMILIES.module_dict))
    exec((ROOT / "docs/diffusion-reference.md").read_text().split("```python")[1].partition("```")[0], {})
    pipeline = pipelines.stable_diffusion_3()
    pipeline.save_pretrained("sd3")
    model = DiffusersDenoiser("sd3", LORA).eval()
    timestep, velocity, sample = generate("sd", pipeline)[1][1]
    time, (x0, condition) = timestep / 1000, model.get_x0_and_condition(batch_of("sd"))
    own = model.denoise(sample / (1 - time), (time / (1 - time))[None], condition)
    torch.testing.assert_close(own, sample - time * velocity, rtol=0, atol=1e-3)
    torch.testing.assert_close(model.decode(x0), pipeline.vae(batch_of("sd")["image"] / 127.5 - 1).sample)


def test_mistakes_are_explained(saved):
    Path("other").mkdir()
    with pytest.raises(ConfigError, match="cannot load pretrained='other'.*model_index.json"):
        DiffusersDenoiser("other")
    Path("other/model_index.json").write_text(json.dumps({"_class_name": "CogVideoXPipeline"}))
    with pytest.raises(ConfigError, match=r"knows DDPM.*register_module\('CogVideoXPipeline'\)"):
        DiffusersDenoiser("other")
    with pytest.raises(ConfigError, match="shift=2 concerns flow"):
        DiffusersDenoiser(saved("ddpm"), shift=2)
    with pytest.raises(ConfigError, match="num_video_frames=1"):
        DiffusersDenoiser(saved("ddpm"))({"video": torch.zeros(1, 3, 2, 8, 8)})
    model = DiffusersDenoiser(saved("wan"))
    for name, part in (("tokenizer", "vae"), ("text_encoder", "text_encoder")):
        with pytest.raises(ConfigError, match=f"{name}: .*Use DiffusersDenoiser"):
            PreconditionedDenoiser(torch.nn.Identity(), **{name: getattr(model.family.pipeline, part)})
    for shape, message in [((6, 16, 16), "5 or 9 frames"), ((5, 16, 24), "multiples of 16"), ((1, 16, 16), "'prompt'")]:
        with pytest.raises(ConfigError, match=message):
            model({"video": torch.zeros(1, 3, *shape)})


@pytest.mark.slow
@torch.no_grad()
def test_the_real_cifar_model_samples_what_ddim_does():
    try:
        model = DiffusersDenoiser("google/ddpm-cifar10-32").eval()
    except ConfigError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    unet, config = model.network, model.family.pipeline.scheduler.config
    scheduler = diffusers.DDIMScheduler.from_config(config, timestep_spacing="trailing")
    scheduler.set_timesteps(100)
    sample = noise = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for time in scheduler.timesteps:
        sample = scheduler.step(unet(sample, time).sample, time, sample, use_clipped_model_output=True).prev_sample
    own = heun_sample(model, noise, model.get_x0_and_condition({"image": noise})[1], num_steps=30)
    assert (own - sample).abs().mean() < 0.1 * sample.std()
