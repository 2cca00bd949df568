"""Tiny random pipelines of diffusers, with the real classes of each family. Nothing is downloaded."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.tasks.diffusion.denoising import Pictures

PROMPT = "the cat sat"
_WORDS = ["<pad>", "<s>", "</s>", "<unk>", "the", "cat", "sat", "a", "dog", "blur"]
_CHAT = "{% for turn in messages %}<s> {{ turn.content[0].text }} </s> {% endfor %}"
_NARROW = dict(block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2)
_ENCODER = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)


class AllowAll(torch.nn.Module):
    """In place of Cosmos's guardrail, whose models cannot be downloaded in a test. The pipelines hold noise."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


def _tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(_WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    special = dict(bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_max_length=16, chat_template=_CHAT, **special
    )


def _clip(kind=transformers.CLIPTextModel):
    return kind(
        transformers.CLIPTextConfig(vocab_size=10, bos_token_id=1, eos_token_id=2, projection_dim=8, **_ENCODER)
    )


def _t5(kind="T5", width=8):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=10, d_model=width, d_kv=4, d_ff=8, num_layers=1, num_heads=1
    )
    return getattr(transformers, f"{kind}EncoderModel")(config)


def _image_vae(**scaling):
    return diffusers.AutoencoderKL(3, 3, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, **_NARROW, **scaling)


def _video_vae():
    statistics = dict(latents_mean=[0.1, -0.2, 0.3, 0.0], latents_std=[0.5, 2.0, 1.5, 0.8])
    return diffusers.AutoencoderKLWan(base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)


def ddpm(**scheduler):
    blocks = dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"))
    return diffusers.DDPMPipeline(diffusers.UNet2DModel(8, **_NARROW, **blocks), diffusers.DDPMScheduler(**scheduler))


def _conditional_unet(**options):
    blocks = dict(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D")
    )
    return diffusers.UNet2DConditionModel(4, attention_head_dim=2, **blocks, **_NARROW, **options)


def _ddim(prediction_type="epsilon"):
    options = dict(clip_sample=False, steps_offset=1, prediction_type=prediction_type)
    return diffusers.DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", **options)


def stable_diffusion(prediction_type="epsilon"):
    parts = _image_vae(), _clip(), _tokenizer(), _conditional_unet(cross_attention_dim=8), _ddim(prediction_type)
    return diffusers.StableDiffusionPipeline(*parts, None, None, None, False)


def sdxl():
    sizes = dict(addition_embed_type="text_time", addition_time_embed_dim=4, projection_class_embeddings_input_dim=32)
    encoders = _clip(), _clip(transformers.CLIPTextModelWithProjection)
    unet = _conditional_unet(cross_attention_dim=16, **sizes)
    return diffusers.StableDiffusionXLPipeline(_image_vae(), *encoders, _tokenizer(), _tokenizer(), unet, _ddim())


def stable_diffusion_3():
    transformer = diffusers.SD3Transformer2DModel(4, 2, 4, 2, 4, 2, 16, 8, 16, 4, 16)
    encoders = [*(_clip(transformers.CLIPTextModelWithProjection) for _ in range(2)), _t5(width=16)]
    text = [part for encoder in encoders for part in (encoder, _tokenizer())]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
    vae = _image_vae(scaling_factor=1.5, shift_factor=0.1)
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *text)


def flux(heads=2):
    transformer = diffusers.FluxTransformer2DModel(1, 16, None, 1, 1, 8, heads, 8, 8, True, (2, 2, 4))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    vae = _image_vae(scaling_factor=1.5, shift_factor=0.1)
    return diffusers.FluxPipeline(scheduler, vae, _clip(), _tokenizer(), _t5(), _tokenizer(), transformer)


def wan(kind=diffusers.WanPipeline, heads=2, head_dim=12, layers=1, by_channels=False, sees_image=False, **config):
    def transformer():
        width = heads * head_dim
        image = dict(image_dim=8, added_kv_proj_dim=width) if sees_image else {}
        sizes = dict(text_dim=8, freq_dim=16, ffn_dim=2 * width, num_layers=layers, **image)
        return diffusers.WanTransformer3DModel((1, 2, 2), heads, head_dim, 12 if by_channels else 4, 4, **sizes)

    if sees_image:
        vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **_ENCODER)
        config["image_encoder"] = transformers.CLIPVisionModel(vision)
        config["image_processor"] = transformers.CLIPImageProcessor(size=8, crop_size=8)
    if "boundary_ratio" in config:
        config["transformer_2"] = transformer()
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    text = dict(tokenizer=_tokenizer(), text_encoder=_t5("UMT5"))
    return kind(transformer=transformer(), scheduler=scheduler, vae=_video_vae(), **text, **config)


def cosmos(kind, heads=2, **options):
    transformer = diffusers.CosmosTransformer3DModel(
        in_channels=4 if kind is diffusers.Cosmos2TextToImagePipeline else 5,
        out_channels=4,
        num_attention_heads=heads,
        attention_head_dim=16,
        num_layers=2,
        text_embed_dim=8,
        adaln_lora_dim=4,
        max_size=(4, 32, 32),
        concat_padding_mask=diffusers.utils.is_torchvision_available(),
        **dict(extra_pos_embed_type=None) | options,
    )
    if kind is diffusers.Cosmos2_5_PredictBasePipeline:
        rope = dict(rope_type="default", mrope_section=[1, 1, 0], rope_theta=1e4)
        text = dict(vocab_size=10, num_key_value_heads=2, rope_parameters=rope, bos_token_id=1, eos_token_id=2)
        vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=8)
        config = transformers.Qwen2_5_VLConfig(text_config=_ENCODER | text, vision_config=vision)
        encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
        scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    else:
        encoder, scheduler = _t5(), diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    pipeline = kind(encoder, _tokenizer(), transformer, _video_vae(), scheduler, AllowAll())
    pipeline.register_modules(safety_checker=None)
    return pipeline


class Family(NamedTuple):
    """How to build a pipeline, the frames and the side of its samples, and how it is called."""

    build: Callable
    frames: int = 1
    side: int = 8
    #: Whether its scheduler works on "signal" levels, on "flow" times or on "sigma".
    schedule: str = "signal"
    #: The argument by which its call takes a first frame.
    first_frame: str | None = None
    recipe: dict | None = None


_I2V = diffusers.WanImageToVideoPipeline
_PROJECTED = dict(use_crossattn_projection=True, crossattn_proj_in_channels=16, encoder_hidden_states_channels=8)
FAMILIES = {
    "ddpm": Family(ddpm),
    "sd": Family(stable_diffusion),
    "sd-v": Family(lambda: stable_diffusion("v_prediction")),
    "sdxl": Family(sdxl),
    "sd3": Family(stable_diffusion_3, schedule="flow"),
    "flux": Family(flux, schedule="flow"),
    "wan": Family(wan, 5, 16, "flow"),
    "wan-high": Family(lambda: wan(boundary_ratio=0.8), 5, 16, "flow", recipe=dict(expert="high")),
    "wan-channels": Family(lambda: wan(_I2V, by_channels=True, sees_image=True), 5, 16, "flow", "image"),
    "wan-channels-low": Family(
        lambda: wan(_I2V, by_channels=True, boundary_ratio=0.9), 5, 16, "flow", "image", dict(expert="low")
    ),
    "wan-replacement": Family(lambda: wan(_I2V, expand_timesteps=True), 5, 16, "flow", "image"),
    "cosmos": Family(lambda: cosmos(diffusers.Cosmos2TextToImagePipeline), 1, 16, "sigma"),
    "cosmos-video": Family(lambda: cosmos(diffusers.Cosmos2VideoToWorldPipeline), 9, 16, "sigma", "image"),
    "cosmos-2.5": Family(lambda: cosmos(diffusers.Cosmos2_5_PredictBasePipeline, **_PROJECTED), 9, 16, "flow", "video"),
}


def save(family, folder):
    """Write the pipeline, which may also be given as a function that builds it, and return its folder."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipeline = family() if callable(family) else FAMILIES[family].build()
    if isinstance(getattr(pipeline, "vae", None), diffusers.AutoencoderKLWan):
        pipeline.vae.quant_conv.bias.data[4:] = -60  # Predict2 samples its first frame's latents. Narrow them.
    pipeline.save_pretrained(folder)
    return str(folder)


def load(family, folder, **options):
    """As a user of diffusers would."""
    if family.startswith("cosmos"):
        options["safety_checker"] = AllowAll()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class Captioned(Pictures):
    """Random pictures of a family's size, twice as wide as high, with captions."""

    def __init__(self, family, size=4, seed=0):
        _, frames, side, *_ = FAMILIES[family]
        width = side if family == "ddpm" else 2 * side
        super().__init__(size, (3, frames, side, width) if frames > 1 else (3, side, width), seed)

    def __getitem__(self, index):
        return super().__getitem__(index) | {"prompt": [PROMPT, "a dog"][index % 2]}


def batch_of(family):
    return torch.utils.data.default_collate([Captioned(family)[0]])


class Step(NamedTuple):
    """One step of a pipeline: x = x0 + σ·ε, σ, and the x0 that its scheduler makes of the network's output."""

    x: torch.Tensor
    sigma: torch.Tensor
    x0: torch.Tensor


def generate(family, pipeline, output_type="pt", **options):
    """Three steps of the pipeline itself, on the first sample's prompt and frame. Gives its output and each `Step`."""
    spec, scheduler, steps = FAMILIES[family], pipeline.scheduler, []
    take_step = scheduler.step

    @functools.wraps(take_step)
    def record(output, timestep, sample, **more):
        steps.append(_implied(family, scheduler, len(steps), timestep, output, sample, take_step))
        return take_step(output, timestep, sample, **more)

    options |= dict(num_inference_steps=3, generator=torch.Generator().manual_seed(0), output_type=output_type)
    shape = Captioned(family).shape
    if family != "ddpm":
        options = dict(prompt=PROMPT, height=shape[-2], width=shape[-1], guidance_scale=1.0) | options
    if spec.frames > 1:
        options["num_frames"] = spec.frames
    if spec.first_frame:
        image = Image.fromarray(batch_of(family)["video"][0, :, 0].permute(1, 2, 0).numpy())
        options |= dict(image=image) if spec.first_frame == "image" else dict(video=[image])
    if family == "cosmos-video":
        options.setdefault("fps", 24)
    if family == "cosmos-2.5":
        options.setdefault("num_latent_conditional_frames", 1)
    scheduler.step = record
    result = pipeline(**options, return_dict=False)[0]
    del scheduler.step
    return torch.as_tensor(result), steps


def _implied(family, scheduler, number, timestep, output, sample, take_step):
    schedule, output, sample = FAMILIES[family].schedule, output.float(), sample.float()
    if schedule == "sigma":
        return Step(sample, scheduler.sigmas[number][None], sample - scheduler.sigmas[number] * output)
    if schedule == "flow":
        time = scheduler.sigmas[number] if family == "cosmos-2.5" else timestep / 1000  # What the network was told.
        time = time.double().clamp(max=1 - 1e-7)
        return Step((sample / (1 - time)).float(), (time / (1 - time)).float()[None], sample - time.float() * output)
    signal = scheduler.alphas_cumprod[timestep]
    x0 = take_step(output, timestep, sample).pred_original_sample
    return Step(sample / signal.sqrt(), ((1 - signal) / signal).sqrt()[None], x0)


def record_inputs(pipeline):
    """A list that gets, for each call of one of the pipeline's networks, its name and its arguments by name."""
    calls = []

    def record(name, network, args, kwargs):
        arguments = inspect.signature(network.forward).bind(*args, **kwargs).arguments
        arguments |= arguments.pop("added_cond_kwargs", None) or {}
        calls.append((name, {key: value for key, value in arguments.items() if torch.is_tensor(value) or key == "fps"}))

    for name in ("unet", "transformer", "transformer_2"):
        if (network := pipeline.components.get(name)) is not None:
            network.register_forward_pre_hook(functools.partial(record, name), with_kwargs=True)
    return calls


def unpacked(family, latents):
    """Flux's pipeline holds its latents as tokens."""
    return diffusers.FluxPipeline._unpack_latents(latents, 8, 16, 2) if family == "flux" else latents
