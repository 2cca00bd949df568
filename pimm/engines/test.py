"""Testers score a trained model on `data.test`, and write its predictions to `<save_path>/result/`."""

from typing import Any

from torch import nn

from pimm.engines.testers.base import RESULT_VERSION, TESTERS, TesterBase
from pimm.engines.testers.classification import ClsTester, ClsVotingTester
from pimm.engines.testers.segmentation import SemSegTester
from pimm.utils.errors import ConfigError

__all__ = ["RESULT_VERSION", "TESTERS", "ClsTester", "ClsVotingTester", "SemSegTester", "TesterBase", "build_tester"]


def build_tester(cfg: Any, model: nn.Module | None = None) -> Any:
    """The tester that `cfg.test` names. Without `model`, it builds one and loads the weights to test."""
    if cfg.test is None:
        raise ConfigError("test=None names no tester. Set test=dict(type='SemSegTester') or 'ClsTester'.")
    if problems := TESTERS.problems(cfg.test, "test", ["cfg", "model"]):
        raise ConfigError("\n".join(problems))
    arguments = {key: cfg.test[key] for key in cfg.test if key != "type"}
    return TESTERS.resolve(cfg.test["type"])(cfg=cfg, model=model, **arguments)
