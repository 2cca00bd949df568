"""A held-out loss that depends on the weights alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import nn

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.every_n import EveryN
from pimm.evaluation.loop import evaluate, loss_of
from pimm.parallel.fsdp import gathering_in
from pimm.utils.errors import ConfigError
from pimm.utils.nested import cast_floats
from pimm.utils.registry import Registry
from pimm.utils.seeding import preserved_rng, seed_all

if TYPE_CHECKING:
    from pimm.engines.train import Trainer

#: Where a task registers its `Scoring` of the models that have a `denoise` method, under that name.
SCORINGS = Registry("validation scorings")
_SCORED_METHOD = "denoise"


class Scoring(Protocol):
    """A task's way to score models whose training loss is random, and so no measure. It is built from `**options`."""

    #: The model's methods that it calls in place of `forward`.
    model_methods: Sequence[str]

    def attach(self, hook: "ValLossComputation") -> bool:
        """Called at set-up. Returns whether it scores this run's model."""

    def score(self, model: nn.Module, batch: Any, ids: Sequence[int]) -> np.ndarray:
        """The batch's mean error at each level. The loss is the mean over the levels."""

    def metrics(self, model: nn.Module, errors: Sequence[float]) -> dict[str, float]:
        """Further values to log, from the whole dataset's error at each level."""

    def after_validation(self, iteration: int) -> None: ...


@HOOKS.register_module()
class ValLossComputation(EveryN):
    """Logs the loss on held-out data as `val_loss/reg`, or `val_loss/ema` for the averaged weights.

    A model is scored by the `loss` that it returns in eval mode, weighted by `loss_count`. A denoising model is scored
    by its x0 error at fixed noise levels, with fixed noise. Each sample counts once, on any number of ranks.

    Args:
        every_n: It runs after each `every_n` x `step_size` steps, and after the last. 0 turns it off.
        step_size: See `every_n`.
        val_dataset_name: The entry of `data` to score, which then ends every tag. None is `data.val`.
        batch_size: For each rank. It changes the speed only.
        n_sigmas_for_x0_prediction: The number of noise levels, for a denoising model.
        is_ema: Whether to score the averaged weights. None does so if there are any.
        is_debug: Takes only the first two samples.
        max_eval_samples: Takes the first so many, over all ranks. None takes all.
        select_best: Whether the lowest loss chooses `model_best.pth`. Only one hook may choose.
        run_at_start: Also runs after the first step, as a baseline that cannot become the best.
        barrier_after_run: Makes the ranks wait for each other afterwards.

    The other arguments are those of `EveryNDrawSample`. Given `n_viz_sample`, `guidance`, `num_sampling_step`, `fps` or
    `prompts`, it also draws that hook's grids from its dataset. `do_x0_prediction`, `n_sample_to_save`, `save_s3`,
    `use_negative_prompt` and `prompt_type` concern those grids.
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
        run_at_start: bool = False,
        barrier_after_run: bool = False,
        n_viz_sample: int | None = None,
        guidance: float | Sequence[float] | None = None,
        num_sampling_step: int | None = None,
        fps: float | None = None,
        prompts: Sequence[Any] | None = None,
        do_x0_prediction: bool | None = None,
        n_sample_to_save: int | None = None,
        save_s3: bool | None = None,
        use_negative_prompt: bool | None = None,
        prompt_type: str | None = None,
    ) -> None:
        super().__init__(every_n, step_size, barrier_after_run, run_at_start)
        if batch_size < 1:
            raise ConfigError(f"batch_size={batch_size} must be at least 1.")
        if max_eval_samples is not None and max_eval_samples < 1:
            raise ConfigError(f"max_eval_samples={max_eval_samples} must be at least 1, or None for all.")
        self.val_dataset_name = val_dataset_name
        self.batch_size = batch_size
        self.n_sigmas_for_x0_prediction = n_sigmas_for_x0_prediction
        self.is_ema = is_ema
        self.is_debug = is_debug
        self.max_eval_samples = min(2, max_eval_samples or 2) if is_debug else max_eval_samples
        self.select_best = select_best
        drawing = {
            "n_viz_sample": n_viz_sample,
            "guidance": guidance,
            "num_sampling_step": num_sampling_step,
            "fps": fps,
            "prompts": prompts,
            "do_x0_prediction": do_x0_prediction,
            "n_sample_to_save": n_sample_to_save,
            "save_s3": save_s3,
            "use_negative_prompt": use_negative_prompt,
            "prompt_type": prompt_type,
        }
        options = {name: value for name, value in drawing.items() if value is not None}
        self.scoring: Scoring | None = _build_scoring(options) if options else None

    @property
    def weights_tag(self) -> str:
        return "ema" if self.trainer.wants_ema(self.is_ema) else "reg"

    def suffixed(self, tag: str) -> str:
        return tag if self.val_dataset_name is None else f"{tag}/{self.val_dataset_name}"

    def tag(self, kind: str) -> str:
        return self.suffixed(f"val_{kind}/{self.weights_tag}")

    def check_setup(self) -> None:
        if not self.trainer.cfg.evaluate:
            self.every_n = 0
        self.select_best = self.select_best and self.every_n > 0
        if not self.every_n:
            return
        self._refuse_shared_tags()
        name = self.val_dataset_name or "val"
        self.loader = self.trainer.build_eval_loader(name, self.batch_size, max_samples=self.max_eval_samples)
        if self.scoring is None and callable(getattr(self.trainer.module, _SCORED_METHOD, None)):
            self.scoring = _build_scoring({})
        if self.scoring is not None and not self.scoring.attach(self):
            self.scoring = None

    def _refuse_shared_tags(self) -> None:
        tag = self.tag("loss")
        for other in self.trainer.hooks:
            if other is self:
                return
            if isinstance(other, ValLossComputation) and other.every_n and other.tag("loss") == tag:
                raise ConfigError(f"An earlier hook logs {tag} too. Make them differ, for example in is_ema.")

    def every_n_impl(
        self, trainer: "Trainer", model: nn.Module, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        values = self.validate()
        trainer.log(values)
        line = " ".join(f"{tag}: {value:.6g}" for tag, value in values.items())
        trainer.logger.info(f"Val: [step {iteration}] {line}")
        if self.select_best and not self._is_baseline(iteration):
            trainer.report_metric(self.tag("loss"), values[self.tag("loss")], higher_is_better=False)
        if self.scoring is not None:
            self.scoring.after_validation(iteration)

    def _is_baseline(self, iteration: int) -> bool:
        """Whether only `run_at_start` asks for this validation. Its weights have hardly trained, and do not compete."""
        is_periodic = iteration % (self.every_n * self.step_size) == 0
        return iteration == 1 and not is_periodic and self.trainer.total_steps != 1

    def validate(self) -> dict[str, float]:
        """One pass over the held-out data, and its metrics by tag. All ranks must call it, and all get the result."""
        methods = self.scoring.model_methods if self.scoring else ()
        with evaluating_apart(self.trainer, self.is_ema, methods) as model:
            scores = evaluate(self.loader, partial(self._score, model, model_dtype(model)), self.trainer.parallel)
        samples = int(scores["samples"].weight) if scores else 0
        if "loss" not in scores:
            cause = f"the loss_count of all {samples} samples is 0" if samples else "it is empty"
            raise ConfigError(f"data.{self.val_dataset_name or 'val'} gives no validation loss: {cause}.")
        errors = np.atleast_1d(scores["loss"].mean)
        values = {self.tag("loss"): float(errors.mean()), self.tag("samples"): samples}
        if self.scoring is not None:
            values |= self.scoring.metrics(model, errors.tolist())
        return values

    def _score(self, model: nn.Module, dtype: torch.dtype, batch: MicroBatch) -> dict[str, tuple[Any, Any]]:
        data = with_captions(model, cast_floats(batch.data, dtype))
        counted = {"samples": (1, batch.samples)}
        if self.scoring is not None:
            return counted | {"loss": (self.scoring.score(model, data, batch.ids), batch.samples)}
        outputs = model(data)
        if not isinstance(outputs, Mapping) or outputs.get("loss") is None:
            raise ConfigError(f"{type(model).__name__} returns no 'loss' in eval mode, which ValLossComputation needs.")
        return counted | loss_of(outputs, batch)

    def __getattr__(self, name: str) -> Any:
        """The drawing hook's `x0_pred`, which subclasses written for Cosmos call."""
        if name == "x0_pred" and self.scoring is not None:
            return getattr(self.scoring, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _build_scoring(options: Mapping[str, Any]) -> Scoring:
    return SCORINGS.build({"type": _SCORED_METHOD, **options})


@contextmanager
def evaluating_apart(trainer: "Trainer", is_ema: bool | None, methods: Sequence[str]) -> Iterator[Any]:
    """The model in eval mode, with the chosen weights. What it draws in here is fixed, and leaves no trace outside.

    Its `methods` gather sharded parameters, as `forward` does.
    """
    try:
        with preserved_rng(), trainer.evaluating(trainer.wants_ema(is_ema)) as model, gathering_in(model, methods):
            seed_all(0)
            yield model
    finally:
        if trainer.device.type == "cuda":
            torch.cuda.empty_cache()


def model_dtype(model: nn.Module) -> torch.dtype:
    """The dtype of the first floating parameter that trains, else of the first of all, else float32."""
    floating = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    trained = [parameter for parameter in floating if parameter.requires_grad]
    return next((parameter.dtype for parameter in trained + floating), torch.float32)


def with_captions(model: object, batch: Any) -> Any:
    """`batch` with its `prompt` also under the model's `input_caption_key`, which is "ai_caption" by default."""
    if not isinstance(batch, Mapping) or "prompt" not in batch:
        return batch
    key = getattr(model, "input_caption_key", "ai_caption")
    return batch if key in batch else {**batch, key: batch["prompt"]}
