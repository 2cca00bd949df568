"""Scores stored weights with a config's evaluators, for `pimm eval`. No run's folder is written to or locked."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from pimm.checkpoint.weights import EMA_KEY, load_weights, read_weights_for
from pimm.engines.train import build_trainer
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath

logger = logging.getLogger("pimm")


def score_checkpoints(cfg: Any, checkpoints: Sequence[AnyPath]) -> Iterator[tuple[AnyPath, dict[str, float]]]:
    """Each checkpoint with its figures by tag. All ranks call this together."""
    cfg.update(save_path=None, resume=False, overwrite=False, weight=None, weight_ema=False, evaluate=True)
    trainer = build_trainer(cfg)
    try:
        # A user's evaluator that has no `validate` is taken to log its figures after a round.
        others = [
            hook
            for hook in trainer.hooks
            if hook.evaluates and not hasattr(hook, "validate") and not is_builtin(type(hook))
        ]
        for hook in trainer.hooks:
            if hook.evaluates:
                hook.before_train()
        for number, path in enumerate(checkpoints):
            _load(trainer, path)
            trainer.logs.open_row(trainer.logs.step + 1 + number)
            figures = trainer.run_evaluators()
            for hook in others:
                hook.after_epoch()
            trainer.flush_pending()
            if not (figures := trainer.logs.state_dict()["values"] | figures):
                raise ConfigError(
                    "No hook of the config gives a figure. Add an evaluator, such as AnswerEvaluator, or a hook with "
                    "evaluates = True and a validate() that returns its figures by tag."
                )
            yield path, figures
    finally:
        trainer.close()


def _load(trainer: Any, path: AnyPath) -> None:
    read = partial(read_weights_for, trainer.module, path, allow_pickle=trainer.cfg.allow_pickle, in_place=False)
    state = read(ema=False)
    load_weights(trainer.module, state, strict=True)
    if trainer.ema is not None:
        try:
            state = read(ema=True)
        except ConfigError:
            logger.warning(f"{path} holds no averaged weights, so its plain weights are scored in their place.")
        trainer.ema.load_state_dict({"updates": 0, EMA_KEY: state})
