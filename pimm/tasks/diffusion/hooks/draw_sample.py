"""Pictures of what a denoising model has learnt."""

import numbers
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.every_n import EveryN
from pimm.engines.hooks.val_loss import evaluating_apart, model_dtype, with_captions
from pimm.evaluation.loop import map_batches, may_split_batches
from pimm.tasks.diffusion import grids
from pimm.tasks.diffusion.data.captioned import CaptionedFiles, check_counts
from pimm.tasks.diffusion.models.protocol import (
    DropsCondition,
    clip_rules_of,
    is_denoising,
    to_pixels,
    validation_sigmas,
    x0_and_condition,
)
from pimm.tasks.diffusion.models.sampling import heun_sample
from pimm.tasks.diffusion.models.scoring import fixed_noise, predict_x0
from pimm.tasks.diffusion.prompts import Prompt, check_prompts, generate
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import write_atomically
from pimm.utils.nested import cast_floats
from pimm.utils.seeding import derive_seed
from pimm.utils.video import encode_mp4
from pimm.writers import media

if TYPE_CHECKING:
    from pimm.engines.train import Trainer

MODEL_METHODS = ("get_x0_and_condition", "get_data_and_condition", "denoise", "drop_condition", "decode")
Columns = list[Tensor]


@dataclass
class _Drawing:
    """One rank's grids by kind, and the ground truth of each column. Without samples, they show a filler."""

    columns: dict[str, Columns] = field(default_factory=lambda: defaultdict(list))
    truths: list[Tensor] = field(default_factory=list)
    has_samples: bool = False


@HOOKS.register_module()
class EveryNDrawSample(EveryN):
    """Draws grids of x0 predictions and of samples, to `<save_path>/samples/` and to the writers.

    The columns are the first samples of `data.val`, or of `data.train` without it, always with the same noise. The
    last row is the ground truth. Frames that the model was given have a red border. It also logs the x0 error on the
    step's batch.

    Args:
        every_n: It draws after each `every_n` x `step_size` steps, or at the end of a shorter run. 0 turns it off.
        step_size: See `every_n`.
        n_viz_sample: The number of columns.
        do_x0_prediction: Whether to draw the grid `x0_pred`, with a row for each noise level, from the lowest.
        n_sigmas_for_x0_prediction: The number of those levels.
        guidance: The grid `generated` has a row for each value g, with D = D_cond + g (D_cond - D_uncond).
        num_sampling_step: The steps of Heun's method.
        is_ema: Whether to use the averaged weights. None does so if there are any.
        fps: The rate at which videos play.
        barrier_after_run: Makes the ranks wait for each other afterwards.
        run_at_start: Also draws after the first step.
        n_sample_to_save: How many ranks write grids to the folder, each of its own columns.
        save_s3: Cosmos's. True is refused: give `save_path` a URL.
        use_negative_prompt: Cosmos's. True is refused: set `model.negative_prompt`.
        prompt_type: Cosmos's. Only the default is taken: the model embeds the prompts.
        prompts: Your own, for the further grid `prompts`, with a column each and a row for each guidance. An entry is
            a text, or dict(prompt=..., image=...) with a first frame. A model that needs one otherwise gets a column's.
    """

    draws_random = False

    def __init__(
        self,
        every_n: int,
        step_size: int = 1,
        n_viz_sample: int = 4,
        do_x0_prediction: bool = True,
        n_sigmas_for_x0_prediction: int = 4,
        guidance: float | Sequence[float] = (0.0, 3.0, 7.0),
        num_sampling_step: int = 35,
        is_ema: bool | None = None,
        fps: float = 8,
        barrier_after_run: bool = False,
        run_at_start: bool = False,
        n_sample_to_save: int = 1,
        save_s3: bool = False,
        use_negative_prompt: bool = False,
        prompt_type: str = "t5_xxl",
        prompts: Sequence[Any] | str | None = None,
    ) -> None:
        super().__init__(every_n, step_size, barrier_after_run, run_at_start)
        _refuse_cosmos_settings(save_s3, use_negative_prompt, prompt_type)
        check_counts(n_viz_sample=n_viz_sample, num_sampling_step=num_sampling_step)
        if fps <= 0:
            raise ConfigError(f"fps={fps} must be above 0.")
        if n_sample_to_save < 0:
            raise ConfigError(f"n_sample_to_save={n_sample_to_save} must be at least 0.")
        self.n_viz_sample = n_viz_sample
        self.do_x0_prediction = do_x0_prediction
        self.set_levels(n_sigmas_for_x0_prediction)
        self.guidance = list(guidance) if isinstance(guidance, Sequence) else [guidance]
        self.num_sampling_step = num_sampling_step
        self.is_ema = is_ema
        self.fps = fps
        self.n_sample_to_save = n_sample_to_save
        self.prompts = [Prompt.of(entry) for entry in ([prompts] if isinstance(prompts, str) else prompts or [])]
        if not all(isinstance(value, numbers.Real) for value in self.guidance):
            raise ConfigError(f"guidance={guidance!r} must be a list of numbers.")
        if not self.guidance and (self.prompts or not do_x0_prediction):
            raise ConfigError("guidance is empty, which leaves nothing to draw but x0 predictions. Set guidance=[0].")

    def set_levels(self, count: int) -> None:
        check_counts(n_sigmas_for_x0_prediction=count)
        self.n_sigmas_for_x0_prediction = count

    @property
    def weights_tag(self) -> str:
        return "ema" if self.trainer.wants_ema(self.is_ema) else "reg"

    def tag(self, kind: str) -> str:
        return f"{kind}/{self.weights_tag}"

    # Set-up.

    def check_setup(self) -> None:
        if self.every_n:
            self._refuse_shared_tags()
            has_val = self.trainer.cfg.data.get("val") is not None and self.trainer.cfg.evaluate
            self.prepare_drawing("val" if has_val else "train")

    def _refuse_shared_tags(self) -> None:
        tag = self.tag("generated")
        for other in self.trainer.hooks:
            if other is self:
                return
            if isinstance(other, EveryNDrawSample) and other.every_n and other.tag("generated") == tag:
                raise ConfigError(f"An earlier hook logs {tag} too. Make them differ, for example in is_ema.")

    def prepare_drawing(self, dataset_name: str) -> None:
        model = self.trainer.module
        name = type(model).__name__
        if not is_denoising(model):
            raise ConfigError(f"Drawing needs a model with get_x0_and_condition and denoise, unlike {name}.")
        if any(self.guidance) and not isinstance(model, DropsCondition):
            raise ConfigError(f"guidance={self.guidance} needs {name}.drop_condition. Or set guidance=[0].")
        if self.prompts and not getattr(model, "takes_text", True):
            raise ConfigError(f"prompts: this {name} takes no text. Remove them.")
        check_prompts(self.prompts, model)
        # One batch for each rank. The ranks take a stream's samples in turn.
        most = self.n_viz_sample * self.trainer.parallel.data_size
        self._shown = self.trainer.build_eval_loader(dataset_name, self.n_viz_sample, max_samples=most)

    # Drawing. All ranks call these together.

    def is_due(self, iteration: int) -> bool:
        ends_short_run = iteration == self.trainer.total_steps and iteration < self.every_n * self.step_size
        return ends_short_run or super().is_due(iteration)

    def every_n_impl(
        self, trainer: "Trainer", model: nn.Module, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        is_video = self.draw(iteration)
        if self.do_x0_prediction:
            _, errors, sigmas = self.x0_pred(trainer, model, data_batch, output_batch, loss, iteration)
            prefix = f"x0_pred_mse_{self.weights_tag}_{'video' if is_video else 'image'}"
            levels = zip(sigmas.tolist(), errors, strict=True)
            trainer.log({f"{prefix}/Sigma{sigma:.5f}": error for sigma, error in levels})

    def x0_pred(
        self, trainer: "Trainer", model: nn.Module, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The grid (3, H, W) of x0 predictions for `data_batch`, the mean squared error at each level, and the levels.

        A sample's noise follows its place in the batch.
        """
        with evaluating_apart(trainer, self.is_ema, MODEL_METHODS) as module:
            x0, condition = self._encode(module, data_batch)
            sigmas = validation_sigmas(module, self.n_sigmas_for_x0_prediction)
            predictions, errors = zip(*predict_x0(module, x0, condition, range(len(x0)), sigmas), strict=True)
            rows = [to_pixels(module, row[: self.n_viz_sample]) for row in (*predictions, x0)]
        grid = grids.make_grid(_marked(module, grids.columns_of(rows)))
        return grid, torch.stack(errors).mean(dim=1), torch.tensor(sigmas, dtype=torch.float64)

    def draw(self, iteration: int) -> bool:
        """Make and publish the grids, and say whether they show video."""
        with evaluating_apart(self.trainer, self.is_ema, MODEL_METHODS) as model:
            drawing = self._draw_shown(model)
            for number, prompt in enumerate(self.prompts):
                truth = drawing.truths[number % len(drawing.truths)]
                drawing.columns["prompts"].append(self._prompt_column(model, prompt, truth))
        ranks = self.trainer.parallel.data
        for kind, grid in drawing.columns.items():
            if comm.is_main_process():
                self._log(self.tag(kind), grid, iteration)
            if ranks.is_first_copy and ranks.rank < self.n_sample_to_save and drawing.has_samples:
                self._save(self.tag(kind), grid, iteration)
        return any(map(grids.has_motion, drawing.columns.values()))

    def _draw_shown(self, model: Any) -> _Drawing:
        """The grids of this rank's first samples. A batch that runs out of memory is drawn in halves."""
        drawing = _Drawing()

        def draw_batch(batch: MicroBatch) -> None:
            rows, truth = self._rows(model, batch.data, first_column=len(drawing.truths))
            if batch.samples or not drawing.truths:
                drawing.truths += truth.unbind()
                for kind in rows:
                    drawing.columns[kind] += _marked(model, grids.columns_of([*rows[kind], truth]))
            drawing.has_samples |= batch.samples > 0

        for _ in map_batches(self._shown, draw_batch, "Drawing", may_split_batches(self.trainer.parallel)):
            pass
        if not drawing.truths:
            raise ConfigError("The dataset to draw from is empty.")
        return drawing

    def _encode(self, model: Any, batch: Any) -> tuple[Tensor, Any]:
        batch = cast_floats(self.trainer.to_device(batch), model_dtype(model))
        return x0_and_condition(model, with_captions(model, batch))

    def _rows(self, model: Any, batch: Any, first_column: int) -> tuple[dict[str, list[Tensor]], Tensor]:
        """The rows of each grid for one batch, and the ground truth, all in pixels."""
        x0, condition = self._encode(model, batch)
        ids = range(first_column, first_column + len(x0))
        latents = {}
        if self.do_x0_prediction:
            sigmas = validation_sigmas(model, self.n_sigmas_for_x0_prediction)
            latents["x0_pred"] = [prediction for prediction, _ in predict_x0(model, x0, condition, ids, sigmas)]
        if self.guidance:
            noise = fixed_noise(x0, ids).to(x0.dtype)
            samples = (heun_sample(model, noise, condition, value, self.num_sampling_step) for value in self.guidance)
            latents["generated"] = [sample.to(x0.dtype) for sample in samples]
        rows = {kind: [to_pixels(model, row).cpu() for row in latents[kind]] for kind in latents}
        return rows, to_pixels(model, x0).cpu()

    def _prompt_column(self, model: Any, prompt: Prompt, truth: Tensor) -> Tensor:
        """`truth` is a held-out sample. It lends its shape where the dataset states none, and perhaps a first frame."""
        shape = tuple(truth.shape)
        dataset = self._shown.dataset
        if isinstance(dataset, CaptionedFiles):
            shape = (shape[0], *dataset.full_shape[1 - len(shape) :])
        first_frame = prompt.first_frame(*shape[-2:])
        if first_frame is None and clip_rules_of(model).needs_first_frame:
            first_frame = truth[:, 0]
            shape = (*shape[:2], *first_frame.shape[1:])
        seed = derive_seed("prompt", ascii(prompt.text))
        steps = self.num_sampling_step
        rows = [generate(model, prompt.text, shape, first_frame, value, steps, seed)[None] for value in self.guidance]
        (column,) = grids.columns_of(rows)
        return grids.mark_given_frames(column, int(first_frame is not None))

    # Publishing.

    def _log(self, tag: str, columns: Columns, iteration: int) -> None:
        self.trainer.writer.add_image(tag, grids.make_grid(columns), iteration)
        if grids.has_motion(columns):
            self.trainer.writer.add_video(f"video_{tag}", grids.make_moving_grid(columns)[None], iteration, self.fps)

    def _save(self, tag: str, columns: Columns, iteration: int) -> None:
        rank = "" if comm.is_main_process() else f"_rank{self.trainer.parallel.data_rank}"
        stem = re.sub(r"[^\w-]", "_", f"step_{iteration:08d}_{tag}{rank}")
        folder = Path(self.trainer.cfg.save_path) / "samples"
        write_atomically(folder / f"{stem}.png", media.png(grids.to_bytes(grids.make_grid(columns)).numpy()))
        if grids.has_motion(columns):
            frames = grids.to_bytes(grids.make_moving_grid(columns)).numpy()
            if find_spec("av"):
                write_atomically(folder / f"{stem}.mp4", encode_mp4(frames, self.fps))
            else:
                write_atomically(folder / f"{stem}.gif", media.gif(frames, self.fps))


def _marked(model: object, columns: Columns) -> Columns:
    """With a border on the frames that the model was given. A clip's last latent frame never is."""
    rules = clip_rules_of(model)
    counts = (max(min(rules.given_frames, column.shape[2] - rules.frame_step), 0) for column in columns)
    return [grids.mark_given_frames(column, count) for column, count in zip(columns, counts, strict=True)]


def _refuse_cosmos_settings(save_s3: bool, use_negative_prompt: bool, prompt_type: str) -> None:
    if save_s3:
        raise ConfigError("save_s3=True: grids go to <save_path>/samples. Set save_path='s3://bucket/run' instead.")
    if use_negative_prompt:
        raise ConfigError(
            "use_negative_prompt=True: guidance steers away from what the model's drop_condition returns. Return the "
            "negative prompt's embedding there or, for DiffusersDenoiser, set model.negative_prompt."
        )
    if prompt_type != "t5_xxl":
        raise ConfigError(
            f"prompt_type={prompt_type!r}: the model embeds the prompts, or reads the batch's t5_text_embeddings. "
            "Choose the text encoder in the model, as with model.text_encoder."
        )
