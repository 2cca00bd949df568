"""Weights & Biases. Rows are plotted against a `step` of ours, because W&B drops those behind its own counter."""

import html
import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from pimm.config import Config
from pimm.utils.redaction import redact_command
from pimm.writers import media as encode
from pimm.writers.records import Media, Row, Sink

logger = logging.getLogger("pimm")

# The longest waits for W&B's server. A job that is being preempted must get to its exit.
_START_SECONDS = 30
_FINISH_SECONDS = 30


def _is_logged_in(settings: Any) -> bool:
    from requests.utils import get_netrc_auth

    in_environment = os.environ.get("WANDB_API_KEY")
    return bool(in_environment or settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url))


class WandbSink(Sink):
    """`config` must hold no secret. Without a login or a network the run is recorded offline."""

    name = "W&B"

    def __init__(self, folder: Path, cfg: Config, config: dict[str, Any]) -> None:
        import wandb

        self.wandb = wandb
        self.folder = folder
        # Through the environment, and with the command line masked, the key reaches none of W&B's files.
        if cfg.wandb_key:
            os.environ["WANDB_API_KEY"] = cfg.wandb_key
        command = sys.argv
        sys.argv = redact_command(command)
        try:
            self.run = self._start(cfg, config)
        finally:
            sys.argv = command
        self.run.define_metric("step", hidden=True)
        self.run.define_metric("*", step_metric="step")

    def _start(self, cfg: Config, config: dict[str, Any]) -> Any:
        settings = self.wandb.setup().settings
        mode: Any = os.environ.get("WANDB_MODE") or settings.mode
        if mode in ("online", "shared", "run") and not _is_logged_in(settings):
            logger.warning("W&B has no login, so this run is recorded offline. Upload it later with `wandb sync`.")
            mode = "offline"
        try:
            return self._init(cfg, config, mode)
        except self.wandb.errors.CommError as error:
            logger.warning(f"W&B cannot be reached, so this run is recorded offline, for `wandb sync`: {error}")
            self.wandb.teardown()  # Its service holds on to the run's id.
            return self._init(cfg, config, "offline")

    def _init(self, cfg: Config, config: dict[str, Any], mode: Any) -> Any:
        waits = dict(login_timeout=_START_SECONDS, init_timeout=_START_SECONDS, finish_timeout=_FINISH_SECONDS)
        tags = [cfg.wandb_tags] if isinstance(cfg.wandb_tags, str) else cfg.wandb_tags
        return self.wandb.init(
            project=cfg.wandb_project,
            entity=cfg.wandb_entity,
            name=cfg.wandb_run_name or self.folder.resolve().name,
            group=cfg.wandb_group,
            job_type=cfg.wandb_job_type,
            tags=tags and [str(tag) for tag in tags],
            id=cfg.wandb_run_id,
            resume=None if mode == "shared" else "allow",
            dir=str(self.folder),
            config=config,
            mode=mode,
            settings=self.wandb.Settings(console="off", save_code=False, disable_git=True, **waits),
        )

    def write_rows(self, rows: list[Row]) -> None:
        for row in rows:
            self.run.log({**row.values, **(row.aside or {}), "step": row.step})

    def write_media(self, media: Media) -> None:
        if media.kind == "scalar":
            return  # It comes with its row.
        with tempfile.TemporaryDirectory() as scratch:
            self.run.log({media.tag: self._convert(media, Path(scratch)), "step": media.row})

    def _convert(self, media: Media, scratch: Path) -> Any:
        if media.kind == "text":
            return self.wandb.Html(f"<pre>{html.escape(media.content)}</pre>")
        if media.kind == "histogram":
            return self.wandb.Histogram(np_histogram=np.histogram(media.content[0], bins=64))
        if media.kind == "image":
            (scratch / "image.png").write_bytes(encode.png(media.content))
            return self.wandb.Image(str(scratch / "image.png"))
        (scratch / "video.gif").write_bytes(encode.gif(*media.content))
        return self.wandb.Video(str(scratch / "video.gif"), format="gif")

    def close(self, failed: bool = False) -> None:
        self.run.finish(exit_code=int(failed))
