"""The image and video starters: from files to an adapter and to new pictures, on the CPU and on the pretend GPU."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from pimm import HookBase
from pimm.cli import main
from pimm.config import load_config
from pimm.engines.train import build_trainer
from tests.pretend_gpu import on_pretend_gpu
from tests.support import rows
from tests.tasks.diffusion import pipelines
from tests.tasks.diffusion.videos import pictures, write

SHORT = [
    "max_iter=3",
    "num_worker=0",
    "hooks.EveryNDrawSample.num_sampling_step=1",
    "hooks.EveryNDrawSample.n_viz_sample=2",
]
#: One small drawing, between two steps.
SPARING = [f"hooks.EveryNDrawSample.{word}" for word in ("every_n=2", "n_viz_sample=1", "guidance=[1]")]
SPARING += [f"hooks.{hook}.n_sigmas_for_x0_prediction=1" for hook in ("EveryNDrawSample", "ValLossComputation")]
SIZES = {"image": ["resolution=(16,16)"], "video": ["resolution=(32,32)", "frames=5"]}


@pytest.fixture(autouse=True)
def files(isolated):
    for number, (height, width) in enumerate([(16, 64), (40, 40), (64, 16), (16, 64)]):
        write(Path(f"videos/{number}.mp4"), pictures(24, height, width), prompt="the cat")
        Path("images").mkdir(exist_ok=True)
        Image.fromarray(pictures(1, height, width)[0]).save(f"images/{number}.png")
    for task in SIZES:
        assert main(["init", task, "--task", task]) == 0


def options(task, pretrained, run):
    chosen = [f"pretrained={pretrained}", *SIZES[task]] if pretrained else ["batch_size=2"]
    return [f"save_path={run}", f"{task}s={task}s", *chosen, *SHORT]


@pytest.mark.parametrize(("task", "family"), [("image", "sdxl"), ("video", "wan")])
def test_from_files_of_mixed_shapes_to_an_adapter(task, family, saved):
    words = [*options(task, saved(family), "run"), "prompts=['a dog']"]
    if task == "image":
        assert main(["check", "--config-file", "image/config.py", "--options", *words]) == 0
    assert main(["train", "--config-file", f"{task}/config.py", "--options", *words]) == 0
    assert "Files in each bucket of train" in Path("run/train.log").read_text()
    assert rows("run")[0]["val_loss/ema"] > 0 and Path("run/samples/step_00000003_prompts_ema.png").exists()
    assert main(["export", "run", "adapter", "--adapter"]) == 0
    pipeline = pipelines.load(family, saved(family))
    pipeline.load_lora_weights("adapter")
    assert pipeline.get_active_adapters() and Path("adapter/comfyui.safetensors").exists()


class Watch(HookBase):
    """Keeps what the last step did: where the host waited, the network's dtype, and what was on the device."""

    def before_train(self):
        layers = [module for module in self.trainer.module.modules() if type(module) is torch.nn.Linear]
        layers[-1].register_forward_hook(lambda module, inputs, output: setattr(self, "dtype", output.dtype))

    def before_step(self):
        from tests.pretend_gpu import cuda

        self.earlier = cuda.waits.copy()

    def after_step(self):
        from tests.pretend_gpu import cuda

        self.places = list(cuda.waits - self.earlier)
        frozen = self.trainer.module.encoders.modules if hasattr(self.trainer.module, "encoders") else {}
        self.resident = [kind for kind in frozen if any(module.device.type == "cuda" for module in frozen[kind])]


def on_the_gpu(runs):
    results = []
    for number, (task, pretrained, more) in enumerate(runs):
        cfg = load_config(f"{task}/config.py", [*options(task, pretrained, f"run{number}"), *more, *SPARING])
        cfg.hooks.insert(0, dict(type=Watch))
        trainer = build_trainer(cfg)
        trainer.train()
        watch = next(hook for hook in trainer.hooks if isinstance(hook, Watch))
        results.append((watch.dtype, trainer.scaler is not None, watch.places, watch.resident))
    return results


@pytest.mark.slow
def test_on_a_gpu_the_starters_take_bfloat16_never_wait_and_keep_only_the_vae_there(saved):
    runs = [("image", None, []), ("video", None, []), ("image", saved("sdxl"), []), ("image", saved("flux"), [])]
    runs += [("video", saved("wan-high"), ["+model.recipe.expert=low"]), ("video", saved("cosmos-2.5"), [])]
    *results, half = on_pretend_gpu(on_the_gpu, [*runs, ("video", saved("wan"), ["model.dtype=float16"])])
    for (_, pretrained, has_expert), (dtype, has_scaler, waits, resident) in zip(runs, results, strict=True):
        assert (dtype, has_scaler, resident) == (torch.bfloat16, False, ["latents"] if pretrained else [])
        # After a drawing, the second expert goes back to the host.
        assert [operator for _, operator, _ in waits] == (["_to_copy"] if has_expert else [])
    assert half[:2] == (torch.float16, True)


@pytest.mark.slow
def test_the_video_starter_with_wan_1_3b_fits_in_24_gb():
    from benchmarks.diffusion_memory import starter_peaks

    peaks = on_pretend_gpu(starter_peaks, "wan")
    assert min(peaks.values()) > 2.6 and max(peaks.values()) < 19  # The weights alone, and room for CUDA itself.
