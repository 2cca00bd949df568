"""`pimm predict` for denoising models: a picture or a clip for each prompt."""

import argparse
import json
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pimm.config import Config, has_bfloat16, has_gpu
from pimm.evaluation.predictor import PREDICTORS, Predictor
from pimm.evaluation.trained import TrainedModel
from pimm.models.builder import MODELS
from pimm.tasks.diffusion import grids
from pimm.tasks.diffusion.data.buckets import Buckets, ClipShape
from pimm.tasks.diffusion.data.captioned import check_counts, stated
from pimm.tasks.diffusion.data.files import stated_frames
from pimm.tasks.diffusion.data.items import LooseFile
from pimm.tasks.diffusion.data.pictures import read_picture_size
from pimm.tasks.diffusion.models.denoiser import TEXT_EMBEDDINGS, TEXT_MASK, PreconditionedDenoiser
from pimm.tasks.diffusion.models.pretrained import SAMPLING_FILE, DiffusersDenoiser
from pimm.tasks.diffusion.models.protocol import CLIP_RECORD, DropsCondition, clip_rules_of, is_denoising
from pimm.tasks.diffusion.prompts import Prompt, check_prompts, generate, read_prompts
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath
from pimm.utils.fs.outputs import OutputFolder
from pimm.utils.logger import printable, show
from pimm.utils.seeding import derive_seed
from pimm.utils.video import encode_mp4
from pimm.writers import media

_GUIDANCE = 3.0
_STEPS = 25
_FPS = 16  # For a run whose clips had no fixed rate.


class _Job(NamedTuple):
    """One result: the file and the number of its prompt, its name, and its shape."""

    source: AnyPath
    number: int
    prompt: Prompt
    name: str
    shape: ClipShape


class _SamplingDenoiser(DiffusersDenoiser):
    """Nothing trains, so its network need not be in float32."""

    float32_weights = False


@PREDICTORS.register_module()
class DiffusionPredictor(Predictor):
    """Makes pictures or clips from prompts, by default in the size that the run trained on."""

    def __init__(self, trained: TrainedModel) -> None:
        _check_takes_prompts(trained.cfg)
        self._use(trained.build_model(), _clip_of(trained), trained.autocast)

    def _use(
        self, model: nn.Module, clip: Mapping[str, Any], autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self.model = model
        self.rules = clip_rules_of(model)
        self._trained_clip = clip
        self._autocast = autocast

    @classmethod
    def serves(cls, trained: TrainedModel) -> bool:
        return is_denoising(MODELS.resolve(trained.cfg.model["type"]))

    @classmethod
    def export_config(cls, cfg: Config) -> dict[str, Any]:
        """With the dataset's sizes, which a run of an earlier release has not recorded."""
        return super().export_config(cfg) | {"data": {"train": _dataset_sizes(cfg)}}

    @classmethod
    def open_export(cls, folder: AnyPath) -> "DiffusionPredictor | None":
        """Any pipeline of diffusers. One that pimm exported also knows its run's settings."""
        if (folder / "pytorch_lora_weights.safetensors").is_file():
            raise ConfigError(
                f"{folder} holds an adapter without its base. Name the run, or export the whole pipeline."
            )
        if not (folder / "model_index.json").is_file():
            return None
        settings = _read_settings(folder / SAMPLING_FILE)
        half_precision = "bfloat16" if has_bfloat16() else "float16"
        dtype = half_precision if has_gpu() else "float32"
        model = _SamplingDenoiser(str(folder), dtype=dtype, **settings.get("model", {}))
        predictor = cls.__new__(cls)
        predictor._use(model.to("cuda" if has_gpu() else "cpu").eval(), settings.get("clip") or {}, nullcontext)
        return predictor

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--guidance", type=float, help=f"0 is none, as guidance_scale=1 is (default: {_GUIDANCE:g})"
        )
        parser.add_argument("--steps", type=int, default=_STEPS, help="of Heun's method, two passes each (%(default)s)")
        parser.add_argument("--seed", type=int, default=0, help="each prompt's noise follows from it and its number")
        for name in ("height", "width", "frames"):
            parser.add_argument(f"--{name}", type=int, help="default: the run's")

    def __call__(
        self,
        prompt: str,
        image: str | None = None,
        guidance: float | None = None,
        steps: int = _STEPS,
        seed: int = 0,
        height: int | None = None,
        width: int | None = None,
        frames: int | None = None,
    ) -> np.ndarray:
        """uint8 (H, W, 3), or (T, H, W, 3) for a clip. `image` is the file of a first frame."""
        entry = Prompt.of({"prompt": prompt, "image": image})
        return self._generate(entry, self._shape_for(entry, frames, height, width), guidance, steps, seed, number=1)

    def predict_files(self, inputs: list[AnyPath], output: OutputFolder, args: argparse.Namespace) -> int:
        check_counts(steps=args.steps)
        jobs = [job for source in inputs for job in self._jobs_of(source, args)]
        if len({job.name for job in jobs}) < len(jobs):
            raise ConfigError("Two files of prompts have the same name, so their results would too. Rename one.")
        for job in jobs:
            output.check(job.name, job.source)
        if not getattr(self.model, "takes_text", True) and comm.is_main_process():
            show("This model takes no text, so each line only asks for one more sample.")
        for job in jobs[comm.get_rank() :: comm.get_world_size()]:
            if job.prompt.image is None and output.is_finished(job.name, job.source):
                show(printable(f"{output.folder / job.name} is there already."))
                continue
            pixels = self._generate(job.prompt, job.shape, args.guidance, args.steps, args.seed, job.number)
            data = media.png(pixels) if pixels.ndim == 3 else encode_mp4(pixels, self._trained_clip.get("fps") or _FPS)
            with output.writing(job.name, job.source) as partial:
                partial.write_bytes(data)
            show(printable(f"Wrote {output.folder / job.name}"))
        return 0

    def _jobs_of(self, source: AnyPath, args: argparse.Namespace) -> list[_Job]:
        jobs = []
        for number, prompt in enumerate(read_prompts(str(source)), 1):
            shape = self._shape_for(prompt, args.frames, args.height, args.width)
            words = "-".join(re.findall(r"\w+", prompt.text.lower()))[:40]
            name = f"{source.stem}_{number:04d}_{words}.{'png' if shape.frames == 1 else 'mp4'}"
            jobs.append(_Job(source, number, prompt, name, shape))
        return jobs

    def _shape_for(self, prompt: Prompt, frames: int | None, height: int | None, width: int | None) -> ClipShape:
        """The sizes asked for, else the run's, else the model's. After a run with buckets, a first frame's bucket."""
        check_counts(frames=frames, height=height, width=width)
        check_prompts([prompt], self.model)
        if prompt.image is None and self.rules.needs_first_frame:
            raise ConfigError("This model continues a first frame. Give a CSV file with the columns prompt and image.")
        shape = self._completed_shape(frames, height, width)
        if problem := self.rules.problem_with(*shape):
            raise ConfigError(f"This model {problem}")
        if prompt.image is None:
            return shape
        if shape.frames == 1:
            raise ConfigError(f"The first frame {prompt.image} needs --frames above 1.")
        if height or width:
            return shape
        return self._bucket_of(prompt.image, shape)

    def _completed_shape(self, frames: int | None, height: int | None, width: int | None) -> ClipShape:
        usual_height, usual_width = stated(self.model, "get_video_height_width") or (None, None)
        sizes: dict[str, Any] = {
            "frames": frames or self._trained_clip.get("frames") or stated_frames(self.model),
            "height": height or self._trained_clip.get("height") or usual_height,
            "width": width or self._trained_clip.get("width") or usual_width,
        }
        if missing := [f"--{name}" for name, size in sizes.items() if size is None]:
            raise ConfigError(f"Neither the run nor the model states a size. Give {' and '.join(missing)}.")
        return ClipShape(**sizes)

    def _bucket_of(self, first_frame: str, shape: ClipShape) -> ClipShape:
        """`shape` with the sides that the run would have given this picture."""
        if not self._trained_clip.get("buckets"):
            return shape
        size = read_picture_size(LooseFile(first_frame))
        buckets = Buckets(self._trained_clip["buckets"], shape, self.rules)
        bucket = buckets.shape_for(shape.frames, size.height, size.width)
        return (bucket or shape)._replace(frames=shape.frames)

    def _generate(
        self, prompt: Prompt, shape: ClipShape, guidance: float | None, steps: int, seed: int, number: int
    ) -> np.ndarray:
        if guidance is None:
            guidance = _GUIDANCE if _can_guide(self.model) else 0.0
        first_frame = prompt.first_frame(shape.height, shape.width)
        sizes = (3, *shape) if shape.frames > 1 else (3, shape.height, shape.width)
        with torch.no_grad(), self._autocast():
            pixels = generate(self.model, prompt.text, sizes, first_frame, guidance, steps, derive_seed(seed, number))
        frames = pixels.reshape(3, *shape).transpose(0, 1)
        pictures = grids.to_bytes(grids.to_shades(frames)).numpy()
        return pictures[0] if shape.frames == 1 else pictures


def _check_takes_prompts(cfg: Config) -> None:
    conditions = cfg.model.get("condition") or {}
    if others := [key for key in conditions.values() if key not in (TEXT_EMBEDDINGS, TEXT_MASK)]:
        raise ConfigError(
            f"This model is conditioned on {others[0]!r}, which a prompt cannot give. "
            "EveryNDrawSample draws its samples during training."
        )


def _can_guide(model: nn.Module) -> bool:
    """Guidance needs a model that has also learnt to denoise without its text, as every pretrained one has."""
    if not isinstance(model, DropsCondition) or not getattr(model, "takes_text", True):
        return False
    return not isinstance(model, PreconditionedDenoiser) or model.condition_dropout > 0


def _clip_of(trained: TrainedModel) -> Mapping[str, Any]:
    """The run's record of its clips. A run of an earlier release has only its config."""
    if CLIP_RECORD in trained.records:
        return trained.records[CLIP_RECORD]
    sizes = _dataset_sizes(trained.cfg)
    return {"frames": sizes.pop("num_video_frames", None), **sizes}


def _dataset_sizes(cfg: Config) -> dict[str, Any]:
    dataset = cfg.data.get("train") or {}
    sizes = {key: dataset[key] for key in ("num_video_frames", "height", "width", "fps") if key in dataset}
    if dataset.get("type") == "ImageFiles":
        sizes["num_video_frames"] = 1
    return sizes


def _read_settings(file: AnyPath) -> dict[str, Any]:
    if not file.is_file():
        return {}
    try:
        settings = json.loads(file.read_bytes())
        version = settings["format_version"]
        model = {key: settings["model"][key] for key in ("negative_prompt", "shift", "recipe")}
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{file} is damaged: {error!r}. Export the run again.") from None
    if version > 1:
        raise ConfigError(f"{file} has format_version {version}, which needs a later pimm. Upgrade it.")
    return settings | {"model": model}
