"""Classifies every point of a scan with a trained model, for `pimm predict` and `pimm.load_predictor`."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pimm.config import Config
from pimm.datasets.collate import build_collate
from pimm.datasets.loading.device import to_device
from pimm.evaluation.predictor import PREDICTORS, Predictor
from pimm.evaluation.trained import TrainedModel
from pimm.tasks.points import delivery
from pimm.tasks.points.classified import Classified
from pimm.tasks.points.data.fields import Fields
from pimm.tasks.points.data.formats import CloudFile
from pimm.tasks.points.data.formats.memory import ArrayCloud
from pimm.tasks.points.data.pipeline import collected_keys
from pimm.tasks.points.data.record import SCANS, Record
from pimm.tasks.points.data.scan import Scan, ScanReader
from pimm.tasks.points.data.tiles import cut_tiles
from pimm.tasks.points.data.windows import WindowPipeline
from pimm.tasks.points.instances.scoring import instance_of_points, proposals_of
from pimm.tasks.points.instances.stitching import Stitcher
from pimm.tasks.points.models.point_group import PointGroup
from pimm.tasks.points.overlap import OBJECT_OVERLAP, OVERLAP, Blender, Windows
from pimm.tasks.points.testers.fragments import on_stored_points, score_points
from pimm.tasks.points.transforms.points import Sample
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath
from pimm.utils.fs.outputs import OutputFolder
from pimm.utils.progress import track
from pimm.utils.registry import type_name
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all

#: Words in the names of the models that give the points no classes.
_WITHOUT_POINT_CLASSES = ("Classifier", "Sonata")
#: The arguments of a dataset that say how to prepare a scan. The others say where the run's scans were.
_PREPARING = (
    "type",
    "transform",
    "test_mode",
    "test_cfg",
    "fields",
    "label_map",
    "tile_points",
    "tile_size",
    "unit",
    "record",
)


@PREDICTORS.register_module()
class PointPredictor(Predictor):
    """Prepares a scan as the run's `data.test` does, or else as its `data.val`, in windows that overlap.

    `names` and `codes` hold the name of each class, if the run has names, and the label code that stands for it.
    """

    def __init__(self, trained: TrainedModel) -> None:
        self.cfg = trained.cfg
        self.device = trained.device
        self._autocast = trained.autocast
        self.model = trained.build_model()
        self.names: list[str] | None = self.cfg.data.get("names")
        self.overlap = OBJECT_OVERLAP if isinstance(self.model, PointGroup) else OVERLAP
        self._like = _prepared_like(self.cfg)
        self._pipeline = WindowPipeline(self._like)
        self._collate = build_collate(self.cfg.data.get("collate"), None)
        self._record = None
        if stored := self._like.get("record") or trained.records.get(SCANS):
            self._record = Record.from_dict(stored).restricted_to(collected_keys(self._pipeline.all_transforms()) or ())
        # Of several codes that share a class, the first stands for it.
        label_map = dict(self._like.get("label_map") or {})
        self.codes = {int(label): int(code) for code, label in reversed(label_map.items()) if label >= 0}

    @classmethod
    def serves(cls, trained: TrainedModel) -> bool:
        kinds = _transform_types(_prepared_like(trained.cfg))
        model = str((trained.cfg.model or {}).get("type"))
        return "Collect" in kinds and not any(word in model for word in _WITHOUT_POINT_CLASSES)

    @classmethod
    def export_config(cls, cfg: Config) -> dict[str, Any]:
        like = _prepared_like(cfg)
        data = {key: cfg.data[key] for key in ("num_classes", "names", "ignore_index", "collate") if key in cfg.data}
        data["test"] = {key: like[key] for key in _PREPARING if key in like}
        return {"model": cfg.model, "data": data, "seed": cfg.seed}

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        delivery.add_arguments(parser)

    def predict_files(self, inputs: list[AnyPath], output: OutputFolder, args: argparse.Namespace) -> int:
        return delivery.deliver(self, inputs, output, delivery.Options.from_arguments(args))

    def __call__(
        self, cloud: Mapping[str, ArrayLike], *, unit: str | None = None, tile_points: int | None = None
    ) -> dict[str, np.ndarray]:
        """Each point's `prediction`, in the training files' codes, its `confidence` and perhaps its `instance`.

        `cloud` holds `coord` (N, 3) and the features that the model reads, such as `color` and `strength`.
        """
        fields = {key: key for key in self._like.get("fields") or () if key in cloud}
        scan = self.read(ArrayCloud(cloud), fields, unit)
        return self.classify(scan, "the cloud", tile_points).columns("prediction")

    def read(self, file: CloudFile, fields: Fields, unit: str | None) -> Scan:
        """The file's points as the model needs them. `fields` and `unit` overrule the run's."""
        fields = {**(self._like.get("fields") or {}), **fields, "segment": None, "instance": None}
        is_tiled = bool(self._like.get("tile_points") or self._like.get("tile_size") or self._like.get("record"))
        # The training files' `unit` was for files that state none, or a wrong one. A new file's own comes first.
        if unit is None and file.frame() is None:
            unit = self._like.get("unit")
        return ScanReader(fields, unit, self._record, drop_strays=is_tiled).read(file)

    def classify(self, scan: Scan, name: str, tile_points: int | None = None) -> Classified:
        coord = scan.cloud["coord"]
        tiles = cut_tiles(coord, tile_points or self._like.get("tile_points"), self._like.get("tile_size"), scan.rows)
        windows = Windows(coord, tiles, self.overlap)
        blender = Blender(windows)
        result = Classified.empty(len(coord), self.codes)
        stitcher = Stitcher(len(coord)) if isinstance(self.model, PointGroup) else None
        with preserved_rng():
            for number in track(range(len(windows)), len(windows), f"Tiles of {name}"):
                seed_all(derive_seed(self.cfg.seed, "predict", number))
                window = windows[number]
                item = self._pipeline.prepare(scan.cloud, window.rows, name)
                scores, objects = self._run(item, len(window.rows), name)
                for rows, probabilities in blender.add(number, window, scores):
                    result.classes[rows] = probabilities.argmax(axis=1)
                    result.confidence[rows] = probabilities.max(axis=1)
                if stitcher is not None:
                    stitcher.add(window, objects)
        if stitcher is not None:
            result.instance = stitcher.ids()
        result.fill_from_neighbours(scan)
        return result

    def _run(self, item: Sample, size: int, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities (size, C) of a window's points, and the object that each is in, or -1."""
        objects = torch.full((item["num_points"],), -1)

        def logits_of(fragments: list[Sample]) -> Tensor:
            outputs = self._forward(fragments)
            if isinstance(self.model, PointGroup):
                if len(item["fragment_list"]) > 1:
                    raise ConfigError("Instances are found in whole tiles. Remove test_cfg's views and fragments.")
                objects[fragments[0]["index"]] = torch.from_numpy(instance_of_points(proposals_of(outputs)))
            return outputs["seg_logits"]

        votes = score_points(item, name, logits_of, self.cfg.batch_size_test_per_gpu).cpu()
        scores = on_stored_points(item, votes / votes.sum(dim=1, keepdim=True))
        if len(scores) != size:
            raise ConfigError(
                f"The run's transforms keep {len(scores)} of {size} points of {name}, and each needs a class. "
                "Put Copy before their GridSample, give it return_inverse=True, and remove any crop."
            )
        if not scores.isfinite().all():
            raise ConfigError(f"The model's scores for {name} are NaN. Its weights may have diverged in training.")
        return scores.numpy(), on_stored_points(item, objects).numpy()

    @torch.no_grad()
    def _forward(self, fragments: list[Sample]) -> Mapping[str, Tensor]:
        with self._autocast():
            outputs = self.model(to_device(self._collate(fragments), self.device))
        if "seg_logits" not in outputs:
            raise ConfigError("The run's model returns no 'seg_logits', so it does not segment clouds.")
        return outputs


def _prepared_like(cfg: Config) -> Mapping[str, Any]:
    """The config of the dataset whose transforms prepare a new scan. It is empty if the run has none."""
    like = cfg.data.get("test") or cfg.data.get("val") or {}
    return like["datasets"][0] if "datasets" in like else like


def _transform_types(like: Mapping[str, Any]) -> set[str]:
    entries = [*(like.get("transform") or ()), *((like.get("test_cfg") or {}).get("post_transform") or ())]
    return {type_name(entry) for entry in entries if isinstance(entry, Mapping)}
