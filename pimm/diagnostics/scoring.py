"""Scores stored weights with a config's evaluators, for `pimm eval`. No run's folder is written to or locked."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing

from pimm.checkpoint.weights import EMA_KEY, load_weights, read_weights_for
from pimm.config import Config
from pimm.engines.loop.evaluating import Validating
from pimm.engines.train import Trainer, build_trainer
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath
from pimm.utils.records import recording

logger = logging.getLogger("pimm")


def score_checkpoints(
    cfg: Config, checkpoints: Sequence[AnyPath], ema: bool | None = None
) -> Iterator[tuple[AnyPath, dict[str, float]]]:
    """Each checkpoint with its metrics by tag. All ranks call this together.

    With `ema`, every evaluator gets the averaged weights, or the live ones. With None, each gets what it asks for.
    """
    cfg.update(save_path=None, resume=False, overwrite=False, weight=None, weight_ema=False, evaluate=True)
    with closing(build_trainer(cfg)) as trainer:
        with recording(trainer.run.records):
            for hook in trainer.hooks:
                if hook.evaluates:
                    hook.before_train()
        for path in checkpoints:
            with recording(trainer.run.records):
                _load(trainer, path, ema)
                metrics = _score(trainer)
            yield path, metrics


def _score(trainer: Trainer) -> dict[str, float]:
    logs = trainer.metrics.logs
    logs.open_row(logs.step + 1)
    metrics = trainer.run_evaluators()
    for hook in trainer.hooks:
        # A user's evaluator that has no `validate` is taken to log its metrics after a round.
        if hook.evaluates and not isinstance(hook, Validating) and not is_builtin(type(hook)):
            hook.after_epoch()
    trainer.flush_pending()
    metrics = logs.state_dict()["values"] | metrics
    if not metrics:
        raise ConfigError(
            "No hook of the config gives a metric. Add an evaluator, such as AnswerEvaluator, or a hook with "
            "evaluates = True and a validate() that returns its metrics by tag."
        )
    return metrics


def _load(trainer: Trainer, path: AnyPath, ema: bool | None) -> None:
    module = trainer.module
    allow_pickle = trainer.cfg.allow_pickle
    state = read_weights_for(module, path, bool(ema), allow_pickle, in_place=False)
    load_weights(module, state, strict=True)
    if trainer.ema is None:
        return
    if ema is None:
        try:
            state = read_weights_for(module, path, True, allow_pickle, in_place=False)
        except ConfigError:
            logger.info(f"{path} holds no averaged weights, so its live ones are scored.")
    trainer.ema.load_state_dict({"updates": 0, EMA_KEY: state})
