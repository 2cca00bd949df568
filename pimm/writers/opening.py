"""Connects a run's buffer to its files and to W&B, on rank 0."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pimm.config import Config
from pimm.config.dump import jsonable, portable
from pimm.utils.errors import format_error
from pimm.utils.logger import handler, printable
from pimm.writers.buffer import LogBuffer
from pimm.writers.console import Console, Position
from pimm.writers.dispatch import Dispatcher
from pimm.writers.jsonl import JsonlSink, cut_rows
from pimm.writers.records import Sink
from pimm.writers.tensorboard import TensorBoardSink, cut_events
from pimm.writers.wandb import WandbSink

logger = logging.getLogger("pimm")


def open_logs(
    buffer: LogBuffer, cfg: Config, position: Callable[[], Position], offsets: dict[str, Any] | None, step: int
) -> None:
    """With the files' `offsets` at a checkpoint of `step`, first cut what was logged after it. It has row `step`."""
    folder = Path(cfg.save_path)
    console = Console(folder, position)
    dispatcher = buffer.dispatcher = Dispatcher([], console)
    while handler.early:
        console.record(handler.early.popleft())
    handler.route = dispatcher.message
    purge_from = None
    if offsets is not None:
        if later := cut_rows(folder, step):
            logger.info(f"The {later} rows that were logged after step {step} are cut from the logs.")
        purge_from = None if cut_events(folder, offsets.get("events")) else step
    openers: dict[str, Callable[[], Sink]] = {
        JsonlSink.name: partial(JsonlSink, folder),
        TensorBoardSink.name: partial(TensorBoardSink, folder, buffer.offsets, purge_from),
    }
    if cfg.use_wandb:
        openers[WandbSink.name] = partial(WandbSink, folder, cfg, jsonable(portable(cfg)))
    for name, open_sink in openers.items():
        try:
            dispatcher.sinks.append(open_sink())
        except Exception as error:
            logger.warning(
                f"{name} could not be opened, and training goes on without it: {type(error).__name__}: {error}"
            )


def close_logs(buffer: LogBuffer, error: BaseException | None) -> None:
    """Write what waits, and close. An `error` goes to `train.log`; showing it is the caller's job."""
    dispatcher = buffer.dispatcher
    buffer.dispatcher = None
    try:
        if dispatcher is not None:
            dispatcher.close(None if error is None else printable(format_error(error)))
    finally:
        handler.route = None
        handler.started = False
        handler.early.clear()
