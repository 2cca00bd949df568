"""Pictures of what a model makes of the first validation clouds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.periodic import Periodic
from pimm.tasks.points.drawing import (
    ERROR_LEGEND,
    class_colors,
    class_legend,
    draw_cloud,
    draw_errors,
    feature_colors,
    instance_colors,
    stacked,
    with_legend,
)
from pimm.tasks.points.hooks.pictures import show_picture
from pimm.tasks.points.instances.scoring import instance_of_points, proposals_of
from pimm.tasks.points.models.heads import per_point_features
from pimm.utils.errors import ConfigError

Batch = Mapping[str, Any]


class _Drawing(Periodic):
    tag: str

    def __init__(self, count: int = 3, every_n_steps: int = 0, size: int = 320, is_ema: bool = False) -> None:
        if count < 1 or size < 32:
            raise ConfigError(f"count={count} must be at least 1, and size={size} at least 32.")
        self.set_period(every_n_steps)
        self.count = count
        self.size = size
        self.is_ema = is_ema

    def check_setup(self) -> None:
        if self.trainer.cfg.evaluate:
            self.trainer.wants_ema(self.is_ema)
            self._loader = self.trainer.build_eval_loader("val", 1, max_samples=self.count)

    def run(self, when: str) -> None:
        trainer = self.trainer
        if not trainer.cfg.evaluate:
            return
        rows = {}
        with trainer.evaluating(self.is_ema) as model:
            for batch in self._loader.batches():
                # A rank with no cloud left still takes part in the forward.
                outputs = self._forward(model, dict(trainer.to_device(batch.data)))
                if batch.samples:
                    rows[batch.ids[0]] = self._draw(batch.data, outputs)
        rows = {number: row for part in trainer.parallel.data.gather(rows) for number, row in part.items()}
        if rows:
            show_picture(self, self.tag, stacked([rows[number] for number in sorted(rows)]))

    def _forward(self, model: nn.Module, cloud: Batch) -> Batch:
        return model(cloud)

    def _draw(self, cloud: Batch, outputs: Batch) -> np.ndarray:
        raise NotImplementedError

    def _coord(self, cloud: Batch) -> np.ndarray:
        if "coord" not in cloud and "grid_coord" not in cloud:
            raise ConfigError(f"{type(self).__name__} needs 'coord' among the keys of data.val's Collect.")
        return cloud.get("coord", cloud.get("grid_coord")).double().cpu().numpy()


@HOOKS.register_module()
class DrawClouds(_Drawing):
    """Draws the labels, the prediction, and the errors from above, as `val/clouds`.

    For a model that finds instances, the first two views are coloured by instance.

    Args:
        count: How many validation clouds to draw.
        every_n_steps: Draws at these steps and the last. With 0, after each round.
        size: A view's side in pixels.
        is_ema: Uses the averaged weights.
    """

    tag = "val/clouds"

    def _draw(self, cloud: Batch, outputs: Batch) -> np.ndarray:
        if "seg_logits" not in outputs or "segment" not in cloud:
            raise ConfigError("DrawClouds needs 'seg_logits' from the model, and 'coord' and 'segment' in data.val.")
        data = self.trainer.cfg.data
        coord = self._coord(cloud)
        labels = cloud["segment"].reshape(-1).cpu().numpy()
        labels = np.where(labels == data.get("ignore_index", -1), -1, labels)
        prediction = outputs["seg_logits"].argmax(dim=1).cpu().numpy()

        legend = list(ERROR_LEGEND)
        if "pred_masks" in outputs and "instance" in cloud:
            found = instance_of_points(proposals_of(outputs))
            colors = [instance_colors(cloud["instance"].reshape(-1).cpu().numpy()), instance_colors(found)]
        else:
            colors = [class_colors(labels), class_colors(prediction)]
            legend[:0] = class_legend(np.concatenate([labels, prediction]), data.get("names"))
        views = [draw_cloud(coord, view_colors, self.size) for view_colors in colors]
        return with_legend(np.hstack([*views, draw_errors(coord, labels, prediction, self.size)]), legend)


@HOOKS.register_module()
class DrawFeatures(_Drawing):
    """Draws a pre-trained model's features as `val/features`: their first three principal components as colours.

    Points that the model takes to be alike get the same colour. `count`, `every_n_steps`, `size` and
    `is_ema` are as in `DrawClouds`.
    """

    tag = "val/features"

    def _forward(self, model: nn.Module, cloud: Batch) -> Batch:
        return model(cloud, return_point=True)

    def _draw(self, cloud: Batch, outputs: Batch) -> np.ndarray:
        features = per_point_features(outputs["point"]).double().cpu().numpy()
        return draw_cloud(self._coord(cloud), feature_colors(features), self.size)
