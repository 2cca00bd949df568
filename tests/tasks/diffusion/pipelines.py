"""Tiny random pipelines of diffusers, with the real classes of each family. Nothing is downloaded."""

import diffusers
import torch
import transformers

from tests.tasks.language.language import hf_tokenizer

#: Each family, with the frames and the side of its samples.
FAMILIES = {"ddpm": (1, 8), "sd": (1, 8), "sd-v": (1, 8), "wan": (5, 16), "cosmos": (1, 16), "cosmos-video": (5, 16)}


class AllowAll(torch.nn.Module):
    """In place of Cosmos's guardrail, whose models cannot be downloaded in a test. The pipelines hold noise."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


def _tokenizer():
    tokenizer = hf_tokenizer()
    tokenizer.model_max_length = 16
    return tokenizer


def ddpm(**scheduler):
    blocks = dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"))
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(**scheduler))


def stable_diffusion(prediction_type):
    small = dict(block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2)
    unet = diffusers.UNet2DConditionModel(
        4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **small,
    )
    vae = diffusers.AutoencoderKL(3, 3, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, **small)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    text = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=400, bos_token_id=1, eos_token_id=2, **sizes)
    )
    scheduler = diffusers.DDIMScheduler(
        1000, 0.00085, 0.012, "scaled_linear", clip_sample=False, steps_offset=1, prediction_type=prediction_type
    )
    return diffusers.StableDiffusionPipeline(vae, text, _tokenizer(), unet, scheduler, None, None, None, False)


def stable_diffusion_3():
    transformer = diffusers.SD3Transformer2DModel(8, 1, 4, 1, 4, 2, 16, 8, 16, 4, 16)
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1, scaling_factor=1.5, shift_factor=0.1)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, projection_dim=8)
    clip = transformers.CLIPTextConfig(vocab_size=400, bos_token_id=1, eos_token_id=2, **sizes)
    t5 = transformers.T5Config(vocab_size=400, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    encoders = [*map(transformers.CLIPTextModelWithProjection, [clip, clip]), transformers.T5EncoderModel(t5)]
    text = [part for encoder in encoders for part in (encoder.eval(), _tokenizer())]
    return diffusers.StableDiffusion3Pipeline(
        transformer, diffusers.FlowMatchEulerDiscreteScheduler(shift=3), vae, *text
    )


def _wan_parts(kind):
    statistics = dict(latents_mean=[0.1, -0.2, 0.3, 0.0], latents_std=[0.5, 2.0, 1.5, 0.8])
    vae = diffusers.AutoencoderKLWan(base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=400, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1
    )
    return dict(vae=vae, text_encoder=getattr(transformers, f"{kind}EncoderModel")(config), tokenizer=_tokenizer())


def wan(heads=2, head_dim=12, layers=1):
    transformer = diffusers.WanTransformer3DModel(
        (1, 2, 2), heads, head_dim, 4, 4, text_dim=8, freq_dim=16, ffn_dim=2 * heads * head_dim, num_layers=layers
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    return diffusers.WanPipeline(transformer=transformer, scheduler=scheduler, **_wan_parts("UMT5"))


def cosmos(is_video):
    transformer = diffusers.CosmosTransformer3DModel(
        in_channels=4 + is_video,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=1,
        text_embed_dim=8,
        adaln_lora_dim=4,
        max_size=(4, 32, 32),
        concat_padding_mask=diffusers.utils.is_torchvision_available(),
        extra_pos_embed_type=None,
    )
    kind = diffusers.Cosmos2VideoToWorldPipeline if is_video else diffusers.Cosmos2TextToImagePipeline
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    pipeline = kind(transformer=transformer, scheduler=scheduler, safety_checker=AllowAll(), **_wan_parts("T5"))
    pipeline.register_modules(safety_checker=None)
    return pipeline


def save(family, folder):
    """Write the pipeline, and return its folder."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if family.startswith("sd"):
            pipeline = stable_diffusion("v_prediction" if family == "sd-v" else "epsilon")
        else:
            pipeline = ddpm() if family == "ddpm" else wan() if family == "wan" else cosmos(family == "cosmos-video")
    pipeline.save_pretrained(folder)
    return str(folder)


def load(family, folder):
    """As a user of diffusers would."""
    options = dict(safety_checker=AllowAll()) if family.startswith("cosmos") else {}
    return diffusers.DiffusionPipeline.from_pretrained(folder, **options)
