"""A held-out loss that depends on the weights alone."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.builder import HOOKS
from pimm.evaluation.loop import evaluate, loss_of
from pimm.tasks.diffusion.hooks.draw_sample import EveryNDrawSample
from pimm.tasks.diffusion.models.protocol import is_denoising, validation_sigmas, with_captions, x0_and_condition
from pimm.tasks.diffusion.models.scoring import model_dtype, predict_x0
from pimm.utils.errors import ConfigError
from pimm.utils.nested import cast_floats

_DRAWING_ARGUMENTS = {"n_viz_sample", "guidance", "num_sampling_step", "fps"}


@HOOKS.register_module()
class ValLossComputation(EveryNDrawSample):
    """Logs the loss on `data.val`, or on the entry of `data` that `val_dataset_name` names.

    A denoising model is scored by its x0 error at fixed noise levels, and any other by its `loss` weighted by
    `loss_count`. Each of the first `max_eval_samples` counts once, on any number of ranks. `batch_size` is per rank.
    Given `n_viz_sample`, `guidance`, `num_sampling_step` or `fps`, it also draws its base's grids from that dataset.
    """

    draws_random = False
    evaluates = True

    def __init__(
        self,
        every_n: int,
        step_size: int = 1,
        val_dataset_name: str | None = None,
        batch_size: int = 1,
        n_sigmas_for_x0_prediction: int = 4,
        is_ema: bool | None = None,
        is_debug: bool = False,
        max_eval_samples: int | None = 100,
        select_best: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            every_n, step_size, n_sigmas_for_x0_prediction=n_sigmas_for_x0_prediction, is_ema=is_ema, **kwargs
        )
        if batch_size < 1:
            raise ConfigError(f"batch_size={batch_size} must be at least 1.")
        if max_eval_samples is not None and max_eval_samples < 1:
            raise ConfigError(f"max_eval_samples={max_eval_samples} must be at least 1, or None for all.")
        self.val_dataset_name = val_dataset_name
        self.batch_size = batch_size
        self.is_debug = is_debug
        self.max_eval_samples = min(2, max_eval_samples or 2) if is_debug else max_eval_samples
        self.select_best = select_best
        self._draws = bool(_DRAWING_ARGUMENTS & kwargs.keys())
        if not self.do_x0_prediction and not self._draws:
            raise ConfigError("do_x0_prediction=False concerns the grids, and this hook draws none. Remove it.")

    def _suffixed(self, tag: str) -> str:
        return tag if self.val_dataset_name is None else f"{tag}/{self.val_dataset_name}"

    def _tag(self, kind: str) -> str:
        return self._suffixed(f"val_{kind}/{self.weights_tag}")

    def check_setup(self) -> None:
        if not self.trainer.cfg.evaluate:
            self.every_n = 0
        self.select_best = self.select_best and self.every_n > 0
        if self.every_n:
            self._check_place()
            name = self.val_dataset_name or "val"
            self.loader = self.trainer.build_eval_loader(name, self.batch_size, max_samples=self.max_eval_samples)
            if self._draws:
                self._prepare_drawing(name)

    def every_n_impl(
        self, trainer: Any, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        values = self.validate()
        trainer.log(values)
        trainer.logger.info(f"Val: [step {iteration}] " + " ".join(f"{tag}: {v:.6g}" for tag, v in values.items()))
        if self.select_best:
            trainer.report_metric(self._tag("loss"), values[self._tag("loss")], higher_is_better=False)
        if self._draws:
            self._draw(trainer, iteration)

    def validate(self) -> dict[str, float]:
        """One pass over the held-out data, and its figures by tag. All ranks must call it, and all get the result."""
        with self._evaluating(self.trainer) as model:
            sigmas = validation_sigmas(model, self.n_sigmas_for_x0_prediction) if is_denoising(model) else []
            scores = evaluate(self.loader, partial(_score, model, model_dtype(model), sigmas), self.trainer.parallel)
        samples = int(scores["samples"].weight) if scores else 0
        if "loss" not in scores:
            cause = f"the loss_count of all {samples} samples is 0" if samples else "it is empty"
            raise ConfigError(f"data.{self.val_dataset_name or 'val'} gives no validation loss: {cause}.")
        values = {self._tag("loss"): float(np.mean(scores["loss"].mean)), self._tag("samples"): samples}
        for sigma, error in zip(sigmas, np.atleast_1d(scores["loss"].mean).tolist(), strict=False):
            values[self._suffixed(f"val_mse_{self.weights_tag}/Sigma{sigma:.5f}")] = error
        return values


def _score(model: Any, dtype: torch.dtype, sigmas: list[float], batch: MicroBatch) -> dict[str, Any]:
    """The model's own loss or, given noise levels, the mean x0 error at each."""
    data, counted = with_captions(model, cast_floats(batch.data, dtype)), {"samples": (1, batch.samples)}
    if not sigmas:
        outputs = model(data)
        if not isinstance(outputs, Mapping) or outputs.get("loss") is None:
            raise ConfigError(f"{type(model).__name__} returns no 'loss' in eval mode, which ValLossComputation needs.")
        return counted | loss_of(outputs, batch)
    x0, condition = x0_and_condition(model, data)
    if batch.samples and len(x0) != batch.samples:
        raise ValueError(f"get_x0_and_condition gave {len(x0)} rows of x0 for a batch of {batch.samples} samples.")
    ids = batch.ids if batch.samples else range(len(x0))
    errors = torch.stack([error for _, error in predict_x0(model, x0, condition, ids, sigmas)])
    return counted | {"loss": (errors.cpu().double().mean(dim=1), len(x0))}
