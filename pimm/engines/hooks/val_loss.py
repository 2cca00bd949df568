"""A held-out loss that depends on the weights alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pimm.datasets.batches import MicroBatch
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.draw_sample import EveryNDrawSample
from pimm.engines.inference import cast_floats, model_dtype
from pimm.models.diffusion.protocol import is_denoising, validation_sigmas, with_captions
from pimm.models.diffusion.scoring import predict_x0
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.events import to_numbers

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
            totals = self._totals(model, sigmas)
        samples, count, *sums = comm.all_reduce(totals).tolist()
        if not count:
            cause = f"the loss_count of all {samples:.0f} samples is 0" if samples else "it is empty"
            raise ConfigError(f"data.{self.val_dataset_name or 'val'} gives no validation loss: {cause}.")
        values = {self._tag("loss"): sum(sums) / len(sums) / count, self._tag("samples"): int(samples)}
        for sigma, total in zip(sigmas, sums, strict=False):
            values[self._suffixed(f"val_mse_{self.weights_tag}/Sigma{sigma:.5f}")] = total / count
        return values

    def _totals(self, model: Any, sigmas: list[float]) -> Tensor:
        """This rank's samples, their count of items, and the summed loss or the summed error at each level."""
        dtype, samples = model_dtype(model), 0
        scores: list[Any] = []
        for batch in self.loader.batches():
            data = with_captions(model, cast_floats(self.trainer.to_device(batch.data), dtype))
            score = _x0_errors(model, data, batch, sigmas) if sigmas else _loss_and_count(model, data, batch)
            if batch.samples:
                samples += batch.samples
                scores.append(score)
        sums = (_sum_errors if sigmas else _sum_losses)(scores) if scores else [0] * (1 + max(len(sigmas), 1))
        return torch.tensor([samples, *sums], dtype=torch.float64)


def _x0_errors(model: Any, data: Any, batch: MicroBatch, sigmas: list[float]) -> Tensor:
    """(levels, B)."""
    x0, condition = model.get_x0_and_condition(data)
    if batch.samples and len(x0) != batch.samples:
        raise ValueError(f"get_x0_and_condition gave {len(x0)} rows of x0 for a batch of {batch.samples} samples.")
    ids = batch.ids if batch.samples else range(len(x0))
    return torch.stack([error for _, error in predict_x0(model, x0, condition, ids, sigmas)])


def _sum_errors(scores: list[Tensor]) -> list[float]:
    errors = torch.cat(scores, dim=1).cpu().double()
    return [errors.shape[1], *errors.sum(dim=1).tolist()]


def _loss_and_count(model: Any, data: Any, batch: MicroBatch) -> tuple[Any, Any]:
    outputs = model(data)
    if not isinstance(outputs, Mapping) or outputs.get("loss") is None:
        raise ConfigError(f"{type(model).__name__} returns no 'loss' in eval mode, which ValLossComputation needs.")
    loss = outputs["loss"]  # On a GPU it stays there until the pass ends, so that no batch waits for the device.
    return loss.item() if getattr(loss, "is_cpu", False) else loss, outputs.get("loss_count", batch.samples)


def _sum_losses(scores: list[tuple[Any, Any]]) -> list[float]:
    losses, counts = map(to_numbers, zip(*scores, strict=True))
    # A mean over nothing may be NaN, and counts for nothing.
    return [sum(counts), sum(float(loss) * count for loss, count in zip(losses, counts, strict=True) if count > 0)]
