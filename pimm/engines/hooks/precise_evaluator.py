"""Runs the tester when training has ended."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pimm.checkpoint.weights import load_weights, read_weights
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.engines.test import build_tester
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath


@HOOKS.register_module(["PreciseEvaluator", "FinalEvaluator"])
class PreciseEvaluator(HookBase):
    """After training, runs `cfg.test` on the best weights, or with `test_last` on the last. Logs `test/<figure>`.

    `is_ema=None` tests the average if that is what chose the best. The trainer's own weights are put back afterwards.
    """

    def __init__(self, test_last: bool = False, is_ema: bool | None = None) -> None:
        self.test_last = test_last
        self.is_ema = is_ema

    def check_setup(self) -> None:
        self.trainer.wants_ema(self.is_ema)
        if self.is_ema and self._tests_given_weights() and not self.trainer.cfg.weight_ema:
            raise ConfigError("test_only=True tests `weight` as it is loaded. For its average, set weight_ema=True.")
        if self.trainer.parallel.is_sharded and self.trainer.cfg.parallel.get("init") == "meta":
            self.trainer.logger.warning(
                "PreciseEvaluator tests a whole model on each rank, despite parallel.init='meta'."
            )
        # Built now, so that a mistake in `data.test` shows before training and not after it.
        self.tester = build_tester(self.trainer.cfg, self.trainer.module)

    def after_train(self) -> None:
        self._test(self.tester, self._best())

    def rehearse(self) -> None:
        tester = copy.copy(self.tester)
        if isinstance(getattr(tester, "test_loader", None), EvalLoader):
            tester.test_loader = copy.copy(tester.test_loader)
            tester.test_loader.max_samples = 1
        self._test(tester, None)

    def _tests_given_weights(self) -> bool:
        cfg = self.trainer.cfg
        return bool(cfg.test_only and cfg.weight is not None and not self.trainer.global_step)

    def _best(self) -> AnyPath | None:
        cfg = self.trainer.cfg
        if self.test_last or (cfg.test_only and cfg.weight is not None):
            return None
        best = self.trainer.best_checkpoint()
        if best is None:
            self.trainer.logger.warning("No best checkpoint was saved, so the last weights are tested.")
        return best

    def _uses_ema(self) -> bool:
        if self._tests_given_weights():  # Nothing has been averaged in this run.
            return False
        chooser = next((hook for hook in self.trainer.hooks if hook.select_best is True), None)
        return self.trainer.wants_ema(getattr(chooser, "is_ema", False) if self.is_ema is None else self.is_ema)

    def _test(self, tester: Any, checkpoint: AnyPath | None) -> None:
        trainer, use_ema = self.trainer, self._uses_ema()
        trainer.logger.info(f"Testing {'the average of ' if use_ema else ''}{checkpoint or 'the weights as they are'}")
        with (
            trainer.evaluating(use_ema and checkpoint is None, amp=False),
            self._whole_model(checkpoint, use_ema) as model,
        ):
            tester.model = model
            figures = tester.test()
        trainer.log({f"test/{name}": value for name, value in (figures or {}).items()})

    @contextmanager
    def _whole_model(self, checkpoint: AnyPath | None, use_ema: bool) -> Iterator[nn.Module]:
        """A model with the weights to test, which each rank can call on its own."""
        trainer, module = self.trainer, self.trainer.module
        if checkpoint is None and not trainer.parallel.is_sharded:
            yield module
            return
        live = trainer.parallel.full_state_dict(module)
        model = trainer.build_model().to(trainer.device) if trainer.parallel.is_sharded else module
        try:
            load_weights(model, live if checkpoint is None else read_weights(checkpoint, use_ema), strict=True)
            yield model
        finally:
            if model is module:
                module.load_state_dict(live)
