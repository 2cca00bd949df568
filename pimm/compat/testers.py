"""Runs Pointcept's testers on the weights that `pimm test` picks, and keeps their figures."""

import inspect
import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from pimm.engines.build.setup import default_setup
from pimm.engines.hooks.adopted import CudaMeans
from pimm.engines.run.tested import load_tested_model
from pimm.engines.test import write_metrics
from pimm.parallel.parallel import pick_device
from pimm.utils import comm
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all


class _ResultLine(logging.Handler):
    """These testers return nothing. They log a line such as "Val result: mAP/AP50/AP25 0.3/0.5/0.7."."""

    def __init__(self) -> None:
        super().__init__()
        self.figures: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if match := re.fullmatch(r"Val result: (.+) ((?:(?:[\d.]*\d|nan)/?)+)\.?", record.getMessage()):
            names = match[1].replace(" ", "_").split("/")
            values = map(float, match[2].split("/"))
            self.figures = dict(zip(names, values, strict=False))


class AdoptedTester:
    """One of Pointcept's testers, of the class `kind`, behind the interface of pimm's."""

    def __init__(self, kind: type, cfg: Any, model: nn.Module | None = None, **arguments: Any) -> None:
        self.cfg = default_setup(cfg)
        self.device = pick_device(self.cfg)
        self.model = load_tested_model(self.cfg) if model is None else model
        self.tester = kind(cfg=self.cfg, model=self.model, **arguments)

    def test(self) -> dict[str, float]:
        """The figures of the tester's last result line. All ranks call this together."""
        result = _ResultLine()
        folder = Path(self.cfg.save_path).expanduser() / "result"
        folder.mkdir(parents=True, exist_ok=True)
        self.tester.model = self.model
        self.tester.logger.addHandler(result)
        try:
            with preserved_rng(), CudaMeans(self.device):
                seed_all(derive_seed(self.cfg.seed, "test"))
                self.tester.test()
        finally:
            self.tester.logger.removeHandler(result)
        figures = comm.broadcast(result.figures)
        comm.on_main(write_metrics, folder, figures)
        return figures


class AdoptedTesters:
    """Pointcept's registry of testers, as pimm's can adopt it."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry

    @property
    def module_dict(self) -> dict[str, Any]:
        return {name: _builder(kind) for name, kind in self._registry.module_dict.items()}


def _builder(kind: type) -> Any:
    """Builds the adapter, and shows the tester's name and arguments to the checks of a config."""
    build: Any = partial(AdoptedTester, kind)
    build.__signature__ = inspect.signature(kind)
    build.__doc__ = kind.__doc__
    build.__name__ = kind.__name__
    build.__module__ = kind.__module__
    return build
