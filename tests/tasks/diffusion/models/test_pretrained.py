"""`DiffusersDenoiser`: its loss, its precisions, and the way from one pipeline to the next."""

import json
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file

from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.models.diffusion import PIPELINE_FAMILIES, DiffusersDenoiser, PreconditionedDenoiser, heun_sample
from pimm.tasks.diffusion.models.draws import SampleDraws
from pimm.tasks.diffusion.models.families.loading import BUILT_IN_FAMILIES
from pimm.utils.errors import ConfigError
from tests.support import ROOT, assert_resumes_everywhere, assert_same, hooks, rows, run_ranks, train, weights
from tests.tasks.diffusion import pipelines
from tests.tasks.diffusion.denoising import denoising
from tests.tasks.diffusion.pipelines import FAMILIES, Captioned, batch_of, generate, unpacked

LORA = dict(r=2, lora_alpha=6)
WATCH = dict(type="ValLossComputation", every_n=2, guidance=[1], num_sampling_step=1, n_sigmas_for_x0_prediction=1)


def settings(family, folder, *more, **model):
    data = dict(train=dict(type=Captioned, family=family), val=dict(type=Captioned, family=family, size=1, seed=1))
    model = dict(type="DiffusersDenoiser", pretrained=folder, recipe=FAMILIES[family].recipe, **model)
    listed = hooks(dict(type="ModelEMA", decay=0.5), *more)
    return dict(model=model, data=data, hooks=listed, epoch=1, batch_size=2, optimizer=dict(type="AdamW", lr=0.05))


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_the_loss_is_that_of_diffusers_training_scripts(prediction_type):
    pipeline = pipelines.ddpm(prediction_type=prediction_type)
    pipeline.save_pretrained("pipeline")
    model, x0 = DiffusersDenoiser("pipeline"), torch.rand(16, 3, 8, 8) * 2 - 1
    torch.manual_seed(0)
    loss = model({"image": x0})["loss"]
    torch.manual_seed(0)
    draws, scheduler = SampleDraws(16), pipeline.scheduler
    times, noise = (1000 * draws.uniform("noise level")).long(), draws.noise(x0)
    target = {"epsilon": noise, "v_prediction": scheduler.get_velocity(x0, noise, times), "sample": x0}[prediction_type]
    output = pipeline.unet(scheduler.add_noise(x0, noise, times), times).sample
    torch.testing.assert_close(loss, (output - target).square().mean())


@pytest.mark.parametrize("kind", [diffusers.DDPMScheduler, diffusers.EulerDiscreteScheduler])
@pytest.mark.parametrize("betas", ["linear", "scaled_linear", "squaredcos_cap_v2"])
def test_zero_terminal_snr_keeps_every_timestep(kind, betas):
    pipeline = pipelines.ddpm()
    pipeline.scheduler = kind(beta_schedule=betas, prediction_type="v_prediction", rescale_betas_zero_snr=True)
    schedule = BUILT_IN_FAMILIES["DDPMPipeline"].read_schedule(pipeline, None)
    scalings = schedule.scalings(schedule.sigmas)
    assert all(factor.isfinite().all() for factor in scalings)
    torch.testing.assert_close(scalings.c_noise, torch.arange(1000.0))


def with_adapter(family, pipeline, folder):
    if family == "ddpm":
        peft.PeftModel.from_pretrained(pipeline.unet, folder)
    elif family in ("cosmos", "cosmos-video"):
        pipeline.transformer.load_lora_adapter(folder, weight_name="pytorch_lora_weights.safetensors")
    else:
        pipeline.load_lora_weights(folder, **dict(load_into_transformer_2=True) if family.endswith("low") else {})
    return pipeline


def trained_step(family, pipeline):
    """One at a noise level that the tuned network serves."""
    step = generate(family, pipeline)[1][2 if family.endswith("low") else 1]
    return unpacked(family, step.x), step.sigma, unpacked(family, step.x0)


def changed_part(family, x0):
    return x0[:, :, 1:] if family in ("wan-replacement", "cosmos-2.5") else x0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "sd-v"])
def test_the_export_and_the_adapter_sample_as_the_run_does(family, dtype, saved):
    model = DiffusersDenoiser(saved(family), LORA, dtype, recipe=FAMILIES[family].recipe)
    torch.manual_seed(0)
    model(batch_of(family))["loss"].backward()
    assert {parameter.grad.dtype for parameter in model.parameters() if parameter.requires_grad} == {torch.float32}
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.5)
    tuned = DiffusersDenoiser(saved(family), LORA, dtype, recipe=FAMILIES[family].recipe).eval()
    tuned.load_state_dict(model.state_dict())
    for name in ("adapter", "merged"):
        Path(name).mkdir()
        model.export(Path(name), adapter=name == "adapter")
    loaded = [with_adapter(family, pipelines.load(family, saved(family)), "adapter"), pipelines.load(family, "merged")]
    if dtype == "bfloat16" and family != "ddpm":  # DDPM's pipeline cannot turn bfloat16 into an array.
        loaded.append(pipelines.load(family, "merged", dtype=torch.bfloat16))
    with torch.no_grad():
        _, condition = tuned.get_x0_and_condition(batch_of(family))
        for pipeline in loaded:
            x, sigma, expected = trained_step(family, pipeline)
            error = changed_part(family, tuned.denoise(x, sigma, condition) - expected).abs().mean()
            with tuned.network.disable_adapter():
                effect = changed_part(family, tuned.denoise(x, sigma, condition) - expected).abs().mean()
            assert error < (0.005 if dtype == "float32" else 0.25) * effect


@torch.no_grad()
def test_flux_in_bfloat16_embeds_the_timestep_that_its_pipeline_does(saved):
    model = DiffusersDenoiser(saved("flux"), LORA, "bfloat16").eval()
    pipeline = pipelines.load("flux", saved("flux"), dtype=torch.bfloat16)
    ours, theirs = [], []
    model.network.time_text_embed.register_forward_pre_hook(lambda _, inputs: ours.append(inputs[0].item()))
    pipeline.transformer.time_text_embed.register_forward_pre_hook(lambda _, inputs: theirs.append(inputs[0].item()))
    x, sigma, _ = trained_step("flux", pipeline)
    model.denoise(x, sigma, model.get_x0_and_condition(batch_of("flux"))[1])
    assert ours == [theirs[1]] == [760]


@pytest.mark.parametrize("family", ["ddpm", "flux", "wan-channels-low", "cosmos-2.5"])
def test_a_run_is_validated_drawn_and_exported(family, saved):
    trainer = train("run", **settings(family, saved(family), WATCH, lora=LORA))
    assert rows("run")[-1]["val_loss/ema"] > 0 and Path("run/samples/step_00000002_val_generated_ema.png").exists()
    assert rows("run")[-1].get("val_given_frames/ema") == (1 if FAMILIES[family].first_frame else None)
    assert all("lora_" in key or key == "pretrained_source" for key in read_weights("run"))
    assert not any(module.training for kind in trainer.module.encoders.modules.values() for module in kind)
    assert main(["export", "run", "adapter", "--ema", "--adapter"]) == 0
    x, sigma, expected = trained_step(family, with_adapter(family, pipelines.load(family, saved(family)), "adapter"))
    with trainer.evaluating(ema=True) as model:
        estimate = model.denoise(x, sigma, model.get_x0_and_condition(batch_of(family))[1])
    torch.testing.assert_close(changed_part(family, estimate), changed_part(family, expected), rtol=0, atol=1e-3)


def comfy_changes(tensors):
    """What ComfyUI adds to each weight, by the name that it looks for."""
    names = [key.removesuffix(".alpha") for key in tensors if key.endswith(".alpha")]
    assert len(tensors) == 3 * len(names)
    factors = {name: (tensors[f"{name}.lora_up.weight"], tensors[f"{name}.lora_down.weight"]) for name in names}
    return {name: tensors[f"{name}.alpha"] / len(down) * up @ down for name, (up, down) in factors.items()}


@pytest.mark.parametrize(
    ("family", "layer", "name"),
    [
        ("sdxl", "mid_block.attentions.0.transformer_blocks.0.attn1.to_out.0", "lora_unet_{underscored}"),
        ("sd3", "transformer_blocks.0.attn.to_q", "transformer.{layer}"),
        ("flux", "single_transformer_blocks.0.attn.to_v", "transformer.{layer}"),
        ("wan", "blocks.0.attn2.to_out.0", "diffusion_model.blocks.0.cross_attn.o"),
        ("cosmos-2.5", "transformer_blocks.1.attn1.to_k", "diffusion_model.blocks.1.self_attn.k_proj"),
        ("cosmos-2.5", "transformer_blocks.0.ff.net.0.proj", "diffusion_model.blocks.0.mlp.layer1"),
    ],
)
def test_the_file_for_comfy_ui_has_its_names_and_the_scale(family, layer, name, saved):
    model = DiffusersDenoiser(saved(family), LORA | dict(use_rslora=True, init_lora_weights=False))
    model.export(Path.cwd(), adapter=True)
    changes = comfy_changes(load_file("comfyui.safetensors"))
    expected = model.network.get_base_model().get_submodule(layer).get_delta_weight("default")
    torch.testing.assert_close(changes[name.format(layer=layer, underscored=layer.replace(".", "_"))], expected)
    assert len(changes) == sum("lora_A" in key for key in model.state_dict())


def test_diffusers_reads_wan_s_original_names_as_the_same_layers(saved):
    targets = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
    model = DiffusersDenoiser(saved("wan"), LORA | dict(init_lora_weights=False, target_modules=targets))
    model.export_adapter_file(Path("lora.safetensors"))
    pipeline = pipelines.load("wan", saved("wan"))
    pipeline.load_lora_weights(load_file("lora.safetensors"))
    inputs = torch.randn(1, 4, 1, 2, 2), torch.tensor([500.0]), torch.randn(1, 3, 8)
    torch.testing.assert_close(pipeline.transformer(*inputs).sample, model.network(*inputs).sample)


def test_an_adapter_that_would_not_load_is_refused(saved):
    with pytest.raises(ConfigError, match="modules_to_save.*Leave out --adapter"):
        DiffusersDenoiser(saved("wan"), LORA | dict(modules_to_save=["proj_out"])).export(Path.cwd(), adapter=True)
    with pytest.raises(ConfigError, match="ComfyUI reads .*magnitude"):
        DiffusersDenoiser(saved("wan"), LORA | dict(use_dora=True)).export_adapter_file(Path("lora.safetensors"))


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_a_quantized_base_trains_resumes_and_is_merged_in_full_precision(quantize):
    pytest.importorskip("bitsandbytes")
    folder = pipelines.save(lambda: pipelines.wan(head_dim=32), "wan")
    trainer = assert_resumes_everywhere(".", [1], **settings("wan", folder, lora=LORA, quantize=quantize))
    assert trainer.module.network.blocks[0].attn1.to_q.base_layer.weight.element_size() == 1
    for name, flags in (("merged", []), ("adapter", ["--adapter"])):
        assert main(["export", "straight", name, "--ema", *flags]) == 0
    x, sigma, merged = trained_step("wan", pipelines.load("wan", "merged"))
    torch.testing.assert_close(
        trained_step("wan", with_adapter("wan", pipelines.load("wan", folder), "adapter"))[2], merged
    )
    with trainer.evaluating(ema=True) as model:
        estimate = model.denoise(x, sigma, model.get_x0_and_condition(batch_of("wan"))[1])
    assert 0 < (estimate - merged).abs().mean() < 0.1 * merged.std()


def test_all_weights_train_and_resume_and_are_exported(saved, capsys):
    trainer = assert_resumes_everywhere(".", [1], **settings("sd", saved("sd"), gradient_checkpointing=True))
    assert main(["export", "straight", "tuned", "--ema"]) == 0
    with trainer.evaluating(ema=True) as model:
        assert_same(dict(pipelines.load("sd", "tuned").unet.state_dict()), dict(model.network.state_dict()))
    assert main(["export", "straight", "other", "--adapter"]) == 2
    assert "needs a model with lora" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["sd", "wan"])
def test_bfloat16_without_lora_trains_float32_weights(family, saved):
    losses = []
    for dtype in ("float32", "bfloat16"):
        model = DiffusersDenoiser(saved(family), dtype=dtype)
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.float16, enabled=dtype == "bfloat16"):
            losses.append(model(batch_of(family))["loss"])
    losses[1].backward()
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
    assert losses[0] != losses[1] and losses[1].item() == pytest.approx(losses[0].item(), rel=0.05)


def split_runs(folder, name, **split):
    """The weights of both denoisers, which draw noise levels, noise, dropped conditions and given frames."""
    changes = dict(optimizer=dict(type="SGD", lr=0.1), batch_size=4, epoch=2) | split
    small = denoising()
    small["model"] |= dict(condition_dropout=0.5, backbone=small["model"]["backbone"] | dict(dropout=0.0))
    pretrained = settings("cosmos-2.5", folder, lora=LORA, condition_dropout=0.5)
    return [dict(weights(train(f"{name}{number}", **run | changes))) for number, run in enumerate((small, pretrained))]


def on_two_ranks(folder):
    return [split_runs(folder, strategy, parallel=dict(strategy=strategy)) for strategy in ("ddp", "fsdp2")]


def test_accumulation_and_ranks_change_only_the_speed(saved):
    folder = saved("cosmos-2.5")
    whole = split_runs(folder, "whole")
    accumulated = split_runs(folder, "parts", batch_size=1, gradient_accumulation_steps=4)
    for other in (accumulated, *run_ranks(2, on_two_ranks, folder)[0]):
        torch.testing.assert_close(other, whole, rtol=1e-5, atol=1e-6)


@torch.no_grad()
def test_the_family_in_the_docs(monkeypatch, saved):
    monkeypatch.setattr(PIPELINE_FAMILIES, "_module_dict", {})
    exec((ROOT / "docs/diffusion-reference.md").read_text().split("```python")[1].partition("```")[0], {})
    model = DiffusersDenoiser(saved("sd3"), LORA).eval()
    assert type(model.family) not in BUILT_IN_FAMILIES.values()
    pipeline = pipelines.load("sd3", saved("sd3"))
    x, sigma, expected = trained_step("sd3", pipeline)
    x0, condition = model.get_x0_and_condition(batch_of("sd3"))
    torch.testing.assert_close(model.denoise(x, sigma, condition), expected, rtol=0, atol=1e-3)
    torch.testing.assert_close(model.decode(x0), pipeline.vae(batch_of("sd3")["image"] / 127.5 - 1).sample)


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
    with pytest.raises(ConfigError, match="continues a first frame.* at least 5 frames"):
        DiffusersDenoiser(saved("wan-channels"))(batch_of("cosmos"))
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
    assert len(model.source.revision) == 40
    unet, config = model.network, model.family.pipeline.scheduler.config
    scheduler = diffusers.DDIMScheduler.from_config(config, timestep_spacing="trailing")
    scheduler.set_timesteps(100)
    sample = noise = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    for time in scheduler.timesteps:
        sample = scheduler.step(unet(sample, time).sample, time, sample, use_clipped_model_output=True).prev_sample
    ours = heun_sample(model, noise, model.get_x0_and_condition({"image": noise})[1], num_steps=30)
    assert (ours - sample).abs().mean() < 0.1 * sample.std()
