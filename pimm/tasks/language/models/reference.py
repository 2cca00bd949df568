"""The log-probabilities that DPO's reference model gives each pair, computed once and cached.

Before the first step the model in training still is the reference, so it scores the run's batches itself. A second
model is loaded only for pairs that this cannot cover: those of a stream or under random transforms, and all of them
when a resumed run has lost its cache.
"""

import io
import itertools
import logging
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from pimm.datasets.loading.evaluation import batches_of
from pimm.datasets.packing.fingerprint import OpaqueError, fingerprint
from pimm.datasets.protocol import is_stream
from pimm.tasks.language.models.host import eager, to_device
from pimm.utils import comm
from pimm.utils.fs.cache import cache_dir, carry, write_atomically
from pimm.utils.progress import track

if TYPE_CHECKING:
    from pimm.engines.train import Trainer

logger = logging.getLogger("pimm")

Batch = Mapping[str, Any]
#: The log-probabilities of the chosen and the rejected answer, by the pair's key.
Table = dict[str, tuple[float, float]]

#: A batch with this key gets only its `log_probs` from the model.
REFERENCE_ONLY = "reference_only"

_FORMAT_VERSION = 1
#: A pair's last bits depend on the batch that it is scored in, and so on these settings.
_BATCHING_KEYS = ("seed", "batch_size", "gradient_accumulation_steps", "micro_batch_budget", "enable_amp", "amp_dtype")


def _pair_keys(batch: Batch) -> list[str]:
    """The key of each pair. The batch has one for each sequence."""
    firsts = itertools.accumulate(batch["layout"].sequences_per_sample[:-1], initial=0)
    return [batch["pair_key"][first] for first in firsts]


class Reference:
    """`rebuild` loads the reference model, and `checksum` stands for its weights."""

    def __init__(self, rebuild: Callable[[], nn.Module], checksum: int) -> None:
        self._rebuild = rebuild
        self._checksum = checksum
        self._table: Table = {}
        self._model: nn.Module | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reference":
        """A copy of the model in training, such as its average, has the same reference."""
        return self

    @eager
    def log_probs(self, batch: Batch) -> Tensor:
        """(pairs, 2), on the batch's device."""
        keys = _pair_keys(batch)
        if all(key in self._table for key in keys):
            return to_device([self._table[key] for key in keys], batch["tokens"].device)
        return self._score_by_second_model(batch)

    def _score_by_second_model(self, batch: Batch) -> Tensor:
        if self._model is None:
            logger.info("Loading the reference model, for pairs whose log-probabilities are not cached.")
            with torch.inference_mode(False), torch.autocast(batch["tokens"].device.type, enabled=False):
                self._model = self._rebuild().to(batch["tokens"].device)
        return self._model({**batch, REFERENCE_ONLY: True})["log_probs"]

    def prepare(self, trainer: "Trainer") -> None:
        """Fill the table for the run's training and validation data. All ranks call this together."""
        datasets = [getattr(loader, "dataset", None) for loader in (trainer.train_loader, trainer.val_loader)]
        if datasets[0] is None or any(map(is_stream, datasets)) or trainer.cfg.data.get("replay") is not None:
            return
        path = comm.on_main(self._cache_path, trainer, datasets)
        table = comm.on_main(_read_cache, path)
        if table is None:
            table = self._score_all(trainer)
            if path is not None and comm.is_main_process():
                _write_cache(path, table)
        self._table = table
        self._model = None

    def _cache_path(self, trainer: "Trainer", datasets: list[Any]) -> Path | None:
        cfg = trainer.cfg
        batching = [cfg.get(key) for key in _BATCHING_KEYS], cfg.data.get("packing"), cfg.get("batch_size_val")
        machine = trainer.device.type, comm.get_world_size()
        try:
            key = fingerprint(self._checksum, datasets, cfg.data.get("collate"), batching, machine, _steps(trainer))
        except OpaqueError:
            return None
        path = cache_dir("references", f"{key}.v{_FORMAT_VERSION}.npz")
        carry(path)
        return path

    def _score_all(self, trainer: "Trainer") -> Table:
        table: Table = {}
        is_untrained = trainer.global_step == 0
        with trainer.evaluating() as model:
            for batch in _in_lockstep(_batches(trainer)):
                batch = trainer.to_device(batch)
                if is_untrained:
                    scores = model({**batch, REFERENCE_ONLY: True})["log_probs"]
                else:
                    scores = self._score_by_second_model(batch)
                for key, (chosen, rejected) in zip(_pair_keys(batch), scores.tolist(), strict=True):
                    table.setdefault(key, (chosen, rejected))
        return {key: value for part in reversed(comm.all_gather(table)) for key, value in part.items()}


def _steps(trainer: "Trainer") -> int:
    """The steps of the first round that the run will take."""
    steps = len(trainer.train_loader)
    return min(steps, trainer.cfg.get("max_iter") or steps)


def _batches(trainer: "Trainer") -> Iterator[Batch]:
    """This rank's micro-batches of the first round, as training will see them, and then those of validation."""
    steps = trainer.feed.steps(0, 0)
    try:
        for step in track(itertools.islice(steps, _steps(trainer)), _steps(trainer), "Scoring by the reference"):
            yield from (micro_batch.data for micro_batch in step.micro_batches)
    finally:
        steps.close()
    if trainer.val_loader is not None:
        yield from (micro_batch.data for micro_batch in batches_of(trainer.val_loader))


def _in_lockstep(batches: Iterable[Batch]) -> Iterator[Batch]:
    """A rank that has run out repeats its last batch, since a sharded model needs all ranks in each forward."""
    remaining = iter(batches)
    last: Batch = {}
    while True:
        batch = next(remaining, None)
        if not any(comm.all_gather(batch is not None)):
            return
        last = batch or last
        yield last


def _read_cache(path: Path | None) -> Table | None:
    if path is None:
        return None
    try:
        with np.load(path) as archive:
            table = dict(zip(archive["keys"].astype(str).tolist(), archive["log_probs"].tolist(), strict=True))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # A damaged cache is only a missing one.
        return None
    logger.info(f"The reference model's log-probabilities come from {path}.")
    return table


def _write_cache(path: Path, table: Table) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, keys=np.array(list(table), dtype=bytes), log_probs=np.array(list(table.values()), np.float32))
    try:
        write_atomically(path, buffer.getvalue())
    except OSError as error:
        logger.warning(f"The reference's log-probabilities are not cached: {error}. Set PIMM_CACHE to another folder.")
