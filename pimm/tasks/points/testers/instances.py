"""The tester of instance segmentation."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from pimm.config import Config
from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.device import to_device
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.engines.build.data import dataset_of, eval_loader_of
from pimm.engines.test import TESTERS, TesterBase
from pimm.evaluation.class_report import csv_text
from pimm.tasks.points.drawing import draw_from_above, instance_colors, stacked
from pimm.tasks.points.instances.precision import Matches, Proposals, mean_precision, precision_by_class
from pimm.tasks.points.instances.scoring import (
    InstanceScorer,
    ask_for_inverse,
    class_name,
    instance_of_points,
    on_original_points,
    proposals_of,
    table_lines,
)
from pimm.utils.fs import write_atomically
from pimm.writers import media

_DRAWN_CLOUDS = 4
_SIDE = 480


@runtime_checkable
class WritesInstances(Protocol):
    def write_instances(self, folder: Path, name: str, proposals: Proposals) -> None:
        """Write one cloud's instances as its benchmark takes them."""


class _Tested(NamedTuple):
    number: int
    matches: list[Matches]
    picture: np.ndarray | None


@TESTERS.register_module()
class InsSegTester(TesterBase):
    """Scores instances by ScanNet's average precision, one cloud of `data.test` at a time, with `test_mode=False`.

    It draws the first clouds in `instances.png`, the true instances on the left, and writes ScanNet++'s submission.
    `segment_ignore_index`, `instance_ignore_index` and `min_points` are as in `InsSegEvaluator`.
    """

    def __init__(
        self,
        cfg: Config,
        segment_ignore_index: Sequence[int] = (-1,),
        instance_ignore_index: int = -1,
        min_points: int = 100,
        **kwargs: Any,
    ) -> None:
        self.scorer = InstanceScorer(segment_ignore_index, instance_ignore_index, min_points)
        super().__init__(cfg, **kwargs)

    def build_test_loader(self) -> EvalLoader:
        ask_for_inverse(self.cfg.data.get("test"))
        return eval_loader_of(self.cfg, dataset_of(self.cfg, "test", self.model), 1)

    def test_batch(self, batch: MicroBatch) -> list[_Tested]:
        cloud = batch.data
        number = batch.ids[0] if batch.ids else 0
        seen = proposals_of(self.model(to_device(dict(cloud), self.device)))
        proposals = on_original_points(seen, cloud)
        dataset = getattr(self.test_loader, "dataset", None)
        if isinstance(dataset, WritesInstances):
            name = re.sub(r"[/\\\0]", "-", cloud["name"][0] if "name" in cloud else str(number))
            dataset.write_instances(self.result_folder / "submit", name, proposals)
        picture = None
        if number < _DRAWN_CLOUDS and "coord" in cloud and "instance" in cloud:
            panels = [cloud["instance"].reshape(-1).numpy(), instance_of_points(seen)]
            picture = np.hstack(
                [draw_from_above(cloud["coord"].numpy(), instance_colors(ids), _SIDE) for ids in panels]
            )
        return [_Tested(number, self.scorer.match(proposals, cloud), picture)]

    def write_results(self, entries: list[_Tested]) -> dict[str, float]:
        entries = sorted(entries, key=lambda entry: entry.number)
        rows = precision_by_class([match for entry in entries for match in entry.matches])
        names = self.cfg.data.get("names")
        table = [[row.label, class_name(row.label, names), *row[1:]] for row in rows]
        header = ["class", "name", "ap", "ap50", "ap25", "instances"]
        write_atomically(self.result_folder / "per_class.csv", csv_text([header, *table]).encode())
        if pictures := [entry.picture for entry in entries if entry.picture is not None]:
            write_atomically(self.result_folder / "instances.png", media.png(stacked(pictures)))
        for line in table_lines(rows, names) if rows else ():
            self.logger.info(line)
        return mean_precision(rows)
