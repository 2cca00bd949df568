"""Reads `run.json`, the record of a run that lies beside its stored config."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, list_files

logger = logging.getLogger("pimm")

RECORD = "run.json"
RECORD_VERSION = 3
CONFIG = "config.py"
TEST_METRICS = "result/metrics.json"


def read_record(folder: AnyPath) -> dict[str, Any]:
    """The folder's `run.json`, or nothing."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        logger.warning(f"{folder / RECORD} cannot be read, so the checkpoints' own records are used: {error}")
        return {}
    if not isinstance(record, dict):
        return {}
    if record.get("format_version", 0) > RECORD_VERSION:
        raise ConfigError(
            f"{folder / RECORD} has format_version {record['format_version']}, "
            f"and this pimm reads up to {RECORD_VERSION}. Upgrade pimm to open it."
        )
    return record


def records_in(record: Mapping[str, Any]) -> dict[str, Any]:
    """What a run's model and data have recorded. A run from before format 3 says that it had no records."""
    if not record:
        return {}
    return record.get("records", {"predates_records": True})


def is_run(folder: AnyPath) -> bool:
    """Whether a run was trained into the folder. Pointcept's have no record, only a config and checkpoints."""
    if (folder / RECORD).is_file():
        return True
    if not (folder / CONFIG).is_file():
        return False
    return any(file.endswith(("/model_last.pth", "/model_best.pth")) for file in list_files(folder / "model"))


def run_of(checkpoint: AnyPath) -> AnyPath | None:
    """The run in whose `model/` folder `checkpoint` lies."""
    models = checkpoint.absolute().parent
    if models.name == "model" and (models.parent / CONFIG).is_file():
        return models.parent
    return None
