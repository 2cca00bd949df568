"""Segments cloud files with a trained run."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pimm.datasets.collate import build_collate
from pimm.datasets.loading.device import to_device
from pimm.engines.build.setup import default_setup
from pimm.engines.run.tested import load_tested_model
from pimm.parallel.parallel import pick_device
from pimm.tasks.points.data.fields import Fields
from pimm.tasks.points.data.scan import Scan
from pimm.tasks.points.testers.fragments import on_stored_points, score_points
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, replacing
from pimm.utils.progress import track
from pimm.utils.seeding import derive_seed, seed_all


class Predictor:
    """The model that `pimm test` would test, with the transforms of `data.test`, or else of `data.val`."""

    def __init__(self, cfg: Any) -> None:
        self.cfg = default_setup(cfg)
        self.like = self.cfg.data.get("test") or self.cfg.data.get("val")
        if self.like is None:
            raise ConfigError("The run has neither data.test nor data.val, whose transforms prepare a cloud. Add one.")
        self.like = self.like["datasets"][0] if "datasets" in self.like else self.like
        self.device = pick_device(self.cfg)
        self.model = load_tested_model(self.cfg).to(self.device).eval()
        self._collate = build_collate(self.cfg.data.get("collate"), None)

    def predict_file(
        self, source: AnyPath, target: Path, fields: Fields, tile_points: int | None, is_colored: bool
    ) -> np.ndarray:
        """Write `source` to `target` with its prediction, whole or not at all. Returns each point's class."""
        scan = Scan(source, self.like, fields, tile_points)
        classes = np.empty(len(scan.cloud["coord"]), dtype=np.int32)
        for number in track(range(len(scan)), len(scan), "Predicting tiles"):
            seed_all(derive_seed(self.cfg.seed, "predict", number))
            cloud, rows = scan[number], scan.tiles[number]
            scores = score_points(cloud, source.name, self._logits, self.cfg.batch_size_test_per_gpu)
            found = on_stored_points(cloud, scores.argmax(dim=1).cpu())
            if len(found) != len(rows):
                raise ConfigError(
                    f"The run's transforms keep {len(found)} of {len(rows)} points of {source}, and each needs a "
                    "class. Put Copy before their GridSample, give it return_inverse=True, and remove any crop."
                )
            classes[rows] = found.numpy()
        with replacing(target) as partial:
            scan.write(partial, classes, is_colored)
        return classes

    @torch.no_grad()
    def _logits(self, fragments: list[Any]) -> Tensor:
        with torch.autocast(self.device.type, getattr(torch, self.cfg.amp_dtype), bool(self.cfg.eval_amp)):
            outputs = self.model(to_device(self._collate(fragments), self.device))
        if "seg_logits" not in outputs:
            raise ConfigError("The run's model returns no 'seg_logits', so it does not segment clouds.")
        return outputs["seg_logits"]
