"""How hooks publish their pictures."""

from pathlib import Path

import numpy as np

from pimm.engines.hooks.default import HookBase
from pimm.utils.fs import write_atomically
from pimm.writers import media


def show_picture(hook: HookBase, tag: str, picture: np.ndarray) -> None:
    """Send it to the writers and to `<save_path>/samples/`, where the report finds it. Only rank 0 has writers."""
    trainer = hook.trainer
    if trainer.writer is None:
        return
    if trainer.cfg.save_path is not None:
        name = f"step_{trainer.global_step:08d}_{tag.replace('/', '_')}.png"
        write_atomically(Path(trainer.cfg.save_path, "samples", name), media.png(picture))
    trainer.writer.add_image(tag, picture, trainer.global_step, dataformats="HWC")
