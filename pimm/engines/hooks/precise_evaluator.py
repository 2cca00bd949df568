"""Runs the tester when training has ended."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pimm.checkpoint.weights import load_weights, read_weights
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.engines.build.held_out import check_held_out
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.engines.loop.evaluating import result_is_averaged
from pimm.engines.test import build_tester
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath


@HOOKS.register_module(["PreciseEvaluator", "FinalEvaluator"])
class PreciseEvaluator(HookBase):
    """After training, runs the config's `test` on the run's result, and logs `test/<metric>`.

    The trainer's own weights are put back afterwards.

    Args:
        test_last: Tests the last weights, although there are best ones.
        is_ema: Whether to test the average. None does so if that is the run's result.
    """

    def __init__(self, test_last: bool = False, is_ema: bool | None = None) -> None:
        self.test_last = test_last
        self.tests_ema = is_ema

    def check_setup(self) -> None:
        trainer = self.trainer
        trainer.wants_ema(self.tests_ema)
        if self.tests_ema and self._tests_given_weights() and not trainer.cfg.weight_ema:
            raise ConfigError("test_only=True tests `weight` as it is loaded. For its average, set weight_ema=True.")
        if trainer.is_sharded and trainer.cfg.parallel.get("init") == "meta":
            trainer.logger.warning("PreciseEvaluator tests a whole model on each rank, despite parallel.init='meta'.")
        # Built now, so that a mistake in `data.test` shows before training and not after it.
        self.tester = build_tester(trainer.cfg, trainer.module)
        if (loader := self._loader_of(self.tester)) is not None:
            check_held_out(trainer.cfg, "test", loader.dataset, trainer.feed.read_only_dataset)

    def after_train(self) -> None:
        self._test(self.tester, self._best())

    def rehearse(self) -> None:
        tester = copy.copy(self.tester)
        if self._loader_of(tester) is not None:
            tester.test_loader = copy.copy(tester.test_loader)
            tester.test_loader.max_samples = 1
        self._test(tester, None)

    def _loader_of(self, tester: object) -> EvalLoader | None:
        """An adopted tester has another kind."""
        loader = getattr(tester, "test_loader", None)
        return loader if isinstance(loader, EvalLoader) else None

    def _tests_given_weights(self) -> bool:
        cfg = self.trainer.cfg
        return bool(cfg.test_only and cfg.weight is not None and not self.trainer.global_step)

    def _best(self) -> AnyPath | None:
        cfg = self.trainer.cfg
        if self.test_last or (cfg.test_only and cfg.weight is not None):
            return None
        return self.trainer.best_checkpoint() if self.trainer.run.result() == "best" else None

    def _uses_ema(self) -> bool:
        if self._tests_given_weights():  # Nothing has been averaged in this run.
            return False
        return result_is_averaged(self.trainer.hooks) if self.tests_ema is None else self.tests_ema

    def _test(self, tester: Any, checkpoint: AnyPath | None) -> None:
        trainer = self.trainer
        use_ema = self._uses_ema()
        trainer.logger.info(f"Testing {'the average of ' if use_ema else ''}{checkpoint or 'the last weights'}")
        with (
            trainer.evaluating(use_ema and checkpoint is None, amp=False),
            self._whole_model(checkpoint, use_ema) as model,
        ):
            tester.model = model
            metrics = tester.test()
        trainer.log({f"test/{name}": value for name, value in (metrics or {}).items()})

    @contextmanager
    def _whole_model(self, checkpoint: AnyPath | None, use_ema: bool) -> Iterator[nn.Module]:
        """A model with the weights to test, which each rank can call on its own."""
        trainer = self.trainer
        module = trainer.module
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
