"""Pictures of what a denoising model has learnt."""

import numbers
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.every_n import EveryN, warn_if_never_due
from pimm.parallel.fsdp import gathering_in
from pimm.tasks.diffusion.grids import make_grid, make_moving_grid, to_bytes
from pimm.tasks.diffusion.models.protocol import is_denoising, validation_sigmas, with_captions, x0_and_condition
from pimm.tasks.diffusion.models.sampling import heun_sample
from pimm.tasks.diffusion.models.scoring import fixed_noise, model_dtype, predict_x0
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import write_atomically
from pimm.utils.nested import cast_floats
from pimm.utils.seeding import preserved_rng, seed_all
from pimm.utils.video import encode_mp4
from pimm.writers import media

_MODEL_METHODS = ("get_x0_and_condition", "get_data_and_condition", "denoise", "drop_condition", "decode")


@HOOKS.register_module()
class EveryNDrawSample(EveryN):
    """Draws grids of x0 predictions per noise level, and of samples per guidance value, with the ground truth last.

    The columns are always the first `n_viz_sample` of `data.val` (else of `data.train`), with the same noise. Grids go
    to `<save_path>/samples/` and to the writers. It also logs the x0 error on the step's own batch.
    `is_ema=None` uses the averaged weights if there are any. Each of the first `n_sample_to_save` ranks writes grids of
    its own columns to the folder. The last three arguments are Cosmos's, and say what takes their place.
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
        fps: int = 8,
        barrier_after_run: bool = False,
        run_at_start: bool = False,
        n_sample_to_save: int = 1,
        save_s3: bool = False,
        use_negative_prompt: bool = False,
        prompt_type: str = "t5_xxl",
    ) -> None:
        super().__init__(every_n, step_size, barrier_after_run, run_at_start)
        _refuse_cosmos_settings(save_s3, use_negative_prompt, prompt_type)
        if n_sample_to_save < 0:
            raise ConfigError(f"n_sample_to_save={n_sample_to_save} must be at least 0.")
        self.n_sample_to_save = n_sample_to_save
        self.n_viz_sample = _at_least_one("n_viz_sample", n_viz_sample)
        self.do_x0_prediction = do_x0_prediction
        self.n_sigmas_for_x0_prediction = _at_least_one("n_sigmas_for_x0_prediction", n_sigmas_for_x0_prediction)
        self.guidance = list(guidance) if isinstance(guidance, Sequence) else [guidance]
        if not all(isinstance(value, numbers.Real) for value in self.guidance):
            raise ConfigError(f"guidance={guidance!r} must be a list of numbers.")
        if not self.guidance and not do_x0_prediction:
            raise ConfigError("guidance is empty and do_x0_prediction=False, which leaves nothing to draw.")
        self.num_sampling_step = _at_least_one("num_sampling_step", num_sampling_step)
        self.is_ema = is_ema
        self.fps = _at_least_one("fps", fps)

    @property
    def weights_tag(self) -> str:
        return "ema" if self.trainer.wants_ema(self.is_ema) else "reg"

    def _tag(self, kind: str) -> str:
        return f"{kind}/{self.weights_tag}"

    def check_setup(self) -> None:
        if self.every_n:
            self._check_place()
            has_val = self.trainer.cfg.data.get("val") is not None and self.trainer.cfg.evaluate
            self._prepare_drawing("val" if has_val else "train")

    def _check_place(self) -> None:
        """Refuse the tags of an earlier hook, and warn if the run ends before this one is due."""
        tag = self._tag("loss" if self.evaluates else "generated")
        if not self.run_at_start:
            warn_if_never_due(self, "every_n", self.every_n * self.step_size)
        for other in self.trainer.hooks:
            if other is self:
                return
            if isinstance(other, EveryNDrawSample) and other.every_n and other._tag("") == self._tag(""):
                raise ConfigError(f"An earlier hook logs {tag} too. Make them differ, for example in is_ema.")

    def _prepare_drawing(self, dataset_name: str) -> None:
        model = self.trainer.module
        if not is_denoising(model):
            raise ConfigError(f"Drawing needs a model with get_x0_and_condition and denoise, unlike {_name(model)}.")
        if any(self.guidance) and not hasattr(model, "drop_condition"):
            raise ConfigError(f"guidance={self.guidance} needs {_name(model)}.drop_condition. Or set guidance=[0].")
        # One batch for each rank. The ranks take a stream's samples in turn.
        most = self.n_viz_sample * self.trainer.parallel.data_size
        self._shown = self.trainer.build_eval_loader(dataset_name, self.n_viz_sample, max_samples=most)

    @contextmanager
    def _evaluating(self, trainer: Any) -> Iterator[Any]:
        """The model with the chosen weights. Whatever it draws in here is fixed, and leaves no trace outside."""
        try:
            evaluating = trainer.evaluating(trainer.wants_ema(self.is_ema))
            with preserved_rng(), evaluating as model, gathering_in(model, _MODEL_METHODS):
                seed_all(0)
                yield model
        finally:
            if trainer.device.type == "cuda":
                torch.cuda.empty_cache()

    def _inputs(self, trainer: Any, model: Any, batch: Any) -> Any:
        return with_captions(model, cast_floats(trainer.to_device(batch), model_dtype(model)))

    def x0_pred(
        self, trainer: Any, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The grid (3, H, W) of x0 predictions for `data_batch`, the mean squared error at each level, and the levels.

        All ranks must call it. A sample's noise follows its place in the batch.
        """
        with self._evaluating(trainer) as module:
            x0, condition = x0_and_condition(module, self._inputs(trainer, module, data_batch))
            rows, errors, sigmas = self._x0_rows(module, x0, condition)
        return make_grid(rows), errors, torch.tensor(sigmas, dtype=torch.float64)

    def _x0_rows(self, model: Any, x0: Tensor, condition: Any) -> tuple[list[Tensor], Tensor, list[float]]:
        sigmas = validation_sigmas(model, self.n_sigmas_for_x0_prediction)
        rows, errors = [], []
        for prediction, error in predict_x0(model, x0, condition, range(len(x0)), sigmas):
            rows.append(self._pixels(model, prediction))
            errors.append(error.mean())
        return [*rows, self._pixels(model, x0)], torch.stack(errors), sigmas

    def _pixels(self, model: Any, x0: Tensor) -> Tensor:
        shown = x0[: self.n_viz_sample]
        return model.decode(shown) if hasattr(model, "decode") else shown

    def every_n_impl(
        self, trainer: Any, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        is_video = self._draw(trainer, iteration)
        if self.do_x0_prediction:
            _, errors, sigmas = self.x0_pred(trainer, model, data_batch, output_batch, loss, iteration)
            prefix = f"x0_pred_mse_{self.weights_tag}_{'video' if is_video else 'image'}"
            trainer.log({f"{prefix}/Sigma{s:.5f}": error for s, error in zip(sigmas.tolist(), errors, strict=True)})

    def _draw(self, trainer: Any, iteration: int) -> bool:
        """Make and publish the grids, and say whether they show video. All ranks must call it."""
        grids = {}
        with self._evaluating(trainer) as model:
            batches = list(self._shown.batches())
            if not batches:
                raise ConfigError("The dataset to draw from is empty.")
            x0, condition = x0_and_condition(model, self._inputs(trainer, model, batches[0].data))
            if self.do_x0_prediction:
                grids["x0_pred"] = self._x0_rows(model, x0, condition)[0]
            if self.guidance:
                noise = fixed_noise(x0, range(len(x0))).to(x0.dtype)
                samples = [heun_sample(model, noise, condition, g, self.num_sampling_step) for g in self.guidance]
                grids["generated"] = [self._pixels(model, row.to(x0.dtype)) for row in (*samples, x0)]
        ranks = trainer.parallel.data
        for kind, rows in grids.items():
            if comm.is_main_process():
                self._log(trainer, self._tag(kind), rows, iteration)
            if ranks.is_first_copy and ranks.rank < self.n_sample_to_save and batches[0].samples:
                self._save(trainer, self._tag(kind), rows, iteration)
        return all(_is_video(rows) for rows in grids.values())

    def _log(self, trainer: Any, tag: str, rows: list[Tensor], iteration: int) -> None:
        trainer.writer.add_image(tag, make_grid(rows), iteration)
        if _is_video(rows):
            trainer.writer.add_video(f"video_{tag}", make_moving_grid(rows)[None], iteration, self.fps)

    def _save(self, trainer: Any, tag: str, rows: list[Tensor], iteration: int) -> None:
        rank = "" if comm.is_main_process() else f"_rank{trainer.parallel.data_rank}"
        stem = re.sub(r"[^\w-]", "_", f"step_{iteration:08d}_{tag}{rank}")
        folder = Path(trainer.cfg.save_path) / "samples"
        write_atomically(folder / f"{stem}.png", media.png(to_bytes(make_grid(rows)).numpy()))
        if _is_video(rows):
            clip = make_moving_grid(rows)
            suffix, encode = ("mp4", encode_mp4) if find_spec("av") else ("gif", media.gif)
            write_atomically(folder / f"{stem}.{suffix}", encode(to_bytes(clip).numpy(), self.fps))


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


def _is_video(rows: list[Tensor]) -> bool:
    return rows[0].ndim == 5 and rows[0].shape[2] > 1


def _at_least_one(name: str, value: int) -> int:
    if value < 1:
        raise ConfigError(f"{name}={value} must be at least 1.")
    return value


def _name(model: Any) -> str:
    return type(model).__name__
