"""Estimates the GPU memory of the diffusion starters with pretrained models at their real size, without a GPU.

The starter's own config builds the model around a pipeline of fake tensors, on the pretend GPU of the tests. The figure
is the peak of the tensors that live on the device. It leaves out CUDA's context, the kernels' workspaces and the
allocator's slack, which together take some GB.
"""

import argparse
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from benchmarks.live_bytes import LiveBytes

STARTERS = Path(__file__).resolve().parents[1] / "pimm/tasks/diffusion/starters"
T5_XXL = dict(d_model=4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu")
CLIP_L = dict(hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12)
CLIP_G = dict(
    projection_dim=1280, hidden_size=1280, intermediate_size=5120, num_hidden_layers=32, num_attention_heads=20
)
IMAGE_VAE = dict(
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
    block_out_channels=[128, 256, 512, 512],
    layers_per_block=2,
)


def wan(diffusers, transformers):
    """Each returns the pipeline's class, its parts, and the shapes of a caption's embeddings."""
    parts = dict(
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=256384, **T5_XXL)),
        vae=diffusers.AutoencoderKLWan(),
        transformer=diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler,
    )
    return diffusers.WanPipeline, parts, dict(encoder_hidden_states=(512, 4096))


def sdxl(diffusers, transformers):
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    parts = dict(
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP_L)),
        text_encoder_2=transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**CLIP_G)),
        tokenizer_2=None,
        vae=diffusers.AutoencoderKL(sample_size=1024, **IMAGE_VAE),
        unet=unet,
        scheduler=diffusers.DDPMScheduler,
    )
    return diffusers.StableDiffusionXLPipeline, parts, dict(encoder_hidden_states=(77, 2048), text_embeds=(1280,))


def flux(diffusers, transformers):
    parts = dict(
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP_L)),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**T5_XXL)),
        tokenizer_2=None,
        vae=diffusers.AutoencoderKL(latent_channels=16, shift_factor=0.1159, **IMAGE_VAE),
        transformer=diffusers.FluxTransformer2DModel(guidance_embeds=True),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler,
    )
    return diffusers.FluxPipeline, parts, dict(encoder_hidden_states=(512, 4096), pooled_projections=(768,))


#: The title, the starter and the pipeline.
CASES = {
    "wan": ("Video starter, Wan 2.1 1.3B", "video", wan),
    "sdxl": ("Image starter, SDXL", "image", sdxl),
    "flux": ("Image starter, Flux.1-dev", "image", flux),
}


def device_memory():
    """A mode that follows the bytes of the tensors on the device."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class DeviceMemory(LiveBytes, TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            for tensor in tree_leaves(result):
                if torch.is_tensor(tensor) and tensor.fake_device.type == "cuda":
                    self.add(tensor.untyped_storage())
            return result

    return DeviceMemory()


def move(module, *target, **options):
    """`Module.to`, which cannot move fake parameters in place."""
    import torch

    moved = {}
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            if weight not in moved:
                moved[weight] = torch.nn.Parameter(weight.detach().to(*target, **options), weight.requires_grad)
            setattr(part, name, moved[weight])
        for name, buffer in part.named_buffers(recurse=False):
            if buffer.is_floating_point():
                setattr(part, name, buffer.to(*target, **options))
    return module


def build_denoiser(case, options):
    """The starter's config and its model, around fake weights. Call it under `FakeTensorMode`."""
    import diffusers
    import torch
    import transformers
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    from pimm.config import load_config
    from pimm.models import build_model
    from pimm.models.diffusion import DiffusersDenoiser
    from pimm.tasks.diffusion.models.families.loading import BUILT_IN_FAMILIES

    _, starter, describe = CASES[case]
    kind, parts, embeddings = describe(diffusers, transformers)
    family = BUILT_IN_FAMILIES[kind.__name__]
    with unset_fake_temporarily():
        parts["scheduler"] = parts["scheduler"]()
        schedule = family.read_schedule(SimpleNamespace(scheduler=parts["scheduler"]), None)

    def load(pretrained, dtype, **_):
        modules = {
            name: move(part, dtype.get(name, dtype["default"]))
            for name, part in parts.items()
            if name != "scheduler" and part
        }
        return kind(**parts | modules, tokenizer=None)

    def encode_text(self, captions, device):
        """Tokenizers need real numbers. The encoders' activations are small beside their weights."""
        return {name: torch.zeros(1, *shape, device=device, dtype=torch.bfloat16) for name, shape in embeddings.items()}

    patch.object(family, "read_schedule", return_value=schedule).start()
    patch.multiple(family, load=load, encode_text=encode_text, caption_limit=lambda self: None).start()
    patch.object(DiffusersDenoiser, "omit_frozen").start()  # Its checksum needs real numbers too.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model_index.json").write_text(json.dumps({"_class_name": kind.__name__}))
        cfg = load_config(STARTERS / starter / "config.py", [f"pretrained={folder}", f"{starter}s={folder}", *options])
        return cfg, build_model(cfg.model)


def fused_attention(query, key, value, attn_mask=None, **options):
    """The kernel that CUDA picks for these inputs. A CPU build of torch would build the whole matrix instead."""
    import torch

    inputs = [query, key, value]
    assert attn_mask is None and all(one.ndim == 4 and one.stride(-1) == 1 and one.shape[-1] % 8 == 0 for one in inputs)
    if torch.is_autocast_enabled("cuda"):
        inputs = [one.to(torch.get_autocast_dtype("cuda")) for one in inputs]
    return torch.ops.aten._scaled_dot_product_efficient_attention(*inputs, None, True)[0]


def fake_tensors():
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    @torch.overrides.wrap_torch_function(lambda *inputs, **options: [*inputs, *options.values()])
    def attention(*inputs, **options):
        return fused_attention(*inputs, **options)

    patch.object(torch.nn.functional, "scaled_dot_product_attention", attention).start()
    patch.object(torch.nn.Module, "to", move).start()
    patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor).start()
    patch("pimm.tasks.diffusion.models.draws.sample_seeds", range).start()
    return FakeTensorMode(allow_non_fake_inputs=True)


def starter_peaks(case):
    """The peak in GiB of each phase of a run. It needs the pretend GPU, or a real one."""
    import torch

    from pimm.models.diffusion import heun_sample

    peaks = {}
    with fake_tensors():
        cfg, model = build_denoiser(case, [])
        with device_memory() as memory:
            model.to("cuda")
            sides = model.get_video_height_width() or cfg.resolution
            shape = (3, cfg.frames, *sides) if "frames" in cfg else (3, *sides)

            def batch(size):
                text = model.encoders.constant_text("")
                embeddings = {name: value.repeat_interleave(size, 0) for name, value in text.items()}
                return {
                    "video": torch.zeros(size, *shape, dtype=torch.uint8, device="cuda"),
                    "text_embeddings": embeddings,
                }

            batch(1)
            peaks["caching the captions"] = memory.take_peak()
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            states = [parameter.detach().clone() for parameter in trained * 4]  # Adam's two, the average, its swap.
            model(batch(cfg.batch_size))["loss"].backward()
            peaks["a step"] = memory.take_peak()
            with torch.no_grad():
                model.eval()
                x0, condition = model.get_x0_and_condition(batch(1))
                model.denoise(x0, x0.new_ones(1), condition)
                peaks["validation"] = memory.take_peak()
                x0, condition = model.get_x0_and_condition(batch(4))
                model.decode(heun_sample(model, x0, condition, guidance=3, num_steps=1))
                model.encoders.constant_text("a prompt of the user's")
                peaks["drawing"] = memory.take_peak()
            del states
    return peaks


def context_peaks(sizes):
    """A rank's peak in GiB above its weights, in a step of Wan 1.3B on cached latents of 81 x 480 x 832, by ranks."""
    import torch
    import torch.distributed as dist
    import torch.distributed._tools.fake_collectives
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from pimm.parallel.context import TokenSplit

    peaks = {}
    for size in sizes:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        with fake_tensors():
            _, model = build_denoiser("wan", [])
            if size > 1:
                model.split_tokens(TokenSplit(dist.group.WORLD))
            model.to("cuda")
            text = model.encoders.constant_text("")
            with device_memory() as memory:
                memory.storages |= [parameter.untyped_storage() for parameter in model.parameters()]
                model({"latents": torch.zeros(1, 16, 21, 60, 104, device="cuda"), "text_embeddings": text})[
                    "loss"
                ].backward()
                peaks[size] = memory.take_peak()
        dist.destroy_process_group()
    return peaks


def main(argv=None):
    from tests.pretend_gpu import on_pretend_gpu

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--context", nargs="*", type=int, default=[1, 2, 4, 8], help="the numbers of ranks")
    args = parser.parse_args(argv)
    for case in args.cases:
        peaks = on_pretend_gpu(starter_peaks, case)
        print(f"{CASES[case][0]}: " + ", ".join(f"{phase} {peak:.1f} GiB" for phase, peak in peaks.items()), flush=True)
    if args.context:
        peaks = on_pretend_gpu(context_peaks, args.context)
        shares = (f"{size} ranks {peak:.2f} GiB ({peak / peaks[args.context[0]]:.2f})" for size, peak in peaks.items())
        print("Activations of a rank under parallel.context: " + ", ".join(shares))


if __name__ == "__main__":
    main()
