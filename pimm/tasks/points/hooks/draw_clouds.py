"""Pictures of what a segmentation model predicts."""

from pathlib import Path
from typing import Any

import numpy as np

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.engines.hooks.every_n import warn_if_never_due
from pimm.tasks.points.drawing import class_colors, draw_cloud
from pimm.utils.errors import ConfigError
from pimm.utils.fs import write_atomically
from pimm.writers import media


@HOOKS.register_module()
class DrawClouds(HookBase):
    """Draws the first `count` validation clouds, labels on the left and prediction on the right.

    It runs after each round or, with `every_n_steps`, at those steps instead. The picture goes to the writers as
    `val/clouds`, and to `<save_path>/samples/`, where the report finds it. `size` is a view's side in pixels.
    """

    evaluates = True

    def __init__(self, count: int = 3, every_n_steps: int = 0, size: int = 320, is_ema: bool = False) -> None:
        if count < 1 or every_n_steps < 0 or size < 32:
            raise ConfigError(f"count={count}, every_n_steps={every_n_steps} and size={size} must reach 1, 0 and 32.")
        self.count, self.every_n_steps, self.size, self.is_ema = count, every_n_steps, size, is_ema

    def check_setup(self) -> None:
        if self.trainer.cfg.evaluate:
            warn_if_never_due(self, "every_n_steps", self.every_n_steps)
            self.trainer.wants_ema(self.is_ema)
            self._loader = self.trainer.build_eval_loader("val", 1, max_samples=self.count)

    def after_step(self) -> None:
        if self.every_n_steps and self.trainer.global_step % self.every_n_steps == 0:
            self._draw()

    def after_epoch(self) -> None:
        if not self.every_n_steps:
            self._draw()

    def rehearse(self) -> None:
        if self.every_n_steps:
            self._draw()

    def _draw(self) -> None:
        trainer, rows = self.trainer, []
        if not trainer.cfg.evaluate:
            return
        with trainer.evaluating(self.is_ema) as model:
            for batch in self._loader.batches():
                outputs = model(dict(trainer.to_device(batch.data)))  # A rank with no cloud left still takes part.
                if batch.samples:
                    rows.append((batch.ids[0], self._views(batch.data, outputs)))
        rows = [row for part in trainer.parallel.data.gather(rows) for row in part]
        if trainer.writer is not None:
            picture = np.vstack([views for _, views in sorted(rows, key=lambda row: row[0])])
            path = Path(trainer.cfg.save_path, "samples", f"step_{trainer.global_step:08d}_val_clouds.png")
            write_atomically(path, media.png(picture))
            trainer.writer.add_image("val/clouds", picture, trainer.global_step, dataformats="HWC")

    def _views(self, cloud: Any, outputs: Any) -> np.ndarray:
        if "seg_logits" not in outputs or "segment" not in cloud or not ("coord" in cloud or "grid_coord" in cloud):
            raise ConfigError("DrawClouds needs 'seg_logits' from the model, and 'coord' and 'segment' in data.val.")
        coord = cloud["coord" if "coord" in cloud else "grid_coord"].double().cpu().numpy()
        labels = cloud["segment"].reshape(-1).cpu().numpy()
        labels = np.where(labels == self.trainer.cfg.data.get("ignore_index", -1), -1, labels)
        prediction = outputs["seg_logits"].argmax(dim=1).cpu().numpy()
        return np.hstack([draw_cloud(coord, class_colors(classes), self.size) for classes in (labels, prediction)])
