"""How `ValLossComputation` scores a denoising model: by its x0 error at fixed noise levels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from pimm.engines.hooks.val_loss import SCORINGS, ValLossComputation
from pimm.tasks.diffusion.hooks.draw_sample import MODEL_METHODS, EveryNDrawSample
from pimm.tasks.diffusion.models.protocol import clip_rules_of, is_denoising, validation_sigmas, x0_and_condition
from pimm.tasks.diffusion.models.scoring import predict_x0
from pimm.utils.errors import ConfigError

_DRAWING_ARGUMENTS = {"n_viz_sample", "guidance", "num_sampling_step", "fps", "prompts"}


@SCORINGS.register_module("denoise")
class DenoiserValidation(EveryNDrawSample):
    """A `Scoring`. Given one of the drawing arguments, it also draws its base's grids from the hook's dataset."""

    model_methods = MODEL_METHODS

    def __init__(self, **options: Any) -> None:
        super().__init__(every_n=0, **options)
        self._draws = bool(_DRAWING_ARGUMENTS & options.keys())
        if not self.do_x0_prediction and not self._draws:
            raise ConfigError("do_x0_prediction=False concerns the grids, and this hook draws none. Remove it.")

    def attach(self, hook: ValLossComputation) -> bool:
        self._hook = hook
        self.trainer = hook.trainer
        self.is_ema = hook.is_ema
        self.set_levels(hook.n_sigmas_for_x0_prediction)
        if self._draws:
            self.prepare_drawing(hook.val_dataset_name or "val")
        return is_denoising(self.trainer.module)

    def tag(self, kind: str) -> str:
        return self._hook.tag(kind)

    def score(self, model: Any, batch: Any, ids: Sequence[int]) -> np.ndarray:
        """A filler has no `ids`."""
        x0, condition = x0_and_condition(model, batch)
        if ids and len(x0) != len(ids):
            raise ValueError(f"get_x0_and_condition gave {len(x0)} rows of x0 for a batch of {len(ids)} samples.")
        sigmas = validation_sigmas(model, self.n_sigmas_for_x0_prediction)
        errors = torch.stack([error for _, error in predict_x0(model, x0, condition, ids or range(len(x0)), sigmas)])
        return errors.cpu().double().mean(dim=1).numpy()

    def metrics(self, model: nn.Module, errors: Sequence[float]) -> dict[str, float]:
        sigmas = validation_sigmas(model, self.n_sigmas_for_x0_prediction)
        tags = [self._hook.suffixed(f"val_mse_{self.weights_tag}/Sigma{sigma:.5f}") for sigma in sigmas]
        values = dict(zip(tags, errors, strict=True))
        if given_frames := clip_rules_of(model).given_frames:
            values[self.tag("given_frames")] = given_frames
        return values

    def after_validation(self, iteration: int) -> None:
        if self._draws:
            self.draw(iteration)
